"""Kubernetes objects as plain JSON, and the words that mark ours."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from baton.config.spec import GROUP, ROLES
from baton.protocol.wire import WORKER_PROTOCOL

Object = dict[str, Any]

COMPONENTS = (*ROLES, "router")  # that every pool has
MANAGER = "baton-operator"
POOL_LABEL = f"{GROUP}/pool"
ROLE_LABEL = f"{GROUP}/role"
REVISION_LABEL = f"{GROUP}/revision"
PROVEN_LABEL = f"{GROUP}/proven"  # on a worker Deployment that has had an available pod
PROTOCOL_LABEL = f"{GROUP}/protocol"  # on routers and workers: the worker protocol of the release that made them
TEMPORARY_LABEL = f"{GROUP}/temporary"  # on the routers that serve during an upgrade
TOKEN_ANNOTATION = f"{GROUP}/token-digest"
TEMPLATE_ANNOTATION = f"{GROUP}/template-digest"  # on a worker Deployment: of the pods that it was made with
THIS_PROTOCOL = {PROTOCOL_LABEL: str(WORKER_PROTOCOL)}


class PoolKey(NamedTuple):
    """Of a pool."""

    namespace: str
    name: str


Changed = set[str] | None
"""The uids of a pool's objects that have changed since its last pass, or None if any may have."""


class ObjectVersion(NamedTuple):
    uid: str
    number: int

    @classmethod
    def of(cls, found: Mapping[str, Any]) -> "ObjectVersion":
        return cls(found["metadata"]["uid"], int(found["metadata"]["resourceVersion"]))


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def title(found: Object) -> str:
    return f"{found['kind']} {found['metadata']['name']}"


def is_owned(found: Object, pool: Object) -> bool:
    return any(owner["uid"] == pool["metadata"]["uid"] for owner in found["metadata"].get("ownerReferences", []))


def is_outdated(pod: Object) -> bool:
    """Whether a router or worker, or its template, is of a release with another worker protocol."""
    labels = pod["metadata"]["labels"]
    return labels.get(ROLE_LABEL) in COMPONENTS and not THIS_PROTOCOL.items() <= labels.items()


def is_going(found: Object) -> bool:
    return "deletionTimestamp" in found["metadata"]


def condition(found: Object, kind: str) -> Object:
    """Empty when the object has no such condition."""
    conditions: list[Object] = found.get("status", {}).get("conditions", [])
    return next((each for each in conditions if each["type"] == kind), {})


def has_ended(pod: Object) -> bool:
    return pod.get("status", {}).get("phase") in ("Failed", "Succeeded")


# Laying a user's pod template over ours.

# An item of these lists has one source, such as `value` or `valueFrom`, so ours must not linger beside theirs.
_ONE_SOURCE = {"env", "volumes"}


def merge(ours: Any, theirs: Any, field: str = "") -> Any:
    """Mappings merge by key, and lists of named items by name. Otherwise theirs wins, and a null removes ours."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        merged = ours | {key: merge(ours.get(key), value, key) for key, value in theirs.items()}
        return {key: value for key, value in merged.items() if value is not None}
    # One volume may be mounted twice, but one path may not.
    key = "mountPath" if field == "volumeMounts" else "name"
    if not (_all_have(key, ours) and _all_have(key, theirs)):
        return theirs
    items = {item[key]: item for item in ours}
    for item in theirs:
        base = items.get(item[key], {})
        if field in _ONE_SOURCE:
            base = {name: value for name, value in base.items() if name in item}
        items[item[key]] = merge(base, item)
    return list(items.values())


def _all_have(key: str, items: Any) -> bool:
    return isinstance(items, list) and all(isinstance(item, dict) and isinstance(item.get(key), str) for item in items)


# Whether a disruption budget of the user's own covers some pods. A pod under two budgets can never be evicted.


def covers(budget: Object, labels: dict[str, str]) -> bool:
    selector = budget["spec"].get("selector")
    if selector is None:  # whereas an empty one selects every pod
        return False
    expressions = selector.get("matchExpressions", [])
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        _holds(each, labels) for each in expressions
    )


def _holds(expression: Object, labels: dict[str, str]) -> bool:
    key, operator = expression["key"], expression["operator"]
    found = labels.get(key) in expression["values"] if operator in ("In", "NotIn") else key in labels
    return found == (operator in ("In", "Exists"))
