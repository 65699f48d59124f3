"""Drives a run: the reference output, rounds of load and faults, and then the time that recomputing takes."""

import asyncio
import random
import time
from collections import defaultdict
from typing import TextIO

from prometheus_client.parser import text_string_to_metric_families

from baton.utils.errors import BatonError
from benchmarks.chaos import checks, faults, impact, traffic
from benchmarks.chaos.pool import STREAM_NAME, Pool, running, until
from benchmarks.chaos.record import FaultRecord, IdleSnapshot, Run, Stream
from benchmarks.reporting.results import progress


async def measure(run: Run, seconds: float, fault_count: int, log: TextIO) -> None:
    """Fill in `run`."""
    rounds, rng = faults.plan(fault_count, random.Random(run.seed)), random.Random(run.seed)
    progress("Asking the reference server")
    run.cases = await traffic.make_cases(run.model, rng)
    progress("Starting the pool")
    async with running(run, log) as pool:
        for each_round in rounds:
            began = time.monotonic()
            async with (
                traffic.load(pool.client, run.cases, run.clients, run.streams, rng, STREAM_NAME),
                traffic.bursts(pool.client, run.bursts, rng),
            ):
                await faults.inject(each_round, seconds / len(rounds), pool, run)
                await pool.until_all_ready()
            run.seconds += time.monotonic() - began
            run.idle_checks.append(idle := await _idle_check(pool, run))
            progress(f"Idle after {run.seconds:.0f} s and {len(run.streams)} requests: {idle.leaks or 'clean'}")
        await _read_counters(pool, run)
        pool.sampling = False
        progress("Timing the recomputing")
        await _time_recomputing(pool, run, rng)


def judge_differences(run: Run) -> None:
    if differing := checks.differing(run):
        from benchmarks.chaos.ties import TieChecker  # it imports torch, which the rest can do without

        progress(f"Looking for near ties in {len(differing)} answers")
        judge = TieChecker(run.model)
        for stream in differing:
            stream.near_tie = judge.excuses(run.cases[stream.case], stream.answer)


async def _idle_check(pool: Pool, run: Run) -> IdleSnapshot:
    began = time.monotonic()
    deadline, awaited = began + checks.CLEAN_SECONDS, False
    while leaks := checks.leaks(await pool.statuses()):
        if (now := time.monotonic()) > deadline:
            quarantine_only = all(worker.startswith("decode") and kind == "pages_quarantined" for worker, kind in leaks)
            if not quarantine_only or now > checks.quarantine_ends(run) + checks.CLEAN_SECONDS:
                break
            awaited = True
        await asyncio.sleep(0.1)
    words = [f"{worker} has {kind} {count}" for (worker, kind), count in leaks.items()]
    return IdleSnapshot(began, time.monotonic() - began, words, awaited)


async def _read_counters(pool: Pool, run: Run) -> None:
    families = text_string_to_metric_families(await pool.client.get("/metrics"))
    for sample in (sample for family in families for sample in family.samples):
        if sample.name == "baton_resumptions_total":
            run.resumptions[sample.labels["cause"]] = int(sample.value)
        elif sample.name == "baton_moves_total":
            run.moves[sample.labels["outcome"]] = int(sample.value)
        elif sample.name == "baton_lent_requests_total":
            run.lent_requests = int(sample.value)


async def _time_recomputing(pool: Pool, run: Run, rng: random.Random) -> None:
    """For each kill, send together one uncached prompt as long as each lost stream, while the other clients go on."""
    by_count: dict[int, list[tuple[FaultRecord, list[impact.Pause]]]] = defaultdict(list)
    for fault in run.faults:
        if fault.action == "kill" and (pauses := impact.pauses(run, fault)):
            by_count[len(pauses)].append((fault, pauses))

    async def first_token_seconds(tokens: int) -> float:
        stream = await traffic.read_prompt(pool.client, tokens, rng)
        if stream.error:
            raise BatonError(f"A request to the undisturbed pool failed: {stream.error}")
        return stream.chunks[0] - stream.sent

    for count, kills in sorted(by_count.items()):
        others: list[Stream] = []
        async with traffic.load(pool.client, run.cases, run.clients - count, others, rng, "other"):
            await _under_way(others, run.clients - count)
            for fault, pauses in kills:
                fault.recompute_seconds = await asyncio.gather(*(first_token_seconds(p.lost_tokens) for p in pauses))


async def _under_way(streams: list[Stream], clients: int) -> None:
    """Clients that start together would have the prefill workers busier than they are in a steady state."""
    await until(lambda: sum(bool(stream.chunks) for stream in streams) >= clients, "The load did not get under way")
