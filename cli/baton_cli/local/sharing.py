"""Sets up what the CPU workers of one `baton up` share: their idle cores, and one copy of the weights."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from baton.utils.core_table import CORE_TABLE_VARIABLE, create_core_table
from baton.utils.weight_folder import WEIGHT_FOLDER_VARIABLE, WEIGHT_SHARERS_VARIABLE
from baton_cli.local.supervisor import ChildProcess
from baton_cli.local.workers import Machine


@contextmanager
def share_machine(
    workers: Sequence[ChildProcess], machine: Machine, inherited: Mapping[str, str], scratch: Path
) -> Iterator[None]:
    """Adds to the workers' environments. Only this user may be able to enter `scratch`."""
    weights, table = scratch / "weights", scratch / "cores"
    weights.mkdir()
    # A user who sets the threads gets exactly that many.
    lends_cores = len(workers) > 1 and not machine.gpus and "BATON_THREADS" not in inherited
    for index, worker in enumerate(workers):
        if WEIGHT_SHARERS_VARIABLE in worker.environment:
            worker.environment[WEIGHT_FOLDER_VARIABLE] = str(weights)
        if lends_cores:
            worker.environment[CORE_TABLE_VARIABLE] = f"{index}:{table}"
    with create_core_table(table, machine.cores, [_running_threads(each) for each in workers if lends_cores]):
        yield


def _running_threads(worker: ChildProcess) -> int:
    """Every rank runs the same number, and at least one."""
    return worker.ranks * max(1, int(worker.environment["BATON_THREADS"]) // worker.ranks)
