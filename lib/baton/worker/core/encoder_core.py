"""Puts an encoder's engine together. A prefill worker has no use for the model, and loads none of it."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from baton.config.settings import WorkerSettings
from baton.config.spec import Role
from baton.engine.encoders.loader import EncoderLoader
from baton.engine.encoders.loop import EncoderLoop
from baton.engine.scheduler.scheduler import Limits
from baton.layers.weights import Readers
from baton.models.bert import Encoder
from baton.protocol.admin import MemoryTag, sorted_tags
from baton.protocol.job import Job, PoolingInput
from baton.store.weights.checkpoint import Checkpoint
from baton.worker.core.channel import FrontendChannel
from baton.worker.core.memory import free_unused_memory, recoverable_load
from baton.worker.core.timing import StageRecorder
from baton.worker.ipc import Close, Command, StageReport, Started, Submit

log = logging.getLogger(__name__)


class EncoderCore:
    def __init__(self, settings: WorkerSettings, checkpoint: Checkpoint, role: Role, front: FrontendChannel) -> None:
        loader = self._loader = EncoderLoader(settings, checkpoint)
        self._loop, self._role = EncoderLoop(self._encode, loader.batch_tokens, front.report), role
        self._model: Encoder | None = None
        self._front = front
        self._watches: dict[str, StageRecorder] = {}  # by job id
        self.released: tuple[MemoryTag, ...] = ()
        card = loader.card
        if role == "decode":
            self._model, length = loader.encoder(checkpoint), min(64, card.context_tokens)
            self._loop.timed(
                [
                    Job(
                        id="",
                        fingerprint="",
                        prompt=[0] * length,
                        max_tokens=1,
                        inputs=[PoolingInput(length)],
                        pooling=["cls"],
                    )
                ]
            )
        else:
            log.warning("%s is an encoder, so this prefill worker stays idle", card.name)
        limits = Limits(settings.page_size, card.context_tokens, loader.batch_tokens, settings.max_requests)
        self.started = Started(card, None, None, limits)

    def run(self) -> NoReturn:
        self._loop.run()

    def call_soon(self, function: Callable[..., object], *arguments: object) -> None:
        self._loop.call_soon(function, *arguments)

    def overdue(self) -> bool:
        return self._loop.overdue()

    def obey(self, command: Command) -> None:
        if isinstance(command, Submit):
            self._loop.waiting[command.dispatch.job.id] = command.dispatch.job
            if command.dispatch.timed or command.traced:
                self._watches[command.dispatch.job.id] = StageRecorder(command.received)
        elif isinstance(command, Close):
            self._loop.waiting.pop(command.job_id, None)
            if watch := self._watches.pop(command.job_id, None):
                self._front.send(StageReport(command.job_id, watch.take(), last=True))

    def _encode(self, jobs: Sequence[Job]) -> list[list[bytes]]:
        assert self._model
        began, vectors = time.monotonic(), self._model(jobs)
        ended = time.monotonic()
        for job in jobs:
            if watch := self._watches.get(job.id):
                watch.add("queue", watch.received, began)
                watch.add("compute", began, ended, tokens=len(job.prompt))
        return vectors

    # As a Holder

    @property
    def idle(self) -> bool:
        return not self._loop.waiting

    @property
    def readers(self) -> Readers:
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

    def serve(self, fingerprint: str) -> bytes:
        return b""

    def flush(self) -> int:
        return 0
