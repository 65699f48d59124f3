"""The one interface that the API is written against. The router implements it with a pair, a worker with its engine."""

from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Protocol

from baton.protocol.job import Job, Output
from baton.utils.arrival import Arrival

if TYPE_CHECKING:
    from baton.api.model import ServedModel


class Backend(Protocol):
    def ready(self) -> bool:
        """Whether a job could be served now."""

    async def model(self, name: str | None = None, or_last: bool = False) -> "ServedModel":
        """The model for a new request, of that name if there is one. It may wait, and then raise RequestError.

        With `or_last` nothing will be generated, so a pool that sleeps is not woken.
        """

    def generate(self, job: Job, arrival: Arrival) -> AsyncGenerator[Output, None]:
        """Yield Admitted, then Tokens until each choice has ended, or raise RequestError. Closing it cancels the job.

        `arrival` goes by `time.monotonic`. The back end writes tokens into `job` as they come, which may be before it
        yields them. To stop one choice, call `job.end`: a few of its tokens may still follow.
        """


class WrappedBackend:
    """Another back end, whose jobs a subclass runs in a way of its own."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def ready(self) -> bool:
        return self._backend.ready()

    async def model(self, name: str | None = None, or_last: bool = False) -> "ServedModel":
        return await self._backend.model(name, or_last)
