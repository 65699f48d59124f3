"""The largest requests that are legal keep a real worker's processes within their memory budget."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.pool import Server, fetch, with_numbered_tokens

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")]

MIB = 1 << 20
TOKENS = 100_000
PROMPT = [300 + number * number % 700 for number in range(TOKENS)]  # Python shares the integers up to 256
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "presence_penalty": 0.5}
REQUESTS = {
    "choices": {"prompt": PROMPT, "n": 128, "max_tokens": 6, "logit_bias": dict.fromkeys(range(1000), 1)} | PENALTIES,
    "prompts": {"prompt": [PROMPT] * 16, "n": 8, "max_tokens": 6} | PENALTIES,
    "scores": {"prompt": PROMPT[:24_000], "echo": True, "logprobs": 20, "max_tokens": 1},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A short window makes a long prompt quick."""
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32}
    shape |= {"vocab_size": 1000, "sliding_window": 32, "max_position_embeddings": TOKENS + 100}
    source = tiny_checkpoint(tmp_path_factory.mktemp("source"), "mistral", **shape)
    return with_numbered_tokens(source, tmp_path_factory.mktemp("model"))


def peak_bytes(process):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


def stated_need(model, logs, settings):
    """What a worker says that it takes, when it is given too little."""
    with Server("serve", logs, model=model, forked=True, memory_bytes=MIB, **settings) as server:
        server.process.wait(120)
        (sentence,) = set(re.findall(r"It takes .* of KV", server.log()))
    return sum(int(size.replace(",", "")) + 1 for size in re.findall(r"([\d,]+) MiB", sentence)) * MIB


@pytest.mark.parametrize(
    ("names", "settings"),
    [(list(REQUESTS), {"speculative_tokens": 4}), (["choices"], {"tensor_parallel": 2})],
)
def test_no_legal_request_passes_the_budget(model, tmp_path, names, settings):
    settings = settings | {"kv_cache_tokens": 120_000}
    budget = stated_need(model, tmp_path, settings) * settings.get("tensor_parallel", 1)
    with Server("serve", tmp_path, model=model, memory_bytes=budget, **settings) as server:
        idle = [peak_bytes(each) // MIB for each in server.wait_until_ready().processes()]
        for name in names:
            status, reply = fetch(server.url + "/v1/completions", REQUESTS[name] | {"ignore_eos": True})
            assert status == 200 and json.loads(reply)["choices"], reply
            peaks = [peak_bytes(each) // MIB for each in server.processes()]
            print(f"After {name}: {peaks} MiB of {budget // MIB}")
            assert sum(peaks) <= budget // MIB, name
            if name == "choices":  # each process would take 100 MiB for one copy of the prompt for each choice
                assert all(peak - before < 100 for peak, before in zip(peaks, idle, strict=True)), (idle, peaks)
