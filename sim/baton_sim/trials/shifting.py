"""Turns a scenario into one that lends streams and moves them: long answers first, and then long prompts."""

import random
from dataclasses import replace

from msgspec import structs

from baton.config.spec import Role
from baton.engine.kv_cache.block_table import pages_to_reserve
from baton.engine.scheduler.scheduler import SchedulerConfig
from baton.protocol.step_cost import StepCostModel
from baton_router.policy.disaggregation import RoutingConfig
from baton_sim.trials.client import ClientBehavior
from baton_sim.trials.scenario import Scenario, SimulatedRequest
from baton_sim.workers.model import VOCABULARY
from baton_sim.workers.process import WorkerConfig

CONTEXT_TOKENS = 128
_FIRST_SECONDS = 0.6  # By then the router knows its workers, and which of them are spare.


def shift_load(scenario: Scenario, rng: random.Random) -> Scenario:
    """The model, the transport, the features and the kinds of fault stay."""
    first = scenario.configs["decode"][0]
    size, state = rng.choice([8, 16]), first.kv_spec.state
    kv_spec = structs.replace(first.kv_spec, page_size=size)
    kv_spec = structs.replace(kv_spec, state=state and structs.replace(state, size=kv_spec.layer_page_bytes // 4))
    common = replace(first, kv_spec=kv_spec, chunk_pages=1)
    configs = {
        role: [_worker_config(common, role, rng) for _ in range(rng.choice([1, 1, 1, 2]))] for role in scenario.configs
    }
    policy = RoutingConfig(rng.random() < 0.1, rng.choice([0.5, 1]), rng.choice([None, 0.3]))

    # Short answers fill decode, so that the long ones are lent. They end, and leave it slots to take those back.
    def wave(count: int, at: float, prompt: tuple[int, int], answer: tuple[int, int]) -> list[SimulatedRequest]:
        like = rng.choices(scenario.arrivals, k=count)
        return [_resized(each, at + rng.random() * 0.1, prompt, answer, rng) for each in like]

    arrivals = wave(3 * len(configs["decode"]), _FIRST_SECONDS, (1, 6), (8, 14))
    for each in arrivals:
        each.job.choices = [[]]
    arrivals += wave(rng.randint(1, 3), _FIRST_SECONDS + 0.1, (4, 22), (85, 105))
    arrivals += wave(
        len(configs["prefill"]) + rng.randrange(2), _FIRST_SECONDS + rng.uniform(0.7, 1.2), (70, 110), (1, 3)
    )
    for number, each in enumerate(arrivals):
        each.job.id = str(number)
    incidents = [replace(each, during_move=rng.random() < 0.8) for each in scenario.incidents if rng.random() < 0.5]
    return replace(scenario, configs=configs, policy=policy, arrivals=arrivals, incidents=incidents)


def _worker_config(common: WorkerConfig, role: Role, rng: random.Random) -> WorkerConfig:
    kv_spec, batch_tokens, step_seconds = common.kv_spec, rng.choice([16, 64]), rng.choice([0.03, 0.04])
    longest = pages_to_reserve(kv_spec.window_pages, kv_spec.pages_for(CONTEXT_TOKENS), kv_spec.pages_for(batch_tokens))
    requests = 4 if role == "decode" else 8
    return replace(
        common,
        pages=max(sum(longest), len(longest) * kv_spec.pages_for(CONTEXT_TOKENS)) * rng.choice([2, 4, 12, 12]),
        limits=SchedulerConfig(kv_spec.page_size, CONTEXT_TOKENS, batch_tokens, requests, rng.choice([0, 0, 3])),
        step_cost=StepCostModel(step_seconds, step_seconds / (3 if role == "decode" else 4)),
        overlap=rng.random() < 0.4,
        prefix_cache=rng.random() < 0.95,
        state_slots=rng.choice([12, 96]) if kv_spec.state else 0,
    )


def _resized(
    like: SimulatedRequest, at: float, prompt: tuple[int, int], answer: tuple[int, int], rng: random.Random
) -> SimulatedRequest:
    job, behavior = like.job, like.behavior
    tokens = (job.prompt + rng.choices(range(VOCABULARY), k=CONTEXT_TOKENS))[: rng.randint(*prompt)]
    scored_from = job.scored_from and min(job.scored_from, len(tokens))
    job = structs.replace(job, prompt=tokens, max_tokens=rng.randint(*answer), end_tokens=[], scored_from=scored_from)
    stops = {choice: rng.randint(1, answer[1]) for choice in behavior.stops}
    leaves_after = behavior.leaves_after and rng.uniform(0, 3)
    behavior = ClientBehavior(leaves_after=leaves_after, reads_after=behavior.reads_after / 5, stops=stops)
    return replace(like, at=at, job=job, behavior=behavior)
