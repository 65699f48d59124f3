"""Everything that a seed decides beforehand: the pool, the requests and the faults."""

import random
from dataclasses import dataclass

from baton.core.job import Job, Sampling
from baton.core.layout import KVLayout
from baton.core.pace import Pace
from baton.core.spec import Role
from baton.engine.scheduler import Limits
from baton_router.placement import Policy
from baton_sim.client import Habits
from baton_sim.faults import KINDS, Fault, Incident, Kind
from baton_sim.model import VOCABULARY
from baton_sim.process import FINGERPRINT, Shape

CONTEXT_TOKENS = 32
PATIENT_SECONDS = 600.0  # a deadline that no fault and no quarantine outlasts


@dataclass(frozen=True)
class Arrival:
    at: float
    job: Job
    habits: Habits


@dataclass(frozen=True)
class Scenario:
    shapes: dict[Role, list[Shape]]
    policy: Policy
    queue_timeout: float
    arrivals: list[Arrival]
    incidents: list[Incident]


def draw_scenario(rng: random.Random) -> Scenario:
    layout = KVLayout(
        layers=rng.randint(1, 3), kv_heads=1, head_size=1, page_size=rng.choice([2, 4, 8]), dtype="float32"
    )
    counts: dict[Role, int] = {"prefill": rng.choice([0, 1, 1, 1, 1, 2, 2, 2]), "decode": rng.randint(1, 2)}
    shapes = {role: [_shape(layout, rng) for _ in range(count)] for role, count in counts.items()}
    policy = Policy(always=bool(counts["prefill"]) and rng.random() < 0.75)
    seconds = rng.choice([0.3, 2, 6])
    stem = rng.choices(range(VOCABULARY), k=CONTEXT_TOKENS)
    arrivals = [_arrival(str(number), seconds, stem, rng) for number in range(rng.randint(2, 8))]
    # Each seed has only some kinds of fault, so that rare combinations are not crowded out.
    kinds: list[Kind] = rng.sample(["kill", *KINDS], rng.randint(1, 4))
    incidents = [
        Incident(rng.random() ** 2 * seconds, rng.random() < 0.6, _faults(kinds, rng))
        for _ in range(rng.choice([1, 1, 2, 3]))
    ]
    return Scenario(shapes, policy, PATIENT_SECONDS if rng.random() < 0.8 else rng.uniform(1, 8), arrivals, incidents)


def _shape(layout: KVLayout, rng: random.Random) -> Shape:
    batch_tokens, drafts = rng.choice([4, 16, 64]), rng.choice([0, 0, 3])
    step_seconds = rng.choice([0.002, 0.02, 0.1])
    return Shape(
        layout=layout,
        pages=int(layout.pages_for(CONTEXT_TOKENS) * rng.choice([1, 1.5, 2, 4])),
        limits=Limits(layout.page_size, CONTEXT_TOKENS, batch_tokens, min(rng.choice([2, 8]), batch_tokens), drafts),
        pace=Pace(step_seconds, step_seconds / rng.choice([2, 20])),
        overlap=rng.random() < 0.4,
        prefix_cache=rng.random() < 0.8,
        one_sided=rng.random() < 0.3,
        drain_seconds=rng.choice([0.5, 25]),
    )


def _arrival(name: str, seconds: float, stem: list[int], rng: random.Random) -> Arrival:
    length, count = rng.randint(1, 22), rng.choice([1, 1, 1, 2, 3])
    shared = rng.randint(0, length)
    job = Job(
        id=name,
        fingerprint=FINGERPRINT,
        prompt=stem[:shared] + rng.choices(range(VOCABULARY), k=length - shared),
        max_tokens=rng.randint(0, CONTEXT_TOKENS - 22),
        sampling=Sampling(seed=rng.randrange(3), presence_penalty=rng.choice([0, 0, 0, 1])),
        end_tokens=rng.choice([[], [], [0]]),
        choices=[[] for _ in range(count)],
        logprobs=rng.choice([None, None, 0]),
        scored_from=rng.randint(1, length) if rng.random() < 0.15 else None,
        priority=rng.choice([0, 0, 1]),
    )
    habits = Habits(
        leaves_after=_duration(rng) / 10 if rng.random() < 0.2 else None,
        reads_after=rng.uniform(0.1, 1) if rng.random() < 0.1 else 0,
        stops={choice: rng.randint(1, 6) for choice in range(count) if rng.random() < 0.2},
    )
    return Arrival(rng.random() * seconds, job, habits)


def _faults(kinds: list[Kind], rng: random.Random) -> list[Fault]:
    """The others fall within the first, and half of them are deaths."""
    first = Fault(rng.choice(kinds), rng.random() < 0.6, 0, _duration(rng))
    others: list[Kind] = [rng.choice(["kill", rng.choice(kinds)]) for _ in range(rng.choice([0, 1, 1, 2]))]
    return [first, *(Fault(kind, rng.random() < 0.7, rng.random() * first.seconds, _duration(rng)) for kind in others)]


def _duration(rng: random.Random) -> float:
    """Mostly near the protocol's own time limits, and now and then far beyond them."""
    return rng.uniform(0, rng.choice([0.1, 3, 3, 6, 6, 12, 12, 40]))
