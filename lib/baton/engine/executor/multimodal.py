"""Puts the embeddings of images in place of their placeholder tokens, and caches them across a prompt's chunks."""

from collections import OrderedDict
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.engine.plan import MultimodalInput, StepPlan
from baton.kernels.device import upload
from baton.models.base import CausalLM
from baton.utils.errors import RequestError

CACHE_BYTES = 128 << 20
_ENCODE_SECONDS = 60.0  # that the watchdog allows for one input, which may first have to be decoded

LoadPixels = Callable[[MultimodalInput], NDArray[np.float32]]
_Key = tuple[bytes, int]


def no_pixels(item: MultimodalInput) -> NDArray[np.float32]:
    raise RequestError("invalid_request", "This worker takes no images.")


class MultimodalEncoder:
    """Every rank calls `merge`. The first runs the tower, and broadcasts the embeddings."""

    def __init__(self, pixels: LoadPixels) -> None:
        self.pixels = pixels
        self.encoded = 0  # images and frames
        self._cache: OrderedDict[_Key, Tensor] = OrderedDict()
        self._bytes = 0

    def is_cached(self, item: MultimodalInput) -> bool:
        return (item.digest, item.number) in self._cache

    def clear_cache(self) -> None:
        self._cache.clear()
        self._bytes = 0

    def merge(self, embeddings: Tensor, model: CausalLM, plan: StepPlan, failures: dict[int, str]) -> None:
        row = 0
        for segment in plan.segments:
            start, end = segment.start, segment.start + len(segment.tokens)
            for item in segment.mm_inputs:
                first, last = max(start, item.view.start), min(end, item.view.start + item.view.length)
                rows = embeddings[row + first - start : row + last - start]
                if not model.tp.rank:
                    try:
                        rows.copy_(self._encode(item, model, plan)[first - item.view.start : last - item.view.start])
                    except RequestError as error:
                        failures[segment.sequence], segment.discarded = error.message, True
                model.tp.broadcast(rows)
            row += len(segment.tokens)

    def _encode(self, item: MultimodalInput, model: CausalLM, plan: StepPlan) -> Tensor:
        if (encoded := self._cache.get(key := (item.digest, item.number))) is not None:
            self._cache.move_to_end(key)
            return encoded
        plan.extra_seconds += _ENCODE_SECONDS
        tiles = upload(torch.from_numpy(self.pixels(item)), model.kernels.device)
        assert model.vision_tower
        encoded = self._cache[key] = model.vision_tower(tiles, item.view)
        self.encoded += 1
        self._bytes += encoded.nbytes
        while self._bytes > CACHE_BYTES and len(self._cache) > 1:
            self._bytes -= self._cache.popitem(last=False)[1].nbytes
        return encoded
