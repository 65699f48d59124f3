"""What a worker has cached, as its front knows it, and what each router has yet to hear of that."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from baton.protocol.wire import KVCacheEvents

KEYS_PER_STATUS = 1 << 15  # so that a snapshot holds up neither a link nor its router


class CacheSubscription:
    def __init__(self, keys: dict[int, bool]) -> None:
        self._keys = keys
        self.start_over()

    def start_over(self) -> None:
        self._anew, self._untold = True, self._keys.copy()

    @property
    def has_news(self) -> bool:
        return self._anew or bool(self._untold)

    def note(self, changes: dict[int, bool]) -> None:
        self._untold |= changes
        if len(self._untold) > 2 * len(self._keys) + KEYS_PER_STATUS:  # its router has stopped reading
            self.start_over()

    def take(self) -> KVCacheEvents | None:
        if not self.has_news:
            return None
        news, self._anew = KVCacheEvents(self._anew), False
        for key in list(islice(self._untold, KEYS_PER_STATUS)):
            (news.stored if self._untold.pop(key) else news.evicted).append(key)
        return news


class CacheMirror:
    def __init__(self) -> None:
        self._keys: dict[int, bool] = {}  # all True, and each page after those before it
        self._feeds: set[CacheSubscription] = set()

    def apply(self, changes: dict[int, bool]) -> None:
        for key, present in changes.items():
            if present:
                self._keys[key] = True
            else:
                self._keys.pop(key, None)
        for feed in self._feeds:
            feed.note(changes)

    @contextmanager
    def feed(self) -> Iterator[CacheSubscription]:
        self._feeds.add(feed := CacheSubscription(self._keys))
        try:
            yield feed
        finally:
            self._feeds.remove(feed)
