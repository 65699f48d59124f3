"""A dispatcher with scripted workers and a manual clock."""

import copy
import itertools

from msgspec import structs

from baton.protocol.block_hash import block_key, hash_blocks
from baton.protocol.job import Admitted, Failed, Job, Tokens
from baton.protocol.step_cost import StepCostModel
from baton.protocol.wire import CloseCall, EngineLoad, KVCacheEvents, WorkerStatus
from baton.utils.queue_time import QueueTimeTracker
from baton_router.dispatch.dispatcher import TICK_SECONDS, Dispatcher
from baton_router.policy.disaggregation import RoutingConfig
from baton_router.workers.state import WorkerState

TIMEOUT = 10
LIMITS = {"context_tokens": 99999, "page_size": 16, "max_requests": 256, "batch_tokens": 8192}
UNREACHABLE = Failed("transfer_failed", "It does not answer.")
REFUSED = structs.replace(UNREACHABLE, lasting=True)
ROOT = b"root"
LONG = list(range(2048))


class RecordingSender:
    def __init__(self):
        self.jobs = {}
        self.ended_choices = []

    def open(self, call, dispatch):
        self.jobs[call] = copy.deepcopy(dispatch.job)

    def send(self, command):
        if isinstance(command, CloseCall):
            del self.jobs[command.call]
        else:
            self.ended_choices.append(command.choice)


class Router:
    def __init__(self, *block_hashes, always=False, timeout=TIMEOUT, **policy):
        self.dispatcher = Dispatcher(RoutingConfig(always, **policy), timeout, itertools.count().__next__)
        self.now = 0.0
        self.workers = {}
        for name in block_hashes:
            self.add(name)

    def add(self, name, **fields):
        role = "prefill" if name.startswith("p") else "decode"
        status = WorkerStatus(id=name, role=role, revision="", ready=True, load=EngineLoad(), fingerprint="f")
        self.workers[name] = WorkerState(RecordingSender(), name, status)
        self.report(name, **LIMITS | fields)

    def report(self, name, **fields):
        worker = self.workers[name]
        self.dispatcher.on_status(worker, structs.replace(worker.status, **fields), self.now)

    def lose(self, name):
        self.dispatcher.on_disconnect(self.workers.pop(name), self.now)

    def wait(self, seconds):
        for _ in range(round(seconds / TICK_SECONDS)):
            self.now += TICK_SECONDS
            for name in self.workers:
                self.report(name)
            self.dispatcher.tick(self.now)

    def submit(self, n=1, arrival=None, **fields):
        fields = {"prompt": [1, 2, 3], "max_tokens": 9999, "choices": [[] for _ in range(n)]} | fields
        job = Job(id="j", fingerprint="f", **fields)
        return self.dispatcher.submit(job, arrival or QueueTimeTracker(self.now), self.now)

    def emit(self, request, *events, role="decode"):
        attempt = request.attempt
        for event in events:
            self.dispatcher.on_event(getattr(attempt, role), attempt.call, event, self.now)

    def stream(self, **fields):
        request = self.submit(**fields)
        self.emit(request, Admitted(0), Tokens([7]))
        return request

    def jobs(self, name):
        return list(self.workers[name].sender.jobs.values())


def route_of(request):
    return request.attempt and request.route


def failure(request):
    return next((event for event in request.events if isinstance(event, Failed)), None)


def block_hashes(tokens, root=ROOT):
    return hash_blocks(root, tokens, 16)


def cached_events(tokens, root=ROOT):
    return KVCacheEvents(stored=list(map(block_key, block_hashes(tokens, root))))


class CachingRouter(Router):
    def add(self, name, **fields):
        super().add(name, **{"root_hash": ROOT, "load": EngineLoad(step_cost=StepCostModel(0.02, 0.002))} | fields)

    def ask(self, prompt, **fields):
        job = Job(id="j", fingerprint="f", prompt=prompt, **{"max_tokens": 9} | fields)
        return self.dispatcher.submit(job, QueueTimeTracker(self.now), self.now)
