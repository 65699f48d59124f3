"""SGLang's own router, in prefill/decode mode, in front of real workers. And those workers, given rooms by hand."""

import json
import select

import pytest

from tests.support.calls import in_thread
from tests.support.pool import TOKEN, TRANSPORTS, eventually, fetch, prompt, running_pool
from tests.support.sglang import SglangRouter, ask, assert_alike, events_of, generate, send

PREFILL_CONTEXT = 1024
TOKEN_BYTES = 3 * 2 * 2 * 64 * 4  # layers, K and V, heads, head size, float32
PAGE = 16
SEEDED = {"temperature": 1, "sampling_seed": 3}
SCORED = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}


@pytest.fixture(scope="module")
def pool(settings, alone, tmp_path_factory):
    """Its own router is stopped, and SGLang's takes the place."""
    logs, prefill = tmp_path_factory.mktemp("logs"), {"max_context_tokens": PREFILL_CONTEXT}
    with running_pool(logs=logs, prefill=prefill, transport=TRANSPORTS[0], forked=True, **settings) as pool:
        pool.router.stop()
        with SglangRouter(pool.prefill, pool.decode, logs) as router:
            pool.router = router.wait_until_ready()
            alone.wait_until_ready()
            yield pool


@pytest.fixture(autouse=True)
def assert_handed_over(pool):
    """It counts from the start of a test, at whose end the workers must be clean."""
    moved, read = pool.moved_bytes(), pool.prefill.computed()

    def check(*lengths):
        """Prefill read all but the last token of each of these prompts, once, and sent their pages."""
        pages = sum(-(-(length - 1) // PAGE) for length in lengths)
        assert pool.moved_bytes() - moved == pages * PAGE * TOKEN_BYTES
        eventually(lambda: pool.prefill.computed() - read == sum(lengths) - len(lengths), 5)

    yield check
    pool.wait_until_clean()


def by_choice(reply):
    """How a stream's choices interleave is not deterministic."""
    if isinstance(reply, dict):
        return reply
    return sorted(reply, key=lambda event: (event.get("choices") or [event])[0].get("index", 0))


def text(length, seed):
    return "".join(chr(97 + token % 26) for token in prompt(length, seed))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("lengths", "count", "params", "fields"),
    [
        ([50], 12, {}, {}),
        ([50], 8, SEEDED | {"n": 3}, {}),
        ([50], 5, {}, SCORED),
        ([50], 5, {}, {"return_hidden_states": True}),
        ([50], 20, {"regex": "[0-9]{4} apples", "ignore_eos": False}, {}),
        ([40, 1, 33, 2], 6, SEEDED | {"n": 2}, SCORED),
        ([1], 4, {}, {}),
        ([50], 0, {}, SCORED),
    ],
    ids=["plain", "choices", "logprobs", "hidden", "regex", "batch", "one token", "only scores"],
)
def test_generate_equals_reference(request, pool, alone, assert_handed_over, stream, lengths, count, params, fields):
    prompts = [prompt(length, f"{request.node.name}{length}") for length in lengths]
    arguments = prompts if len(prompts) > 1 else prompts[0], count, params
    reply, expected = (generate(server, *arguments, stream=stream, **fields) for server in (pool.router, alone))
    assert_alike(by_choice(reply), by_choice(expected))
    assert_handed_over(*lengths)


def test_a_request_for_nothing_opens_no_room(pool, assert_handed_over):
    assert generate(pool.router, prompt(50, 1), 0)["meta_info"]["finish_reason"] == {"type": "length", "length": 0}
    assert_handed_over()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("lengths", "fields"),
    [([45], {}), ([45], {"n": 2}), ([45, 20, 1], {"n": 2, "logprobs": 1, "echo": True})],
    ids=["plain", "choices", "batch"],
)
def test_completions_equal_reference(request, pool, alone, assert_handed_over, stream, lengths, fields):
    prompts = [text(length, f"{request.node.name}{length}") for length in lengths]
    body = {"model": "model", "prompt": prompts if len(prompts) > 1 else prompts[0], "max_tokens": 7, "seed": 1}
    reply, expected = (
        ask(server, "/v1/completions", body | fields | {"stream": stream}) for server in (pool.router, alone)
    )
    assert_alike(by_choice(reply), by_choice(expected))
    assert_handed_over(*lengths)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fields", [{}, {"n": 3, "logprobs": True, "top_logprobs": 2}], ids=["plain", "choices"])
def test_chat_equals_reference(request, pool, alone, assert_handed_over, stream, fields):
    messages = [{"role": "user", "content": text(40, request.node.name)}]
    body = {"model": "model", "messages": messages, "max_tokens": 7, "seed": 1, "stream": stream} | fields
    reply, expected = (ask(server, "/v1/chat/completions", body) for server in (pool.router, alone))
    assert_alike(by_choice(reply), by_choice(expected))
    assert_handed_over(ask(alone, "/tokenize", {"messages": messages})["count"])


def test_a_client_that_leaves_frees_the_workers(pool):
    params = {"max_new_tokens": 4000, "ignore_eos": True, "n": 100}  # far more than could end by itself meanwhile
    with send(
        pool.router, "/generate", {"text": "Go", "sampling_params": params, "stream": True}, stream=True
    ) as reply:
        next(events_of(reply))
        eventually(pool.decode.jobs, 5)  # A status may be a moment old.


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input_ids": [5, 10**6]}, "token ids must be"),
        ({"input_ids": [5, 6], "custom_logit_processor": "absent"}, "no logit processor named"),
        ({"input_ids": [[5, 6], prompt(PREFILL_CONTEXT, 1)]}, f"maximum context length is {PREFILL_CONTEXT}"),
    ],
    ids=["both", "decode", "prefill"],
)
def test_a_request_that_a_worker_rejects_gets_the_reason_and_leaves_nothing(
    pool, assert_handed_over, fields, cause, stream
):
    """A half that was left to wait would end in a 429, or outlast the check that the workers are clean."""
    refusal = send(pool.router, "/generate", fields | {"stream": stream})
    assert refusal.status_code == 400 and cause in refusal.text
    assert_handed_over()


def test_the_router_learns_the_model_and_the_loads_and_asks_no_hub(pool):
    def get(server, path):
        return json.loads(fetch(server.url + path, token=TOKEN)[1])

    assert [model["id"] for model in get(pool.router, "/v1/models")["data"]] == ["model"]
    assert get(pool.router, "/get_model_info")["model_path"] == "model"
    assert [worker["load"] for worker in get(pool.router, "/get_loads")["workers"]] == [0, 0]
    assert not select.select([pool.router.hub], [], [], 0)[0]
    for worker in (pool.prefill, pool.decode):
        assert get(worker, "/server_info")["disaggregation_mode"] == worker.command
        for path in ("/server_info", "/model_info", "/get_load", "/health_generate"):
            assert [fetch(worker.url + path, token=token)[0] for token in (None, TOKEN)] == [401, 200]


def in_rooms(pool, rooms, **fields):
    port = pool.prefill.status().bootstrap_port
    return {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": rooms} | fields


def test_one_room_stands_for_a_run_of_them_and_prefill_sends_no_logprobs(pool, alone, assert_handed_over):
    prompts, fields = [text(30, 1), text(40, 2)], in_rooms(pool, 2**63 - 1) | SCORED
    prefill = in_thread(generate, pool.prefill, prompts, 3, **fields)
    assert_alike(generate(pool.decode, prompts, 3, **fields), generate(alone, prompts, 3, **SCORED))
    assert prefill.result(60) == {"kv_bytes": 5 * PAGE * TOKEN_BYTES}
    assert_handed_over(30, 40)


def test_a_room_that_is_taken_is_rejected_without_harm_to_its_owner(pool, assert_handed_over):
    tokens, fields = prompt(30, 9), in_rooms(pool, 9)
    owner = in_thread(generate, pool.prefill, tokens, 3, **fields)
    eventually(pool.prefill.jobs)
    assert "already in use" in generate(pool.prefill, tokens, 3, **fields)["error"]["message"]
    assert len(generate(pool.decode, tokens, 3, **fields)["output_ids"]) == 3 and owner.result(60)["kv_bytes"]
    assert_handed_over(30)


def test_bad_rooms_are_rejected_by_name(pool):
    cases = [
        ({"bootstrap_room": None}, "bootstrap_room"),
        ({"bootstrap_room": -1}, "bootstrap_room"),
        ({"bootstrap_room": [11, 11]}, "bootstrap_room"),
        ({"bootstrap_room": [12, 13, 14]}, "bootstrap_room"),
        ({"bootstrap_host": ["127.0.0.1"]}, "bootstrap_host"),
        ({"bootstrap_host": "two words"}, "bootstrap_host"),
        ({"bootstrap_port": 65536}, "bootstrap_port"),
        ({"text": ["ab"] * 3, "sampling_params": {"n": 100}}, "bootstrap_room"),
    ]
    body = in_rooms(pool, 10, text=["ab", "cd"])
    for worker in (pool.prefill, pool.decode):
        assert fetch(worker.url + "/generate", body)[0] == 401
        for fields, param in cases:
            refusal = send(worker, "/generate", body | fields)
            assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, param)
    assert "writes no answers" in send(pool.prefill, "/generate", {"text": "ab"}).text
