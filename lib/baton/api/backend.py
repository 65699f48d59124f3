"""The one interface that the API layer calls. A router implements it with its workers, and a worker with its engine."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from baton.protocol.job import Job, Output
from baton.utils.queue_time import QueueTimeTracker

if TYPE_CHECKING:
    from baton.api.model import ServedModel


class Backend(Protocol):
    def ready(self) -> bool:
        """Whether a job could be served now."""

    async def model(self, name: str | None = None, metadata_only: bool = False) -> "ServedModel":
        """Return the model for a new request, which names `name`. It may wait, and may raise RequestError.

        With `metadata_only` nothing will be generated, so a sleeping pool returns its last model and stays asleep.
        """

    def generate(self, job: Job, arrival: QueueTimeTracker, /) -> AsyncGenerator[Output, None]:
        """Yield Admitted, then Tokens until every choice has ended, or raise RequestError. Closing it cancels the job.

        `arrival` uses `time.monotonic`. The backend records tokens in `job` as they come, which may be before it
        yields them. To stop one choice, call `job.end`. A few more of its tokens may still follow.
        """


@dataclass
class WrappedBackend:
    """Another backend, with its `generate` replaced."""

    _backend: Backend
    generate: Callable[[Job, QueueTimeTracker], AsyncGenerator[Output, None]]

    def ready(self) -> bool:
        return self._backend.ready()

    async def model(self, name: str | None = None, metadata_only: bool = False) -> "ServedModel":
        return await self._backend.model(name, metadata_only)
