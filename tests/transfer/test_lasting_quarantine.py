from baton.core.wire import PageCounts
from baton.worker.health import Health


def test_a_worker_is_replaced_once_one_page_has_been_quarantined_for_ten_minutes_on_end():
    health, one = Health(), PageCounts(total=100, free=99, quarantined=1)
    for pages in [*[one] * 599, PageCounts(total=100, free=100), *[one] * 599]:
        health.observe(0, pages)
        assert not health.crowded_out
    health.observe(0, one)
    assert health.crowded_out
