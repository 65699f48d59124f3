"""The engine of an encoder model, for embeddings and reranking. A prefill worker loads none of the weights."""

import logging
import time
from collections.abc import Callable

from baton.config.settings import WorkerSettings
from baton.config.spec import Role
from baton.engine.encoders.loader import EncoderLoader
from baton.engine.encoders.scheduler import EncoderScheduler
from baton.engine.loop import Engine
from baton.engine.plan import LayerHooks, SequenceSegment, StepPlan, StepResult
from baton.engine.scheduler.scheduler import SchedulerConfig
from baton.engine.scheduler.step_cost_estimator import StepCostEstimator
from baton.kernels.cuda.visibility import report_unusable_gpu
from baton.layers.weights import WeightReaders
from baton.protocol.admin import MemoryTag, sorted_tags
from baton.protocol.job import Job, PoolingInput
from baton.protocol.step_cost import StepCostModel
from baton.store.weights.checkpoint import Checkpoint
from baton.telemetry.stages import Stage
from baton.utils.clock import active_time
from baton.worker.core.channel import FrontendChannel
from baton.worker.core.memory import free_unused_memory, recoverable_load
from baton.worker.core.timing import StageRecorder
from baton.worker.ipc import CloseJob, Command, EngineReady, StageReport, SubmitJob

log = logging.getLogger(__name__)


class EncoderCore(Engine[EncoderScheduler]):
    """It is its own StepRunner. It has no KV cache and no peers."""

    def __init__(
        self, scheduler: EncoderScheduler, encode: Callable[[list[Job]], list[list[bytes]]], channel: FrontendChannel
    ) -> None:
        super().__init__(scheduler, self, channel.send_outputs)
        self._encode, self._channel = encode, channel
        self._stages: dict[str, StageRecorder] = {}  # by job id

    def handle(self, command: Command) -> None:
        if isinstance(command, SubmitJob):
            self.scheduler.waiting[command.dispatch.job.id] = command.dispatch.job
            if command.dispatch.timed or command.traced:
                self._stages[command.dispatch.job.id] = StageRecorder(command.received)
        elif isinstance(command, CloseJob):
            self.scheduler.waiting.pop(command.job_id, None)
            if stages := self._stages.pop(command.job_id, None):
                self._channel.send(StageReport(command.job_id, stages.take(), last=True))

    def launch(self, plan: StepPlan, hooks: LayerHooks | None = None) -> Callable[[], StepResult]:
        began, vectors = time.monotonic(), self._encode(self.scheduler.running)
        ended = time.monotonic()
        for job in self.scheduler.running:
            if stages := self._stages.get(job.id):
                stages.add(Stage("queue", stages.received, began))
                stages.add(Stage("compute", began, ended, tokens=len(job.prompt)))
        return lambda: StepResult([], hidden=dict(enumerate(vectors)))

    @property
    def idle(self) -> bool:
        return not self.scheduler.waiting

    def flush_cache(self) -> int:
        return 0

    def disconnect(self) -> None:
        pass

    def resume(self, fingerprint: str, reconnect: bool) -> bytes:
        return b""


class EncoderWorker:
    """Owns an encoder's weights, and the engine that uses them."""

    def __init__(self, settings: WorkerSettings, checkpoint: Checkpoint, role: Role, channel: FrontendChannel) -> None:
        loader = self._loader = EncoderLoader(settings, checkpoint)
        self._role, card = role, loader.card
        self._model = loader.encoder(checkpoint) if role == "decode" else None
        if not self._model:
            log.warning("%s is an encoder, so this prefill worker stays idle", card.name)
        elif settings.kernels == "auto":
            report_unusable_gpu()
        self.released: tuple[MemoryTag, ...] = ()
        step_cost = self._measure(min(64, card.context_tokens)) if self._model else StepCostModel()
        self.engine = EncoderCore(EncoderScheduler(loader.batch_tokens, step_cost), self._encode, channel)
        limits = SchedulerConfig(settings.page_size, card.context_tokens, loader.batch_tokens, settings.max_requests)
        self.started = EngineReady(card, None, None, limits)

    def finish_startup(self) -> None:
        pass

    @property
    def readers(self) -> WeightReaders:
        return self._model.readers if self._model else {}

    def check_successor(self, checkpoint: Checkpoint) -> None:
        self._loader.check_successor(checkpoint)

    def change(self, released: tuple[MemoryTag, ...], checkpoint: Checkpoint | None, source: str) -> None:
        if "weights" in released or checkpoint:
            self._model = None
            free_unused_memory(self._loader.device)
        if checkpoint and self._role == "decode":
            with recoverable_load():
                self._model = self._loader.encoder(checkpoint)
        self.released = sorted_tags(released)

    def _encode(self, jobs: list[Job]) -> list[list[bytes]]:
        assert self._model
        return self._model(jobs)

    def _measure(self, tokens: int) -> StepCostModel:
        prompt, inputs = [0] * tokens, [PoolingInput(tokens)]
        job = Job(id="", fingerprint="", prompt=prompt, max_tokens=1, inputs=inputs, pooling=["cls"])
        began, plan = active_time(), StepPlan([SequenceSegment(0, 0, prompt, [])])
        self._encode([job])
        return StepCostEstimator().updated(StepCostModel(), plan, active_time() - began)
