"""From a pool's spec to its processes' settings. The operator and `baton up` both start servers this way."""

import json
from typing import Any

from baton.core.spec import PoolSpec, Role

_MODEL_SETTINGS = {"source": "model", "revision": "model_revision", "name": "model_name"}


def worker_environment(spec: PoolSpec, role: Role) -> dict[str, str]:
    """Only what the user set, so that a release that changes a default restarts no pool."""
    model = spec.model.model_dump(exclude_unset=True, exclude={"secret_name", "cache_claim_name"})
    settings = {_MODEL_SETTINGS.get(name, name): value for name, value in model.items()}
    settings |= spec.kv_cache.model_dump(exclude_unset=True)
    settings |= spec.workers(role).engine.model_dump(exclude_unset=True)
    transfer = spec.transfer.model_dump(exclude_unset=True)
    settings |= {"transport": transfer.get("transport"), "transfer_backend": transfer.get("backend")}
    return _variables(settings)


def router_environment(spec: PoolSpec, prefill: list[str], decode: list[str]) -> dict[str, str]:
    """A router that is given no prefill address serves a colocated pool."""
    addresses = {"prefill": ",".join(prefill) if spec.prefill.most_replicas else None, "decode": ",".join(decode)}
    return _variables(spec.routing.model_dump(exclude_unset=True) | spec.targets.model_dump() | addresses)


def _variables(settings: dict[str, Any]) -> dict[str, str]:
    return {
        f"BATON_{name.upper()}": value if isinstance(value, str) else json.dumps(value, sort_keys=True)
        for name, value in settings.items()
        if value is not None
    }
