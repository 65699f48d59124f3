"""Adapters in real pools, as they come, change and go."""

import itertools
import json
import shutil
import threading

import pytest

from tests.support.calls import Call, in_thread
from tests.support.checkpoints import reference_tokens, tiny_checkpoint
from tests.support.engine_faults import loading_pays
from tests.support.folders import edit_json
from tests.support.lora import Lora, write_list
from tests.support.pool import eventually, fetch, prompt, with_numbered_tokens

PROMPT = prompt(300, 0)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return with_numbered_tokens(tiny_checkpoint(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def loras(base, tmp_path_factory):
    made = [Lora(base, tmp_path_factory.mktemp("adapter"), seed, r=8, target_modules="all-linear") for seed in range(2)]
    assert len({str(each) for each in [reference_tokens(base, PROMPT, 8), *(it.tokens(PROMPT, 8) for it in made)]}) == 3
    return made


def models(server):
    return {each["id"]: each.get("parent") for each in json.loads(fetch(server.url + "/v1/models")[1])["data"]}


def ask(server, model, count=8, **fields):
    call = Call(server, PROMPT, count, model=model, **fields)
    return call.tokens(), call.usage["prompt_tokens_details"]["cached_tokens"]


def test_the_base_model_an_adapter_and_a_salt_share_nothing_in_any_dialect(lab, base, loras, tmp_path):
    edit_json(shutil.copytree(loras[0].folder, tmp_path / "dora") / "adapter_config.json", use_dora=True)
    listing = write_list(tmp_path / "list.json", one=loras[0].folder, two=loras[1].folder, bad=tmp_path / "dora")
    pool, plain = lab.pool(model=base, adapters_file=listing), reference_tokens(base, PROMPT, 8)
    router, (one, two) = pool.router, (each.tokens(PROMPT, 8) for each in loras)
    assert models(router) == {"model": None, "one": "model", "two": "model"}
    assert [ask(router, "model"), ask(router, "one"), ask(router, "model", cache_salt="one")] == [
        (plain, 0),
        (one, 0),
        (plain, 0),
    ]
    assert ask(router, "one") == (one, 288) and pool.decode.computed() == 4

    sampling = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": [PROMPT] * 3, "lora_path": ["two", None, "one"], "sampling_params": sampling}
    assert [each["output_ids"] for each in json.loads(fetch(router.url + "/generate", body)[1])] == [two, plain, one]
    assert (
        json.loads(fetch(router.url + "/v1/completions", {"model": "two", "prompt": [5], "max_tokens": 1})[1])["model"]
        == "two"
    )
    status, text = fetch(router.url + "/generate", {"input_ids": [5], "lora_path": "/etc"})
    assert (status, json.loads(text)["error"]["param"]) == (404, "lora_path")
    (refused := Call(router, PROMPT, 1, model="bad")).assert_refused(400, "invalid_request")
    assert "use_dora" in refused.error["message"]
    eventually(lambda: [each["in_slot"] for each in pool.workers()["decode"]["adapters"]] == [True, True, False])


def test_new_weights_under_an_old_name_hit_in_no_tier(lab, base, loras, tmp_path, redis):
    folder = shutil.copytree(loras[0].folder, tmp_path / "adapter")
    tiers = {
        "kv_host_size": "16Mi",
        "kv_disk_size": "16Mi",
        "kv_disk_path": tmp_path,
        "kv_shared": True,
        "redis_url": redis.url,
    }
    listing = write_list(tmp_path / "list.json", same=folder)
    server = lab.server("serve", model=base, adapters_file=listing, prepare=loading_pays, **tiers)
    assert [ask(server, "same") for _ in range(2)] == [(loras[0].tokens(PROMPT, 8), cached) for cached in (0, 288)]
    eventually(lambda: all(server.metric("baton_tier_bytes", tier=tier) for tier in ("host", "disk", "redis")))
    shutil.copy(loras[1].folder / "adapter_model.safetensors", folder)
    eventually(lambda: server.log().count("Loaded the adapter same") == 2)
    assert eventually(lambda: (answer := ask(server, "same"))[1] != 288 and answer) == (loras[1].tokens(PROMPT, 8), 0)


def test_a_stream_outlives_its_worker_and_then_its_adapter(lab, base, loras, tmp_path):
    listing, brake = write_list(tmp_path / "list.json", one=loras[0].folder), lab.brake()
    pool = lab.pool(model=base, adapters_file=listing, decode=[{}, {}], prepare=brake)
    with brake.applied(0.1):
        call = Call(pool.router, PROMPT, 150, model="one").wait_for(3)
        next(each for each in pool.decodes if each.jobs()).stop()
        call.wait_for(len(call.chunks) + 3)
        write_list(listing)
        eventually(lambda: "one" not in models(pool.router))
        assert not call.ended
    assert call.tokens() == loras[0].tokens(PROMPT, 150) and pool.resumptions()
    Call(pool.router, PROMPT, 1, model="one").assert_refused(404, "model_not_found")


@pytest.mark.slow
def test_under_load_an_adapter_that_comes_and_goes_never_gives_the_base_models_answer(lab, base, loras, tmp_path):
    listing, enough, calls = tmp_path / "list.json", threading.Event(), []
    pool = lab.pool(model=base, adapters_file=listing, decode=[{}, {}])
    pool.decodes[1].stop()

    def client():
        while not enough.wait(0.02):
            calls.append(Call(pool.router, PROMPT, 8, model="one").wait())

    def after_a_call_that(status):
        count = len(calls)
        eventually(lambda: any(call.status == status for call in calls[count:]))

    clients = [in_thread(client) for _ in range(3)]
    try:
        for listed in [False, True, False, True, False, True]:
            write_list(listing, **{"one": loras[0].folder} if listed else {})
            after_a_call_that(200 if listed else 404)
        pool.decodes[1].start()
        pool.wait_until_ready()
        pool.decodes[0].stop()
        eventually(pool.decodes[1].computed)
        after_a_call_that(200)
    finally:
        enough.set()
    for each in clients:
        each.result()
    expected = loras[0].tokens(PROMPT, 8)
    assert all(call.tokens() == expected if call.status == 200 else call.status in (404, 503) for call in calls)
    pool.wait_until_clean()


@pytest.mark.slow
def test_eight_adapters_on_the_real_model_through_four_slots_equal_peft(lab, smollm, tmp_path):
    (folder := tmp_path / "numbered").mkdir()
    loras = {f"a{seed}": Lora(smollm, tmp_path / f"a{seed}", seed, strength=0.25) for seed in range(8)}
    listing = write_list(tmp_path / "list.json", **{name: each.folder for name, each in loras.items()})
    pool = lab.pool(
        model=with_numbered_tokens(smollm, folder), dtype="float32", adapters_file=listing, kv_cache_tokens=2048
    )
    tokens = [504, 3575, 282, 4649, 314, 7042, 30, 657, 314]
    calls = [(name, Call(pool.router, tokens, 12, model=name)) for name in itertools.chain(loras, ["model"], loras)]
    answers = [(name, call.tokens()) for name, call in calls]
    expected = {name: each.tokens(tokens, 12) for name, each in loras.items()} | {
        "model": reference_tokens(smollm, tokens, 12)
    }
    assert answers == [(name, expected[name]) for name, _ in calls] and len(set(map(str, expected.values()))) == 9
    assert (
        len(pool.decode.status().slots) == 4
        and pool.decode.metric("baton_adapter_loads_total") >= 8
        and pool.moved_bytes()
    )
