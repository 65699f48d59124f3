"""The JSON that the router serves to its status page. These routes are private to that page.

Times are in seconds. Those of a request are counted from its arrival, by this router's clock. All three routes take the
API key, and none of their replies holds any text of a prompt or an answer.
"""

from typing import Literal

from msgspec import Struct

from baton.config.spec import Role
from baton.protocol.job import TransferPath
from baton_router.status.trace import RetryCause

REQUESTS_PATH = "/status/requests"  # a list of RequestSummary: the caller's latest, the newest first
TIMELINE_PATH = "/status/timeline"  # a Timeline, for `?id=` and a request's key or X-Request-Id, or else 404
LATENCY_PATH = "/status/latency"  # a LatencyReport, of the caller's own requests

SpanKind = Literal[
    "prepare",  # router: reading the body, rendering, tokenising, and any wait for a model
    "queue",  # waiting: in the router for workers, on a worker for pages, and on prefill for decode to join
    "load",  # worker: KV from `tier`
    "compute",  # worker: one step of chunked prefill, of `tokens` tokens. Without `tokens`: unreported steps
    "layer",  # worker: the part of that step that ends when the KV of `layer` is written
    "transfer",  # prefill: one WRITE, of `layers` layers from `layer` on
    "handover",  # decode: it has its pages, and waits for prefill's KV
    "decode",  # decode: from an attempt's first token to its last
    "stall",  # decode: the longest ITL of the attempt
    "retracted",  # worker: it has lost its pages to older requests, and waits to be computed again
]


class TimelineSpan(Struct, omit_defaults=True):
    """A field that does not apply to its kind is left out."""

    kind: SpanKind
    start: float
    end: float  # the present, if the span is still open
    attempt: int | None = None  # an index into `attempts`. The router's own spans have none.
    role: Role | None = None  # which of the attempt's workers it ran on
    layer: int | None = None
    layers: int | None = None
    tokens: int | None = None
    bytes: int | None = None
    tier: str | None = None


class AttemptSummary(Struct):
    """One job's time on one pair of workers."""

    job: int  # a batch has several, counted from 0
    start: float
    end: float | None  # null while it runs
    prefill: str | None  # its id in /workers. Null if decode prefills locally.
    decode: str  # a prefill worker's id, if the job was lent to one
    cached_tokens: int  # on decode
    prefill_cached_tokens: int | None  # null until prefill admits it
    tokens: int  # of the answer
    transfer_path: TransferPath | None
    transfer_bytes: int
    # Why it was given up, as in `baton_resumptions_total`, or "move". The job's next attempt is then its resumption.
    interruption: RetryCause | None
    culprit: Role | None  # the worker that was lost, was draining or refused it


class RequestSummary(Struct):
    id: str  # its X-Request-Id, which several requests may share
    key: str  # unique among this caller's requests
    path: str
    age: float  # since it arrived
    seconds: float  # that it took, or has taken so far
    outcome: str | None  # null while it runs, then as in `baton_requests_total`
    status: int | None  # of its reply, if that was an error
    param: str | None  # the field that this error named
    generates: bool  # false for embeddings and scores
    first_token: float | None  # TTFT
    prompt_tokens: int
    cached_tokens: int  # on decode
    output_tokens: int
    resumptions: int


class Timeline(Struct):
    request: RequestSummary
    trace_id: str | None
    attempts: list[AttemptSummary]  # none if another router took the request from the shared queue
    spans: list[TimelineSpan]  # in order of start
    truncated: bool  # it has reached a size limit, so some attempts or spans are missing


class Percentiles(Struct):
    count: int
    p50: float | None  # null with no samples
    p90: float | None
    p99: float | None


class LatencyDistribution(Struct):
    overall: Percentiles  # of the whole series
    series: list[Percentiles]  # the oldest first. The last is still being filled.


class LatencyReport(Struct):
    step_seconds: float  # that each entry of a series covers
    first_token: LatencyDistribution  # TTFT
    inter_token: LatencyDistribution  # ITL
    result: LatencyDistribution  # the total time of requests for embeddings or scores, which have no first token
