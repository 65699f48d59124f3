"""A copy of the model whose linear layers have LoRA slots. A step with no adapter runs the base model instead."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton.engine.executor.input_batch import BatchSegment
from baton.engine.lora.peft import LoRAWeights, lora_targets
from baton.engine.lora.slots import LoRASlots
from baton.kernels.device import pinned, upload
from baton.kernels.interface import LinearKernel, LoRAKernel
from baton.layers.module import Module
from baton.models.base import CausalLM

_RANK_MULTIPLE = 8  # keeps a GPU's GEMMs aligned
_Layer = int  # a fused linear layer, by its place in the model's `lora_layers`


@dataclass(frozen=True, slots=True)
class _LinearWithLoRA:
    base: LinearKernel
    lora: LoRAKernel
    slots: Tensor  # of each row

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        assert addend is None
        return self.base(x, self.lora(x, self.slots[: len(x)]))

    def rows(self, indices: Tensor) -> Tensor:
        return self.base.rows(indices)


class LoRAModelManager:
    """Every rank sees the same steps, and so fills the same slots. Only the first has the adapters in its memory."""

    def __init__(
        self,
        base: CausalLM,
        dtype: torch.dtype,
        slots: int,
        max_rows: int,
        find: Callable[[str], LoRAWeights],
        changed: Callable[[list[str], int], None],
    ) -> None:
        """`find` takes a digest. `changed` is told the digests that the slots hold, and how many of them are new."""
        self.targets = lora_targets(base)
        self._dtype, self._slots, self.find, self.changed = dtype, LoRASlots(slots), find, changed
        self._tp, self._device = base.tp, base.kernels.device
        self._shards = [layer.matrices() for layer in base.lora_layers()]  # Several may be of one matrix.
        # A step's output rows may repeat its rows. A graph's padding has whatever slots the last step left.
        self.row_slots = torch.full((2 * max_rows,), -1, dtype=torch.int32, device=self._device)
        self.clear()

    def clear(self) -> None:
        """Empty the slots, and forget the base model, whose weights are about to go."""
        self._model: CausalLM | None = None
        self._kernels: dict[_Layer, LoRAKernel] = {}
        self._rank = 0
        if self._slots.held:
            self._slots.held.clear()
            self.changed([], 0)

    def prepare(self, base: CausalLM, segments: Sequence[BatchSegment]) -> CausalLM:
        """Fill the slots for a step, and return the model to run. That is a new object whenever its slots grow."""
        adapters = list(dict.fromkeys(each.params.adapter for each in segments if each.params.adapter))
        if missing := self._slots.take(adapters):
            self._fill(base, adapters, missing)
        slots = np.array([self._slots.held.get(each.params.adapter, -1) for each in segments], np.int32)
        rows = torch.from_numpy(slots.repeat([len(each.tokens) for each in segments]))
        self.row_slots[: len(rows)].copy_(pinned(rows, self._device), non_blocking=True)
        assert self._model
        return self._model

    def slot_bytes(self, adapters: Sequence[LoRAWeights] = ()) -> int:
        """The size of this rank's slots, once these adapters have been used too."""
        layers, rank = self._needs(each.ranks for each in adapters)
        values = rank * sum(sum(each.shard_shape) for layer in layers for each in self._shards[layer])
        return values * self._slots.count * self._dtype.itemsize

    def _fill(self, base: CausalLM, adapters: list[str], missing: list[str]) -> None:
        ranks = {digest: self._ranks(digest) for digest in missing}
        layers, rank = self._needs(ranks.values())
        if rank > self._rank or len(layers) > len(self._kernels):
            self._grow(base, layers, rank)
            self._slots.held.clear()
            missing = self._slots.take(adapters)
        for digest in missing:
            self._load(self._slots.held[digest], digest, ranks.get(digest) or self._ranks(digest))
        self.changed(list(self._slots.held), len(missing))

    def _needs(self, adapters: Iterable[dict[str, int]]) -> tuple[list[_Layer], int]:
        """The layers that need slots, and the rank of those, for these adapters and the earlier ones."""
        ranks = [item for each in adapters for item in each.items()]
        used, rank = {name for name, _ in ranks}, max([self._rank, *(rank for _, rank in ranks)])
        layers = [
            layer
            for layer, shards in enumerate(self._shards)
            if layer in self._kernels or any(each.name in used for each in shards)
        ]
        return layers, -(-rank // _RANK_MULTIPLE) * _RANK_MULTIPLE

    def _grow(self, base: CausalLM, layers: list[_Layer], rank: int) -> None:
        self._model, self._kernels, self._rank = None, {}, rank
        replacements: dict[Module, Module] = {}
        for number, layer in enumerate(base.lora_layers()):
            if number in layers:
                outputs, inputs = zip(*(matrix.shard_shape for matrix in layer.matrices()), strict=True)
                lora = self._kernels[number] = base.kernels.lora(inputs[0], outputs, self._slots.count, rank)
                adapted = replacements[layer] = copy.copy(layer)
                adapted.kernel = _LinearWithLoRA(layer.kernel, lora, self.row_slots)
        self._model = base.replaced(replacements)

    def _ranks(self, digest: str) -> dict[str, int]:
        ranks = self.find(digest).ranks if self._tp.rank == 0 else {}
        if self._tp.size == 1:
            return ranks
        listed = self._tp.broadcast(torch.tensor([ranks.get(name, 0) for name in self.targets], device=self._device))
        return {name: rank for name, rank in zip(self.targets, listed.tolist(), strict=True) if rank}

    def _load(self, slot: int, digest: str, ranks: dict[str, int]) -> None:
        sizes = [rank * size for name, rank in ranks.items() for size in reversed(self.targets[name].shape)]
        if self._tp.rank == 0:
            values = upload(self.find(digest).values, self._device)
        else:
            values = torch.empty(sum(sizes), dtype=self._dtype, device=self._device)
        parts, pairs = iter(self._tp.broadcast(values).split(sizes)), {}
        for name, rank in ranks.items():
            pairs[name] = next(parts).view(rank, -1), next(parts).view(-1, rank)
        for layer, lora in self._kernels.items():
            whole = [(each, pairs.get(each.name)) for each in self._shards[layer]]
            lora.load(slot, [pair and (pair[0][:, each.columns], pair[1][each.rows]) for each, pair in whole])
