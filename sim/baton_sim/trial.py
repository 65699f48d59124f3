"""Runs one seed. Safety is checked at every event. Then the faults stop, and all must end and be clean in time."""

import random
from collections import Counter
from collections.abc import Callable

from baton.transfer.guest import SETTLE_AFTER_GAP_SECONDS
from baton_router.request import MAX_STRIKES
from baton_sim.client import Client
from baton_sim.cluster import Cluster
from baton_sim.faults import Saboteur
from baton_sim.memory import Violation
from baton_sim.network import LONGEST_BACKOFF_SECONDS
from baton_sim.scenario import PATIENT_SECONDS, Arrival, draw_scenario

RECOVERY_SECONDS = 2 * LONGEST_BACKOFF_SECONDS + 30  # from the end of the last fault, unless pages are quarantined
MAX_EVENTS = 200_000  # far more than any trial needs, so that a loop which takes no time ends too


class TrialFailed(Exception):
    def __init__(self, seed: int, cause: str) -> None:
        super().__init__(seed, cause)
        self.seed, self.cause = seed, cause

    def __str__(self) -> str:
        return f"Seed {self.seed}: {self.cause}\nReplay it with: python -m benchmarks.simulation --replay {self.seed}"


def run_trial(seed: int, trace: Callable[[str], None] | None = None) -> Counter[str]:
    """Return a tally of what happened."""
    trial = _Trial(random.Random(seed), trace)
    try:
        return trial.run()
    except Exception as error:  # the real code's own assertions count too
        cause = str(error) if isinstance(error, Violation) else repr(error)
        raise TrialFailed(seed, f"at {trial.cluster.clock.now:.3f} s, {cause}") from error


class _Trial:
    def __init__(self, rng: random.Random, trace: Callable[[str], None] | None) -> None:
        self._scenario = scenario = draw_scenario(rng)
        self.cluster = Cluster(scenario.shapes, scenario.policy, scenario.queue_timeout, rng, trace)
        self._saboteur = Saboteur(self.cluster, scenario.incidents, rng)
        self._tally = self.cluster.world.tally
        self._unended = len(scenario.arrivals)
        for arrival in scenario.arrivals:
            self.cluster.router.thread.at(arrival.at, self._arrive, arrival)

    def run(self) -> Counter[str]:
        clock, router = self.cluster.clock, self.cluster.router
        patience = RECOVERY_SECONDS + SETTLE_AFTER_GAP_SECONDS
        self._run_while(lambda: self._unended > 0, patience, lambda: f"{self._unended} requests never ended")
        self._saboteur.stop()
        self._run_while(lambda: bool(self._dirt(False)), RECOVERY_SECONDS, lambda: self._dirt(False))
        router.thread.alive = False  # It has no part in the rest, which is mostly waiting.
        self._run_while(lambda: bool(self._dirt(True)), patience, lambda: self._dirt(True))
        self._tally.update({f"resumed: {cause}": count for cause, count in router.dispatcher.resumptions.items()})
        self._tally["retractions"] += sum(worker.load.retractions for worker in self.cluster.workers.values())
        self._tally["events"] += clock.events
        return self._tally

    def _run_while(self, unfinished: Callable[[], bool], seconds: float, complaint: Callable[[], str]) -> None:
        clock, began = self.cluster.clock, self.cluster.clock.now
        while unfinished():
            if clock.now > max(began, self._saboteur.over_at) + seconds or clock.events > MAX_EVENTS:
                raise Violation(complaint())
            for _ in range(16):
                clock.step()

    def _arrive(self, arrival: Arrival) -> None:
        Client(self.cluster.router, arrival.job, arrival.habits, self._judge)

    def _judge(self, client: Client) -> None:
        """A request may fail only at its deadline, or after as many faults as a router bears."""
        self._unended -= 1
        self._tally[f"requests: {client.outcome}"] += 1
        timeout = self._scenario.queue_timeout
        if client.outcome in ("unavailable", "overloaded"):
            excused = timeout < PATIENT_SECONDS and self.cluster.clock.now >= client.waits_since + timeout
        elif client.outcome in ("worker_lost", "transfer_failed"):
            excused = self._saboteur.dealt >= MAX_STRIKES
        else:
            excused = client.outcome in ("finished", "left")
        if not excused:
            raise Violation(f"request {client.job.id} failed with {client.outcome} for no good reason")

    def _dirt(self, with_quarantine: bool) -> str:
        for member in self.cluster.router.dispatcher.roster.members:
            if member.calls or member.choices or member.unread_tokens:
                return f"the router still counts work on {member.status.id}"
        for worker in self.cluster.workers.values():
            pages, load, rooms = worker.process.pool.counts(), worker.load, worker.rooms.open_rooms()
            left = worker.jobs or load.running or load.waiting or pages.in_use
            if worker.process.alive and (left or (with_quarantine and (pages.quarantined or rooms))):
                return f"{worker.process.name} is not clean: {worker.jobs} jobs, {rooms} rooms, {pages}"
        return ""
