"""What a worker's frontend passes on from its engine."""

import asyncio
import socket

import pytest

from baton.config.settings import WorkerSettings
from baton.protocol.job import Admitted, Job, StageTimings
from baton.protocol.wire import JobDispatch
from baton.worker.frontend.engine_client import EngineClient
from tests.support.waiting import eventually


def unread_bytes(connection):
    try:
        return connection.recv(1 << 20, socket.MSG_PEEK)
    except BlockingIOError:
        return b""


@pytest.mark.slow
async def test_a_timed_job_reports_its_admission_even_if_it_was_closed_first(numbered_model):
    """A busy prefill frontend can read the router's CloseCall before its own engine's Admitted."""
    client, events = EngineClient("baton_decode", WorkerSettings.load(model=str(numbered_model))), asyncio.Queue()
    try:
        job = Job(id="job", fingerprint=(await client.start()).card.fingerprint, prompt=[5] * 9, max_tokens=1)
        with client.submit(JobDispatch(job=job, timed=True), events.put_nowait, "worker"):
            # This blocks the event loop, so the job is closed before the frontend has read any of its events.
            eventually(lambda: b"Admitted" in unread_bytes(client._socket))
        relay = asyncio.create_task(client.relay_outputs(lambda: None))
        assert isinstance(await events.get(), Admitted)
        assert isinstance(await events.get(), StageTimings)
        relay.cancel()
    finally:
        client.stop()


@pytest.mark.slow
async def test_the_load_is_known_by_the_time_the_engine_is_ready(numbered_model):
    """Without a step cost, a router would send even the shortest prompt to a prefill worker."""
    client = EngineClient("baton_decode", WorkerSettings.load(model=str(numbered_model)))
    try:
        await client.start()
        assert client.load.step_cost.token_seconds > 0
        assert client.load.pages.total > 0
    finally:
        client.stop()
