"""A router keeps nothing of a request that has ended."""

import asyncio
import gc
import signal
import sys
import time
from functools import partial
from itertools import pairwise

import pytest

from baton_router.dispatch.dispatcher import TICK_SECONDS
from baton_router.policy.prefix_index import CLAIM_GRACE_TICKS
from benchmarks.loadgen.flooding import churn
from tests.support.pool import eventually

AT_ONCE, ROUNDS = 32, 3


def count_blocks_on_signal(file):
    """Without the collector, garbage counts too: a server collects so rarely that it would pile up for an hour."""
    gc.disable()
    signal.signal(signal.SIGUSR1, lambda *_: file.write_text(str(sys.getallocatedblocks())))


@pytest.mark.slow
def test_unique_salts_and_disconnects_leave_a_routers_memory_flat(lab):
    file = lab.folder / "blocks"
    router = {"prepare": partial(count_blocks_on_signal, file), "timelines": 8}
    pool = lab.pool(kv_cache_tokens=2048, router=router)

    def blocks_after(rounds):
        for _ in range(rounds):
            asyncio.run(churn(pool.router.url, AT_ONCE))
        pool.wait_until_clean()
        time.sleep(CLAIM_GRACE_TICKS * TICK_SECONDS)
        file.write_text("")
        pool.router.process.send_signal(signal.SIGUSR1)
        return int(eventually(file.read_text))

    # Caches fill at first, and the index mirrors the workers' own. Only a leak grows in every interval.
    counts = [blocks_after(ROUNDS) for _ in range(5)]
    assert min(later - earlier for earlier, later in pairwise(counts)) < AT_ONCE * ROUNDS, counts
