import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import Histogram as Library

from baton.telemetry.histogram import Histogram, bucket_bounds
from baton_router.status.latency import STEP_SECONDS, STEPS, LatencyWindow

BOUNDS = bucket_bounds(0.001, 30)
SAMPLES = st.lists(st.floats(1e-4, 1000) | st.sampled_from(BOUNDS), min_size=1).map(sorted)


@given(st.lists(SAMPLES, max_size=3))
def test_counting_in_bulk_gives_the_librarys_buckets(batches):
    ours, theirs = Histogram("name", "", BOUNDS), Library("name", "", buckets=BOUNDS, registry=None)
    for batch in batches:
        ours.add(batch)
        for sample in batch:
            theirs.observe(sample)
    found, expected = (
        {(each.name, each.labels.get("le")): each.value for each in family.samples if each.name != "name_created"}
        for family in (ours.family(), *theirs.collect())
    )
    assert found == pytest.approx(expected)


@given(SAMPLES)
def test_a_percentile_is_within_two_percent(samples):
    (window := LatencyWindow()).add(samples, 0)
    found = window.distribution(0).overall
    expected = [samples[math.ceil(share * len(samples)) - 1] for share in (0.5, 0.9, 0.99)]
    assert [found.p50, found.p90, found.p99] == pytest.approx(expected, rel=0.02, abs=3e-6)


def test_samples_move_along_the_series_and_leave_it():
    window = LatencyWindow()
    window.add([1.0], 0)
    window.add([2.0, 2.0], 2 * STEP_SECONDS)
    assert [each.count for each in window.distribution(3 * STEP_SECONDS).series] == [0] * (STEPS - 4) + [1, 0, 2, 0]
    assert window.distribution(STEPS * STEP_SECONDS).overall.count == 2
    assert window.distribution(2 * STEPS * STEP_SECONDS).overall.p50 is None
