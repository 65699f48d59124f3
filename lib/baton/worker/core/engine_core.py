"""Puts a decoder's engine together: its ranks, scheduler, role and tiers."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from msgspec import structs

from baton.api.input.model_files import read_json
from baton.config.hf_config import parse_vision
from baton.config.settings import WorkerSettings
from baton.config.spec import Role as RoleName
from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.kv_cache.tiers.factory import open_tiers
from baton.engine.loader import ModelLoader, start
from baton.engine.loop import Engine
from baton.engine.lora.loading import open_adapter
from baton.engine.lora.slots import LoRASlotGate
from baton.engine.scheduler.scheduler import Limits, Scheduler
from baton.engine.scheduler.step_cost_estimator import initial_step_cost
from baton.engine.structured_output.manager import StructuredOutputManager
from baton.layers.parallel import TensorParallelGroup
from baton.layers.weights import Readers
from baton.protocol.admin import MemoryTag
from baton.protocol.block_hash import root_hash
from baton.store.weights.checkpoint import Checkpoint
from baton.utils.errors import BatonError
from baton.worker.core.channel import FrontendChannel, crash
from baton.worker.core.connector import MakeRole, Role, Seat
from baton.worker.core.embedding import EmbeddingRole
from baton.worker.core.grammar_tokenizer import grammar_tokenizer
from baton.worker.core.lora import AdaptedRole, LoRARegistry
from baton.worker.core.memory import MemoryManager, trim_heap
from baton.worker.core.paged_holder import PagedAdminTarget
from baton.worker.core.tiered import TieredRole
from baton.worker.core.timing import TimedRole, least_timed_tokens
from baton.worker.core.transfer_setup import open_transfer_context
from baton.worker.ipc import AdapterReport, CloseRooms, Command, EndChoice, SlotReport, Started, Submit, TierReport
from baton.worker.ranks.chunks import RankChunks
from baton.worker.ranks.leader import RankLeader


class EngineCore(PagedAdminTarget):
    def __init__(
        self,
        settings: WorkerSettings,
        checkpoint: Checkpoint,
        token: str | None,
        name: RoleName,
        front: FrontendChannel,
    ) -> None:
        """It loads the model, and `take_role` does the rest."""
        self._settings, self._token, self._name, self._front = settings, token, name, front
        self._loader, self._ranks = (
            ModelLoader(settings, checkpoint, TensorParallelGroup(0, settings.tensor_parallel)),
            RankLeader(),
        )
        start_ranks = partial(self._ranks.start, settings, name == "decode" if token else None, front.give_up)
        self._card, self._runner = start(settings, self._loader, start_ranks)
        self._layout = self._runner.layout

    def take_role(self, make_role: MakeRole) -> None:
        settings, card, runner, ranks, token = self._settings, self._card, self._runner, self._ranks, self._token
        engine = self._engine = self._new_engine()
        membership = (
            open_transfer_context(settings, token, card, runner, ranks, self._name == "decode", crash)
            if token
            else None
        )
        membership = self._membership = membership and replace(membership, wrote=lambda *each: self._role.wrote(*each))
        self._keeper = MemoryManager(self._loader, runner, membership.transport if membership else None)
        role, bootstrap_port = make_role(engine, settings, membership)
        role = self._with_images(self._with_adapters(EmbeddingRole(role, runner.pooling)))
        chunks = RankChunks(self._keeper.chunks, ranks, runner.layout) if ranks else self._keeper.chunks
        self._tiers = open_tiers(settings, self._name, engine, runner, chunks)
        self._role: TimedRole = self._with_timing(TieredRole(role, self._tiers) if self._tiers else role)
        transport, scheduler = " or ".join(membership.transport.names) if membership else None, engine.scheduler
        self.started = Started(
            card, transport, bootstrap_port, scheduler.limits, scheduler.step_cost.step_seconds, self.reported_root
        )

    def run(self) -> NoReturn:
        if self._tiers:
            self._tiers.start(lambda *news: self._front.send(TierReport(*news)))
        if self._name == "decode":
            self._grammars.index_vocabulary()  # while the front loads its own tokenizer
            trim_heap()
        self._engine.run(self._role)

    def call_soon(self, function: Callable[..., object], *arguments: object) -> None:
        self._engine.call_soon(function, *arguments)

    def overdue(self) -> bool:
        return self._engine.overdue()

    def obey(self, command: Command) -> None:
        if isinstance(command, Submit):
            self._role.take(command)
        elif isinstance(command, EndChoice):
            self._role.end_choice(command.job_id, command.choice)
        elif isinstance(command, CloseRooms):
            self._role.close_rooms(command.rooms, command.failure, command.wait_seconds)
        else:
            self._role.close(command.job_id)

    # As a Holder

    @property
    def released(self) -> tuple[MemoryTag, ...]:
        return self._keeper.released

    @property
    def readers(self) -> Readers:
        return self._runner.readers

    def check_successor(self, checkpoint: Checkpoint) -> None:
        self._loader.check_successor(checkpoint)

    def flush(self) -> int:
        self._runner.mm_encoder.forget()
        return super().flush()

    def _change_memory(self, released: tuple[MemoryTag, ...], checkpoint: Checkpoint | None, source: str) -> None:
        self._ranks.change(released, checkpoint, source)
        try:
            self._keeper.change(released, checkpoint)
        except BatonError as error:
            if self._ranks:  # which may be waiting for this one in a collective
                self._front.give_up(error)
            raise
        self._ranks.endpoints()

    def _leave_peers(self) -> None:
        self._at_seats(lambda seat: seat.leave())

    def _rejoin_peers(self, fingerprint: str) -> None:
        if self._membership:
            identity = structs.replace(self._membership.identity, fingerprint=fingerprint)
            self._at_seats(lambda seat: seat.rejoin(identity))

    def _at_seats(self, act: Callable[[Seat], Coroutine[Any, Any, None]]) -> None:
        if membership := self._membership:
            for seat in membership.seats:
                asyncio.run_coroutine_threadsafe(act(seat), membership.loop).result()

    def _new_engine(self) -> Engine:
        settings, card, runner, front = self._settings, self._card, self._runner, self._front
        layout, batch_tokens, steps = runner.layout, runner.max_batch_tokens, self._ranks.lead(runner)
        requests = min(settings.max_requests, batch_tokens)
        limits = Limits(layout.page_size, card.context_tokens, batch_tokens, requests, settings.speculative_tokens)
        pool = PagePool(runner.pages, settings.prefix_cache, front.note_page if self._token else None)
        scheduler = Scheduler(pool, limits, root_hash(card.fingerprint, layout))
        scheduler.step_cost = initial_step_cost(steps, layout.page_size, min(batch_tokens, card.context_tokens))
        engine = Engine(scheduler, steps, front.report, overlap=runner.pool.is_cuda)
        scheduler.structured_output = self._grammars = StructuredOutputManager(
            engine, partial(grammar_tokenizer, card), card.vocab_size
        )
        return engine

    def _with_timing(self, role: Role) -> TimedRole:
        on_gpu = self._runner.pool.is_cuda
        least_tokens = least_timed_tokens(self._name, on_gpu, self._settings.tensor_parallel)
        timed = TimedRole(role, self._front.send, least_tokens, on_gpu)
        self._engine.completed, self._engine.scheduler.retracted = timed.completed, timed.retracted
        if self._tiers:
            self._tiers.loaded = timed.loaded
        return timed

    def _with_adapters(self, role: Role) -> Role:
        settings, runner, front, library = self._settings, self._runner, self._front, None
        if settings.adapters_file:
            path, read = Path(settings.adapters_file), partial(open_adapter, settings, runner)
            library = LoRARegistry(path, self._card.name, read, lambda now: front.send(AdapterReport(now)))
            library.start()
            self._engine.scheduler.gates.append(partial(LoRASlotGate, settings.max_adapters))
        role = AdaptedRole(role, self._engine, library)
        runner.adapters.find, runner.adapters.changed = role.find, lambda *news: front.send(SlotReport(*news))
        return role

    def _with_images(self, role: Role) -> Role:
        if not (vision := parse_vision(read_json(self._card.files, "config.json"))):
            return role
        from baton.api.input.multimodal.registry import processor_for
        from baton.worker.core.multimodal import SeeingRole

        mm_encoder = self._runner.mm_encoder
        self._front.encoded_views = lambda: mm_encoder.encoded
        return SeeingRole(
            role, self._engine, mm_encoder, processor_for(vision, self._card.files), self._runner.layout.page_size
        )
