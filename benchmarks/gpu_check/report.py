"""The report: Markdown to read, and JSON from which a later part goes on."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from baton.utils.errors import BatonError
from benchmarks.gpu_check.figures import Figure, figures
from benchmarks.gpu_check.records import Machine, Problem, Record, Records, RunDurations, Startup, Step, Tests, key
from benchmarks.reporting.report import markdown

_KERNEL_ROWS, _NAME_CHARACTERS = 16, 100
_Record = TypeVar("_Record")


class Report:
    """It is saved after every record, so a run that is cut short keeps what it has measured."""

    def __init__(self, folder: Path) -> None:
        self.path, self._json = folder / "report.md", folder / "report.json"
        self.records: Records = {}
        with suppress(OSError, msgspec.DecodeError):  # Then it starts anew.
            self.records = msgspec.json.decode(self._json.read_bytes(), type=Records)

    def forget(self, keys: list[str]) -> None:
        """Drops what an earlier run found about these, but for the machine, which `add` compares."""
        for name in keys:
            self.records.pop(key(Problem(name, "")), None)
            if name != "machine":
                self.records.pop(name, None)

    def add(self, record: Record) -> None:
        """Figures from another machine, commit or size do not belong in the same report."""
        earlier = self.records.get("machine")
        if isinstance(record, Machine) and isinstance(earlier, Machine) and earlier.versions != record.versions:
            self.records.clear()
        self.records[key(record)] = record
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._json.write_bytes(msgspec.json.encode(self.records))
            self.path.write_text("\n\n".join([summary(self.records), *_profiles(self.records)]) + "\n")
        except OSError as error:
            raise BatonError(f"Cannot write {self.path}: {error.strerror}") from None


def summary(records: Records) -> str:
    """All but the profiles."""
    return "\n\n".join(["# gpu-check", *_machine(records), *_figures(records), *_startup(records), *_problems(records)])


def _all(records: Records, kind: type[_Record]) -> list[_Record]:
    return [each for each in records.values() if isinstance(each, kind)]


def _machine(records: Records) -> Iterator[str]:
    for machine in _all(records, Machine):
        limits = f"{machine.bytes_per_second / 1e9:,.0f} GB/s, and {machine.flops_per_second / 1e12:,.1f} TFLOP/s"
        yield "\n".join(f"- {name}: {value}" for name, value in (machine.versions | {"measured": limits}).items())
    for run in _all(records, RunDurations):
        compiling = f"{run.flashinfer:.0f} s compiled FlashInfer's modules, and {run.triton:.0f} s Triton's kernels"
        yield f"The last run ({', '.join(run.parts)}) took {run.total:.0f} s. Of those, {compiling}."
    for tests in _all(records, Tests):
        counts = f"{tests.passed} passed, {len(tests.failed)} failed and {tests.skipped} skipped"
        yield f"Of the core tests, {counts}, in {tests.seconds:.0f} s."


def _figures(records: Records) -> Iterator[str]:
    if rows := [_figure_row(each) for each in figures(records)]:
        yield "## Targets\n\nThey are set for an H100."
        yield markdown([["step", "figure", "target", "result", "from"], *rows])


def _figure_row(figure: Figure) -> list[str]:
    share = figure.unit.startswith("%")
    target = f"at least {figure.at_least}" if figure.at_least else f"at most {figure.at_most}"
    verdict = ["", ""] if figure.met is None else [target + "%" * share, "met" if figure.met else "MISSED"]
    return [figure.name, f"{figure.value:.{1 if share else 2}f}{figure.unit}", *verdict, figure.basis]


def _startup(records: Records) -> Iterator[str]:
    if not (models := _all(records, Startup)):
        return
    rows = [["model", "weights, GB", "kernels, s", "loading, s", "pool and graphs, s", "first steps, s"]]
    for each in models:
        first = sum(step.first_seconds for step in _all(records, Step) if step.model == each.model)
        values = each.weight_bytes / 1e9, each.kernels, each.weights, each.graphs, first
        rows.append([each.model, *(f"{value:.1f}" for value in values)])
    yield "## Start-up\n\nThe times include compiling what the warm-up has not. The weights come from the page cache."
    yield markdown(rows)
    slow = [f"- {each.model}: {detail}" for each in models for detail in each.slow_paths]
    yield "\n".join(["## Slow paths\n", *(slow or ["None was reported."])])


def _problems(records: Records) -> Iterator[str]:
    for each in _all(records, Problem):
        yield f"## {each.subject} {'FAILED' if each.failed else 'does not fit this card'}"
        yield f"```\n{each.message.strip()}\n```"


def _profiles(records: Records) -> Iterator[str]:
    for step in _all(records, Step):
        if not (profile := step.profile):
            continue
        total, calls = sum(each.seconds for each in profile.kernels), sum(each.calls for each in profile.kernels)
        yield f"## Profile of {step.model}: {step.description}"
        yield (
            f"A step takes {1000 * step.seconds:.2f} ms. Under the profiler, the host makes {profile.launches:.0f} "
            f"launches, {calls:.0f} kernels and copies take {1000 * total:.2f} ms, "
            f"and the device is idle for {profile.idle_share:.1%} of the time."
        )
        rows = [["ms", "share", "calls", "µs a call", "kernel"]]
        for each in profile.kernels[:_KERNEL_ROWS]:
            times = [f"{1000 * each.seconds:.3f}", f"{each.seconds / total:.1%}", f"{each.calls:g}"]
            name = each.name.removeprefix("void ")[:_NAME_CHARACTERS].replace("|", "/")
            rows.append([*times, f"{1e6 * each.seconds / each.calls:.1f}", f"`{name}`"])
        yield markdown(rows)
