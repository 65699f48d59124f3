"""The room protocol's messages. A decode worker (the guest) keeps one connection to each prefill worker (the host).

    guest: Hello            host: Welcome, or Refused
    guest: Join             host: WRITEs through the transport, then Committed
    guest: Abort            host: waits for its WRITEs in flight, then Aborted

Unless it hangs up, the host sends one of Committed and Aborted for each Join, and then writes no more to its pages.
"""

from typing import Annotated

from msgspec import Meta, Struct, structs

from baton.core.hashing import chain
from baton.core.job import Failed, HandedOver, Job
from baton.core.layout import KVLayout

ROOM_PROTOCOL = 1
PING_SECONDS = 0.5
HELLO_SECONDS = 10.0
MAX_HELLO_BYTES = 1 << 20  # all that a stranger can make a host read

Index = Annotated[int, Meta(ge=0)]


class Identity(Struct, frozen=True, kw_only=True):
    """What two peers must agree on."""

    protocol: int = ROOM_PROTOCOL
    fingerprint: str
    transport: str
    layout: KVLayout


class Hello(Struct, tag=True, kw_only=True):
    name: str  # of the process, not of its address
    token: str
    identity: Identity
    pool_pages: Index  # in each layer of the guest's pool
    endpoint: bytes  # how the transport reaches that pool


class Welcome(Struct, tag=True):
    """Any answer to Hello also says that nothing is in flight for the guest's earlier connections."""


class Refused(Struct, tag=True):
    reason: str


class Join(Struct, tag=True, kw_only=True):
    ticket: int  # the guest's name for this visit. It is never used twice, so a late answer cannot be misread.
    room: int
    prompt_digest: bytes
    first_page: Index  # the guest has cached the prompt's pages before this one
    pages: list[Index]  # where the rest go
    wait_seconds: float


class Abort(Struct, tag=True):
    ticket: int


class Committed(Struct, tag=True):
    ticket: int
    report: HandedOver


class Aborted(Struct, tag=True):
    ticket: int
    failure: Failed


class WriteFailed(Struct, tag=True):
    """The host will hang up, and cannot say when the bytes of its last WRITE will land."""


class Ping(Struct, tag=True):
    pass


GuestMessage = Join | Abort | Ping
HostMessage = Committed | Aborted | WriteFailed | Ping


def prompt_digest(job: Job) -> bytes:
    """Shows that both halves of a room were given the same tokens."""
    return chain(b"", job.tokens())


def differences(host: Identity, guest: Identity) -> list[str]:
    ours, theirs = (structs.asdict(side) | structs.asdict(side.layout) for side in (host, guest))
    return [
        f"{name} is {value} on prefill and {theirs[name]} on decode"
        for name, value in ours.items()
        if name != "layout" and value != theirs[name]
    ]
