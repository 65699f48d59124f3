"""Which LoRA adapter is in which slot, and which requests must wait for a slot."""

from collections import Counter
from collections.abc import Collection, Iterable

from baton.engine.scheduler.sequence import Sequence


class LoRASlots:
    def __init__(self, count: int) -> None:
        self.count = count
        self.held: dict[str, int] = {}  # each adapter's slot, the least recently used first

    def take(self, adapters: Collection[str]) -> list[str]:
        """Give each of a step's adapters a slot, and return those that must be loaded."""
        missing = [each for each in adapters if each not in self.held]
        for adapter in adapters:
            if adapter in self.held:
                self.held[adapter] = self.held.pop(adapter)
        for adapter in missing:
            empty = len(self.held) < self.count
            self.held[adapter] = len(self.held) if empty else self.held.pop(next(iter(self.held)))
        assert self.held.keys() >= set(adapters)
        return missing


class LoRASlotGate:
    """An AdmissionGate: the running requests use no more adapters than there are slots.

    While a request waits for a slot, the adapter with the fewest running requests admits no more, so its slot drains.
    """

    def __init__(self, slots: int, running: Iterable[Sequence]) -> None:
        self._slots = slots
        self._busy = Counter(each.job.adapter for each in running if each.job.adapter)
        self._draining = ""

    def holds_back(self, sequence: Sequence) -> bool:
        if not (adapter := sequence.job.adapter):
            return False
        if adapter in self._busy or len(self._busy) < self._slots:
            return adapter == self._draining
        self._draining = self._draining or min(self._busy, key=lambda each: (self._busy[each], each))
        return True

    def add(self, sequence: Sequence) -> None:
        if sequence.job.adapter:
            self._busy[sequence.job.adapter] += 1
