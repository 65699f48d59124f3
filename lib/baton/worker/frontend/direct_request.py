"""A request that a worker serves for a client of its own, with none of Baton's routers between them."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, ExitStack

from msgspec import structs

from baton.protocol.job import (
    Admitted,
    Event,
    Failed,
    KVTransferred,
    Output,
    PrefilledLocally,
    PromptLogprobs,
    StageTimings,
    Tokens,
)
from baton.protocol.output_queue import MAX_BUFFERED_EVENTS, MAX_UNREAD_EVENTS, OutputQueue
from baton.protocol.wire import Dispatch
from baton.telemetry.access_log import AccessLogEntry
from baton.telemetry.request_context import ITLSamples, current_context
from baton.utils.arrival import Arrival
from baton.utils.clock import active_time
from baton.utils.errors import RequestError
from baton.worker.frontend.engine_client import Deliver

Submit = Callable[[Dispatch, Deliver], AbstractContextManager[None]]


class DirectRequest:
    def __init__(
        self, dispatch: Dispatch, submit: Submit, end_choice: Callable[[str, int], None], gaps: ITLSamples
    ) -> None:
        self._job = dispatch.job
        self._job.label = current_context().label
        self._gaps = gaps
        self._token_times: dict[int, float] = {}  # when each choice's latest came, in this attempt
        self._dispatch = dispatch
        self._submit = submit
        self._end_choice = end_choice
        self._unread = OutputQueue()
        self._attempt = ExitStack()
        self._attempt_id: str | None = None  # None while the engine does not have the job
        self._attempts = itertools.count()
        self._admitted = False
        self._unread_limit = MAX_UNREAD_EVENTS
        self._open = False  # its client is still there

    async def events(
        self, arrival: Arrival, timeout: float | None, recording: AbstractContextManager[AccessLogEntry]
    ) -> AsyncGenerator[Output, None]:
        with recording as entry, self._attempt, ExitStack() as at_exit:
            self._open = True
            at_exit.callback(setattr, self, "_open", False)
            while self._unread or not self._job.finished:
                if not self._unread:
                    if not self._attempt_id:
                        self._start()
                    await (self._wait(arrival, timeout) if timeout and not self._admitted else self._unread.arrival())
                event = self._unread.popleft()
                if isinstance(event, Failed):
                    raise event.error()
                entry.note(event)
                if not isinstance(event, (KVTransferred, PrefilledLocally, StageTimings)):
                    yield event

    def lift_backpressure(self) -> None:
        """Its weights are about to go, so the answer no longer waits for a slow client."""
        self._unread_limit = MAX_BUFFERED_EVENTS
        if self._open and not (self._attempt_id or self._job.finished) and len(self._unread) < self._unread_limit:
            try:
                self._start()
            except RequestError:
                self._attempt_id = None

    def _start(self) -> None:
        self._token_times.clear()
        self._attempt_id = f"{self._job.id}.{next(self._attempts)}"
        dispatch = structs.replace(self._dispatch, job=structs.replace(self._job, id=self._attempt_id))
        self._dispatch = Dispatch(job=self._job)  # A room is used once, so a later attempt reads the prompt here.
        self._attempt.enter_context(self._submit(dispatch, self._deliver))

    async def _wait(self, arrival: Arrival, timeout: float) -> None:
        began = time.monotonic() - active_time()
        while not self._unread:
            paused = time.monotonic() - active_time() - began
            if (left := timeout + paused - arrival.waited(time.monotonic())) <= 0:
                limit = f"The request has waited for {timeout:g} s, which queue_timeout_seconds allows."
                raise RequestError("overloaded", f"The worker had no capacity for the request. {limit}")
            await asyncio.wait([self._unread.arrival()], timeout=left)

    def _deliver(self, event: Event) -> None:
        assert self._attempt_id
        if isinstance(event, Admitted):
            if self._admitted:
                return
            self._admitted = True
        elif isinstance(event, PromptLogprobs):
            self._job.record(event)
        elif isinstance(event, Tokens):
            if event.choice in self._job.ended:
                self._end_choice(self._attempt_id, event.choice)
                return
            self._job.record(event)
            before, self._token_times[event.choice] = self._token_times.get(event.choice), time.monotonic()
            if before:
                self._gaps.append(self._token_times[event.choice] - before)
        self._unread.put(event)
        if len(self._unread) >= self._unread_limit or self._job.finished:
            self._attempt.close()
            self._attempt_id = None
