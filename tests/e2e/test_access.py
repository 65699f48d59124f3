"""Who may change a pool on real pods, and which ports its workers open."""

import base64
import contextlib
import json

import openai
import pytest

from tests.e2e.tiny import start
from tests.support.waiting import eventually

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.timeout(1200)]

_LISTENERS = """
import glob, json

rows = [line.split() for table in glob.glob("/proc/net/tcp*") for line in list(open(table))[1:]]
print(json.dumps([row[1].split(":") for row in rows if row[3] == "0A"]))
"""
_LOOPBACK = {"0100007F", "00000000000000000000000001000000"}


def test_admin_takes_only_the_generated_key_and_an_edit_rotates_it(pool):
    def admits(key):
        with contextlib.suppress(openai.AuthenticationError):
            return "flushed_pages" in pool.admin(client.with_options(api_key=key), "flush_cache")

    pool.kubectl("create", "secret", "generic", "keys", "--from-literal=team=ordinary")
    start(pool, prefill=0, decode=1, router={"replicas": 1, "apiKeySecretName": "keys"})
    # The port-forward ends with the router's process, so this shows that a new key needs no restart.
    with pool.client("ordinary") as client:
        assert client.models.list().data and not admits("ordinary")
        secret = pool.get("bpool/smollm")["status"]["adminKeySecretName"]
        minted = base64.b64decode(pool.get(f"secret/{secret}")["data"]["ADMIN_KEY"]).decode()
        assert admits(minted) and secret in pool.kubectl("events", "--for", "bpool/smollm")

        pool.kubectl("patch", f"secret/{secret}", "-p", json.dumps({"stringData": {"ADMIN_KEY": "second"}}))
        pool.kubectl("annotate", "pod", *pool.pods("router"), "nudge=1")  # the kubelet then refreshes its volumes
        eventually(lambda: admits("second") and not admits(minted), seconds=180, interval=1)


def test_by_default_kv_crosses_by_keyed_tcp_and_ucx_listens_on_no_pod_address(pool):
    def other_ports(role):
        found = json.loads(pool.kubectl("exec", *pool.pods(role), "--", "python", "-c", _LISTENERS))
        return {int(port, 16) for address, port in found if address not in _LOOPBACK} - {8000, 8998}

    start(pool, decode=1)
    with pool.load([100], max_tokens=4, clients=1) as outcomes:
        eventually(outcomes, 60, 1)
    assert pool.metric("prefill", "baton_kv_transfer_bytes_total", transport="tcp") > 0 == pool.nixl_bytes()
    # Decode's one port has just taken that KV, so it is Baton's own.
    assert (len(other_ports("prefill")), len(other_ports("decode"))) == (0, 1)
    assert pool.get("networkpolicy/smollm-workers")["spec"]["policyTypes"] == ["Ingress"]
