"""Rollouts, upgrades and lost pods under load, and what the status says when pods cannot run."""

import json

import pytest

from benchmarks.harness.control_plane import CHART
from tests.e2e.pool import RELEASE
from tests.e2e.tiny import WORKERS, start, steady_load
from tests.support.waiting import eventually

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(1800)]


def test_lost_pods_a_bad_roll_a_good_one_and_a_scale_down_fail_no_request(pool, references):
    start(pool, router={"replicas": 2}, transfer={"transport": "nixl"})
    eventually(
        lambda: [pool.get("bpool/smollm")["status"][role]["ready"] for role in ("decode", "router")] == [2, 2], 120, 1
    )
    with steady_load(pool, references) as next_answers:
        pool.kubectl("delete", "pod", *(pool.pods(role)[0] for role in ("prefill", "decode", "router")))
        assert next_answers() == {"old"}

        pool.edit(model={"source": "/no/such/model"})
        pool.expect("Progressing", "PodFailed", "/no/such/model")
        pool.expect("Ready", "Serving")
        assert next_answers() == {"old"} and "ModelRefused" in pool.kubectl("events", "--for", "bpool/smollm")

        pool.edit(model={"source": "/new"})
        pool.expect("Progressing", "Complete")
        assert next_answers() == {"new"} and len(pool.get("deployments")["items"]) == 3
        assert pool.nixl_bytes() > 0

        before = pool.pods("decode")
        pool.edit(decode={"replicas": 1}, router={"replicas": 1})
        eventually(lambda: len(set(before) & set(pool.kubectl("get", "pods").split())) == 1, 120, 1)
        assert next_answers() == {"new"}


@pytest.mark.slow
def test_a_helm_upgrade_replaces_every_pod_and_fails_no_request(tools, pool, references, next_image):
    def pods():
        return {name for role in ("prefill", "decode", "router") for name in pool.pods(role)}

    start(pool)
    revision, before = pool.get("bpool/smollm")["status"]["revision"], pods()
    repository, _, tag = next_image.rpartition(":")
    values = ",".join(f"{image}.repository={repository},{image}.tag={tag}" for image in ("image", "workerImage"))
    with steady_load(pool, references) as next_answers:
        tools.helm("upgrade", *RELEASE, CHART, "--reuse-values", "--set-string", values, "--wait")
        eventually(lambda: pool.get("bpool/smollm")["status"]["revision"] != revision, 120, 1)
        pool.expect("Progressing", "Complete")
        assert next_answers() == {"old"} and not pods() & before
    tools.helm("rollback", *RELEASE)


@pytest.mark.slow
def test_with_no_free_resources_a_rollout_waits_and_then_gets_through_without_surge(pool, references):
    start(pool, prefill=2)
    pool.expect("Progressing", "Complete")
    with steady_load(pool, references) as next_answers:
        pool.kubectl("create", "quota", "room", "--hard=pods=7")  # with the routers and the client
        eventually(lambda: pool.get("quota/room")["status"]["used"]["pods"] == "7")
        pool.edit(model={"source": "/new"})
        pool.expect("Progressing", "NoRoom", "exceeded quota")
        pool.edit(rollout={"maxSurge": 0})
        pool.expect("Progressing", "Complete")
        assert next_answers() == {"new"}


@pytest.mark.slow
def test_the_status_says_why_pods_do_not_run_and_a_read_only_cache_is_no_reason(pool, tools, request):
    def tries(reason, saying, **spec):
        sizes = {"prefill": {"replicas": 0}, "decode": WORKERS | spec.pop("decode", {})}
        pool.apply(**{"model": {"source": "/old"}} | sizes | spec)
        pool.expect("Ready", reason, saying)

    tries("NoRoom", "nvidia.com/gpu", decode={"resources": {"limits": {"nvidia.com/gpu": 9}}})
    tries("ImagePullFailed", "localhost/no-such-image", image="localhost/no-such-image:1")
    tries("PodFailed", "ran out of memory", decode={"resources": {"limits": {"memory": "40Mi"}}})
    tries("PodFailed", 'secret "absent" not found', model={"source": "/old", "secretName": "absent"})
    tries("NoRdma", "no RDMA device", transfer={"transport": "rdma"})
    events = pool.kubectl("events", "--for", "bpool/smollm")
    assert all(reason in events for reason in ("Unschedulable", "ImagePullFailed", "OutOfMemory", "NoRdma"))

    storage = {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
    folder = {"hostPath": {"path": "/run/baton-e2e", "type": "DirectoryOrCreate"}, "capacity": {"storage": "1Mi"}}
    claim = {"volumeName": pool.namespace, "resources": {"requests": {"storage": "1Mi"}}}
    for kind, spec in [("PersistentVolume", folder), ("PersistentVolumeClaim", claim)]:
        document = {"apiVersion": "v1", "kind": kind, "metadata": {"name": pool.namespace}, "spec": storage | spec}
        pool.kubectl("create", "-f", "-", stdin=json.dumps(document))
    request.addfinalizer(lambda: tools.kubectl("delete", "pv", pool.namespace, "--wait=false"))
    ours = WORKERS["template"]["spec"]
    read_only = {
        "spec": ours | {"volumes": [*ours["volumes"], {"name": "cache", "persistentVolumeClaim": {"readOnly": True}}]}
    }
    tries(
        "Serving",
        "decode 1/1",
        model={"source": "/old", "cacheClaimName": pool.namespace},
        decode={"template": read_only},
    )
    probe = "import os; print(os.statvfs('/cache').f_flag & os.ST_RDONLY)"
    assert pool.kubectl("exec", *pool.pods("decode"), "--", "python", "-c", probe).strip() == "1"
