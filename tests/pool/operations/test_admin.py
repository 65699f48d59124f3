"""Releasing memory and replacing weights, on real workers."""

import json
import shutil
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
from safetensors.torch import load_file

from benchmarks.harness.compression import bfloat16_share
from tests.support.calls import Call, in_thread
from tests.support.checkpoints import reference_tokens, tiny_checkpoint
from tests.support.engine_faults import loading_pays, together
from tests.support.lora import Lora, write_list
from tests.support.pool import ADMIN_KEY, EACH_TRANSPORT, eventually, fetch, freeze, prompt
from tests.support.publishing import model_versions
from tests.support.retrieval import reference_vectors, tiny_encoder

PROMPT, COUNT = prompt(150, 0), 12
BOTH = ["weights", "kv_cache"]


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return model_versions(tmp_path_factory, 3)


@pytest.fixture(scope="module")
def answers(versions):
    answers = [reference_tokens(each, PROMPT, COUNT) for each in versions]
    assert len(set(map(str, answers))) == len(versions)
    return answers


def admin(server, route, expect=200, token=ADMIN_KEY, **body):
    status, text = fetch(f"{server.url}/admin/{route}", body, token)
    assert status == expect, text
    return json.loads(text) if status == 200 else json.loads(text)["error"]["message"]


def update(server, source, **fields):
    (fingerprint,) = {
        each["fingerprint"] for each in admin(server, "update_weights", source=str(source), **fields)["workers"]
    }
    return fingerprint


def ask(server):
    call = Call(server, PROMPT, COUNT)
    return call.tokens(), call.usage["prompt_tokens_details"]["cached_tokens"]


def resident(worker):
    return sum(each.memory_full_info().uss for each in worker.processes()[1:])


@pytest.mark.parametrize("transport", EACH_TRANSPORT)
def test_a_pool_finishes_its_requests_releases_takes_new_weights_and_resumes(lab, versions, answers, transport):
    pool = lab.pool(transport, model=versions[0], prepare=(brake := lab.brake()), router={"queue_timeout_seconds": 3})
    router = pool.router
    with brake.applied(0.05):
        running = Call(router, PROMPT, COUNT).wait_for()
        assert [each["released"] for each in admin(router, "release_memory")["workers"]] == [BOTH] * 2
        assert running.tokens() == answers[0]
    assert (router.probe("/ready"), router.probe("/v1/models"), pool.decode.probe("/ready")) == (200, 200, 503)
    (refused := Call(router, PROMPT, COUNT)).assert_refused(503, "unavailable")
    assert "released" in refused.error["message"] and "released" in admin(
        router, "read_weight", 409, name="lm_head.weight"
    )

    fingerprint, moved = update(router, versions[1]), pool.moved_bytes()
    assert [each["released"] for each in admin(router, "resume_memory", tags=["weights"])["workers"]] == [
        ["kv_cache"]
    ] * 2
    waiting = Call(router, PROMPT, COUNT)
    admin(router, "resume_memory")
    assert waiting.tokens() == answers[1] and pool.moved_bytes() > moved
    assert router.request(PROMPT, 1).system_fingerprint == fingerprint[:16]
    assert {each["fingerprint"] for each in pool.listing()} == {fingerprint}

    admin(router, "release_memory", tags=["weights"])
    admin(router, "resume_memory")
    assert ask(router) == (answers[1], 144)
    assert admin(router, "flush_cache") == {"flushed_pages": 10 + 9} and ask(router) == (answers[1], 0)
    admin(router, "update_weights")
    assert ask(router) == (answers[0], 0)
    pool.wait_until_clean()


def test_a_worker_that_restarts_serves_nothing_until_it_has_the_pools_weights(lab, versions, answers, tmp_path):
    pool, saved = lab.pool(model=versions[0]), shutil.copytree(versions[1], tmp_path / "step")
    (saved / "tokenizer.json").unlink()
    update(pool.router, saved)
    pool.router.stop()
    pool.router.start()
    pool.wait_until_ready()
    for worker in (pool.decode, pool.prefill):  # so that only a router which has never made the change knows of it
        worker.stop()
    for worker in (pool.decode, pool.prefill):
        worker.start()
    assert ask(pool.router) == (answers[1], 0)

    shutil.copy(versions[2] / "model.safetensors", saved)
    pool.decode.stop()
    pool.decode.start()
    assert "no longer has the weights" in eventually(lambda: pool.workers()["decode"]["error"], 60)
    assert not pool.workers()["decode"]["ready"]
    pool.router.wait_for_log("gets no requests")
    assert pool.decode.probe("/ready") == 503  # or a rollout would count on it
    update(pool.router, saved)
    assert ask(pool.router) == (answers[2], 0)


@pytest.mark.slow
def test_routers_build_on_each_others_changes_and_a_worker_takes_none_of_its_own(lab, versions, answers):
    pool = lab.pool(model=versions[0])
    other = lab.server("router", prefill=pool.prefill.url, decode=pool.decode.url, disaggregate="always")
    for number in (1, 2, 0, 1):
        admin(pool.router, "release_memory")
        fingerprint = update(pool.router, versions[number])
        assert {each["fingerprint"] for each in admin(other, "resume_memory")["workers"]} == {fingerprint}
        assert ask(other)[0] == answers[number]
    for each in (other, pool.router, pool.prefill):
        each.stop()
    assert "pool's router" in admin(pool.decode, "update_weights", 409, source=str(versions[2]))
    pool.router.start()
    pool.prefill.start()
    eventually(lambda: pool.prefill.probe("/ready") == 200 and pool.prefill.status().fingerprint == fingerprint, 60)


@pytest.mark.slow
def test_a_change_is_not_begun_on_a_stuck_engine(lab, versions):
    server = lab.server("serve", model=versions[0])
    freeze(engine := server.processes()[1])
    eventually(lambda: server.probe("/ready") == 503, 10)
    assert "a stuck engine" in admin(server, "release_memory", 409, timeout=0.2)
    freeze(engine, False)
    admin(server, "release_memory")


def test_weights_that_do_not_fit_change_nothing_and_no_tier_outlives_its_weights(lab, versions, answers, tmp_path):
    brake = lab.brake()
    server = lab.server("serve", model=versions[0], kv_host_size="16Mi", prepare=partial(together, brake, loading_pays))
    cut = shutil.copytree(versions[1], tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-9])
    for body, named in [
        ({"source": str(cut)}, "cut off"),
        ({"source": str(tiny_checkpoint(tmp_path / "deep", num_hidden_layers=2))}, "layers is 2 there, and 3 here"),
        ({"source": str(tmp_path / "absent")}, "not a folder"),
        ({"source": "relative"}, "must be /folder"),
        ({"model_path": str(versions[1])}, "model_path"),
    ]:
        assert named in admin(server, "update_weights", 400, **body)
    with brake.applied(0.2):
        running = Call(server, PROMPT, COUNT).wait_for()
        assert "still has 1 requests" in admin(server, "release_memory", 409, timeout=0.1)
    assert running.tokens() == answers[0] and ask(server) == (answers[0], 144)
    eventually(lambda: server.metric("baton_tier_bytes", tier="host"))
    update(server, versions[1])
    assert ask(server) == (answers[1], 0)
    update(server, versions[0])
    assert ask(server) == (answers[0], 128) and eventually(lambda: server.hits("host")) == 128


@pytest.mark.parametrize("kernels", ["native", pytest.param("torch", marks=pytest.mark.slow)])
def test_every_weight_is_read_back_from_memory(lab, versions, tmp_path, kernels):
    server, saved = (
        lab.server("serve", model=versions[0], kernels=kernels),
        shutil.copytree(versions[1], tmp_path / "step"),
    )
    fingerprint, tensors = update(server, saved), load_file(versions[1] / "model.safetensors")
    shutil.rmtree(saved)
    for name, tensor in tensors.items():
        expected = {
            "name": name,
            "shape": list(tensor.shape),
            "values": tensor[:20].tolist(),
            "fingerprint": fingerprint,
        }
        assert admin(server, "read_weight", name=name, rows=20) == expected
    assert "'absent'" in admin(server, "read_weight", 400, name="absent")


@pytest.mark.slow
def test_ranks_take_weights_from_redis_and_keep_their_adapters(lab, versions, answers, tmp_path, redis):
    lora = Lora(versions[1], tmp_path / "lora", 0)
    listing = write_list(tmp_path / "list.json", one=lora.folder)
    pool = lab.pool("nixl", model=versions[0], tensor_parallel=2, adapters_file=listing, kv_host_size="16Mi")
    assert Call(pool.router, PROMPT, COUNT, model="one").tokens() != lora.tokens(PROMPT, COUNT)
    subprocess.run([sys.executable, "-m", "baton_cli", "push", versions[1], f"{redis.url}/step"], check=True)
    admin(pool.router, "release_memory")
    update(pool.router, f"{redis.url}/step")
    admin(pool.router, "resume_memory")
    assert ask(pool.router) == (answers[1], 0)
    assert Call(pool.router, PROMPT, COUNT, model="one").tokens() == lora.tokens(PROMPT, COUNT)
    update(pool.router, versions[2])
    assert ask(pool.router) == (answers[2], 0) and pool.decode.computed() == 4


@pytest.mark.slow
def test_an_encoder_takes_new_weights(lab, tmp_path):
    old, new = (tiny_encoder(tmp_path / str(seed), "bert", seed=seed) for seed in range(2))
    server = lab.server("serve", model=old)
    admin(server, "release_memory")
    assert fetch(server.url + "/v1/embeddings", {"input": "a"})[0] == 503
    update(server, new)
    admin(server, "resume_memory")
    vector = server.client.embeddings.create(model="model", input="a").data[0].embedding
    np.testing.assert_allclose([vector], reference_vectors(new, ["a"]), atol=1e-4)


@pytest.mark.slow
def test_releasing_returns_nine_tenths_of_the_memory(lab, smollm):
    pool = lab.pool("nixl", model=smollm, kv_cache_tokens=2048, forked=False)
    expected = pool.router.request(tokens := prompt(2040, 0), 4).choices[0].text
    held = {"weights": bfloat16_share() * (smollm / "model.safetensors").stat().st_size, "kv_cache": 2048 * 23040}
    for tag, size in held.items():
        before = [resident(each) for each in (pool.prefill, pool.decode)]
        admin(pool.router, "release_memory", tags=[tag])
        returned = [earlier - resident(each) for earlier, each in zip(before, (pool.prefill, pool.decode), strict=True)]
        print(f"{tag}: {returned} of {size}")
        assert min(returned) >= 0.9 * size
    admin(pool.router, "resume_memory")
    assert (
        pool.router.request(tokens[:200], 4).choices[0].text
        and pool.router.request(tokens, 4).choices[0].text == expected
    )


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["nixl", "tcp"])
def test_twenty_rounds_under_load_blend_no_answer_and_leak_nothing(lab, versions, transport):
    pool, enough, replies, sizes = (
        lab.pool(transport, model=versions[0], decode=[{}, {}], forked=False),
        threading.Event(),
        [],
        [],
    )
    prompts, workers = [prompt(150, seed) for seed in range(4)], pool.living_workers()
    expected = {update(pool.router, each): [reference_tokens(each, it, 30) for it in prompts] for each in versions}

    def client(number):
        sampling = {"temperature": 0, "max_new_tokens": 30, "ignore_eos": True}
        while not enough.is_set():
            status, text = fetch(
                pool.router.url + "/generate", {"input_ids": prompts[number], "sampling_params": sampling}
            )
            replies.append((number, status, json.loads(text)))

    clients = [in_thread(client, number) for number in range(4)]
    try:
        for number in range(20):
            admin(pool.router, "release_memory")
            sizes.append([resident(each) for each in workers])
            fingerprint, moved, count = update(pool.router, versions[number % 3]), pool.moved_bytes(), len(replies)
            admin(pool.router, "resume_memory")
            eventually(lambda: sum(fingerprint in str(each) for each in replies[count:]) >= 8, 60)  # noqa: B023
            assert pool.moved_bytes() > moved
    finally:
        enough.set()
    for each in clients:
        each.result()
    assert [reply for _, status, reply in replies if status != 200] == []
    assert all(
        reply["output_ids"] == expected[reply["meta_info"]["weight_version"]][number] for number, _, reply in replies
    )
    growth = np.array(sizes[-1]) - sizes[4]
    print(f"{len(replies)} answers, growth {growth}")
    assert growth.max() < 8 << 20
    pool.wait_until_clean()
