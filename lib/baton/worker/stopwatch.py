"""One job's stages in an engine, until they are reported. Times go by `time.monotonic`, and any thread may add."""

from collections import deque

from baton.core.stages import PROMPT_DONE, TRUNCATED, Stage, StageKind, pack

MAX_STAGES = 1024  # of a job on one worker
MAX_FINE_STAGES = 768  # then layers and transfers are left out, so that a long prompt's chunks still have room


class Stopwatch:
    def __init__(self, received: float) -> None:
        self.received = received
        self._unsent: deque[Stage] = deque()
        self._count = 0
        self._truncated = self._prompt_done = False

    def add(
        self,
        kind: StageKind,
        start: float,
        end: float,
        *,
        layer: int | None = None,
        layers: int | None = None,
        tokens: int | None = None,
        size: int | None = None,
        tier: str | None = None,
    ) -> None:
        if self.has_room(MAX_STAGES if layer is None else MAX_FINE_STAGES):
            self._count += 1
            zero = self.received
            self._unsent.append(Stage(kind, start - zero, end - zero, layer, layers, tokens, size, tier))

    def finish_prompt(self, now: float) -> None:
        """Only the first time counts: a job's other choices and its retractions are computed later."""
        if not self._prompt_done:
            self._prompt_done = True
            self._unsent.append(Stage(PROMPT_DONE, now - self.received, now - self.received))

    def has_room(self, stages: int = MAX_FINE_STAGES) -> bool:
        """For a stage that there is. If not, the report says that something is missing."""
        if self._count >= stages and not self._truncated:
            self._truncated = True
            self._unsent.append(Stage(TRUNCATED, 0, 0))
        return self._count < stages

    def take(self) -> bytes:
        return pack([self._unsent.popleft() for _ in range(len(self._unsent))])
