"""Runs one seed. Safety is checked at every event. Then the faults stop, and all must end and be clean in time."""

import random
from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec import structs

from baton.api.http.caller import Caller
from baton.config.settings import QUEUE_TIMEOUT_SECONDS
from baton.transfer.receiver import SETTLE_AFTER_GAP_SECONDS
from baton_router.dispatch.request import MAX_CONSECUTIVE_LOSSES
from baton_sim.cluster import Cluster
from baton_sim.network import LONGEST_BACKOFF_SECONDS
from baton_sim.trials.admin import SimulatedAdmin
from baton_sim.trials.client import SimulatedClient
from baton_sim.trials.faults import FaultInjector
from baton_sim.trials.moves import MoveChecker
from baton_sim.trials.scenario import PATIENT_SECONDS, Scenario, SimulatedRequest, generate_scenario
from baton_sim.trials.shifting import shift_load
from baton_sim.workers.memory import InvariantViolation
from baton_sim.workers.receiver import SimulatedBootstrapClient

RECOVERY_SECONDS = 2 * LONGEST_BACKOFF_SECONDS + 30  # from the end of the last fault, unless pages are quarantined
NEW_TRIES = 2  # as the API makes of a request whose weights have left the pool
MAX_EVENTS = 200_000  # far more than any trial needs, so that a loop which takes no time ends too
SHIFTING_SEEDS = range(850, 1000)  # of each thousand


class TrialFailed(Exception):
    def __init__(self, seed: int, cause: str) -> None:
        super().__init__(seed, cause)
        self.seed, self.cause = seed, cause

    def __str__(self) -> str:
        return f"Seed {self.seed}: {self.cause}\nReplay it with: python -m benchmarks.simulation --replay {self.seed}"


def run_trial(seed: int, trace: Callable[[str], None] | None = None, scenario: Scenario | None = None) -> Counter[str]:
    """Returns counts of what happened. With a scenario, the seed decides only the timing."""
    rng = random.Random(seed)
    if not scenario:
        scenario = generate_scenario(rng)
        scenario = shift_load(scenario, rng) if seed % 1000 in SHIFTING_SEEDS else scenario
    trial = _Trial(scenario, rng, trace)
    try:
        return trial.run()
    except Exception as error:  # the real code's own assertions count too
        cause = str(error) if isinstance(error, InvariantViolation) else repr(error)
        raise TrialFailed(seed, f"at {trial.cluster.clock.now:.3f} s, {cause}") from error


class _Trial:
    def __init__(self, scenario: Scenario, rng: random.Random, trace: Callable[[str], None] | None) -> None:
        self._scenario = scenario
        self.cluster = Cluster(
            scenario.configs, scenario.policy, scenario.queue_timeout, rng, trace, adapters=scenario.adapters
        )
        self._admin = SimulatedAdmin(self.cluster, scenario.changes)
        self._faults = FaultInjector(self.cluster, scenario.incidents, rng)
        self._moves = MoveChecker(self.cluster, scenario.policy, self._faults.on_copy)
        self._tally = self.cluster.world.tally
        self._unfinished = len(scenario.arrivals)
        for arrival in scenario.arrivals:
            self.cluster.router.thread.at(arrival.at, self._arrive, arrival)

    def run(self) -> Counter[str]:
        clock, router = self.cluster.clock, self.cluster.router
        timeout = RECOVERY_SECONDS + SETTLE_AFTER_GAP_SECONDS
        self._run_while(lambda: f"{self._unfinished} requests never ended" if self._unfinished else "", timeout)
        self._faults.stop()
        self._run_while(lambda: self._leftovers(with_quarantine=False), RECOVERY_SECONDS)
        self._run_while(self._lagging_worker, timeout)
        router.thread.alive = False  # It has no part in the rest, which is mostly waiting.
        self._run_while(lambda: self._leftovers(with_quarantine=True), timeout)
        self._tally.update({f"resumed: {cause}": count for cause, count in router.dispatcher.resumptions.items()})
        self._tally.update({f"moves: {outcome}": count for outcome, count in router.dispatcher.moves.outcomes.items()})
        self._tally["retractions"] += sum(worker.load.retractions for worker in self.cluster.workers.values())
        self._tally["events"] += clock.events
        return self._tally

    def _run_while(self, unfinished: Callable[[], str], seconds: float) -> None:
        """`unfinished` says what has yet to end, or returns an empty string."""
        clock, began = self.cluster.clock, self.cluster.clock.now
        while complaint := unfinished():
            if clock.now > max(began, self._faults.over_at, self._admin.over_at) + seconds or clock.events > MAX_EVENTS:
                raise InvariantViolation(complaint)
            for _ in range(16):
                clock.step()

    def _arrive(self, arrival: SimulatedRequest, tries: int = 0) -> None:
        """As the API does, make its job for the weights and the adapter that are served now."""
        dispatcher = self.cluster.router.dispatcher
        decode = dispatcher.registry.next_decode()
        fingerprint = decode.fingerprint if decode else self._admin.state.fingerprint
        listed = dispatcher.registry.adapters(fingerprint).get(arrival.adapter)
        adapter = (listed and listed.digest) or self.cluster.world.adapters.get(arrival.adapter, "")
        job = structs.replace(arrival.job, fingerprint=fingerprint, adapter=adapter, ended=[])
        job.choices = [[] for _ in job.choices]
        Caller(arrival.key).tag_job(job, job.id, "key")
        SimulatedClient(self.cluster.router, job, arrival.behavior, partial(self._check_outcome, arrival, tries))

    def _check_outcome(self, arrival: SimulatedRequest, tries: int, client: SimulatedClient) -> None:
        """A request may fail only at its deadline, after as many faults as a router tolerates, or with its weights."""
        outdated = client.request.outdated and client.outcome == "unavailable"
        if outdated and not client.request.admission_sent and tries < NEW_TRIES:
            self._tally["requests made anew"] += 1
            self.cluster.router.thread.after(1, self._arrive, arrival, tries + 1)
            return
        self._unfinished -= 1
        self._tally[f"requests: {client.outcome}"] += 1
        timeout = self._scenario.queue_timeout or QUEUE_TIMEOUT_SECONDS
        if outdated:
            # Workers keep their weights for a stream that has begun, unless a fault or a slow client gets in the way.
            disturbed = self._faults.injected or self._admin.replaced_adapters or arrival.behavior.reads_after
            allowed = bool(self._scenario.changes) and bool(disturbed or not client.job.begun)
        elif client.outcome in ("unavailable", "overloaded"):
            allowed = timeout < PATIENT_SECONDS and self.cluster.clock.now >= client.waits_since + timeout
        elif client.outcome in ("worker_lost", "transfer_failed"):
            allowed = self._faults.injected >= MAX_CONSECUTIVE_LOSSES
        else:
            allowed = client.outcome in ("finished", "left")
        if not allowed:
            raise InvariantViolation(f"request {client.job.id} failed with {client.outcome} for no good reason")

    def _lagging_worker(self) -> str:
        """Every worker must take the administrator's last change, or be replaced by one that does."""
        if self.cluster.clock.now < self._admin.over_at:
            return "a change is yet to be made"
        wanted = self._admin.state.generation
        behind = (each for each in self.cluster.workers.values() if each.state.generation < wanted)
        return next((f"{each.process.name} never takes the change, and is not replaced" for each in behind), "")

    def _leftovers(self, with_quarantine: bool) -> str:
        if with_quarantine and self.cluster.world.writes_in_flight:
            return "a WRITE has yet to land or be lost"
        for connected in self.cluster.router.dispatcher.registry.workers:
            if connected.calls or connected.choices or connected.usage.total or connected.prefill_tokens:
                return f"the router still counts work on {connected.status.id}"
            if connected.copies or connected.incoming_choices or connected.lent_choices:
                return f"the router still counts a move or a lent stream on {connected.status.id}"
        for worker in self.cluster.workers.values():
            pages, load, rooms = worker.process.pool.counts(), worker.load, worker.rooms.open_rooms()
            left = worker.jobs or load.running or load.waiting or pages.in_use
            # Those pages return with the worker's own exit, long after a trial's end.
            unanswered = isinstance(worker.rooms, SimulatedBootstrapClient) and worker.rooms.waits_for_a_lost_sender()
            if worker.process.alive and (
                left or (with_quarantine and (rooms or (pages.quarantined and not unanswered)))
            ):
                return f"{worker.process.name} is not clean: {worker.jobs} jobs, {rooms} rooms, {pages}"
        return ""
