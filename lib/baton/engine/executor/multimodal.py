"""Puts images' embeddings in place of their tokens', and keeps the latest, since one may span several steps."""

from collections import OrderedDict
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.engine.plan import MultimodalInput, StepPlan
from baton.kernels.device import upload
from baton.models.llama import Decoder
from baton.utils.errors import RequestError

CACHE_BYTES = 128 << 20
_VIEW_SECONDS = 60.0  # that the watchdog allows for one, which may first have to be decoded

_Key = tuple[bytes, int]


def _blind(sight: MultimodalInput) -> NDArray[np.float32]:
    raise RequestError("invalid_request", "This worker takes no images.")


class MultimodalEncoder:
    """Every rank calls `overlay`. The first runs the tower, and gives the others its rows."""

    def __init__(self) -> None:
        self.pixels: Callable[[MultimodalInput], NDArray[np.float32]] = _blind
        self.encoded = 0  # views
        self._cache: OrderedDict[_Key, Tensor] = OrderedDict()
        self._bytes = 0

    def knows(self, sight: MultimodalInput) -> bool:
        return (sight.digest, sight.number) in self._cache

    def forget(self) -> None:
        self._cache.clear()
        self._bytes = 0

    def overlay(self, embeddings: Tensor, model: Decoder, plan: StepPlan, failures: dict[int, str]) -> None:
        row = 0
        for segment in plan.segments:
            start, end = segment.start, segment.start + len(segment.tokens)
            for sight in segment.mm_inputs:
                first, last = max(start, sight.view.start), min(end, sight.view.start + sight.view.length)
                rows = embeddings[row + first - start : row + last - start]
                if not model.group.rank:
                    try:
                        rows.copy_(self._see(sight, model, plan)[first - sight.view.start : last - sight.view.start])
                    except RequestError as error:
                        failures[segment.sequence], segment.void = error.message, True
                model.group.first(rows)
            row += len(segment.tokens)

    def _see(self, sight: MultimodalInput, model: Decoder, plan: StepPlan) -> Tensor:
        if (seen := self._cache.get(key := (sight.digest, sight.number))) is not None:
            self._cache.move_to_end(key)
            return seen
        plan.extra_seconds += _VIEW_SECONDS
        tiles = upload(torch.from_numpy(self.pixels(sight)), model.kernels.device)
        assert model.tower
        seen = self._cache[key] = model.tower(tiles, sight.view)
        self.encoded += 1
        self._bytes += seen.nbytes
        while self._bytes > CACHE_BYTES and len(self._cache) > 1:
            self._bytes -= self._cache.popitem(last=False)[1].nbytes
        return seen
