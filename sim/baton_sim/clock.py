"""Simulated time, and the threads that run in it."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any

from baton.utils.clock import PAUSE_SECONDS

Action = Callable[..., object]
_Event = tuple[float, int, "Thread", Action, tuple[Any, ...]]


class Clock:
    """Events run one at a time: by their time, and then in the order in which they were set."""

    def __init__(self, trace: Callable[[str], None] | None = None) -> None:
        self.now = 0.0
        self.events = 0  # that have run
        self._trace = trace
        self._due: list[_Event] = []
        self._numbers = itertools.count()

    def set(self, when: float, thread: "Thread", action: Action, arguments: tuple[Any, ...]) -> None:
        heapq.heappush(self._due, (when, next(self._numbers), thread, action, arguments))

    def step(self) -> None:
        self.now, _, thread, action, arguments = heapq.heappop(self._due)
        if not thread.alive:
            return
        if thread.freezes:
            thread.missed.append((action, arguments))
            return
        self.events += 1
        if self._trace:
            self._trace(f"{self.now:9.4f} {thread.name} {action.__name__} {' '.join(map(_shown, arguments))}")
        action(*arguments)


class Thread:
    """What comes due while it is frozen runs when it thaws, in order. Once it is dead, nothing does."""

    def __init__(self, clock: Clock, name: str) -> None:
        self.clock = clock
        self.name = name
        self.alive = True
        self.freezes = 0
        self.missed: list[tuple[Action, tuple[Any, ...]]] = []
        self._frozen_at = self._paused = 0.0

    def active_time(self) -> float:
        """As `baton.utils.clock` gives it."""
        return self.clock.now - self._paused

    def at(self, when: float, action: Action, *arguments: Any) -> None:
        self.clock.set(when, self, action, arguments)

    def after(self, seconds: float, action: Action, *arguments: Any) -> None:
        self.clock.set(self.clock.now + seconds, self, action, arguments)

    def freeze(self) -> None:
        if not self.freezes:
            self._frozen_at = self.clock.now
        self.freezes += 1

    def thaw(self) -> None:
        self.freezes -= 1
        if not self.freezes:
            if (seconds := self.clock.now - self._frozen_at) > PAUSE_SECONDS:
                self._paused += seconds
            missed, self.missed = self.missed, []
            for action, arguments in missed:
                self.after(0, action, *arguments)


def _shown(value: object) -> str:
    """With no memory address, so that a seed always gives the same trace."""
    return type(value).__name__ if " at 0x" in (words := repr(value)) else words
