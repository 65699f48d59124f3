"""A simulated worker: the real EngineCore and connector, behind a frontend that imitates `baton.worker.frontend`."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

from msgspec import structs

from baton.config.spec import Role
from baton.engine.loop import CallQueue
from baton.engine.lora.slots import LoRASlotGate
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.sequence import Sequence
from baton.engine.scheduler.waiting_queue import AdmissionGate
from baton.protocol.admin import AdminResult, AdminState, ApplyAdminState
from baton.protocol.block_hash import root_hash
from baton.protocol.job import Event, Failed
from baton.protocol.model_card import ModelCard
from baton.protocol.wire import (
    STATUS_INTERVAL_SECONDS,
    AdapterStatus,
    CloseCall,
    Drained,
    EndChoice,
    EngineLoad,
    JobDispatch,
    KVCacheEvents,
    WorkerStatus,
)
from baton.utils.errors import ModelReplacedError
from baton.worker.core.connector import KVConnector
from baton.worker.core.engine_core import EngineCore
from baton.worker.frontend.health import HealthMonitor
from baton.worker.frontend.validation import check_dispatch
from baton_decode.connector import DecodeConnector
from baton_prefill.connector import PrefillConnector
from baton_sim.network import Socket
from baton_sim.workers.admin import SETTINGS, FakeWeights, SimulatedAdminHandler, SimulatedMemory
from baton_sim.workers.grammar import MASK_SECONDS, SimulatedGrammars
from baton_sim.workers.memory import CheckedPool
from baton_sim.workers.model import VOCABULARY, CheckedModel
from baton_sim.workers.process import FINGERPRINT, LINK_PORT, WorkerProcessState
from baton_sim.workers.receiver import SimulatedBootstrapClient
from baton_sim.workers.sender import SimulatedBootstrapServer
from baton_sim.workers.tiers import SimulatedTiers

Command = tuple[int, JobDispatch] | CloseCall | EndChoice | Drained

ROOT = b"root"  # of the block hashes in a measured worker, whose weights never change
_CHANGE_POLL_SECONDS = 0.25
_BUSY_STATUS_SECONDS = 0.1  # as in a real frontend


class _WakingInbox(CallQueue):
    """A real engine's thread blocks on its inbox. A simulated one must be scheduled."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake

    def call_soon(self, function: Callable[..., object], *arguments: object) -> None:
        super().call_soon(function, *arguments)
        self._wake()


class SimulatedWorker:
    def __init__(self, process: WorkerProcessState, role: Role) -> None:
        self.process = process
        self.role: Role = role
        self.load = EngineLoad()
        self.given = self.state = AdminState()
        self.refresh_adapters()
        self._changing = False  # whether its engine is applying an admin change
        self._drained: dict[Socket, int] = {}  # the generation that each link's router has finished its streams for
        self._tiers: SimulatedTiers | None = None
        self._links: dict[Socket, dict[int, str]] = {}  # each with its calls' jobs
        self._calls: dict[str, tuple[Socket, int]] = {}  # by job id
        self._local_choices: dict[str, int] = {}  # of each of those jobs that has no room
        self._health = HealthMonitor()
        self._missed_probes = 0
        self._drains_until: float | None = None
        self._stepping = False
        self._sent_load = self.load

        config = process.config
        self._card = ModelCard(
            name="",
            fingerprint=FINGERPRINT,
            context_tokens=config.limits.context_tokens,
            vocab_size=VOCABULARY,
            end_tokens=[],
            files={},
        )
        self._engine = self._build_engine()
        process.network.listeners[process.machine, LINK_PORT] = process.frontend, self._accept
        process.frontend.after(process.network.rng.random() * STATUS_INTERVAL_SECONDS, self._check_health)
        if config.measured:
            process.frontend.after(process.network.rng.random() * _BUSY_STATUS_SECONDS, self._send_status_if_changed)
        self._wake()

    @property
    def jobs(self) -> int:
        return len(self._calls)

    @property
    def paused(self) -> bool:
        """It has not yet applied the latest state that it was given."""
        return self.state.generation < self.given.generation

    def adopt(self, state: AdminState) -> None:
        if state.generation > self.given.generation:
            paused, self.given = self.paused, state
            self._send_status()
            if not paused:
                self._apply_when_idle()

    def refresh_adapters(self) -> None:
        digests = self.process.world.adapters
        self._adapters = {name: AdapterStatus(digest) for name, digest in digests.items()}
        self.process.lora.update(cast(Any, map(FakeWeights, digests.values())))

    def drain(self) -> None:
        if self._drains_until is None:
            self._drains_until = self.process.clock.now + self.process.config.drain_seconds
            self._send_status()

    # The engine

    def _build_engine(self) -> EngineCore:
        process, config, inbox = self.process, self.process.config, _WakingInbox(self._wake)
        model, gates = process.model, list[Callable[[Iterable[Sequence]], AdmissionGate]]()
        if config.adapter_slots:
            gates.append(partial(LoRASlotGate, config.adapter_slots))
        if isinstance(model, CheckedModel):
            gates.append(model.gate)
            if config.prefix_cache and (config.host_chunks or config.shared_tier):
                self._tiers = SimulatedTiers(process, inbox, self._wake)
        root = ROOT if config.measured else root_hash(FINGERPRINT, config.kv_spec)
        on_cached = self._tiers.store if self._tiers else None
        grammars = SimulatedGrammars(partial(process.engine.after, MASK_SECONDS, inbox.call_soon))
        scheduler = Scheduler(
            process.pool,
            config.limits,
            root,
            step_cost=config.step_cost,
            gates=gates,
            structured_output=grammars,
            on_cached=on_cached,
        )
        connector: KVConnector = (
            PrefillConnector(scheduler, inbox, config.kv_spec, partial(SimulatedBootstrapServer, process))
            if self.role == "prefill"
            else DecodeConnector(scheduler, inbox, partial(SimulatedBootstrapClient, process))
        )
        self.rooms = cast("SimulatedBootstrapServer | SimulatedBootstrapClient", connector.rooms)
        publish = partial(process.from_engine, process.frontend, self._relay_outputs)
        parts = scheduler, model, publish, inbox, config.kv_spec, connector, process.lora
        engine = EngineCore(*parts, tiers=self._tiers, overlap=config.overlap, clock=lambda: model.now)
        if isinstance(model, CheckedModel) and isinstance(process.pool, CheckedPool):
            self._admin = SimulatedAdminHandler(SETTINGS, self._card, engine, SimulatedMemory(process.pool, model))
        return engine

    def _change(self, state: AdminState) -> None:
        result = self._admin.handle(ApplyAdminState(state, 0))
        self.process.from_engine(self.process.frontend, self._changed, state, result)

    def _wake(self) -> None:
        if not self._stepping:
            self._stepping = True
            self.process.engine.at(max(self.process.clock.now, self.process.model.now), self._step)

    def _step(self) -> None:
        self.process.model.now = self.process.clock.now
        has_work = self._engine.step()
        self._stepping = False
        if has_work:
            self._wake()
        if self._tiers:
            self._tiers.wake()
        self.process.pool.audit()  # No other event changes the page accounting.

    # The frontend

    def _accept(self, socket: Socket, hello: None) -> None:
        self._links[socket], self._drained[socket] = {}, 0
        socket.on_message, socket.on_end = partial(self._handle, socket), lambda ending: self._drop(socket)
        socket.send(self._status())

    def _drop(self, socket: Socket) -> None:
        for call in list(self._links[socket]):
            self._handle(socket, CloseCall(call))
        del self._links[socket], self._drained[socket]
        socket.close()

    def _handle(self, socket: Socket, command: Command) -> None:
        jobs = self._links[socket]
        if isinstance(command, tuple):
            call, dispatch = command
            if self._refuses(dispatch):
                socket.send([(call, Failed("unavailable", "This worker takes nothing new."))])
            else:
                jobs[call], self._calls[dispatch.job.id] = dispatch.job.id, (socket, call)
                if dispatch.bootstrap_room is None:
                    self._local_choices[dispatch.job.id] = len(dispatch.job.choices)
                self._engine.inbox.call_soon(self._engine.add_request, dispatch)
        elif isinstance(command, Drained):
            self._drained[socket] = command.generation
        elif command.call in jobs and isinstance(command, EndChoice):
            self._engine.inbox.call_soon(self._engine.end_choice, jobs[command.call], command.choice)
        elif command.call in jobs:
            del self._calls[job_id := jobs.pop(command.call)]
            self._local_choices.pop(job_id, None)
            self._engine.inbox.call_soon(self._engine.close_request, job_id)

    def _refuses(self, dispatch: JobDispatch) -> bool:
        try:
            check_dispatch(dispatch, self._card, self.role)
        except ModelReplacedError:
            return True
        only_streams = self._drains_until is not None or self.paused
        unable = self._health.stuck or self._changing or bool(self.state.released)
        return unable or (only_streams and not dispatch.job.begun)

    def _apply_when_idle(self) -> None:
        has_streams = self.role == "decode" and not self.state.released
        awaited = has_streams and any(each < self.given.generation for each in self._drained.values())
        if self._calls or self._health.stuck or awaited:
            self.process.frontend.after(_CHANGE_POLL_SECONDS, self._apply_when_idle)
        else:
            self._changing = True
            self._engine.inbox.call_soon(self._change, self.given)

    def _changed(self, state: AdminState, result: AdminResult) -> None:
        assert not result.refusal
        self._changing = False
        if not result.busy:
            self.state, self._card = state, structs.replace(self._card, fingerprint=result.fingerprint)
            self.process.world.tally["changed workers"] += 1
            self._send_status()
        if self.paused:
            self.process.frontend.after(_CHANGE_POLL_SECONDS, self._apply_when_idle)

    def _relay_outputs(self, events: list[tuple[str, Event]], load: EngineLoad) -> None:
        self.load = load
        by_socket: dict[Socket, list[tuple[int, Event]]] = {}
        for job_id, event in events:
            if job_id in self._calls:
                socket, call = self._calls[job_id]
                by_socket.setdefault(socket, []).append((call, event))
        for socket, some in by_socket.items():
            socket.send(some)

    def _check_health(self) -> None:
        process = self.process
        self._missed_probes = self._missed_probes + 1 if process.engine.freezes else 0
        self._health.observe(self._missed_probes, self.load.pages, change_waits=self.paused and not self._calls)
        if self._health.quarantine_exceeded:
            cause = "exits for a change" if self.paused else "exits for quarantine"
            process.world.tally[cause] += self._drains_until is None
            self.drain()
        idle = not self._calls and not self.load.pages.in_use
        if self._health.must_exit or (self._drains_until and (idle or process.clock.now > self._drains_until)):
            process.die()
            return
        self._send_status()
        process.frontend.after(STATUS_INTERVAL_SECONDS, self._check_health)

    def _send_status_if_changed(self) -> None:
        if self.load is not self._sent_load:
            self._send_status()
        self.process.frontend.after(_BUSY_STATUS_SECONDS, self._send_status_if_changed)

    def _send_status(self) -> None:
        self._sent_load = self.load
        for socket in self._links:
            socket.send(self._status())

    def _status(self) -> WorkerStatus:
        config, changes, cache_events = self.process.config, self.process.cache_changes, KVCacheEvents()
        for key, cached in changes.items():
            (cache_events.stored if cached else cache_events.evicted).append(key)
        changes.clear()  # There is only one router to tell.
        return WorkerStatus(
            id=self.process.name,
            role=self.role,
            revision="",
            ready=self._drains_until is None and not (self._health.stuck or self.paused or self.state.released),
            stuck=self._health.stuck,
            load=self.load,
            given=self.given,
            state=self.state,
            paused=self.paused,
            fingerprint=self._card.fingerprint,
            context_tokens=config.limits.context_tokens,
            bootstrap_port=self.process.room_port,
            streams=sum(self._local_choices.values()) if self.role == "prefill" else None,
            idle_step_seconds=config.step_cost.step_seconds,
            page_size=config.limits.page_size,
            window_pages=config.kv_spec.window_pages,
            max_requests=config.limits.requests,
            batch_tokens=config.limits.batch_tokens,
            root_hash=self._engine.scheduler.root_hash if config.prefix_cache else b"",
            cache=cache_events if cache_events.stored or cache_events.evicted else None,
            adapters=self._adapters,
            slots=list(self.process.lora_slots.held),
        )
