"""`baton plan`, from its files to its files. All that can be refused is refused before a worker is measured."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from baton.config.manifest import read_pool
from baton.config.spec import PoolSpec, TargetsSpec
from baton.utils.errors import BatonError
from baton.utils.parsing import MAX_YAML_BYTES, read_text
from baton_cli.profiling.profiler import measure
from baton_sim.planner.output import report
from baton_sim.planner.output.manifest import changes_for, rewritten
from baton_sim.planner.parallel_search import find_plan
from baton_sim.planner.profile import as_json, read_profile
from baton_sim.planner.traces import read_trace
from baton_sim.planner.workload import LatencyEstimator, Workload, busiest, steady

MANIFEST, PROFILE, PLOT = "pool.yaml", "profile.json", "plan.svg"
RATES = 0.001, 100_000


@dataclass(frozen=True)
class PlanOptions:
    """The command's flags."""

    file: Path
    trace: Path | None
    rate: float | None
    prompt_tokens: int | None
    answer_tokens: int | None
    first_token_ms: int | None
    inter_token_ms: int | None
    profile: Path | None
    out: Path


def run_plan(asked: PlanOptions, require_engine: Callable[[], None]) -> None:
    spec = _with_targets(read_pool(asked.file).spec, asked)
    if not asked.file.is_file():
        raise BatonError(f"{asked.file} must be a plain file, since the plan is written into a copy of it")
    text, sample = read_text(asked.file, MAX_YAML_BYTES), _read_workload(asked)
    profile = read_profile(asked.profile, spec) if asked.profile else None
    _prepare_folder(asked)
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not profile:
        require_engine()
        profile = measure(spec)
        _write(asked.out / PROFILE, as_json(profile))
        console.print(f"Measured. To plan again without measuring, add --profile {asked.out / PROFILE}\n")

    workload = sample(LatencyEstimator(spec, profile))
    console.print("\n".join(report.premises(spec, profile, workload)))
    plan = find_plan(spec, profile, workload)
    if not plan.chosen:
        raise BatonError(report.conclusion(plan, profile))
    console.print(report.table(plan, profile))
    console.print(report.conclusion(plan, profile), style="bold")
    _write(asked.out / MANIFEST, rewritten(text, changes_for(plan.chosen.layout, spec)).encode())
    if importlib.util.find_spec("matplotlib"):
        from baton_sim.planner.output.plot import draw

        _write(asked.out / PLOT, draw(plan, spec, profile))
        console.print(f"Wrote {asked.out / MANIFEST} and {asked.out / PLOT}")
    else:
        console.print(f"Wrote {asked.out / MANIFEST}. For a plot too, install Baton with its [plot] extra.")


def _with_targets(spec: PoolSpec, asked: PlanOptions) -> PoolSpec:
    first = asked.first_token_ms or spec.targets.first_token_ms
    inter = asked.inter_token_ms or spec.targets.inter_token_ms
    if not first or not inter:
        field, flag = ("interTokenMs", "--inter-token-ms") if first else ("firstTokenMs", "--first-token-ms")
        raise BatonError(f"A plan needs both targets. Set spec.targets.{field} in {asked.file}, or give {flag}.")
    targets = TargetsSpec.model_validate({"firstTokenMs": first, "interTokenMs": inter})
    return spec.model_copy(update={"targets": targets})


def _read_workload(asked: PlanOptions) -> Callable[[LatencyEstimator], Workload]:
    rate, tokens_in, tokens_out = asked.rate, asked.prompt_tokens, asked.answer_tokens
    if rate is not None and not RATES[0] <= rate <= RATES[1]:
        raise BatonError(f"--rate must be from {RATES[0]} to {RATES[1]} requests a second")
    if asked.trace and not tokens_in and not tokens_out:
        _, trace = read_trace(asked.trace)
        return lambda sums: busiest(trace, rate, sums)
    if not asked.trace and rate and tokens_in and tokens_out:
        return lambda sums: steady(rate, tokens_in, tokens_out, sums)
    raise BatonError("Give a workload: either --trace, or all of --rate, --prompt-tokens and --answer-tokens.")


def _prepare_folder(asked: PlanOptions) -> None:
    try:
        asked.out.mkdir(parents=True, exist_ok=True)
        for name in (MANIFEST, PLOT) if asked.profile else (MANIFEST, PLOT, PROFILE):
            for given in filter(None, [asked.file, asked.trace, asked.profile]):
                if (asked.out / name).exists() and given.samefile(asked.out / name):
                    raise BatonError(f"The plan would overwrite {given}. Name another folder with --out.")
    except OSError as error:
        raise BatonError(f"Cannot write to the folder {asked.out}: {error.strerror}") from None


def _write(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise BatonError(f"Cannot write {path}: {error.strerror}") from None
