"""Checks elastic roles, from the jobs that the router sends and from what workers then compute."""

from collections import defaultdict
from collections.abc import Callable

from baton.protocol.job import Job
from baton.protocol.kv_cache_spec import state_snapshot_position
from baton.protocol.wire import JobDispatch
from baton_router.policy.disaggregation import RoutingConfig
from baton_router.workers.state import WorkerState
from baton_sim.cluster import Cluster
from baton_sim.workers.memory import CheckedPool, InvariantViolation
from baton_sim.workers.process import WorkerProcessState


class MoveChecker:
    def __init__(self, cluster: Cluster, policy: RoutingConfig, on_copy: Callable[[str, str], None]) -> None:
        """`on_copy` gets the machines of each copy's source and target."""
        self._dispatcher, self._tally = cluster.router.dispatcher, cluster.world.tally
        self._policy, self._on_copy = policy, on_copy
        self._copied: dict[tuple[str, str], list[list[int]]] = defaultdict(list)  # answers, by request and target
        self._kept: dict[tuple[str, int], int] = {}  # by job and choice: the tokens whose KV must not be computed again
        cluster.router.on_dispatch, cluster.world.on_first_step = self._on_dispatch, self._on_first_step

    def _on_dispatch(self, worker: WorkerState, dispatch: JobDispatch) -> None:
        job, on_decode = dispatch.job, worker.status.role == "decode"
        name, _, call = job.id.partition(".")
        request = next(each for each in self._dispatcher.active_requests() if each.job.id == name)
        is_move = request.retry_causes[-1:] == ["move"]
        if call.startswith("copy"):
            if on_decode:
                assert dispatch.bootstrap_host
                self._copied[name, worker.status.id].append(job.choices[0])
                self._kept[job.id, 0] = len(job.tokens(0))
                self._on_copy(dispatch.bootstrap_host, worker.address)
        elif on_decode and is_move:
            copies = self._copied.pop((name, worker.status.id), [])
            for choice in job.open_choices:
                answer = job.choices[choice]
                copied = max((each for each in copies if answer[: len(each)] == each), key=len, default=answer)
                self._kept[job.id, choice] = len(job.prompt) + len(copied)
        elif not on_decode and dispatch.bootstrap_room is None:
            self._tally["lent requests"] += 1
            if self._policy.always:
                raise InvariantViolation(f"request {name} is to decode on {worker.status.id} under `always`")
            if job.begun and (is_move or not request.retry_causes):
                raise InvariantViolation(
                    f"request {name} bounces to {worker.status.id}, although nothing ended its call"
                )

    def _on_first_step(self, process: WorkerProcessState, job: Job, choice: int, start: int) -> None:
        """Neither worker may compute a moved stream's KV again, unless it may have evicted that KV."""
        pool, size = process.pool, process.config.kv_spec.page_size
        if (job.id, choice) not in self._kept or not isinstance(pool, CheckedPool) or pool.has_evicted:
            return
        is_source = process.machine.startswith("prefill")
        if pool.states and (is_source or len(job.open_choices) > 1):
            return  # Only a stream's last recurrent state is kept, and the stream may have passed it.
        self._tally["first steps on moved KV"] += not is_source and ".copy" not in job.id
        if start < (kept := state_snapshot_position(self._kept[job.id, choice], size)):
            raise InvariantViolation(f"{process.name} computes job {job.id} from {start}, and {kept} tokens had KV")
