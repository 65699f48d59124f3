"""What processors and grammars do to a step's logits, before the sampler sees them."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.config.plugins import installed_processors
from baton.engine.plan import SamplingMetadata, Segment
from baton.kernels.device import joined, upload
from baton.protocol.job import SamplingParams
from baton.utils.errors import BatonError

Logits = NDArray[np.float32]
LogitProcessor = Callable[[Logits, Any, list[int], list[int]], Logits]
"""Takes one position's logits, the request's parameters, the prompt and the answer so far, and returns the logits.

It may change the array. It keeps no state, since another worker may have to carry the answer on.
"""

_ANY_DRAW = SamplingMetadata(SamplingParams(temperature=0), 0, 0)  # the cheapest, for a row whose token is known
_MAX_REASON_CHARACTERS = 500


def load_processors() -> dict[str, LogitProcessor]:
    processors = {}
    for name, point in installed_processors().items():
        try:
            processors[name] = point.load()
        except Exception as error:
            raise BatonError(f"Cannot load the logit processor {name!r} from {point.value}: {error!r}") from None
    return processors


class LogitsProcessing:
    """Of one step. Making it changes the logits, and `draws` is then what the sampler is to be asked."""

    def __init__(
        self,
        segments: Sequence[Segment],
        draws: list[list[SamplingMetadata]],
        logits: Tensor,
        processors: Mapping[str, LogitProcessor],
    ) -> None:
        self.draws: list[SamplingMetadata] = []
        self.failures: dict[int, str] = {}  # by sequence
        self._forced: dict[int, int] = {}  # by row
        for segment, own in zip(segments, draws, strict=True):
            if not segment.allowed and not segment.processor:
                self.draws += own
                continue
            for at, draw in enumerate(own):
                row, allowed = len(self.draws), segment.allowed[at] if segment.allowed else None
                if isinstance(allowed, int):
                    self._forced[row], draw = allowed, _ANY_DRAW
                else:
                    self._steer(segment, draw, allowed, logits[row], processors)
                self.draws.append(draw)

    def with_forced(self, tokens: Tensor) -> Tensor:
        if self._forced:
            rows, forced = upload(joined([self._forced, self._forced.values()]), tokens.device).view(2, -1)
            tokens[rows] = forced
        return tokens

    def _steer(
        self,
        segment: Segment,
        draw: SamplingMetadata,
        mask: bytes | None,
        row: Tensor,
        processors: Mapping[str, LogitProcessor],
    ) -> None:
        banned = None
        if mask:
            banned = np.unpackbits(~np.frombuffer(mask, np.uint8), count=len(row), bitorder="little").view(np.bool_)
        if segment.processor:
            name = segment.processor.name
            try:
                _process(processors[name], json.loads(segment.processor.params), draw, banned, row)
            except Exception as error:
                reason = f"{type(error).__name__}: {error}"[:_MAX_REASON_CHARACTERS]
                self.failures[segment.sequence] = f"The logit processor {name!r} failed: {reason}"
        if banned is not None:
            row.masked_fill_(upload(torch.from_numpy(banned), row.device), -torch.inf)


def _process(
    processor: LogitProcessor, params: Any, draw: SamplingMetadata, banned: NDArray[np.bool_] | None, row: Tensor
) -> None:
    """On a copy in the host's memory, which waits for a GPU. There, one index out of range would end every job."""
    result = processor(row.to("cpu", torch.float32, copy=True).numpy(), params, list(draw.prompt), list(draw.answer))
    if not isinstance(result, np.ndarray) or result.shape != row.shape:
        raise TypeError(f"it must return an array of {len(row)} logits")
    largest = torch.finfo(row.dtype).max
    logits = torch.from_numpy(result.astype(np.float32)).to(row.dtype).nan_to_num(-torch.inf, largest, -torch.inf)
    if not (logits if banned is None else logits[torch.from_numpy(~banned)]).isfinite().any():
        raise ValueError("it left no token to choose")
    row.copy_(logits)
