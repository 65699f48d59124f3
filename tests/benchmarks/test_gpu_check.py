"""gpu-check without a card: its dry run, its arithmetic, and what it does when a part fails."""

import os
import subprocess
import sys
import time
from functools import partial

import pytest
import torch

from baton.kernels.cuda.prebuild import LATENT, FlashInferModule
from baton.protocol.kv_cache_spec import KVCacheSpec
from benchmarks.gpu_check.catalog import MODELS, PARTS, STEP_PARTS, Sizes
from benchmarks.gpu_check.core_tests import ROOT
from benchmarks.gpu_check.figures import figures
from benchmarks.gpu_check.jobs import Job
from benchmarks.gpu_check.model_steps import ModelSteps, stream_bytes
from benchmarks.gpu_check.processes import JobProcess
from benchmarks.gpu_check.profiling import GPU_CATEGORIES, summarize
from benchmarks.gpu_check.records import Kernel, Machine, Problem, Startup, Step, Transfer, key
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.warm_up import flashinfer_modules

H100 = Machine({"GPU": "H100"}, 3e12, 800e12)


def gpu_check(*arguments, **environment):
    command = [sys.executable, "-m", "benchmarks.gpu_check", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


def step(workload, milliseconds, model="llama-8b", **work):
    return Step(model, workload, workload, milliseconds / 1000, 0, **work)


@pytest.mark.slow
def test_a_dry_run_in_two_parts_gives_one_report_with_every_figure_and_profile(tmp_path):
    for parts in (["decode"], [*(each for each in PARTS if each != "decode"), "--no-warm-up"]):
        ended = gpu_check(*parts, "--dry-run", "--out", tmp_path)
        assert ended.returncode == 0 and "did not finish" not in ended.stderr, ended.stderr
        assert ("Compiling for llama-8b, llama-8b-fp8" in ended.stderr) == (parts == ["decode"])
    records, text = Report(tmp_path).records, (tmp_path / "report.md").read_text()
    steps = {f"{model} {name}" for part in STEP_PARTS.values() for model, names in part.items() for name in names}
    assert records.keys() == {"machine", "run", "tests", "transfer", *MODELS, *steps}
    assert all(records[each].profile.kernels for each in steps)
    assert text.count("## Profile of") == len(steps)
    assert len(found := list(figures(records))) == 27
    assert all(each.value > 0 and each.name in text for each in found)
    assert records["tests"].skipped > 0
    assert 2 < records["qwen3-30b-a3b experts-64"].experts_touched <= 8  # 4 streams take 2 each
    assert records["qwen3.5-35b-a3b-8-layers decode-1"].experts_touched == 2


@pytest.mark.slow
def test_it_exits_with_an_error_without_a_card_or_when_a_part_fails(tmp_path):
    ended = gpu_check("--out", tmp_path, CUDA_VISIBLE_DEVICES="")
    assert ended.returncode == 1 and "finds no NVIDIA GPU" in ended.stderr
    ended = gpu_check("prefill", "--dry-run", "--out", tmp_path, BATON_DTYPE="float7")
    assert ended.returncode == 1 and "Failed: llama-8b, llama-8b-fp8" in ended.stderr
    assert "## llama-8b FAILED" in (tmp_path / "report.md").read_text()


def test_figures_against_their_targets():
    records = [
        H100,
        step("decode-64", 12.5, weight_bytes=15e9, kv_bytes=16.5e9),
        step("prefill-8192", 250, flops=120e12),
        step("prefill-8192", 125, "llama-8b-fp8"),
        step("greedy-256", 9),
        step("penalised-256", 10),
        step("prefill-256", 7.5),
        step("mixed-256", 23),
        step("mixed-2048", 50),  # lacks its chunk
        step("experts-64", 25, "qwen3-30b-a3b", weight_bytes=60e9, kv_bytes=1e9, experts_touched=126),
        Transfer(3e9, 4e9),
    ]
    found = [(round(each.value, 2), each.met) for each in figures({key(each): each for each in records})]
    assert found == [(84, True), (60, False), (2, True), (90, False), (1.15, False), (80, True), (75, True)]


def test_only_the_flashinfer_modules_that_the_parts_need_are_compiled():
    assert flashinfer_modules(["decode", "experts"], list(MODELS)) == [FlashInferModule(torch.bfloat16, 128)]
    assert flashinfer_modules(["transfer"], list(MODELS)) == []
    others = [(each.head_size, each.window) for each in flashinfer_modules(["models"], list(MODELS))]
    assert others == [(128, False), (64, True), (64, False), (LATENT, False), (256, False)]


def test_a_sliding_layer_counts_only_its_window():
    spec = KVCacheSpec(layers=2, kv_heads=8, head_size=64, page_size=16, dtype="bfloat16", windows=(128, 0))
    assert stream_bytes(spec, 2000) == (128 + 2000) * 2 * 8 * 64 * 2


def test_a_profile_sums_kernels_by_name_and_finds_the_gaps_between_them():
    work = [("gpu_memcpy", "copy", 0, 2), ("kernel", "gemm", 70, 30)]  # The first step's gap does not count.
    work += [("kernel", "gemm", 115, 45), ("gpu_memcpy", "copy", 120, 43)]  # The overlap counts once.
    host = [("cuda_runtime", name, 0, 500) for name in ("cudaGraphLaunch", "cudaMemcpyAsync", "cudaEventSynchronize")]
    events = [dict(zip(("cat", "name", "ts", "dur"), each, strict=True)) for each in host + work[::-1]]
    profile = summarize([{"name": "process_name"}, *events], 2, GPU_CATEGORIES)
    assert profile.kernels == [Kernel("gemm", 1, pytest.approx(37.5e-6)), Kernel("copy", 1, pytest.approx(2.5e-6))]
    assert (profile.launches, profile.idle_share) == (1, 15 / 63)


def test_a_report_replaces_a_parts_records_and_starts_anew_on_another_machine(tmp_path):
    first = Report(tmp_path)
    for record in H100, step("decode-1", 6), Problem("transfer", "It broke"), Startup("llama-8b", 1, 1, 1, 1, ["Slow"]):
        first.add(record)
    assert "- llama-8b: Slow" in first.path.read_text() and "It broke" in first.path.read_text()
    second = Report(tmp_path)
    second.forget(["machine", "transfer"])
    second.add(H100)
    assert second.records.keys() == {"machine", "llama-8b decode-1", "llama-8b"}
    second.add(Machine({"GPU": "A100"}, 2e12, 300e12))
    assert Report(tmp_path).records.keys() == {"machine"}


def ending(how):
    yield Transfer(1, 2)
    how()


@pytest.mark.parametrize(
    ("how", "seconds", "message"),
    [
        (partial(os._exit, 7), 30, "ended with status 7"),
        (lambda: 1 / 0, 30, "ZeroDivisionError"),
        pytest.param(partial(time.sleep, 30), 2, "had not finished after 2 s", marks=pytest.mark.slow),
    ],
)
def test_a_job_that_fails_keeps_its_earlier_records(how, seconds, message):
    process = JobProcess(Job("job", lambda: partial(ending, how), []))
    process.start()
    earlier, problem = process.records(seconds)
    assert earlier == Transfer(1, 2) and problem.failed and message in problem.message


@pytest.mark.skipif(torch.cuda.is_available(), reason="the CPU's memory stands in for a card's")
def test_what_does_not_fit_says_so_and_is_no_failure(tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_MEMORY_BYTES", "1000000")
    (problem,) = ModelSteps("llama-8b", ["decode-64"], Sizes(dry_run=True), tmp_path, timed=False)()
    assert (problem.subject, problem.failed) == ("llama-8b decode-64", False) and "does not fit" in problem.message
