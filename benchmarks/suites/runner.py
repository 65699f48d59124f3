"""Runs the suites, and saves each as it ends."""

import asyncio
import dataclasses
import importlib
import tempfile
from argparse import Namespace
from collections.abc import Iterable
from functools import cached_property
from importlib.util import find_spec

import torch

from baton.store.weights.source import fetch_model, served_name
from baton.utils.cgroups import cpu_limit
from baton.utils.errors import BatonError
from baton_sim.planner.traces import TraceRequest, read_trace
from benchmarks.harness import hardware, random_model
from benchmarks.loadgen import traces
from benchmarks.reporting import report, results
from benchmarks.reporting.results import Results, Samples, progress
from benchmarks.suites import (
    adapters,
    goodput,
    memory,
    observability,
    precisions,
    scale,
    serving,
    speculation,
    structured,
    tiers,
)

_TARGET_FLAGS = "tight", "loose", "chunks"


class SuiteRunner:
    """What the suites share. Each part is made when it is first needed."""

    def __init__(self, options: Namespace, scratch: str) -> None:
        self._options, self._scratch = options, scratch
        self._trace = _read_trace(options) if options.trace else None  # a bad file is refused before anything runs

    @cached_property
    def model(self) -> str:
        return str(self._options.model or random_model.default_model(self._scratch))

    @cached_property
    def limits(self) -> hardware.Limits:
        return hardware.measure_limits()

    def left_out(self, suite: str) -> str | None:
        if suite == "trace" and not self._trace:
            return "it needs --trace FILE"
        if suite in ("memory", "shifting", "draft") and torch.cuda.is_available():
            return "its models and loads are sized for CPUs"
        if suite == "host" and not (find_spec("triton") and find_spec("flashinfer")):
            return "it needs Triton and FlashInfer, which `make test` installs on Linux"
        if suite == "speculation" and torch.cuda.is_available() and not self._options.model:
            return "random weights cannot edit a text, so it needs --model"
        if suite == "structured" and torch.cuda.is_available() and not self._options.model:
            return "a grammar needs a real tokenizer, so it needs --model"
        if suite in ("router", "transfer", "retrieval") and torch.cuda.is_available():
            try:
                fetch_model(random_model.SMOLLM)
            except BatonError as error:
                return f"it needs {random_model.SMOLLM}. {error}".rstrip(".")
        return None

    async def measure(self, suite: str) -> tuple[Samples, list[str]]:
        """The samples, and notes on how they were taken."""
        repeats = self._options.repeats
        if suite in ("router", "overload", "transfer", "scheduler", "retrieval", "host"):
            module = importlib.import_module("benchmarks.router" if suite == "router" else f"benchmarks.suites.{suite}")
            return await module.measure(repeats), [module.NOTE] if suite in ("overload", "retrieval", "host") else []
        if suite == "memory":
            return await memory.measure(), [memory.NOTE]
        if suite == "draft":
            models = random_model.SMOLLM_LARGE, random_model.SMOLLM
            return await speculation.measure_draft_model(*models, repeats), [speculation.draft_model_note(*models)]
        notes = [f"Model: {served_name(self.model)}."]
        if suite == "speculation":
            return await speculation.measure(self.model, repeats), [*notes, speculation.NOTE]
        if suite == "structured":
            return await structured.measure(self.model, repeats), [*notes, structured.NOTE]
        if suite == "tiers":
            return await tiers.measure(self.model, repeats), [*notes, tiers.NOTE]
        if suite == "adapters":
            return await adapters.measure(self.model, repeats), [*notes, adapters.NOTE]
        if suite == "observability":
            return await observability.measure(self.model, repeats), [*notes, observability.NOTE]
        if suite == "scale":
            return await scale.measure(self.model), [*notes, scale.NOTE]
        if suite == "precisions":
            larger = [random_model.SMOLLM_LARGE] if self.model == random_model.SMOLLM else []
            return await precisions.measure([self.model, *larger], repeats), [*notes, precisions.NOTE]
        if suite in ("trace", "shifting"):
            shifting = goodput.SHIFTING_REQUESTS, _with_flags(goodput.SHIFTING, self._options, _TARGET_FLAGS)
            load = self._trace if self._trace and suite == "trace" else shifting
            return await goodput.measure(self.model, *load, repeats), [*notes, goodput.note(*load)]
        read, computed = self.limits.bytes_per_second / 1e9, self.limits.flops_per_second / 1e9
        notes.append(f"Measured limits: {read:.1f} GB/s and {computed:.0f} GFLOP/s. Medians of {repeats}.")
        job = self.model, self._options.workloads, repeats, self.limits
        if suite == "serve":
            return await serving.serve(*job), notes
        return await serving.pair(*job), [*notes, serving.PAIR_NOTE]


def _with_flags(plan: goodput.Plan, options: Namespace, names: Iterable[str]) -> goodput.Plan:
    return dataclasses.replace(plan, **{name: value for name in names if (value := getattr(options, name))})


def _read_trace(options: Namespace) -> tuple[list[TraceRequest], goodput.Plan]:
    kind, requests = read_trace(options.trace)
    plan = _with_flags(goodput.PLANS[kind], options, ["requests", "shrink", "max_prompt", *_TARGET_FLAGS])
    return traces.excerpt(requests, plan.requests, plan.shrink, plan.max_prompt), plan


def run(options: Namespace) -> tuple[Results, list[str]]:
    """Return what was measured, and why any suite failed. One failure does not cost the other suites."""
    saved = results.load(options.results) if options.results.exists() else {}
    gpu = f"{torch.cuda.get_device_name()}, with " if torch.cuda.is_available() else ""
    machine = f"{gpu}{report.processor()}, {cpu_limit():g} cores"
    found, failures = {}, []
    with tempfile.TemporaryDirectory() as scratch:
        bench = SuiteRunner(options, scratch)
        for suite in options.suites:
            if reason := bench.left_out(suite):
                print(f"The suite {suite} is left out: {reason}.\n")
                continue
            progress(f"Suite {suite}")
            title = f"trace {options.trace.stem}" if suite == "trace" else suite
            try:
                samples, notes = asyncio.run(bench.measure(suite))
            except BatonError as error:
                failures.append(f"The suite {suite} failed: {error}")
                progress(failures[-1])
                continue
            found[title] = results.record(machine, notes, samples)
            results.save(options.results, saved | found)
    return found, failures
