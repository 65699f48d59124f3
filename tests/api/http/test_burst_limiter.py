import asyncio

from baton.api.http.server import STARTS_PER_ITERATION, BurstLimiter


async def test_other_work_and_other_senders_get_turns_during_a_burst():
    log = []

    async def app(scope, receive, send):
        log.append(scope["headers"][0][1])

    async def stream():
        while True:
            log.append(b"token")
            await asyncio.sleep(0)

    limited, streaming = BurstLimiter(app), asyncio.create_task(stream())
    keys = [b"flooder"] * 1000 + [b"bystander"]
    await asyncio.gather(*(limited({"method": "POST", "headers": [(b"x-api-key", key)]}, None, None) for key in keys))
    streaming.cancel()
    assert log.count(b"flooder") == 1000 and log.index(b"bystander") < 3 * STARTS_PER_ITERATION
    assert b"flooder" * (STARTS_PER_ITERATION + 1) not in b"".join(log)
