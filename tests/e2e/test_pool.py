"""The life of a pool of the real model, on real pods."""

import contextlib
import json
import os
from urllib.parse import urlsplit

import openai
import pytest
import yaml

from tests.e2e.pool import Pool
from tests.support.tools import ROOT
from tests.support.waiting import eventually

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(1800)]


@pytest.fixture
def example():
    example = yaml.safe_load((ROOT / "examples/kind.yaml").read_text())
    model = example["spec"]["model"]
    model["source"] = os.environ.get("E2E_MODEL", model["source"])
    return example


def test_the_life_of_a_pool(tools, namespace, tmp_path, example):
    pool = Pool(tools, namespace, tmp_path)
    pool.kubectl("apply", "-f", "-", stdin=json.dumps(example))
    assert pool.expect("Ready", "Serving")["status"] == "True"
    print(pool.kubectl("get", "bpool"))
    eventually(lambda: pool.ready_workers() == ["decode", "prefill"], interval=1)
    pool.ask_for_capital("France", "Paris")

    # More replicas: the running workers stay, and the router finds the new one.
    first = pool.pods("decode")
    pool.edit(decode={"replicas": 2})
    eventually(lambda: pool.ready_workers() == ["decode", "decode", "prefill"], seconds=600, interval=3)
    eventually(lambda: pool.get("bpool/smollm")["status"]["decode"] == {"desired": 2, "ready": 2, "updated": 2})
    assert set(first) < set(pool.pods("decode"))
    pool.edit(decode={"replicas": 1})

    # A deleted Deployment comes back, and its new pod pairs with the decode worker that stayed.
    (lost,) = pool.pods("prefill")
    pool.kubectl("delete", "deployment", "-l", "serving.baton.dev/role=prefill")
    pool.kubectl("wait", f"pod/{lost}", "--for=delete", "--timeout=3m")
    pool.expect("Progressing", "Complete")
    assert pool.ready_workers() == ["decode", "prefill"]
    pool.ask_for_capital("Italy", "Rome")
    # Pods share no memory, so UCX has only TCP between them.
    assert eventually(lambda: pool.get("bpool/smollm")["status"]["transfer"], interval=1)["path"] == "tcp"

    pool.kubectl("delete", "bpool/smollm")
    kinds = "bpool,deployments,replicasets,pods,services,endpointslices,secrets,networkpolicies,poddisruptionbudgets"
    eventually(lambda: pool.kubectl("get", kinds, "-o", "name") == "", seconds=180, interval=2)


@pytest.mark.slow
def test_a_pool_is_given_keys_and_a_stream_outlives_its_pod(tools, namespace, tmp_path, example):
    pool, spec = Pool(tools, namespace, tmp_path), example["spec"]
    spec["model"] |= {"name": "model", "dtype": "float32"}  # in bfloat16, a resumed stream may take another turn
    spec["prefill"]["replicas"], spec["decode"]["replicas"] = 0, 2
    spec["router"] = {"replicas": 1}
    pool.kubectl("apply", "-f", "-", stdin=json.dumps(example))
    pool.expect("Ready", "Serving")
    (open_router,), workers = pool.pods("router"), pool.pods("decode")

    # The Secret is missing: the status names it, and no router is left open.
    pool.edit(router={"apiKeySecretName": "keys"})
    assert "/secrets/keys holds no key" in pool.expect("Ready", "PodFailed")["message"]
    pool.kubectl("wait", f"pod/{open_router}", "--for=delete", "--timeout=1m")
    pool.kubectl("create", "secret", "generic", "keys", "--from-literal=team=first")
    pool.kubectl("delete", "pod", *pool.pods("router"))  # sooner than the kubelet's next try
    pool.expect("Ready", "Serving")
    assert pool.pods("decode") == workers

    with pool.client("first") as client:

        def admits(key):
            with contextlib.suppress(openai.AuthenticationError):
                return client.with_options(api_key=key).models.list().data

        def seen_by_router():
            return client.get(str(client.base_url).replace("/v1/", "/workers"), cast_to=object)

        assert admits("first") and not admits("second")
        eventually(lambda: sum(worker["ready"] for worker in seen_by_router()) == 2, seconds=600, interval=1)

        request = {"model": "model", "prompt": "One, two,", "max_tokens": 300, "temperature": 0}
        request["extra_body"] = {"ignore_eos": True}
        with client.completions.create(**request, stream=True) as stream:
            text = next(stream).choices[0].text
            (busy,) = eventually(lambda: [worker["url"] for worker in seen_by_router() if worker["running"]])
            address = f"--field-selector=status.podIP={urlsplit(busy).hostname}"
            pool.kubectl("delete", "pod", address, "--wait=false")
            text += "".join(chunk.choices[0].text for chunk in stream)
        assert pool.metric("router", "baton_resumptions_total") == 1
        assert text == client.completions.create(**request).choices[0].text

        # The port-forward ends with the router's process, so this shows that a new key needs no restart.
        pool.kubectl("patch", "secret/keys", "-p", json.dumps({"stringData": {"team": "second"}}))
        pool.kubectl("annotate", "pod", *pool.pods("router"), "nudge=1")  # the kubelet then refreshes its volumes
        eventually(lambda: admits("second") and not admits("first"), seconds=180, interval=1)
