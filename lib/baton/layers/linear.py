"""Linear layers, and how tensor parallelism shards them. The weight's format decides which kernel applies it."""

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

from baton.kernels.fusions import ActivationFusingLinear
from baton.kernels.interface import Activation
from baton.layers.module import Module, Shapes
from baton.layers.parallel import TensorParallelGroup
from baton.layers.weights import WeightLoader
from baton.protocol.kv_cache_spec import can_share, heads_of
from baton.quantization.base import ALL, WeightShard


class FusedLinear(Module):
    """One or more of a checkpoint's linear layers that take the same input, computed as one."""

    quantize_on_load = True

    def __init__(
        self, matrices: Sequence[WeightShard], bias: bool = False, activation: Activation | None = None
    ) -> None:
        self.prefix, self._matrices, self.bias, self.activation = matrices[0].name, tuple(matrices), bias, activation

    def matrices(self) -> list[WeightShard]:
        return list(self._matrices)

    def tensors(self) -> Shapes:
        return {f"{each.name}.bias": each.shape[:1] for each in self._matrices if self.bias}

    def activations_per_token(self) -> int:
        return 2 * sum(each.shard_shape[0] for each in self._matrices)

    def load(self, weights: WeightLoader) -> None:
        self._kernels, self.kernel = weights.kernels, weights.linear(self._matrices, self.bias, self.activation)

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernel(x)


class Linear(FusedLinear):
    """Every rank has all of it. With `shard` it is column-parallel: this rank computes only those outputs."""

    def __init__(self, prefix: str, inputs: int, outputs: int, bias: bool = False, shard: slice = ALL) -> None:
        super().__init__([WeightShard(prefix, (outputs, inputs), shard)], bias)


class QKVParallelLinear(FusedLinear):
    """`q_proj`, `k_proj` and `v_proj`, sharded by heads. Where there are fewer KV heads than ranks, they are copied."""

    def __init__(
        self,
        prefix: str,
        inputs: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        tp: TensorParallelGroup,
        bias: bool,
        fused_name: str | None = None,
    ) -> None:
        """With `fused_name`, the checkpoint has the three in one matrix of that name."""
        queries = tp.shard(heads, "num_attention_heads", head_size)
        if not can_share(kv_heads, tp.size):
            raise tp.size_error(f"neither divides num_key_value_heads ({kv_heads}) nor is a multiple of it")
        own = heads_of(kv_heads, tp.rank, tp.size)
        keys = slice(own.start * head_size, own.stop * head_size)
        parts = {"q_proj": (heads, queries), "k_proj": (kv_heads, keys), "v_proj": (kv_heads, keys)}
        matrices = [WeightShard(f"{prefix}.{name}", (n * head_size, inputs), rows) for name, (n, rows) in parts.items()]
        super().__init__(_fused(f"{prefix}.{fused_name}", matrices) if fused_name else matrices, bias)


class RowParallelLinear(FusedLinear):
    """Each rank multiplies its shard of the inputs. With `reduce`, an all-reduce sums the results."""

    def __init__(
        self, prefix: str, inputs: int, outputs: int, tp: TensorParallelGroup, bias: bool = False, reduce: bool = True
    ) -> None:
        columns = tp.shard(inputs, f"the inputs of {prefix}")
        super().__init__([WeightShard(prefix, (outputs, inputs), columns=columns)], bias)
        self._tp, self._outputs, self._reduce = tp, outputs, reduce and tp.size > 1

    def __call__(self, x: Tensor) -> Tensor:
        if not len(x):  # The last layer's attention returns no rows in a step that needs no logits.
            return x.new_empty(0, self._outputs)
        return self.reduced(self.kernel(x))

    def reduced(self, x: Tensor) -> Tensor:
        """All-reduces the kernel's result over the ranks, if this layer needs that."""
        return self._kernels.unfused(self._tp.all_reduce, self._outputs, x) if self._reduce else x


class GatedMLP(Module):
    """down_proj(activation(gate_proj(x)) * up_proj(x)), sharded by its intermediate size."""

    def __init__(
        self,
        prefix: str,
        hidden_size: int,
        intermediate_size: int,
        tp: TensorParallelGroup,
        activation: Activation = "silu",
        bias: bool = False,
        reduce: bool = True,
        fused_name: str | None = None,
        down_name: str = "down_proj",
    ) -> None:
        """With `fused_name`, the checkpoint has gate_proj and up_proj in one matrix of that name."""
        shape, rows = (intermediate_size, hidden_size), tp.shard(intermediate_size, "intermediate_size")
        gate_up = [WeightShard(f"{prefix}.{name}", shape, rows) for name in ("gate_proj", "up_proj")]
        self.gate_up_proj = FusedLinear(
            _fused(f"{prefix}.{fused_name}", gate_up) if fused_name else gate_up, bias, activation
        )
        self.down_proj = RowParallelLinear(f"{prefix}.{down_name}", intermediate_size, hidden_size, tp, bias, reduce)

    def __call__(self, x: Tensor) -> Tensor:
        if isinstance(down := self.down_proj.kernel, ActivationFusingLinear) and len(x):
            return self.down_proj.reduced(down.chain(self.gate_up_proj.kernel, x))
        return self.down_proj(self.gate_up_proj(x))


def _fused(name: str, parts: Sequence[WeightShard]) -> list[WeightShard]:
    """The same shards, of one matrix that has the parts' rows one after another."""
    *starts, outputs = accumulate((each.shape[0] for each in parts), initial=0)
    return [
        WeightShard(name, (outputs, each.shape[1]), slice(start + each.rows.start, start + each.rows.stop))
        for start, each in zip(starts, parts, strict=True)
    ]
