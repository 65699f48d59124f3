"""What embedding and rerank requests share: common fields, token usage, and making and running their jobs."""

import time
from array import array
from collections.abc import AsyncGenerator, Iterable
from contextlib import ExitStack, aclosing
from typing import Annotated, Any, Literal

from msgspec import Struct
from pydantic import Field

from baton.api.errors import invalid
from baton.api.http.endpoint import ApiRequest
from baton.api.input.fields import ModelRequest
from baton.api.input.sampling_options import Int64
from baton.api.model import ServedModel
from baton.api.output.async_generators import closing, merged
from baton.api.pooling.inputs import EncodedInput
from baton.protocol.job import MAX_INPUTS, Admitted, Job, PoolingInput, Tokens
from baton.telemetry.request_context import current_context
from baton.utils.errors import WEIGHTS_REPLACED, ModelReplacedError, RequestError
from baton.utils.queue_time import QueueTimeTracker

MAX_REQUEST_TOKENS = 2 << 20
JOB_TOKENS = 1024  # small enough that a large request spreads over workers, and other requests run in between
MAX_CONCURRENT_JOBS = 64  # of one request, so that a large one does not fill a worker's queue


class PoolingRequest(ModelRequest):
    truncate_prompt_tokens: Literal[-1] | Annotated[int, Field(ge=1)] | None = None
    priority: Int64 = 0

    def pack(self, model: ServedModel, inputs: Iterable[EncodedInput], param: str) -> list[Job]:
        """Pack the inputs into jobs. Given a generator, it stops tokenizing once the request is too large."""
        jobs: list[Job] = []
        total, card = 0, model.card
        tokenizer = model.pooling_tokenizer(card.tasks[-1])
        pooling = tokenizer.settings.pooling if "embed" in card.tasks else []
        for tokens, second in inputs:
            if not tokens:
                raise invalid(param, "one of its texts gives no tokens")
            if (total := total + len(tokens)) > MAX_REQUEST_TOKENS:
                raise invalid(param, f"a request may have at most {MAX_REQUEST_TOKENS} tokens in all")
            job = jobs[-1] if jobs and tokenizer.is_encoder else None
            if not job or len(job.inputs) == MAX_INPUTS or len(job.prompt) + len(tokens) > JOB_TOKENS:
                job = Job(id="", fingerprint=card.fingerprint, prompt=[], max_tokens=1, priority=self.priority)
                job.files_digest, job.pooling, job.adapter = card.files_digest, pooling, model.adapter
                jobs.append(job)
            job.prompt += tokens
            job.inputs.append(PoolingInput(len(tokens), second))
        return jobs


async def run_pooling_jobs(request: ApiRequest[Any], jobs: list[Job]) -> list["array[float]"]:
    """Run the jobs a few at a time, and return one vector for each input, in order."""
    arrival, results = QueueTimeTracker(request.arrived), dict[int, list[bytes]]()
    (context := current_context()).submit(time.monotonic())

    async def run(number: int) -> AsyncGenerator[tuple[int, list[bytes]], None]:
        jobs[number].id = f"{request.id}-{number}"
        with ExitStack() as cleanup:
            async with closing(request.backend.generate(jobs[number], arrival)) as events:
                async for event in events:
                    if isinstance(event, Admitted):
                        context.admit(len(jobs[number].prompt), 0, time.monotonic())
                        arrival.job_admitted()
                        cleanup.callback(lambda: arrival.job_ended(time.monotonic()))
                    elif isinstance(event, Tokens) and event.hidden:
                        yield number, event.hidden
                        return
        raise RequestError("internal_error", "The job ended without a result.")

    async with aclosing(merged(map(run, range(len(jobs))), min(len(jobs), MAX_CONCURRENT_JOBS))) as finished:
        async for number, vectors in finished:
            results[number] = vectors
    if len({(job.fingerprint, job.files_digest) for job in jobs}) > 1:  # the shared queue had results of older weights
        raise ModelReplacedError("unavailable", WEIGHTS_REPLACED)
    context.outcome = "stop"
    return [array("f", vector) for number in range(len(jobs)) for vector in results[number]]


class InputUsage(Struct):
    prompt_tokens: int
    total_tokens: int

    @classmethod
    def of(cls, jobs: list[Job]) -> "InputUsage":
        return cls(tokens := sum(len(job.prompt) for job in jobs), tokens)
