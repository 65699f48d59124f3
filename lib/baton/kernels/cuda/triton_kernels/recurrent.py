"""Mamba-2 and the gated delta net, as `kernels.recurrent` defines them: a convolution, a scan and a gated norm.

FlashInfer's kernels for these take other layouts of the state, and cannot store it in the middle of a prompt.

A sequence may overwrite the slot that it read. Each part of a matrix S is read and written by one program. The
convolution's history is read by several, so it is copied aside first, and the last kernel writes the new one.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.device import pinned
from baton.kernels.interface import MAX_CUDA_GRAPH_TOKENS
from baton.kernels.recurrent import RecurrentInputs, RecurrentParams, StateMetadata

_CHUNK_LEVELS = 5  # A chunk has 2 ** this many tokens.
_CHUNK_VALUES, _CHUNK_WARPS = 16, 2  # for each program
_BLOCK_CHANNELS = 512
_BLOCK_VALUES = 32
_SEQUENCES_AT_ONCE = 4  # of several tokens, in a CUDA graph
# These are read one value at a time, so where they lie in a model's projection need not be compiled in.
_GATES = ["dts", "dt_stride", "dt_group_stride", "betas", "beta_stride", "beta_group_stride"]


class TritonRecurrent:
    """Sequences of one token take a kernel of their own.

    The launches of a step that a CUDA graph could hold depend only on its number of tokens.
    """

    def __init__(self, max_tokens: int, device: torch.device) -> None:
        # For each token: its sequence, its offset in that, the sequence's source slot, and its own target slot.
        self._tokens = torch.zeros(max_tokens, 4, dtype=torch.int32, device=device)
        # The number of sequences of one token, and of all. Then each one's first token and its end, the former first.
        self._spans = torch.zeros(1 + max_tokens, 2, dtype=torch.int32, device=device)
        self._sequences = self._singles = 0

    def plan(self, metadata: StateMetadata) -> None:
        starts = metadata.query_starts.numpy()
        counts = np.diff(starts)
        sequences = np.arange(len(counts)).repeat(counts)
        offsets = np.arange(len(sequences)) - starts[sequences]
        tokens = np.stack([sequences, offsets, metadata.sources.numpy()[sequences], metadata.targets.numpy()], axis=1)
        spans = np.stack([starts[:-1], starts[1:]], axis=1)[np.argsort(counts > 1, kind="stable")]
        self._sequences, self._singles = len(counts), int((counts == 1).sum())
        spans = np.concatenate([[[self._singles, self._sequences]], spans])
        for buffer, rows in (self._tokens, tokens), (self._spans, spans):
            buffer[: len(rows)].copy_(pinned(torch.from_numpy(rows).int(), buffer.device), non_blocking=True)

    def __call__(self, inputs: RecurrentInputs, params: RecurrentParams, states: Tensor) -> Tensor:
        shape, raw = params.shape, torch.cat(inputs[:3], dim=2)
        (count, groups, channels), matrices = raw.shape, shape.heads * shape.key_size * shape.value_size
        x, y = torch.empty_like(raw), raw.new_empty(inputs.values.shape, dtype=torch.float32)
        sequences, singles, longer = self._sequences, self._singles, self._sequences - self._singles
        if count <= MAX_CUDA_GRAPH_TOKENS:
            sequences, singles, longer = count, count, min(count // 2, _SEQUENCES_AT_ONCE)
        history = raw.new_empty(sequences, groups, shape.conv_size - 1, channels, dtype=torch.float32)
        layout = states, states.stride(0), states.stride(1), self._tokens
        conv: dict[str, Any] = {
            "GROUPS": groups,
            "CHANNELS": channels,
            "CONV": shape.conv_size,
            "CONV_STATE_OFFSET": matrices,
        }
        _convolve[count, groups, triton.cdiv(channels, _BLOCK_CHANNELS)](
            *layout, raw, history, x, params.conv_weight, params.conv_bias, BLOCK=_BLOCK_CHANNELS, **conv
        )

        gates = [inputs.dt, *inputs.dt.stride()[:2], inputs.beta]
        gates += (0, 0) if inputs.beta is None else inputs.beta.stride()[:2]
        weights = params.rate, params.dt_bias, params.skip, *map(float, params.dt_limits)
        sizes = {"GROUPS": groups, "HEADS": shape.heads, "KEY_SIZE": shape.key_size, "VALUE_SIZE": shape.value_size}
        sizes |= {"BLOCK_KEYS": max(16, triton.next_power_of_2(shape.key_size))}
        heads = groups * shape.heads
        if singles:
            _scan_token[singles, heads, triton.cdiv(shape.value_size, _BLOCK_VALUES)](
                *layout, self._spans, x, y, *gates, *weights, BLOCK_VALUES=_BLOCK_VALUES, **sizes
            )
        if longer:
            _scan_chunks[longer, heads, triton.cdiv(shape.value_size, _CHUNK_VALUES)](
                *layout,
                self._spans,
                x,
                y,
                *gates,
                *weights,
                BLOCK_VALUES=_CHUNK_VALUES,
                LEVELS=_CHUNK_LEVELS,
                num_warps=_CHUNK_WARPS,
                **sizes,
            )

        result = raw.new_empty(count, params.norm_weight.numel())
        _norm_and_store_history[count, groups](
            *layout,
            raw,
            history,
            y,
            result,
            inputs.gate,
            *inputs.gate.stride()[:2],
            params.norm_weight,
            float(params.eps),
            DELTA=inputs.beta is not None,
            HEADS=shape.heads,
            VALUE_SIZE=shape.value_size,
            BLOCK_HEADS=triton.next_power_of_2(shape.heads),
            BLOCK_VALUES=triton.next_power_of_2(shape.value_size),
            BLOCK=_BLOCK_CHANNELS,
            **conv,
        )
        return result


@triton.jit
def _convolve(
    states: tl.tensor,
    slot_stride: tl.tensor,
    group_stride: tl.tensor,
    tokens: tl.tensor,
    raw: tl.tensor,
    history: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    CONV: tl.constexpr,
    CONV_STATE_OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    channels = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    inside, row = channels < CHANNELS, (token * GROUPS + group) * CHANNELS + channels
    sequence, offset = tl.load(tokens + 4 * token).to(tl.int64), tl.load(tokens + 4 * token + 1)
    source = tl.load(tokens + 4 * token + 2).to(tl.int64)
    states += source * slot_stride + group * group_stride + CONV_STATE_OFFSET + channels
    history += (sequence * GROUPS + group) * (CONV - 1) * CHANNELS + channels
    total = tl.load(bias + group * CHANNELS + channels, inside, 0.0)
    for tap in tl.static_range(CONV):
        is_new = offset + tap >= CONV - 1
        old = tl.load(states + (offset + tap) * CHANNELS, inside & ~is_new & (source >= 0), 0.0)
        new = tl.load(raw + row + (tap + 1 - CONV) * GROUPS * CHANNELS, inside & is_new, 0.0)
        total += (old + new.to(tl.float32)) * tl.load(weight + (group * CONV + tap) * CHANNELS + channels, inside, 0.0)
        if tap < CONV - 1:
            tl.store(history + tap * CHANNELS, old, inside & (offset == 0))
    tl.store(x + row, total * tl.sigmoid(total), inside)


@triton.jit
def _step_size(dt: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """softplus, clamped. Where exp(-|dt|) is too small to survive adding 1, it is its own log1p."""
    small = tl.exp(-tl.abs(dt))
    dt = tl.maximum(dt, 0.0) + tl.where(small < 3e-4, small, tl.log(1.0 + small))
    return tl.minimum(tl.maximum(dt, low), high)


@triton.jit(do_not_specialize=_GATES)
def _scan_token(
    states: tl.tensor,
    slot_stride: tl.tensor,
    group_stride: tl.tensor,
    tokens: tl.tensor,
    spans: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    dts: tl.tensor,
    dt_stride: tl.tensor,
    dt_group_stride: tl.tensor,
    betas: tl.tensor,
    beta_stride: tl.tensor,
    beta_group_stride: tl.tensor,
    rates: tl.tensor,
    dt_biases: tl.tensor,
    skips: tl.tensor,
    dt_low: tl.tensor,
    dt_high: tl.tensor,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
) -> None:
    if tl.program_id(0) >= tl.load(spans):
        return
    token, number = tl.load(spans + 2 + 2 * tl.program_id(0)).to(tl.int64), tl.program_id(1)
    group, head = number // HEADS, number % HEADS
    keys, values = tl.arange(0, BLOCK_KEYS), tl.program_id(2) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
    is_key, is_value = keys < KEY_SIZE, values < VALUE_SIZE
    source, target = tl.load(tokens + 4 * token + 2).to(tl.int64), tl.load(tokens + 4 * token + 3).to(tl.int64)
    states += group * group_stride + (head * KEY_SIZE + keys[:, None]) * VALUE_SIZE + values[None, :]
    inside = is_key[:, None] & is_value[None, :]

    x += (token * GROUPS + group) * (2 * KEY_SIZE + HEADS * VALUE_SIZE)
    q, k = tl.load(x + keys, is_key, 0.0).to(tl.float32), tl.load(x + KEY_SIZE + keys, is_key, 0.0).to(tl.float32)
    v = tl.load(x + 2 * KEY_SIZE + head * VALUE_SIZE + values, is_value, 0.0).to(tl.float32)
    dt = tl.load(dts + token * dt_stride + group * dt_group_stride + head).to(tl.float32)
    dt = _step_size(dt + tl.load(dt_biases + number), dt_low, dt_high)
    matrix = tl.load(states + source * slot_stride, inside & (source >= 0), 0.0) * tl.exp(-tl.load(rates + number) * dt)
    if betas is None:
        u = dt * v
    else:
        q *= tl.rsqrt((tl.sum(q * q, 0) + 1e-6) * KEY_SIZE)
        k *= tl.rsqrt(tl.sum(k * k, 0) + 1e-6)
        beta = tl.load(betas + token * beta_stride + group * beta_group_stride + head).to(tl.float32)
        u = (v - tl.sum(k[:, None] * matrix, 0)) / (1.0 + tl.exp(-beta))
    matrix += k[:, None] * u[None, :]
    tl.store(states + target * slot_stride, matrix, inside & (target >= 0))
    output = tl.sum(q[:, None] * matrix, 0) + tl.load(skips + number) * v
    tl.store(y + (token * GROUPS * HEADS + number) * VALUE_SIZE + values, output, is_value)


@triton.jit(do_not_specialize=_GATES)
def _scan_chunks(
    states: tl.tensor,
    slot_stride: tl.tensor,
    group_stride: tl.tensor,
    tokens: tl.tensor,
    spans: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    dts: tl.tensor,
    dt_stride: tl.tensor,
    dt_group_stride: tl.tensor,
    betas: tl.tensor,
    beta_stride: tl.tensor,
    beta_group_stride: tl.tensor,
    rates: tl.tensor,
    dt_biases: tl.tensor,
    skips: tl.tensor,
    dt_low: tl.tensor,
    dt_high: tl.tensor,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    """A chunk's tokens are computed together, as matrix products in TF32. It ends early at a token with a target."""
    CHUNK: tl.constexpr = 1 << LEVELS
    number = tl.program_id(1)
    group, head, steps = number // HEADS, number % HEADS, tl.arange(0, CHUNK)
    keys, values = tl.arange(0, BLOCK_KEYS), tl.program_id(2) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
    is_key, is_value = keys < KEY_SIZE, values < VALUE_SIZE
    states += group * group_stride + (head * KEY_SIZE + keys[:, None]) * VALUE_SIZE + values[None, :]
    inside = is_key[:, None] & is_value[None, :]
    rate, dt_bias, skip = tl.load(rates + number), tl.load(dt_biases + number), tl.load(skips + number)

    for span in range(tl.load(spans) + tl.program_id(0), tl.load(spans + 1), tl.num_programs(0)):
        start, end = tl.load(spans + 2 + 2 * span), tl.load(spans + 3 + 2 * span)
        source = tl.load(tokens + 4 * start + 2).to(tl.int64)
        matrix = tl.load(states + source * slot_stride, inside & (source >= 0), 0.0)
        while start < end:
            rows = (start + steps).to(tl.int64)
            targets = tl.load(tokens + 4 * rows + 3, rows < end, -1)
            length = tl.minimum(tl.min(tl.where(targets >= 0, steps + 1, CHUNK), 0), end - start)
            is_row = steps < length
            at = x + ((rows * GROUPS + group) * (2 * KEY_SIZE + HEADS * VALUE_SIZE))[:, None]
            has_key, has_value = is_row[:, None] & is_key[None, :], is_row[:, None] & is_value[None, :]
            # Queries and keys stay in 16 bits, to save registers. Their scales are applied to their products.
            q, k = tl.load(at + keys[None, :], has_key, 0.0), tl.load(at + KEY_SIZE + keys[None, :], has_key, 0.0)
            v = tl.load(at + 2 * KEY_SIZE + head * VALUE_SIZE + values[None, :], has_value, 0.0).to(tl.float32)
            dt = tl.load(dts + rows * dt_stride + group * dt_group_stride + head, is_row, 0.0).to(tl.float32)
            dt = tl.where(is_row, _step_size(dt + dt_bias, dt_low, dt_high), 0.0)
            # A decay of exp(-40) leaves nothing. Bounding it keeps the differences of the running sum precise.
            log_decay = tl.cumsum(tl.maximum(-rate * dt, -40.0), 0)
            since_start, whole = tl.exp(log_decay)[:, None], tl.sum(tl.where(steps == CHUNK - 1, log_decay, 0.0), 0)
            # between[t, s] is the decay from token s to token t.
            between = log_decay[:, None] - log_decay[None, :]
            between = tl.exp(tl.where(steps[:, None] >= steps[None, :], between, float("-inf")))
            if betas is None:
                u = dt[:, None] * v
            else:
                k_scale = _inverse_length(k)
                beta = tl.load(betas + rows * beta_stride + group * beta_group_stride + head, is_row, 0.0)
                beta = tl.sigmoid(beta.to(tl.float32))[:, None]
                # Each token's u also depends on those of the earlier tokens.
                overlaps = k_scale[:, None] * k_scale[None, :] * tl.dot(k, tl.trans(k))
                inverse = _invert_unit_lower(beta * between * overlaps, LEVELS)
                u = beta * (v - since_start * k_scale[:, None] * tl.dot(k.to(tl.float32), matrix))
                u = k_scale[:, None] * tl.dot(inverse, u)
            output = tl.dot(between * tl.dot(q, tl.trans(k)), u, since_start * tl.dot(q.to(tl.float32), matrix))
            if betas is not None:
                output *= _inverse_length(q)[:, None] * KEY_SIZE**-0.5
            output += skip * v
            tl.store(y + ((rows * GROUPS * HEADS + number) * VALUE_SIZE)[:, None] + values[None, :], output, has_value)
            matrix = tl.dot(tl.trans(k).to(tl.float32), tl.exp(whole - log_decay)[:, None] * u, matrix * tl.exp(whole))
            start += length
            target = tl.load(tokens + 4 * (start - 1) + 3).to(tl.int64)
            if target >= 0:
                tl.store(states + target * slot_stride, matrix, inside)


@triton.jit
def _inverse_length(rows: tl.tensor) -> tl.tensor:
    rows = rows.to(tl.float32)
    return tl.rsqrt(tl.sum(rows * rows, 1) + 1e-6)


@triton.jit
def _invert_unit_lower(lower: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """The inverse of the matrix that has ones on its diagonal, and `lower` below it.

    It doubles the size of the inverted blocks on the diagonal: [[A, 0], [C, D]] has -D' C A' below A' and D'.
    A power series would be shorter to write, but its terms grow huge when keys repeat.
    """
    rows, columns = tl.arange(0, 1 << LEVELS)[:, None], tl.arange(0, 1 << LEVELS)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where((rows > columns) & (rows ^ columns == 1), -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where((rows > columns) & ((rows ^ columns) >> level == 1), lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners), inverse)
    return inverse


@triton.jit
def _norm_and_store_history(
    states: tl.tensor,
    slot_stride: tl.tensor,
    group_stride: tl.tensor,
    tokens: tl.tensor,
    raw: tl.tensor,
    history: tl.tensor,
    y: tl.tensor,
    result: tl.tensor,
    gates: tl.tensor,
    gate_stride: tl.tensor,
    gate_group_stride: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    DELTA: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    CONV: tl.constexpr,
    CONV_STATE_OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    heads, values = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_VALUES)[None, :]
    columns, inside = heads * VALUE_SIZE + values, (heads < HEADS) & (values < VALUE_SIZE)
    row = (token * GROUPS + group) * HEADS * VALUE_SIZE + columns
    gate = tl.load(gates + token * gate_stride + group * gate_group_stride + columns, inside, 0.0).to(tl.float32)
    gate, output = gate * tl.sigmoid(gate), tl.load(y + row, inside, 0.0)
    if DELTA:
        output *= tl.rsqrt(tl.sum(output * output, 1) / VALUE_SIZE + eps)[:, None] * gate
    else:
        output *= gate
        output *= tl.rsqrt(tl.sum(tl.sum(output * output, 1), 0) / (HEADS * VALUE_SIZE) + eps)
    tl.store(result + row, output * tl.load(weight + group * HEADS * VALUE_SIZE + columns, inside, 0.0), inside)

    target = tl.load(tokens + 4 * token + 3).to(tl.int64)
    if target >= 0:
        sequence, offset = tl.load(tokens + 4 * token).to(tl.int64), tl.load(tokens + 4 * token + 1)
        for first in range(0, CHANNELS, BLOCK):
            channels = first + tl.arange(0, BLOCK)
            newest = raw + (token * GROUPS + group) * CHANNELS + channels
            oldest = history + (sequence * GROUPS + group) * (CONV - 1) * CHANNELS + channels
            stored = states + target * slot_stride + group * group_stride + CONV_STATE_OFFSET + channels
            for tap in tl.static_range(1, CONV):
                is_new = offset + tap >= CONV - 1
                old = tl.load(oldest + (offset + tap) * CHANNELS, (channels < CHANNELS) & ~is_new, 0.0)
                new = tl.load(newest + (tap + 1 - CONV) * GROUPS * CHANNELS, (channels < CHANNELS) & is_new, 0.0)
                tl.store(stored + (tap - 1) * CHANNELS, old + new.to(tl.float32), channels < CHANNELS)
