"""Keys, the pool token, and what logs and metrics must not hold. Every secret and prompt here contains MARK."""

import itertools
import shutil
import socket
from contextlib import suppress
from urllib.parse import urlsplit

import msgspec
import pytest
import requests
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from baton.protocol.wire import CARD_PATH, LINK_PATH
from tests.support.checkpoints import reference_tokens
from tests.support.pool import EACH_TRANSPORT, Server, eventually, running_pool, tokens_in

TOKEN, KEY, DIRECT_KEY = "MARK-token", "MARK-key", "MARK-direct"
TEMPLATE = (
    "{% set text = messages[0].content %}{{ raise_exception(text) if 'refuse' in text else text }}"
    "{{ text.split()[1] + '' if 'MARK' in text }}"
)
BODY = {"prompt": [5, 6, 7], "max_tokens": 3, "temperature": 0, "ignore_eos": True}


class Secret:
    """A folder that changes as the kubelet changes a mounted Secret."""

    def __init__(self, folder):
        self.folder, self._versions = folder, itertools.count()

    def holds(self, **files):
        data = self.folder / "..data"
        old, new = data.resolve(), self.folder / f"..{next(self._versions)}"
        new.mkdir()
        for name, text in files.items():
            (new / name).write_text(text)
        (self.folder / "..data_tmp").symlink_to(new.name)
        (self.folder / "..data_tmp").replace(data)
        for name in files:
            with suppress(FileExistsError):
                (self.folder / name).symlink_to(f"..data/{name}")
        for link in self.folder.iterdir():
            if not link.exists():
                link.unlink()
        if old != data:
            shutil.rmtree(old)


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def call(server, path, headers=None, **body):
    with requests.Session() as http:
        http.trust_env = False
        return http.request("POST" if body else "GET", server.url + path, headers=headers, timeout=60, **body)


def admits(server, key):
    return {200: True, 401: False}[call(server, "/v1/models", bearer(key)).status_code]


def link_to(worker, headers):
    return connect(worker.url.replace("http", "ws") + LINK_PATH, additional_headers=headers, proxy=None)


def work_done(pool):
    """Every metric of Baton's own but the count of refusals, once the pool is at rest."""
    workers = pool.prefill, pool.decode
    eventually(lambda: not any(worker.pages("in_use") for worker in workers))
    lines = [line for server in pool.servers for line in call(server, "/metrics").text.splitlines()]
    return [line for line in lines if line.startswith("baton_") and not line.startswith("baton_refusals_total")]


def assert_no_marks(*servers):
    for server in servers:
        assert "MARK" not in server.log() and "MARK" not in call(server, "/metrics").text


@pytest.fixture(scope="module")
def secret(tmp_path_factory):
    secret = Secret(tmp_path_factory.mktemp("secret").resolve())
    secret.holds(team=KEY)
    return secret


@pytest.fixture(scope="module", params=EACH_TRANSPORT)
def pool(request, numbered_model, secret, tmp_path_factory):
    """The workers are told of the keys too, as by a shared file of settings."""
    common = {"pool_token": TOKEN, "log_level": "debug", "api_keys": DIRECT_KEY, "api_keys_file": secret.folder}
    settings = {"transport": request.param, "forked": True, "chat_template": TEMPLATE} | common
    with running_pool(numbered_model, tmp_path_factory.mktemp("logs"), router=common, **settings) as pool:
        yield pool
        assert_no_marks(*pool.servers)


@pytest.mark.parametrize(
    "headers",
    [
        bearer(KEY),
        bearer(DIRECT_KEY),
        {"authorization": f"bearer  {KEY} "},
        {"X-Api-Key": KEY},
        {"x-api-key": KEY} | bearer("unused"),
        {"x-api-key": "unused"} | bearer(KEY),
    ],
)
def test_each_form_of_a_key_is_served(pool, numbered_model, headers):
    answer = call(pool.router, "/v1/completions", headers, json=BODY).json()
    assert tokens_in(answer["choices"][0]["text"]) == reference_tokens(numbered_model, BODY["prompt"], 3)
    assert len(call(pool.router, "/workers", headers).json()) == 2


def test_without_a_key_the_router_answers_only_probes_and_metrics(pool):
    before, refused = work_done(pool), pool.router.metric("baton_refusals_total", code="unauthorized")
    wrong = ["", KEY[:-1], KEY + "x", KEY.upper(), "MARK-é", TOKEN]
    forms = [{}, {"Authorization": KEY}, {"Authorization": f"Basic {KEY}"}]
    for headers in forms + [bearer(key) for key in wrong] + [{"x-api-key": key} for key in wrong]:
        replies = [call(pool.router, path, headers) for path in ("/workers", "/v1/models", "/health/", "/absent")]
        for reply in [*replies, call(pool.router, "/v1/completions", headers, json=BODY)]:
            assert (reply.status_code, reply.json()["error"]["code"]) == (401, "unauthorized")
            assert reply.headers["www-authenticate"] == "Bearer" and "MARK" not in reply.text
    assert [call(pool.router, path).status_code for path in ("/health", "/ready", "/metrics")] == [200] * 3
    assert work_done(pool) == before
    assert pool.router.metric("baton_refusals_total", code="unauthorized") - refused == len(forms) + 2 * len(wrong)


def test_keys_rotate_under_a_running_router_and_an_emptied_secret_admits_none(pool, secret):
    def only(key):
        return admits(pool.router, key) and not admits(pool.router, KEY if key != KEY else "MARK-new")

    def rotated():
        secret.holds(other="\ufeffMARK-new\r\n", kept="MARK-kept")
        assert admits(pool.router, "MARK-kept")
        return only("MARK-new")

    secret.holds(team=f"{KEY}\nMARK-kept")
    eventually(lambda: admits(pool.router, "MARK-kept"))
    eventually(rotated, interval=0.1)

    secret.holds()
    eventually(lambda: "holds no key" in pool.router.log() and not admits(pool.router, "MARK-new"))
    assert [admits(pool.router, key) for key in ("", "MARK-kept", DIRECT_KEY)] == [False, False, True]
    secret.holds(team=KEY)
    eventually(lambda: only(KEY))


def test_workers_take_only_the_pool_token_and_a_refusal_changes_nothing(pool):
    before = work_done(pool)
    for worker in (pool.prefill, pool.decode):
        for headers in ({}, bearer("MARK-wrong"), bearer(KEY), bearer(DIRECT_KEY), {"x-api-key": TOKEN}):
            assert {call(worker, path, headers).status_code for path in (CARD_PATH, LINK_PATH, "/v1/models")} == {401}
            assert call(worker, "/v1/completions", headers, json=BODY).status_code == 401
            with pytest.raises(InvalidStatus, match="HTTP 401"), link_to(worker, headers):
                pass
        assert [call(worker, path).status_code for path in ("/health", "/ready", "/metrics")] == [200] * 3
        with link_to(worker, bearer(TOKEN)) as link:
            load = msgspec.msgpack.decode(link.recv())["load"]
        assert load["running"] == load["waiting"] == 0
    assert work_done(pool) == before


def test_no_client_chooses_a_bootstrap_address(pool):
    before = work_done(pool)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": listener.getsockname()[1], "bootstrap_room": 5}
        chat = {"messages": [{"role": "user", "content": "MARK MARK"}], "max_tokens": 1}
        for path, body in [("/v1/completions", BODY), ("/v1/chat/completions", chat)]:
            for fields in (room, {"kv_transfer_params": room}):
                reply = call(pool.router, path, bearer(KEY), json=body | fields)
                assert reply.status_code == 400 and reply.json()["error"]["param"] in fields
                assert call(pool.decode, path, bearer(KEY), json=body | fields).status_code == 401
        assert work_done(pool) == before

        # Nor are they obeyed from a query or from headers.
        query = "&".join(f"{name}={value}" for name, value in room.items())
        headers = bearer(KEY) | {name: str(value) for name, value in room.items()}
        assert call(pool.router, f"/v1/completions?{query}", headers, json=BODY).status_code == 200
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_no_secret_or_prompt_reaches_a_log_or_a_metric(pool, tmp_path):
    def chat(text, **fields):
        return {"messages": [{"role": "user", "content": text}], "max_tokens": 2} | fields

    labels = {"user": "MARK", "stop": ["MARK"], "metadata": {"MARK": "MARK"}}
    cases = [
        (200, chat("MARK MARK", **labels)),
        (200, chat("MARK MARK", stream=True)),
        (400, chat("refuse MARK")),  # by the template
        (400, chat("MARK")),  # which fails on one word
        (400, chat("MARK " + "MARK" * 100_000)),
        (400, chat("MARK \ud800")),
        (400, chat("MARK MARK", temperature="MARK")),
        (400, chat([{"type": "MARK"}])),
        (404, chat("MARK MARK", model="MARK")),
    ]
    for server, secret in [(pool.router, KEY), (pool.decode, TOKEN)]:
        headers = bearer(secret) | {"user-agent": "MARK", "x-request-id": "meant-for-logs"}
        for status, body in cases:
            assert call(server, "/v1/chat/completions?MARK", headers, json=body).status_code == status
        assert call(server, "/v1/completions", headers, data='{"prompt": "MARK').status_code == 400
        assert call(server, "/MARK", headers).status_code == 404
        head = f"POST /v1/completions HTTP/1.1\r\nAuthorization: Bearer {secret}\r\n"
        upgrade = head.replace("POST", "GET") + "Connection: upgrade\r\nUpgrade: websocket\r\nMARK: MARK\r\n\r\n"
        for broken in (head + "MARK MARK\r\n\r\n", head + 'Content-Length: 99\r\n\r\n{"prompt": "MARK', upgrade):
            with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
                connection.sendall(broken.encode())
                connection.shutdown(socket.SHUT_WR)
                connection.recv(1)

    with link_to(pool.decode, bearer(TOKEN)) as link, suppress(ConnectionClosed):
        link.send(msgspec.msgpack.encode({"type": "MARK"}))
        while True:
            link.recv()
    settings = {"decode": pool.decode.url, "pool_token": "MARK-wrong", "log_level": "debug"}
    with Server("router", tmp_path, **settings) as stranger:
        stranger.wait_for_log("401")
        assert_no_marks(stranger)

    pool.router.wait_for_log("first token", "meant-for-logs")
    assert_no_marks(*pool.servers)


@pytest.mark.slow
def test_the_colocated_server_follows_a_file_of_keys(numbered_model, tmp_path):
    (file := tmp_path / "keys").write_text(KEY)
    with Server("serve", tmp_path, model=numbered_model, api_keys_file=file, log_level="debug") as server:
        server.wait_until_ready()
        assert call(server, "/v1/completions", json=BODY).status_code == 401
        assert call(server, "/v1/completions", {"x-api-key": KEY}, json=BODY).status_code == 200
        assert call(server, CARD_PATH, bearer(KEY)).status_code == 404
        file.unlink()
        eventually(lambda: not admits(server, KEY))
        file.write_text("MARK-new")
        eventually(lambda: admits(server, "MARK-new"))
        assert_no_marks(server)
