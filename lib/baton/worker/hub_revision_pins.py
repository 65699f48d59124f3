"""Keeps a worker on the hub commits that its pool has pinned.

A worker loads the commit that the state file names, or else resolves its branch itself. That file may lag, so the
state that a router passes on decides whether the worker serves.
"""

import hashlib
import json
import logging
from pathlib import Path

from msgspec import structs

from baton.config.settings import WorkerSettings
from baton.protocol.admin import PoolState
from baton.protocol.pool_state import is_commit, model_key, read_state
from baton.protocol.wire import AdapterStatus
from baton.utils.errors import BatonError

log = logging.getLogger(__name__)

FILE_LAG_SECONDS = 120  # twice the period in which a kubelet updates a mounted ConfigMap


def origin_of(settings: WorkerSettings) -> str:
    """Stored admin states are found by this digest, so it must not change between releases."""
    named = [settings.model, settings.model_revision, settings.config_overrides]
    named += [settings.quantization] if settings.quantization else []  # A state's fingerprint depends on it.
    return hashlib.sha256(json.dumps(named, sort_keys=True, default=str).encode()).hexdigest()[:16]


def state_in_file(settings: WorkerSettings) -> PoolState:
    try:
        return read_state(Path(settings.state_file)) if settings.state_file else PoolState()
    except BatonError as error:
        log.debug("%s", error)  # Whoever stores the state reports it.
        return PoolState()


def commit_in_file(settings: WorkerSettings) -> str | None:
    """The commit that the state file pins for this worker's model."""
    return state_in_file(settings).commits.get(model_key(origin_of(settings), settings.revision))


def with_pinned_commits(settings: WorkerSettings) -> WorkerSettings:
    """The settings with the commits that the state file pins, in place of their branches."""
    pinned = {
        "model_revision": commit_in_file(settings),
        "draft_model_revision": state_in_file(settings).commits.get(_draft_key(settings)),
    }
    return settings.model_copy(update={name: commit for name, commit in pinned.items() if commit})


def _draft_key(settings: WorkerSettings) -> str:
    return model_key(f"draft:{settings.draft_model}@{settings.draft_model_revision}", settings.revision)


class HubRevisionPins:
    """Compares what a worker has loaded with the state that it was last given. It has no I/O."""

    def __init__(self, settings: WorkerSettings) -> None:
        self.state = PoolState()
        self.adapters: dict[str, AdapterStatus] = {}  # One that is not at the pinned commit counts as still loading.
        self.unpinned: dict[str, str] = {}
        self.overruled_by: str | None = None  # the pool's commit of the model, if the worker has another
        self.confirmed = not settings.state_file  # whether the pool has pinned all that the worker started with
        self._managed = bool(settings.state_file)
        follows_branch = self._managed and not is_commit(settings.model_revision)
        self._key = model_key(origin_of(settings), settings.revision) if follows_branch else None
        self._draft_key = (
            _draft_key(settings) if self._managed and not is_commit(settings.draft_model_revision) else None
        )
        self._compared: tuple[PoolState, dict[str, AdapterStatus]] | None = None

    @property
    def version(self) -> int | None:
        return self.state.version if self._managed else None

    def compare(self, commit: str | None, adapters: dict[str, AdapterStatus], draft_commit: str | None = None) -> None:
        """Call it once the model has loaded, and whenever the state or the adapters may have been replaced.

        A worker with another commit of the draft model than its pool's may serve, since its answers are the same.
        """
        if self._compared and self._compared[0] is self.state and self._compared[1] is adapters:
            return
        self._compared, pinned = (self.state, adapters), self.state.commits
        resolved = dict(each.resolved for each in adapters.values() if each.resolved and self._managed)
        if self._key and commit:
            resolved[self._key] = commit
            self.overruled_by = pinned[self._key] if pinned.get(self._key, commit) != commit else None
        if self._draft_key and draft_commit:
            resolved[self._draft_key] = draft_commit
        self.unpinned = {key: own for key, own in resolved.items() if key not in pinned}
        self.confirmed |= bool(self.state.version) and not self.unpinned
        self.adapters = {name: self._as_offered(each) for name, each in adapters.items()}

    def _as_offered(self, adapter: AdapterStatus) -> AdapterStatus:
        if not adapter.resolved:
            return adapter
        key, commit = adapter.resolved
        matches_pin = self.state.commits.get(key, commit) == commit
        return structs.replace(adapter, resolved=None) if matches_pin else AdapterStatus()
