"""What a fault did to the streams, worked out from the record."""

from itertools import pairwise
from typing import NamedTuple

from benchmarks.chaos.record import Admission, FaultRecord, Run, Stream

REACTION_SECONDS = 0.5  # for which tokens that were on their way may still arrive


class Pause(NamedTuple):
    seconds: float
    lost_tokens: int  # the prompt and the answer so far
    stream: Stream


def _latest_attempt(stream: Stream, at: float) -> list[Admission]:
    earlier = [each for each in stream.admissions if each.at <= at]
    latest = max((each.attempt for each in earlier), default=None)
    return [each for each in earlier if each.attempt == latest]


def _in_transfer(attempt: list[Admission], at: float) -> bool:
    """Prefill has begun the prompt, of which it sends each layer at once, and decode has not seen the commit."""
    return len(attempt) == 2 and not any(each.handed_over and each.handed_over <= at for each in attempt)


def _decodes(run: Run, incarnation: int, attempt: list[Admission]) -> bool:
    """Prefill admits a room's job only after decode has. So if it alone has admitted one, the job was lent to it."""
    return run.incarnations[incarnation].role == "decode" or len(attempt) == 1


def held(run: Run, incarnation: int, at: float) -> list[Stream]:
    """The requests that the worker was working on."""
    found = []
    for stream in run.streams:
        if stream.sent <= at and (stream.ended is None or at < stream.ended):
            attempt = _latest_attempt(stream, at)
            has_it = any(each.incarnation == incarnation for each in attempt)
            if has_it and (_decodes(run, incarnation, attempt) or _in_transfer(attempt, at)):
                found.append(stream)
    return found


def fell_in_transfer(run: Run, fault: FaultRecord) -> bool:
    return any(
        _in_transfer(_latest_attempt(stream, fault.at), fault.at) for stream in held(run, fault.incarnation, fault.at)
    )


def pauses(run: Run, fault: FaultRecord) -> list[Pause]:
    """The highest ITL around the fault, for each stream that had begun, and that the affected worker decoded."""
    found = []
    for stream in held(run, fault.incarnation, fault.at):
        if not _decodes(run, fault.incarnation, _latest_attempt(stream, fault.at)):
            continue
        # One that the router never resumed had its last token on the way.
        if stream.error or stream.chunks[0] > fault.at or (fault.action == "kill" and not stream.resumptions):
            continue
        gaps = [
            Pause(after - before, run.cases[stream.case].reference.usage[0] + tokens, stream)
            for tokens, (before, after) in enumerate(pairwise(stream.chunks), 1)
            if after > fault.at and before < fault.at + REACTION_SECONDS
        ]
        if gaps:
            found.append(max(gaps, key=lambda gap: gap.seconds))
    return found


def found_in_cache(fault: FaultRecord, pause: Pause) -> int:
    """How many of the lost tokens the next attempt did not have to compute."""
    later = [each for each in pause.stream.admissions if each.at > fault.at]
    return max((each.cached_tokens for each in later if each.attempt == later[0].attempt), default=0)
