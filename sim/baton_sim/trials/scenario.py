"""Everything that a seed decides beforehand: the pool, the requests, the faults and the administrator's changes."""

import random
from dataclasses import dataclass, replace
from typing import get_args

from msgspec import structs

from baton.config.spec import Role
from baton.engine.kv_cache.block_table import pages_to_reserve
from baton.engine.scheduler.scheduler import SchedulerConfig
from baton.protocol.admin import MEMORY_TAGS
from baton.protocol.job import Job, SamplingParams
from baton.protocol.kv_cache_spec import KVCacheSpec, StateSpec
from baton.protocol.step_cost import StepCostModel
from baton_router.policy.disaggregation import RoutingConfig
from baton_sim.trials.admin import AdminChange
from baton_sim.trials.client import ClientBehavior
from baton_sim.trials.faults import KINDS, Fault, Incident, Kind
from baton_sim.workers.grammar import GRAMMAR
from baton_sim.workers.model import VOCABULARY
from baton_sim.workers.process import FINGERPRINT, Transport, WorkerConfig

CONTEXT_TOKENS = 32
PATIENT_SECONDS = 600.0  # a deadline that no fault and no quarantine outlasts
ADAPTERS = {"a": "a 1", "b": "b 1", "c": "c 1"}  # each name's first digest


@dataclass(frozen=True)
class SimulatedRequest:
    at: float
    job: Job
    behavior: ClientBehavior
    adapter: str = ""  # by name
    key: bytes = b""  # its API key


@dataclass(frozen=True)
class Scenario:
    configs: dict[Role, list[WorkerConfig]]
    policy: RoutingConfig
    queue_timeout: float | None  # None is the default, which ends only a wait without progress
    arrivals: list[SimulatedRequest]
    incidents: list[Incident]
    adapters: dict[str, str]
    changes: list[AdminChange]


def generate_scenario(rng: random.Random) -> Scenario:
    kv_spec = KVCacheSpec(
        layers=rng.randint(1, 3), kv_heads=1, head_size=1, page_size=rng.choice([2, 4, 8]), dtype="float32"
    )
    kv_spec = _with_windows(kv_spec, rng)
    counts: dict[Role, int] = {"prefill": rng.choice([0, 1, 1, 1, 1, 2, 2, 2]), "decode": rng.randint(1, 2)}
    # Each seed has only some features and some kinds of fault, so that rare combinations are not crowded out.
    tiers, adapters, tenants, administered = (rng.random() < share for share in (0.4, 0.25, 0.2, 0.3))
    kv_spec = kv_spec if tiers or kv_spec.windows else _with_state(kv_spec, rng)
    common = WorkerConfig(
        kv_spec=kv_spec,
        pages=0,
        limits=SchedulerConfig(kv_spec.page_size, CONTEXT_TOKENS, 0, 0),
        step_cost=StepCostModel(),
        transport=rng.choice(get_args(Transport)),
        shared_tier=tiers and rng.random() < 0.8,
        chunk_pages=rng.choice([1, 2]) if kv_spec.page_size < 8 else 1,
        adapter_slots=adapters * rng.randint(1, 2),
    )
    configs = {role: [_worker_config(common, tiers, rng) for _ in range(count)] for role, count in counts.items()}
    policy = RoutingConfig(always=bool(counts["prefill"]) and rng.random() < 0.75)
    seconds = rng.choice([0.3, 2, 6])
    # With tiers, two prefixes take turns, so that each is evicted and then asked for again.
    prefixes = [rng.choices(range(VOCABULARY), k=CONTEXT_TOKENS) for _ in range(1 + tiers)]
    repetitive = tiers or bool(kv_spec.state)
    count = rng.randint(5, 9) if repetitive else rng.randint(2, 7)
    arrivals = [_arrival(str(number), seconds, rng.choice(prefixes), repetitive, rng) for number in range(count)]
    if adapters:
        arrivals = [replace(each, adapter=rng.choice(["", "a", *ADAPTERS])) for each in arrivals]
    if tenants:
        arrivals = [replace(each, key=rng.choice([b"one", b"two"])) for each in arrivals]
        for each in arrivals:
            each.job.cache_salt = rng.choice(["", "", "own"])
    kinds: list[Kind] = rng.sample(["kill", "drain", *KINDS], rng.randint(1, 4))
    if common.transport == "nixl over tcp" and rng.random() < 0.25:
        kinds.append("hold back a write, and kill its writer")  # which is most dangerous there
    incidents = [
        Incident(rng.random() ** 2 * seconds, rng.random() < 0.6, _faults(kinds, rng))
        for _ in range(rng.choice([1, 1, 2, 3]))
    ]
    changes = _changes(seconds, rng) if administered else []
    if adapters and rng.random() < 0.5:
        at = rng.choice([each for each in arrivals if each.adapter == "a"] or arrivals).at  # while it is in use
        changes.append(AdminChange(at, "replace an adapter", name="a", digest="a 2"))
    # A request may wait in vain for weights that have gone, or for pages that a lost machine keeps in quarantine.
    patient = 20.0 if changes or "lose a machine" in kinds else PATIENT_SECONDS
    timeout = patient if rng.random() < 0.8 else rng.choice([None, rng.uniform(1, 8), rng.uniform(1, 8)])
    _add_grammars(arrivals, rng)
    return Scenario(configs, policy, timeout, arrivals, incidents, ADAPTERS if adapters else {}, changes)


def _with_windows(kv_spec: KVCacheSpec, rng: random.Random) -> KVCacheSpec:
    """Give some models sliding layers. This uses a generator of its own, so that it changes none of a seed's draws."""
    rng = random.Random(hash(rng.getstate()[1]))
    if rng.random() < 0.6:
        return kv_spec
    kinds = rng.choice([[0, 3], [0, 0, 5], [0, 9], [4], [2, 9], [0, 2, 6]])
    return structs.replace(kv_spec, windows=tuple(rng.choices(kinds, k=kv_spec.layers)))


def _with_state(kv_spec: KVCacheSpec, rng: random.Random) -> KVCacheSpec:
    """Give some models recurrent layers, likewise with a generator of its own."""
    rng = random.Random(hash(rng.getstate()[1]))
    state = StateSpec(rng.randint(1, 2), groups=1, size=kv_spec.layer_page_bytes // 4)
    return structs.replace(kv_spec, state=state) if rng.random() < 0.35 else kv_spec


def _add_grammars(arrivals: list[SimulatedRequest], rng: random.Random) -> None:
    """Give some requests a grammar, likewise with a generator of its own."""
    rng = random.Random(hash(rng.getstate()[1]))
    for each in arrivals if rng.random() < 0.25 else ():
        each.job.grammar = rng.choice([GRAMMAR, GRAMMAR, None])


def _changes(seconds: float, rng: random.Random) -> list[AdminChange]:
    """An update may bring the first weights back, or come while memory is released."""
    changes = []
    for _ in range(rng.choice([1, 1, 2, 3])):
        at = rng.random() * (seconds + 1)
        if rng.random() < 0.5:
            changes.append(AdminChange(at, "update weights", digest=rng.choice(["second", "third", FINGERPRINT])))
        else:
            changes.append(AdminChange(at, "release", rng.choice([MEMORY_TAGS, MEMORY_TAGS[:1], MEMORY_TAGS[1:]])))
            changes.append(AdminChange(at + rng.uniform(0.01, 3), "resume"))
    return changes


def _worker_config(common: WorkerConfig, tiers: bool, rng: random.Random) -> WorkerConfig:
    kv_spec = common.kv_spec
    batch_tokens, drafts = rng.choice([4, 16, 64]), rng.choice([0, 0, 3])
    step_seconds = rng.choice([0.002, 0.02, 0.1])
    longest = pages_to_reserve(kv_spec.window_pages, kv_spec.pages_for(CONTEXT_TOKENS), kv_spec.pages_for(batch_tokens))
    return replace(
        common,
        pages=int(sum(longest) * rng.choice([1, 1, 1.5] if tiers else [1, 1.5, 2, 4])),
        limits=SchedulerConfig(
            kv_spec.page_size, CONTEXT_TOKENS, batch_tokens, min(rng.choice([2, 8]), batch_tokens), drafts
        ),
        step_cost=StepCostModel(step_seconds, step_seconds / rng.choice([2, 20])),
        overlap=rng.random() < 0.4,
        prefix_cache=rng.random() < 0.8,
        host_chunks=tiers * rng.choice([0, 3, 16, 16]),
        drain_seconds=rng.choice([0.5, 25]),
        state_slots=rng.choice([2, 3, 6, 24]) if kv_spec.state else 0,
    )


def _arrival(name: str, seconds: float, prefix: list[int], repetitive: bool, rng: random.Random) -> SimulatedRequest:
    length, count = rng.randint(12 if repetitive else 1, 22), rng.choice([1, 1, 1, 2, 3])
    shared = rng.randint(length // 2 if repetitive else 0, length)
    job = Job(
        id=name,
        fingerprint=FINGERPRINT,
        prompt=prefix[:shared] + rng.choices(range(VOCABULARY), k=length - shared),
        max_tokens=rng.randint(0, CONTEXT_TOKENS - 22),
        sampling=SamplingParams(seed=rng.randrange(3), presence_penalty=rng.choice([0, 0, 0, 1])),
        end_tokens=rng.choice([[], [], [0]]),
        choices=[[] for _ in range(count)],
        logprobs=rng.choice([None, None, 0]),
        scored_from=rng.randint(1, length) if rng.random() < 0.15 else None,
        priority=rng.choice([0, 0, 1]),
    )
    behavior = ClientBehavior(
        leaves_after=_duration(rng) / 10 if rng.random() < 0.2 else None,
        reads_after=rng.uniform(0.1, 1) if rng.random() < 0.1 else 0,
        stops={choice: rng.randint(1, 6) for choice in range(count) if rng.random() < 0.2},
    )
    return SimulatedRequest(rng.random() * seconds, job, behavior)


def _faults(kinds: list[Kind], rng: random.Random) -> list[Fault]:
    """The later faults begin during the first, and half of them are kills."""
    first = Fault(rng.choice(kinds), rng.random() < 0.6, 0, _duration(rng))
    others: list[Kind] = [rng.choice(["kill", rng.choice(kinds)]) for _ in range(rng.choice([0, 1, 1, 2]))]
    return [first, *(Fault(kind, rng.random() < 0.7, rng.random() * first.seconds, _duration(rng)) for kind in others)]


def _duration(rng: random.Random) -> float:
    """Mostly near the protocol's own time limits, and now and then far beyond them."""
    return rng.uniform(0, rng.choice([0.1, 3, 3, 6, 6, 12, 12, 40]))
