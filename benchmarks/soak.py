"""A router's memory under requests that each have a new salt, half of whose clients leave early."""

import argparse
import asyncio
import sys
import time
from statistics import median

import psutil

from baton.utils.errors import BatonError
from benchmarks.harness import servers
from benchmarks.loadgen import flooding
from benchmarks.suites.overload import OWN_KEY, small_pair

SAMPLES = 30
_AT_ONCE = 32


async def measure(seconds: float, samples: int = SAMPLES) -> list[tuple[int, float]]:
    """At even intervals: the requests so far, and the router's resident megabytes."""
    async with small_pair() as server:
        router, started = psutil.Process(servers.worker_pid(server, "router")), time.monotonic()
        requests, found = 0, []
        for number in range(1, samples + 1):
            while time.monotonic() < started + seconds * number / samples:
                await flooding.churn(server.client.url, _AT_ONCE, OWN_KEY)
                requests += _AT_ONCE
            found.append((requests, router.memory_info().rss / 1e6))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="default: 30")
    minutes = parser.parse_args().minutes
    if not minutes > 0:
        parser.error("--minutes must be more than 0")
    try:
        found = asyncio.run(measure(60 * minutes))
    except BatonError as error:
        sys.exit(f"Error: {error}")
    for number, (requests, megabytes) in enumerate(found, 1):
        print(f"{minutes * number / SAMPLES:6.1f} min {requests:10,} requests {megabytes:8.1f} MB")
    middle, last = (median(each for _, each in found[third * SAMPLES // 3 :][: SAMPLES // 3]) for third in (1, 2))
    print(f"Growth from the middle third to the last: {last - middle:.1f} MB")


if __name__ == "__main__":
    main()
