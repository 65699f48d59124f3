"""What a router tells the operator. Either may be of a later release, so a new field needs a default.

Updated weights outlast an upgrade because the operator stores the admin states in these reports. So a worker's
`origin`, `given` and `fingerprint` must keep their names and their meanings.
"""

from msgspec import Struct

from baton.protocol.wire import WorkerStatus

REPORT_PATH = "/internal/report"  # a RouterReport, as JSON, for the pool token


class Demand(Struct, kw_only=True):
    """One router's requests. Tokens are counted by what their request waits for, so that the right role is blamed."""

    arrivals: int = 0  # since it started
    open: int = 0
    waiting_tokens: int = 0  # for a worker, or for decode's pages
    unread_prompts: int = 0  # that have decode's pages, and are yet to be read
    unread_tokens: int = 0
    streams: int = 0
    stream_tokens: int = 0
    input_jobs: int = 0  # of embeddings and reranking, which decode workers alone read
    input_tokens: int = 0


class ConnectedWorker(Struct):
    address: str
    status: WorkerStatus
    fault: str | None = None  # why it cannot take the pool's admin state


class RouterReport(Struct, kw_only=True):
    id: str = ""  # of the process
    demand: Demand
    workers: list[ConnectedWorker]
