"""Tests Baton on this machine's GPU, and measures it against its targets on random weights. It needs no network."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch

from baton.utils.errors import BatonError
from benchmarks.gpu_check.catalog import MODELS, PARTS, Sizes
from benchmarks.gpu_check.jobs import plan_jobs
from benchmarks.gpu_check.processes import GpuProperties, JobProcess, find_gpu
from benchmarks.gpu_check.records import Problem, Record, RunDurations, Step, key
from benchmarks.gpu_check.report import Report, summary
from benchmarks.gpu_check.warm_up import warm_up
from benchmarks.reporting.results import progress
from benchmarks.run import count


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; they add to one report. Default: all")
    add("--models", nargs="+", choices=MODELS, default=list(MODELS), help="default: all")
    add("--out", type=Path, default=Path("build/gpu-check"), metavar="FOLDER", help="default: %(default)s")
    add("--dry-run", action="store_true", help="tiny shapes on the CPU, to check gpu-check itself")
    add("--layers", type=count, help="cut each model to this many layers")
    add("--no-warm-up", action="store_true", help="leave out the stage that compiles, as after an earlier run")
    add("--timeout", type=count, default=600, metavar="SECONDS", help="of each model or part. Default: %(default)s")
    options = parser.parse_args(arguments)
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(PARTS)}")
    return options


def _run(options: argparse.Namespace, gpu: GpuProperties | None) -> list[Problem]:
    """Jobs prepare in parallel, and then run one at a time."""
    parts, report, problems, start = options.parts or list(PARTS), Report(options.out), [], time.monotonic()
    compiling = (0.0, 0.0) if options.no_warm_up else warm_up(parts, options.models, gpu, options.timeout)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        jobs = plan_jobs(parts, options.models, Sizes(options.dry_run, options.layers), Path(scratch), timed=True)
        processes = [stack.enter_context(JobProcess(each)) for each in jobs]
        for process in processes:
            process.wait_until_prepared(options.timeout)
        for process in processes:
            report.forget(process.job.keys)
            process.start()
            for record in process.records(options.timeout):
                progress(f"{time.monotonic() - start:5.1f} s  {_progress_line(record)}")
                problems += [record] if isinstance(record, Problem) and record.failed else []
                report.add(record)
            if problems and process.job.name == "machine":
                return problems
    report.add(RunDurations(parts, *compiling, time.monotonic() - start))
    print(summary(report.records), f"The report, with its profiles, is {report.path}", sep="\n\n")
    return problems


def _progress_line(record: Record) -> str:
    if isinstance(record, Step):
        return f"{key(record)}: {'profiled' if record.profile else f'{1000 * record.seconds:.2f} ms'}"
    return f"{key(record)}: {record.message}" if isinstance(record, Problem) else key(record)


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    gpu = None
    if options.dry_run:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not (gpu := find_gpu()):
        cause = "" if torch.version.cuda else "It is a build for CPUs: remove .venv, and run `make gpu-check` again. "
        sys.exit(f"Error: torch finds no NVIDIA GPU. {cause}--dry-run tries gpu-check on a CPU.")
    try:
        problems = _run(options, gpu)
    except BatonError as error:
        sys.exit(f"Error: {error}")
    if problems:
        sys.exit(f"Failed: {', '.join(each.subject for each in problems)}")


if __name__ == "__main__":
    main()
