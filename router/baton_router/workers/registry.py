"""The workers that a router has links to, and which of them may take a request."""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Callable

from msgspec import structs

from baton.config.spec import ROLES, Role
from baton.protocol.admin import AdminState
from baton.protocol.block_hash import hash_blocks, salted_root
from baton.protocol.job import Failed, Job, Tokens
from baton.protocol.wire import AdapterStatus, WorkerStatus
from baton_router.dispatch.request import Attempt, Request, WorkerState
from baton_router.policy.capacity import can_hold, can_read
from baton_router.policy.circuit_breaker import CircuitBreaker
from baton_router.policy.disaggregation import Placement
from baton_router.policy.load_balancing import Candidate, Pair, choose_pair
from baton_router.policy.prefix_index import PrefixIndex, PrefixMatches, common_pages
from baton_router.workers.adapters import offered

SHORTLIST = 8  # A large pool weighs this many of each role in turn, and as many that have most of the prompt.
RESTING = "The workers have released their memory, or have yet to take the pool's new weights."
MAX_ORIGINS = 64  # whose states are remembered
_SLIGHT_SHARE = 1 / 8  # of a prompt. Following less, such as a system prompt, would leave other workers' caches empty.
_UNTOUCHED = AdminState()


class WorkerRegistry:
    def __init__(self) -> None:
        self.members: list[WorkerState] = []
        self.circuit_breaker = CircuitBreaker()
        self.index = PrefixIndex[WorkerState]()
        self.states: dict[str, AdminState] = {}  # by origin, the latest. It outlasts the workers that have it.
        self._by_role: dict[Role, list[WorkerState]] = {role: [] for role in ROLES}
        self._bits = dict.fromkeys(ROLES, 0)  # of each role's members, in the index
        self._namings: Counter[tuple[str, bytes, int]] = Counter()  # members, by fingerprint, root hash and page size
        self._offered: dict[tuple[str, bool], dict[str, AdapterStatus]] = {}  # until a worker changes
        self._largest: dict[tuple[Role, str], int] = {}  # likewise
        self._turns = random.Random(0)  # any fixed order would keep some workers out of every shortlist

    def __contains__(self, member: WorkerState) -> bool:
        return member in self._by_role[member.status.role]

    def join(self, member: WorkerState) -> None:
        self.members.append(member)
        self._forget_offers()
        self._by_role[member.status.role].append(member)
        self._namings[_naming(member.status)] += 1
        self.index.join(member)
        self._bits[member.status.role] |= self.index.bit(member)

    def update(self, member: WorkerState, status: WorkerStatus) -> None:
        if _naming(status) != _naming(member.status):
            self._namings += Counter({_naming(status): 1, _naming(member.status): -1})
            self.circuit_breaker.reset(status.id)
        before = member.status
        if _offer(status) != _offer(before):
            self._forget_offers()
        if status.cache:
            self.index.hear(member, status.cache)
        member.overcounted_tokens = member.spared_tokens and _spared_while_waiting(member)
        member.status = structs.replace(status, cache=None)
        if status.given.generation > self.state_of(status.origin).generation:
            self.want(status.origin, status.given)
        member.behind = self._is_behind(status)

    def state_of(self, origin: str) -> AdminState:
        return self.states.get(origin, _UNTOUCHED)

    def want(self, origin: str, state: AdminState) -> None:
        """Until they have it, its workers get nothing new."""
        self.states.pop(origin, None)
        self.states[origin] = state
        if len(self.states) > MAX_ORIGINS:
            del self.states[next(iter(self.states))]
        self._forget_offers()
        for member in self.members:
            member.behind = self._is_behind(member.status)

    @property
    def resting(self) -> bool:
        """Whether an administrator is why a worker does not serve."""
        changing = any(each.behind or each.status.paused or each.status.state.released for each in self.members)
        return changing or (not self.members and any(state.released for state in self.states.values()))

    def leave(self, member: WorkerState) -> None:
        self.members.remove(member)
        self._forget_offers()
        self._by_role[member.status.role].remove(member)
        self._namings -= Counter([_naming(member.status)])
        self._bits[member.status.role] ^= self.index.bit(member)
        self.index.leave(member)
        self.circuit_breaker.reset(member.status.id)

    def any_pair(self, needs_prefill: bool, fingerprint: str | None = None) -> Pair[WorkerState] | None:
        """Of the workers that are ready, however busy."""

        def among(members: list[WorkerState]) -> Pair[WorkerState] | None:
            return choose_pair(_candidates([each for each in members if each.ready]), needs_prefill, fingerprint)

        return self._search(among, [])

    def uniform_decode_status(self) -> WorkerStatus | None:
        """A ready decode worker's status, if all of them have the same model card, as they do outside a rollout."""
        if len(self._by_role["decode"]) > SHORTLIST:  # `any_pair` then looks at fewer workers than this would
            return None
        ready = {each.status.card_digest: each.status for each in self._by_role["decode"] if each.ready}
        return ready.popitem()[1] if len(ready) == 1 else None

    def served_models(self, needs_prefill: bool) -> set[tuple[str, str]]:
        """The fingerprints and digests of text files that ready workers can serve."""
        groups = defaultdict(list)
        for member in self.members:
            if member.ready:
                groups[member.status.fingerprint, member.status.files_digest].append(member)
        return {model for model, members in groups.items() if choose_pair(_candidates(members), needs_prefill)}

    def adapters(self, needs_prefill: bool, fingerprint: str) -> dict[str, AdapterStatus]:
        if (key := (fingerprint, needs_prefill)) not in self._offered:
            statuses = (each.status for each in self.members if each.status.fingerprint == fingerprint)
            self._offered[key] = offered((each for each in statuses if each.ready), needs_prefill)
        return self._offered[key]

    def has_weights(self, job: Job) -> bool:
        """Whether any decode worker has its model and its adapter, ready or not."""
        statuses = (member.status for member in self._by_role["decode"])
        return any(_has_model(each, job) for each in statuses)

    def can_serve(self, job: Job, needs_prefill: bool) -> bool:
        """Whether workers that are ready have its model and its adapter, however busy they are."""
        if not job.adapter:
            return any(each.ready and _has_model(each.status, job) for each in self._by_role["decode"])
        members = [member for member in self.members if member.ready and _has_model(member.status, job)]
        return choose_pair(_candidates(members), needs_prefill, job.fingerprint) is not None

    def longest_context(self, role: Role, fingerprint: str) -> int:
        """The longest context of the ready workers, or 0."""
        if (key := (role, fingerprint)) not in self._largest:
            statuses = (each.status for each in self._by_role[role] if each.status.fingerprint == fingerprint)
            self._largest[key] = max((each.context_tokens for each in statuses if each.ready), default=0)
        return self._largest[key]

    def can_continue(self, job: Job, last: Tokens, member: WorkerState) -> bool:
        """Whether an answer has ended only because it fills this worker's context, and another worker's is longer."""
        answered = len(job.choices[last.choice]) + len(last.tokens)
        cut = last.finish == "length" and answered < job.max_tokens
        length = len(job.prompt) + answered
        return cut and member.status.context_tokens <= length < self.longest_context("decode", job.fingerprint)

    def could_take(self, job: Job, needs_prefill: bool, now: float) -> bool:
        """Whether ready workers could serve it, if they were idle."""
        if self._contexts_for(job)["decode"] > self.longest_context("decode", job.fingerprint):
            return False
        if not (avoided := self.circuit_breaker.open_pairs(now)) and not job.adapter:
            return True
        members = [member for member in self.members if member.ready and _has_model(member.status, job)]
        return choose_pair(_candidates(members), needs_prefill, job.fingerprint, avoided) is not None

    def has_capacity(self, tenant: str, needs_prefill: bool = False, fingerprint: str | None = None) -> bool:
        """Whether workers that have turned none of the tenant's requests away could take a new one."""
        usable = (each for each in self.members if each.ready and not each.stale)
        members = [each for each in usable if not each.full and tenant not in each.refused]
        return choose_pair(_candidates(members), needs_prefill, fingerprint) is not None

    def select_pair(
        self, request: Request, needs_prefill: bool, now: float, vacant: bool = False
    ) -> Pair[WorkerState] | None:
        """It raises RequestError if the only workers that could serve have refused each other.

        With `vacant`, the pair would start on the request at once.
        """
        job, depths, avoided = request.job, self._look_up(request), self.circuit_breaker.open_pairs(now)
        contexts = self._contexts_for(job)

        def able(members: list[WorkerState]) -> list[Candidate[WorkerState]]:
            return _candidates([each for each in members if each.ready and _may_take(each, request, contexts, now)])

        def among(members: list[WorkerState]) -> Pair[WorkerState] | None:
            candidates = able(members)
            for each in candidates if depths else ():
                each.cached_tokens, each.prompt_tokens = self.index.tokens(depths, each.handle), len(job.prompt)
            for each in candidates if job.adapter else ():
                each.lacks_slot = job.adapter not in each.status.slots
            if vacant:
                candidates = _vacant(candidates, job, needs_prefill)
            return choose_pair(candidates, needs_prefill, job.fingerprint, avoided)

        if (pair := self._search(among, depths)) or vacant:
            return pair
        if job.begun:  # A worker that is about to change its weights first finishes the streams that need them.
            paused = [each for each in self._by_role["decode"] if each.listed and each.status.paused]
            return choose_pair(_candidates([each for each in paused if _may_take(each, request, contexts, now)]), False)
        incompatible = self.circuit_breaker.incompatible_pairs()
        if incompatible and needs_prefill:
            serving = _candidates([each for each in self.members if each.ready and _has_model(each.status, job)])
            pair = choose_pair(serving, needs_prefill, job.fingerprint)
            if pair and pair.prefill and not choose_pair(serving, needs_prefill, job.fingerprint, incompatible):
                raise incompatible[pair.prefill.status.id, pair.decode.status.id].error()
        return None

    def expect(self, request: Request, pair: Pair[WorkerState], placement: Placement) -> None:
        """Count a new attempt's prompt in its reader's queue, and as cached wherever it is about to be."""
        attempt = request.attempt
        assert attempt and attempt.reader
        reader = pair.prefill if pair.prefill and placement.has_room else pair.decode
        declined = placement.has_room and attempt.tokens - pair.decode.cached_tokens <= placement.keep_tokens
        attempt.spared_tokens = attempt.tokens if declined else _shared_tokens(request, reader)
        attempt.reader.unread_tokens += attempt.tokens
        attempt.reader.spared_tokens += attempt.spared_tokens
        for member in filter(None, [attempt.decode, None if declined else attempt.prefill]):
            if names := request.names.get(member.status.root_hash):
                attempt.claims.append((member, self.index.claim(member, names)))

    def settle(self, attempt: Attempt) -> None:
        """Its prompt has been read, or never will be."""
        if attempt.reader:
            attempt.reader.unread_tokens -= attempt.tokens
            attempt.reader.spared_tokens -= attempt.spared_tokens
        while attempt.claims:
            self.index.release(*attempt.claims.pop())

    def mismatch(self) -> str:
        """Why no two workers can pair although each role has a ready one, or else nothing."""
        prefills, decodes = (
            [each.status for each in self.members if each.ready and each.status.role == role] for role in ROLES
        )
        if not prefills or not decodes or self.any_pair(needs_prefill=True):
            return ""
        alike = {each.fingerprint for each in prefills} & {each.fingerprint for each in decodes}
        difference = "are of another revision" if alike else "have other weights"
        if alike and not {each.files_digest for each in prefills} & {each.files_digest for each in decodes}:
            difference = "have other tokenizer, template or pooling files"
        return f"The prefill workers {difference} than the decode workers."

    def timeout_cause(self, request: Request, needs_prefill: bool) -> Failed:
        """The error for a request whose wait timed out."""
        job, last = request.job, request.last_failure
        if not request.attempt and not self.any_pair(needs_prefill, job.fingerprint):
            if self.resting:
                return Failed("unavailable", RESTING)
            missing = "prefill" if self.any_pair(False, job.fingerprint) else "decode"
            return Failed("unavailable", f"No {missing} worker is ready for this model. {self.mismatch()}".strip())
        if job.adapter and not self.has_weights(job):
            return Failed("unavailable", "No worker has the request's adapter any more.")
        tokens = self._contexts_for(job)["decode"]
        if not request.attempt and tokens > self.longest_context("decode", job.fingerprint):
            return Failed("unavailable", f"No worker that holds {tokens} tokens is ready.")
        if last and last.code != "overloaded" and (last.code == "transfer_failed" or not request.attempt):
            return Failed("unavailable", f"No worker could take the request. {last.message}")
        return Failed("overloaded", "No worker had capacity for the request.")

    def _contexts_for(self, job: Job) -> dict[Role, int]:
        """The least context that a worker of each role must have. If no prefill has enough, placement decides."""
        if job.inputs:
            longest = max(each.length for each in job.inputs)
            return {"prefill": 0, "decode": min(longest + 1, self.longest_context("decode", job.fingerprint))}
        tokens = 0 if job.finished else job.longest + 1
        return {"prefill": min(tokens, self.longest_context("prefill", job.fingerprint)), "decode": tokens}

    def _forget_offers(self) -> None:
        self._offered.clear()
        self._largest.clear()

    def _is_behind(self, status: WorkerStatus) -> bool:
        return status.state.generation < self.state_of(status.origin).generation

    def _look_up(self, request: Request) -> PrefixMatches:
        job, depths = request.job, []
        for fingerprint, root, page_size in self._namings:
            if root and fingerprint == job.fingerprint and not job.inputs:
                if root not in request.names:
                    usable = job.prompt[: (job.scored_from or len(job.prompt)) - 1]
                    request.names[root] = hash_blocks(
                        salted_root(root, job.cache_salt, job.adapter), usable, page_size, job.marks()
                    )
                depths += self.index.look_up(request.names[root], page_size)
        return [each for each in depths if each[0] >= _SLIGHT_SHARE * len(job.prompt)]

    def _search(
        self, among: Callable[[list[WorkerState]], Pair[WorkerState] | None], depths: PrefixMatches
    ) -> Pair[WorkerState] | None:
        if len(self.members) > 4 * SHORTLIST:
            turn, listed = self._turns.getrandbits(30), list[WorkerState]()
            for role, members in self._by_role.items():
                listed += itertools.islice(self.index.best(depths, turn, self._bits[role]), SHORTLIST)
                listed += [members[at % len(members)] for at in range(turn, turn + SHORTLIST) if members]
            if (pair := among(listed)) and (pair.prefill or not self._by_role["prefill"]):
                return pair
        return among(self.members)


def _naming(status: WorkerStatus) -> tuple[str, bytes, int]:
    return status.fingerprint, status.root_hash, status.page_size


def _offer(status: WorkerStatus) -> tuple[object, ...]:
    return status.ready, status.adapters, status.state, status.fingerprint, status.context_tokens


def _spared_while_waiting(member: WorkerState) -> int:
    attempts = (each.attempt for each in member.calls.values() if each.attempt)
    return sum(each.spared_tokens for each in attempts if each.reader is member and member not in each.admitted_by)


def _shared_tokens(request: Request, reader: Candidate[WorkerState]) -> int:
    """The index rounds a claim down, and over a burst that would add up to a queue. Its latest requests say exactly."""
    status, pages = reader.status, 0
    ours = request.names.get(status.root_hash, []) if reader.cached_tokens else []
    for other in itertools.islice(reversed(reader.handle.calls.values()), SHORTLIST if ours else 0):
        pages = max(pages, common_pages(ours, other.names.get(status.root_hash, [])))
    return max(reader.cached_tokens, pages * status.page_size)


def _vacant(candidates: list[Candidate[WorkerState]], job: Job, needs_prefill: bool) -> list[Candidate[WorkerState]]:
    """Any prefill worker stays in, since its cache may be worth a wait."""
    prefills = [each for each in candidates if each.status.role == "prefill"]
    reading = {each.version for each in prefills if can_read(each)}
    decodes = (each for each in candidates if each.status.role == "decode" and can_hold(each, job))
    return prefills + [each for each in decodes if each.version in reading or (not needs_prefill and can_read(each))]


def _may_take(member: WorkerState, request: Request, contexts: dict[Role, int], now: float) -> bool:
    status = member.status
    if member.stale or now < request.shunned.get(member, 0):
        return False
    if status.context_tokens < contexts[status.role] or not _has_model(status, request.job):
        return False
    if request.suspect and any(other.suspect for other in member.calls.values()):
        return False
    return member.has_capacity_for(request)


def _has_model(status: WorkerStatus, job: Job) -> bool:
    """Whether it has the job's weights, text files and adapter."""
    if not job.matches_model(status.fingerprint, status.files_digest):
        return False
    return not job.adapter or any(each.digest == job.adapter for each in status.adapters.values())


def _candidates(members: list[WorkerState]) -> list[Candidate[WorkerState]]:
    return [
        Candidate(
            each,
            each.status,
            each.choices,
            each.last_chosen,
            each.unread_tokens - each.spared_tokens,
            each.overcounted_tokens,
        )
        for each in members
    ]
