"""The real engine, runner and tiers in this process, with a tier whose layers come when a test lets them."""

import itertools
import threading
import time
import weakref

import torch

from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.kv_cache.tiers.host import HostTier
from baton.engine.kv_cache.tiers.manager import TierChanges, TierManager
from baton.engine.kv_cache.tiers.pool_copy import PoolChunkCopier, host_memory
from baton.engine.loop import CallQueue
from baton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from baton.protocol.block_hash import CHUNK_TOKENS
from baton.protocol.job import Admitted, Job, Tokens
from baton.protocol.step_cost import StepCostModel
from baton.protocol.wire import JobDispatch
from baton.store.kv.chunks import StoreError
from baton.worker.core.engine_core import EngineCore
from baton_decode.connector import DecodeConnector
from tests.support.steps import GREEDY


class GatedTier(HostTier):
    def __init__(self, runner, chunks=8):
        size = CHUNK_TOKENS // runner.kv_spec.page_size * runner.kv_spec.layers * runner.kv_spec.layer_page_bytes
        super().__init__(host_memory(chunks * size, runner.pool.device), size, runner.kv_spec.layers, lambda _: None)
        self.gates = {}  # by layer
        self.broken_at = None

    def hold(self, layer):
        return self.gates.setdefault(layer, threading.Event())

    def read(self, hashes, layers):
        for layer, blocks in zip(layers, super().read(hashes, layers), strict=True):
            assert layer not in self.gates or self.gates[layer].wait(60)
            if layer == self.broken_at:
                raise StoreError("broken")
            yield blocks

    def measured(self, size, seconds, now):
        """A gate says nothing of speed."""


class Tiered:
    """A new worker on a runner whose pool is full of NaN. Its pace is fixed, and slow enough that loading pays."""

    def __init__(self, runner, tier, overlap=False, token_seconds=0.1, slower=(), connector=DecodeConnector):
        runner.pool.fill_(torch.nan)
        if runner.pool.is_cuda:
            torch.cuda.synchronize()
        inbox, kv_spec, self._pace = CallQueue(), runner.kv_spec, StepCostModel(0.01, token_seconds)
        pool = PagePool(runner.pages, windows=kv_spec.window_pages, step_pages=kv_spec.pages_for(512))
        self.tiers = TierManager(inbox, kv_spec, pool, PoolChunkCopier(runner.pool), [tier, *slower], TierChanges())
        limits = SchedulerConfig(kv_spec.page_size, 1024, 512, 8)
        self.scheduler = Scheduler(pool, limits, b"", step_cost=self._pace, on_cached=self.tiers.store)
        self.engine = EngineCore(
            self.scheduler,
            self,
            self._publish,
            inbox,
            kv_spec,
            connector(self.scheduler, inbox),
            tiers=self.tiers,
            overlap=overlap,
        )
        self.events, self.segments = [], []
        self.before_launch = lambda plan: None
        self._runner = weakref.proxy(runner)  # the tiers' threads never end
        self._ids = map(str, itertools.count())
        self.tiers.start(lambda *_: None)

    def _publish(self, events, load):
        self.events.extend(events)

    def launch(self, plan, hooks=None):
        self.segments += plan.segments
        self.before_launch(plan)
        return self._runner.launch(plan, hooks)

    def submit(self, prompt, count=4, **fields):
        job = Job(id=next(self._ids), fingerprint="", prompt=prompt, max_tokens=count, sampling=GREEDY, **fields)
        return self.engine.add_request(JobDispatch(job=job))

    def run_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            self.scheduler.step_cost = self._pace
            if not self.engine.step():
                time.sleep(0.002)

    def finish(self, sequence):
        """Return how many tokens were cached, and the answer."""
        self.run_until(lambda: sequence.ended and not sequence.holds)
        admitted, *rest = (event for job_id, event in self.events if job_id == sequence.job.id)
        assert isinstance(admitted, Admitted) and not any(isinstance(event, Admitted) for event in rest)
        return admitted.cached_tokens, [token for event in rest if isinstance(event, Tokens) for token in event.tokens]

    def answer(self, prompt, count=4, **fields):
        return self.finish(self.submit(prompt, count, **fields))

    @property
    def computed(self):
        return self.scheduler.load().prompt_tokens_computed


def filled(runner, prompt):
    """A tier that has the prompt's chunks, and the answer of a cold run."""
    worker = Tiered(runner, tier := GatedTier(runner))
    cached, answer = worker.answer(prompt)
    worker.run_until(lambda: len(tier._chunks) == len(prompt) // CHUNK_TOKENS)
    assert cached == 0
    return tier, answer
