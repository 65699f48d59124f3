"""The engine of a decoder: the step loop, with its KV connector, LoRA adapters, media, cache tiers and timing.

It holds no tensor and opens no socket, so the simulator runs it too. `startup.py` builds a real worker's.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from baton.engine.kv_cache.tiers.manager import TierManager
from baton.engine.loop import CallQueue, Engine, Publish
from baton.engine.plan import LayerHooks, StepPlan, StepRunner
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.sequence import Sequence
from baton.protocol.block_hash import root_hash
from baton.protocol.job import Failed, Job
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.protocol.wire import JobDispatch
from baton.utils.clock import active_time
from baton.utils.core_table import CoreShare
from baton.worker.core.connector import KVConnector
from baton.worker.core.lora import LoRARefCounter
from baton.worker.core.timing import StageTimer
from baton.worker.ipc import CloseJob, Command, EndJobChoice, RejectRooms, SubmitJob


class MediaPreprocessor(Protocol):
    """See `multimodal.py`, which needs NumPy and Pillow."""

    def add(self, job: Job) -> None: ...

    def prepare(self, sequence: Sequence) -> None: ...

    def release(self, job_id: str) -> None: ...

    def flush(self) -> None: ...


class EngineCore(Engine[Scheduler]):
    def __init__(
        self,
        scheduler: Scheduler,
        runner: StepRunner,
        publish: Publish,
        inbox: CallQueue,
        kv_spec: KVCacheSpec,
        connector: KVConnector,
        lora: LoRARefCounter | None = None,
        media: MediaPreprocessor | None = None,
        tiers: TierManager | None = None,
        timer: StageTimer | None = None,
        overlap: bool = False,
        clock: Callable[[], float] = active_time,
        cores: CoreShare | None = None,
    ) -> None:
        super().__init__(scheduler, runner, publish, overlap, inbox, clock, cores)
        self._kv_spec = kv_spec
        self._connector, self._lora, self._media = connector, lora or LoRARefCounter(), media
        self._tiers, self._timer = tiers, timer
        self._requests: dict[str, tuple[Sequence, JobDispatch]] = {}  # by job id, with the job's leading sequence

    # Commands from the frontend

    def handle(self, command: Command) -> None:
        match command:
            case SubmitJob(dispatch):
                sequence = self.add_request(dispatch)
                if self._timer:
                    self._timer.add(sequence, command)
            case CloseJob(job_id):
                self.close_request(job_id)
            case EndJobChoice(job_id, choice):
                self.end_choice(job_id, choice)
            case RejectRooms(rooms, failure, wait_seconds):
                self._connector.reject_rooms(rooms, failure, wait_seconds)

    def add_request(self, dispatch: JobDispatch) -> Sequence:
        job, sequence = dispatch.job, self._connector.add_request(dispatch)
        self._requests[job.id] = sequence, dispatch
        if job.adapter and not self._lora.acquire(job):
            self.scheduler.fail(sequence, Failed("unavailable", "This worker does not have the request's adapter."))
        if self._media:
            self._media.add(job)
        if self._tiers:
            self._tiers.look_up(self.scheduler, sequence)
        return sequence

    def end_choice(self, job_id: str, choice: int) -> None:
        if job_id in self._requests:
            self.scheduler.end_choice(self._requests[job_id][0], choice)

    def close_request(self, job_id: str) -> None:
        """Forgets the job, and cancels it if it has not ended."""
        sequence, dispatch = self._requests.pop(job_id)
        if self._timer:
            self._timer.close(job_id)
        self.scheduler.end(sequence)
        self._connector.request_finished(sequence, dispatch)
        self._lora.release(job_id)
        if self._media:
            self._media.release(job_id)
        if self._tiers:
            self._tiers.forget(job_id)

    # Calls from the step loop

    def on_admitted(self, sequence: Sequence) -> None:
        _, dispatch = self._requests[sequence.job.id]
        if self._timer:
            self._timer.on_admitted(sequence)
        if self._tiers:
            then = partial(self._after_prefetch, sequence, dispatch)
            self._tiers.fill(self.scheduler, sequence, dispatch.max_local_tokens, then)
        else:
            self._after_prefetch(sequence, dispatch)

    def _after_prefetch(self, sequence: Sequence, dispatch: JobDispatch) -> None:
        """Only the KV that no tier had is transferred, and only images with uncached tokens are preprocessed."""
        self._connector.update_state_after_alloc(sequence, dispatch)
        if self._media:
            self._media.prepare(sequence)

    def layer_hooks(self, plan: StepPlan) -> LayerHooks | None:
        connector_hooks = self._connector.layer_hooks
        hooks = self._tiers.hooks(plan, connector_hooks) if self._tiers else connector_hooks(plan)
        return self._timer.layer_hooks(plan, hooks) if self._timer else hooks

    def on_completed(self, plan: StepPlan) -> None:
        if self._timer:
            self._timer.on_completed(plan)

    # Calls from the AdminHandler

    @property
    def idle(self) -> bool:
        return self.scheduler.idle

    @property
    def reported_root(self) -> bytes:
        """The root of its block hashes, or empty if prefix caching is off."""
        return self.scheduler.root_hash if self.scheduler.pool.prefix_cache else b""

    def flush_cache(self) -> int:
        if self._media:
            self._media.flush()
        pages = self.scheduler.pool.flush()
        self.publish()
        return pages

    def disconnect(self) -> None:
        if self._connector.rooms:
            self._connector.rooms.disconnect()

    def resume(self, fingerprint: str, reconnect: bool) -> bytes:
        if (root := root_hash(fingerprint, self._kv_spec)) != self.scheduler.root_hash:
            self.flush_cache()
            self.scheduler.root_hash = root
        if reconnect and self._connector.rooms:
            self._connector.rooms.reconnect(fingerprint)
        return self.reported_root
