"""The room protocol's messages. Decode (the receiver) keeps one connection to each prefill worker (the sender).

    receiver: Hello         sender: Welcome, or Refused
    receiver: Join          sender: WRITEs through the transport, then Committed
    receiver: Abort         sender: waits for its WRITEs in flight, then Aborted

Unless it disconnects, the sender answers each Join with Committed or Aborted, and then writes no more to its pages.
"""

from typing import Annotated

from msgspec import Meta, Struct, structs

from baton.protocol.block_hash import hash_blocks
from baton.protocol.job import Failed, Job, KVTransferred
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.protocol.wire import MAX_WAIT_SECONDS

ROOM_PROTOCOL = 3
PING_SECONDS = 0.5  # how often each side's `tick` is called
ACKNOWLEDGE_SECONDS = 2.0  # then a failed room's pages count as quarantined, on either side
HELLO_SECONDS = 5.0
MAX_HELLO_BYTES = 1 << 20  # all that an unauthenticated peer can make a sender read
MAX_MESSAGE_BYTES = 16 << 20  # a Join for millions of pages
MAX_POOL_PAGES = 1 << 24

Index = Annotated[int, Meta(ge=0, le=MAX_POOL_PAGES)]


class PeerIdentity(Struct, frozen=True, kw_only=True):
    """What two peers must agree on."""

    protocol: int = ROOM_PROTOCOL
    fingerprint: str
    transports: tuple[str, ...]  # of which they need one in common
    kv_spec: KVCacheSpec  # of all of a worker's ranks together


class Hello(Struct, tag=True, kw_only=True):
    name: Annotated[str, Meta(max_length=512)]  # no other process has it, whatever its address
    attempt: int = 0  # counts the receiver's connections, since an abandoned one's Hello may come late
    token: str
    identity: PeerIdentity
    pool_pages: Index  # in each layer of the receiver's pool
    state_slots: Index = 0
    endpoint: bytes  # how the transport reaches that pool
    other_endpoints: list[bytes] = []  # those of its ranks after the first

    @property
    def link(self) -> str:
        """Names this connection for the transport."""
        return f"{self.name} {self.attempt}"


class Welcome(Struct, tag=True):
    """Any answer to Hello also says that nothing is in flight for the receiver's earlier connections."""


class Refused(Struct, tag=True):
    reason: str
    lasting: bool = True


class Join(Struct, tag=True, kw_only=True):
    join_id: int  # never used twice, so that a late answer cannot be misread
    room: int
    prompt_digest: Annotated[bytes, Meta(max_length=64)]
    first_pages: list[Index]  # for each cache group, the first of the prompt's pages that the receiver lacks and needs
    pages: list[Index]  # where those and the rest go, one group after another
    state_slot: Index | None = None  # where the recurrent state goes, if the receiver lacks one
    wait_seconds: Annotated[float, Meta(gt=0, le=MAX_WAIT_SECONDS)]


class Abort(Struct, tag=True):
    join_id: int


class Committed(Struct, tag=True):
    join_id: int
    report: KVTransferred


class Aborted(Struct, tag=True):
    join_id: int
    failure: Failed


class WriteFailed(Struct, tag=True):
    """The sender will disconnect, and cannot say when the bytes of its last WRITE will land."""


class Ping(Struct, tag=True):
    overdue: bool = False  # the sender's WRITE is slow to land, so the network may be holding its bytes back


ReceiverMessage = Join | Abort | Ping
SenderMessage = Committed | Aborted | WriteFailed | Ping


def prompt_digest(job: Job) -> bytes:
    """Shows that prefill and decode were given the same tokens, images, adapter and prompt logprob settings."""
    scoring, tokens = b"" if job.scored_from is None else f"{job.scored_from} {job.logprobs}".encode(), job.tokens()
    return hash_blocks(scoring + job.adapter.encode(), tokens, len(tokens), job.marks())[0]


def differences(sender: PeerIdentity, receiver: PeerIdentity) -> list[str]:
    ours, theirs = (structs.asdict(side) | structs.asdict(side.kv_spec) for side in (sender, receiver))
    if set(sender.transports).isdisjoint(receiver.transports):
        ours["transport"], theirs["transport"] = (" or ".join(side.transports) for side in (sender, receiver))
    return [
        f"{name} is {value!s:.200} on prefill and {theirs[name]!s:.200} on decode"
        for name, value in ours.items()
        if name not in ("transports", "kv_spec", "rank", "world_size") and value != theirs[name]
    ]
