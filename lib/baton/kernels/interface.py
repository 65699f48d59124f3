"""What a model needs of a back end. All of them take the same page layout and the same index arrays."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from baton.protocol.kv_cache_spec import UNSCALED, KVScales
from baton.quantization.fp8 import Weight

MAX_CUDA_GRAPH_BATCH = 256
MAX_CPU_GRAPH_TOKENS = 64  # beyond this, Python is under a hundredth of a step


@dataclass(frozen=True)
class AttentionShape:
    """What every attention layer of a model has in common."""

    heads: int
    kv_heads: int
    head_size: int
    page_size: int
    windows: frozenset[int] = frozenset({0})  # each `window` that some layer passes to `attend`
    fp8: bool = False  # KV is stored in 8 bits, and not as the weights are


@dataclass(frozen=True)
class AttentionMetadata:
    """Where a step's T tokens, of S sequences, lie. Every array is int32, contiguous and on the host."""

    positions: Tensor  # [T] within the sequence
    slots: Tensor  # [T] page * page_size + offset: where the token's KV goes
    query_starts: Tensor  # [S + 1] sequence s has tokens [query_starts[s], query_starts[s + 1])
    page_starts: Tensor  # [S + 1] likewise, into `pages`
    pages: Tensor
    kv_lengths: Tensor  # [S] counting this step's tokens, which are the last of them


@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    weight: Tensor  # in the back end's activation dtype, on its device
    eps: float


class Product(Protocol):
    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """[T, inputs] to a new [T, outputs]. Each row of `addend` is laid out as the bias is, and is added with it."""


class Linear(Product, Protocol):
    """A linear layer, which owns its weight in whatever format suits its back end."""

    def rows(self, indices: Tensor) -> Tensor:
        """Rows of the weight as new activations, so that a tied embedding is stored once. `indices` is int64."""


Expert = tuple[Weight, Weight, Weight]  # gate, up and down


class Experts(Protocol):
    """Feed-forward blocks, each for a run of rows."""

    waits: bool  # for the device, so that no CUDA graph can hold it

    def __call__(self, x: Tensor, ends: Tensor) -> Tensor:
        """`ends` is int32, with the end of each one's run. Rows after the last may come back as any bytes."""


class LoRAKernel(Protocol):
    """What the adapters in some slots add to one layer, whose outputs are those of several parts, side by side."""

    def load(self, slot: int, pairs: Sequence[tuple[Tensor, Tensor] | None]) -> None:
        """For each part, [rank, inputs] and [outputs, rank], on the back end's device and in the storage dtype."""

    def __call__(self, x: Tensor, slots: Tensor) -> Tensor:
        """The layer's addend. `slots` is int32, with each row's, or -1. A recording reads it when it is played."""


class Attention(Protocol):
    """Attention planned for one batch, and used by each of its layers.

    `pages` is one layer of the pool: [pages, 2, kv_heads, page_size, head_size]. Slots beyond a sequence's length may
    hold any bytes, NaN included. Keys and values in FP8 are divided by their `scales` as they are stored.
    """

    def store(
        self,
        qkv: Tensor,
        pages: Tensor,
        rotary: Tensor,
        head_norms: tuple[Norm, Norm] | None,
        scales: KVScales = UNSCALED,
    ) -> Tensor:
        """Norm and rotate queries and keys, write keys and values to their slots, and return the queries.

        `qkv` is [T, (heads + 2 * kv_heads) * head_size], and may be overwritten. `rotary` is float32
        [positions, head_size]: cosines, then sines, of the pairs (i, i + head_size / 2). The result is for `attend`.
        """

    def attend(self, queries: Tensor, pages: Tensor, window: int, scales: KVScales = UNSCALED) -> Tensor:
        """Causal attention, as [T, heads * head_size]. A token sees the last `window` positions, or all if it is 0."""


class Kernels(Protocol):
    """A back end, for one storage dtype. Weights come on the host, in that dtype or FP8. It keeps no view of them."""

    name: str
    device: torch.device
    activation_dtype: torch.dtype

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        """`weight` is [outputs, inputs]."""

    def gated_linear(self, gate: Weight, up: Weight, bias: Tensor | None = None) -> Linear:
        """x to silu(gate x) * (up x). `bias` is the gate's, then up's, and so are its rows."""

    def experts(self, experts: Iterable[Expert]) -> Experts: ...

    def low_rank(self, inputs: int, outputs: Sequence[int], slots: int, rank: int) -> LoRAKernel:
        """With empty slots, for adapters of up to this rank."""

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        """Add `update` to `residual` in place, and return the norm of the sum. `update` may be overwritten."""

    def attention(self, shape: AttentionShape, batch: AttentionMetadata) -> Attention:
        """The result is valid until the next call."""


class FixedAttention(Attention, Protocol):
    """Decode attention for a fixed number of sequences, whose kernels read the same addresses in every step."""

    def plan(self, batch: AttentionMetadata) -> None:
        """Called outside the graph, before each replay."""


@runtime_checkable
class SupportsCudaGraphs(Protocol):
    """A back end whose decode steps can be captured as CUDA graphs, of up to MAX_CUDA_GRAPH_BATCH sequences."""

    def fixed_attention(self, shape: AttentionShape, sizes: Sequence[int], max_pages: int) -> Sequence[FixedAttention]:
        """One for each size, with up to `max_pages` pages a sequence. Only the one planned last is valid."""


@runtime_checkable
class SupportsCpuGraphs(Protocol):
    """A back end that can record its calls in a step of up to MAX_CPU_GRAPH_TOKENS tokens, and replay them."""

    def record(
        self, forward: Callable[[Tensor, Attention], Tensor], example: Tensor, attention: Attention
    ) -> Callable[[Tensor, Attention], Tensor]:
        """Return `forward` for inputs of this size. Its result is valid until the next recording is played.

        `forward` may compute only through this back end, and the tensors that it uses must outlive the recording.
        """
