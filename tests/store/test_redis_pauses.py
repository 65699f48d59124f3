"""Redis's clients tell a Redis that is silent from a pause of the whole machine."""

import signal
import subprocess
import sys
import time

from baton.utils.clock import PAUSE_SECONDS

# Each kind of client waits for a small reply, and for Redis to take a value that no socket buffer holds.
CLIENTS = """
import asyncio, sys
from baton.store.redis import REDIS_ERRORS, RedisServer

server, large = RedisServer.of_pool(sys.argv[1]), bytes(16 << 20)
blocking, awaited = ([connect(1.0), connect(1.0)] for connect in (server.connect, server.connect_async))

async def outcome(call):
    try:
        return str(await call)
    except REDIS_ERRORS as error:
        return type(error).__name__

async def main():
    for line in sys.stdin:
        value = large if line.strip() == "large" else b""
        calls = [asyncio.to_thread(blocking[0].ping), asyncio.to_thread(blocking[1].set, "a", value)]
        outcomes = asyncio.gather(*map(outcome, [*calls, awaited[0].ping(), awaited[1].set("b", value)]))
        await asyncio.sleep(0.1)
        print("waiting", flush=True)
        print(*await outcomes, flush=True)

asyncio.run(main())
"""


def test_a_time_out_counts_only_the_time_that_the_client_ran(redis):
    command = [sys.executable, "-c", CLIENTS, redis.url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as clients:

        def begin(size):
            print(size, file=clients.stdin, flush=True)
            assert clients.stdout.readline() == "waiting\n"

        try:
            begin("small")
            assert clients.stdout.readline().split() == ["True"] * 4

            redis.process.send_signal(signal.SIGSTOP)
            begin("large")
            clients.send_signal(signal.SIGSTOP)
            time.sleep(2 * PAUSE_SECONDS)
            clients.send_signal(signal.SIGCONT)
            time.sleep(0.1)
            redis.process.send_signal(signal.SIGCONT)
            assert clients.stdout.readline().split() == ["True"] * 4
            assert redis.client.strlen("a") == redis.client.strlen("b") == 16 << 20

            redis.process.send_signal(signal.SIGSTOP)
            begin("large")
            assert set(clients.stdout.readline().split()) == {"TimeoutError"}
        finally:
            redis.process.send_signal(signal.SIGCONT)
            clients.kill()
