"""The recurrent kernel of the C++ back end."""

from collections.abc import Callable

import torch
from torch import Tensor

from baton.kernels.cpu import _native
from baton.kernels.cpu.addresses import address
from baton.kernels.cpu.threads import thread_count
from baton.kernels.recurrent import RecurrentInputs, RecurrentParams, StateMetadata


class NativeRecurrent:
    def __init__(self, compiled: _native.Kernels, new_result: Callable[[int, int], Tensor]) -> None:
        self._compiled, self._new_result, self._planned = compiled, new_result, _native.States()

    def plan(self, metadata: StateMetadata) -> None:
        self._planned.replace(metadata.query_starts.tolist(), metadata.sources.tolist(), metadata.targets.tolist())

    def __call__(self, inputs: RecurrentInputs, params: RecurrentParams, states: Tensor) -> Tensor:
        shape, (tokens, groups, _) = params.shape, inputs.queries.shape
        values, by_head = shape.heads * shape.value_size, (groups, shape.heads)
        sizes = shape.key_size, shape.key_size, values, values, shape.heads, shape.heads
        views = zip(inputs._fields, inputs, sizes, strict=True)
        out = self._new_result(tokens, groups * values)
        self._compiled.recur(
            self._planned,
            (tokens, len(states), groups, *shape),
            [_strided(name, view, (tokens, groups, size)) for name, view, size in views],
            address("conv_weight", params.conv_weight, (groups, shape.conv_size, shape.channels)),
            address("conv_bias", params.conv_bias, (groups, shape.channels)),
            address("rate", params.rate, by_head),
            address("dt_bias", params.dt_bias, by_head),
            address("skip", params.skip, by_head),
            address("norm_weight", params.norm_weight, (groups, values)),
            params.eps,
            *params.dt_limits,
            address("states", states, (len(states), groups, shape.state_size)),
            out.data_ptr(),
            thread_count(),
        )
        return out


def _strided(name: str, view: Tensor | None, shape: tuple[int, int, int]) -> tuple[int, ...]:
    """Its address, and its strides by token and by group."""
    if view is None:
        return 0, 0, 0
    if (
        view.shape != shape
        or view.dtype is not torch.float32
        or not view.is_cpu
        or (shape[2] > 1 and view.stride(2) != 1)
    ):
        raise ValueError(f"{name} must be float32 of shape {shape} on the CPU, and contiguous in its last dimension")
    return view.data_ptr(), *view.stride()[:2]
