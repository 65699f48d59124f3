"""A sequence that waits for a ChunkLoad, and the one step that may run while the last layers are loading."""

from collections.abc import Callable
from dataclasses import dataclass

from baton.engine.kv_cache.tiers.load import ChunkLoad
from baton.engine.plan import LayerHooks, SequenceSegment, Wait
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.sequence import Sequence
from baton.protocol.job import Admitted
from baton.utils.clock import active_time

STALL_SECONDS = 0.05  # how long a step, and so every sequence in it, may wait for loads


class Prefetch:
    """Every method is called on the engine's thread."""

    def __init__(
        self, scheduler: Scheduler, sequence: Sequence, load: ChunkLoad, deadline: float, then: Callable[[], None]
    ) -> None:
        """The scheduler's `begin_load` has been called. `then` is called when the load has ended either way."""
        self.load = load
        self.deadline = deadline
        self._scheduler, self.sequence, self._then = scheduler, sequence, then
        self._end = load.chunks[-1].pages.stop * scheduler.limits.page_size
        self._finished = False
        # Admitted is emitted again once the number of cached tokens is known.
        scheduler.withdraw_event(sequence, Admitted(sequence.computed))
        scheduler.wait(sequence, "tier_load")
        scheduler.hold(sequence)

    def run_ahead(self) -> None:
        """Let the next step compute the tokens after the load, except the last: a sample cannot be taken back."""
        if not self._finished:
            self._scheduler.run_ahead(self.sequence, self._end)
            self._scheduler.wake(self.sequence, "tier_load")

    def fall_back(self) -> None:
        self._scheduler.end_run_ahead(self.sequence, loaded=False)
        self._scheduler.wait(self.sequence, "tier_load")

    def finish(self) -> None:
        """End the load. If it is incomplete, all of it is computed instead. A second call is harmless."""
        if self._finished:
            return
        self._finished, sequence = True, self.sequence
        self.load.cancel()
        self._scheduler.end_run_ahead(sequence, self.load.complete)
        self._scheduler.wake(sequence, "tier_load")
        if not sequence.ended:
            cached = self._end if self.load.complete else sequence.computed
            self._scheduler.emit(sequence, Admitted(cached))
        if self.load.complete:
            start = sequence.computed
            for chunk in self.load.chunks:  # The first also counts for the pages that no window needs.
                end = chunk.pages.stop * self._scheduler.limits.page_size
                chunk.tier.counts.hit_tokens, start = chunk.tier.counts.hit_tokens + end - start, end
            self._scheduler.mark_computed(sequence, self._end)
        else:
            self._scheduler.abandon_load(sequence)
        self._then()
        self._scheduler.drop_hold(sequence)


@dataclass
class PrefetchHooks(LayerHooks):
    """Layer hooks that make a step wait for each layer of the loads that it runs ahead of."""

    early: list[tuple[SequenceSegment, Prefetch]]
    last_layer: int
    others: LayerHooks | None
    stalled: float = 0.0  # seconds

    def before_layer(self, layer: int) -> None:
        for segment, prefetch in self.early:
            if segment.discarded:
                continue
            began = active_time()
            if not prefetch.load.wait_for(layer, max(0.0, STALL_SECONDS - self.stalled)):
                segment.discarded = True  # The load is late or has failed, and the sequence waits until it ends.
                prefetch.fall_back()
            elif layer == self.last_layer:
                prefetch.finish()
            self.stalled += active_time() - began
        if self.others:
            self.others.before_layer(layer)

    def after_layer(self, layer: int, written: Wait) -> None:
        if self.others:
            self.others.after_layer(layer, written)
