from baton.protocol.wire import PageCounts
from baton.worker.frontend.health import HealthMonitor


def test_a_worker_is_replaced_once_one_page_has_been_quarantined_for_ten_minutes_on_end():
    health, one = HealthMonitor(), PageCounts(total=100, free=99, quarantined=1)
    for pages in [*[one] * 599, PageCounts(total=100, free=100), *[one] * 599]:
        health.observe(0, pages)
        assert not health.quarantine_exceeded
    health.observe(0, one)
    assert health.quarantine_exceeded
