"""Legal HTTP that Python's clients never send, and what browsers send."""

import asyncio
import gzip
import json
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import aiohttp
import pytest

from baton.api.model import ServedModel
from baton.protocol.job import Admitted
from baton.protocol.wire import AdapterStatus
from baton.utils.errors import RequestError
from tests.api.scripted import ScriptedBackend, app_of, card_of, serving

BODY = b'{"prompt": "Hi"}'
LENGTH = b"Content-Length: %d\r\n" % len(BODY)
CHUNKED = b"Transfer-Encoding: chunked\r\n"
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAAAAIAAAAB\r\n"
POST = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
LAST = b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"


async def exchange(url, *pieces):
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
    for piece in pieces:
        writer.write(piece)
        await asyncio.sleep(0.01)
    try:
        return await asyncio.wait_for(reader.read(), 20)
    finally:
        writer.close()


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize(
    ("head", "body"),
    [
        (POST + H2C + LENGTH, BODY),
        (POST + H2C + CHUNKED, b"10\r\n%b\r\n0\r\n\r\n" % BODY),
        (POST + H2C + LENGTH + b"Expect: 100-continue\r\n", BODY),
        (POST + b"Connection: upgrade\r\nUpgrade: TLS/1.2\r\n" + LENGTH, BODY),
        (POST + b"Upgrade: h2c\r\n" + LENGTH, BODY),
        (POST + b"Connection: upgrade\r\n" + LENGTH, BODY),  # as nginx is often told to send
        (POST + CHUNKED, b"10;name=value\r\n%b\r\n0\r\nChecksum: 1\r\n\r\n" % BODY),
        (POST.replace(b"/v1", b"http://localhost/v1") + LENGTH, BODY),
        (b"\r\n" + POST + LENGTH.upper() + b"Content-Type: application/json; charset=UTF-8\r\n", BODY),
    ],
    ids=range(9),
)
async def test_a_legal_request_is_served_and_its_connection_stays_usable(url, head, body, in_pieces):
    pieces = [head[:40], head[40:] + b"\r\n", body[:5], body[5:] + head + b"\r\n" + body, LAST]
    reply = await exchange(url, *(pieces if in_pieces else [b"".join(pieces)]))
    assert (reply.count(b"HTTP/1.1 200"), reply.count(b"Hello there.")) == (3, 2), reply


@pytest.mark.parametrize(("version", "connection"), [(b"1.1", b"Upgrade, close"), (b"1.0", b"upgrade")])
async def test_an_offer_to_upgrade_is_declined_on_a_connection_that_closes(url, version, connection):
    head = POST.replace(b"1.1", version) + b"Connection: %b\r\nUpgrade: h2c\r\n" % connection
    assert b"Hello there." in await exchange(url, head + LENGTH + b"\r\n" + BODY)


async def test_a_stream_to_an_http_1_0_client_has_no_chunks(url):
    body = b'{"prompt": "Hi", "stream": true}'
    reply = await exchange(url, b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
    head, *events = reply.replace(b"\r\n\r\n", b"\n\n", 1).split(b"\n\n")
    assert b"chunked" not in head and events[-2:] == [b"data: [DONE]", b""]
    assert "".join(json.loads(each[6:])["choices"][0]["text"] for each in events[:-2]) == "Hello there."


async def test_probes_take_head_and_what_is_not_read_is_named(url, http):
    assert [(await http.head(path)).status for path in ("/health", "/ready")] == [200, 200]
    reply = await http.post("/v1/completions", data=gzip.compress(BODY), headers={"Content-Encoding": "gzip"})
    assert reply.status == 415 and "gzip" in await reply.text()
    assert b"headers are larger" in await exchange(url, POST + b"Long: ", *[b"x" * 50_000] * 21)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 50}),
        ("/v1/responses", {"input": "Hi"}),
        ("/generate", {"text": "Hi"}),
    ],
)
async def test_no_character_cuts_an_event_for_a_client_that_splits_lines(http, backend, path, body):
    async def events():
        lines = (await (await http.post(path, json=body | {"stream": True})).text()).splitlines()
        return repr([json.loads(line[6:]) for line in lines if line.startswith("data: {")])

    backend.says("a\u2028b\x85c\u2029d\x0b\x1c")
    said = await events()
    assert all(repr(character)[1:-1] in said for character in "\u2028\x85\u2029\x0b\x1c")
    backend.follows(Admitted(0), RequestError("worker_lost", "one\u2028two"))
    assert "one\\u2028two" in await events()


async def test_one_model_can_be_read_by_an_id_with_slashes(smollm):
    backend = ScriptedBackend(ServedModel(card_of(smollm, name="team/model")))
    backend.served.adapters = {"a/b/c": AdapterStatus("digest")}
    async with serving(app_of(backend)) as url, aiohttp.ClientSession(url) as http:
        listed = (await (await http.get("/v1/models")).json())["data"]
        read = [await (await http.get(f"/v1/models/{id}")).json() for id in ("team/model", "a/b/c")]
        assert read == listed and read[1]["parent"] == "team/model"
        assert b"team/model" in await exchange(url, LAST.replace(b"/health", b"/v1/models/team%2Fmodel"))
        missing = await http.get("/v1/models/team")
        assert (missing.status, (await missing.json())["error"]["code"]) == (404, "model_not_found")


@asynccontextmanager
async def browser(backend, **settings):
    """Gives a function that posts as a page may without asking first."""
    async with serving(app_of(backend, **settings)) as url, aiohttp.ClientSession(url) as http:

        async def post(**headers):
            headers = {name.replace("_", "-"): value for name, value in headers.items()}
            return await http.post("/v1/completions", data=BODY, headers={"Content-Type": "text/plain"} | headers)

        post.http = http
        yield post


@pytest.mark.parametrize(
    ("headers", "on_loopback", "on_every_interface"),
    [
        ({}, 200, 200),
        ({"Origin": "https://other.example"}, 403, 403),
        ({"Origin": "null"}, 403, 403),
        ({"Origin": "http://localhost:3000", "Host": "localhost:8000"}, 403, 403),
        ({"Origin": "http://[", "Host": "["}, 403, 403),
        ({"Host": "other.example:8000"}, 403, 200),
        ({"Origin": "http://other.example:8000", "Host": "other.example:8000"}, 403, 403),  # after DNS rebinding
        ({"Origin": "http://localhost.example", "Host": "localhost.example"}, 403, 403),
        ({"Origin": "http://localhost:8000", "Host": "localhost:8000"}, 200, 200),
        ({"Origin": "http://[::1]:8000", "Host": "[::1]:8000"}, 200, 200),
        ({"Origin": "http://pool-router.team.svc:8000", "Host": "pool-router.team.svc:8000"}, 200, 200),
        ({"Origin": "https://llm.example", "Host": "llm.example"}, 403, 200),  # behind an Ingress
        ({"Origin": "https://llm.example", "Sec_Fetch_Site": "same-origin"}, 200, 200),
    ],
)
async def test_without_keys_only_the_servers_own_page_may_call_it(backend, headers, on_loopback, on_every_interface):
    for host, status in [("127.0.0.1", on_loopback), ("*", on_every_interface)]:
        backend.jobs.clear()
        async with browser(backend, host=host) as post:
            reply = await post(**headers)
            assert (reply.status, len(backend.jobs)) == (status, status == 200)
            assert "access-control-allow-origin" not in reply.headers
            assert status == 200 or "allowedOrigins" in (await reply.json())["error"]["message"]


@pytest.mark.parametrize("keys", [{}, {"api_keys": "one"}])
async def test_an_allowed_origin_gets_cors(backend, keys):
    page, key = "https://app.example", {"Authorization": "Bearer one"}
    async with browser(backend, allowed_origins=[page], **keys) as post:
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        preflight = await post.http.options("/v1/completions", headers=asked | {"Origin": page})
        for reply in (preflight, await post(Origin=page, **key)):
            assert (reply.status, reply.headers["access-control-allow-origin"]) == (200, page)
        assert (await post(Host="app.example", **key)).status == 200
        refused = await post(Origin="https://other.example")
        assert refused.status == (401 if keys else 403) and "access-control-allow-origin" not in refused.headers
