"""The room protocol's messages. A decode worker (the guest) keeps one connection to each prefill worker (the host).

    guest: Hello            host: Welcome, or Refused
    guest: Join             host: WRITEs through the transport, then Committed
    guest: Abort            host: waits for its WRITEs in flight, then Aborted

Unless it hangs up, the host sends one of Committed and Aborted for each Join, and then writes no more to its pages.
"""

from typing import Annotated

from msgspec import Meta, Struct, structs

from baton.protocol.block_hash import hash_blocks
from baton.protocol.job import Failed, Job, KVTransferred
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.protocol.wire import MAX_WAIT_SECONDS

ROOM_PROTOCOL = 2
PING_SECONDS = 0.5  # how often each side's `tick` is called
ACKNOWLEDGE_SECONDS = 2.0  # then a failed room's pages count as quarantined, on either side
HELLO_SECONDS = 5.0
MAX_HELLO_BYTES = 1 << 20  # all that a stranger can make a host read
MAX_MESSAGE_BYTES = 16 << 20  # a Join for millions of pages
MAX_POOL_PAGES = 1 << 24

Index = Annotated[int, Meta(ge=0, le=MAX_POOL_PAGES)]


class PeerIdentity(Struct, frozen=True, kw_only=True):
    """What two peers must agree on."""

    protocol: int = ROOM_PROTOCOL
    fingerprint: str
    transports: tuple[str, ...]  # of which they need one in common
    layout: KVCacheSpec  # of all of a worker's ranks together


class Hello(Struct, tag=True, kw_only=True):
    name: Annotated[str, Meta(max_length=512)]  # no other process has it, whatever its address
    attempt: int = 0  # counts the guest's connections, since an abandoned one's Hello may come late
    token: str
    identity: PeerIdentity
    pool_pages: Index  # in each layer of the guest's pool
    endpoint: bytes  # how the transport reaches that pool
    other_endpoints: list[bytes] = []  # those of its ranks after the first

    @property
    def link(self) -> str:
        """Names this connection for the transport."""
        return f"{self.name} {self.attempt}"


class Welcome(Struct, tag=True):
    """Any answer to Hello also says that nothing is in flight for the guest's earlier connections."""


class Refused(Struct, tag=True):
    reason: str
    lasting: bool = True


class Join(Struct, tag=True, kw_only=True):
    ticket: int  # the guest's name for this visit. It is never used twice, so a late answer cannot be misread.
    room: int
    prompt_digest: Annotated[bytes, Meta(max_length=64)]
    first_page: Index  # the guest has cached the prompt's pages before this one
    pages: list[Index]  # where the rest go
    wait_seconds: Annotated[float, Meta(gt=0, le=MAX_WAIT_SECONDS)]


class Abort(Struct, tag=True):
    ticket: int


class Committed(Struct, tag=True):
    ticket: int
    report: KVTransferred


class Aborted(Struct, tag=True):
    ticket: int
    failure: Failed


class WriteFailed(Struct, tag=True):
    """The host will hang up, and cannot say when the bytes of its last WRITE will land."""


class Ping(Struct, tag=True):
    overdue: bool = False  # the host's WRITE is slow to land, so the network may be holding its bytes back


ReceiverMessage = Join | Abort | Ping
SenderMessage = Committed | Aborted | WriteFailed | Ping


def prompt_digest(job: Job) -> bytes:
    """Shows that both halves of a room were given the same tokens, images and adapter, and the same tokens to score."""
    scoring, tokens = b"" if job.scored_from is None else f"{job.scored_from} {job.logprobs}".encode(), job.tokens()
    return hash_blocks(scoring + job.adapter.encode(), tokens, len(tokens), job.marks())[0]


def differences(host: PeerIdentity, guest: PeerIdentity) -> list[str]:
    ours, theirs = (structs.asdict(side) | structs.asdict(side.layout) for side in (host, guest))
    if set(host.transports).isdisjoint(guest.transports):
        ours["transport"], theirs["transport"] = (" or ".join(side.transports) for side in (host, guest))
    return [
        f"{name} is {value!s:.200} on prefill and {theirs[name]!s:.200} on decode"
        for name, value in ours.items()
        if name not in ("transports", "layout", "rank", "world_size") and value != theirs[name]
    ]
