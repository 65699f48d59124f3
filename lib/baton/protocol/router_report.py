"""The report that a router gives the operator. The two may be of different releases, so a new field needs a default.

Updated weights survive an upgrade because the operator stores the admin states in these reports. So a worker's
`origin`, `given` and `fingerprint` must keep their names and their meanings.
"""

from msgspec import Struct

from baton.protocol.wire import WorkerStatus

REPORT_PATH = "/internal/report"  # returns a RouterReport as JSON, and requires the pool token


class RouterLoad(Struct, kw_only=True):
    """One router's requests, counted by what each waits for, so that the autoscaler grows the right role."""

    arrivals: int = 0  # requests since the router started
    open: int = 0  # requests in flight
    waiting_tokens: int = 0  # prompt tokens that wait for a worker, or for KV pages on decode
    unread_prompts: int = 0  # prompts that have their pages on decode, and wait for prefill
    unread_tokens: int = 0
    delayed_tokens: int = 0  # the part of those that waits only because its prefill worker also has streams
    streams: int = 0  # sequences that are decoding, on workers of either role
    stream_tokens: int = 0
    input_jobs: int = 0  # embedding and reranking jobs, which only decode workers run
    input_tokens: int = 0


class ConnectedWorker(Struct):
    address: str
    status: WorkerStatus
    fault: str | None = None  # why it cannot apply the pool's admin state


class RouterReport(Struct, kw_only=True):
    id: str = ""  # identifies the router's process
    demand: RouterLoad
    workers: list[ConnectedWorker]
