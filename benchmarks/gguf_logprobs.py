"""Scores windows of tokens with a GGUF file, on llama.cpp or ik_llama.cpp, whichever this Python has.

usage: python gguf_logprobs.py FILE < WINDOWS

It reads lists of token ids as JSON, and prints the logprob of each token but a window's first. `perplexity.py` runs it
in the peer's own environment, so it imports nothing of Baton.
"""

import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

Scorer = Callable[[list[int]], Any]  # from a window to its logits, as [tokens, vocabulary]
BATCH_TOKENS = 512  # the default of both peers


def _llama(path: str, tokens: int, threads: int) -> Scorer:
    model = importlib.import_module("llama_cpp").Llama(
        path, n_ctx=tokens, n_threads=threads, n_threads_batch=threads, flash_attn=True, logits_all=True, verbose=False
    )

    def logits(window: list[int]) -> Any:
        model.reset()
        model.eval(window)
        return model.scores[: len(window)]

    return logits


def _ik(path: str, tokens: int, threads: int) -> Scorer:
    """Its public class returns no logits, so this drives the context."""
    package, api, internals = (
        importlib.import_module(f"ik_llama_cpp{name}") for name in ("", "._ctypes_api", "._internals")
    )
    model = package.IkLlama(path, n_ctx=tokens, n_threads=threads, flash_attn=True, verbose=False)
    shape = (api.llama_vocab_n_tokens(model._model.vocab),)

    def part(tokens: list[int], start: int) -> Any:
        batch = internals.make_batch_range(tokens, pos_start=start)
        for row in range(len(tokens)):
            batch.logits[row] = 1
        status = model._context.decode(batch)
        api.llama_batch_free(batch)
        if status:
            sys.exit(f"llama_decode returned {status}")
        return np.stack([np.ctypeslib.as_array(model._context.get_logits(row), shape) for row in range(len(tokens))])

    def logits(window: list[int]) -> Any:
        model._context.kv_cache_clear()
        return np.concatenate([part(window[at : at + BATCH_TOKENS], at) for at in range(0, len(window), BATCH_TOKENS)])

    return logits


PEERS = {"ik_llama_cpp": ("ik_llama.cpp", _ik), "llama_cpp": ("llama.cpp", _llama)}


def next_token_logprobs(logits: Any, window: list[int]) -> list[float]:
    shifted = logits[:-1] - logits[:-1].max(axis=1, keepdims=True)
    own = shifted[np.arange(len(shifted)), window[1:]]
    return [float(each) for each in own - np.log(np.exp(shifted, out=shifted).sum(axis=1, dtype=np.float64))]


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if not (found := [each for module, each in PEERS.items() if importlib.util.find_spec(module)]):
        sys.exit("This Python has neither llama-cpp-python nor ik-llama-cpp-python")
    (peer, load), windows = found[0], json.load(sys.stdin)
    threads = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    scorer = load(sys.argv[1], max(map(len, windows)), threads)
    logprobs = [each for window in windows for each in next_token_logprobs(scorer(window), window)]
    print("\n" + json.dumps({"peer": peer, "logprobs": logprobs}))


if __name__ == "__main__":
    main()
