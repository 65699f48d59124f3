"""Builds a request's timeline from its trace. This runs only when the status page asks.

A worker's times count from when it received the job, and are drawn from when the router sent it. So they appear early
by the network's delay, but clock skew does not matter.
"""

from collections.abc import Iterator

from msgspec import structs

from baton.config.spec import Role
from baton.telemetry.request_context import RequestContext
from baton.telemetry.stages import PROMPT_DONE, TRUNCATED, Stage, unpack
from baton_router.status.schema import AttemptSummary, RequestSummary, Timeline, TimelineSpan
from baton_router.status.trace import AttemptTrace, RequestTrace

_MIN_INFERRED_SECONDS = 0.001  # Shorter spans are drawn only if a worker has reported them.

_Stages = list[tuple[Role, Stage]]


def key_of(trace: RequestTrace) -> str:
    return f"{trace.context.label.request_id}#{trace.number}"  # No request id contains "#".


def is_pooling_request(context: RequestContext) -> bool:
    return context.outcome == "stop" and context.first_token is None


def summary_of(trace: RequestTrace, now: float) -> RequestSummary:
    context = trace.context
    for attempt in trace.attempts:
        attempt.count_tokens()
    so_far = max(context.output_tokens, sum(attempt.tokens for attempt in trace.attempts))
    return RequestSummary(
        id=context.label.request_id,
        key=key_of(trace),
        path=context.path,
        age=now - context.arrived,
        seconds=(context.ended or now) - context.arrived,
        outcome=context.outcome if context.ended else None,
        status=context.status,
        param=context.param,
        generates=trace.generates and not is_pooling_request(context),
        first_token=context.first_token and context.first_token - context.arrived,
        prompt_tokens=context.prompt_tokens,
        cached_tokens=context.cached_tokens,
        output_tokens=context.output_tokens if context.ended else so_far,
        resumptions=trace.resumptions,
    )


def timeline_of(trace: RequestTrace, now: float) -> Timeline:
    context, summary = trace.context, summary_of(trace, now)
    end, zero, truncated = context.ended or now, context.arrived, trace.budget.exceeded
    spans = list(_router_spans(context, trace.attempts, end))
    for index, attempt in enumerate(trace.attempts):
        timings = [(role, packed) for role, packed in attempt.stage_timings if role == "decode" or attempt.prefill]
        stages = [(role, stage) for role, packed in timings for stage in unpack(packed)]
        truncated |= any(stage.kind == TRUNCATED for _, stage in stages)
        spans += _worker_spans(attempt, index, stages, attempt.ended_at or end)
        spans += _inferred_spans(attempt, index, stages, attempt.ended_at or end)
    for span in spans:
        span.start, span.end = round(span.start - zero, 6), round(span.end - zero, 6)
    spans.sort(key=lambda span: (span.start, -span.end))
    attempts = [_attempt_summary(attempt, zero) for attempt in trace.attempts]
    return Timeline(summary, context.label.trace_id or None, attempts, spans, truncated)


def _router_spans(context: RequestContext, attempts: list[AttemptTrace], end: float) -> Iterator[TimelineSpan]:
    yield TimelineSpan("prepare", context.arrived, context.submitted or end)
    if context.submitted:
        yield TimelineSpan("queue", context.submitted, attempts[0].started_at if attempts else context.admitted or end)
    if not attempts and context.first_token:  # Another router took it from the shared queue.
        yield TimelineSpan("decode", context.first_token, end)
    for index, attempt in enumerate(attempts):
        if attempt.retry_cause and attempt.ended_at:
            retries = (each.started_at for each in attempts[index + 1 :] if each.job_number == attempt.job_number)
            yield TimelineSpan("queue", attempt.ended_at, max(attempt.ended_at, next(retries, end)))


def _worker_spans(attempt: AttemptTrace, index: int, stages: _Stages, end: float) -> Iterator[TimelineSpan]:
    """The handover and the decoding are timed by the router, so that they survive the worker's death."""
    if attempt.prefill and attempt.admitted_at:
        yield TimelineSpan("handover", attempt.admitted_at, attempt.transferred_at or end, index, "decode")
    if (first := attempt.first_token_at) and attempt.tokens:
        yield TimelineSpan("decode", first, max(first, attempt.last_token_at), index, "decode", tokens=attempt.tokens)
    if stall := attempt.stall_seconds:
        yield TimelineSpan("stall", attempt.stall_ended_at - stall, attempt.stall_ended_at, index, "decode")
    for role, stage in stages:
        match stage.kind:
            case "queue" | "load" | "compute" | "layer" | "transfer" | "retracted" as kind:
                times = attempt.started_at + stage.start, attempt.started_at + stage.end
                yield TimelineSpan(kind, *times, index, role, *structs.astuple(stage)[3:])


def _inferred_spans(attempt: AttemptTrace, index: int, stages: _Stages, end: float) -> Iterator[TimelineSpan]:
    """Queueing and prefill that no worker has reported: it is still at work, was lost, or the timeline is full."""
    start = attempt.started_at
    admissions: dict[Role, float | None] = {"decode": attempt.admitted_at}
    if attempt.prefill:
        admissions["prefill"] = attempt.prefill_admitted_at
    for role, admitted in admissions.items():
        until = admitted or attempt.transferred_at or end
        if not any(each == role for each, _ in stages) and until - start > _MIN_INFERRED_SECONDS:
            yield TimelineSpan("queue", start, until, index, role)

    prefilling: Role = "prefill" if attempt.prefill else "decode"
    own = [stage for role, stage in stages if role == prefilling]
    if admitted := admissions[prefilling]:
        since = max((start + each.end for each in own if each.kind in ("load", "compute")), default=admitted)
        done = next((start + each.end for each in own if each.kind == PROMPT_DONE), None)
        if (until := done or attempt.transferred_at or attempt.first_token_at or end) - since > _MIN_INFERRED_SECONDS:
            yield TimelineSpan("compute", since, until, index, prefilling)


def _attempt_summary(attempt: AttemptTrace, zero: float) -> AttemptSummary:
    return AttemptSummary(
        job=attempt.job_number,
        start=round(attempt.started_at - zero, 6),
        end=attempt.ended_at and round(attempt.ended_at - zero, 6),
        prefill=attempt.prefill,
        decode=attempt.decode,
        cached_tokens=attempt.cached_tokens,
        prefill_cached_tokens=attempt.prefill_cached_tokens if attempt.prefill else None,
        tokens=attempt.tokens,
        transfer_path=attempt.transfer.path if attempt.transfer else None,
        transfer_bytes=attempt.transfer.bytes if attempt.transfer else 0,
        interruption=attempt.retry_cause,
        culprit=attempt.failed_role,
    )
