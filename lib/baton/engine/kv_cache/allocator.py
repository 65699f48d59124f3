"""Hands out free pages in contiguous runs where it can, because a KV transfer sends a run as one descriptor."""

_FREE = b"\1"


class PageAllocator:
    def __init__(self, pages: int) -> None:
        self._map = bytearray(_FREE * pages)
        self._lowest = 0  # no page below it is free
        self.free = pages

    def take(self, count: int) -> list[int]:
        """Take the lowest run that fits. The unused end of a CPU pool then never becomes resident memory."""
        assert count <= self.free
        taken: list[int] = []
        run = count
        while missing := count - len(taken):
            run = min(run, missing)
            self._lowest = self._map.find(_FREE, self._lowest)
            start = self._map.find(_FREE * run, self._lowest)
            if start < 0:
                run //= 2
                continue
            self._map[start : start + run] = bytes(run)
            taken += range(start, start + run)
        self.free -= count
        return taken

    def give_back(self, pages: list[int]) -> None:
        for page in pages:
            assert not self._map[page], f"page {page} was freed twice"
            self._map[page] = 1
        self._lowest = min([self._lowest, *pages])
        self.free += len(pages)
