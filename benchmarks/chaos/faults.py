"""Draws faults from a seed, and injects them into a pool."""

import asyncio
import itertools
import random
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass

from baton.config.spec import Role
from benchmarks.chaos import impact
from benchmarks.chaos.pool import Pool, Server, until
from benchmarks.chaos.record import SURVIVED, Action, FaultRecord, Part, Run
from benchmarks.chaos.traffic import REQUEST_SECONDS
from benchmarks.reporting.results import progress

ROUNDS = 4  # Each ends with an idle check.
OVERLAP_SHARE = 0.15
AIM_SECONDS = 4  # the longest that a fault waits for its worker to be busy
_DECK: list[tuple[Action, Part]] = [
    ("kill", "worker"),
    ("kill", "worker"),
    ("kill", "engine"),
    ("kill", "engine"),
    ("kill", "frontend"),
    ("short freeze", "worker"),
    ("short freeze", "engine"),
    ("long freeze", "worker"),
    ("long freeze", "engine"),
    ("freeze and kill", "worker"),
    ("terminate", "frontend"),
]
_FREEZE_SECONDS = {"short freeze": (0.5, 2.5), "long freeze": (5, 8), "freeze and kill": (3, 7)}  # noticed after 4


@dataclass(frozen=True)
class Fault:
    due: float  # when it is injected, as a fraction of its round
    action: Action
    part: Part
    role: Role
    slot: int
    seconds: float = 0.0  # of a freeze
    delay: float = 0.0  # from when it could strike
    overlaps: bool = False  # it does not wait for the pool to get over the one before


def plan(count: int, rng: random.Random) -> list[list[Fault]]:
    """The faults of each round.

    A restart would hide a leak. So one worker of each role is only ever frozen in the first half of the run, and the
    other in the second. Each half opens by killing both decode workers.
    """
    rounds = ROUNDS if count >= 2 * len(_DECK) else 1
    cards = itertools.chain.from_iterable(rng.sample(_DECK, len(_DECK)) for _ in itertools.count())
    sizes = [(count + number) // rounds for number in range(rounds)]
    return [list(_round(size, number // 2, number % 2 == 0, cards, rng))[:size] for number, size in enumerate(sizes)]


def _round(
    size: int, mortal: int, opens: bool, cards: Iterator[tuple[Action, Part]], rng: random.Random
) -> Iterator[Fault]:
    if opens:
        yield Fault(0.5 / size, "kill", "worker", "decode", mortal)
        yield (last := Fault(0, "kill", "worker", "decode", 1 - mortal, delay=rng.uniform(0, 1), overlaps=True))
    else:
        last = Fault(0, "kill", "worker", "prefill", mortal, overlaps=True)
    for number in range(2 if opens else 0, size):
        action, part = next(cards)
        seconds = rng.uniform(*_FREEZE_SECONDS.get(action, (0, 0)))
        role: Role = "decode" if last.role == "prefill" else "prefill"  # in turn, which leaves time to restart
        slot = rng.randrange(2) if action in SURVIVED else mortal
        # Never three together: by design, a request that loses three workers in a row is given up.
        if overlaps := not last.overlaps and rng.random() < OVERLAP_SHARE:
            if action == "long freeze":
                role, slot = last.role, 1 - last.slot
            last = Fault(0, action, part, role, slot, seconds, rng.uniform(0, 2), overlaps)
        else:
            last = Fault((number + rng.random()) / size, action, part, role, slot, seconds, rng.uniform(0, 0.2))
        yield last


async def inject(faults: list[Fault], seconds: float, pool: Pool, run: Run) -> None:
    """Inject the faults over `seconds`. It takes longer if the pool is slow to recover."""
    began = time.monotonic()
    async with asyncio.TaskGroup() as strikes:
        for fault in faults:
            await asyncio.sleep(began + fault.due * seconds - time.monotonic())
            victim = await _opportunity(fault, pool, run)
            alone = not pool.workers[fault.role][1 - fault.slot].healthy
            run.faults.append(
                FaultRecord(time.monotonic(), fault.action, fault.part, victim.incarnation, fault.seconds, alone)
            )
            if alone and fault.overlaps and run.incarnations[run.faults[-2].incarnation].role == fault.role:
                run.faults[-2].alone = True
            name = run.incarnations[victim.incarnation].name
            words = f"Fault {len(run.faults)}: {fault.action}, {fault.part} of {name}"
            pool.note("chaos", words)
            progress(words)
            strikes.create_task(_strike(fault, victim))
            await asyncio.sleep(0)
    await asyncio.sleep(began + seconds - time.monotonic())


async def _opportunity(fault: Fault, pool: Pool, run: Run) -> Server:
    workers = pool.workers[fault.role]
    victim = workers[fault.slot]
    if not fault.overlaps:
        await until(lambda: _recovered(run), "A stream neither went on nor failed", REQUEST_SECONDS + 30)
        await until(lambda: all(worker.healthy for worker in workers), f"A {fault.role} worker did not return")
        await until(lambda: _busy(run, victim), seconds=AIM_SECONDS)
    await asyncio.sleep(fault.delay)
    await until(lambda: victim.healthy, f"{victim.name} did not return")
    return victim


def _recovered(run: Run) -> bool:
    """Every request that the last faults may have touched has had a token since, or has ended."""
    over = max((injected.at + injected.seconds + impact.REACTION_SECONDS for injected in run.faults), default=0)
    waiting = (each for each in run.streams if each.ended is None and each.sent < over)
    return time.monotonic() > over and all(each.chunks and each.chunks[-1] > over for each in waiting)


def _busy(run: Run, victim: Server) -> bool:
    return bool(impact.held(run, victim.incarnation, time.monotonic()))


async def _strike(fault: Fault, victim: Server) -> None:
    if fault.seconds:
        victim.frozen = True
        victim.signal(signal.SIGSTOP, fault.part)
        await asyncio.sleep(fault.seconds)
        victim.frozen = False
    if fault.action in SURVIVED:
        victim.signal(signal.SIGCONT, fault.part)
    else:
        victim.doomed = True
        victim.signal(signal.SIGTERM if fault.action == "terminate" else signal.SIGKILL, fault.part)
