"""The frontend's copy of the prefix cache's keys, and the KV cache events that each router has not been sent yet."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from baton.protocol.wire import KVCacheEvents

KEYS_PER_STATUS = 1 << 15  # so that a snapshot holds up neither a link nor its router


class CacheSubscription:
    def __init__(self, keys: dict[int, bool]) -> None:
        self._keys = keys
        self.restart_with_snapshot()

    def restart_with_snapshot(self) -> None:
        self._is_snapshot, self._unsent = True, self._keys.copy()

    @property
    def has_events(self) -> bool:
        return self._is_snapshot or bool(self._unsent)

    def add(self, changes: dict[int, bool]) -> None:
        self._unsent |= changes
        if len(self._unsent) > 2 * len(self._keys) + KEYS_PER_STATUS:  # its router has stopped reading
            self.restart_with_snapshot()

    def take(self) -> KVCacheEvents | None:
        if not self.has_events:
            return None
        events, self._is_snapshot = KVCacheEvents(self._is_snapshot), False
        for key in list(islice(self._unsent, KEYS_PER_STATUS)):
            (events.stored if self._unsent.pop(key) else events.evicted).append(key)
        return events


class CacheMirror:
    def __init__(self) -> None:
        self._keys: dict[int, bool] = {}  # All are True. A page comes after the pages of its prefix.
        self._subscriptions: set[CacheSubscription] = set()

    def apply(self, changes: dict[int, bool]) -> None:
        for key, present in changes.items():
            if present:
                self._keys[key] = True
            else:
                self._keys.pop(key, None)
        for subscription in self._subscriptions:
            subscription.add(changes)

    @contextmanager
    def subscribe(self) -> Iterator[CacheSubscription]:
        self._subscriptions.add(subscription := CacheSubscription(self._keys))
        try:
            yield subscription
        finally:
            self._subscriptions.remove(subscription)
