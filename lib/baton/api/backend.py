"""The one interface that the API is written against. The router implements it with a pair, a worker with its engine."""

from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Protocol

from baton.core.job import Admitted, Job, Tokens

if TYPE_CHECKING:
    from baton.api.model import ServedModel


class Backend(Protocol):
    def ready(self) -> bool:
        """Whether a job could be served now."""

    async def model(self) -> "ServedModel":
        """The model that new requests get. It may wait for one, and raises RequestError if none comes."""

    def generate(self, job: Job) -> AsyncGenerator[Admitted | Tokens, None]:
        """Yield Admitted, then Tokens until one has `finish`, or raise RequestError. Closing it cancels the job."""
