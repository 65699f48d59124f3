"""What one test of faults works with."""

import itertools
from contextlib import ExitStack

from tests.support.engine_faults import Brake
from tests.support.pool import Server, running_pool
from tests.support.tap import Tap


class Lab(ExitStack):
    """It stops whatever it has started."""

    def __init__(self, model, reference, folder):
        super().__init__()
        self.model = model
        self.reference = reference
        self.folder = folder
        self._defaults = {"model": model, "forked": True, "kv_cache_tokens": 32768}
        self._numbers = itertools.count()

    def pool(self, transport="tcp", **settings):
        return self.enter_context(running_pool(logs=self.folder, transport=transport, **self._defaults | settings))

    def server(self, command, **settings):
        return self.enter_context(Server(command, self.folder, **self._defaults | settings)).wait_until_ready()

    def brake(self):
        return Brake(self.folder / f"brake-{next(self._numbers)}")

    def tap(self):
        return self.enter_context(Tap())


def in_background(scenario):
    """For a test that mostly waits. It starts with the first test of a pool, and its result is read after all others.

    It takes `lab` and `transport`, and no other fixture.
    """

    def test(request, transport, background):
        lab, outcome = background[request.node]
        with lab:
            outcome.result()

    test.scenario = scenario
    return test
