import pytest

from benchmarks import soak
from benchmarks.reporting import targets
from benchmarks.suites import overload

pytestmark = pytest.mark.slow


async def test_the_floods_give_a_figure_for_each_target():
    samples = await overload.measure(1, slots=8, flood=32, bursts=(100, 200), probes=2)
    waits = {target.key for target in targets.TARGETS if target.suite == "overload" and "ttft_ms" in target.key}
    assert len(waits) == 2 and waits < samples.keys() and ("200 at once", "router_cpu_s") in samples
    assert all(value > 0 for values in samples.values() for value in values)


async def test_the_soak_samples_the_routers_memory():
    (_, megabytes), (requests, _) = await soak.measure(1, samples=2)
    assert requests > 0 and megabytes > 10
