"""What each adapter's name stands for, while workers hear of an edit at different moments. It is pure."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from baton.config.spec import Role
from baton.protocol.wire import AdapterStatus, WorkerStatus


def offered(statuses: Iterable[WorkerStatus], needs_prefill: bool) -> dict[str, AdapterStatus]:
    """The content that most of these workers have under each name, of those that they can serve. Or else why none."""
    roles: dict[str, set[Role]] = defaultdict(set)
    votes: dict[str, Counter[AdapterStatus]] = defaultdict(Counter)
    needed: set[Role] = {"decode"}  # With no prefill worker at all, a request waits for one as any other does.
    for status in statuses:
        if needs_prefill:
            needed.add(status.role)
        for name, listed in status.adapters.items():
            roles[listed.digest].add(status.role)
            votes[name][listed] += 1

    def choose(candidates: list[AdapterStatus]) -> AdapterStatus:
        usable = [each for each in candidates if each.digest and needed <= roles[each.digest]]
        return next(iter(usable + [each for each in candidates if each.refusal]), AdapterStatus())

    return {name: choose([each for each, _ in counts.most_common()]) for name, counts in votes.items()}
