"""Fairness between tenants and requests: which sequences to preempt, and whose prefill goes first."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from baton.engine.scheduler.sequence import Sequence
from baton.utils.fair_queue import Owner, TenantUsage

_SHORT_REMAINDER_TOKENS = 64


def victim_for_page(running: Iterable[Sequence], slots: TenantUsage) -> Sequence:
    """The youngest sequence of the largest request of the largest tenant. `running` has the oldest first."""
    return max(reversed([each for each in running if _retractable(each)]), key=lambda each: slots.of(each.owner))


def victims_for(waiter: Sequence, running: Collection[Sequence], slots: TenantUsage) -> list[Sequence]:
    """Those that a waiting sequence may preempt, in order. `running` has the oldest first.

    Each victim's tenant, or its request within the waiter's tenant, keeps at least as many slots as the waiter's will
    have. So the victim cannot preempt in return, and no request loses its last slot to a request of its own tenant.
    """
    if not slots.has_larger_owner(waiter.owner):
        return []
    tenant_held, request_held = slots.of(waiter.owner)
    # Number each request's and each tenant's sequences from 1, oldest first. The youngest are preempted first, so the
    # number is how many slots the owner still holds when that sequence is preempted.
    requests, tenants, by_request, victims = Counter[Owner](), Counter[str](), [], []
    for each in sorted(running, key=_retractable):
        requests[each.owner] += 1
        by_request.append((_retractable(each), requests[each.owner], each))
    for retractable, held, each in sorted(by_request, key=lambda entry: entry[:2]):
        tenants[tenant := each.job.tenant] += 1
        if tenant == waiter.job.tenant:
            yields = held > request_held + 1 and each.job.priority >= waiter.job.priority
        else:
            yields = tenants[tenant] > tenant_held + 1
        if retractable and yields:
            victims.append((tenants[tenant], each))
    victims.sort(key=lambda entry: entry[0])
    return [each for _, each in reversed(victims)]


class PromptBacklog:
    """Counts the tokens that running sequences have yet to compute. A tenant's admissions stop at `batch_tokens`."""

    def __init__(self, running: Collection[Sequence], demand: TenantUsage, batch_tokens: int) -> None:
        """`demand` counts running and waiting sequences together."""
        self._demand, self._batch_tokens = demand, batch_tokens
        self._prompts = defaultdict[str, Counter[int]](Counter)  # by tenant, and by the demand of their request
        others = [each for each in running if each.ready_tokens != 1]
        self._streams = len(running) - len(others)
        for sequence in others:
            self.add(sequence)

    def add(self, sequence: Sequence) -> None:
        if (count := sequence.ready_tokens) > 1:
            self._prompts[sequence.job.tenant][self._demand.of(sequence.owner)[1]] += count
        else:
            self._streams += count

    def is_full_for(self, sequence: Sequence) -> bool:
        """The prompts of larger requests do not count, since `reorder_prefills` lets it pass them."""
        if sequence.job.begun and not sequence.seq_group.answers:  # A client waits for this KV, which may be cached.
            return False
        own = self._demand.of(sequence.owner)[1]
        ahead = sum(count for demand, count in self._prompts[sequence.job.tenant].items() if demand <= own)
        return ahead > 0 and ahead + self._streams >= self._batch_tokens


def reorder_prefills(prompts: list[tuple[Sequence, int]], demand: TenantUsage) -> list[tuple[Sequence, int]]:
    """Reorder prompts, which come oldest first and each with its uncomputed tokens.

    Those of another tenant than the oldest's, or of a smaller request, go to the front, the shortest first.
    """
    oldest = prompts[0][0]
    tenant, size = oldest.job.tenant, demand.of(oldest.owner)[1]

    def place(entry: tuple[Sequence, int]) -> float:
        sequence, count = entry
        return count if sequence.job.tenant != tenant or demand.of(sequence.owner)[1] < size else math.inf

    return sorted(prompts, key=place)


def resumed_first(prompts: list[tuple[Sequence, int]]) -> list[tuple[Sequence, int]]:
    """A resumed stream that lacks only its last few tokens' KV goes before the prompts, since its client is waiting."""
    return sorted(prompts, key=lambda entry: entry[1] > _SHORT_REMAINDER_TOKENS or not entry[0].job.begun)


def is_one_burst(streams: list[Sequence], prompts: list[tuple[Sequence, int]]) -> bool:
    """Whether a prompt arrived after the oldest stream's request, but before any stream had begun.

    Requests that come together are done soonest if their prompts are prefilled at full speed. So the default ITL limit
    protects streams only from what arrives later. A stated ITL target always holds.
    """
    oldest = streams[0].number if streams else math.inf
    return any(each.arrived_before_decoding and each.admissions == 1 and each.number > oldest for each, _ in prompts)


def _retractable(sequence: Sequence) -> bool:
    """The pages of a prompt that is computed for a peer belong to its room."""
    return sequence.seq_group.answers and not sequence.waits and not sequence.loading
