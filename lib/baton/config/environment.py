"""Turns a pool's spec into the environment variables of its processes, for both the operator and `baton up`."""

import json
from typing import Any

from baton.config.spec import PoolSpec, Role

REDIS_PASSWORD = "REDIS_PASSWORD"
OWN_REDIS_PASSWORD = "BATON_REDIS_PASSWORD"  # of a Redis that Baton starts. It is never sent to a model's source.
_OTHER_REDIS_BYTES = 512 << 20  # for the queue and sessions

_MODEL_SETTINGS = {"source": "model", "revision": "model_revision", "name": "model_name"}


def worker_environment(spec: PoolSpec, role: Role) -> dict[str, str]:
    """Include only the fields that the user set, so that a release that changes a default restarts no pool."""
    model = spec.model.model_dump(exclude_unset=True, exclude={"secret_name", "cache_claim_name", "adapters"})
    settings = {_MODEL_SETTINGS.get(name, name): value for name, value in model.items()}
    cache = spec.kv_cache.model_dump(exclude_unset=True, exclude={"scope"})
    settings |= {name if name == "page_size" else f"kv_{name}": value for name, value in cache.items()}
    settings["redis_url"] = spec.redis.url if spec.kv_cache.shared else None
    settings |= spec.workers(role).engine.model_dump(exclude_unset=True)
    transfer = spec.transfer.model_dump(exclude_unset=True)
    settings |= {"transport": transfer.get("transport"), "transfer_backend": transfer.get("backend")}
    return _variables(settings)


def router_environment(spec: PoolSpec, prefill: list[str], decode: list[str]) -> dict[str, str]:
    """A router that is given no prefill address serves a colocated pool."""
    addresses = {"prefill": ",".join(prefill) if spec.prefill.replica_limit else None, "decode": ",".join(decode)}
    settings = spec.routing.model_dump(exclude_unset=True) | spec.targets.model_dump() | {"redis_url": spec.redis.url}
    lists = {"media_hosts": spec.router.media_hosts, "allowed_origins": spec.router.allowed_origins}
    settings |= {name: ",".join(values) or None for name, values in lists.items()}
    settings["kv_scope"] = spec.kv_cache.model_dump(exclude_unset=True).get("scope")
    return _variables(settings | addresses)


def redis_environment(spec: PoolSpec, pool_name: str, own_url: str) -> dict[str, str]:
    """The variables that every client of the pool's Redis needs, apart from the password."""
    return _variables({"pool_name": pool_name, "redis_url": spec.redis.url or own_url})


def redis_bytes(spec: PoolSpec) -> int:
    """The memory of a Redis that Baton starts. KV may take three quarters, and the allocator rounds values up."""
    return spec.kv_cache.shared * spec.kv_cache.shared_size * 5 // 3 + _OTHER_REDIS_BYTES


def redis_options(spec: PoolSpec) -> dict[str, str]:
    """The redis-server options of a Redis that Baton starts. It persists to disk only if it holds the shared queue."""
    durable = "yes" if spec.routing.shared_queue else "no"
    return {"maxmemory": str(redis_bytes(spec)), "maxmemory-policy": "noeviction", "appendonly": durable, "save": ""}


def _variables(settings: dict[str, Any]) -> dict[str, str]:
    return {
        f"BATON_{name.upper()}": value if isinstance(value, str) else json.dumps(value, sort_keys=True)
        for name, value in settings.items()
        if value is not None
    }
