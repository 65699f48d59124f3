"""Profiles a pool's workers, each in a process with the settings and the share of this machine that it would have."""

import os
import re
import subprocess
import sys

import msgspec
from msgspec.structs import replace

from baton.config.environment import worker_environment
from baton.config.spec import ROLES, PoolSpec, Role
from baton.store.weights.source import download
from baton.utils.cgroups import cpu_limit, memory_limit
from baton.utils.errors import BatonError
from baton.utils.parsing import parse_bytes
from baton_cli.check import require_servable
from baton_cli.local.parent_watch import scratch_folder
from baton_cli.local.workers import ucx_on_loopback
from baton_cli.profiling.calibration import calibrate
from baton_sim.planner.profile import PROFILE_VERSION, Profile, WorkerProfile, settings_of, size_of
from baton_sim.planner.replay import PoolLayout

MAX_CALIBRATION_WORKERS = 8  # workers that are measured side by side
# Of the user's variables, only those that choose how a worker computes apply. The manifest says the rest.
_KEPT_SETTINGS = "BATON_THREADS", "BATON_MEMORY_BYTES", "BATON_KERNELS", "BATON_CPU_LEVEL"


def measure(spec: PoolSpec) -> Profile:
    shares = {role: share_of(spec, role) for role in ROLES}
    online = {"HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "")}
    checked = shares["decode"] | online | worker_environment(spec, "decode")
    download(spec.model.source, spec.model.revision, lambda _: require_servable(checked))
    decode = _time_steps(spec, "decode", shares["decode"])
    alike = size_of(spec, "prefill") == size_of(spec, "decode")
    prefill = None if alike else _time_steps(spec, "prefill", shares["prefill"])
    profile = Profile(version=PROFILE_VERSION, settings=settings_of(spec), decode=decode, prefill=prefill)
    if decode.gpus:
        return profile
    replicas = spec.prefill.local_replicas + spec.decode.local_replicas
    workers = max(1, min(replicas, int(cpu_limit()) // decode.cores, MAX_CALIBRATION_WORKERS))
    print("Timing a colocated pool under load", file=sys.stderr)
    slowdown = calibrate(spec, profile, PoolLayout(0, workers), shares["decode"])
    decode, prefill = (replace(each, slowdown=slowdown) for each in (decode, prefill or decode))
    if alike and workers > 1:  # A prefill worker also sends what it computes.
        print("Timing a split pool under load", file=sys.stderr)
        split = PoolLayout(workers // 2, workers - workers // 2, "always")
        prefill = replace(prefill, slowdown=calibrate(spec, profile, split, shares["decode"]))
    return replace(profile, decode=decode, prefill=None if prefill == decode else prefill)


def share_of(spec: PoolSpec, role: Role) -> dict[str, str]:
    """A worker's environment, with the cores and memory of its `resources`, or else an equal share of the machine."""
    size, ranks = size_of(spec, role), spec.workers(role).engine.tensor_parallel
    all_ranks = sum(each.local_replicas * each.engine.tensor_parallel for each in map(spec.workers, ROLES))
    share = {"BATON_THREADS": str(max(1, int(cpu_limit()) // max(ranks, all_ranks)) * ranks)}
    if limit := memory_limit():
        share["BATON_MEMORY_BYTES"] = str(limit // max(ranks, all_ranks) * ranks)
    share |= {name: it for name, it in os.environ.items() if name in _KEPT_SETTINGS or not name.startswith("BATON_")}
    if cores := size["resources.cpu"]:
        if not (found := re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?)(m?)", cores)):
            raise BatonError(f"spec.{role}.resources: cpu must be a number of cores, such as 4 or 1500m")
        share["BATON_THREADS"] = str(max(1, int(float(found[1]) / (1000 if found[2] else 1))))
    if memory := size["resources.memory"]:
        try:
            share["BATON_MEMORY_BYTES"] = str(parse_bytes(memory))
        except ValueError as error:
            raise BatonError(f"spec.{role}.resources: memory {error}") from None
    return share | {"HF_HUB_OFFLINE": "1"}


def _time_steps(spec: PoolSpec, role: Role, share: dict[str, str]) -> WorkerProfile:
    environment = {"OMP_WAIT_POLICY": "PASSIVE"} | ucx_on_loopback(spec) | share | worker_environment(spec, role)
    environment.pop("BATON_MAX_BATCH_TOKENS", None)  # which the plan chooses
    print(f"Timing the steps of a {role} worker", file=sys.stderr)
    with scratch_folder() as folder:
        answer = folder / "answer.json"
        command = [sys.executable, "-P", "-m", "baton_cli.profiling.step_timer", str(answer)]
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        if not answer.exists():
            raise BatonError(f"The {role} worker ended with status {done.returncode} while it was measured")
        found: WorkerProfile | str = msgspec.json.decode(answer.read_bytes(), type=WorkerProfile | str)
    if isinstance(found, str):
        raise BatonError(f"Cannot measure a {role} worker: {found}")
    return found
