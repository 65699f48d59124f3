"""A queue that shares slots fairly between tenants (API keys), and between the requests of one tenant.

The tenant that holds the fewest slots goes first, whatever the priorities. Within a tenant the order is:

1. a resumed or preempted job whose request holds no slot
2. the lower `priority` value
3. the request that holds fewer slots
4. resumed or preempted jobs before new ones
5. the longest wait. Releasing a slot restarts an owner's wait, so equals take turns.
"""

import itertools
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Generic, TypeVar

Owner = tuple[str, Hashable]
"""A tenant, and one of its requests."""

_RESERVE = 16  # an owner must leave 1 slot free for each 16 that its tenant and its request hold


class TenantUsage:
    """Counts the slots, such as batch or queue slots, that each tenant and each of its requests holds."""

    def __init__(self) -> None:
        self.total = 0
        self._tenants: dict[str, int] = {}
        self._requests: dict[str, dict[Hashable, int]] = {}  # by tenant

    def add(self, owner: Owner, count: int = 1) -> None:
        """A negative count releases. An owner that holds nothing is forgotten."""
        tenant, request = owner
        self.total += count
        if held := self._tenants.get(tenant, 0) + count:
            self._tenants[tenant] = held
            requests = self._requests.setdefault(tenant, {})
            if own := requests.pop(request, 0) + count:
                requests[request] = own
        else:
            del self._tenants[tenant], self._requests[tenant]

    def of_tenant(self, tenant: str) -> int:
        return self._tenants.get(tenant, 0)

    def of(self, owner: Owner) -> tuple[int, int]:
        """The slots of the owner's tenant, and those of its request alone."""
        tenant, request = owner
        requests = self._requests.get(tenant)
        return (self._tenants[tenant], requests.get(request, 0)) if requests else (0, 0)

    def allows(self, owner: Owner, count: int, capacity: int) -> bool:
        """Whether total + count + (tenant's + request's) / 16 <= capacity.

        The more an owner holds, the sooner it is refused, so a small owner is admitted even during a flood.
        """
        return self.total + count + sum(self.of(owner)) // _RESERVE <= capacity

    def has_larger_owner(self, owner: Owner, count: int = 1) -> bool:
        """Whether another tenant, or another request of its tenant, holds more than the owner plus `count`."""
        tenant_held, request_held = self.of(owner)
        if max(self._tenants.values(), default=0) > tenant_held + count:
            return True
        return tenant_held > request_held + count and max(self._requests[owner[0]].values()) > request_held + count


Item = TypeVar("Item", bound=Hashable)
_Key = tuple[int, ...]
_key_of = attrgetter("key")
_HEAD_LENGTH = 16


_Node = TypeVar("_Node", bound="_Entry[Any] | _Request[Any] | _Tenant[Any]")


@dataclass(slots=True, eq=False)
class _Entry(Generic[Item]):
    key: _Key  # (is new, priority, arrival number)
    item: Item
    owner: Owner


@dataclass(slots=True, eq=False)
class _Request(Generic[Item]):
    key: _Key = ()
    turn: tuple[int, int] = (-1, 0)
    entries: list[_Entry[Item]] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class _Tenant(Generic[Item]):
    key: _Key
    order: list[_Request[Item]] = field(default_factory=list)
    requests: dict[Hashable, _Request[Item]] = field(default_factory=dict)


class FairQueue(Generic[Item]):
    """Each change costs a few binary searches. The queue is unbounded, so the caller must limit its length."""

    def __init__(self) -> None:
        self.held = TenantUsage()  # change it only through `add_held_slots`
        self._entries: dict[Item, _Entry[Item]] = {}
        self._tenants: dict[str, _Tenant[Item]] = {}
        self._order: list[_Tenant[Item]] = []
        self._newest = 0
        self._releases = itertools.count(1)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, item: Item) -> bool:
        return item in self._entries

    def __iter__(self) -> Iterator[Item]:
        return itertools.chain.from_iterable(self.by_tenant())

    def by_tenant(self) -> Iterator[Iterator[Item]]:
        """Yield each tenant's items in serving order. The caller may discard the item that was just yielded."""
        for tenant in _iterate(self._order):
            yield (entry.item for request in _iterate(tenant.order) for entry in _iterate(request.entries))

    def last_of(self, tenant: str) -> Item | None:
        known = self._tenants.get(tenant)
        return known.order[-1].entries[-1].item if known else None

    def add(self, item: Item, owner: Owner, number: int, priority: int = 0, begun: bool = False) -> None:
        """`number` is unique and rises in order of arrival. `begun` marks a resumed or preempted job."""
        self._newest = max(self._newest, number)
        if not (tenant := self._tenants.get(owner[0])):
            tenant = self._tenants[owner[0]] = _Tenant((self.held.of_tenant(owner[0]), number, 0))
            insort(self._order, tenant, key=_key_of)
        if not (request := tenant.requests.get(owner[1])):
            request = tenant.requests[owner[1]] = _Request()
        entry = self._entries[item] = _Entry((not begun, priority, number), item, owner)
        insort(request.entries, entry, key=_key_of)
        self._sort(tenant, request, owner)

    def discard(self, item: Item) -> None:
        if not (entry := self._entries.pop(item, None)):
            return
        owner = entry.owner
        tenant = self._tenants[owner[0]]
        request = tenant.requests[owner[1]]
        _remove(request.entries, entry)
        if request.entries:
            self._sort(tenant, request, owner)
            return
        _remove(tenant.order, tenant.requests.pop(owner[1]))
        if not tenant.requests:
            _remove(self._order, self._tenants.pop(owner[0]))

    def add_held_slots(self, owner: Owner, slots: int) -> None:
        """The owner has taken these slots, or released them if the number is negative."""
        self.held.add(owner, slots)
        if not (tenant := self._tenants.get(owner[0])):
            return
        turn = (self._newest, next(self._releases)) if slots < 0 else None
        _move(self._order, tenant, (self.held.of_tenant(owner[0]), *(turn or tenant.key[1:])))
        if request := tenant.requests.get(owner[1]):
            request.turn = turn or request.turn
            self._sort(tenant, request, owner)

    def _sort(self, tenant: _Tenant[Item], request: _Request[Item], owner: Owner) -> None:
        (new, priority, number), held = request.entries[0].key, self.held.of(owner)[1]
        turn = max((number, 0), request.turn) if new else (number, 0)
        _move(tenant.order, request, (new or held > 0, priority, held, new, *turn))


def _iterate(nodes: list[_Node]) -> Iterator[_Node]:
    """Iterate over a list that may change meanwhile. Most callers stop early, so its tail is copied lazily."""
    head = nodes[:_HEAD_LENGTH]
    yield from head
    if len(head) == _HEAD_LENGTH:
        seen = set(head)
        yield from (node for node in nodes.copy() if node not in seen)


def _remove(nodes: list[_Node], node: _Node) -> None:
    del nodes[nodes.index(node, bisect_left(nodes, node.key, key=_key_of))]


def _move(nodes: list[_Node], node: _Node, key: _Key) -> None:
    if key != node.key:
        if node.key:
            _remove(nodes, node)
        node.key = key
        insort(nodes, node, key=_key_of)
