"""`baton plan`. It validates every input before it measures a worker, then searches and writes the results."""

import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rich.console import Console

from baton.config.manifest import read_pool
from baton.config.spec import PoolSpec, TargetsSpec
from baton.utils.errors import BatonError
from baton.utils.parsing import MAX_YAML_BYTES, read_text
from baton_cli.profiling.profiler import measure
from baton_cli.server_setup import require_engine
from baton_sim.planner.output import report
from baton_sim.planner.output.manifest import changes_for, rewritten
from baton_sim.planner.parallel_search import find_plan
from baton_sim.planner.profile import as_json, read_profile
from baton_sim.planner.traces import read_trace
from baton_sim.planner.workload import LatencyEstimator, Workload, busiest, steady

MANIFEST, PROFILE, PLOT = "pool.yaml", "profile.json", "plan.svg"
RATES = 0.001, 100_000


class LoadOptions(NamedTuple):
    trace: Path | None
    rate: float | None
    prompt_tokens: int | None
    answer_tokens: int | None


def run_plan(file: Path, load: LoadOptions, ttft: int | None, itl: int | None, saved: Path | None, out: Path) -> None:
    """`ttft` and `itl` are targets in milliseconds, which replace the manifest's."""
    spec = _with_targets(file, ttft, itl)
    if not file.is_file():
        raise BatonError(f"{file} must be a plain file, since the plan is written into a copy of it")
    text, sample = read_text(file, MAX_YAML_BYTES), _read_workload(*load)
    profile = read_profile(saved, spec) if saved else None
    _prepare_folder(out, [MANIFEST, PLOT] if saved else [MANIFEST, PLOT, PROFILE], [file, load.trace, saved])
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not profile:
        require_engine()
        profile = measure(spec)
        _write(out / PROFILE, as_json(profile))
        console.print(f"Measured. To plan again without measuring, add --profile {out / PROFILE}\n")

    workload = sample(LatencyEstimator(spec, profile))
    console.print("\n".join(report.assumptions(spec, profile, workload)))
    plan = find_plan(spec, profile, workload)
    if not plan.chosen:
        raise BatonError(report.conclusion(plan, profile))
    console.print(report.table(plan, profile))
    console.print(report.conclusion(plan, profile), style="bold")
    _write(out / MANIFEST, rewritten(text, changes_for(plan.chosen.layout, spec)).encode())
    if importlib.util.find_spec("matplotlib"):
        from baton_sim.planner.output.plot import draw

        _write(out / PLOT, draw(plan, spec, profile))
        console.print(f"Wrote {out / MANIFEST} and {out / PLOT}")
    else:
        console.print(f"Wrote {out / MANIFEST}. For a plot too, install Baton with its [plot] extra.")


def _with_targets(file: Path, first: int | None, inter: int | None) -> PoolSpec:
    spec = read_pool(file).spec
    first, inter = first or spec.targets.first_token_ms, inter or spec.targets.inter_token_ms
    if not first or not inter:
        field, flag = ("interTokenMs", "--inter-token-ms") if first else ("firstTokenMs", "--first-token-ms")
        raise BatonError(f"A plan needs both targets. Set spec.targets.{field} in {file}, or give {flag}.")
    targets = TargetsSpec.model_validate({"firstTokenMs": first, "interTokenMs": inter})
    return spec.model_copy(update={"targets": targets})


def _read_workload(
    trace: Path | None, rate: float | None, tokens_in: int | None, tokens_out: int | None
) -> Callable[[LatencyEstimator], Workload]:
    if rate is not None and not RATES[0] <= rate <= RATES[1]:
        raise BatonError(f"--rate must be from {RATES[0]} to {RATES[1]} requests a second")
    if trace and not tokens_in and not tokens_out:
        return partial(busiest, read_trace(trace)[1], rate)
    if not trace and rate and tokens_in and tokens_out:
        return partial(steady, rate, tokens_in, tokens_out)
    raise BatonError("Give a workload: either --trace, or all of --rate, --prompt-tokens and --answer-tokens.")


def _prepare_folder(out: Path, outputs: list[str], inputs: list[Path | None]) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name in outputs:
            for given in filter(None, inputs):
                if (out / name).exists() and given.samefile(out / name):
                    raise BatonError(f"The plan would overwrite {given}. Name another folder with --out.")
    except OSError as error:
        raise BatonError(f"Cannot write to the folder {out}: {error.strerror}") from None


def _write(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise BatonError(f"Cannot write {path}: {error.strerror}") from None
