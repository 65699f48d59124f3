"""Rooms and limits, as a router or a client might get them wrong."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import msgspec
import openai
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from baton.protocol.wire import CARD_PATH, LINK_PATH
from tests.support.calls import Call
from tests.support.checkpoints import reference_tokens, tiny_checkpoint
from tests.support.pool import (
    EACH_TRANSPORT,
    TOKEN,
    Server,
    eventually,
    fetch,
    running_pool,
    tokens_in,
    with_numbered_tokens,
)

PROMPT = random.Random(0).choices(range(3, 259), k=40)


@pytest.fixture(scope="module", params=EACH_TRANSPORT)
def pool(request, numbered_model, tmp_path_factory):
    limits = {"prefill": {"max_context_tokens": 400}, "decode": {"kv_cache_tokens": 512, "prefix_cache": False}}
    logs = tmp_path_factory.mktemp("logs")
    with running_pool(numbered_model, logs, transport=request.param, forked=True, **limits) as pool:
        yield pool
        pool.wait_until_clean()


def link_to(worker, token=TOKEN):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return connect(worker.url.replace("http", "ws") + LINK_PATH, additional_headers=headers, proxy=None, max_queue=None)


def status_of(worker):
    with link_to(worker) as link:
        return msgspec.msgpack.decode(link.recv())


def open_call(link, call, dispatch):
    link.send(msgspec.msgpack.encode({"type": "OpenCall", "call": call, "dispatch": dispatch}))


def events_on(link):
    for message in link:
        if isinstance(news := msgspec.msgpack.decode(message), list):
            yield from news


def job_for(worker, prompt=PROMPT, count=3, token=TOKEN):
    fingerprint = json.loads(fetch(worker.url + CARD_PATH, token=token)[1])["fingerprint"]
    job = {"id": str(random.random()), "fingerprint": fingerprint, "prompt": prompt, "max_tokens": count}
    return job | {"sampling": {"temperature": 0}}


def send_to_one(worker, host, room, prompt=PROMPT, token=TOKEN, **fields):
    """Send one worker a request whose room is at `host`, and return its events."""
    room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": status_of(host)["bootstrap_port"], "bootstrap_room": room}
    last = ("Failed", "KVTransferred") if worker.command == "prefill" else ("Failed",)
    events = []
    with link_to(worker, token) as link:
        open_call(link, 0, {"job": job_for(worker, prompt, token=token)} | room | fields)
        for _, event in events_on(link):
            events.append(event)
            if event["type"] in last or event.get("finish"):
                return events


@pytest.mark.parametrize(("role", "missing"), [("prefill", "decode"), ("decode", "prefill")])
def test_a_request_that_reaches_only_one_worker_expires(pool, role, missing):
    computed = pool.prefill.computed()
    last = send_to_one(getattr(pool, role), pool.prefill, 1, wait_seconds=0.2)[-1]
    assert last["type"] == "Failed" and f"did not reach the {missing} worker" in last["message"]
    assert pool.prefill.computed() == computed
    pool.wait_until_clean()


@pytest.mark.parametrize(("twice", "other"), [("prefill", "decode"), ("decode", "prefill")])
def test_a_room_used_twice_refuses_the_second_and_serves_the_first(pool, numbered_model, twice, other):
    with ThreadPoolExecutor() as threads:
        first = threads.submit(send_to_one, getattr(pool, twice), pool.prefill, 2)
        eventually(lambda: pool.workers()[twice]["running"] + pool.workers()[twice]["waiting"])
        assert send_to_one(getattr(pool, twice), pool.prefill, 2)[-1]["message"] == "Room 2 is already in use."
        events = send_to_one(getattr(pool, other), pool.prefill, 2) + first.result()
    assert [token for event in events for token in event.get("tokens", [])] == reference_tokens(
        numbered_model, PROMPT, 3
    )
    pool.wait_until_clean()


def test_prefill_and_decode_with_different_prompts_give_no_text(pool):
    with ThreadPoolExecutor() as threads:
        prefill = threads.submit(send_to_one, pool.prefill, pool.prefill, 3, [5, *PROMPT[1:]])
        decode = send_to_one(pool.decode, pool.prefill, 3)
    assert [event["type"] for event in decode] == ["Admitted", "Failed"]
    assert "different prompts" in decode[-1]["message"] and prefill.result()[-1] == decode[-1]


@pytest.mark.parametrize("prompt", [[], [-1, 5], [5, 259], [5]])
def test_a_worker_checks_a_job_for_itself(pool, prompt):
    (event,) = send_to_one(pool.decode, pool.prefill, 4, prompt)
    assert event["code"] == "invalid_request" and event["param"] in ("prompt", "bootstrap_room")


def test_bad_jobs_harm_no_other_on_their_link(pool, numbered_model):
    good, tokens, refused = {"job": job_for(pool.decode, count=20)}, [], []
    with link_to(pool.decode) as link:
        for call, dispatch in enumerate([good, {"job": "text"}, good, {"job": job_for(pool.decode, [-1])}]):
            open_call(link, call, dispatch)
        events = events_on(link)
        while len(tokens) < 20 or len(refused) < 3:
            call, event = next(events)
            tokens += event.get("tokens", [])
            refused += [(call, event["code"])] if event["type"] == "Failed" else []
    assert refused == [(call, "invalid_request") for call in (1, 2, 3)]
    assert tokens == reference_tokens(numbered_model, PROMPT, 20)


def test_the_end_of_a_link_cancels_its_jobs_and_no_others(pool):
    def waiting_half(room):
        address = {"bootstrap_host": "127.0.0.1", "bootstrap_port": status_of(pool.prefill)["bootstrap_port"]}
        return {"job": job_for(pool.decode), "bootstrap_room": room} | address

    with link_to(pool.decode) as staying:
        open_call(staying, 0, waiting_half(10))
        with link_to(pool.decode) as leaving:
            open_call(leaving, 0, waiting_half(11))
            open_call(leaving, 1, waiting_half(12))
            eventually(lambda: pool.decode.pages("in_use") == 9)
        eventually(lambda: pool.decode.pages("in_use") == 3)
    pool.wait_until_clean()
    assert "Traceback" not in pool.decode.log()


@pytest.mark.parametrize("token", [None, "wrong"])
def test_workers_demand_the_pool_token(pool, token):
    for worker in (pool.prefill, pool.decode):
        for path, body in [(LINK_PATH, None), (CARD_PATH, None), ("/v1/models", None), ("/v1/completions", {})]:
            assert fetch(worker.url + path, body, token)[0] == 401
        with pytest.raises(InvalidStatus, match="HTTP 401"), link_to(worker, token):
            pass
        assert fetch(worker.url + "/health")[0] == 200


def test_a_client_cannot_choose_the_bootstrap_address(pool):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": listener.getsockname()[1], "bootstrap_room": 5}
        with pytest.raises(openai.BadRequestError, match="bootstrap_"):
            pool.router.complete(PROMPT, 1, **room)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("difference", ["fingerprint", "dtype", "page_size", "pool token"])
def test_workers_that_differ_refuse_to_pair_by_name(pool, numbered_model, tmp_path, tmp_path_factory, difference):
    settings = {"dtype": {"dtype": "bfloat16"}, "page_size": {"page_size": 32}, "pool token": {"pool_token": "other"}}
    if difference == "fingerprint":
        other = tiny_checkpoint(tmp_path, seed=1, num_hidden_layers=12)
        settings["fingerprint"] = {"model": with_numbered_tokens(other, tmp_path_factory.mktemp("other"))}
    alike = {"model": numbered_model, "transport": pool.transport, "forked": True}
    with Server("decode", tmp_path, **alike | settings[difference]) as decode:
        token = settings[difference].get("pool_token", TOKEN)
        last = send_to_one(decode.wait_until_ready(), pool.prefill, 6, token=token)[-1]
        assert last["code"] == "transfer_failed" and f"{difference} is " in last["message"]
        eventually(lambda: not decode.pages("in_use") and not decode.pages("quarantined"))


@pytest.mark.parametrize(
    ("decode", "words"),
    [
        ({"page_size": 32}, "page_size is 16 on prefill and 32 on decode"),
        ({"dtype": "bfloat16"}, "dtype is float32 on prefill and bfloat16 on decode"),
    ],
    ids=["page_size", "dtype"],
)
def test_a_client_is_told_how_its_workers_differ(lab, transport, decode, words):
    pool = lab.pool(transport, decode=decode)
    call = Call(pool.router, PROMPT, 4, stream=False)
    call.assert_refused(502, "transfer_failed")
    assert words in call.error["message"]
    pool.wait_until_clean()


def test_a_client_and_the_log_are_told_that_workers_differ_in_weights(lab, numbered_model):
    router = {"queue_timeout_seconds": 1, "wait_for_workers": True}  # or it would never be ready
    pool = lab.pool(decode={"model": numbered_model}, router=router)
    pool.wait_until_ready()
    call = Call(pool.router, PROMPT, 4, stream=False)
    call.assert_refused(503, "unavailable")
    assert "have other weights" in call.error["message"]
    pool.router.wait_for_log("have other weights")


def test_a_whole_pool_runs_on_ipv6_loopback(lab, transport):
    pool = lab.pool(transport, host="::1")
    lab.reference.assert_same(Call(pool.router, PROMPT, 4))
    assert pool.moved_bytes() > 0 and all("[::1]" in server.url for server in pool.servers)


@pytest.mark.parametrize(("length", "limit"), [(1000, 512), (450, 400)])
def test_a_prompt_too_long_for_either_worker_is_a_plain_400(pool, length, limit):
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {limit} tokens") as refusal:
        pool.router.request([5] * length, 4, stream=True)
    assert refusal.value.code == "context_length_exceeded"


def test_an_answer_that_outgrows_the_pool_ends_with_length(pool, numbered_model):
    reply = pool.router.request(PROMPT * 9, 1000)
    assert reply.choices[0].finish_reason == "length"
    assert tokens_in(reply.choices[0].text) == reference_tokens(numbered_model, PROMPT * 9, 512 - 360)
    pool.wait_until_clean()


@pytest.mark.slow
def test_many_times_the_capacity_is_served_in_turn(pool, numbered_model):
    prompts = [[3 + index, *PROMPT * 3] for index in range(40)]
    assert pool.router.complete_together(prompts, 4) == [
        reference_tokens(numbered_model, prompt, 4) for prompt in prompts
    ]


def test_pages_cached_only_on_prefill_cross_without_being_computed(pool, numbered_model):
    prompt = [200, *PROMPT[:32]]
    pool.router.complete(prompt, 1)
    pool.wait_until_clean()
    computed, moved = pool.prefill.computed(), pool.moved_bytes()
    reply = pool.router.request(prompt, 4)
    assert tokens_in(reply.choices[0].text) == reference_tokens(numbered_model, prompt, 4)
    assert reply.usage.prompt_tokens_details.cached_tokens == 0
    assert (pool.prefill.computed() - computed, pool.moved_bytes() - moved) == (0, 32 * 12 * 2 * 2 * 64 * 4)


def test_a_seeded_answer_is_the_same_alone_in_a_batch_and_without_a_handover(pool):
    sampling = {"temperature": 0.9, "seed": 7, "top_p": 0.9, "top_k": 50, "frequency_penalty": 0.3}
    colocated = pool.decode.complete(PROMPT, 20, **sampling)
    assert pool.router.complete_together([PROMPT] * 3, 20, **sampling) == [colocated] * 3
    assert pool.router.complete(PROMPT, 20, **sampling | {"seed": 8}) != colocated
