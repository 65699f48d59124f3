"""The text report of a run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from benchmarks.chaos import checks, impact
from benchmarks.chaos.checks import MB
from benchmarks.chaos.record import FaultRecord, Run

MAX_EXTRA_PAUSE_SECONDS = 1.0


def lines(run: Run) -> Iterator[str]:
    yield f"{run.model} in float32, 2 prefill + 2 decode workers over NIXL, on {run.machine}. Seed {run.seed}."
    for section in _requests, _faults, _kill_pauses, _other_pauses, _pages, _memory:
        yield ""
        yield from section(run)


def _requests(run: Run) -> Iterator[str]:
    streams = run.streams
    finished = [each for each in streams if not each.error]
    differing = checks.differing(run)
    ties = sum(each.near_tie for each in differing)
    yield (
        f"{len(streams)} requests of {len(run.cases)} kinds from {run.clients} clients in {run.seconds / 60:.1f} min, "
        f"with {sum(len(each.chunks) for each in streams):,} tokens. Failed: {len(streams) - len(finished)}. "
        f"Different from the reference: {len(differing) - ties}, and {ties} more at a near tie."
    )
    first_attempts = [each for each in finished if not each.resumptions]
    cached = sum(max((one.cached_tokens for one in each.admissions), default=0) for each in first_attempts)
    prompts = sum(each.answer.usage[0] for each in first_attempts)
    yield (
        f"NIXL moved at least {sum(each.moved_bytes for each in streams) / MB:,.0f} MB. "
        f"Caches held {cached / max(prompts, 1):.0%} of the prompt tokens."
    )
    yield (
        f"Prefill workers were lent {run.lent_requests} requests, between bursts of {len(run.bursts)} prompts in all. "
        f"baton_moves_total: {_tally(Counter(run.moves))}."
    )


def _faults(run: Run) -> Iterator[str]:
    busy = [fault for fault in run.faults if impact.held(run, fault.incarnation, fault.at)]
    kills = [fault for fault in run.faults if fault.action == "kill"]
    yield f"{len(run.faults)} faults: {_tally(Counter(fault.action for fault in run.faults))}."
    yield (
        f"{len(busy)} hit a worker that had a request, and {sum(it.alone for it in run.faults)} left its role with "
        f"no worker. {sum(impact.fell_in_transfer(run, fault) for fault in kills)} of the {len(kills)} kills fell in a "
        "transfer."
    )
    logged = Counter(cause for stream in run.streams for cause in stream.resumptions)
    resuming = sum(any(each.resumptions for each in impact.held(run, fault.incarnation, fault.at)) for fault in busy)
    yield (
        f"baton_resumptions_total: {_tally(Counter(run.resumptions))}. The router's log: {_tally(logged)}, in "
        f"{sum(bool(stream.resumptions) for stream in run.streams)} requests; {resuming} faults affected one of those."
    )


def _kill_pauses(run: Run) -> Iterator[str]:
    kills = [fault for fault in run.faults if fault.action == "kill"]
    pauses, recomputing = _seconds(run, kills), [each for fault in kills for each in fault.recompute_seconds]
    yield f"Pause of a stream whose worker was killed: {_spread(pauses)}"
    yield f"  with the other of its role up: {_spread(_seconds(run, [fault for fault in kills if not fault.alone]))}"
    yield f"  with both down: {_spread(_seconds(run, [fault for fault in kills if fault.alone]))}"
    if not recomputing:
        return
    yield f"TTFT of uncached prompts of the lost lengths, sent together to the calm pool: {_spread(recomputing)}"
    affected = [(fault, pause) for fault in kills for pause in impact.pauses(run, fault)]
    lost, cached = (
        sum(pause.lost_tokens for _, pause in affected),
        sum(impact.found_in_cache(*each) for each in affected),
    )
    yield f"  A stream lost {lost / len(affected):.0f} tokens on average. Caches held {cached / lost:.0%} of those."
    extra = median(pauses) - median(recomputing)
    outcome = "met" if extra <= MAX_EXTRA_PAUSE_SECONDS else "MISSED"
    yield f"Median pause less median recomputing: {extra:+.2f} s. Target of {MAX_EXTRA_PAUSE_SECONDS:g} s: {outcome}."


def _other_pauses(run: Run) -> Iterator[str]:
    for action in "short freeze", "long freeze", "freeze and kill", "terminate":
        yield f"Pause after {action}: {_spread(_seconds(run, [it for it in run.faults if it.action == action]))}"


def _pages(run: Run) -> Iterator[str]:
    for number, idle in enumerate(run.idle_checks, 1):
        why = ", waiting out a quarantine for a prefill worker that died silent" if idle.awaited_quarantine else ""
        yield f"Idle check {number}: {'NOT clean' if idle.leaks else 'clean'} after {idle.seconds:.1f} s{why}."


def _memory(run: Run) -> Iterator[str]:
    limits = ", ".join(f"{role} {limit / MB:g} MB" for role, limit in checks.MAX_GROWTH_BYTES.items())
    checked = [(incarnation, grown) for incarnation in run.incarnations if (grown := checks.growth(incarnation))]
    yield (
        f"Growth, from the first third of a process's life after {checks.WARM_UP_SECONDS} s to the last third. "
        f"Limits: {limits}, {checks.MAX_GROWTH_DESCRIPTORS} descriptors."
    )
    for incarnation, grown in checked:
        last = incarnation.samples[-1]
        yield (
            f"  {incarnation.name:<13} {last.age:5.0f} s old, {last.resident_bytes / MB:5.0f} MB "
            f"({grown.resident_bytes / MB:+.1f}), {last.descriptors} descriptors ({grown.descriptors:+g})"
        )
    yield f"  {len(run.incarnations) - len(checked)} of the {len(run.incarnations)} processes ran too briefly to check."


def _seconds(run: Run, faults: Sequence[FaultRecord]) -> list[float]:
    return [pause.seconds for fault in faults for pause in impact.pauses(run, fault)]


def _spread(seconds: Sequence[float]) -> str:
    if not seconds:
        return "none"
    high = sorted(seconds)[len(seconds) * 9 // 10]
    return f"median {median(seconds):.2f} s, p90 {high:.2f} s, longest {max(seconds):.2f} s, of {len(seconds)}"


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common() if count) or "none"
