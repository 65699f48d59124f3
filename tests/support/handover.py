"""Pools whose requests last long enough to be caught in the middle."""

from tests.support.calls import Call
from tests.support.pool import eventually, freeze, prompt

POOL_TOKENS = 2048
LONG_PAGES = 60  # just under half of it: with more than that in quarantine, a worker exits


class SlowHandover:
    def __init__(self, lab, transport, prefills=1, **settings):
        self.brake = lab.brake()
        prefill = [{"max_batch_tokens": 16, "prepare": self.brake}] * prefills
        defaults = {"kv_cache_tokens": POOL_TOKENS, "prefix_cache": False}
        self.pool = lab.pool(transport, prefill=prefill, **defaults | settings)
        self.reader = None  # the prefill worker that has the prompt

    def begin(self, **options):
        """Return the call once some of its pages have been sent. `brake` holds back the rest."""
        self.brake.apply()
        call = Call(self.pool.router, prompt(16 * LONG_PAGES, 0), 4, **options)
        (self.reader,) = eventually(lambda: [each for each in self.pool.prefills if each.computed() > 32], 30, 0.01)
        assert sum(worker.pages("in_use") for worker in self.pool.decodes) == LONG_PAGES
        assert not self.pool.moved_bytes()
        return call

    def freeze_prefill(self, **options):
        """Once it is thawed, it writes as fast as it can."""
        call = self.begin(**options)
        freeze(self.reader.process)
        self.brake.release()
        return call


class BusyDecode:
    """A pool with a stream under way on `worker`, which `brake` keeps from ending. Other decode workers are idle."""

    def __init__(self, lab, transport, decodes=2, **settings):
        brakes = [lab.brake() for _ in range(decodes)]
        self.pool = lab.pool(transport, decode=[{"prepare": brake} for brake in brakes], **settings)
        for brake in brakes:
            brake.apply(0.2)
        self.call = Call(self.pool.router, prompt(100, 0), 300).wait_for(2)
        assert self.pool.moved_bytes() > 0
        for worker, brake in zip(self.pool.decodes, brakes, strict=True):
            if worker.jobs():
                self.worker, self.brake = worker, brake
            else:
                brake.release()
