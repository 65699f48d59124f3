"""Decides which workers `baton up` runs, and how the machine's cores, memory and GPUs are divided among them."""

from collections.abc import Mapping
from dataclasses import dataclass

from baton.config.environment import worker_environment
from baton.config.spec import ROLES, PoolSpec
from baton.utils.errors import BatonError
from baton.utils.weight_folder import WEIGHT_SHARERS_VARIABLE
from baton_cli.local.supervisor import ChildProcess

MAX_LOCAL_WORKERS = 64


@dataclass(frozen=True)
class Machine:
    cores: int
    memory_limit: int | None  # of the container, less what the router and the supervisor need
    gpus: list[str]
    shares_weights: bool = False  # Its workers can map one copy of the weights.


def plan_workers(spec: PoolSpec, machine: Machine, inherited: Mapping[str, str]) -> list[ChildProcess]:
    """The manifest wins over the user's variables, and those win over a worker's share of the processor and memory."""
    if not spec.decode.replica_limit:
        raise BatonError("spec.decode.replicas: a pool needs a decode worker to answer")
    # Decode comes first, so that it gets a core that is left over.
    slots = [(role, index) for role in reversed(ROLES) for index in range(spec.workers(role).local_replicas)]
    if len(slots) > MAX_LOCAL_WORKERS:
        raise BatonError(f"replicas: {len(slots)} workers are more than the {MAX_LOCAL_WORKERS} that `baton up` runs")
    sizes = [spec.workers(role).engine.tensor_parallel for role, _ in slots]
    if 0 < len(machine.gpus) < max(sizes):
        raise BatonError(f"engine.tensorParallel: a worker needs {max(sizes)} GPUs, and there are {len(machine.gpus)}")
    if 0 < len(machine.gpus) < sum(sizes) and not all(spec.workers(role).engine.kv_cache_tokens for role, _ in slots):
        raise BatonError(
            f"{len(slots)} workers would share {len(machine.gpus)} GPUs, and the first would fill its GPU with KV. "
            "Set engine.kvCacheTokens for each role, or use `baton serve`."
        )
    workers = []
    for slot, (role, index) in enumerate(slots):
        ranks = range(sum(sizes[:slot]), sum(sizes[: slot + 1]))
        environment = {**_share(machine, ranks, sum(sizes)), **inherited, **worker_environment(spec, role)}
        environment = ucx_on_loopback(spec) | environment
        if machine.gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(machine.gpus[rank % len(machine.gpus)] for rank in ranks)
        if machine.shares_weights and (sharers := sizes.count(len(ranks))) > 1:  # Other sizes have other shards.
            environment[WEIGHT_SHARERS_VARIABLE] = str(sharers)
        workers.append(ChildProcess(f"{role}-{index}", role, environment, ranks=len(ranks)))
    return workers


def cluster_only_fields(spec: PoolSpec) -> list[str]:
    """The fields that the user set, and that apply only on Kubernetes."""
    fields: dict[str, object] = {
        "image": spec.image,
        "model.secretName": spec.model.secret_name,
        "model.cacheClaimName": spec.model.cache_claim_name,
        "redis.secretName": spec.redis.secret_name,
        "router.adminKeySecretName": spec.router.admin_key_secret_name,
        "router.replicas": "replicas" in spec.router.model_fields_set and spec.router.replicas != 1,
        "prefill.maxReplicas": spec.prefill.max_replicas,
        "decode.maxReplicas": spec.decode.max_replicas,
        "rollout.maxSurge": spec.rollout.model_fields_set,
    }
    for name in ("prefill", "decode", "router", "redis"):
        pods = getattr(spec, name)
        fields |= {f"{name}.resources": pods.resources, f"{name}.template": pods.template}
    return [f"spec.{path}" for path, value in fields.items() if value]


def ucx_on_loopback(spec: PoolSpec) -> dict[str, str]:
    """Keep UCX's TCP off the network. Naming a device turns the others off, so this is not for RDMA."""
    return {} if spec.transfer.transport == "rdma" else {"UCX_NET_DEVICES": "lo"}


def _share(machine: Machine, ranks: range, all_ranks: int) -> dict[str, str]:
    threads = sum(machine.cores // all_ranks + (rank < machine.cores % all_ranks) for rank in ranks)
    share = {"BATON_THREADS": str(max(1, threads))}
    if machine.memory_limit:
        share["BATON_MEMORY_BYTES"] = str(max(1, machine.memory_limit // all_ranks * len(ranks)))
    return share
