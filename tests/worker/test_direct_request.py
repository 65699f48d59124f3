"""Backpressure and the queue time-out of a request that a worker serves without a router."""

import asyncio
from contextlib import contextmanager, nullcontext
from time import monotonic

import pytest

from baton.protocol.job import Admitted, Job, Tokens
from baton.protocol.output_queue import MAX_UNREAD_EVENTS
from baton.protocol.wire import JobDispatch
from baton.telemetry.access_log import AccessLogEntry
from baton.telemetry.request_context import ITLSamples
from baton.utils.errors import RequestError
from baton.utils.queue_time import QueueTimeTracker
from baton.worker.frontend.direct_request import DirectRequest


class Engine:
    def __init__(self, timeout=None):
        self.job = Job(id="j", fingerprint="f", prompt=[1], max_tokens=9999)
        self.rooms, self.deliver, self.refuses = [], None, False
        self.request = DirectRequest(JobDispatch(job=self.job, bootstrap_room=7), self._submit, None, ITLSamples())
        self.outputs = self.request.events(
            QueueTimeTracker(monotonic()), timeout, nullcontext(AccessLogEntry(self.job))
        )

    @contextmanager
    def _submit(self, dispatch, deliver):
        if self.refuses:
            raise RequestError("unavailable", "No.")
        self.rooms.append(dispatch.bootstrap_room)
        self.deliver = deliver
        try:
            yield
        finally:
            self.deliver = None

    async def run_until_paused(self):
        asyncio.get_running_loop().call_soon(lambda: self.deliver(Admitted(0)))
        assert await anext(self.outputs) == Admitted(0)
        for _ in range(MAX_UNREAD_EVENTS):
            self.deliver(Tokens([7]))
        assert not self.deliver

    def finish(self):
        self.deliver(Admitted(0))
        self.deliver(Tokens([8], "stop"))


async def test_a_slow_clients_job_leaves_the_engine_and_resumes_without_its_room():
    engine = Engine()
    await engine.run_until_paused()
    asyncio.get_running_loop().call_soon(engine.finish)
    outputs = [each async for each in engine.outputs]
    assert outputs == [Tokens([7])] * MAX_UNREAD_EVENTS + [Tokens([8], "stop")] and engine.rooms == [7, None]


async def test_before_a_weight_update_a_paused_job_runs_ahead_of_its_client_once_the_engine_takes_it():
    engine = Engine()
    await engine.run_until_paused()
    for engine.refuses in True, False:
        engine.request.lift_backpressure()
        assert bool(engine.deliver) != engine.refuses
    engine.deliver(Tokens([7]))
    engine.finish()
    assert engine.job.finished and len([each async for each in engine.outputs]) == MAX_UNREAD_EVENTS + 2


async def test_a_paused_job_whose_client_has_left_is_not_resumed():
    engine = Engine()
    await engine.run_until_paused()
    await engine.outputs.aclose()
    engine.request.lift_backpressure()
    assert not engine.deliver


async def test_a_job_that_is_not_admitted_in_time_is_cancelled_and_refused():
    engine = Engine(timeout=0.01)
    with pytest.raises(RequestError, match="no capacity"):
        await anext(engine.outputs)
    assert engine.rooms and not engine.deliver
