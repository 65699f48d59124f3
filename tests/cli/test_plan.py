"""`baton plan`, run as a user runs it."""

import json
import os
import pty
import subprocess
import sys
import termios
from contextlib import suppress
from xml.etree import ElementTree

import pytest
import yaml
from typer.testing import CliRunner

from baton.config.manifest import read_pool
from baton.utils.errors import BatonError
from baton_cli.commands import app
from baton_cli.local.up import _ready_message
from baton_cli.profiling.calibration import READY_MESSAGE
from baton_cli.profiling.profiler import share_of
from baton_sim.planner.output.manifest import changes_for, rewritten
from baton_sim.planner.profile import as_json, read_profile
from baton_sim.planner.replay import PoolLayout
from tests.sim.planner.synthetic_profile import pool, profile_of
from tests.support.checkpoints import tiny_checkpoint
from tests.support.up import BATON, baton_up

OTHER = "# Mine\napiVersion: v1\nkind: ConfigMap\ndata: {time: 1:30,   mode: 0755}  # as it is\n---\n"
POOL = """apiVersion: serving.baton.dev/v1alpha1
kind: InferencePool
metadata: {name: mine, labels: {team: "007", café: 'on'}}
spec:
  model: {source: made/up}
  prefill: &both
    maxReplicas: 2
    engine: {maxRequests: 64}
  decode: *both
  targets: {firstTokenMs: 1000}
"""
STEADY = ["--rate=6", "--prompt-tokens=200", "--answer-tokens=2"]
WITHOUT_EXTRAS = "import sys; sys.modules.update(torch=None, numpy=None, matplotlib=None); import baton_cli.__main__"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pool.yaml").write_text(OTHER + POOL)
    (tmp_path / "profile.json").write_bytes(as_json(profile_of()))
    return tmp_path


def plan(*flags):
    done = CliRunner().invoke(
        app, ["plan", "-f", "pool.yaml", "--profile=profile.json", *flags], catch_exceptions=False
    )
    assert done.exit_code == 0, done.output
    return done.stdout


def test_it_says_that_colocated_wins_and_draws_both(folder):
    said = plan(*STEADY, "--inter-token-ms=500")
    assert "Colocated wins: 2 workers" in said and "saves nothing" in said
    spec = read_pool(folder / "plan/pool.yaml").spec
    assert (spec.prefill.replica_limit, spec.decode.replicas, spec.targets.inter_token_ms) == (0, 2, 500)
    assert f"maxBatchTokens: {spec.decode.engine.max_batch_tokens}" in said
    drawn = set(ElementTree.parse(folder / "plan/plan.svg").getroot().itertext())
    assert {"Colocated: 0 + 2", "Fixed split: 2 + 1", "Elastic roles: 1 + 1", "target: 500 ms"} <= drawn
    assert (folder / "pool.yaml").read_text() == OTHER + POOL


def test_the_base_install_plans_a_split_for_a_trace_with_a_progress_bar(folder):
    # Any step with a prompt in it takes 30 ms, which no stream may see.
    (folder / "profile.json").write_bytes(as_json(profile_of(chunks={30: 0.03, 60: 0.06})))
    rows = [f"{at / 8},201,30" for at in range(40)]
    (folder / "trace.csv").write_text("\n".join(["seconds,ContextTokens,GeneratedTokens", *rows]))
    flags = ["-f", "pool.yaml", "--profile=profile.json", "--trace=trace.csv", "--inter-token-ms=20"]
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command, shown = [sys.executable, "-c", WITHOUT_EXTRAS, "plan", *flags], b""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, text=True) as process:
        os.close(terminal)
        with open(screen, "rb", buffering=0) as output, suppress(OSError):
            while piece := output.read(4096):
                shown += piece
        said = process.stdout.read()
    assert "Splitting wins: 2 prefill and 1 decode, a ratio of 2:1, as a fixed split" in said, shown
    assert b"Simulating" in shown and "[plot] extra" in said
    spec = read_pool(folder / "plan/pool.yaml").spec
    assert (spec.prefill.replicas, spec.decode.replicas, spec.routing.disaggregate) == (2, 1, "always")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ([*STEADY, "--inter-token-ms=9"], "No pool meets.* only one stream takes 10.0 ms"),
        ([*STEADY, "--inter-token-ms=50", "--first-token-ms=150"], "No pool meets.* takes 200 ms to prefill a prompt"),
        (STEADY, "Set spec.targets.interTokenMs in pool.yaml, or give --inter-token-ms"),
        (["--rate=1", "--inter-token-ms=50"], "Give a workload"),
        ([*STEADY, "--inter-token-ms=50", "--trace=trace.csv"], "Give a workload"),
        (["--inter-token-ms=50", "--trace=trace.csv"], "Cannot read trace.csv"),
        ([*STEADY, "--inter-token-ms=50", "--rate=nan"], "--rate must be from"),
        ([*STEADY, "--inter-token-ms=50", "--out=."], "would overwrite pool.yaml"),
        ([*STEADY, "--inter-token-ms=50", "--out=pool.yaml"], "Cannot write to the folder"),
    ],
)
def test_it_says_why_there_is_no_plan_and_writes_none(folder, flags, reason):
    with pytest.raises(BatonError, match=reason):
        plan(*flags)
    assert not (folder / "plan/pool.yaml").exists() and (folder / "pool.yaml").read_text() == OTHER + POOL


def test_it_says_what_went_wrong_in_the_largest_pools_that_it_tried(folder):
    (folder / "profile.json").write_bytes(as_json(profile_of(jitter=0.5)))
    (folder / "trace.csv").write_text("seconds,ContextTokens,GeneratedTokens\n0,20,20\n1,20,20")
    with pytest.raises(BatonError, match=r"Even with \d+ colocated workers, ITL .* \d+ split workers, ITL"):
        plan("--trace=trace.csv", "--inter-token-ms=11")


@pytest.mark.parametrize(
    "text",
    [
        POOL,
        POOL.replace("decode: *both", "decode:\n    <<: *both") + "---\n" + OTHER,
        OTHER + POOL + "...\n",
        OTHER + "".join(f"  {line}\n" for line in POOL.splitlines()) + "---\n" + OTHER,
        "--- " + json.dumps(yaml.safe_load(POOL)),
        json.dumps({"kind": "List", "items": [{"kind": "Secret"}, yaml.safe_load(POOL)]}),
    ],
    ids=["alias", "merge", "end", "indented", "json", "list"],
)
def test_the_manifest_keeps_all_but_the_layout(tmp_path, text):
    (path := tmp_path / "pool.yaml").write_text(text)
    spec = read_pool(path).spec
    path.write_text(new := rewritten(text, changes_for(PoolLayout(3, 1, "always", 32), spec)))
    expected = spec.model_dump()
    expected["prefill"] |= {"replicas": 3, "max_replicas": 3}
    expected["decode"]["engine"]["max_batch_tokens"], expected["routing"]["disaggregate"] = 32, "always"
    assert read_pool(path).spec.model_dump() == expected
    assert new.count(OTHER) == text.count(OTHER) and '"007"' in new and "café" in new


def test_a_worker_gets_its_resources_or_else_its_share(monkeypatch):
    monkeypatch.setattr("baton_cli.profiling.profiler.cpu_limit", lambda: 12)
    monkeypatch.delenv("BATON_THREADS", raising=False)
    monkeypatch.setenv("BATON_API_KEYS", "secret")
    resources = {"requests": {"cpu": 1, "memory": "2Gi"}, "limits": {"cpu": "2500m"}}
    spec = pool(prefill={"resources": resources}, decode={"replicas": 2})
    prefill, decode = share_of(spec, "prefill"), share_of(spec, "decode")
    assert (prefill["BATON_THREADS"], prefill["BATON_MEMORY_BYTES"], decode["BATON_THREADS"]) == (
        "2",
        str(2 << 30),
        "4",
    )
    assert "BATON_API_KEYS" not in decode
    with pytest.raises(BatonError, match=r"spec\.decode\.resources: cpu must be"):
        share_of(pool(decode={"resources": {"limits": {"cpu": "many"}}}), "decode")


def test_measuring_finds_its_pool_in_the_greeting_of_baton_up():
    greeting = _ready_message("http://127.0.0.1:1234", "team/model", "generate", keyed=False)
    assert READY_MESSAGE.match(greeting.lstrip()).groups() == ("team/model", "http://127.0.0.1:1234")


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "window"), [(1, 64), (2, None)])
def test_it_measures_a_real_worker_and_baton_up_runs_its_manifest(folder, ranks, window):
    model = tiny_checkpoint(folder / "model", architecture="mistral", sliding_window=window)
    document = yaml.safe_load(POOL)
    role = {"engine": {"kvCacheTokens": 2048, "tensorParallel": ranks}}
    document["spec"] = {"model": {"source": str(model)}, "prefill": role, "decode": role}
    (folder / "pool.yaml").write_text(json.dumps(document))
    targets = ["--first-token-ms=9000", "--inter-token-ms=9000"]
    subprocess.run([*BATON, "plan", "-f", "pool.yaml", *STEADY, "--rate=0.1", *targets], check=True, timeout=240)
    worker = read_profile(folder / "plan/profile.json", read_pool(folder / "plan/pool.yaml").spec).decode
    assert (worker.kv_tokens, worker.kv_bytes_per_token) == (2048, 3 * 2 * 2 * 64 * 4) and len(worker.chunks) > 1
    assert worker.windows == (window or 0,)
    with baton_up(folder, "-f", "plan/pool.yaml") as up:
        up.wait_for("Serving model at")


@pytest.mark.slow
def test_a_worker_that_cannot_load_says_why(folder):
    source = f"source: {tiny_checkpoint(folder / 'model')}, maxContextTokens: 5000"
    (folder / "pool.yaml").write_text(POOL.replace("source: made/up", source))
    command = [*BATON, "plan", "-f", "pool.yaml", *STEADY, "--inter-token-ms=50"]
    said = subprocess.run(command, capture_output=True, text=True, timeout=240).stderr
    assert "Cannot measure a decode worker: max_context_tokens (maxContextTokens) is 5000" in said
