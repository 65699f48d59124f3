"""Faults that a test plants in a forked server. Each is a Server's `prepare`."""

import os
import signal
import sys
import time
from contextlib import contextmanager

POISON_SEED, POISON_TOKENS = 666, [258] * 8


def _before_each_step(action):
    from baton.engine.executor.model_runner import ModelRunner

    launch = ModelRunner.launch

    def launch_with_fault(runner, plan, hooks=None):
        action(plan)
        return launch(runner, plan, hooks)

    ModelRunner.launch = launch_with_fault


class Brake:
    """Keeps answers in flight until the test has done its damage, however fast the machine is."""

    def __init__(self, path):
        self._path = path
        self.release()

    def __call__(self):
        _before_each_step(self._wait)

    def apply(self, seconds=0.1):
        """Each step takes this much longer. With infinity, the engine's thread hangs."""
        (new := self._path.with_suffix(".new")).write_text(str(seconds))
        new.replace(self._path)

    def release(self):
        self.apply(0)

    @contextmanager
    def applied(self, seconds=0.1):
        self.apply(seconds)
        try:
            yield
        finally:
            self.release()

    def _wait(self, plan):
        began = time.monotonic()
        while (left := began + float(self._path.read_text()) - time.monotonic()) > 0:
            time.sleep(min(left, 0.05))


def die_of_poison(brake):
    """The engine is killed in any step that reads POISON_TOKENS, or samples with POISON_SEED."""

    seeds = {}  # by sequence

    def check(plan):
        for segment in plan.segments:
            if segment.params:
                seeds[segment.sequence] = segment.params.sampling.seed
            seed = segment.samples and seeds[segment.sequence]
            if seed == POISON_SEED or segment.tokens[: len(POISON_TOKENS)] == POISON_TOKENS:
                os.kill(os.getpid(), signal.SIGKILL)

    brake()
    _before_each_step(check)


def without_rdma(folder):
    """The server looks for devices under this folder, and not on the machine."""
    from baton.transfer.transports import rdma

    rdma.ROOT = folder


def without_native_kernels():
    sys.modules["baton.kernels.cpu.backend"] = None


def loading_pays():
    """A tiny model computes about as fast as a tier loads, so tiers are taken to be far faster, and stay so."""
    from baton.engine.kv_cache.tiers.base import Tier

    create = Tier.__init__
    Tier.__init__ = lambda self, name, bytes_per_second: create(self, name, 1000 * bytes_per_second)
    Tier.measured = lambda *_: None


def never_prefill_locally():
    """For a router. Even under `disaggregate: always`, measured speeds decide where a resumed stream is prefilled."""
    from baton_router.policy import disaggregation

    disaggregation._max_local_tokens = lambda *_: 0


def together(*faults):
    for plant in faults:
        plant()
