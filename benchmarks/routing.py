"""Cache-aware routing in simulation: its hit rate on a Mooncake trace, and its time to decide in a large pool."""

import argparse
import itertools
import multiprocessing
import random
import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from msgspec import msgpack, structs

from baton.config.spec import ROLES, PoolSpec, Role
from baton.engine.kv_cache.page_pool import PagePool
from baton.protocol.block_hash import block_key, hash_blocks
from baton.protocol.job import Job
from baton.protocol.wire import CloseCall, Drained, EndChoice, EngineLoad, JobDispatch, KVCacheEvents, WorkerStatus
from baton.utils.errors import BatonError
from baton.utils.gc_tuning import ENGINE_GC_THRESHOLD, SERVER_GC_THRESHOLD, tune_gc
from baton.utils.queue_time import QueueTimeTracker
from baton_router.dispatch.dispatcher import Dispatcher
from baton_router.dispatch.request import Request
from baton_router.policy.disaggregation import RoutingConfig
from baton_router.policy.load_balancing import CandidateWorker, WorkerPair, choose_pair
from baton_router.policy.selector import PairSelector
from baton_router.workers.registry import WorkerRegistry
from baton_router.workers.state import WorkerState
from baton_sim.planner import traces
from baton_sim.planner.profile import PROFILE_VERSION, Profile, WorkerProfile
from baton_sim.planner.replay import PoolLayout, Replay
from baton_sim.workers.worker import ROOT
from benchmarks.reporting import report
from benchmarks.run import count

WORKERS, SHARE = 4, 0.05  # of the trace's distinct pages, in each worker
PAGE_SIZE = 16
TOKENS_PER_SECOND, STEP_SECONDS = 15_000, 0.025  # assumed: about an 8B model with long contexts on one large GPU
WORKER = WorkerProfile(
    hardware="assumed",
    gpus=1,
    cores=1,
    kv_tokens=1 << 27,
    context_tokens=1 << 27,
    batch_tokens=8192,
    page_size=16,
    kv_bytes_per_token=16,
    streams={1: STEP_SECONDS, 2: STEP_SECONDS},
    chunks={round(STEP_SECONDS * TOKENS_PER_SECOND): STEP_SECONDS},
    draws={1: 0},
    context_seconds=0,
    attention_seconds=0,
    jitter=0,
    write_seconds=0,
    write_bytes_per_second=1e15,
)
PROMPT_TOKENS = 2000, 8000, 32000
DECISIONS = 500


def prompts_of(requests: list[traces.TraceRequest]) -> list[traces.TraceRequest]:
    """The trace's prompts, at their full length and rate."""
    return [
        each._replace(tokens_in=max(2, each.tokens_in), tokens_out=max(1, each.tokens_out))
        for each in traces.spread(requests)
    ]


def _block_hashes(prompt: traces.TraceRequest) -> list[bytes]:
    """Each token is its block's id."""
    tokens = [token for block in prompt.blocks for token in [block] * traces.BLOCK_TOKENS]
    return hash_blocks(ROOT, tokens[: prompt.tokens_in], PAGE_SIZE)


def one_cache(prompts: list[traces.TraceRequest], pages: int) -> float:
    """The hit rate of one cache, if each prompt were prefilled as soon as it arrived."""
    pool, hits = PagePool(pages), 0
    for prompt in prompts:
        hashes = _block_hashes(prompt)
        table = pool.allocate(hashes[: (prompt.tokens_in - 1) // PAGE_SIZE], -(-prompt.tokens_in // PAGE_SIZE))
        assert table
        hits += table.published * PAGE_SIZE
        pool.publish(table, hashes)
        pool.release(table)
    return hits / sum(prompt.tokens_in for prompt in prompts)


class _RoundRobin(PairSelector):
    """Round-robin among the workers of one role."""

    def __init__(self, registry: WorkerRegistry, role: Role) -> None:
        super().__init__(registry)
        self._role, self._numbers = role, itertools.count()

    def select(self, request: Request, now: float) -> WorkerPair | None:
        own = self._registry.by_role[self._role]
        workers = [own[next(self._numbers) % len(own)], *(each for each in self._registry.workers if each not in own)]
        return choose_pair(map(CandidateWorker, workers), self._policy.needs_prefill(request.job))


def simulate(
    prompts: list[traces.TraceRequest], role: Role, pages: int, round_robin: bool
) -> tuple[float, list[float]]:
    """The hit rate and the TTFTs. Prefill workers hand over to one decode worker with no limit or cache."""
    tune_gc(ENGINE_GC_THRESHOLD)
    worker = structs.replace(WORKER, kv_tokens=pages * PAGE_SIZE)
    profile = Profile(
        version=PROFILE_VERSION, settings={}, prefill=worker, decode=WORKER if role == "prefill" else worker
    )
    engine = {"prefixCache": False, "maxRequests": 4096} if role == "prefill" else {}
    spec = {"model": {"source": "assumed"}, "decode": {"engine": engine}, "routing": {"queueTimeoutSeconds": 86400}}
    layout = PoolLayout(WORKERS, 1, "always") if role == "prefill" else PoolLayout(0, WORKERS)
    replay = Replay(PoolSpec.model_validate(spec), profile, layout, prompts)
    if round_robin:
        dispatcher = replay.cluster.router.dispatcher
        dispatcher.selector = _RoundRobin(dispatcher.registry, role)
    ttfts = [each.ttft for each in replay.run()]
    computed = sum(each.load.prompt_tokens_computed for each in replay.cluster.workers.values())
    return 1 - computed / sum(prompt.tokens_in for prompt in prompts), ttfts


def hit_rates(prompts: list[traces.TraceRequest]) -> list[list[str]]:
    pages = int(SHARE * len({each for prompt in prompts for each in _block_hashes(prompt)}))
    if pages * PAGE_SIZE <= max(prompt.tokens_in for prompt in prompts):
        raise BatonError("The trace is too short: its longest prompt would not fit in a worker")
    if not (ideal := one_cache(prompts, WORKERS * pages)):
        raise BatonError("The trace repeats no prefix")
    rows = [["workers", "routing", "hit rate", "of one cache's", "TTFT: median, s", "mean", "90th", "99th"]]
    rows.append(["one cache", "", f"{ideal:.1%}", *[""] * 5])
    cases = list(itertools.product(ROLES, (False, True)))
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as processes:
        runs = [processes.submit(simulate, prompts, role, pages, round_robin) for role, round_robin in cases]
    for (role, round_robin), run in zip(cases, runs, strict=True):
        rate, ttfts = run.result()
        cuts = statistics.quantiles(ttfts, n=100)
        times = [cuts[49], statistics.mean(ttfts), cuts[89], cuts[98]]
        names = ["prefill" if role == "prefill" else "colocated", "round-robin" if round_robin else "Baton"]
        rows.append([*names, f"{rate:.1%}", f"{rate / ideal:.1%}", *(f"{each:.2f}" for each in times)])
    return rows


class _NullLink:
    def open(self, call: int, dispatch: JobDispatch) -> None:
        pass

    def send(self, command: CloseCall | EndChoice | Drained) -> None:
        pass


def decision_times(workers: int, pages: int, tokens: int) -> list[str]:
    """Each prompt is one system prompt that all workers have, and then a conversation that two have.

    It is routed three times: with only its last token new, with its second half new, and with every token new.
    """
    dispatcher, draw = Dispatcher(RoutingConfig(always=True), 60, itertools.count().__next__), random.Random(0)
    system, conversations, before = [1] * 256, [], psutil.Process().memory_info().rss
    for pair in range(workers // 2):
        mine = range(pair << 16, (pair << 16) + -(-pages * PAGE_SIZE // (workers * (tokens - len(system)))))
        conversations += [(number, pair) for number in mine]
        keys = {
            block_key(name): 0 for n in mine for name in hash_blocks(ROOT, (system + [n] * tokens)[:tokens], PAGE_SIZE)
        }
        for role in ROLES:
            status = WorkerStatus(
                id=f"{role}-{pair}",
                role=role,
                revision="",
                ready=False,
                load=EngineLoad(running=draw.randrange(4)),
                fingerprint="model",
                context_tokens=1 << 20,
                page_size=PAGE_SIZE,
                root_hash=ROOT,
                cache=KVCacheEvents(True, list(keys)),
            )
            dispatcher.registry.update(WorkerState(_NullLink(), "", status), structs.replace(status, ready=True), 0)
    megabytes = (psutil.Process().memory_info().rss - before) / 1e6
    tune_gc(SERVER_GC_THRESHOLD)
    by_cached: dict[int, list[float]] = {cached: [] for cached in (tokens - 1, tokens // 2, 0)}
    hashing, found = [], 0
    for new, (number, pair) in enumerate(draw.choices(conversations, k=DECISIONS), 1 << 29):
        for cached, seconds in by_cached.items():
            prompt = (system + [number] * tokens)[:cached] + [new] * (tokens - cached)
            # Decoding makes each token an object of its own, as it is in a request.
            job = Job(id="", fingerprint="model", prompt=msgpack.decode(msgpack.encode(prompt)), max_tokens=1)
            began = time.perf_counter()
            request = dispatcher.submit(job, QueueTimeTracker(0), 0)
            decided = time.perf_counter()
            hash_blocks(ROOT, job.prompt, PAGE_SIZE)
            hashing.append(time.perf_counter() - decided)
            seconds.append(decided - began)
            found += cached == tokens - 1 and request.route == (f"prefill-{pair}", f"decode-{pair}")
            dispatcher.cancel(request, 0)
            dispatcher.registry.prefix_index.tick()
    hit, half, miss = by_cached.values()
    cuts = statistics.quantiles(hit, n=100)
    times = [f"{1000 * each:.2f}" for each in (cuts[49], cuts[98], *map(statistics.median, (hashing, half, miss)))]
    return [
        f"{tokens:,}",
        f"{dispatcher.registry.prefix_index.size:,}",
        *times,
        f"{found / DECISIONS:.0%}",
        f"{megabytes:.0f}",
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.routing", description=__doc__)
    parser.add_argument(
        "trace", type=Path, nargs="?", help="Mooncake's JSON lines. Without it, only decisions are timed"
    )
    parser.add_argument("--workers", type=count, default=1000, help="of the large pool; default: %(default)s")
    parser.add_argument("--pages", type=count, default=10**6, help="cached in it; default: %(default)s")
    options = parser.parse_args(arguments)
    try:
        requests = traces.read_trace(options.trace)[1] if options.trace else []
        if not all(request.blocks for request in requests):
            raise BatonError(f"{options.trace} does not say which prefixes are equal, as Mooncake's hash_ids do")
        header = ["prompt", "cached pages", "decision: median, ms", "99th", "of which hashing"]
        header += ["median of a half hit", "of a miss", "found", "growth, MB"]
        rows = [decision_times(max(2, options.workers), options.pages, tokens) for tokens in PROMPT_TOKENS]
        print(f"{report.processor()}\n\n{report.markdown([header, *rows])}\n")
        if requests:
            print(report.markdown(hit_rates(prompts_of(requests))))
    except BatonError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
