"""Kubernetes objects as plain JSON, and the labels and names of a pool's own."""

import hashlib
import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from baton.config.spec import API_VERSION, GROUP, KIND, PLURAL, ROLES, PoolSpec
from baton.protocol.wire import WORKER_PROTOCOL

Object = dict[str, Any]

# The API version and plural of each kind. The group matters: the Gateway API has another kind called InferencePool.
RESOURCES = {
    KIND: (API_VERSION, PLURAL),
    "Deployment": ("apps/v1", "deployments"),
    "Service": ("v1", "services"),
    "Secret": ("v1", "secrets"),
    "ConfigMap": ("v1", "configmaps"),
    "PodDisruptionBudget": ("policy/v1", "poddisruptionbudgets"),
    "NetworkPolicy": ("networking.k8s.io/v1", "networkpolicies"),
    "Pod": ("v1", "pods"),
    "Event": ("v1", "events"),
}
COMPONENTS = (*ROLES, "router")
MANAGER = "baton-operator"
POOL_LABEL = f"{GROUP}/pool"
ROLE_LABEL = f"{GROUP}/role"
REVISION_LABEL = f"{GROUP}/revision"
PROVEN_LABEL = f"{GROUP}/proven"  # on a worker Deployment that has had an available pod
PROTOCOL_LABEL = f"{GROUP}/protocol"  # on routers and workers: the worker protocol of the release that made them
TEMPORARY_LABEL = f"{GROUP}/temporary"  # on the routers that serve during an upgrade
TOKEN_ANNOTATION = f"{GROUP}/token-digest"
TEMPLATE_ANNOTATION = f"{GROUP}/template-digest"  # on a worker Deployment: the digest of its first pod template
THIS_PROTOCOL = {PROTOCOL_LABEL: str(WORKER_PROTOCOL)}


class PoolKey(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"Pool {self.name} in {self.namespace}"


class PoolRef(NamedTuple):
    """A pool's identity, and the names of its objects."""

    name: str
    namespace: str
    uid: str

    @classmethod
    def of(cls, body: Object) -> "PoolRef":
        return cls(name_of(body), body["metadata"]["namespace"], body["metadata"]["uid"])

    @property
    def adapters_map(self) -> str:
        return f"{self.name}-live"

    @property
    def token_secret(self) -> str:
        return f"{self.name}-token"

    @property
    def state_map(self) -> str:
        return f"{self.name}-state"

    def admin_secret(self, spec: PoolSpec) -> str:
        return spec.router.admin_key_secret_name or f"{self.name}-admin-key"

    def host(self, service: str) -> str:
        return f"{self.name}-{service}.{self.namespace}.svc"

    def selector(self, role: str) -> dict[str, str]:
        return {POOL_LABEL: self.name, ROLE_LABEL: role}

    def reference(self) -> Object:
        return {"apiVersion": API_VERSION, "kind": KIND, "name": self.name, "uid": self.uid}


Changed = set[str] | None
"""The uids of a pool's objects that have changed since its last reconcile, or None if any may have."""


class ObjectVersion(NamedTuple):
    uid: str
    number: int

    @classmethod
    def of(cls, found: Mapping[str, Any]) -> "ObjectVersion":
        return cls(found["metadata"]["uid"], int(found["metadata"]["resourceVersion"]))


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def timestamp(now: datetime) -> str:
    return now.strftime("%Y-%m-%dT%H:%M:%SZ")


def name_of(found: Object) -> str:
    return str(found["metadata"]["name"])


def display_name(found: Object) -> str:
    return f"{found['kind']} {name_of(found)}"


def role_of(pod: Object) -> str | None:
    return pod["metadata"]["labels"].get(ROLE_LABEL) or None


def is_owned(found: Object, pool: PoolRef) -> bool:
    return any(owner["uid"] == pool.uid for owner in found["metadata"].get("ownerReferences", []))


def is_outdated(pod: Object) -> bool:
    """Whether a router or worker, or its template, is of a release with another worker protocol."""
    return role_of(pod) in COMPONENTS and not THIS_PROTOCOL.items() <= pod["metadata"]["labels"].items()


def is_terminating(found: Object) -> bool:
    return "deletionTimestamp" in found["metadata"]


def condition(found: Object, kind: str) -> Object:
    """The object's condition of this type, or an empty mapping."""
    conditions: list[Object] = found.get("status", {}).get("conditions", [])
    return next((each for each in conditions if each["type"] == kind), {})


def is_finished(pod: Object) -> bool:
    return pod.get("status", {}).get("phase") in ("Failed", "Succeeded")


def merge(ours: Object, theirs: Object) -> Object:
    """Overlay `theirs`. Mappings merge by key, and lists of named items by name. Else theirs wins, and null deletes."""
    merged = ours | {key: _merge_field(key, ours.get(key), value) for key, value in theirs.items()}
    return {key: value for key, value in merged.items() if value is not None}


def _merge_field(field: str, ours: Any, theirs: Any) -> Any:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return merge(ours, theirs)
    # One volume may be mounted twice, but one path may not.
    key = "mountPath" if field == "volumeMounts" else "name"
    if not (_all_have(key, ours) and _all_have(key, theirs)):
        return theirs
    items = {item[key]: item for item in ours}
    for item in theirs:
        base = items.get(item[key], {})
        if field in ("env", "volumes"):  # An item has one source, such as `value` or `valueFrom`, so ours must go.
            base = {name: value for name, value in base.items() if name in item}
        items[item[key]] = merge(base, item)
    return list(items.values())


def _all_have(key: str, items: Any) -> bool:
    return isinstance(items, list) and all(isinstance(item, dict) and isinstance(item.get(key), str) for item in items)


def selects(budget: Object, labels: dict[str, str]) -> bool:
    """Whether a disruption budget's label selector matches these labels."""
    selector = budget["spec"].get("selector")
    if selector is None:  # whereas an empty one selects every pod
        return False
    expressions = (_matches(each, labels) for each in selector.get("matchExpressions", []))
    return selector.get("matchLabels", {}).items() <= labels.items() and all(expressions)


def _matches(expression: Object, labels: dict[str, str]) -> bool:
    key, operator = expression["key"], expression["operator"]
    found = labels.get(key) in expression["values"] if operator in ("In", "NotIn") else key in labels
    return found == (operator in ("In", "Exists"))
