"""The routers that have a link to a worker. Before it gives up its weights, each must have finished its streams."""

from collections.abc import Iterator
from contextlib import contextmanager


class RouterLinks:
    def __init__(self) -> None:
        self._drained: dict[object, int] = {}  # by link: the latest generation that its router has drained for

    def __bool__(self) -> bool:
        return bool(self._drained)

    @contextmanager
    def linked(self, link: object) -> Iterator[None]:
        self._drained[link] = -1
        try:
            yield
        finally:
            del self._drained[link]

    def drained(self, link: object, generation: int) -> None:
        self._drained[link] = generation

    def have_drained(self, generation: int) -> bool:
        return all(each >= generation for each in self._drained.values())
