"""From what was noted of a request to its timeline. It is pure, and runs only when somebody looks.

A worker's times count from when it got the job, and are drawn from when the router sent it. So they appear early by the
link's delay, whatever the two clocks say.
"""

from collections.abc import Iterator

from msgspec import structs

from baton.core.course import Course
from baton.core.spec import Role
from baton.core.stages import PROMPT_DONE, TRUNCATED, Stage, unpack
from baton_router.itinerary import Itinerary, Leg
from baton_router.timeline import Attempt, Span, Summary, Timeline

_LEAST_SECONDS = 0.001  # of a span that no worker has reported


def key_of(itinerary: Itinerary) -> str:
    return f"{itinerary.course.label.request_id}#{itinerary.number}"  # No id holds that sign.


def is_pooling_request(course: Course) -> bool:
    return course.outcome == "stop" and course.first_token is None


def summary_of(itinerary: Itinerary, now: float) -> Summary:
    course = itinerary.course
    for leg in itinerary.legs:
        leg.catch_up()
    so_far = max(course.output_tokens, sum(leg.tokens for leg in itinerary.legs))
    return Summary(
        id=course.label.request_id,
        key=key_of(itinerary),
        path=course.path,
        age=now - course.arrived,
        seconds=(course.ended or now) - course.arrived,
        outcome=course.outcome if course.ended else None,
        status=course.status,
        param=course.param,
        generates=itinerary.generates and not is_pooling_request(course),
        first_token=course.first_token and course.first_token - course.arrived,
        prompt_tokens=course.prompt_tokens,
        cached_tokens=course.cached_tokens,
        output_tokens=course.output_tokens if course.ended else so_far,
        resumptions=itinerary.resumptions,
    )


def timeline_of(itinerary: Itinerary, now: float) -> Timeline:
    course, legs, summary = itinerary.course, itinerary.legs, summary_of(itinerary, now)
    end, zero, truncated = course.ended or now, course.arrived, itinerary.allowance.exceeded
    spans = list(_of_router(course, legs, end))
    for number, leg in enumerate(legs):
        spans += _of_leg(leg, number, end)
        reports = [(role, packed) for role, packed in leg.reports if role == "decode" or leg.prefill]
        stages = [(role, stage) for role, packed in reports for stage in unpack(packed)]
        truncated |= any(stage.kind == TRUNCATED for _, stage in stages)
        spans += [*_reported(leg, number, stages), *_unreported(leg, number, stages, end)]
    for span in spans:
        span.start, span.end = round(span.start - zero, 6), round(span.end - zero, 6)
    spans.sort(key=lambda span: (span.start, -span.end))
    return Timeline(summary, course.label.trace_id or None, [_attempt(leg, zero) for leg in legs], spans, truncated)


def _of_router(course: Course, legs: list[Leg], end: float) -> Iterator[Span]:
    submitted = course.submitted or end
    yield Span("prepare", course.arrived, submitted)
    if course.submitted:
        yield Span("queue", submitted, legs[0].began if legs else course.admitted or end)
    if not legs and course.first_token:  # another router has served it
        yield Span("decode", course.first_token, end)
    for number, leg in enumerate(legs):
        if leg.interruption and leg.ended:
            successors = (each.began for each in legs[number + 1 :] if each.job_number == leg.job_number)
            yield Span("queue", leg.ended, max(leg.ended, next(successors, end)))


def _of_leg(leg: Leg, number: int, end: float) -> Iterator[Span]:
    if leg.prefill and leg.admitted:
        yield Span("handover", leg.admitted, leg.handed_over or leg.ended or end, number, "decode")
    if leg.first_token and leg.tokens:
        yield Span("decode", leg.first_token, max(leg.first_token, leg.last_token), number, "decode", tokens=leg.tokens)
    if leg.stall_seconds:
        yield Span("stall", leg.stall_ended - leg.stall_seconds, leg.stall_ended, number, "decode")


def _reported(leg: Leg, number: int, stages: list[tuple[Role, Stage]]) -> Iterator[Span]:
    """The router has its own view of handover and decode, which survives a worker's death."""
    for role, stage in stages:
        match stage.kind:
            case "queue" | "load" | "compute" | "layer" | "transfer" | "retracted" as kind:
                details = structs.astuple(stage)[3:]
                yield Span(kind, leg.began + stage.start, leg.began + stage.end, number, role, *details)


def _unreported(leg: Leg, number: int, stages: list[tuple[Role, Stage]], end: float) -> Iterator[Span]:
    """What the workers did with the prompt beyond their reports: they are still at it, were lost, or met a bound."""
    end = leg.ended or end
    admissions: dict[Role, float | None] = {"decode": leg.admitted}
    if leg.prefill:
        admissions["prefill"] = leg.prefill_admitted
    for role, admitted in admissions.items():
        until = admitted or leg.handed_over or end
        if not any(each == role for each, _ in stages) and until - leg.began > _LEAST_SECONDS:
            yield Span("queue", leg.began, until, number, role)

    reader: Role = "prefill" if leg.prefill else "decode"
    own = [stage for role, stage in stages if role == reader]
    if admitted := admissions[reader]:
        since = max((leg.began + each.end for each in own if each.kind in ("load", "compute")), default=admitted)
        done = next((leg.began + each.end for each in own if each.kind == PROMPT_DONE), None)
        if (until := done or leg.handed_over or leg.first_token or end) - since > _LEAST_SECONDS:
            yield Span("compute", since, until, number, reader)


def _attempt(leg: Leg, zero: float) -> Attempt:
    return Attempt(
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
