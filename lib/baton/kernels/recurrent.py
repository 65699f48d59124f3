"""The kernel of recurrent layers: Mamba-2 and the gated delta net. This file defines it, and has its plain torch form.

Both pass queries, keys and values through a short causal convolution and SiLU. Each head then keeps a matrix S:

    dt = softplus(dt + dt_bias)
    S = exp(-rate * dt) * S
    S = S + outer(k, u)
    y = q @ S

In Mamba-2, q, k and v are called C, B and x. There u = dt * v, and skip * v is added to y. The gated delta net scales
q and k to length 1, divides q by sqrt(key_size), and has u = sigmoid(beta) * (v - k @ S).

The heads of a group share their queries and keys. Ranks divide the groups.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.device import upload
from baton.kernels.interface import Kernels

NO_SLOT = -1
_CHUNK_TOKENS = 64  # computed together, as matrix products


class RecurrentShape(NamedTuple):
    """The sizes of one group."""

    heads: int
    key_size: int
    value_size: int  # of one head
    conv_size: int

    @property
    def channels(self) -> int:
        """Of the convolution: the query, the key, and then each head's value."""
        return 2 * self.key_size + self.heads * self.value_size

    @property
    def state_size(self) -> int:
        return self.heads * self.key_size * self.value_size + (self.conv_size - 1) * self.channels

    def split(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Views of [..., state_size]: each head's SSM state S, and the conv state (last inputs, oldest first)."""
        matrices = self.heads * self.key_size * self.value_size
        return (
            states[..., :matrices].unflatten(-1, (self.heads, self.key_size, self.value_size)),
            states[..., matrices:].unflatten(-1, (self.conv_size - 1, self.channels)),
        )


@dataclass(frozen=True)
class RecurrentParams:
    """One rank's part of a layer. Every tensor is contiguous float32, on the back end's device."""

    shape: RecurrentShape
    conv_weight: Tensor  # [groups, conv_size, channels]
    conv_bias: Tensor  # [groups, channels]
    rate: Tensor  # [groups, heads], which is exp(A_log), or -A
    dt_bias: Tensor  # [groups, heads]
    skip: Tensor  # [groups, heads]: Mamba-2's D, or zeros
    norm_weight: Tensor  # [groups, heads * value_size]
    eps: float
    dt_limits: tuple[float, float] = (0.0, float("inf"))  # dt is clamped to these


class RecurrentInputs(NamedTuple):
    """Views into a layer's projections, of [T, groups, size]. Only the last dimension is sure to be contiguous."""

    queries: Tensor  # key_size
    keys: Tensor  # key_size
    values: Tensor  # heads * value_size
    gate: Tensor  # heads * value_size
    dt: Tensor  # heads
    beta: Tensor | None  # heads. Only the gated delta net has it.


@dataclass(frozen=True)
class StateMetadata:
    """Which state slots a step's T tokens, of S sequences, read and write. Every array is int32 and on the host.

    A sequence may write to the slot that it read, but no other sequence of the step then uses that slot.
    """

    query_starts: Tensor  # [S + 1] Sequence s has tokens [query_starts[s], query_starts[s + 1]).
    sources: Tensor  # [S] has the state before the sequence's first token. NO_SLOT stands for zeros.
    targets: Tensor  # [T] gets the state after that token, unless it is NO_SLOT


class RecurrentKernel(Protocol):
    """One for a model. All its recurrent layers use it, and a graph replays it with the latest plan."""

    def plan(self, metadata: StateMetadata) -> None:
        """Called before each step, outside any graph."""

    def __call__(self, inputs: RecurrentInputs, params: RecurrentParams, states: Tensor) -> Tensor:
        """`states` is float32 [slots, groups, state_size]. It returns the gated norm of y, as [T, all heads' values].

        Mamba-2 takes the RMS norm of y * silu(gate) over a group. The gated delta net takes that of y over a head,
        and multiplies it by silu(gate).
        """


@runtime_checkable
class SupportsRecurrent(Protocol):
    def recurrent(self, max_tokens: int) -> RecurrentKernel:
        """A fused kernel for steps of up to this many tokens. On a GPU, a CUDA graph must be able to hold it."""


class TorchRecurrent:
    """A run is a sequence's tokens up to the next whose state is stored. Sequences of one token go as one batch."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def plan(self, metadata: StateMetadata) -> None:
        starts, sources, targets = (each.long() for each in vars(metadata).values())
        single = (starts.diff() == 1) & (sources != NO_SLOT) & (targets[starts[:-1]] != NO_SLOT)
        rows = starts[:-1][single]
        self._singles = [upload(each, self._kernels.device) for each in (rows, sources[single], targets[rows])]
        self._others = []
        for number in (~single).nonzero().flatten().tolist():
            start, end = starts[number : number + 2].tolist()
            ends = sorted({*((targets[start:end] != NO_SLOT).nonzero().flatten() + start + 1).tolist(), end})
            runs = [(first, last, int(targets[last - 1])) for first, last in pairwise([start, *ends])]
            self._others.append((int(sources[number]), runs))

    def __call__(self, inputs: RecurrentInputs, params: RecurrentParams, states: Tensor) -> Tensor:
        outputs = params.norm_weight.numel()
        return self._kernels.unfused(partial(self._forward, inputs, params, states), outputs, inputs.values)

    def _forward(self, inputs: RecurrentInputs, params: RecurrentParams, states: Tensor, values: Tensor) -> Tensor:
        x, y = torch.cat(inputs[:3], dim=2).float(), torch.empty_like(values, dtype=torch.float32)
        dt = functional.softplus(inputs.dt.float() + params.dt_bias).clamp(*params.dt_limits)
        tokens = [x, dt] if inputs.beta is None else [x, dt, inputs.beta.float().sigmoid()]
        rows, sources, targets = self._singles
        if len(rows):
            state = states[sources]
            y[rows] = _advance(params, state, *(each[rows, None] for each in tokens))[:, 0]
            states[targets] = state
        for source, runs in self._others:
            state = torch.zeros_like(states[:1]) if source == NO_SLOT else states[source : source + 1].clone()
            for start, end, target in runs:
                for first, last in pairwise([*range(start, end, _CHUNK_TOKENS), end]):
                    y[first:last] = _advance(params, state, *(each[None, first:last] for each in tokens))[0]
                if target != NO_SLOT:
                    states[target] = state[0]
        gate = functional.silu(inputs.gate.float())
        if inputs.beta is None:
            y = functional.rms_norm(y * gate, y.shape[-1:], eps=params.eps)
        else:
            by_head = y.unflatten(2, (params.shape.heads, -1))
            y = functional.rms_norm(by_head, by_head.shape[-1:], eps=params.eps).flatten(2) * gate
        return (y * params.norm_weight).flatten(1).to(values.dtype)


def _advance(params: RecurrentParams, state: Tensor, x: Tensor, dt: Tensor, beta: Tensor | None = None) -> Tensor:
    """Move each of B states past L tokens in place, and return y. The inputs and y are [B, L, groups, size]."""
    shape, length = params.shape, x.shape[1]
    ssm_state, conv_state = shape.split(state)
    window = torch.cat([conv_state, x.transpose(1, 2)], dim=2)
    conv_state.copy_(window[:, :, length:])
    terms = (window[:, :, at : at + length] * params.conv_weight[:, at, None] for at in range(shape.conv_size))
    x = functional.silu(sum(terms, params.conv_bias[:, None]))

    # From here on, each is [B, groups, heads or 1, L, size].
    q, k = x[:, :, None, :, : 2 * shape.key_size].chunk(2, dim=-1)
    v = x[..., 2 * shape.key_size :].unflatten(3, (shape.heads, -1)).transpose(2, 3)
    dt = dt.permute(0, 2, 3, 1)[..., None]
    log_decay = -params.rate[:, :, None, None] * dt
    since_start = log_decay.cumsum(dim=3).exp()
    # between[t, s] is the decay from token s to token t. A difference of two running sums would lose precision.
    between = log_decay.expand(-1, -1, -1, -1, length).tril(-1).cumsum(dim=3).exp().tril()
    if beta is None:
        u = dt * v
    else:
        q, k = (each * (each.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
        q, beta = q * shape.key_size**-0.5, beta.permute(0, 2, 3, 1)[..., None]
        u = beta * (v - since_start * (k @ ssm_state))
        if length > 1:  # Each token's u also depends on those of the earlier tokens.
            u = torch.linalg.solve_triangular(beta * between * (k @ k.mT), u, upper=False, unitriangular=True)
    y: Tensor = since_start * (q @ ssm_state) + (between * (q @ k.mT)) @ u + params.skip[:, :, None, None] * v
    ssm_state.mul_(since_start[..., -1:, :]).add_((between[..., -1:, :].mT * k).mT @ u)
    return y.permute(0, 3, 1, 2, 4).flatten(3)
