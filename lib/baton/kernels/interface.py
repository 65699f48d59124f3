"""What the layers need of a back end. Every back end takes the same page layout and the same index arrays."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from baton.kernels.metadata import AttentionMetadata
from baton.kernels.quantized import Matrix, QuantizedMatrix
from baton.protocol.kv_cache_spec import UNSCALED, KVScales

MAX_CUDA_GRAPH_TOKENS = 512  # A larger step is bound by the GPU and not by launches, so it needs no graph.
MAX_DECODE_TOKENS = 32  # On a GPU, a segment of up to this many tokens takes the decode kernel.
MAX_CPU_GRAPH_TOKENS = 64  # In a larger step, Python takes under a hundredth of the time.


class ClampedSwiGLU(NamedTuple):
    """gpt-oss's (up + 1) * gate * sigmoid(alpha * gate), with gate at most `limit`, and up within `limit` of 0."""

    alpha: float
    limit: float


Activation = Literal["silu", "gelu_tanh", "relu2"] | ClampedSwiGLU


def is_gated(activation: Activation | None) -> bool:
    """Whether it takes a gate's outputs and then up's, and gives half as many. "relu2" is max(x, 0) ** 2."""
    return activation not in (None, "relu2")


class Routing(NamedTuple):
    """A token takes the `top_k` experts with the best scores, and their scores are its weights.

    With groups, it takes them only from the `top_groups` best. A group counts as the sum of its two best scores.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # The weights are divided by their sum,
    scale: float = 1.0  # and then multiplied by this.
    groups: int = 1
    top_groups: int = 1


class Expert(NamedTuple):
    """An MLP. If its activation is gated, `up` has the gate's rows and then up's."""

    up: Matrix
    down: Matrix
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


class AttentionParams(NamedTuple):
    """What may differ between the attention layers of one model."""

    window: int = 0  # A token attends to this many positions, its own included. 0 is full attention.
    scale: float | None = None  # of the scores. The default is head_size ** -0.5.
    soft_cap: float = 0.0  # If set, scores become soft_cap * tanh(scores / soft_cap).
    sinks: bool = False  # Each head has one more score in its softmax, which has no value.
    value_size: int = 0  # If set, only this many of each head's results are used, and a back end may return no more.


@dataclass(frozen=True)
class AttentionShape:
    """What the attention layers of a cache group have in common, on one rank."""

    heads: int
    kv_heads: int
    head_size: int
    page_size: int
    params: frozenset[AttentionParams] = frozenset({AttentionParams()})  # each that some layer passes to `attend`
    fp8: bool = False  # KV is stored in FP8, and not in the dtype of the weights.
    planes: int = 2  # as in KVCacheSpec. With 1, the keys are also the values.

    @property
    def qkv_size(self) -> int:
        return (self.heads + self.planes * self.kv_heads) * self.head_size


@dataclass(frozen=True)
class RMSNormParams:
    """The parameters of an RMS norm, which multiplies by `weight`, or by `1 + weight` as Gemma does."""

    weight: Tensor  # in the back end's activation dtype, on its device
    eps: float
    plus_one: bool = False
    update_scale: float = 1.0  # `add_norm` multiplies the update by it.

    @cached_property
    def gain(self) -> Tensor:
        """In float32, since adding 1 in 16 bits would round the weight away."""
        return self.weight.float() + 1 if self.plus_one else self.weight.float()


class LinearKernel(Protocol):
    """A matrix product, which holds its weight in whatever layout suits its back end."""

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """[T, inputs] to a new [T, outputs]. Each row of `addend` is added with the bias, before any activation."""

    def rows(self, indices: Tensor) -> Tensor:
        """Rows of the weight as new activations, so that a tied embedding is stored once. `indices` is int64."""


class ExpertsKernel(Protocol):
    """The experts that one rank holds of a layer."""

    synchronizes: bool  # It waits for the device, so no CUDA graph can hold it.

    def __call__(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        """The weighted sum of each token's experts, as a new tensor. The last two arguments come from `route`.

        `topk_ids` counts all ranks' experts, and those of other ranks add nothing.
        """


class LoRAKernel(Protocol):
    """The LoRA slots of one linear layer, whose outputs are those of several matrices, side by side."""

    def load(self, slot: int, pairs: Sequence[tuple[Tensor, Tensor] | None]) -> None:
        """For each matrix, A [rank, inputs] and B [outputs, rank], on the back end's device, in the storage dtype."""

    def __call__(self, x: Tensor, slots: Tensor) -> Tensor:
        """The layer's addend. `slots` is int32, with each row's slot or -1. A graph reads it when it is replayed."""


class AttentionKernel(Protocol):
    """Paged attention, planned for one step of one cache group, and used by each of the group's layers.

    `pages` is one layer of the pool: [pages, planes, kv_heads, page_size, head_size]. Slots beyond a sequence's length
    may hold any bytes, NaN included. Keys and values in FP8 are divided by their `scales` as they are stored.
    """

    def store(
        self,
        qkv: Tensor,
        pages: Tensor,
        rotary: Tensor | None = None,
        qk_norms: tuple[RMSNormParams, RMSNormParams] | None = None,
        scales: KVScales = UNSCALED,
    ) -> Tensor:
        """Write keys and values to their slots, and return the queries in the form that `attend` takes.

        `qkv` is [T, qkv_size], and may be overwritten. Two steps that many models have can be fused in before the
        write: a norm of each query and key head, and then their rotation by a table from `RotaryEmbedding`.
        A table that is narrower than a head rotates only the head's first dimensions.
        """

    def attend(
        self,
        queries: Tensor,
        pages: Tensor,
        params: AttentionParams,
        scales: KVScales = UNSCALED,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention, as [T, heads * head_size]. `sinks` has one score for each head."""


class Kernels(Protocol):
    """A back end, for one storage dtype. It copies weights, which arrive in that dtype on the host or its device."""

    name: str
    device: torch.device
    activation_dtype: torch.dtype

    def linear(self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None) -> LinearKernel:
        """`weight` is [outputs, inputs]. With a gated activation it is gate_up_proj, and gives half as many outputs."""

    def float32_linear(self, weight: Tensor, bias: Tensor | None = None) -> LinearKernel:
        """`weight`, `bias` and the result are float32, whatever the storage dtype."""

    def route(self, logits: Tensor, routing: Routing, correction_bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The float32 weights and the integer ids of each token's experts, both [T, top_k].

        `correction_bias` is float32. It is added to the scores for choosing, and does not enter the weights.
        """

    def add_gated(self, x: Tensor, update: Tensor, gate: Tensor | None = None) -> Tensor:
        """Add `update` to `x` in place, and return `x`. With a `gate` of [T, 1], add `update * sigmoid(gate)`."""

    def mul_sigmoid(self, x: Tensor, gate: Tensor) -> Tensor:
        """Multiply `x` in place by the sigmoid of `gate`, which has its shape, and return `x`."""

    def lora(self, inputs: int, outputs: Sequence[int], slots: int, rank: int) -> LoRAKernel:
        """Empty slots, for adapters of up to this rank."""

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: RMSNormParams) -> Tensor:
        """Add the scaled `update` to `residual` in place, and return the sum's norm. `update` may be overwritten."""

    def attention(self, shape: AttentionShape, metadata: AttentionMetadata, group: int = 0) -> AttentionKernel:
        """The result is valid until the next call for the same cache group."""

    def unfused(self, function: Callable[..., Tensor], outputs: int, x: Tensor, *others: Tensor) -> Tensor:
        """Return `function(x, *others)`, which is [len(x), outputs].

        A layer does all its plain torch work through this call, so that a CPU graph can run it again at each replay.
        """


@runtime_checkable
class SupportsFp8(Protocol):
    def fp8_linear(
        self, values: Tensor, scales: Tensor, bias: Tensor | None, activation: Activation | None
    ) -> LinearKernel | None:
        """Like `linear`, for a weight as `fp8.dequantize` takes it. None if this shape has no kernel here."""


@runtime_checkable
class SupportsQuantized(Protocol):
    def quantized_linear(
        self, weight: QuantizedMatrix, bias: Tensor | None, activation: Activation | None
    ) -> LinearKernel | None:
        """Like `linear`. The activations are not quantized. None if this weight has no kernel here."""


@runtime_checkable
class SupportsFusedExperts(Protocol):
    def fused_experts(
        self, experts: Iterable[Expert], local_experts: range, activation: Activation
    ) -> ExpertsKernel | None:
        """`local_experts` has their expert ids. None if they have no kernel here.

        Each is read as it is taken, so keep none. Every `up` has the same shape and format, as has every `down`.
        """


@runtime_checkable
class SupportsFusedMLA(Protocol):
    def complete_latent_qkv(
        self,
        qkv: Tensor,
        q_rope: Tensor,
        kv: Tensor,
        norm: RMSNormParams,
        rotary: Tensor,
        positions: Tensor,
        interleaved: bool,
    ) -> None:
        """For MLA. `qkv` is [T, heads + 1, latent + rope]: the queries, and then the cache entry.

        It writes all but the queries' latent parts: `q_rope` rotated, the latent of `kv` normed, and its key rotated.
        """


class DeviceAttentionKernel(AttentionKernel, Protocol):
    """Attention whose kernels read the positions from device memory."""

    @property
    def sequence_positions(self) -> Tensor:
        """As in AttentionMetadata, on the device."""

    def rewind(self, rejected: Tensor) -> None:
        """Moves each sequence's tokens back by this many positions. `rejected` is int32 [S], on the device.

        It must be 0 for a segment of more than MAX_DECODE_TOKENS.
        """


class FixedAttentionKernel(DeviceAttentionKernel, Protocol):
    """For a fixed number of rows, with the same launches in every step. Rows after a step's tokens are padding."""

    def plan(self, metadata: AttentionMetadata | None) -> None:
        """Called outside the graph, before each replay. With None, all rows are padding."""


@runtime_checkable
class SupportsCudaGraphs(Protocol):
    def attention(
        self, shape: AttentionShape, metadata: AttentionMetadata, group: int = 0
    ) -> DeviceAttentionKernel: ...

    def fixed_attention(
        self, shape: AttentionShape, sizes: Sequence[int], max_pages: int
    ) -> Sequence[FixedAttentionKernel]:
        """One for each number of rows, for block tables of `max_pages` in all. Only the one planned last is valid."""


CpuGraph = Callable[[Tensor, Sequence[AttentionKernel]], Tensor]
"""From embeddings, and the attention of each cache group, to logits."""


@runtime_checkable
class SupportsCpuGraphs(Protocol):
    def record(self, forward: CpuGraph, example: Tensor, attention: Sequence[AttentionKernel]) -> CpuGraph:
        """Return `forward` for inputs of this size. Its result is valid until the next graph is replayed.

        `forward` may compute only through this back end, and the tensors that it uses must outlive the graph.
        """
