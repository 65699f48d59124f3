"""Whether a worker would start on a job at once. The shared queue holds a request back until one would."""

from baton.protocol.job import Job
from baton.protocol.wire import RESERVED_DECODE_TOKENS
from baton_router.dispatch.request import WorkerState
from baton_router.policy.load_balancing import Candidate

STEPS_AHEAD = 2  # of prompt tokens that a worker may have queued, so that it never waits for a router


def can_read(worker: Candidate[WorkerState]) -> bool:
    return worker.queued_tokens < STEPS_AHEAD * worker.status.batch_tokens


def can_hold(decode: Candidate[WorkerState], job: Job) -> bool:
    """An idle worker takes anything, so that no job waits for more room than there can be."""
    member, status, load = decode.handle, decode.status, decode.status.load
    if not decode.requests or not load.pages.total:  # an encoder has no pages, and `can_read` bounds its queue
        return True
    if load.waiting or decode.requests + len(job.choices) > status.max_requests:
        return False
    attempts = (request.attempt for request in member.calls.values() if request.attempt)
    unreported = sum(each.tokens for each in attempts if not each.admission or each.began >= member.reported)
    reserved = decode.requests * RESERVED_DECODE_TOKENS + len(job.choices) * min(job.max_tokens, RESERVED_DECODE_TOKENS)
    needed = unreported + reserved + len(job.prompt) - decode.cached_tokens
    return needed <= (load.pages.free + load.pages.cached) * status.page_size
