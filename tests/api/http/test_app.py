"""Probes, the token, the error format and listening."""

import signal
import socket
from typing import get_args

import aiohttp
import pytest
from prometheus_client import CollectorRegistry, Counter

from baton.api.errors import STATUS
from baton.api.http.headers import headers_of
from baton.utils.errors import BatonError, ErrorCode, RequestError
from baton.utils.sockets import listen
from tests.api.scripted import app_of, serving


async def test_probes_and_metrics_need_no_token(backend):
    registry = CollectorRegistry()
    Counter("things", "Things.", registry=registry).inc(3)
    handler = signal.getsignal(signal.SIGINT)
    async with serving(app_of(backend, "secret", registry)) as url, aiohttp.ClientSession(url) as http:
        assert "things_total 3.0" in await (await http.get("/metrics")).text()
        assert (await http.get("/ready")).status == 200
        backend.is_ready = False
        assert [(await http.get(path)).status for path in ("/health", "/ready")] == [200, 503]
        assert signal.getsignal(signal.SIGINT) == handler


async def test_token_guards_every_other_route(backend):
    app = app_of(backend, "sécret\n")
    app.get("/added")(lambda: "fine")
    async with serving(app) as url, aiohttp.ClientSession(url) as http:
        for header in ("", "Bearer", "Bearer sécre", "Bearer sécrets", "Basic sécret", "sécret"):
            for method, path in [("GET", "/added"), ("GET", "/v1/models"), ("POST", "/v1/completions")]:
                reply = await http.request(method, path, headers={"authorization": header}, json={"prompt": "Hi"})
                assert (reply.status, (await reply.json())["error"]["code"]) == (401, "unauthorized")
        assert await (await http.get("/added", headers={"authorization": "Bearer sécret"})).json() == "fine"
    assert backend.jobs == []


async def test_every_error_has_openais_format(backend):
    app = app_of(backend)

    @app.get("/fail")
    async def fail(code: ErrorCode):
        raise RequestError(code, "Because", "field")

    async with serving(app) as url, aiohttp.ClientSession(url) as http:
        for code in get_args(ErrorCode):
            reply = await http.get("/fail", params={"code": code})
            error = (await reply.json())["error"]
            assert (reply.status, error["code"], error["message"], error["param"]) == (
                STATUS[code],
                code,
                "Because",
                "field",
            )
            assert ("retry-after" in reply.headers) == (code in ("overloaded", "unavailable"))
        for path, status, named in [("/docs", 404, "/docs"), ("/v1/completions", 405, "GET"), ("/fail", 400, "code")]:
            reply = await http.get(path)
            assert reply.status == status
            assert named in (await reply.json())["error"]["message"]


def test_the_first_of_a_repeated_header_counts():
    assert headers_of({"headers": [(b"origin", b"\xe9"), (b"origin", b"b")]}) == {"origin": "é"}


def test_busy_port_is_named():
    with listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(BatonError, match=f"port {port}: Address already in use"):
            listen("127.0.0.1", port)


LOOPBACKS = ["127.0.0.1", "::1"] if socket.has_dualstack_ipv6() else ["127.0.0.1"]


@pytest.mark.parametrize("host", [*LOOPBACKS, "*"])
def test_listens_on_each_family(host):
    with listen(host, 0) as sock:
        for address in LOOPBACKS if host == "*" else [host]:
            with socket.create_connection((address, sock.getsockname()[1]), timeout=5) as connection:
                assert connection.getpeername()[0] == address
