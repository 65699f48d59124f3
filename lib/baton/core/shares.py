"""How much of something each API key and each request holds, such as batch slots or places in a queue."""

from collections.abc import Hashable

Owner = tuple[str, Hashable]
"""A tenant, and one of its requests."""

_RESERVE = 16  # an owner must leave 1 slot free for each 16 that its tenant and its request hold


class Shares:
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
        """What its tenant holds, and what the request itself holds."""
        tenant, request = owner
        requests = self._requests.get(tenant)
        return (self._tenants[tenant], requests.get(request, 0)) if requests else (0, 0)

    def allows(self, owner: Owner, count: int, capacity: int) -> bool:
        """Whether total + count + (tenant's + request's) / 16 <= capacity.

        The more an owner holds, the sooner it is refused. So one that holds little finds a place beside any flood.
        """
        return self.total + count + sum(self.of(owner)) // _RESERVE <= capacity

    def has_larger_owner(self, owner: Owner, count: int = 1) -> bool:
        """Whether another tenant, or another request of its tenant, holds more than the owner plus `count`."""
        tenant_held, request_held = self.of(owner)
        if max(self._tenants.values(), default=0) > tenant_held + count:
            return True
        return tenant_held > request_held + count and max(self._requests[owner[0]].values()) > request_held + count
