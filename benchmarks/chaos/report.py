"""A run in words."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from benchmarks.chaos import impact, verdict
from benchmarks.chaos.record import FaultRecord, Run
from benchmarks.chaos.verdict import MB

MAX_EXTRA_PAUSE_SECONDS = 1.0


def lines(run: Run) -> Iterator[str]:
    yield f"{run.model} in float32, 2 prefill + 2 decode workers over NIXL, on {run.machine}. Seed {run.seed}."
    for section in _requests, _faults, _kill_pauses, _other_pauses, _pages, _memory:
        yield ""
        yield from section(run)


def _requests(run: Run) -> Iterator[str]:
    streams = run.streams
    finished = [each for each in streams if not each.error]
    differing = verdict.differing(run)
    ties = sum(each.near_tie for each in differing)
    yield (
        f"{len(streams)} requests of {len(run.cases)} kinds from {run.clients} clients in {run.seconds / 60:.1f} min, "
        f"with {sum(len(each.chunks) for each in streams):,} tokens. Failed: {len(streams) - len(finished)}. "
        f"Different from Reference: {len(differing) - ties}, and {ties} more at a near tie."
    )
    first_attempts = [each for each in finished if not each.resumptions]
    cached = sum(max((one.cached_tokens for one in each.admissions), default=0) for each in first_attempts)
    prompts = sum(each.answer.usage[0] for each in first_attempts)
    yield (
        f"NIXL moved at least {sum(each.moved_bytes for each in streams) / MB:,.0f} MB. "
        f"Caches held {cached / max(prompts, 1):.0%} of the prompt tokens."
    )


def _faults(run: Run) -> Iterator[str]:
    busy = [hit for hit in run.hits if impact.held(run, hit.life, hit.at)]
    kills = [hit for hit in run.hits if hit.action == "kill"]
    yield f"{len(run.hits)} faults: {_tally(Counter(hit.action for hit in run.hits))}."
    yield (
        f"{len(busy)} struck a worker that had a request, and {sum(hit.alone for hit in run.hits)} left its role with "
        f"no worker. {sum(impact.fell_in_transfer(run, hit) for hit in kills)} of the {len(kills)} kills fell in a "
        "transfer."
    )
    logged = Counter(cause for stream in run.streams for cause in stream.resumptions)
    resuming = sum(any(each.resumptions for each in impact.held(run, hit.life, hit.at)) for hit in busy)
    yield (
        f"baton_resumptions_total: {_tally(Counter(run.resumptions))}. The router's log: {_tally(logged)}, in "
        f"{sum(bool(stream.resumptions) for stream in run.streams)} requests; {resuming} faults struck one of those."
    )


def _kill_pauses(run: Run) -> Iterator[str]:
    kills = [hit for hit in run.hits if hit.action == "kill"]
    pauses, recomputing = _seconds(run, kills), [each for hit in kills for each in hit.recompute_seconds]
    yield f"Pause of a stream whose decode worker was killed: {_spread(pauses)}"
    yield f"  with the other decode worker up: {_spread(_seconds(run, [hit for hit in kills if not hit.alone]))}"
    yield f"  with both down: {_spread(_seconds(run, [hit for hit in kills if hit.alone]))}"
    if not recomputing:
        return
    yield f"First token of uncached prompts of the lost lengths, sent together to the calm pool: {_spread(recomputing)}"
    struck = [(hit, pause) for hit in kills for pause in impact.pauses(run, hit)]
    lost, cached = sum(pause.lost_tokens for _, pause in struck), sum(impact.found_in_cache(*each) for each in struck)
    yield f"  A stream lost {lost / len(struck):.0f} tokens on average. Caches still held {cached / lost:.0%} of those."
    extra = median(pauses) - median(recomputing)
    outcome = "met" if extra <= MAX_EXTRA_PAUSE_SECONDS else "MISSED"
    yield f"Median pause less median recomputing: {extra:+.2f} s. Target of {MAX_EXTRA_PAUSE_SECONDS:g} s: {outcome}."


def _other_pauses(run: Run) -> Iterator[str]:
    for action in "short freeze", "long freeze", "freeze and kill", "terminate":
        yield f"Pause after {action}: {_spread(_seconds(run, [hit for hit in run.hits if hit.action == action]))}"


def _pages(run: Run) -> Iterator[str]:
    for number, quiet in enumerate(run.quiets, 1):
        why = ", waiting out a quarantine for a prefill worker that died silent" if quiet.awaited_quarantine else ""
        yield f"Quiet moment {number}: {'NOT clean' if quiet.dirt else 'clean'} after {quiet.seconds:.1f} s{why}."


def _memory(run: Run) -> Iterator[str]:
    limits = ", ".join(f"{role} {limit / MB:g} MB" for role, limit in verdict.MAX_GROWTH_BYTES.items())
    judged = [(life, grown) for life in run.lives if (grown := verdict.growth(life))]
    yield (
        f"Growth, from the first third of a life after its first {verdict.WARM_UP_SECONDS} s to the last third. "
        f"Limits: {limits}, {verdict.MAX_GROWTH_DESCRIPTORS} descriptors."
    )
    for life, grown in judged:
        last = life.samples[-1]
        yield (
            f"  {life.name:<13} {last.age:5.0f} s old, {last.resident_bytes / MB:5.0f} MB "
            f"({grown.resident_bytes / MB:+.1f}), {last.descriptors} descriptors ({grown.descriptors:+g})"
        )
    yield f"  {len(run.lives) - len(judged)} of the {len(run.lives)} lives were too short to judge."


def _seconds(run: Run, hits: Sequence[FaultRecord]) -> list[float]:
    return [pause.seconds for hit in hits for pause in impact.pauses(run, hit)]


def _spread(seconds: Sequence[float]) -> str:
    if not seconds:
        return "none"
    high = sorted(seconds)[len(seconds) * 9 // 10]
    return f"median {median(seconds):.2f} s, p90 {high:.2f} s, longest {max(seconds):.2f} s, of {len(seconds)}"


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common() if count) or "none"
