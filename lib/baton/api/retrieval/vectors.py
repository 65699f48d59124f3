"""Runs a request's jobs, a few at a time, and gathers their vectors in order."""

import time
from array import array
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from typing import Any

from baton.api.endpoint import Call
from baton.api.generators import closing, merged
from baton.core.arrival import Arrival
from baton.core.course import current_course
from baton.core.errors import WEIGHTS_REPLACED, ModelReplacedError, RequestError
from baton.core.job import Admitted, Job, Tokens

JOBS_AT_ONCE = 64  # of one request, so that a large one does not fill a worker's queue


async def vectors_of(call: Call[Any], jobs: list[Job]) -> list["array[float]"]:
    arrival, results = Arrival(call.arrived), dict[int, list[bytes]]()
    (course := current_course()).submit(time.monotonic())

    async def run(number: int) -> AsyncGenerator[tuple[int, list[bytes]], None]:
        jobs[number].id = f"{call.id}-{number}"
        with ExitStack() as at_end:
            async with closing(call.backend.generate(jobs[number], arrival)) as events:
                async for event in events:
                    if isinstance(event, Admitted):
                        course.admit(len(jobs[number].prompt), 0, time.monotonic())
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
    course.outcome = "stop"
    return [array("f", vector) for number in range(len(jobs)) for vector in results[number]]
