"""The Redis that a pool gets when it needs one and names none."""

import pytest

from tests.operator.harness import main_container, variables
from tests.operator.resources.test_render import spec_of
from tests.support.apiserver import Refused
from tests.support.waiting import eventually


def test_it_comes_and_goes_with_the_need_and_replaces_no_worker(operator, namespace):
    revision = namespace.serving_pool()
    assert namespace.edit(routing={"sharedQueue": True})["revision"] == revision
    redis, router = (namespace.get(f"deployments/smollm-{role}") for role in ("redis", "router"))
    options = dict(zip(*[iter(main_container(redis)["args"])] * 2, strict=True))
    assert (options["--maxmemory-policy"], options["--appendonly"]) == ("noeviction", "yes")
    assert variables(redis)["REDIS_PASSWORD"] == variables(router)["BATON_REDIS_PASSWORD"]
    assert namespace.get("services/smollm-redis")["spec"]["ports"][0]["port"] == 6379

    waiting = {"reason": "ImagePullBackOff", "message": "no such image"}
    status = {
        "name": "main",
        "image": "x",
        "imageID": "",
        "ready": False,
        "restartCount": 0,
        "state": {"waiting": waiting},
    }
    pod = namespace.add_pod("smollm-redis", {"containerStatuses": [status]})  # in a restricted namespace
    assert pod in namespace.expect("Progressing", "False", "ImagePullFailed")
    namespace.expect("Ready", "True", "Serving")

    assert namespace.edit(redis={"url": "redis://theirs:6379/1"})["revision"] == revision
    eventually(lambda: "smollm-redis" not in namespace.all("deployments") | namespace.all("services"))
    assert variables(namespace.get("deployments/smollm-router"))["BATON_REDIS_URL"] == "redis://theirs:6379/1"


@pytest.mark.parametrize(
    "spec",
    [
        {"redis": {"url": "redis://:secret@host:6379"}},
        {"redis": {"url": "host:6379"}},
        {"model": {"source": "redis://:secret@host/name"}},
        {"kvCache": {"hostSize": "4GB"}},
        {"kvCache": {"diskSize": -1}},
    ],
)
def test_the_api_server_and_the_command_refuse_the_same(namespace, spec):
    with pytest.raises(Refused, match=next(iter(spec))):
        namespace.create(**spec)
    with pytest.raises(ValueError, match=next(iter(spec))):
        spec_of(**spec)
