"""`helm upgrade` from the previous release, under load. Its chart comes from git, and its image from a variable."""

import os
import subprocess

import pytest

from benchmarks.harness.control_plane import CHART
from tests.e2e.pool import IMAGE, install
from tests.e2e.tiny import pool_with, start, steady_load
from tests.support.tools import ROOT
from tests.support.waiting import eventually

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.timeout(1800)]

# The previous release sets no request, and its routers would starve while new pods start on a small node.
ROUTER = {"resources": {"requests": {"cpu": "100m"}}}


@pytest.fixture
def previous_image():
    if not (image := os.environ.get("E2E_PREVIOUS_IMAGE")):
        pytest.fail("Set E2E_PREVIOUS_IMAGE to a cpu image of the commit in scripts/previous-release.", pytrace=False)
    return image


@pytest.fixture
def pool(tools, unserved_namespace, tmp_path, models, previous_image):
    commit = (ROOT / "scripts/previous-release").read_text().strip()
    archive = subprocess.check_output(["git", "archive", commit, "charts/baton"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive, check=True)
    install(tools, tmp_path / "charts/baton", previous_image, f"watchNamespace={unserved_namespace}")
    return pool_with(models, tools, unserved_namespace, tmp_path)


def upgrade(pool):
    install(pool.tools, CHART, IMAGE, f"watchNamespace={pool.namespace}")
    eventually(lambda: "operator" in pool.get("bpool/smollm")["status"], 120, 1)


def finishes(pool):
    def images():
        pods = pool.get("pods", "-l", "serving.baton.dev/role in (prefill, decode, router)")["items"]
        return {pod["spec"]["containers"][0]["image"] for pod in pods}

    eventually(lambda: images() == {IMAGE}, 900, 3)
    pool.expect("Progressing", "Complete")
    eventually(lambda: not pool.get("pods", "-l", "serving.baton.dev/temporary")["items"], 120, 2)


def test_an_upgrade_fails_no_request_and_keeps_updated_weights(pool, references):
    start(pool, router=ROUTER)
    eventually(lambda: pool.ready_workers() == ["decode", "decode", "prefill"], 300, 2)
    with pool.client() as client:
        pool.admin(client, "update_weights", source="/new")
    with steady_load(pool, references, first="new") as next_answers:
        upgrade(pool)
        finishes(pool)
        assert next_answers() == {"new"}
    assert pool.get("bpool/smollm")["status"]["model"]["source"] == "/new"


def test_a_pinned_pool_with_a_shared_queue_serves_on_and_follows_when_it_is_unpinned(pool, references, previous_image):
    start(pool, prefill=0, decode=1, image=previous_image, routing={"sharedQueue": True}, router=ROUTER)
    eventually(lambda: pool.metric("router", "baton_shared_queue_up") == 1, 120, 1)
    before = {role: pool.pods(role) for role in ("decode", "router", "redis")}
    with steady_load(pool, references) as next_answers:
        upgrade(pool)
        pool.expect("Progressing", "OutdatedImage", "Set spec.image")
        assert next_answers() == {"old"} and {role: pool.pods(role) for role in before} == before

        pool.edit(image=None)
        finishes(pool)
        assert next_answers() == {"old"} and pool.pods("redis") == before["redis"]
