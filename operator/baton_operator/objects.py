"""Kubernetes objects as plain JSON, and the words that mark ours."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from baton.core.spec import GROUP, ROLES
from baton.core.wire import WORKER_PROTOCOL

Object = dict[str, Any]

PARTS = (*ROLES, "router")  # that every pool has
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


class Key(NamedTuple):
    """Of a pool."""

    namespace: str
    name: str


Changed = set[str] | None
"""The uids of a pool's objects that have changed since its last pass, or None if any may have."""


class Version(NamedTuple):
    uid: str
    number: int

    @classmethod
    def of(cls, found: Mapping[str, Any]) -> "Version":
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
    return labels.get(ROLE_LABEL) in PARTS and not THIS_PROTOCOL.items() <= labels.items()


def is_going(found: Object) -> bool:
    return "deletionTimestamp" in found["metadata"]


def condition(found: Object, kind: str) -> Object:
    """Empty when the object has no such condition."""
    conditions: list[Object] = found.get("status", {}).get("conditions", [])
    return next((each for each in conditions if each["type"] == kind), {})


def has_ended(pod: Object) -> bool:
    return pod.get("status", {}).get("phase") in ("Failed", "Succeeded")
