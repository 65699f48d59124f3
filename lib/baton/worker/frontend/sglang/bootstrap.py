"""The rooms that SGLang's router names in a request, and which job takes which. Both workers compute the same."""

from typing import Annotated, Any

from pydantic import Field

from baton.api.errors import invalid
from baton.api.input.sampling_options import RequestModel
from baton.api.output.processor import MAX_CONCURRENT_CHOICES
from baton.api.sglang.protocol import one_or_list
from baton.config.settings import BOOTSTRAP_PORT
from baton.protocol.job import Job
from baton.protocol.wire import JobDispatch

_ROOMS = 2**63
_Host = Annotated[str, Field(max_length=255, pattern=r"^[A-Za-z0-9_.:%\[\]-]+$")]
_Port = Annotated[int, Field(ge=1, le=65535)]
_Room = Annotated[int, Field(ge=0, lt=_ROOMS)]


class BootstrapFields(RequestModel):
    bootstrap_host: Annotated[Any, one_or_list(_Host, allow_absent=False)]
    bootstrap_port: Annotated[Any, one_or_list(_Port)] = None
    bootstrap_room: Annotated[Any, one_or_list(_Room, allow_absent=False)]

    def rooms(self, prompts: int) -> list[int]:
        """One room stands for a run of them, as in SGLang."""
        room = self.bootstrap_room
        return room if isinstance(room, list) else [(room + number) % _ROOMS for number in range(prompts)]

    def dispatches(self, jobs: list[Job], wait_seconds: float) -> list[JobDispatch]:
        """A prompt crosses once, however many choices it has. If each choice has a room, the extra ones stay unused."""
        choices, rooms = sum(len(job.choices) for job in jobs), self.rooms(len(jobs))
        # The router reads nothing from decode until every room has closed, so decode must hold no job back.
        if len(jobs) * max(len(job.choices) for job in jobs) > MAX_CONCURRENT_CHOICES:
            raise invalid("bootstrap_room", f"a request with rooms may have at most {MAX_CONCURRENT_CHOICES} choices")
        for name, value in self:
            if isinstance(value, list) and len(value) not in (len(jobs), choices):
                raise invalid(name, "a list needs one entry for each prompt, or for each choice")
        if len(set(rooms)) < len(rooms):
            raise invalid("bootstrap_room", "it names a room twice")
        dispatches = [JobDispatch(job=job, wait_seconds=wait_seconds) for job in jobs]
        for number, dispatch in enumerate(dispatches):
            if _has_kv_to_send(dispatch.job):
                dispatch.bootstrap_host = _entry(self.bootstrap_host, number).strip("[]")
                dispatch.bootstrap_port = _entry(self.bootstrap_port, number) or BOOTSTRAP_PORT
                dispatch.bootstrap_room = rooms[number]
        return dispatches


def _has_kv_to_send(job: Job) -> bool:
    """Decode runs a prompt's last token itself, and a job that asks for nothing reaches no engine."""
    return len(job.prompt) > 1 and (job.max_tokens > 0 or job.scored_from is not None)


def _entry(value: Any, number: int) -> Any:
    return value[number] if isinstance(value, list) else value
