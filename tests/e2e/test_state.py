"""Updated weights on real pods, when every one of those is lost."""

import base64

import pytest

from tests.e2e.tiny import start, steady_load
from tests.support.waiting import eventually

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.timeout(1200)]


def test_updated_weights_outlast_every_pod_or_else_the_pool_is_not_ready(pool, references):
    def lose_every_pod():
        pool.kubectl("delete", "pods", "-l", "serving.baton.dev/pool", "--grace-period=1")

    start(pool, prefill=0, decode=1, router={"replicas": 1})
    key = base64.b64decode(pool.get("secret/smollm-admin-key")["data"]["ADMIN_KEY"]).decode()
    with pool.client(key) as client:
        (worker,) = pool.admin(client, "update_weights", source="/new")["workers"]
    lose_every_pod()
    pool.kubectl("rollout", "status", "deployment", "-l", "serving.baton.dev/pool", "--timeout=5m")
    with steady_load(pool, references, first="new"):
        served = {"source": "/new", "fingerprint": worker["fingerprint"]}
        eventually(lambda: pool.get("bpool/smollm")["status"]["model"] == served, 60, 1)
    assert "Serving /new" in pool.kubectl("events", "--for", "bpool/smollm")

    pool.kubectl("patch", "configmap/new", "--type=merge", "-p", '{"data": {"config.json": null}}')
    lose_every_pod()
    pool.expect("Ready", "RestoreFailed", "/new")
