"""Runs a request's jobs, a few at a time, and gathers their vectors in order."""

import time
from array import array
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from typing import Any

from baton.api.http.endpoint import ApiRequest
from baton.api.output.async_generators import closing, merged
from baton.protocol.job import Admitted, Job, Tokens
from baton.telemetry.request_context import current_context
from baton.utils.arrival import Arrival
from baton.utils.errors import WEIGHTS_REPLACED, ModelReplacedError, RequestError

JOBS_AT_ONCE = 64  # of one request, so that a large one does not fill a worker's queue


async def vectors_of(call: ApiRequest[Any], jobs: list[Job]) -> list["array[float]"]:
    arrival, results = Arrival(call.arrived), dict[int, list[bytes]]()
    (context := current_context()).submit(time.monotonic())

    async def run(number: int) -> AsyncGenerator[tuple[int, list[bytes]], None]:
        jobs[number].id = f"{call.id}-{number}"
        with ExitStack() as at_end:
            async with closing(call.backend.generate(jobs[number], arrival)) as events:
                async for event in events:
                    if isinstance(event, Admitted):
                        context.admit(len(jobs[number].prompt), 0, time.monotonic())
                        arrival.job_admitted()
                        at_end.callback(lambda: arrival.job_ended(time.monotonic()))
                    elif isinstance(event, Tokens) and event.hidden:
                        yield number, event.hidden
                        return
        raise RequestError("internal_error", "The answer broke off before its end.")

    async with aclosing(merged(map(run, range(len(jobs))), min(len(jobs), JOBS_AT_ONCE))) as finished:
        async for number, vectors in finished:
            results[number] = vectors
    if (
        len({(job.fingerprint, job.files_digest) for job in jobs}) > 1
    ):  # the shared queue had kept some from before an update
        raise ModelReplacedError("unavailable", WEIGHTS_REPLACED)
    context.outcome = "stop"
    return [array("f", vector) for number in range(len(jobs)) for vector in results[number]]
