"""One rank's KV pages and recurrent states, and the metadata with which a step's kernels find them."""

import mmap
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

import torch
from torch import Tensor

from baton.engine.plan import SequenceSegment
from baton.kernels.device import joined, upload
from baton.kernels.interface import AttentionKernel, SupportsCudaGraphs
from baton.kernels.metadata import AttentionMetadata, attention_metadata
from baton.kernels.recurrent import NO_SLOT, StateMetadata
from baton.kernels.selector import choose_recurrent
from baton.layers.attention import ForwardBatch, LayerCache, StateCache
from baton.layers.recurrent import GatedDeltaNet
from baton.models.base import CausalLM
from baton.protocol.kv_cache_spec import UNSCALED, KVCacheSpec
from baton.utils.errors import BatonError

_PADDING = SequenceSegment(-1, 0, [0], [])


class KVPool:
    def __init__(self, model: CausalLM, spec: KVCacheSpec, pages: int, state_slots: int, max_tokens: int) -> None:
        """`spec` is that of all ranks together."""
        self.spec, self.shapes, self._kernels = spec, model.group_shapes(spec), model.kernels
        self._pages, self.max_tokens = pages, max_tokens
        self._cuda_kernels = model.kernels if isinstance(model.kernels, SupportsCudaGraphs) else None
        # Whether the device can move positions back by the rejected draft tokens. Recurrent models need the host to.
        self.rewinds_on_device = bool(self._cuda_kernels) and not spec.state
        self._own, self._state_slots = spec.of_rank(model.tp.rank), state_slots
        if state := self._own.state:
            first = model.recurrent_layers()[0]
            delta = isinstance(first, GatedDeltaNet)
            self._recurrent = choose_recurrent(model.kernels, first.shape, state.groups, delta, max_tokens)
        self.allocate()

    def allocate(self) -> None:
        """Pages and states share one allocation, which a transport registers."""
        own, kernels, caches = self._own, self._kernels, {}
        kv_bytes, state_bytes = (
            self._pages * own.page_bytes,
            self._state_slots * own.state.slot_bytes if own.state else 0,
        )
        self.memory = allocate_memory(kv_bytes + state_bytes, kernels.device)
        shape = own.pool_layers, self._pages, own.planes, own.kv_heads, own.page_size, own.head_size
        self.tensor = self.memory[:kv_bytes].view(getattr(torch, own.dtype)).view(shape)
        self.recurrent: StateCache | None = None
        if state := own.state:
            states = self.memory[kv_bytes:].view(torch.float32).view(state.layers, -1, state.groups, state.size)
            self.recurrent = StateCache(self._recurrent, states)
        for group, (layers, _) in enumerate(self.spec.groups):
            for layer, pages in zip(layers, self.tensor, strict=False):
                scales = self.spec.scales[layer] if self.spec.scales else UNSCALED
                caches[layer] = LayerCache(group, pages, (scales[0], scales[self.spec.planes - 1]))
        self.caches = [caches[layer] for layer in range(self.spec.layers)]

    def free(self) -> None:
        self.memory, self.tensor = self.memory.new_empty(0), self.tensor.new_empty(0)
        self.caches, self.recurrent = [], None

    def forward_batch(self, segments: Sequence[SequenceSegment], rejected: Tensor | None = None) -> ForwardBatch:
        """Plans the attention of each cache group, and the recurrent layers.

        With `rewinds_on_device`, each segment really starts at `start - rejected`, which is int32 and on the device.
        """
        self.plan_states(segments)
        metadata = step_metadata(segments, self.spec)
        if cuda := self._cuda_kernels:
            on_device = [cuda.attention(self.shapes[group], each, group) for group, each in enumerate(metadata)]
            if rejected is not None:
                for kernel in on_device:
                    kernel.rewind(rejected)
            return self.batch_of(on_device, on_device[0].sequence_positions)
        attention = [self._kernels.attention(self.shapes[group], each, group) for group, each in enumerate(metadata)]
        return self.batch_of(attention, upload(metadata[0].sequence_positions, self._kernels.device))

    def batch_of(self, attention: Sequence[AttentionKernel], positions: Tensor) -> ForwardBatch:
        return ForwardBatch(self.caches, attention, positions, recurrent=self.recurrent)

    def plan_states(self, segments: Sequence[SequenceSegment], padding: int = 0) -> None:
        if self.recurrent:
            self.recurrent.kernel.plan(state_metadata([*segments, *[_PADDING] * padding]))


def state_metadata(segments: Sequence[SequenceSegment]) -> StateMetadata:
    """A segment without slots, such as padding, starts from the empty state and stores none."""
    starts = list(accumulate([len(each.tokens) for each in segments], initial=0))
    sources, targets = [NO_SLOT] * len(segments), [NO_SLOT] * starts[-1]
    for number, segment in enumerate(segments):
        if slots := segment.state:
            sources[number] = NO_SLOT if slots.source is None else slots.source
            for row, slot in slots.targets:
                targets[starts[number] + row] = slot
    return StateMetadata(*(joined([each]).int() for each in (starts, sources, targets)))


def step_metadata(segments: Sequence[SequenceSegment], spec: KVCacheSpec) -> list[AttentionMetadata]:
    """For each cache group. The segments must have whole block tables, as those of an InputBatch do."""
    starts, counts = [each.start for each in segments], [len(each.tokens) for each in segments]
    tables = zip(*[each.pages for each in segments], strict=True)
    return [
        attention_metadata(starts, counts, own, spec.page_size, group.window)
        for group, own in zip(spec.groups, tables, strict=True)
    ]


def allocate_memory(size: int, device: torch.device) -> Tensor:
    try:
        if device.type != "cpu":
            return torch.empty(size, dtype=torch.uint8, device=device)
        # A private anonymous mapping is page-aligned, and takes memory only where it has been written.
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # Only Linux has it. It takes a fifth off decode attention.
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=torch.uint8)
    except (OSError, OverflowError, torch.OutOfMemoryError):
        raise BatonError(f"A KV pool of {size >> 20} MiB does not fit on {device}: lower kvCacheTokens") from None
