"""Finds the failures in a run's record. It has no I/O."""

from collections.abc import Iterable, Mapping
from statistics import median
from typing import Any, NamedTuple

from baton.transfer.receiver import SETTLE_AFTER_GAP_SECONDS
from benchmarks.chaos.record import SURVIVED, Answer, ProcessRecord, Run, Sample, Stream

MB = 1e6
CLEAN_SECONDS = 5
LOGPROB_TOLERANCE = 1e-3
WARM_UP_SECONDS = 60  # in which the KV pool and the allocators' arenas are first touched
MIN_GROWTH_SECONDS = 60  # the least, after that, from which to tell growth
FULL_RUN_SECONDS = 600  # in which each role must have had a process that ran long enough to check
MAX_GROWTH_BYTES = {"router": 8 * MB, "prefill": 32 * MB, "decode": 32 * MB}
MAX_GROWTH_DESCRIPTORS = 8
_FREEZE_ECHO_SECONDS = 10  # for which a room that saw a silence may outlast it


class Growth(NamedTuple):
    resident_bytes: float
    descriptors: float


def difference(answer: Answer, reference: Answer) -> str | None:
    for index, (ours, theirs) in enumerate(zip(answer.choices, reference.choices, strict=True)):
        if ours.text != theirs.text:
            at = next(at for at in range(len(ours.text) + 1) if ours.text[at : at + 1] != theirs.text[at : at + 1])
            return f"choice {index} has {ours.text[at:][:30]!r} for {theirs.text[at:][:30]!r} at character {at}"
        if ours.finish != theirs.finish:
            return f"choice {index} finishes with {ours.finish} for {theirs.finish}"
        if ours.tokens != theirs.tokens:
            return f"choice {index} has scores for other tokens"
        errors = (abs(one - other) for one, other in zip(ours.logprobs, theirs.logprobs, strict=True))
        if (error := max(errors, default=0)) > LOGPROB_TOLERANCE:
            return f"a logprob of choice {index} is off by {error:.2g}"
    return None if answer.usage == reference.usage else f"its usage is {answer.usage} for {reference.usage}"


def differing(run: Run) -> list[Stream]:
    """The requests that finished with another output than the reference server's."""
    return [each for each in run.streams if not each.error and difference(each.answer, run.cases[each.case].reference)]


def leaks(statuses: Iterable[Mapping[str, Any]]) -> dict[tuple[str, str], int]:
    """What idle workers still hold, by worker and kind. The statuses are those of a router's /workers."""
    found: dict[tuple[str, str], int] = {}
    for status in statuses:
        counts = {kind: status[kind] for kind in ("running", "waiting", "pages_in_use", "pages_quarantined")}
        counts["unready"] = int(not status["ready"])  # so its pages are unknown
        found |= {(status["id"] or status["url"], kind): count for kind, count in counts.items() if count}
    return found


def quarantine_ends(run: Run) -> float:
    """Until when decode may hold pages by design: for a prefill worker that died during a silence, or just after."""
    freezes = [fault for fault in run.faults if fault.seconds]
    deaths = [
        fault.at + fault.seconds
        for fault in run.faults
        if run.incarnations[fault.incarnation].role == "prefill" and fault.action not in SURVIVED
    ]
    after_silence = (
        death
        for death in deaths
        if any(each.at <= death <= each.at + each.seconds + _FREEZE_ECHO_SECONDS for each in freezes)
    )
    return max((death + SETTLE_AFTER_GAP_SECONDS for death in after_silence), default=0)


def growth(incarnation: ProcessRecord) -> Growth | None:
    """From the median of the first third of its samples after the warm-up, to that of the last third."""
    samples = [sample for sample in incarnation.samples if sample.age >= WARM_UP_SECONDS]
    if len(samples) < 3 or samples[-1].age < WARM_UP_SECONDS + MIN_GROWTH_SECONDS:
        return None

    def level(part: list[Sample]) -> tuple[float, float]:
        return median(each.resident_bytes for each in part), median(each.descriptors for each in part)

    third = len(samples) // 3
    first, last = level(samples[:third]), level(samples[-third:])
    return Growth(last[0] - first[0], last[1] - first[1])


def problems(run: Run) -> list[str]:
    found = []
    for number, stream in enumerate(run.streams):
        if stream.error:
            found.append(f"Request {number} failed: {stream.error}")
        elif not stream.near_tie and (words := difference(stream.answer, run.cases[stream.case].reference)):
            found.append(f"Request {number} differs from the reference: {words}")
    found += [f"A prompt of a burst failed: {each.error}" for each in run.bursts if each.error]
    for number, idle in enumerate(run.idle_checks, 1):
        if idle.leaks:
            found.append(f"Idle check {number} was not clean: {', '.join(idle.leaks)}")
    found += [
        f"{incarnation.name} went wrong: {incarnation.crash}" for incarnation in run.incarnations if incarnation.crash
    ]
    found += _memory_problems(run)
    if not any(stream.moved_bytes for stream in run.streams):
        found.append("No KV moved over NIXL, so the run shows nothing")
    if not sum(run.resumptions.values()):
        found.append("No request was resumed, so the run shows nothing")
    if not run.moves.get("moved"):
        found.append("No stream moved from prefill to decode, so the run shows nothing of elastic roles")
    return found


def _memory_problems(run: Run) -> list[str]:
    found, unchecked = [], set(MAX_GROWTH_BYTES)
    for incarnation in run.incarnations:
        if grown := growth(incarnation):
            unchecked.discard(incarnation.role)
            if grown.resident_bytes > MAX_GROWTH_BYTES[incarnation.role]:
                found.append(f"The memory of {incarnation.name} grew by {grown.resident_bytes / MB:.1f} MB")
            if grown.descriptors > MAX_GROWTH_DESCRIPTORS:
                found.append(f"The descriptors of {incarnation.name} grew by {grown.descriptors:g}")
    if run.seconds >= FULL_RUN_SECONDS:
        found += [f"No {role} lived long enough for its memory to be checked" for role in sorted(unchecked)]
    return found
