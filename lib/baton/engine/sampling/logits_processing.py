"""Applies a logit processor or a grammar's mask to one row of logits, before the sampler."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.config.plugins import installed_processors
from baton.protocol.job import LogitProcessorSpec
from baton.utils.errors import BatonError

Logits = NDArray[np.float32]
Banned = NDArray[np.bool_]  # for each token
LogitProcessor = Callable[[Logits, Any, list[int], list[int]], Logits]
"""Takes one position's logits, the request's parameters, the prompt and the answer so far, and returns the logits.

It may change the array. It keeps no state, since another worker may have to resume the answer.
"""

_MAX_REASON_CHARACTERS = 500


def load_processors() -> dict[str, LogitProcessor]:
    processors = {}
    for name, point in installed_processors().items():
        try:
            processors[name] = point.load()
        except Exception as error:
            raise BatonError(f"Cannot load the logit processor {name!r} from {point.value}: {error!r}") from None
    return processors


def banned_tokens(mask: bytes, vocab_size: int) -> Banned:
    return np.unpackbits(~np.frombuffer(mask, np.uint8), count=vocab_size, bitorder="little").view(np.bool_)


def apply_mask(row: Tensor, banned: Banned) -> None:
    row.masked_fill_(torch.from_numpy(banned), -torch.inf)


def apply_processor(
    processors: Mapping[str, LogitProcessor],
    spec: LogitProcessorSpec,
    prompt: list[int],
    answer: list[int],
    banned: Banned | None,
    row: Tensor,
) -> str | None:
    """Returns why the processor failed, if it did. The row is then unchanged.

    It works on a copy in host memory, so it waits for a GPU. On the GPU, one index out of range would end every job.
    """
    try:
        copy = row.to("cpu", torch.float32, copy=True).numpy()
        result = processors[spec.name](copy, json.loads(spec.params), prompt, answer)
        if not isinstance(result, np.ndarray) or result.shape != row.shape:
            raise TypeError(f"it must return an array of {len(row)} logits")
        largest = torch.finfo(row.dtype).max
        logits = torch.from_numpy(result.astype(np.float32)).to(row.dtype).nan_to_num(-torch.inf, largest, -torch.inf)
        if not (logits if banned is None else logits[torch.from_numpy(~banned)]).isfinite().any():
            raise ValueError("it left no token to choose")
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"[:_MAX_REASON_CHARACTERS]
        return f"The logit processor {spec.name!r} failed: {reason}"
    row.copy_(logits)
    return None
