"""A profile's format, and the way from timed steps to the time of any step."""

import json
from pathlib import Path

import pytest
from msgspec import structs

from baton.config.manifest import read_pool
from baton.utils.errors import BatonError
from baton_sim.planner.fitting import ProbeLimits, fit, fit_slowdown, probes
from baton_sim.planner.profile import PiecewiseLinear, ProfiledCosts, Slowdown, as_json, attended_tokens, read_profile
from baton_sim.planner.replay import PoolLayout, Replay
from baton_sim.planner.traces import TraceRequest
from tests.sim.planner.synthetic_profile import WORKER, pool, profile_of

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_the_sample_of_version_1_opens_whole():
    sample = Path(__file__).with_name("profile-v1.json")
    role = {"engine": {"kvCacheTokens": 16384}}
    spec = pool(model={"source": "HuggingFaceTB/SmolLM2-135M-Instruct"}, prefill=role, decode=role)
    assert json.loads(as_json(read_profile(sample, spec))) == json.loads(sample.read_text())


@pytest.mark.parametrize(("manifest", "profile", "unit"), [("laptop", "laptop", "core"), ("gpu-rdma", "gpu", "GPU")])
def test_the_examples_profiles_suit_their_manifests(manifest, profile, unit):
    spec = read_pool(EXAMPLES / f"{manifest}.yaml").spec
    assert read_profile(EXAMPLES / f"{profile}-profile.json", spec).decode.unit == unit


@pytest.mark.parametrize(
    ("spec", "fault"),
    [
        ({"model": {"source": "other/model"}}, 'spec.model.source is "made/up" there, and "other/model" in'),
        ({"kvCache": {"dtype": "fp8"}}, 'spec.kvCache.dtype is "auto" there, and "fp8"'),
        ({"decode": {"engine": {"tensorParallel": 2}}}, "spec.decode.engine.tensorParallel is 1 there, and 2"),
        ({"prefill": {"resources": {"requests": {"cpu": 8}}}}, 'spec.prefill.resources.cpu is unset there, and "8"'),
    ],
)
def test_a_profile_of_another_pool_is_refused_by_the_setting(tmp_path, spec, fault):
    (path := tmp_path / "profile.json").write_bytes(as_json(profile_of()))
    assert read_profile(path, pool(decode={"replicas": 9, "engine": {"maxBatchTokens": 32}})) == profile_of()
    with pytest.raises(BatonError, match=fault):
        read_profile(path, pool(**spec))


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        ('"version": 1', '"version": 2, "more": 1', "of version 2, and this release reads 1"),
        ('"version": 1,', "", "missing required field `version`"),
        ('"jitter"', '"jiter"', "unknown field `jiter`"),
        ('"kvTokens": 8192', '"kvTokens": 0', "decode.kvTokens"),
        ('"1": 0.01', '"1": 0', "a microsecond or more"),
        ("{", "[", "is not a profile"),
    ],
)
def test_a_broken_profile_is_refused_with_its_cause(tmp_path, right, wrong, reason):
    (path := tmp_path / "profile.json").write_text(as_json(profile_of()).decode().replace(right, wrong))
    with pytest.raises(BatonError, match=reason):
        read_profile(path, pool())


def test_a_curve_is_straight_between_and_beyond_its_points_but_never_falls_beyond():
    assert [PiecewiseLinear({8: 5, 2: 2, 4: 4})[each] for each in (1, 3, 6, 8, 16)] == [2, 3, 4.5, 5, 7]
    assert PiecewiseLinear({1: 2, 2: 1})[100] == 1


@pytest.mark.parametrize(
    ("on_gpu", "context", "windows"),
    [(False, 64, (0,)), (False, 8192, (0,)), (True, 32768, (0,)), (False, 8192, (0, 512, 512)), (True, 32768, (128,))],
)
def test_the_fit_predicts_steps_that_it_did_not_time(on_gpu, context, windows):
    def attended(position):
        return sum(min(position, window or position) for window in windows) / len(windows)

    def seconds(streams, each_holds, chunks):
        attention = sum(attended(at + 0.5) for start, length in chunks for at in range(start, start + length))
        tokens = streams + sum(length for _, length in chunks)
        return 0.005 + 1e-4 * tokens + 3e-4 * streams + 2e-7 * streams * attended(each_holds) + 1e-7 * attention

    def time(probe):
        assert max([probe.context + 1, *map(sum, probe.chunks)]) < context
        return seconds(probe.streams, probe.context, probe.chunks)

    limits = ProbeLimits.of(on_gpu, context, 4 * context, 256, 256)
    rounds = [{each: [spell * time(each)] * 3 for each in probes(limits, time)} for spell in (1, 5, 1)]
    costs = ProfiledCosts(structs.replace(WORKER, sliding_windows=windows, **fit(limits, rounds, windows)._asdict()))
    for streams, each_holds, chunks in [(3, 3000, []), (0, 0, [(3000, 700)]), (21, 238, [(100, 50), (0, 9)])]:
        predicted = costs.step(streams, attended_tokens(windows, *[each_holds] * streams), chunks)
        assert predicted == pytest.approx(seconds(streams, each_holds, chunks), rel=0.02)


@pytest.mark.parametrize("layout", [PoolLayout(0, 2), PoolLayout(1, 1, "always")])
def test_calibration_finds_each_slowdown(layout):
    def simulate(slowdown):
        spec = pool(None, None, decode={"engine": {"maxRequests": 256 if layout.prefill else 2}})
        return Replay(spec, profile_of(slowdown=slowdown), layout, [TraceRequest(0, 256, 32)] * 12).run()

    found = fit_slowdown(simulate(Slowdown(1.5, 1.1)), simulate)
    assert (found.streams, found.chunks) == pytest.approx((1.5, 1.1), rel=0.02)
