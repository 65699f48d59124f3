"""Sorts a router's requests by what they wait for. The operator scales each role by that."""

from collections.abc import Collection, Iterable

from baton.core.job import Job
from baton.core.report import Demand
from baton_router.request import Request


def demand_of(requests: Iterable[Request], arrivals: int, without_model: int, queued: Collection[Job] = ()) -> Demand:
    """`without_model` more have no tokens yet, since no worker has brought a tokenizer, and others are in Redis."""
    demand = Demand(arrivals=arrivals, open=without_model + len(queued))
    demand.waiting_tokens = sum(len(job.prompt) for job in queued if not job.inputs)
    inputs = [job for job in queued if job.inputs]
    for request in requests:
        attempt, job = request.attempt, request.job
        tokens = len(job.prompt) + sum(map(len, job.choices))
        demand.open += 1
        if job.inputs:
            inputs.append(job)
        elif not attempt or not attempt.admission:
            demand.waiting_tokens += tokens
        elif attempt.reader:
            demand.unread_prompts += 1
            demand.unread_tokens += attempt.tokens - attempt.admission.cached_tokens
        else:
            demand.streams += len(job.choices) - len(job.ended)
            demand.stream_tokens += tokens
    demand.input_jobs, demand.input_tokens = len(inputs), sum(len(job.prompt) for job in inputs)
    return demand
