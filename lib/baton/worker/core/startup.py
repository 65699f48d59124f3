"""Loads a decoder and builds its EngineCore."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from baton.api.input.model_files import read_json
from baton.config.hf_config import parse_vision
from baton.config.settings import WorkerSettings
from baton.config.spec import Role
from baton.engine.executor.model_runner import RunnerCallbacks
from baton.engine.executor.multimodal import no_pixels
from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.kv_cache.tiers.factory import open_tiers
from baton.engine.loader import ModelLoader
from baton.engine.loop import CallQueue
from baton.engine.lora.loading import open_adapter
from baton.engine.lora.slots import LoRASlotGate
from baton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from baton.engine.scheduler.step_cost_estimator import initial_step_cost
from baton.engine.spec_decode.draft_scheduler import DraftScheduler
from baton.engine.structured_output.manager import StructuredOutputManager
from baton.layers.weights import WeightReaders
from baton.protocol.admin import MemoryTag
from baton.protocol.block_hash import root_hash
from baton.protocol.job import Event
from baton.protocol.wire import EngineLoad
from baton.store.weights.checkpoint import Checkpoint
from baton.transfer.messages import PeerIdentity
from baton.utils.core_table import own_core_share
from baton.utils.errors import BatonError
from baton.utils.gc_tuning import trim_heap
from baton.worker.core.channel import FrontendChannel, refusing_model
from baton.worker.core.connector import ConnectorFactory, TransferContext
from baton.worker.core.engine_core import EngineCore
from baton.worker.core.grammar_tokenizer import grammar_tokenizer
from baton.worker.core.lora import LoRARefCounter, LoRARegistry
from baton.worker.core.memory import MemoryManager
from baton.worker.core.timing import StageTimer, min_timed_tokens
from baton.worker.core.transfer_setup import open_transport, start_room_loop
from baton.worker.ipc import AdapterReport, EngineReady, LoRASlotReport, TierReport
from baton.worker.tensor_parallel.chunks import RankChunkCopier
from baton.worker.tensor_parallel.leader import RankLeader

if TYPE_CHECKING:
    from baton.worker.core.multimodal import ImageTiles


class CausalLMWorker:
    """Owns a decoder's weights and KV pool on all ranks, and the engine that uses them."""

    def __init__(
        self,
        settings: WorkerSettings,
        checkpoint: Checkpoint,
        role: Role,
        channel: FrontendChannel,
        token: str | None,
        make_connector: ConnectorFactory,
    ) -> None:
        self._channel, self._ranks = channel, RankLeader()
        ranks, inbox, lora, receives = self._ranks, CallQueue(), LoRARefCounter(), role == "decode"
        with refusing_model():
            tiles = _image_tiles(checkpoint)
            self._loader = ModelLoader(settings, checkpoint)
            start_ranks = partial(ranks.start, settings, receives if token else None, channel.exit_with)
            pixels = tiles.pixels if tiles else no_pixels
            callbacks = RunnerCallbacks(lora.find, lambda *slots: channel.send(LoRASlotReport(*slots)), pixels)
            card, runner = self._loader.start(start_ranks, callbacks)
        self._runner = runner
        kv_spec, steps, on_gpu = runner.kv_spec, ranks.lead(runner), runner.pool.is_cuda
        timed_tokens = min(runner.max_batch_tokens, card.context_tokens)
        step_cost = initial_step_cost(steps, kv_spec.page_size, timed_tokens, len(kv_spec.groups))

        timer = StageTimer(channel.send, min_timed_tokens(role, on_gpu, settings.tensor_parallel), on_gpu)
        context = None
        if token:
            transport, pages = open_transport(settings, runner.memory, receives), runner.pool.shape[1]
            identity = PeerIdentity(fingerprint=card.fingerprint, transports=transport.names, kv_spec=kv_spec)
            context = TransferContext(
                token, identity, pages, transport, start_room_loop(), ranks, timer.on_write, runner.state_slots
            )
        self._memory = MemoryManager(self._loader, runner, context.transport if context else None)
        chunks = RankChunkCopier(self._memory.chunks, ranks, kv_spec) if ranks else self._memory.chunks
        on_cache_event = channel.record_cache_event if token else None
        step_pages = kv_spec.pages_for(runner.max_batch_tokens)
        pool = PagePool(
            runner.pages, settings.prefix_cache, on_cache_event, kv_spec.window_pages, step_pages, runner.state_slots
        )
        tiers = self._tiers = open_tiers(settings, role, inbox, runner, pool, chunks, timer.on_loaded)
        self._grammars = StructuredOutputManager(inbox, partial(grammar_tokenizer, card), card.vocab_size)
        if settings.adapters_file:
            path, read = Path(settings.adapters_file), partial(open_adapter, settings, runner)
            LoRARegistry(path, card.name, read, lora, lambda listed: channel.send(AdapterReport(listed))).start()

        batch_tokens, requests = runner.max_batch_tokens, min(settings.max_requests, runner.max_batch_tokens)
        requests = min(requests, runner.state_slots or requests)
        scheduler = Scheduler(
            pool,
            SchedulerConfig(kv_spec.page_size, card.context_tokens, batch_tokens, requests, settings.max_draft_tokens),
            root_hash(card.fingerprint, kv_spec),
            step_cost=step_cost,
            gates=[partial(LoRASlotGate, settings.max_adapters)] if settings.adapters_file else [],
            structured_output=self._grammars,
            drafts=DraftScheduler(runner.drafter.limits if runner.drafter else None, settings.max_draft_tokens > 0),
            on_cached=tiers.store if tiers else None,
            on_retracted=timer.on_retracted,
        )
        connector, port = make_connector(scheduler, inbox, settings, context)
        media = None
        if tiles:
            from baton.worker.core.multimodal import MultimodalPreprocessor

            media = MultimodalPreprocessor(tiles, runner.mm_encoder, scheduler, inbox)
        self.engine = EngineCore(
            scheduler,
            steps,
            self._publish,
            inbox,
            kv_spec,
            connector,
            lora,
            media,
            tiers,
            timer,
            overlap=on_gpu,
            cores=own_core_share(),
        )
        names, root = " or ".join(context.transport.names) if context else None, self.engine.reported_root
        draft_commit = self._loader.drafts.commit if self._loader.drafts else None
        self.started = EngineReady(
            card, names, port, scheduler.limits, step_cost.step_seconds, root, kv_spec.window_pages, draft_commit
        )

    def _publish(self, events: list[tuple[str, Event]], load: EngineLoad) -> None:
        self._channel.send_outputs(events, load, self._runner.mm_encoder.encoded)

    def finish_startup(self) -> None:
        """Runs while the frontend loads its tokenizer."""
        if self._tiers:
            self._tiers.start(lambda *report: self._channel.send(TierReport(*report)))
        self._grammars.index_vocabulary()  # A prefill worker may get streams too.
        trim_heap()

    @property
    def released(self) -> tuple[MemoryTag, ...]:
        return self._memory.released

    @property
    def readers(self) -> WeightReaders:
        return self._runner.model.readers

    def check_successor(self, checkpoint: Checkpoint) -> None:
        self._loader.check_successor(checkpoint)

    def change(self, released: tuple[MemoryTag, ...], checkpoint: Checkpoint | None, source: str) -> None:
        self._ranks.change(released, checkpoint, source)
        try:
            self._memory.change(released, checkpoint)
        except BatonError as error:
            if self._ranks:  # The other ranks may be waiting for this one in a collective.
                self._channel.exit_with(error)
            raise
        self._ranks.endpoints()


def _image_tiles(checkpoint: Checkpoint) -> "ImageTiles | None":
    if not (vision := parse_vision(read_json(checkpoint.files, "config.json"))):
        return None
    # Only a vision model pays for these imports.
    from baton.api.input.multimodal.registry import processor_for
    from baton.worker.core.multimodal import ImageTiles

    return ImageTiles(processor_for(vision, checkpoint.files))
