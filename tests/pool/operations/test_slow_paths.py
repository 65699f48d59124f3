"""A fall-back in any process of a real worker reaches its log, its metrics, its routers and `baton up`."""

import json
import os

import pytest

from tests.support.pool import Server, fetch, prompt
from tests.support.retrieval import tiny_encoder
from tests.support.up import baton_up
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

# Only a follower runs it. It reports once a file appears, long after the start.
SITECUSTOMIZE = """
import pathlib, sys, threading, time

def report():
    while not pathlib.Path(__file__).with_name("now").exists():
        time.sleep(0.05)
    from baton.utils.slow_paths import report_slow_path
    report_slow_path("all_reduce", "No peer\\n  access" + "!" * 1000)
    report_slow_path("all_reduce", "Another cause")
    report_slow_path("graphs", "No graphs")

if "baton.worker.tensor_parallel" in sys.orig_argv:
    threading.Thread(target=report, daemon=True).start()
"""


@pytest.fixture
def unusable_gpu(monkeypatch):
    """As in a pod that was given a GPU, under a container runtime that does not mount it."""
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "GPU-0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if os.path.exists("/dev/nvidiactl"):
        pytest.skip("Needs a machine with no GPU")


def test_a_late_report_of_another_rank_reaches_the_router_and_the_metrics(numbered_model, tmp_path, monkeypatch):
    def listed():
        return json.loads(fetch(router.url + "/workers")[1])[0]["slow_paths"]

    def gauges():
        return [worker.metric("baton_slow_path", kind=kind) for kind in ("kernels", "graphs", "all_reduce")]

    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with (
        Server("decode", tmp_path, model=numbered_model, tensor_parallel=2, kv_cache_tokens=4096) as worker,
        Server("router", tmp_path, decode=worker.url) as router,
    ):
        worker.wait_until_ready(), router.wait_until_ready()
        answer = router.complete(prompt(20, 0), 4)
        assert listed() == {} and gauges() == [0, 0, 0] and "degraded" not in worker.log()

        (tmp_path / "now").touch()
        assert eventually(lambda: listed()["graphs"]) == "Rank 1: No graphs"
        assert listed()["all_reduce"] == "Rank 1: No peer access".ljust(400, "!") and gauges() == [0, 1, 1]
        assert router.complete(prompt(20, 0), 4) == answer


def test_baton_serve_says_that_an_encoder_cannot_use_its_gpu(unusable_gpu, tmp_path):
    with Server("serve", tmp_path, forked=True, model=tiny_encoder(tmp_path / "bert", "bert")) as server:
        server.wait_until_ready()
        server.wait_for_log("Ready, but degraded. The model runs on the CPU")


def test_baton_up_ends_its_greeting_with_each_cause(unusable_gpu, numbered_model, tmp_path):
    with baton_up(tmp_path, numbered_model, BATON_KV_CACHE_TOKENS="4096") as up:
        up.wait_for("A prefill worker is degraded")
        up.wait_for("A decode worker is degraded")
        assert "A decode worker is degraded. The model runs on the CPU" in up.log().partition("  curl")[2]
