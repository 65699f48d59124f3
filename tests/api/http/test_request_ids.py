"""X-Request-Id."""

import re

import aiohttp
import pytest

from tests.api.scripted import app_of, serving

MINTED = "[0-9a-f]{24}"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_clients_id_is_echoed_and_begins_ids_that_stay_unique(http, backend, stream):
    for prompt in ("a", "a", ["a", "b"]):
        fields = {"prompt": prompt, "stream": stream}
        async with http.post("/v1/completions", json=fields, headers={"X-Request-Id": "trace:7"}) as reply:
            assert reply.headers["x-request-id"] == "trace:7"
            assert '"id":"cmpl-trace:7-' in await reply.text()
    assert len({job.id for job in backend.jobs if job.id.startswith("trace:7-")}) == 4


@pytest.mark.parametrize("given", ["", "a | b", "a\tb", '"<b>', "é", "a" * 129])
async def test_an_id_that_is_not_plain_text_is_replaced(http, backend, given):
    async with http.post("/v1/completions", json={"prompt": "a"}, headers={"X-Request-Id": given}) as reply:
        assert re.fullmatch(MINTED, reply.headers["x-request-id"])
        assert backend.jobs[0].id == reply.headers["x-request-id"]


async def test_errors_have_ids_too(backend):
    backend.follows(KeyError("unexpected"))
    token = {"authorization": "Bearer secret"}
    async with serving(app_of(backend, "secret")) as url, aiohttp.ClientSession(url) as http:
        replies = [
            await http.get("/v1/models"),
            await http.get("/nowhere", headers=token),
            await http.post("/v1/completions", json={"prompt": "a"}, headers=token),
        ]
    assert [reply.status for reply in replies] == [401, 404, 500]
    assert all(re.fullmatch(MINTED, reply.headers["x-request-id"]) for reply in replies)
