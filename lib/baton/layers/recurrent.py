"""Layers with a recurrent state in place of KV: Mamba-2 and the gated delta net. See `kernels/recurrent.py`."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from baton.kernels.recurrent import RecurrentInputs, RecurrentParams, RecurrentShape
from baton.layers.attention import ForwardBatch
from baton.layers.linear import FusedLinear, RowParallelLinear
from baton.layers.module import Module, Shapes
from baton.layers.parallel import TensorParallelGroup
from baton.layers.weights import WeightLoader
from baton.protocol.kv_cache_spec import StateSpec
from baton.quantization.base import WeightShard
from baton.utils.errors import BatonError


class RecurrentLayer(Module):
    """What the two have in common. A subclass declares its projections. `groups` is the number on all ranks."""

    params: RecurrentParams
    out_proj: RowParallelLinear

    def __init__(self, prefix: str, layer: int, groups: int, shape: RecurrentShape, eps: float, own: slice) -> None:
        """`layer` counts only recurrent layers. `own` has this rank's groups."""
        self.prefix, self.layer, self.groups, self.shape, self.eps = prefix, layer, groups, shape, eps
        self._own, self._own_groups = own, len(range(groups)[own])
        self._values = shape.heads * shape.value_size  # of one group

    def tensors(self) -> Shapes:
        heads = (self.groups * self.shape.heads,)
        conv = self.groups * self.shape.channels, 1, self.shape.conv_size
        return {f"{self.prefix}.conv1d.weight": conv, f"{self.prefix}.A_log": heads, f"{self.prefix}.dt_bias": heads}

    def activations_per_token(self) -> int:
        return 4 * self._own_groups * self.shape.channels

    def _shards(self, name: str, inputs: int, sizes: Sequence[int]) -> list[WeightShard]:
        """This rank's rows of each part of a matrix. A part has its size in rows for each group."""
        *starts, outputs = accumulate((self.groups * size for size in sizes), initial=0)
        own = self._own
        rows = [slice(at + own.start * size, at + own.stop * size) for at, size in zip(starts, sizes, strict=True)]
        return [WeightShard(f"{self.prefix}.{name}", (outputs, inputs), each) for each in rows]

    def _by_group(self, projected: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """Views of the parts that `_shards` gave, as [T, groups, size]."""
        parts = projected.split([self._own_groups * size for size in sizes], dim=1)
        return [part.unflatten(1, (self._own_groups, size)) for part, size in zip(parts, sizes, strict=True)]

    def _read(self, weights: WeightLoader, name: str, sizes: Sequence[int] = ()) -> list[Tensor]:
        """This rank's groups of each part of a tensor, in float32, as [groups, size, ...]."""
        whole = weights.tensor(f"{self.prefix}.{name}", torch.float32)
        parts = whole.split([self.groups * size for size in sizes]) if sizes else [whole]
        return [part.unflatten(0, (self.groups, -1))[self._own].contiguous() for part in parts]

    def _scan(self, inputs: RecurrentInputs, batch: ForwardBatch) -> Tensor:
        assert batch.recurrent
        y = batch.recurrent.kernel(inputs, self.params, batch.recurrent.states[self.layer])
        if batch.after_state:
            batch.after_state(self.layer)
        return self.out_proj(y)


class GatedDeltaNet(RecurrentLayer):
    """A group is a key head. With `fused`, each group's projections are stored side by side, as in Qwen3-Next."""

    def __init__(
        self,
        prefix: str,
        layer: int,
        hidden_size: int,
        key_heads: int,
        shape: RecurrentShape,
        eps: float,
        tp: TensorParallelGroup,
        fused: bool,
    ) -> None:
        super().__init__(prefix, layer, key_heads, shape, eps, tp.shard(key_heads, "linear_num_key_heads"))
        self.fused, self._qkv = fused, [shape.key_size, shape.key_size, self._values]
        if fused:
            qkvz = self._shards("in_proj_qkvz", hidden_size, [shape.channels + self._values])
            ba = self._shards("in_proj_ba", hidden_size, [2 * shape.heads])
        else:
            qkvz = self._shards("in_proj_qkv", hidden_size, self._qkv)
            qkvz += self._shards("in_proj_z", hidden_size, [self._values])
            ba = [each for name in "ba" for each in self._shards(f"in_proj_{name}", hidden_size, [shape.heads])]
        # Checkpoints do not quantize b and a, so those are a layer of their own.
        self.in_proj_qkvz, self.in_proj_ba = FusedLinear(qkvz), FusedLinear(ba)
        self.out_proj = RowParallelLinear(f"{prefix}.out_proj", key_heads * self._values, hidden_size, tp)

    def tensors(self) -> Shapes:
        return super().tensors() | {f"{self.prefix}.norm.weight": (self.shape.value_size,)}

    def load(self, weights: WeightLoader) -> None:
        conv = torch.cat(self._read(weights, "conv1d.weight", self._qkv), dim=1)[:, :, 0]
        (log_rate,), (dt_bias,) = self._read(weights, "A_log"), self._read(weights, "dt_bias")
        norm = weights.tensor(f"{self.prefix}.norm.weight", torch.float32)
        self.params = RecurrentParams(
            self.shape,
            conv_weight=conv.mT.contiguous(),
            conv_bias=conv.new_zeros(conv.shape[:2]),
            rate=log_rate.exp(),
            dt_bias=dt_bias,
            skip=torch.zeros_like(dt_bias),
            norm_weight=norm.repeat(self._own_groups, self.shape.heads),
            eps=self.eps,
        )

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        queries, keys, values, gate = self._split(self.in_proj_qkvz(x), [*self._qkv, self._values])
        beta, dt = self._split(self.in_proj_ba(x), [self.shape.heads] * 2)
        return self._scan(RecurrentInputs(queries, keys, values, gate, dt, beta), batch)

    def _split(self, projected: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        if self.fused:
            return list(projected.unflatten(1, (self._own_groups, sum(sizes))).split(sizes, dim=2))
        return self._by_group(projected, sizes)


class Mamba2Mixer(RecurrentLayer):
    """`shape.key_size` is the state size, and `shape.value_size` the size of a head."""

    def __init__(
        self,
        prefix: str,
        layer: int,
        hidden_size: int,
        groups: int,
        shape: RecurrentShape,
        eps: float,
        tp: TensorParallelGroup,
        *,
        bias: bool = False,
        conv_bias: bool = True,
        dt_limits: tuple[float, float] = (0.0, float("inf")),
    ) -> None:
        super().__init__(prefix, layer, groups, shape, eps, tp.shard(groups, "the number of Mamba groups"))
        self.conv_bias, self.dt_limits = conv_bias, dt_limits
        self._xbc = [self._values, shape.key_size, shape.key_size]
        self._sizes = [self._values, *self._xbc, shape.heads]  # z, x, B, C and dt
        self.in_proj = FusedLinear(self._shards("in_proj", hidden_size, self._sizes), bias)
        self.out_proj = RowParallelLinear(f"{prefix}.out_proj", groups * self._values, hidden_size, tp, bias)

    def tensors(self) -> Shapes:
        sizes = {"D": self.shape.heads, "norm.weight": self._values}
        sizes |= {"conv1d.bias": self.shape.channels} if self.conv_bias else {}
        return super().tensors() | {f"{self.prefix}.{name}": (self.groups * size,) for name, size in sizes.items()}

    def load(self, weights: WeightLoader) -> None:
        def channels(name: str) -> Tensor:
            return torch.cat(self._read(weights, name, self._xbc)[::-1], dim=1)  # The kernel's order is C, B, x.

        conv = channels("conv1d.weight")[:, :, 0]
        log_rate, dt_bias, skip, norm = (self._read(weights, it)[0] for it in ("A_log", "dt_bias", "D", "norm.weight"))
        self.params = RecurrentParams(
            self.shape,
            conv_weight=conv.mT.contiguous(),
            conv_bias=channels("conv1d.bias") if self.conv_bias else conv.new_zeros(conv.shape[:2]),
            rate=log_rate.exp(),
            dt_bias=dt_bias,
            skip=skip,
            norm_weight=norm,
            eps=self.eps,
            dt_limits=self.dt_limits,
        )

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        gate, values, keys, queries, dt = self._by_group(self.in_proj(x), self._sizes)
        return self._scan(RecurrentInputs(queries, keys, values, gate, dt, None), batch)


def heads_per_group(heads: int, heads_key: str, groups: int, groups_key: str) -> int:
    if heads % groups:
        raise BatonError(f"config.json: {groups_key} ({groups}) must divide {heads_key} ({heads})")
    return heads // groups


def state_spec(layers: Sequence[RecurrentLayer]) -> StateSpec | None:
    """A model's recurrent layers all have the same sizes."""
    return StateSpec(len(layers), layers[0].groups, layers[0].shape.state_size) if layers else None
