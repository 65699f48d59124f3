import asyncio
import time

import pytest

from baton.utils.clock import PauseDetector, active_timeout


def test_only_a_long_gap_between_ticks_is_a_pause():
    detector = PauseDetector(threshold=2)
    for now in (100, 102, 107, 108):
        detector.tick(now)
    assert detector.total_seconds == 5
    assert [detector.paused_between(since, 109) for since in (0, 104, 107)] == [5, 3, 0]
    assert detector.paused_between(104, 118) == 13  # with a pause that no tick has seen


async def test_a_timeout_expires_no_sooner_than_asked():
    began = time.monotonic()
    with pytest.raises(TimeoutError):
        async with active_timeout(0.1):
            await asyncio.sleep(30)
    assert time.monotonic() - began >= 0.1


async def test_a_pause_does_not_use_up_a_timeout():
    async with active_timeout(0.2):
        time.sleep(0.3)
        for _ in range(5):
            await asyncio.sleep(0)
        finished = True
    assert finished


async def test_a_reset_or_suspended_timer_does_not_expire():
    reached = []
    with pytest.raises(TimeoutError):
        async with active_timeout(0.16) as timer:
            for _ in range(8):
                await asyncio.sleep(0.04)
                timer.reset()
            timer.suspend()
            await asyncio.sleep(0.3)
            timer.reset()
            reached.append("the last wait")
            await asyncio.sleep(30)
    assert reached == ["the last wait"]
