"""From what was noted of a request to its timeline. It is pure, and runs only when somebody looks.

A worker's times count from when it got the job, and are drawn from when the router sent it. So they appear early by the
link's delay, whatever the two clocks say.
"""

from collections.abc import Iterator

from msgspec import structs

from baton.config.spec import Role
from baton.telemetry.request_context import RequestContext
from baton.telemetry.stages import PROMPT_DONE, TRUNCATED, Stage, unpack
from baton_router.status.schema import AttemptSummary, RequestSummary, Timeline, TimelineSpan
from baton_router.status.trace import AttemptTrace, RequestTrace

_LEAST_SECONDS = 0.001  # of a span that no worker has reported


def key_of(itinerary: RequestTrace) -> str:
    return f"{itinerary.context.label.request_id}#{itinerary.number}"  # No id holds that sign.


def is_pooling_request(context: RequestContext) -> bool:
    return context.outcome == "stop" and context.first_token is None


def summary_of(itinerary: RequestTrace, now: float) -> RequestSummary:
    context = itinerary.context
    for leg in itinerary.legs:
        leg.catch_up()
    so_far = max(context.output_tokens, sum(leg.tokens for leg in itinerary.legs))
    return RequestSummary(
        id=context.label.request_id,
        key=key_of(itinerary),
        path=context.path,
        age=now - context.arrived,
        seconds=(context.ended or now) - context.arrived,
        outcome=context.outcome if context.ended else None,
        status=context.status,
        param=context.param,
        generates=itinerary.generates and not is_pooling_request(context),
        first_token=context.first_token and context.first_token - context.arrived,
        prompt_tokens=context.prompt_tokens,
        cached_tokens=context.cached_tokens,
        output_tokens=context.output_tokens if context.ended else so_far,
        resumptions=itinerary.resumptions,
    )


def timeline_of(itinerary: RequestTrace, now: float) -> Timeline:
    context, legs, summary = itinerary.context, itinerary.legs, summary_of(itinerary, now)
    end, zero, truncated = context.ended or now, context.arrived, itinerary.allowance.exceeded
    spans = list(_of_router(context, legs, end))
    for number, leg in enumerate(legs):
        spans += _of_leg(leg, number, end)
        reports = [(role, packed) for role, packed in leg.reports if role == "decode" or leg.prefill]
        stages = [(role, stage) for role, packed in reports for stage in unpack(packed)]
        truncated |= any(stage.kind == TRUNCATED for _, stage in stages)
        spans += [*_reported(leg, number, stages), *_unreported(leg, number, stages, end)]
    for span in spans:
        span.start, span.end = round(span.start - zero, 6), round(span.end - zero, 6)
    spans.sort(key=lambda span: (span.start, -span.end))
    return Timeline(summary, context.label.trace_id or None, [_attempt(leg, zero) for leg in legs], spans, truncated)


def _of_router(context: RequestContext, legs: list[AttemptTrace], end: float) -> Iterator[TimelineSpan]:
    submitted = context.submitted or end
    yield TimelineSpan("prepare", context.arrived, submitted)
    if context.submitted:
        yield TimelineSpan("queue", submitted, legs[0].began if legs else context.admitted or end)
    if not legs and context.first_token:  # another router has served it
        yield TimelineSpan("decode", context.first_token, end)
    for number, leg in enumerate(legs):
        if leg.interruption and leg.ended:
            successors = (each.began for each in legs[number + 1 :] if each.job_number == leg.job_number)
            yield TimelineSpan("queue", leg.ended, max(leg.ended, next(successors, end)))


def _of_leg(leg: AttemptTrace, number: int, end: float) -> Iterator[TimelineSpan]:
    if leg.prefill and leg.admitted:
        yield TimelineSpan("handover", leg.admitted, leg.handed_over or leg.ended or end, number, "decode")
    if leg.first_token and leg.tokens:
        yield TimelineSpan(
            "decode", leg.first_token, max(leg.first_token, leg.last_token), number, "decode", tokens=leg.tokens
        )
    if leg.stall_seconds:
        yield TimelineSpan("stall", leg.stall_ended - leg.stall_seconds, leg.stall_ended, number, "decode")


def _reported(leg: AttemptTrace, number: int, stages: list[tuple[Role, Stage]]) -> Iterator[TimelineSpan]:
    """The router has its own view of handover and decode, which survives a worker's death."""
    for role, stage in stages:
        match stage.kind:
            case "queue" | "load" | "compute" | "layer" | "transfer" | "retracted" as kind:
                details = structs.astuple(stage)[3:]
                yield TimelineSpan(kind, leg.began + stage.start, leg.began + stage.end, number, role, *details)


def _unreported(leg: AttemptTrace, number: int, stages: list[tuple[Role, Stage]], end: float) -> Iterator[TimelineSpan]:
    """What the workers did with the prompt beyond their reports: they are still at it, were lost, or met a bound."""
    end = leg.ended or end
    admissions: dict[Role, float | None] = {"decode": leg.admitted}
    if leg.prefill:
        admissions["prefill"] = leg.prefill_admitted
    for role, admitted in admissions.items():
        until = admitted or leg.handed_over or end
        if not any(each == role for each, _ in stages) and until - leg.began > _LEAST_SECONDS:
            yield TimelineSpan("queue", leg.began, until, number, role)

    reader: Role = "prefill" if leg.prefill else "decode"
    own = [stage for role, stage in stages if role == reader]
    if admitted := admissions[reader]:
        since = max((leg.began + each.end for each in own if each.kind in ("load", "compute")), default=admitted)
        done = next((leg.began + each.end for each in own if each.kind == PROMPT_DONE), None)
        if (until := done or leg.handed_over or leg.first_token or end) - since > _LEAST_SECONDS:
            yield TimelineSpan("compute", since, until, number, reader)


def _attempt(leg: AttemptTrace, zero: float) -> AttemptSummary:
    return AttemptSummary(
        job=leg.job_number,
        start=round(leg.began - zero, 6),
        end=leg.ended and round(leg.ended - zero, 6),
        prefill=leg.prefill,
        decode=leg.decode,
        cached_tokens=leg.cached_tokens,
        prefill_cached_tokens=leg.prefill_cached_tokens if leg.prefill else None,
        tokens=leg.tokens,
        transfer_path=leg.handover.path if leg.handover else None,
        transfer_bytes=leg.handover.bytes if leg.handover else 0,
        interruption=leg.interruption,
        culprit=leg.culprit,
    )
