"""The model with slots for adapters. A step with no adapter never comes here."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from baton.engine.lora.peft import Adapter, Target, targets
from baton.engine.lora.slots import LoRASlots
from baton.engine.plan import Segment
from baton.kernels.device import pinned, upload
from baton.kernels.interface import LoRAKernel, Product
from baton.layers.sharding import cuts
from baton.models.llama import DOWN, GATED, OUTPUT, QKV, Decoder, FeedForward, Layer

_Place = tuple[int, tuple[str, ...]]  # a layer, and the parts of one of its products
_RANK_MULTIPLE = 8  # which keeps a GPU's products aligned


@dataclass(frozen=True, slots=True)
class _Adapted:
    base: Product
    low_rank: LoRAKernel
    slots: Tensor  # of each row

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        assert addend is None
        return self.base(x, self.low_rank(x, self.slots[: len(x)]))


class LoRAModel:
    """Every rank sees the same steps, and so fills the same slots. Only the first has the adapters in its memory."""

    def __init__(self, base: Decoder, dtype: torch.dtype, slots: int, most_rows: int) -> None:
        self.model = base  # another object whenever its buffers have grown
        self.find: Callable[[str], Adapter] = dict[str, Adapter]().__getitem__  # by digest
        # Told what the slots hold, and how many of those are new.
        self.changed: Callable[[list[str], int], None] = lambda *_: None
        self._base, self._dtype, self._slots = base, dtype, LoRASlots(slots)
        self._device = base.kernels.device
        self._shapes, self._cuts = targets(base.config), cuts(base.config, base.group)
        self._places: dict[_Place, LoRAKernel] = {}
        self._rank = 0
        # The last layer goes on with only the wanted rows. Padding has whatever slots the last step left.
        self._of_rows, self._of_wanted = torch.full((2, 2 * most_rows), -1, dtype=torch.int32, device=self._device)

    def rebase(self, base: Decoder) -> None:
        """Onto other weights of the same shape, with empty slots."""
        self.model = self._base = base
        self._places, self._rank = {}, 0
        if self._slots.held:
            self._slots.held.clear()
            self.changed([], 0)

    def prepare(self, segments: Sequence[Segment]) -> None:
        """Fill the slots for a step, and say which each row uses."""
        adapters = list(dict.fromkeys(each.adapter for each in segments if each.adapter))
        if missing := self._slots.take(adapters):
            self._fill(adapters, missing)
        slots = np.array([self._slots.held.get(each.adapter, -1) for each in segments], np.int32)
        rows = torch.from_numpy(slots.repeat([len(each.tokens) for each in segments]))
        self._of_wanted[: len(rows)] = self._of_rows[: len(rows)].copy_(pinned(rows, self._device), non_blocking=True)

    def keep_rows(self, wanted: Tensor) -> None:
        self._of_wanted[: len(wanted)] = self._of_rows.index_select(0, wanted)

    def slot_bytes(self, adapters: Sequence[Adapter] = ()) -> int:
        """The size of this rank's slots, once these have been used too."""
        needed = {*self._places, *(place for each in adapters for place in self._places_of(each.ranks))}
        places, rank = self._needs(needed, *(each.ranks for each in adapters))
        values = rank * sum(sum(self._own_shape((index, name))) for index, names in places for name in names)
        return values * self._slots.count * self._dtype.itemsize

    def _fill(self, adapters: list[str], missing: list[str]) -> None:
        ranks = {digest: self._ranks(digest) for digest in missing}
        needed = {*self._places, *(place for each in ranks.values() for place in self._places_of(each))}
        places, rank = self._needs(needed, *ranks.values())
        if rank > self._rank or len(places) > len(self._places):
            self._grow(places, rank)
            self._slots.held.clear()
            missing = self._slots.take(adapters)
        for digest in missing:
            self._load(self._slots.held[digest], digest, ranks.get(digest) or self._ranks(digest))
        self.changed(list(self._slots.held), len(missing))

    def _needs(self, places: set[_Place], *ranks: dict[Target, int]) -> tuple[list[_Place], int]:
        rank = max([self._rank, *(max(each.values()) for each in ranks)])
        return sorted(places), -(-rank // _RANK_MULTIPLE) * _RANK_MULTIPLE

    def _places_of(self, ranks: dict[Target, int]) -> Iterator[_Place]:
        return ((index, names) for index, name in ranks for names in (QKV, OUTPUT, GATED, DOWN) if name in names)

    def _own_shape(self, target: Target) -> tuple[int, int]:
        (outputs, inputs), cut = self._shapes[target], self._cuts[target[1]]
        return len(range(outputs)[cut.outputs]), len(range(inputs)[cut.inputs])

    def _grow(self, places: list[_Place], rank: int) -> None:
        self.model, self._places, self._rank = self._base, {}, rank
        for index, names in places:
            outputs, inputs = zip(*(self._own_shape((index, name)) for name in names), strict=True)
            self._places[index, names] = self._base.kernels.low_rank(inputs[0], outputs, self._slots.count, rank)
        self.model = replace(self._base, layers=[self._adapt(*each) for each in enumerate(self._base.layers)])

    def _adapt(self, index: int, layer: Layer) -> Layer:
        def adapted(base: Product, names: tuple[str, ...]) -> Product:
            rows = self._of_wanted if index == len(self._base.layers) - 1 and names != QKV else self._of_rows
            return _Adapted(base, self._places[index, names], rows) if (index, names) in self._places else base

        if isinstance(block := layer.feed_forward, FeedForward):
            block = FeedForward(adapted(block.gated, GATED), adapted(block.down, DOWN))
        return replace(layer, qkv=adapted(layer.qkv, QKV), output=adapted(layer.output, OUTPUT), feed_forward=block)

    def _ranks(self, digest: str) -> dict[Target, int]:
        group = self._base.group
        ranks = self.find(digest).ranks if group.rank == 0 else {}
        if group.size == 1:
            return ranks
        listed = group.first(torch.tensor([ranks.get(each, 0) for each in self._shapes], device=self._device)).tolist()
        return {target: rank for target, rank in zip(self._shapes, listed, strict=True) if rank}

    def _load(self, slot: int, digest: str, ranks: dict[Target, int]) -> None:
        sizes = [rank * size for target, rank in ranks.items() for size in reversed(self._shapes[target])]
        if self._base.group.rank == 0:
            values = upload(self.find(digest).values, self._device)
        else:
            values = torch.empty(sum(sizes), dtype=self._dtype, device=self._device)
        parts, pairs = iter(self._base.group.first(values).split(sizes)), {}
        for target, rank in ranks.items():
            cut = self._cuts[target[1]]
            pairs[target] = next(parts).view(rank, -1)[:, cut.inputs], next(parts).view(-1, rank)[cut.outputs]
        for (index, names), low_rank in self._places.items():
            low_rank.load(slot, [pairs.get((index, name)) for name in names])
