"""Puts a decoder's engine together: its ranks, scheduler, role and tiers."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from msgspec import structs

from baton.api.files import read_json
from baton.core.admin import Tag
from baton.core.errors import BatonError
from baton.core.families import parse_vision
from baton.core.hashing import root_hash
from baton.core.settings import WorkerSettings
from baton.core.spec import Role as RoleName
from baton.engine.adapters.opening import open_adapter
from baton.engine.adapters.slots import SlotGate
from baton.engine.grammars import Grammars
from baton.engine.group import Group
from baton.engine.loop import Engine
from baton.engine.model.weights import Readers
from baton.engine.pacing import first_pace
from baton.engine.pages import PagePool
from baton.engine.scheduler import Limits, Scheduler
from baton.engine.startup import Loader, start
from baton.engine.tiers.opening import open_tiers
from baton.store.checkpoint import Checkpoint
from baton.worker.adapters import AdaptedRole, Library
from baton.worker.channel import AdapterReport, CloseRooms, Command, EndChoice, SlotReport, Started, Submit, TierReport
from baton.worker.embedding import EmbeddingRole
from baton.worker.keeper import Keeper, trim_heap
from baton.worker.membership import join_pool
from baton.worker.paged_holder import PagedHolder
from baton.worker.ranks.chunks import RankChunks
from baton.worker.ranks.leader import Ranks
from baton.worker.role import MakeRole, Role, Seat
from baton.worker.tiered import TieredRole
from baton.worker.timing import TimedRole, least_timed_tokens
from baton.worker.uplink import Uplink, crash
from baton.worker.vocabulary import grammar_tokenizer


class Generating(PagedHolder):
    def __init__(
        self, settings: WorkerSettings, checkpoint: Checkpoint, token: str | None, name: RoleName, front: Uplink
    ) -> None:
        """It loads the model, and `take_role` does the rest."""
        self._settings, self._token, self._name, self._front = settings, token, name, front
        self._loader, self._ranks = Loader(settings, checkpoint, Group(0, settings.tensor_parallel)), Ranks()
        start_ranks = partial(self._ranks.start, settings, name == "decode" if token else None, front.give_up)
        self._card, self._runner = start(settings, self._loader, start_ranks)
        self._layout = self._runner.layout

    def take_role(self, make_role: MakeRole) -> None:
        settings, card, runner, ranks, token = self._settings, self._card, self._runner, self._ranks, self._token
        engine = self._engine = self._new_engine()
        membership = join_pool(settings, token, card, runner, ranks, self._name == "decode", crash) if token else None
        membership = self._membership = membership and replace(membership, wrote=lambda *each: self._role.wrote(*each))
        self._keeper = Keeper(self._loader, runner, membership.transport if membership else None)
        role, bootstrap_port = make_role(engine, settings, membership)
        role = self._with_images(self._with_adapters(EmbeddingRole(role, runner.pooling)))
        chunks = RankChunks(self._keeper.chunks, ranks, runner.layout) if ranks else self._keeper.chunks
        self._tiers = open_tiers(settings, self._name, engine, runner, chunks)
        self._role: TimedRole = self._with_timing(TieredRole(role, self._tiers) if self._tiers else role)
        transport, scheduler = " or ".join(membership.transport.names) if membership else None, engine.scheduler
        self.started = Started(
            card, transport, bootstrap_port, scheduler.limits, scheduler.pace.step_seconds, self.reported_root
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
    def released(self) -> tuple[Tag, ...]:
        return self._keeper.released

    @property
    def readers(self) -> Readers:
        return self._runner.readers

    def check_successor(self, checkpoint: Checkpoint) -> None:
        self._loader.check_successor(checkpoint)

    def flush(self) -> int:
        self._runner.eyes.forget()
        return super().flush()

    def _change_memory(self, released: tuple[Tag, ...], checkpoint: Checkpoint | None, source: str) -> None:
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
        scheduler.pace = first_pace(steps, layout.page_size, min(batch_tokens, card.context_tokens))
        engine = Engine(scheduler, steps, front.report, overlap=runner.pool.is_cuda)
        scheduler.guides = self._grammars = Grammars(engine, partial(grammar_tokenizer, card), card.vocab_size)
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
            library = Library(path, self._card.name, read, lambda now: front.send(AdapterReport(now)))
            library.start()
            self._engine.scheduler.gates.append(partial(SlotGate, settings.max_adapters))
        role = AdaptedRole(role, self._engine, library)
        runner.adapters.find, runner.adapters.changed = role.find, lambda *news: front.send(SlotReport(*news))
        return role

    def _with_images(self, role: Role) -> Role:
        if not (vision := parse_vision(read_json(self._card.files, "config.json"))):
            return role
        from baton.api.vision.families import processor_for
        from baton.worker.seeing import SeeingRole

        eyes = self._runner.eyes
        self._front.encoded_views = lambda: eyes.encoded
        return SeeingRole(
            role, self._engine, eyes, processor_for(vision, self._card.files), self._runner.layout.page_size
        )
