"""A worker inside real limits, as a stranger, with a Service's variables in its way."""

import os
import re

import pytest

from tests.e2e.pool import Pool
from tests.support import SMOLLM

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(1200)]


def test_a_worker_follows_its_limits_or_says_what_does_not_fit(tools, namespace, tmp_path):
    pool = Pool(tools, namespace, tmp_path)
    pool.kubectl("create", "service", "clusterip", "baton", "--tcp=80")
    stranger = {"spec": {"enableServiceLinks": True, "securityContext": {"runAsUser": 54321}}}
    resources = {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"cpu": "1500m", "memory": "2Gi"}}
    spec = {
        "model": {"source": os.environ.get("E2E_MODEL", SMOLLM)},
        "prefill": {"replicas": 0},
        "decode": {"resources": resources, "template": stranger},
        "router": {"template": stranger},
    }
    pool.apply(**spec)
    pool.expect("Ready", "Serving")
    with pool.client() as client:
        name = client.models.list().data[0].id
        assert client.completions.create(model=name, prompt="One, two,", max_tokens=2).usage.completion_tokens == 2

    (worker,) = pool.pods("decode")
    probe = "import os; print(os.getuid(), os.statvfs('/').f_flag & os.ST_RDONLY, os.environ['BATON_PORT'][:6])"
    assert pool.kubectl("exec", worker, "--", "python", "-c", probe).split() == ["54321", "1", "tcp://"]
    threads, mebibytes = re.search(r"threads (\d+),.* \(([\d,]+) MiB\)", pool.kubectl("logs", worker)).groups()
    assert int(threads) == 1 and 512 < int(mebibytes.replace(",", "")) < 2048 - 512

    pool.edit(decode={"resources": {"limits": {"memory": "700Mi"}}})
    assert "does not fit" in pool.expect("Progressing", "PodFailed")["message"]
