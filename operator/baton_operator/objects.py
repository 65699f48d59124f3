"""Kubernetes objects as plain JSON, and the words that mark ours."""

import hashlib
import json
from typing import Any

from baton.core.spec import GROUP

Object = dict[str, Any]

MANAGER = "baton-operator"
POOL_LABEL = f"{GROUP}/pool"
ROLE_LABEL = f"{GROUP}/role"
REVISION_LABEL = f"{GROUP}/revision"
TOKEN_ANNOTATION = f"{GROUP}/token-digest"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def title(found: Object) -> str:
    return f"{found['kind']} {found['metadata']['name']}"


def is_owned(found: Object, pool: Object) -> bool:
    return any(owner["uid"] == pool["metadata"]["uid"] for owner in found["metadata"].get("ownerReferences", []))


def is_going(found: Object) -> bool:
    return "deletionTimestamp" in found["metadata"]


def condition(found: Object, kind: str) -> Object:
    """Empty when the object has no such condition."""
    conditions: list[Object] = found.get("status", {}).get("conditions", [])
    return next((each for each in conditions if each["type"] == kind), {})
