"""The registry of connected workers, and what they can serve together. It has no I/O and no clock."""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Sequence
from typing import TypeVar

from msgspec import structs

from baton.config.spec import ROLES, Role
from baton.protocol.admin import AdminState
from baton.protocol.job import Job
from baton.protocol.wire import AdapterStatus, WorkerStatus
from baton_router.policy.circuit_breaker import CircuitBreaker, PairIds
from baton_router.policy.disaggregation import RoutingConfig
from baton_router.policy.elastic import RoleBalancer
from baton_router.policy.load_balancing import CandidateWorker, WorkerPair, choose_pair
from baton_router.policy.prefix_index import PrefixIndex, PrefixMatches
from baton_router.workers.state import WorkerState

SHORTLIST = 8  # A large pool first compares so many workers of each role at random, and so many with the best prefix.
SUSPENDED = "The workers have released their memory, or have yet to take the pool's new weights."
MAX_ORIGINS = 64  # whose admin states are remembered
_INITIAL_STATE = AdminState()
_Item = TypeVar("_Item")


class WorkerRegistry:
    def __init__(self, policy: RoutingConfig) -> None:
        self.policy = policy
        self.workers: list[WorkerState] = []
        self.by_role: dict[Role, list[WorkerState]] = {role: [] for role in ROLES}
        self.hash_schemes: Counter[tuple[str, bytes, int]] = Counter()  # workers by fingerprint, root hash, page size
        self.circuit_breaker = CircuitBreaker()
        self.roles = RoleBalancer(policy)
        self.prefix_index = PrefixIndex[WorkerState]()
        self._role_masks = dict.fromkeys(ROLES, 0)  # each role's workers, as bits of the prefix index
        self._admin_states: dict[str, AdminState] = {}  # the latest, by origin. They outlast the workers.
        self._random = random.Random(0)  # Any fixed order would keep some workers out of every shortlist.
        # These three are caches, which are cleared when the set of ready workers or their models change.
        self._adapters: dict[str, dict[str, AdapterStatus]] = {}
        self._longest_context: dict[tuple[Role, str], int] = {}
        self._by_card: dict[str, WorkerStatus] = {}

    def __contains__(self, worker: WorkerState) -> bool:
        return worker in self.by_role[worker.status.role]

    def update(self, worker: WorkerState, status: WorkerStatus, now: float) -> None:
        """Apply a worker's status, and register the worker if it is new."""
        old = worker.status
        if worker not in self:
            self.workers.append(worker)
            self.by_role[old.role].append(worker)
            self.hash_schemes[_hash_scheme(old)] += 1
            self._role_masks[old.role] |= self.prefix_index.add_worker(worker)
            self._clear_caches()
        if _hash_scheme(status) != _hash_scheme(old):
            self.hash_schemes += Counter({_hash_scheme(status): 1, _hash_scheme(old): -1})
            self.circuit_breaker.reset(status.id)
        self.circuit_breaker.record_status(status.id, now)
        if _cached_fields(status) != _cached_fields(old):
            self._clear_caches()
        if status.cache:
            self.prefix_index.apply(worker, status.cache)
        worker.set_status(structs.replace(status, cache=None), now)
        self.set_admin_states({status.origin: status.given})
        worker.behind = self._is_behind(status)

    def remove(self, worker: WorkerState) -> None:
        self.workers.remove(worker)
        worker.spare = False
        self.by_role[worker.status.role].remove(worker)
        self.hash_schemes -= Counter([_hash_scheme(worker.status)])
        self._role_masks[worker.status.role] ^= self.prefix_index.remove_worker(worker)
        self.circuit_breaker.reset(worker.status.id)
        self._clear_caches()

    def set_discovered(self, worker: WorkerState, discovered: bool) -> None:
        if discovered != worker.discovered:
            worker.discovered = discovered
            self._clear_caches()

    def admin_state(self, origin: str) -> AdminState:
        return self._admin_states.get(origin, _INITIAL_STATE)

    def set_admin_states(self, states: dict[str, AdminState]) -> None:
        """Keep each state that is newer. Its origin's workers get no new requests until they have applied it."""
        for origin, state in states.items():
            if state.generation <= self.admin_state(origin).generation:
                continue
            self._admin_states.pop(origin, None)
            self._admin_states[origin] = state
            if len(self._admin_states) > MAX_ORIGINS:
                del self._admin_states[next(iter(self._admin_states))]
            self._clear_caches()
            for worker in self.workers:
                worker.behind = self._is_behind(worker.status)

    @property
    def suspended(self) -> bool:
        """Whether an admin change, such as a memory release or a weight update, keeps a worker from serving."""
        if not self.workers:
            return any(state.released for state in self._admin_states.values())
        return any(each.behind or each.status.paused or each.status.state.released for each in self.workers)

    def ready(self) -> bool:
        return self.any_pair(self.policy.always) is not None

    def next_decode(self) -> WorkerStatus | None:
        """The decode worker that a request would go to now, or else one on which it would wait for a prefill worker."""
        pair = self.any_pair(self.policy.always) or self.any_pair(needs_prefill=False)
        return pair.decode.worker.status if pair else None

    def any_pair(self, needs_prefill: bool, fingerprint: str | None = None) -> WorkerPair | None:
        """The best pair of ready workers, however busy they are."""
        return self.search(lambda workers: choose_pair(_ready(workers), needs_prefill, fingerprint), [])

    def pair_with_model(self, job: Job, excluded: Container[PairIds] = ()) -> WorkerPair | None:
        """The best pair of ready workers that have the job's weights and adapter, however busy they are."""
        candidates = _ready([each for each in self.workers if each.has_model(job)])
        return choose_pair(candidates, self.policy.needs_prefill(job), job.fingerprint, excluded)

    def search(
        self, choose: Callable[[list[WorkerState]], WorkerPair | None], matches: PrefixMatches
    ) -> WorkerPair | None:
        """In a large pool, `choose` sees a shortlist first, and all workers only if that has no full pair."""
        if len(self.workers) > 4 * SHORTLIST:
            start, shortlist = self._random.getrandbits(30), list[WorkerState]()
            for role, workers in self.by_role.items():
                shortlist += itertools.islice(self.prefix_index.best(matches, start, self._role_masks[role]), SHORTLIST)
                shortlist += [workers[at % len(workers)] for at in range(start, start + SHORTLIST) if workers]
            if (pair := choose(shortlist)) and (pair.prefill or not self.by_role["prefill"]):
                return pair
        return choose(self.workers)

    def shortlist(self, role: Role) -> list[WorkerState]:
        """All the workers of a role, or in a large pool some at random."""
        return self._sample(self.by_role[role], 4 * SHORTLIST)

    def spare_shortlist(self) -> list[WorkerState]:
        """Some of the spare workers that have streams, and the next few that would get their first."""
        spare = self.roles.spare
        if len(spare) > 2 * SHORTLIST:
            lent = self.roles.spare_with_streams
            chosen = self._sample(range(lent), SHORTLIST) + list(range(lent, min(len(spare), lent + SHORTLIST)))
            spare = [spare[at] for at in chosen]
        return [each for each in spare if each.spare]

    def has_capacity(self, tenant: str, needs_prefill: bool = False, fingerprint: str | None = None) -> bool:
        """Whether a new request could go to workers that have rejected none of the tenant's since the last tick."""
        workers = [each for each in self.workers if not (each.stale or each.full or tenant in each.rejected)]
        return choose_pair(_ready(workers), needs_prefill, fingerprint) is not None

    def has_model(self, job: Job) -> bool:
        """Whether any decode worker, ready or not, has the job's weights and adapter."""
        return any(each.has_model(job) for each in self.by_role["decode"])

    def can_serve(self, job: Job) -> bool:
        """Whether ready workers have the job's weights and adapter, however busy they are."""
        if job.adapter:
            return self.pair_with_model(job) is not None
        return any(each.ready and each.has_model(job) for each in self.by_role["decode"])

    def is_outdated(self, job: Job) -> bool:
        """Whether the pool is serving, but no longer with the job's weights, tokenizer files or adapter."""
        if not (served := self.served_models()):
            return False
        return not any(job.matches_model(*each) for each in served) or bool(job.adapter and not self.has_model(job))

    def served_models(self) -> set[tuple[str, str]]:
        """The (fingerprint, files digest) of each model that ready workers can serve."""
        groups = defaultdict(list)
        for worker in self.workers:
            groups[worker.status.fingerprint, worker.status.files_digest].append(worker)
        return {model for model, workers in groups.items() if choose_pair(_ready(workers), self.policy.always)}

    def decodes_by_card(self) -> dict[str, WorkerStatus]:
        """One ready decode worker for each model card digest. Outside a rollout there is usually only one card."""
        if not self._by_card:
            self._by_card = {each.status.card_digest: each.status for each in self.by_role["decode"] if each.ready}
        return self._by_card

    def adapters(self, fingerprint: str) -> dict[str, AdapterStatus]:
        if fingerprint not in self._adapters:
            statuses = [each.status for each in self.workers if each.ready and each.status.fingerprint == fingerprint]
            self._adapters[fingerprint] = _agreed_adapters(statuses, self.policy.always)
        return self._adapters[fingerprint]

    def longest_context(self, role: Role, fingerprint: str) -> int:
        """The longest context of the ready workers, or 0."""
        if (key := (role, fingerprint)) not in self._longest_context:
            statuses = (each.status for each in self.by_role[role] if each.ready)
            contexts = (each.context_tokens for each in statuses if each.fingerprint == fingerprint)
            self._longest_context[key] = max(contexts, default=0)
        return self._longest_context[key]

    def required_context(self, job: Job) -> dict[Role, int]:
        """The context that a worker of each role needs. If no prefill worker has enough, `place_job` decides."""
        if job.inputs:
            longest = max(each.length for each in job.inputs)
            return {"prefill": 0, "decode": min(longest + 1, self.longest_context("decode", job.fingerprint))}
        tokens = 0 if job.finished else job.longest + 1
        return {"prefill": min(tokens, self.longest_context("prefill", job.fingerprint)), "decode": tokens}

    def describe_mismatch(self) -> str:
        """Why no two workers can pair although each role has a ready one. Empty if that is not the case."""
        prefills, decodes = ([each.status for each in self.by_role[role] if each.ready] for role in ROLES)
        if not prefills or not decodes or self.any_pair(needs_prefill=True):
            return ""
        same_weights = {each.fingerprint for each in prefills} & {each.fingerprint for each in decodes}
        difference = "are of another revision" if same_weights else "have other weights"
        if same_weights and not {each.files_digest for each in prefills} & {each.files_digest for each in decodes}:
            difference = "have other tokenizer, template or pooling files"
        return f"The prefill workers {difference} than the decode workers."

    def _sample(self, items: Sequence[_Item], count: int) -> list[_Item]:
        return self._random.sample(items, count) if len(items) > count else list(items)

    def _clear_caches(self) -> None:
        self._adapters, self._longest_context, self._by_card = {}, {}, {}

    def _is_behind(self, status: WorkerStatus) -> bool:
        return status.state.generation < self.admin_state(status.origin).generation


def _ready(workers: list[WorkerState]) -> list[CandidateWorker]:
    return [CandidateWorker(each) for each in workers if each.ready]


def _hash_scheme(status: WorkerStatus) -> tuple[str, bytes, int]:
    return status.fingerprint, status.root_hash, status.page_size


def _cached_fields(status: WorkerStatus) -> tuple[object, ...]:
    return status.ready, status.adapters, status.state, status.fingerprint, status.context_tokens, status.card_digest


def _agreed_adapters(statuses: list[WorkerStatus], needs_prefill: bool) -> dict[str, AdapterStatus]:
    """For each LoRA name, the version that most workers have among those that can be served, or else a load error.

    Workers learn of an edit to the adapter list at different times, so for a while they disagree.
    """
    # With no prefill worker at all, the adapter is still offered, and its requests wait like any other.
    needed = {"decode", *(each.role for each in statuses if needs_prefill)}
    roles: dict[str, set[Role]] = defaultdict(set)
    votes: dict[str, Counter[AdapterStatus]] = defaultdict(Counter)
    for status in statuses:
        for name, adapter in status.adapters.items():
            roles[adapter.digest].add(status.role)
            votes[name][adapter] += 1

    def choose(versions: list[AdapterStatus]) -> AdapterStatus:
        servable = [each for each in versions if each.digest and needed <= roles[each.digest]]
        return next(iter(servable + [each for each in versions if each.refusal]), AdapterStatus())

    return {name: choose([each for each, _ in counts.most_common()]) for name, counts in votes.items()}
