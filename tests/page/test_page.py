"""The status page of a real pool. `visit` also fails a test whose page calls another origin or logs an error."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.engine_faults import Brake
from tests.support.lora import Lora, write_list
from tests.support.pool import TRANSPORTS, eventually, fetch, running_pool
from tests.support.retrieval import tiny_encoder

MODEL = "<b>model</b>"
TAG = '<img src="http://elsewhere.invalid/'
LAYERS = 3


@pytest.fixture(scope="module")
def brake(tmp_path_factory):
    return Brake(tmp_path_factory.mktemp("brake") / "brake")


@pytest.fixture(scope="module")
def pool(browser, markup_model, brake, tmp_path_factory):
    settings = {"prepare": brake, "forked": True, "model_name": MODEL, "kv_cache_tokens": 4096}
    logs = tmp_path_factory.mktemp("logs")
    with running_pool(markup_model, logs, decode=[{}, {}], transport=TRANSPORTS[0], **settings) as pool:
        yield pool


@pytest.fixture
def own_router(lab, pool):
    """Another, over the same workers."""
    return lambda **settings: lab.server("router", prefill=pool.prefill.url, decode=pool.decode.url, **settings)


def answer_to(server, text, key=None, **fields):
    body = {"messages": [{"role": "user", "content": text}]} | fields
    return json.loads(fetch(server.url + "/v1/chat/completions", body, key)[1])["choices"][0]["message"]["content"]


def seconds_in(elements):
    return [
        float(number) / (1000 if unit == "ms" else 1) for number, unit in map(str.split, elements.all_text_contents())
    ]


def test_a_chat_shows_up_in_the_workers_the_latencies_and_a_timeline(pool, visit):
    tab, question = visit(pool.router), "<script>alert(1)</script>"
    expect(tab.workers).to_have_count(3)
    expect(tab.page.locator("#census")).to_have_text("1 of 1 prefill ready · 2 of 2 decode ready")
    turn = tab.ask(question)
    expect(tab.fact("outcome")).to_have_text("length")

    answer = turn.locator(".answer").text_content()
    assert answer.startswith(TAG) and turn.locator(".question").text_content() == question
    assert tab.page.locator("#served").text_content() == MODEL
    assert tab.page.locator("main img, main script, header b").count() == 0
    expect(turn.locator(".note")).to_have_text(f"{answer.count(TAG)} tokens, cut off because the context is full")
    expect(tab.fact("output")).to_have_text(f"{answer.count(TAG)} tokens")

    pool.wait_until_clean()
    prefill = eventually(lambda: (it := pool.workers()["prefill"])["transfer_path"] and not it["pages_in_use"] and it)
    expect(tab.workers.first).to_contain_text(f"{prefill['pages_cached']} cached · {prefill['pages_free']} free")
    expect(tab.workers.first).to_contain_text(prefill["transfer_path"])
    for tile in ("#first-token", "#inter-token"):
        expect(tab.page.locator(f"{tile} dd")).to_have_text([re.compile(r"^[\d.]+ m?s$")] * 3)

    expect(tab.timeline.locator("#lanes .label")).to_have_text(["router", prefill["id"], re.compile("^decode-")])
    expect(tab.timeline.locator("#phases li")).to_contain_text(["Queueing", "Prefill", "Decoding"])
    layers, writes = (
        [bar.bounding_box() for bar in tab.timeline.locator(f"#layers i.{kind}").all()]
        for kind in ("layer", "transfer")
    )
    assert len(layers) == LAYERS
    for layer in layers:  # one write stands beside it, and does not begin before it
        (write,) = [
            each for each in writes if each["y"] < layer["y"] + layer["height"] / 2 < each["y"] + each["height"]
        ]
        assert write["x"] >= layer["x"]
    assert answer == answer_to(pool.router, question)


@pytest.mark.slow
def test_an_answer_outlives_its_decode_worker_and_the_timeline_shows_the_resumption(pool, brake, visit):
    tab, question, earlier = visit(pool.router), "Will you finish?", pool.resumptions()
    with brake.applied(0.3):
        turn = tab.send(question)
        expect(turn.locator(".answer")).to_have_text(re.compile("(<img.*){3}"))
        (victim,) = [worker for worker in pool.decodes if worker.jobs()]
        lost, spare = (worker.status().id for worker in sorted(pool.decodes, key=lambda it: it is not victim))
        expect(tab.fact("outcome")).to_have_text("running")
        victim.stop()
    try:
        expect(turn).to_have_attribute("aria-busy", "false")
        expect(turn.locator(".note")).to_contain_text("cut off")
        expect(tab.fact("outcome")).to_have_text("length")
        said = re.compile(rf"Resumed on .*{spare} at .*: {lost} was lost after ([3-9]|\d\d+) tokens")
        expect(tab.timeline.locator(".resumption")).to_have_text(said)
        before, after = (
            tab.timeline.locator(".lane", has_text=it).locator("i.decode").bounding_box() for it in (lost, spare)
        )
        assert before["x"] < after["x"]
        expect(tab.timeline.locator("#phases")).to_contain_text("Interrupted")
        expect(tab.timeline.locator(".lane:has(i.interrupted)")).to_have_text([lost])
        expect(tab.listed.first).to_contain_text("1 resumption")
        spans = json.loads(fetch(f"{pool.router.url}/status/timeline?id={tab.request_id()}")[1])["spans"]
        first, second = (span for span in spans if span["kind"] == "decode")
        assert seconds_in(tab.fact("longest ITL"))[0] >= 0.99 * (second["start"] - first["end"])
        phases, whole = seconds_in(tab.timeline.locator("#phases b")), seconds_in(tab.fact("total"))
        assert [sum(phases)] == pytest.approx(whole, rel=0.01)  # each has three digits
        expect(tab.workers.filter(has_text=victim.url.removeprefix("http://"))).to_contain_text("Not connected")
        assert turn.locator(".answer").text_content() == answer_to(pool.router, question)
        assert pool.resumptions() - earlier == {"lost": 1}
    finally:
        victim.start()
        pool.wait_until_ready()


@pytest.mark.slow
def test_by_keyboard_an_answer_is_stopped_and_the_conversation_goes_on_until_it_is_too_long(pool, brake, visit):
    tab = visit(pool.router, expected=["400 (Bad Request)"])
    with brake.applied(0.3):
        stopped = tab.send("One")
        expect(stopped.locator(".answer")).not_to_be_empty()
        tab.page.keyboard.press("Tab")
        expect(tab.page.get_by_role("button", name="Stop")).to_be_focused()
        tab.page.keyboard.press("Enter")
        expect(stopped.locator(".note")).to_have_text("Stopped")
        expect(tab.fact("outcome")).to_have_text("closed")
    expect(tab.prompt).to_be_focused()
    tab.ask("Two")
    said = [message["content"] for message in tab.posted()[1]["messages"]]
    assert said == ["One", stopped.locator(".answer").text_content(), "Two"]

    expect(tab.listed.first).to_contain_text("length")
    tab.listed.first.get_by_role("radio").focus()
    tab.page.keyboard.press("ArrowDown")
    expect(tab.fact("outcome")).to_have_text("closed")
    tab.timeline.get_by_text("Every span").press("Enter")
    expect(tab.timeline.get_by_role("cell", name="Computing layer")).to_have_count(LAYERS)

    expect(tab.ask("Three").get_by_role("alert")).to_contain_text("128")
    expect(tab.prompt).to_have_value("Three")
    expect(tab.fact("outcome")).to_contain_text("400 context_length_exceeded")
    expect(tab.page.get_by_role("button", name="Drop its older half")).to_be_visible()
    tab.page.get_by_role("button", name="Start a new conversation").press("Enter")
    expect(tab.prompt).to_be_focused()
    tab.page.keyboard.press("Enter")
    expect(tab.turns.locator(".answer")).to_contain_text([TAG])
    assert tab.posted()[-1]["messages"] == [{"role": "user", "content": "Three"}]


def test_a_full_conversation_can_lose_its_older_half(pool, visit):
    def briefly(route):
        route.continue_(post_data=route.request.post_data_json | {"max_tokens": 2})

    tab = visit(pool.router, expected=["400 (Bad Request)"], routes={"**/v1/chat/completions": briefly})
    for question in "A" * 20, "B":
        expect(tab.ask(question).locator(".note")).to_have_text("2 tokens, cut off at the limit")
    expect(tab.ask("C" * 50).get_by_role("alert")).to_contain_text("128")
    tab.page.get_by_role("button", name="Drop its older half").click()
    expect(tab.turns.first.locator(".question")).to_have_text("B")
    expect(tab.ask("C" * 50).locator(".answer")).to_contain_text(TAG)
    assert [message["content"] for message in tab.posted()[-1]["messages"][::2]] == ["B", "C" * 50]


def test_a_double_click_is_one_action_and_escape_stops_from_anywhere(pool, brake, visit):
    tab = visit(pool.router)
    expect(tab.page.locator("#served")).not_to_be_empty()
    with brake.applied(0.1):
        tab.prompt.fill("One")
        tab.page.get_by_role("button", name="Send").dblclick()
        expect(tab.turns.locator(".answer")).to_contain_text(TAG)
        expect(tab.turns).to_have_attribute("aria-busy", "true")
        tab.prompt.fill("A draft")
        tab.page.get_by_role("button", name="Stop").dblclick(delay=100)
        expect(tab.turns.first.locator(".note")).to_have_text("Stopped")
        assert tab.prompt.input_value() == "A draft" and len(tab.posted()) == 1

        expect((turn := tab.send("Two")).locator(".answer")).not_to_be_empty()
        tab.page.get_by_role("heading", name="Workers").click()
        tab.page.keyboard.press("Escape")
        expect(turn.locator(".note")).to_have_text("Stopped")


@pytest.mark.slow
def test_a_prompt_is_shown_as_prefills_work_while_it_runs_and_a_lost_prefill_worker_is_named(pool, brake, visit):
    tab, lost = visit(pool.router), pool.prefill.status().id
    last_cause = tab.timeline.locator(".resumption").last  # The router may try it once more before it knows.
    try:
        with brake.applied(60):
            turn = tab.send("A prompt that takes long")
            expect(tab.timeline.locator("#phases li.compute b")).to_have_text(re.compile(r"\d s$"))
            assert tab.fact("outcome").text_content() == "running"
            assert "Waiting for KV" not in tab.timeline.locator("#phases").text_content()
            assert tab.timeline.locator(".lane", has_text=lost).locator("i.compute").count() == 1
            pool.prefill.stop()
            expect(last_cause).to_have_text(f"Interrupted: {lost} was lost before any token came")
    finally:
        pool.prefill.stop()
        pool.prefill.start()
        pool.wait_until_ready()
    expect(turn).to_have_attribute("aria-busy", "false")
    expect(last_cause).to_contain_text(f"Resumed on {pool.prefill.status().id} and decode-")
    for marked in ".lane.lost", ".lane:has(i.interrupted)":
        assert set(tab.timeline.locator(marked).all_text_contents()) == {lost}


@pytest.mark.slow
def test_refusals_cache_hits_and_batches_are_shown_correctly(own_router, pool, visit):
    router = own_router(disaggregate="always")
    eventually(lambda: router.metric("baton_ready_workers", role="prefill"))
    tab = visit(router)

    def complete(prompt, path="/v1/completions", **fields):
        return json.loads(fetch(router.url + path, {"prompt": prompt, "max_tokens": 40} | fields)[1])

    complete("secret", top_p=2), complete("secret", model="secret"), complete("secret", "/completions")
    causes = [r"^/completions.*404", r"404 model_not_found", r"400 invalid_request \(top_p\)"]
    expect(tab.listed).to_have_text([re.compile(each) for each in causes])
    assert "secret" not in tab.page.content()

    answer, before = complete("x" * 40)["choices"][0]["text"], pool.prefill.computed()
    complete("x" * 40 + answer + "y" * 10, max_tokens=1)
    expect(tab.fact("prompt")).to_have_text("90 tokens")
    expect(tab.fact("cached on decode")).to_have_text("64 tokens")
    expect(tab.fact("cached on prefill")).to_have_text("32 tokens")
    eventually(lambda: pool.prefill.computed() - before == 89 - 32)

    complete(["one", "two", "three"], max_tokens=1)
    expect(tab.timeline.locator("#lanes .job")).to_have_text(["Prompt 1", "Prompt 2", "Prompt 3"])
    expect(tab.timeline.locator("option")).to_contain_text(["Prompt 1, on", "Prompt 2, on", "Prompt 3, on"])


def test_a_key_is_asked_for_and_sees_only_its_own_requests(own_router, visit):
    router = own_router(api_keys="key-of-ann,key-of-bob")
    tab = visit(router, expected=["401 (Unauthorized)"])
    expect(tab.page.get_by_label("API key")).to_be_focused()
    tab.unlock("key-of-nobody")
    expect(tab.page.locator("#refusal")).to_contain_text("does not accept")
    assert tab.workers.count() == 0

    tab.unlock("key-of-ann")
    tab.ask("Ann's secret")
    expect(tab.fact("outcome")).to_have_text("length")
    anns = tab.request_id()
    tab.page.get_by_role("button", name="Forget key").click()
    answer_to(router, "Bob's secret", "key-of-bob")
    tab.unlock("key-of-bob")
    expect(tab.fact("outcome")).to_have_text("length")
    expect(tab.listed).to_have_count(1)
    assert anns not in tab.page.content() and "secret" not in tab.page.content()
    statuses = [fetch(f"{router.url}/status/timeline?id={anns}", token=key)[0] for key in ("key-of-ann", "key-of-bob")]
    assert statuses == [200, 404]

    tab.page.reload()
    expect(tab.link).to_have_text("Live")
    tab.page.get_by_role("button", name="Forget key").click()
    tab.page.reload()
    expect(tab.link).to_have_text("Locked")
    assert not [each.url for each in tab.requests if "key-of" in each.url] and not tab.page.context.cookies()


@pytest.mark.slow
def test_it_says_when_the_router_is_unreachable_and_reconnects(own_router, brake, visit):
    router = own_router()
    tab = visit(router, expected=["net::ERR_", "404 (Not Found)"])
    with brake.applied(0.3):
        turn = tab.send("Hello")
        expect(turn.locator(".answer")).not_to_be_empty()
        expect(tab.fact("outcome")).to_have_text("running")
        router.stop()
    expect(tab.link).to_have_text("Unreachable")
    expect(tab.page.locator("#trouble")).to_contain_text("This is how things stood")
    expect(turn.get_by_role("alert")).to_have_text("The answer broke off.")
    router.start()
    expect(tab.link).to_have_text("Live")
    expect(tab.page.locator("#trouble")).to_be_hidden()
    expect(tab.timeline).to_contain_text("no record")


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
@pytest.mark.slow
def test_a_hundred_workers_can_be_read_behind_a_prefix(pool, visit, scheme, width):
    """The test stands in for a gateway, and makes many workers of one."""
    adapter = {"name": "<i>a</i>", "ready": False, "in_slot": False, "error": "<i>refused</i>"}
    like = pool.workers()["decode"] | {"adapters": [adapter], "pages_quarantined": 3}
    like["slow_paths"] = {"graphs": "<i>No graphs</i>"}
    many = [like | {"id": f"<i>{number}</i>" + "long" * 15, "ready": number > 0} for number in range(100)]

    def gateway(route):
        if route.request.url.endswith("/workers"):
            return route.fulfill(json=many)
        route.fulfill(response=route.fetch(url=route.request.url.replace("/pools/a/", "/")))

    tab = visit(pool.router, "/pools/a/", routes={"**/pools/a/**": gateway}, color_scheme=scheme, width=width)
    tab.ask(f"In the {scheme}, from afar")
    expect(tab.fact("outcome")).to_have_text("length")
    expect(tab.page.locator("#census")).to_have_text("99 of 100 decode ready")
    expect(tab.page.locator("#worker-rows tr").last).to_contain_text("<i>No graphs</i>Degraded")
    expect(tab.workers.last).to_contain_text(re.compile("<i>99</i>.*<i>a</i>: <i>refused</i>.*3 quarantined"))
    assert not tab.overflows() and tab.page.locator("#workers").bounding_box()["height"] < 900
    contrasts = tab.contrasts()
    assert [each for each in contrasts if each["ratio"] < 4.5] == []
    assert [each["light"] for each in contrasts if each["text"] == "Baton"] == [scheme == "dark"]


def test_the_content_security_policy_blocks_injected_markup(pool, visit):
    tab = visit(pool.router, expected=["TrustedHTML", "Content Security Policy"])
    attempt = "async (code) => { try { await code(); } catch (error) { return error.name; } }"
    for code in ("document.body.innerHTML = '<b>'", f"fetch('{pool.prefill.url}/health', {{mode: 'no-cors'}})"):
        assert tab.page.evaluate(f"({attempt})(() => {code})") == "TypeError"
    assert [pool.router.probe(f"/status/static/{name}") for name in ("main.js", "absent.js", "..%2F__init__.py")] == [
        200,
        404,
        404,
    ]


@pytest.mark.slow
def test_an_adapter_that_arrives_can_be_chosen(lab, visit, tmp_path):
    pool = lab.pool(adapters_file=write_list(tmp_path / "list.json"))
    tab = visit(pool.router)
    plain = tab.ask("Hello").locator(".answer").text_content()
    expect(choice := tab.page.get_by_label("Model or adapter")).to_be_hidden()
    (tmp_path / "adapter").mkdir()
    write_list(
        tmp_path / "list.json", poet=Lora(lab.model, tmp_path / "adapter", 0, target_modules="all-linear").folder
    )
    choice.select_option(label="poet (adapter)")
    tab.page.get_by_role("button", name="Clear").click()
    adapted = tab.ask("Hello").locator(".answer").text_content()
    assert plain != adapted == answer_to(pool.router, "Hello", model="poet")


def test_a_pool_that_only_embeds_shows_a_vector(lab, visit, tmp_path):
    pool = lab.pool(model=tiny_encoder(tmp_path / "encoder", "bert"))
    tab = visit(pool.router)
    turn = tab.ask("Hello")
    expect(tab.page.get_by_role("heading", name="Embed")).to_be_visible()
    vector = pool.router.client.embeddings.create(model="model", input="Hello").data[0].embedding
    expect(turn).to_contain_text(re.compile(rf"\[{vector[0]:.4f}, {vector[1]:.4f}, .*32 dimensions"))
    expect(tab.fact("prompt")).to_have_text("7 tokens")
    expect(tab.page.get_by_role("region", name="Time to a result")).to_contain_text("2 requests")
    expect(tab.page.get_by_role("region", name="Inter-token latency")).to_be_hidden()
    expect(tab.timeline.locator("dt")).to_have_text(["outcome", "prompt", "total"])
    expect(tab.listed.first).to_contain_text(re.compile("7 in(?!,)"))


@pytest.mark.slow
def test_a_pool_that_only_reranks_orders_the_lines(lab, visit, tmp_path):
    pool = lab.pool(model=tiny_encoder(tmp_path / "encoder", "bert", scores=True))
    tab, documents = visit(pool.router), ["red", "green", "blue"]
    expect(tab.ask("sky").get_by_role("alert")).to_contain_text("at least one document")
    lines = tab.ask("\n".join(["sky", *documents])).locator(".answer").text_content().splitlines()
    results = json.loads(fetch(pool.router.url + "/v1/rerank", {"query": "sky", "documents": documents})[1])["results"]
    assert [line.split()[1] for line in lines] == [documents[each["index"]] for each in results]
