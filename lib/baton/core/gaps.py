"""The times between tokens, from where tokens pass to where they are counted."""

from collections import deque

MAX_GAPS = 1 << 17  # of one tenant: four seconds of a router at full speed. Beyond that the oldest go uncounted.


class Gaps(dict[str, deque[float]]):
    """By tenant. Appending to `gaps[tenant]` is all that a token costs."""

    def __missing__(self, tenant: str) -> deque[float]:
        return self.setdefault(tenant, deque(maxlen=MAX_GAPS))

    def append(self, gap: float) -> None:
        """For a server that does not tell tenants apart."""
        self[""].append(gap)

    def take(self) -> dict[str, list[float]]:
        """Least first. Those of one step are equal, so sorting is quick."""
        ordered = {tenant: sorted(gaps) for tenant, gaps in self.items()}
        self.clear()
        return ordered
