"""A KV WRITE, which nothing can cancel. This file states what the room protocol may assume of a network."""

from collections.abc import Callable, Mapping

from baton.transfer.copy_ranges import LayerCopy
from baton_sim.network import Socket
from baton_sim.workers.memory import CheckedPool, InvariantViolation
from baton_sim.workers.process import WorkerProcessState

ORPHAN_SECONDS = 100.0  # for which a kernel or a proxy goes on sending TCP bytes that nobody waits for
RDMA_SECONDS = 1.5  # within which a dead writer's packets land or are lost, since nothing sends them again
LATE_SECONDS = 3.0  # a WRITE that takes longer is counted as late


class SimulatedWrite:
    def __init__(
        self,
        source: WorkerProcessState,
        target: WorkerProcessState,
        socket: Socket,
        spans: list[LayerCopy],
        join_ids: Mapping[int, int],
    ) -> None:
        """`socket` is the writer's end of the room connection, and `join_ids` says which Join named each page."""
        assert isinstance(source.pool, CheckedPool) and isinstance(target.pool, CheckedPool)
        self._pools = source.pool, target.pool
        self.source = source
        self.target = target
        self.socket = socket
        self._network = source.network
        self._began = source.clock.now
        self._gives_up = float("inf")
        self._done: Callable[[bool], None] | None = None  # until the writer has been told
        self._in_flight = True
        self._delay = 0.0
        size = source.config.kv_spec.layer_page_bytes
        slots = [
            ((ours + at) // size, (theirs + at) // size)
            for span in spans
            for ours, theirs, length in span.ranges()
            for at in range(0, length, size)
        ]
        self._copies = [(ours, theirs, source.pool.contents[ours]) for ours, theirs in slots]
        self._join_ids = {page: join_ids[page] for page in (target.pool.page_at(theirs) for _, theirs in slots)}
        source.world.tally["recurrent states sent"] += any(page >= target.pool.pages for page in self._join_ids)

    def start(self, done: Callable[[bool], None]) -> None:
        self._done = done
        self.source.world.writes_in_flight += 1
        self.source.at_death.append(self._orphan)
        self.target.at_death.append(self._lose_target)
        self.source.world.before_write(self)
        self._network.kernel.after(0, self._send)

    def fail(self, lands_after: float) -> None:
        """The transport reports an error, and yet the bytes land."""
        if self._in_flight:
            self._delay = lands_after
            self._gives_up = min(self._gives_up, self.source.clock.now + ORPHAN_SECONDS)
            self._complete(False, self.source.clock.now)

    def hold_back(self, seconds: float) -> None:
        """The network delays these bytes and no others, if they have yet to be sent."""
        self._delay = seconds

    def _send(self) -> None:
        self._network.kernel.at(self._arrival_time() + self._delay, self._arrive)

    def _arrival_time(self) -> float:
        return self._network.arrival(self.source.machine, self.target.machine, self.source.clock.now, data=True)

    def _arrive(self) -> None:
        if not self.target.alive:
            self._lose_target(False)
        elif self.source.clock.now > self._gives_up:
            self._end()
        elif self.target.config.transport == "nixl over rdma":  # which lands even while the target is frozen
            self._land()
        else:
            self.target.rooms.after(0, self._land)

    def _land(self) -> None:
        source, (source_pool, pool) = self.source, self._pools
        if self.target.config.transport == "tcp" and not self.socket.peer.open:
            source.world.tally["writes that were shut out"] += 1  # with the room connection that the target has closed
            return self._lose_target(False)
        for page, join_id in self._join_ids.items():
            if pool.lent.get(page) != join_id:
                raise InvariantViolation(f"{source.name} wrote to page {page} of {self.target.name}, which has it back")
        for ours, theirs, content in self._copies:
            if self._done and source.alive and source_pool.contents[ours] != content:
                raise InvariantViolation(
                    f"{source.name} changed page {source_pool.page_at(ours)} while a WRITE read it"
                )
            pool.contents[theirs] = content
        source.world.tally["late writes" if source.clock.now - self._began > LATE_SECONDS else "writes"] += 1
        self._end()
        self._complete(True, self._arrival_time())

    def _orphan(self, power_lost: bool) -> None:
        seconds = RDMA_SECONDS if self.source.config.transport == "nixl over rdma" else ORPHAN_SECONDS
        self._gives_up = min(self._gives_up, self.source.clock.now + (0 if power_lost else seconds))

    def _lose_target(self, power_lost: bool) -> None:
        self._end()
        self._complete(False, self._arrival_time())

    def _end(self) -> None:
        if self._in_flight:
            self._in_flight = False
            self.source.world.writes_in_flight -= 1
            self.source.at_death = [each for each in self.source.at_death if each != self._orphan]
            self.target.at_death = [each for each in self.target.at_death if each != self._lose_target]

    def _complete(self, landed: bool, when: float) -> None:
        done, self._done = self._done, None
        if done:
            self.source.rooms.at(when, done, landed)
