"""A sequence that waits for a ChunkLoad, and the one step that may run while the last layers land."""

from collections.abc import Callable
from dataclasses import dataclass

from baton.engine.kv_cache.tiers.load import ChunkLoad
from baton.engine.plan import LayerHooks, Segment, Wait
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.sequence import Sequence
from baton.protocol.job import Admitted
from baton.utils.clock import active_time

STALL_SECONDS = 0.05  # for which a step, and so every stream in it, may wait for loads


class Prefetch:
    """Every method is called on the engine's thread."""

    def __init__(
        self, scheduler: Scheduler, sequence: Sequence, load: ChunkLoad, deadline: float, then: Callable[[], None]
    ) -> None:
        self.load = load
        self.deadline = deadline
        self._scheduler, self.sequence, self._then = scheduler, sequence, then
        self._end = sequence.computed + scheduler.limits.page_size * sum(len(piece.pages) for piece in load.pieces)
        self._settled = False
        # Its admission is told again once it is known how much was cached.
        scheduler.withdraw_event(sequence, Admitted(sequence.computed))
        scheduler.wait(sequence, "tier_load")
        scheduler.hold(sequence)

    def run_ahead(self) -> None:
        """Let the next step take the tokens that follow, though never the last: what is drawn cannot be taken back."""
        if not self._settled:
            self._scheduler.run_ahead(self.sequence, self._end)
            self._scheduler.wake(self.sequence, "tier_load")

    def fall_back(self) -> None:
        self._scheduler.end_run_ahead(self.sequence, loaded=False)
        self._scheduler.wait(self.sequence, "tier_load")

    def settle(self) -> None:
        """Whatever has not landed whole by now is computed instead. A second call is harmless."""
        if self._settled:
            return
        self._settled, sequence = True, self.sequence
        self.load.cancel()
        self._scheduler.end_run_ahead(sequence, self.load.complete)
        self._scheduler.wake(sequence, "tier_load")
        if not sequence.ended:
            cached = self._end if self.load.complete else sequence.computed
            self._scheduler.emit(sequence, Admitted(cached))
        if self.load.complete:
            for piece in self.load.pieces:
                piece.tier.counts.hit_tokens += len(piece.pages) * self._scheduler.limits.page_size
            self._scheduler.mark_computed(sequence, self._end)
        self._then()
        self._scheduler.drop_hold(sequence)


@dataclass
class PrefetchHooks:
    """A step's hooks. Each load keeps its own progress, so it does not matter which steps are in flight."""

    early: list[tuple[Segment, Prefetch]]
    last_layer: int
    others: LayerHooks | None
    stalled: float = 0.0  # seconds

    def before_layer(self, layer: int) -> None:
        for segment, filling in self.early:
            if segment.void:
                continue
            began = active_time()
            if not filling.load.wait_for(layer, max(0.0, STALL_SECONDS - self.stalled)):
                segment.void = True  # The load goes on, or has failed. Either way the sequence waits to hear which.
                filling.fall_back()
            elif layer == self.last_layer:
                filling.settle()
            self.stalled += active_time() - began
        if self.others:
            self.others.before_layer(layer)

    def after_layer(self, layer: int, written: Wait) -> None:
        if self.others:
            self.others.after_layer(layer, written)
