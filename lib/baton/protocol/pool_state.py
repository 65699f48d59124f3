"""Merges and serializes a pool's stored state. The operator stores it in a ConfigMap, and `baton up` in a file.

A router proposes additions. The process that stores the state merges them and sends the result to every router, and
routers forward it to workers.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from baton.config.spec import MAX_ADAPTERS, AdapterSpec
from baton.protocol.admin import PoolState
from baton.utils.errors import BatonError

STATE_PATH = "/internal/state"  # a router's WebSocket for the operator: it receives states and sends proposals
MAX_STATE_BYTES = 1 << 20  # as for a ConfigMap
MAX_MODELS = 64  # the most admin states, and the most pinned commits, that are kept. The oldest are dropped.

_MODEL, _ADAPTER = "model:", "adapter:"
_Value = TypeVar("_Value")


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision))


def model_key(origin: str, pool_revision: str) -> str:
    return f"{_MODEL}{origin}:{pool_revision}"


def adapter_key(adapter: AdapterSpec) -> str:
    return f"{_ADAPTER}{adapter.source}@{adapter.revision}"


def merge(stored: PoolState, proposed: PoolState) -> PoolState:
    """Keep each origin's latest admin state and each key's first commit. Return `stored` itself if nothing changes."""
    later = {
        origin: state
        for origin, state in proposed.admin.items()
        if state.generation > (stored.admin[origin].generation if origin in stored.admin else 0)
    }
    new = {key: commit for key, commit in proposed.commits.items() if key not in stored.commits}
    if not later and not new and stored.version >= max(proposed.version, 1):
        return stored
    admin = {origin: state for origin, state in stored.admin.items() if origin not in later} | later
    commits = stored.commits | new
    return PoolState(
        version=max(stored.version, proposed.version) + 1,
        admin=_newest(admin, MAX_MODELS),
        commits=_newest(commits, MAX_MODELS, _MODEL) | _newest(commits, 2 * MAX_ADAPTERS, _ADAPTER),
    )


def prune_adapter_commits(state: PoolState, adapters: list[AdapterSpec]) -> PoolState:
    """Drop the pinned commits of adapters that are not listed, so that one which is added back is resolved again."""
    listed = set(map(adapter_key, adapters))
    commits = {key: commit for key, commit in state.commits.items() if key in listed or key.startswith(_MODEL)}
    return msgspec.structs.replace(state, commits=commits)


def pinned_adapters(adapters: list[AdapterSpec], commits: Mapping[str, str]) -> list[AdapterSpec]:
    """Return the list with each pinned commit in place of its branch or tag."""
    return [
        each.model_copy(update={"revision": commit}) if (commit := commits.get(adapter_key(each))) else each
        for each in adapters
    ]


def encode(state: PoolState) -> str:
    return msgspec.json.encode(state).decode()


def decode(text: str | bytes, place: object) -> PoolState:
    try:
        return msgspec.json.decode(text, type=PoolState)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BatonError(f"{place} does not hold a pool's state: {error}") from None


def read_state(path: Path) -> PoolState:
    """A missing file is an empty state."""
    try:
        if not path.exists():
            return PoolState()
        if not path.is_file() or path.stat().st_size > MAX_STATE_BYTES:
            raise BatonError(f"{path} is not a file of at most {MAX_STATE_BYTES >> 20} MiB")
        return decode(path.read_bytes(), path)
    except OSError as error:
        raise BatonError(f"Cannot read {path}: {error.strerror}") from None


def _newest(entries: dict[str, _Value], count: int, prefix: str = "") -> dict[str, _Value]:
    return dict([each for each in entries.items() if each[0].startswith(prefix)][-count:])
