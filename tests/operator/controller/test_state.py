"""A pool's stored state, with a real operator, API server, routers and workers. The test plays the kubelet."""

import base64
import itertools
import json
import shutil
from contextlib import ExitStack
from functools import partial
from urllib.parse import urlsplit

import pytest

from tests.operator.controller.test_reports import ADDRESS, READY
from tests.pool.operations.test_admin import COUNT, PROMPT, admin, update
from tests.support.calls import Call
from tests.support.checkpoints import reference_tokens
from tests.support.hub import MODEL
from tests.support.lora import Lora
from tests.support.pool import Server, fetch, freeze
from tests.support.publishing import hub_variables, model_versions, push, running_hub, use_hub
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("operator")


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return model_versions(tmp_path_factory, 2)


class Node(ExitStack):
    """Runs the pods of a colocated pool. Mounted ConfigMaps change only at `sync`, which a kubelet does in a minute."""

    def __init__(self, namespace, folder):
        super().__init__()
        self._namespace, self._folder, self._caches = namespace, folder, itertools.count()
        self._running = []

    def create(self, **model):
        self._model = model["source"]
        self._revision = self._namespace.create(model=model, prefill={"replicas": 0})["revision"]
        self._token = base64.b64decode(self._namespace.get("secrets/smollm-token")["data"]["token"]).decode()
        self.sync()

    def sync(self):
        for found in self._namespace.all("configmaps").values():
            for name, text in found["data"].items():
                (draft := self._folder / "draft").write_text(text)
                draft.replace(self._folder / name)

    def worker(self, hub=None, **settings):
        """Each has a hub cache of its own, as a pod has."""
        files = {"state_file": self._folder / "state.json", "adapters_file": self._folder / "adapters.json"}
        prepare = hub and partial(use_hub, hub_variables(hub, self._folder / f"cache-{next(self._caches)}"))
        own = {"model": self._model, "revision": self._revision, "kv_cache_tokens": 4096, "prepare": prepare}
        worker = self._start("decode", **files | own | {"transport": "tcp"} | settings)
        self._namespace.add_pod(f"smollm-decode-{self._revision}", ADDRESS)
        return worker

    def router(self, *workers, **settings):
        decode = ",".join(each.url for each in workers)
        router = self._start("router", **{"decode": decode, "state_from_operator": True} | settings)
        router.pod = self._namespace.add_pod("smollm-router", READY, urlsplit(router.url).port)
        return router

    def lose_every_pod(self):
        while self._running:
            self._running.pop().stop()
        self._namespace.call("DELETE", "pods")

    def _start(self, command, **settings):
        server = self.enter_context(Server(command, self._folder, forked=True, pool_token=self._token, **settings))
        self._running.append(server)
        return server


@pytest.fixture
def node(namespace, tmp_path):
    with Node(namespace, tmp_path) as node:
        yield node


def answer(router, **fields):
    return Call(router, PROMPT, COUNT, **fields).tokens()


def listing(router):
    return {each["url"]: each for each in json.loads(fetch(router.url + "/workers")[1])}


def model_events(namespace):
    return [each["message"] for each in namespace.all("events").values() if each["reason"] == "ModelChanged"]


@pytest.mark.slow
def test_updated_weights_outlast_every_pod_or_else_the_pool_says_why(operator, namespace, node, versions, tmp_path):
    saved, expected = shutil.copytree(versions[1], tmp_path / "step"), reference_tokens(versions[1], PROMPT, COUNT)
    node.create(source=str(versions[0]))
    router = node.router(node.worker()).wait_until_ready()
    fingerprint = update(router, saved)
    freeze(operator.process)  # so only what it had stored before the answer counts
    try:
        node.lose_every_pod()
    finally:
        freeze(operator.process, False)

    assert answer(node.router(node.worker())) == expected  # The mounted file still has no word of the change.
    eventually(lambda: namespace.status()["model"] == {"source": str(saved), "fingerprint": fingerprint})
    eventually(lambda: any(str(saved) in each and fingerprint[:16] in each for each in model_events(namespace)))

    node.lose_every_pod()
    shutil.rmtree(saved)
    router = node.router(worker := node.worker())
    assert str(saved) in namespace.expect("Ready", "False", "RestoreFailed")
    assert worker.probe("/ready") == 503
    admin(router, "update_weights")
    assert answer(router) == reference_tokens(versions[0], PROMPT, COUNT) != expected
    namespace.expect("Ready", "False", "Starting")


@pytest.mark.slow
def test_the_state_of_a_pool_that_has_stored_none_is_taken_from_its_routers(operator, namespace, node, versions):
    """As in an upgrade, and when somebody deletes the ConfigMap."""
    node.create(source=str(versions[0]))
    old_worker = node.worker(state_file=None)
    old = node.router(old_worker, state_from_operator=None).wait_until_ready()
    freeze(operator.process)  # Otherwise it could learn of the update, and be about to store it.
    try:
        update(old, versions[1])
        freeze(old.process)
        namespace.patch(f"pods/{old.pod}", {"metadata": {"labels": {"serving.baton.dev/protocol": None}}})
        namespace.call("DELETE", "configmaps/smollm-state")
    finally:
        freeze(operator.process, False)

    new = node.router(worker := node.worker())
    eventually(lambda: worker.status().fingerprint)
    namespace.expect("Progressing", "False", "NoReports", seconds=90)
    assert worker.probe("/ready") == 503 and "smollm-state" not in namespace.all("configmaps")
    freeze(old.process, False)
    assert answer(new) == reference_tokens(versions[1], PROMPT, COUNT)

    namespace.call("DELETE", "configmaps/smollm-state")
    eventually(lambda: str(versions[1]) in namespace.get("configmaps/smollm-state")["data"]["state.json"])


@pytest.mark.slow
def test_the_first_commit_of_a_model_and_of_an_adapter_holds(namespace, node, versions, tmp_path):
    loras = [Lora(versions[0], tmp_path / f"lora-{seed}", seed) for seed in range(2)]
    expected = [reference_tokens(versions[0], PROMPT, COUNT), loras[0].tokens(PROMPT, COUNT)]

    def answers(router):
        return [answer(router), answer(router, model="sql")]

    with running_hub() as hub:
        first, _ = push(hub, versions[0]), push(hub, loras[0].folder, "sql")
        node.create(source=MODEL, adapters=[{"name": "sql", "source": MODEL, "revision": "sql"}])
        early = node.worker(hub)
        eventually(lambda: early.status().fingerprint, 60)
        push(hub, versions[1]), push(hub, loras[1].folder, "sql")
        late = node.worker(hub)  # Nothing is stored yet, so it resolves the branches anew.
        eventually(lambda: late.status().fingerprint, 60)
        assert late.status().fingerprint != early.status().fingerprint

        assert answers(node.router(early)) == expected
        both = node.router(early, late).wait_until_ready()
        eventually(lambda: listing(both)[late.url]["id"])
        assert [answers(both) for _ in range(3)] == [expected] * 3 and late.probe("/ready") == 503
        eventually(lambda: namespace.status()["model"]["commit"] == first)
        node.sync()
        assert late.process.wait(30) == 1 and f"has pinned {first}" in late.log()

        node.lose_every_pod()
        router = node.router(node.worker(hub))
        assert answers(router) == expected
        admin(router, "release_memory"), admin(router, "resume_memory")
        assert answers(router) == expected
        update(router, versions[1])
        eventually(lambda: namespace.status()["model"].keys() == {"source", "fingerprint"})
