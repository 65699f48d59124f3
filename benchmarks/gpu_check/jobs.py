"""What each process of gpu-check does. A job prepares without the device, and returns the work that needs it."""

import platform
import subprocess
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from baton.utils.cgroups import cpu_limit
from benchmarks.gpu_check.catalog import Sizes, workloads_of
from benchmarks.gpu_check.core_tests import ROOT, run_core_tests
from benchmarks.gpu_check.model_steps import ModelSteps
from benchmarks.gpu_check.records import Machine, Record, Transfer, step_key
from benchmarks.harness.hardware import measure_limits
from benchmarks.reporting.report import processor

Work = Callable[[], Iterator[Record]]


class Job(NamedTuple):
    name: str
    prepare: Callable[[], Work]
    keys: list[str]  # of the records that it replaces


def plan_jobs(parts: list[str], models: list[str], sizes: Sizes, scratch: Path, timed: bool) -> list[Job]:
    """Each model is loaded once for all its parts. The tests come last, so that they find the kernels compiled."""
    jobs = [Job("machine", partial(partial, _machine, sizes), ["machine"])] if timed else []
    for model in models:
        if workloads := workloads_of(model, parts):
            keys = [model, *(step_key(model, each) for each in workloads)]
            jobs.append(Job(model, partial(ModelSteps, model, workloads, sizes, scratch, timed), keys))
    if timed and "transfer" in parts:
        jobs.append(Job("transfer", partial(partial, _transfer, sizes.dry_run), ["transfer"]))
    if timed and "tests" in parts:
        jobs.append(Job("tests", partial(partial, run_core_tests, scratch, sizes.dry_run), ["tests"]))
    return jobs


def _machine(sizes: Sizes) -> Iterator[Record]:
    versions = {"processor": f"{processor()}, {cpu_limit():g} cores"}
    if not sizes.dry_run:
        card = torch.cuda.get_device_properties(0)
        versions["GPU"] = f"{card.name}, {card.total_memory / 2**30:.0f} GiB, sm_{card.major}{card.minor}"
        versions["driver"] = _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        versions["CUDA"] = str(torch.version.cuda)
    versions |= {"commit": _first_line("git", "describe", "--always", "--dirty"), "Python": platform.python_version()}
    for package in ("torch", "triton", "flashinfer-python"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    if sizes.dry_run:
        versions["dry run"] = "tiny shapes on a CPU, so the figures mean nothing"
    if sizes.layers:
        versions["layers"] = f"only {sizes.layers} of each model, so the figures are not those of the targets"
    limits = measure_limits()
    yield Machine(versions, limits.bytes_per_second, limits.flops_per_second)


def _first_line(*command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
        return output.partition("\n")[0]
    return "unknown"


def _transfer(dry_run: bool) -> Iterator[Record]:
    from benchmarks.transfer.staging import compare

    yield Transfer(**(compare("cpu", tokens=128, turns=1) if dry_run else compare("cuda")))
