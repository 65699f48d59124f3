"""Whether a worker would start on a job at once. The shared queue holds a request back until one would."""

from baton.core.job import Job
from baton.core.wire import GROWTH_TOKENS
from baton_router.pairing import Candidate
from baton_router.request import Member

STEPS_AHEAD = 2  # of prompt tokens that a worker may have queued, so that it never waits for a router


def can_read(worker: Candidate[Member]) -> bool:
    return worker.queued_tokens < STEPS_AHEAD * worker.status.batch_tokens


def can_hold(decode: Candidate[Member], job: Job) -> bool:
    """An idle worker takes anything, so that no job waits for more room than there can be."""
    member, status, load = decode.handle, decode.status, decode.status.load
    if not decode.requests or not load.pages.total:  # an encoder has no pages, and `can_read` bounds its queue
        return True
    if load.waiting or decode.requests + len(job.choices) > status.max_requests:
        return False
    attempts = (request.attempt for request in member.calls.values() if request.attempt)
    unreported = sum(each.tokens for each in attempts if not each.admission or each.began >= member.reported)
    reserved = decode.requests * GROWTH_TOKENS + len(job.choices) * min(job.max_tokens, GROWTH_TOKENS)
    needed = unreported + reserved + len(job.prompt) - decode.cached_tokens
    return needed <= (load.pages.free + load.pages.cached) * status.page_size
