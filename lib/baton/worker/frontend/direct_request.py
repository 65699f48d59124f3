"""A request that a client sends straight to a worker, with no Baton router in between."""

import asyncio
import itertools
import math
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from msgspec import structs

from baton.api.resumable_request import ResumableRequest, Serving, stream_outputs
from baton.protocol.job import Admitted, Event, Failed, Output, PromptLogprobs, Tokens
from baton.protocol.wire import JobDispatch
from baton.telemetry.access_log import AccessLogEntry
from baton.telemetry.request_context import ITLSamples, current_context
from baton.utils.clock import paused_seconds
from baton.utils.errors import RequestError
from baton.utils.queue_time import QueueTimeTracker
from baton.worker.frontend.engine_client import Deliver

Submit = Callable[[JobDispatch, Deliver], AbstractContextManager[None]]
Logging = AbstractContextManager[AccessLogEntry]


class DirectRequest:
    def __init__(
        self, dispatch: JobDispatch, submit: Submit, end_choice: Callable[[str, int], None], itl: ITLSamples
    ) -> None:
        dispatch.job.label = current_context().label
        self._job, self._request = dispatch.job, ResumableRequest(dispatch.job, token_times=[])
        self._dispatch, self._submit, self._end_choice, self._itl = dispatch, submit, end_choice, itl
        self._attempt, self._attempt_id, self._numbers = ExitStack(), "", itertools.count()

    def events(
        self, arrival: QueueTimeTracker, timeout: float | None, logging: Logging
    ) -> AsyncGenerator[Output, None]:
        return stream_outputs(self._serve(arrival, timeout, logging))

    def lift_backpressure(self) -> None:
        if self._request.lift_backpressure() and not self._job.finished:
            with suppress(RequestError):  # It stays paused, and is tried again when its client has caught up.
                self._start_attempt()

    @contextmanager
    def _serve(self, arrival: QueueTimeTracker, timeout: float | None, logging: Logging) -> Iterator[Serving]:
        with logging as entry, self._attempt, ExitStack() as cleanup:
            cleanup.callback(self._request.unpause)  # Nothing may resume it once its client has gone.
            self._start_attempt()
            if timeout:
                cleanup.callback(asyncio.create_task(self._fail_unless_admitted(arrival, timeout)).cancel)
            yield self._request, entry, self._start_attempt

    def _start_attempt(self) -> None:
        self._attempt_id = f"{self._job.id}.{next(self._numbers)}"
        dispatch = structs.replace(self._dispatch, job=structs.replace(self._job, id=self._attempt_id))
        self._dispatch = JobDispatch(job=self._job)  # A room is used once, so later attempts prefill locally.
        self._attempt.enter_context(self._submit(dispatch, self._on_event))
        self._request.unpause()

    async def _fail_unless_admitted(self, arrival: QueueTimeTracker, timeout: float) -> None:
        paused_before = paused_seconds()
        while not self._request.admission_sent:
            if (left := timeout + paused_seconds() - paused_before - arrival.waited(time.monotonic())) <= 0:
                limit = f"The request has waited for {timeout:g} s, which queue_timeout_seconds allows."
                return self._on_event(Failed("overloaded", f"The worker had no capacity for the request. {limit}"))
            await asyncio.sleep(left)

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Tokens):
            if event.choice in self._job.ended:
                return self._end_choice(self._attempt_id, event.choice)
            if (previous := self._request.add_tokens(event, now := time.monotonic())) > -math.inf:
                self._itl[""].append(now - previous)  # A worker does not keep ITL by tenant.
            if self._request.paused or self._job.finished:
                self._attempt.close()
        elif isinstance(event, Admitted):
            self._request.send_admission(event)
        else:
            if isinstance(event, PromptLogprobs):
                self._job.record(event)
            self._request.events.put(event)
