"""What a worker's HTTP process lets through to its engine."""

from contextlib import ExitStack

import pytest

from baton.config.settings import WorkerSettings
from baton.protocol import job as job_module
from baton.protocol.job import Job
from baton.protocol.wire import JobDispatch
from baton.utils.errors import RequestError
from baton.worker.frontend import engine_client


@pytest.mark.slow
async def test_long_prompts_fill_a_workers_queue_sooner_than_short_ones(numbered_model, monkeypatch):
    monkeypatch.setattr(engine_client, "MAX_CHOICES_HELD", 100)
    monkeypatch.setattr(job_module, "TOKENS_PER_WEIGHT", 10)
    client = engine_client.EngineClient("baton_decode", WorkerSettings.load(model=str(numbered_model)))

    def fill(fingerprint, tokens):
        with ExitStack() as held, pytest.raises(RequestError, match="share of this worker's queue"):
            for number in range(101):
                job = Job(id=f"{tokens}-{number}", fingerprint=fingerprint, prompt=[5] * tokens, max_tokens=1)
                held.enter_context(client.submit(JobDispatch(job=job), lambda _: None, "worker"))
        return number

    try:
        fingerprint = (await client.start()).card.fingerprint
        assert (fill(fingerprint, 100), fill(fingerprint, 3)) == (9, 95)
    finally:
        client.stop()
