"""Schemathesis against a real pool's router. It tries whatever the document lists, and every route must be listed."""

import json
from collections import Counter

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.api.scripted import app_of
from tests.support.checkpoints import TINY, tiny_checkpoint
from tests.support.pool import running_pool
from tests.support.retrieval import tiny_encoder
from tests.support.sglang import consistent
from tests.support.templates import QWEN3

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
TOKEN_FIELDS = {"prompt", "input_ids", "tokens", "stop_token_ids"}
HI = {"role": "user", "content": "Hi"}
CUT = {"truncate_prompt_tokens": -1}
LIMITS = {"n": 3, "max_new_tokens": 4, "max_output_tokens": 4}
# Random values are seldom valid here: each has a syntax of its own, or must agree with another field.
DEMANDING = {
    *("response_format", "structured_outputs", "json_schema", "regex", "ebnf", "grammar", "output_config"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "output_format", "format"),
    *("tools", "tool_choice"),
}
MEDIA = "image", "image_url", "input_image", "video_url"  # which this model does not take


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    # A short context bounds the answers that no field does.
    model = tiny_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=1, max_position_embeddings=384)
    settings = {"transport": "tcp", "forked": True, "chat_template": QWEN3}
    with running_pool(model, tmp_path_factory.mktemp("logs"), **settings) as pool:
        yield pool


@pytest.fixture(scope="module")
def rerankers(tmp_path_factory):
    model = tiny_encoder(tmp_path_factory.mktemp("model"), "bert", scores=True)
    with running_pool(model, tmp_path_factory.mktemp("logs"), transport="tcp", forked=True) as pool:
        yield pool


@pytest.fixture(scope="module")
def session():
    with requests.Session() as session:
        session.trust_env = False
        yield session


@pytest.fixture(scope="module")
def schema(pool, session):
    return schemathesis.openapi.from_dict(session.get(pool.router.url + "/openapi.json").json())


def fitted(value, field=None):
    """Fix what the document cannot know, which is the model's name and vocabulary, and keep outputs short."""
    if field == "logit_bias" and isinstance(value, dict) and all(map(str.isdecimal, value)):
        return {str(int(token) % TINY["vocab_size"]): bias for token, bias in value.items()}
    if isinstance(value, dict):
        return {name: fitted(each, name) for name, each in value.items() if name != "model"}
    if isinstance(value, list):
        return [fitted(each, field) for each in value]
    if type(value) in (int, float) and field in TOKEN_FIELDS:
        return int(value) % TINY["vocab_size"]
    return min(value, LIMITS[field]) if field in LIMITS and type(value) in (int, float) else value


def undemanding(value):
    if isinstance(value, list):
        return [undemanding(each) for each in value if not (isinstance(each, dict) and each.get("type") in MEDIA)]
    if isinstance(value, dict):
        return {name: undemanding(each) for name, each in value.items() if name not in DEMANDING}
    return value


def mended(path, body):
    """A rejected body, fixed by the rules that the document gives only in prose."""
    body = undemanding(body)
    if path == "/generate":
        return consistent(body)
    if path == "/close_session":
        return body | {"session_id": "x"}
    if path == "/tokenize":
        return {"prompt": body.get("prompt") or "x"}
    if path == "/v1/embeddings":
        given = body.get("input") or "x"
        given = [each or "x" for each in given] if isinstance(given, list) else given
        rest = {name: each for name, each in body.items() if name not in ("dimensions", "input", "input_ids")}
        return rest | CUT | ({"input_ids": body["input_ids"]} if body.get("input_ids") else {"input": given})
    if path.endswith("/rerank"):
        return body | CUT
    if path == "/v1/chat/completions":  # Only the assistant calls tools, and each call needs a function.
        calls = {"role": "assistant", "tool_calls": [{"function": {"name": "x", "arguments": "{}"}}]}
        messages = [each | {"function_call": None} for each in body["messages"]]
        messages = [each | calls if each.get("tool_calls") else each for each in messages]
        return body | {"messages": messages}
    named = dict.fromkeys(["id", "call_id", "tool_use_id", "name"], "x")
    if path == "/v1/responses":
        items = body["input"] if isinstance(body["input"], list) else []
        return body | {"input": [*({"role": "user"} | item | named for item in items[:3]), HI]}
    if path.startswith("/v1/messages"):
        blocks = [each for message in body["messages"] for each in message.get("content", []) if type(each) is dict]
        roles = {"tool_use": "assistant", "thinking": "assistant"}
        messages = [{"role": roles.get(each["type"], "user"), "content": [each | named]} for each in blocks[:3]]
        return body | {"messages": [*messages, HI]}
    return body


def jobs_run(pool):
    return sum(pool.router.metric("baton_requests_total", outcome=outcome) for outcome in ("stop", "length", "closed"))


def throw(pool, session, operation, mode, examples):
    statuses = Counter()

    def status_of(case):
        response = case.call_and_validate(pool.router.url, session, checks=CHECKS, timeout=120)
        # In a stream, it comes under a 200.
        assert b'"code":"internal_error"' not in response.content and b'"type":"api_error"' not in response.content
        return response.status_code

    @settings(max_examples=examples, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    @given(operation.as_strategy(mode))
    def call(case):
        positive = mode == GenerationMode.POSITIVE and isinstance(case.body, dict)
        if positive:
            case.body = {"max_tokens": 4, "sampling_params": {"max_new_tokens": 4}} | fitted(case.body)
        status = status_of(case)
        if positive and status in (400, 404):
            case.body = mended(operation.path, case.body)
            status = status_of(case)
        if status == 404 and case.path_parameters:  # random values do not find the model's name
            case.path_parameters = {"id": "model"}
            status = status_of(case)
        statuses[status] += 1

    call()
    return statuses


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_no_request_causes_a_crash_a_hang_or_a_response_that_the_document_lacks(pool, rerankers, session, schema):
    examples = 100
    for operation in (each.ok() for each in schema.get_all_operations()):
        before, able = jobs_run(pool), rerankers if operation.path.endswith("/rerank") else pool
        statuses = throw(able, session, operation, GenerationMode.POSITIVE, examples)
        assert statuses[200] >= statuses.total() / 2, (operation.label, statuses)
        if "text/event-stream" in operation.definition.raw["responses"]["200"]["content"]:
            assert jobs_run(pool) - before >= examples / 3, (operation.label, statuses)
        if operation.method.lower() == "post":
            statuses = throw(able, session, operation, GenerationMode.NEGATIVE, examples)
            assert statuses[400] >= statuses.total() / 3, (operation.label, statuses)
    pool.wait_until_clean()
    assert pool.moved_bytes() > 0
    assert all(server.alive and "Traceback" not in server.log() for server in [*pool.servers, *rerankers.servers])


@pytest.mark.parametrize("stream", [False, True])
def test_the_checks_notice_a_response_of_the_wrong_shape(pool, session, schema, stream):
    body = {"prompt": "Hi", "max_tokens": 2, "logprobs": 1, "stream": stream}
    case = schema["/v1/completions"]["POST"].Case(body=body)
    response = case.call(pool.router.url, session)
    response.content = response.content.replace(b'"index":0', b'"index":"0"')
    with pytest.raises(BaseExceptionGroup, match="violates schema"):
        case.validate_response(response, checks=CHECKS)


async def test_the_document_lists_every_route_and_loads_nothing_from_elsewhere(backend, http):
    text = await (await http.get("/openapi.json")).text()
    listed = {(path, method.upper()) for path, methods in json.loads(text)["paths"].items() for method in methods}
    routes = app_of(backend).routes
    assert listed == {(route.path_format, method) for route in routes for method in route.methods - {"HEAD"}}
    assert "://" not in text


def test_the_routers_document_is_valid_and_has_its_own_routes(schema):
    schema.validate()
    assert "/workers" in schema.raw_schema["paths"]
