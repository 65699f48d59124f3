"""A router and its workers, each on a machine of its own. A worker that dies is started again."""

import itertools
import random
from collections.abc import Callable

from baton.config.spec import Role
from baton_router.policy.disaggregation import RoutingConfig
from baton_sim.clock import Clock
from baton_sim.network import LATENCY_SECONDS, Network
from baton_sim.router import Router
from baton_sim.workers.process import SharedSimState, WorkerConfig, WorkerProcessState
from baton_sim.workers.worker import Worker

RESTART_SECONDS = 0.05, 3.0


class Cluster:
    def __init__(
        self,
        configs: dict[Role, list[WorkerConfig]],
        policy: RoutingConfig,
        queue_timeout: float | None,
        rng: random.Random,
        trace: Callable[[str], None] | None = None,
        latency: tuple[float, float] = LATENCY_SECONDS,
        adapters: dict[str, str] | None = None,
    ) -> None:
        self.clock = Clock(trace)
        self.network = Network(self.clock, rng, latency)
        self.world = SharedSimState(self.network, adapters=dict(adapters or {}))
        self.workers: dict[str, Worker] = {}  # the latest on each machine
        self._lives = itertools.count(1)
        for role, of_role in configs.items():
            for number, config in enumerate(of_role):
                self._start(f"{role}{number}", role, config)
        self.router = Router(self.network, list(self.workers), policy, queue_timeout)

    def _start(self, machine: str, role: Role, config: WorkerConfig) -> None:
        def restart(power_lost: bool) -> None:
            self.network.kernel.after(self.network.rng.uniform(*RESTART_SECONDS), self._start, machine, role, config)

        process = WorkerProcessState(self.world, machine, f"{machine}.{next(self._lives)}", config)
        process.at_death.append(restart)
        self.workers[machine] = Worker(process, role)
