"""A short request beside a flood, on the pools that the simulator draws. Every token is checked on the way."""

import random

from baton.protocol.job import Job
from baton_sim.cluster import Cluster
from baton_sim.trials.client import ClientBehavior, SimulatedClient
from baton_sim.trials.scenario import generate_scenario
from baton_sim.workers.model import VOCABULARY
from baton_sim.workers.process import FINGERPRINT

FLOOD = 60


def flood_and_ask(seed):
    """Return how many of the flood's answers ended while the short request was open, and the retractions."""
    rng, ended = random.Random(seed), []
    scenario = generate_scenario(rng)
    cluster = Cluster(scenario.configs, scenario.policy, None, rng)

    def ask(name, max_tokens, **fields):
        prompt = rng.choices(range(VOCABULARY), k=6)
        job = Job(id=name, fingerprint=FINGERPRINT, prompt=prompt, max_tokens=max_tokens, **fields)
        return SimulatedClient(cluster.router, job, ClientBehavior(), ended.append)

    def run_until(done):
        while not done():
            assert cluster.clock.now < 600, f"seed {seed} never ends"
            cluster.clock.step()

    owner = {"request": "batch"} if seed % 2 else {"tenant": "flooder", "priority": -9}
    flood = [ask(str(number), 24, **owner) for number in range(FLOOD)]
    run_until(lambda: any(client.job.begun for client in flood))
    before, short = len(ended), ask("short", 2)
    run_until(lambda: len(ended) > FLOOD)
    assert {client.outcome for client in ended} == {"finished"}
    return ended.index(short) - before, sum(worker.load.retractions for worker in cluster.workers.values())


def test_a_short_request_ends_before_most_of_a_flood_that_came_first():
    passed, retractions = zip(*map(flood_and_ask, range(12)), strict=True)
    assert max(passed) < FLOOD / 2 and sorted(passed)[6] <= 2 and sum(retractions)
