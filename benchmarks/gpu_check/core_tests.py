"""Runs the core of the `gpu` tests: each kind of kernel, graphs and overlap, without the sweeps over models."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from baton.utils.cgroups import cpu_limit
from benchmarks.gpu_check.records import Problem, Record, Tests

ROOT = Path(__file__).parents[2]
CORE = Path("tests/gpu/core.txt")  # pytest's arguments, one on each line
_MAX_PROCESSES = 8  # Each holds a CUDA context.
_OUTPUT_CHARACTERS = 6000


def run_core_tests(scratch: Path, dry_run: bool) -> Iterator[Record]:
    """In a dry run they are all collected, and skip."""
    results, start = scratch / "tests.xml", time.perf_counter()
    processes = 0 if dry_run else min(int(cpu_limit()), _MAX_PROCESSES)
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"-n={processes}", f"--junitxml={results}"]
    command = [sys.executable, "-m", "pytest", *options, f"--basetemp={scratch / 'tests'}", f"@{CORE}"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    ended = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    failed = [each.attrib["name"] for each in cases if any(child.tag in ("failure", "error") for child in each)]
    skipped = sum(each.find("skipped") is not None for each in cases)
    yield (tests := Tests(len(cases) - len(failed) - skipped, skipped, failed, time.perf_counter() - start))
    if ended.returncode or not (tests.passed or dry_run):
        output = ended.stdout.decode(errors="replace")[-_OUTPUT_CHARACTERS:]
        yield Problem("tests", f"{output}\npytest exited with {ended.returncode}, and {tests.passed} tests passed")
