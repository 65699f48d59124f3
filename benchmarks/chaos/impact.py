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


def held(run: Run, life: int, at: float) -> list[Stream]:
    """The requests that the worker was working on."""
    found = []
    for stream in run.streams:
        if stream.sent <= at and (stream.ended is None or at < stream.ended):
            attempt = _latest_attempt(stream, at)
            has_it = any(each.life == life for each in attempt)
            if has_it and (run.lives[life].role == "decode" or _in_transfer(attempt, at)):
                found.append(stream)
    return found


def fell_in_transfer(run: Run, hit: FaultRecord) -> bool:
    return any(_in_transfer(_latest_attempt(stream, hit.at), hit.at) for stream in held(run, hit.life, hit.at))


def pauses(run: Run, hit: FaultRecord) -> list[Pause]:
    """Of each stream that had begun on the stricken decode worker: its longest gap around the fault."""
    if run.lives[hit.life].role != "decode":
        return []
    found = []
    for stream in held(run, hit.life, hit.at):
        # One that the router never resumed had its last token on the way.
        if stream.error or stream.chunks[0] > hit.at or (hit.action == "kill" and not stream.resumptions):
            continue
        gaps = [
            Pause(after - before, run.cases[stream.case].reference.usage[0] + tokens, stream)
            for tokens, (before, after) in enumerate(pairwise(stream.chunks), 1)
            if after > hit.at and before < hit.at + REACTION_SECONDS
        ]
        if gaps:
            found.append(max(gaps, key=lambda gap: gap.seconds))
    return found


def found_in_cache(hit: FaultRecord, pause: Pause) -> int:
    """How many of the lost tokens the next attempt did not have to compute."""
    later = [each for each in pause.stream.admissions if each.at > hit.at]
    return max((each.cached_tokens for each in later if each.attempt == later[0].attempt), default=0)
