"""The native recurrent kernel, at every level that this processor can run, against plain torch."""

from itertools import accumulate

import pytest
import torch

from baton.kernels.cpu.backend import NativeKernels, available_levels
from baton.kernels.recurrent import (
    NO_SLOT,
    RecurrentInputs,
    RecurrentParams,
    RecurrentShape,
    StateMetadata,
    TorchRecurrent,
)
from tests.kernels.test_native import PLAIN, assert_close, on_threads, seeded_on_one_thread  # noqa: F401

GROUPS, SLOTS, NO = 2, 14, NO_SLOT
# Each sequence's source, and then each of its tokens' targets.
SEQUENCES = [
    (0, [0]),
    (1, [2]),
    (NO, [3]),
    (4, [NO]),
    (5, [5, 6, 7, 8]),  # drafts, whose first overwrites the source
    (NO, [*[NO] * 30, 9, *[NO] * 40, 10]),  # a prompt, with a copy for the prefix cache
    (11, [NO, 12, NO, NO, 11]),
]


def make_metadata(sequences):
    starts = accumulate((len(targets) for _, targets in sequences), initial=0)
    lists = list(starts), [source for source, _ in sequences], [slot for _, targets in sequences for slot in targets]
    return StateMetadata(*(torch.tensor(each, dtype=torch.int32) for each in lists))


def make_layer(shape, tokens, delta):
    values, by_head = shape.heads * shape.value_size, (GROUPS, shape.heads)
    params = RecurrentParams(
        shape,
        conv_weight=torch.randn(GROUPS, shape.conv_size, shape.channels) / 2,
        conv_bias=torch.randn(GROUPS, shape.channels) / 2,
        rate=torch.rand(by_head) / 2,
        dt_bias=torch.randn(by_head),
        skip=torch.zeros(by_head) if delta else torch.randn(by_head),
        norm_weight=torch.randn(GROUPS, values),
        eps=1e-3,
        dt_limits=(0.0, float("inf")) if delta else (0.2, 1.5),
    )
    sizes = [shape.key_size, shape.key_size, values, values, shape.heads, shape.heads]
    *views, beta = torch.randn(tokens, GROUPS, sum(sizes)).split(sizes, dim=2)
    views[4][0] = 100  # a dt whose exponential overflows
    return RecurrentInputs(*views, beta if delta else None), params, torch.randn(SLOTS, GROUPS, shape.state_size)


@pytest.mark.parametrize("level", available_levels())
@pytest.mark.parametrize("delta", [False, True], ids=["mamba2", "delta"])
@pytest.mark.parametrize("sizes", [(2, 32, 64, 4), (3, 5, 37, 2), (1, 9, 3, 1)], ids=str)
def test_results_and_states_match_plain_torch(level, delta, sizes):
    metadata = make_metadata(SEQUENCES)
    inputs, params, states = make_layer(RecurrentShape(*sizes), len(metadata.targets), delta)
    native, plain, expected_states = (
        NativeKernels(torch.float32, level).recurrent(128),
        TorchRecurrent(PLAIN),
        states.clone(),
    )
    native.plan(metadata)
    plain.plan(metadata)
    assert_close(on_threads(3, native, inputs, params, states), plain(inputs, params, expected_states), 1e-4)
    assert_close(states, expected_states, 1e-4)


def test_bad_plans_and_tensors_are_refused():
    kernel = NativeKernels(torch.float32).recurrent(8)
    inputs, params, states = make_layer(RecurrentShape(2, 4, 4, 4), 2, delta=True)
    for name, sequences in [
        ("sources and targets", [(SLOTS, [0, 0])]),
        ("sources and targets", [(0, [0, SLOTS])]),
        ("sources and targets", [(-2, [0, 0])]),
        ("targets", [(0, [0])]),
    ]:
        with pytest.raises(ValueError, match=f"^{name} must"):
            kernel.plan(make_metadata(sequences))
            kernel(inputs, params, states)
    good = make_metadata([(0, [0, 0])])
    with pytest.raises(ValueError, match="query_starts must"):
        kernel.plan(StateMetadata(good.query_starts + 1, good.sources, good.targets))
    kernel.plan(good)
    for name, arguments in [
        ("keys", (inputs._replace(keys=inputs.keys[:1]), params, states)),
        ("gate", (inputs._replace(gate=inputs.gate.mT.contiguous().mT), params, states)),
        ("states", (inputs, params, states[:, :, 1:])),
    ]:
        with pytest.raises(ValueError, match=f"^{name} must"):
            kernel(*arguments)
