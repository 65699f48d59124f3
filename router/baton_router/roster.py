"""The workers that a router has links to, and which of them may take a request."""

from baton.core.job import Failed, Job
from baton.core.spec import ROLES
from baton.core.wire import MAX_WORKER_CHOICES, STATUS_INTERVAL_SECONDS, WORKER_PROTOCOL
from baton_router.avoidance import Avoidance
from baton_router.pairing import Candidate, Pair, choose_pair
from baton_router.request import Member, Request

STALE_SECONDS = 2 * STATUS_INTERVAL_SECONDS  # of silence. Such a worker gets nothing new, though it is not lost yet.


class Roster:
    def __init__(self) -> None:
        self.members: list[Member] = []
        self.avoidance = Avoidance()

    def any_pair(self, needs_prefill: bool, fingerprint: str | None = None) -> Pair[Member] | None:
        """Of the workers that are ready, however busy."""
        return choose_pair(_candidates([each for each in self.members if each.ready]), needs_prefill, fingerprint)

    def served_fingerprints(self, needs_prefill: bool) -> set[str]:
        fingerprints = {member.status.fingerprint for member in self.members if member.ready}
        return {each for each in fingerprints if self.any_pair(needs_prefill, each)}

    def has_room(self, needs_prefill: bool, fingerprint: str) -> bool:
        members = [member for member in self.members if member.ready and not member.full]
        return choose_pair(_candidates(members), needs_prefill, fingerprint) is not None

    def pair_for(self, request: Request, needs_prefill: bool, now: float) -> Pair[Member] | None:
        """It raises RequestError if the only workers that could serve have refused each other."""
        candidates = _candidates([member for member in self.members if _may_take(member, request, now)])
        fingerprint = request.job.fingerprint
        if pair := choose_pair(candidates, needs_prefill, fingerprint, self.avoidance.avoided(now)):
            return pair
        if (pair := choose_pair(candidates, needs_prefill, fingerprint)) and pair.prefill:
            failure = self.avoidance.failure((pair.prefill.status.id, pair.decode.status.id))
            if failure and failure.lasting:
                raise failure.error()
        return None

    def mismatch(self) -> str:
        """Why no two workers can pair although each role has a ready one, or else nothing."""
        prefills, decodes = (
            [each.status for each in self.members if each.ready and each.status.role == role] for role in ROLES
        )
        if not prefills or not decodes or self.any_pair(needs_prefill=True):
            return ""
        alike = {each.fingerprint for each in prefills} & {each.fingerprint for each in decodes}
        difference = "are of another revision" if alike else "have other weights"
        return f"The prefill workers {difference} than the decode workers."

    def why_not(self, request: Request, needs_prefill: bool, seconds: float) -> Failed:
        """For a request that has waited this long in vain."""
        fingerprint, last = request.job.fingerprint, request.last_failure
        if not request.attempt and not self.any_pair(needs_prefill, fingerprint):
            missing = "prefill" if self.any_pair(False, fingerprint) else "decode"
            return Failed("unavailable", f"No {missing} worker is ready for this model. {self.mismatch()}".strip())
        current = [each for each in self.members if each.ready and each.status.protocol == WORKER_PROTOCOL]
        if not _fits_previous_protocol(request.job) and not choose_pair(
            _candidates(current), needs_prefill, fingerprint
        ):
            return Failed("unavailable", "The workers are of an earlier release, which cannot serve this request.")
        if last and last.code != "overloaded" and (last.code == "transfer_failed" or not request.attempt):
            return Failed("unavailable", f"No worker could take the request within {seconds:g} s. {last.message}")
        return Failed("overloaded", f"No worker had room for the request within {seconds:g} s.")


def _may_take(member: Member, request: Request, now: float) -> bool:
    job, status = request.job, member.status
    if member.choices + len(job.choices) > MAX_WORKER_CHOICES:
        member.full = True
    if not member.ready or member.full or now - member.heard > STALE_SECONDS or now < request.shunned.get(member, 0):
        return False
    if status.protocol < WORKER_PROTOCOL and not _fits_previous_protocol(job):
        return False
    if job.begun and status.role == "decode" and job.longest >= status.context_tokens:
        return False
    return not request.suspect or not any(other.suspect for other in member.calls.values())


def _fits_previous_protocol(job: Job) -> bool:
    unscored = job.logprobs is None and job.scored_from is None
    plain = job.grammar is None and job.processor is None and not job.hidden_states
    return len(job.choices) == 1 and unscored and plain and job.max_tokens > 0 and not job.cache_salt


def _candidates(members: list[Member]) -> list[Candidate[Member]]:
    return [Candidate(each, each.status, each.choices, each.last_chosen, each.unread_tokens) for each in members]
