"""What one API key may not do or see: /admin/, and another key's cached prefixes."""

import json
import stat
from pathlib import Path

import pytest

from tests.pool.operations.test_access import Secret
from tests.support.engine_faults import loading_pays
from tests.support.pool import ADMIN_KEY, TOKEN, eventually, fetch, prompt
from tests.support.posting import post

PROMPT, KEYS = prompt(520, 0), "one,two"


def flush(server, key):
    return fetch(server.url + "/admin/flush_cache", {}, key)[0]


def cached(server, key, **fields):
    reply = post(server, PROMPT, 1, key, **fields)
    assert reply.status == 200, reply.body
    return json.loads(reply.body)["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_loopback_and_api_keys_do_not_open_admin_and_the_minted_key_does(lab, state_folder):
    pool = lab.pool(admin_key=None, router={"api_keys": KEYS, "admin_key": None})
    keyless = lab.server("serve", admin_key=None)
    file = state_folder / "baton/admin-key"
    for server in (pool.router, pool.decode, keyless):
        assert [flush(server, key) for key in (None, "one", TOKEN)] == [401] * 3
        assert flush(server, minted := file.read_text().strip()) == 200
        server.wait_for_log("admin key was used for /admin/flush_cache, from 127.0.0.1")
        assert str(file) in server.log() and minted not in server.log()
        assert server.log().count("Refused /admin/flush_cache") == 3
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and len(minted) >= 32
    assert fetch(pool.router.url + "/v1/models", token=minted)[0] == 401
    assert fetch(pool.decode.url + "/internal/errand", {"type": "FlushCache"}, minted)[0] == 401
    assert "API keys are on" in pool.router.log().splitlines()[0] and "API keys are off" in keyless.log()


def test_the_admin_key_rotates_with_its_secret(lab, tmp_path_factory):
    secret = Secret(Path(tmp_path_factory.mktemp("secret")).resolve())
    secret.holds(ADMIN_KEY="old")
    server = lab.server("serve", admin_key=None, admin_key_file=secret.folder)
    assert (flush(server, "old"), flush(server, ADMIN_KEY)) == (200, 401)
    secret.holds(ADMIN_KEY="new\n")
    eventually(lambda: (flush(server, "old"), flush(server, "new")) == (401, 200))
    secret.holds()
    eventually(lambda: {flush(server, key) for key in ("new", None)} == {401})


def test_two_keys_share_no_prefix_on_either_role_unless_the_scope_is_the_pool(lab):
    pool = lab.pool(router={"api_keys": KEYS})
    assert [cached(pool.router, key) for key in ("one", "two")] == [0, 0]
    eventually(lambda: pool.prefill.computed() == 2 * (len(PROMPT) - 1))
    assert cached(pool.router, "one", headers={"x-api-key": "a gateway's own"}) == cached(pool.router, "two") == 512
    assert [cached(pool.router, key, cache_salt="s") for key in ("one", "two", "one")] == [0, 0, 512]

    sharing = lab.server("router", decode=pool.decode.url, api_keys=KEYS, kv_scope="pool")
    assert [cached(sharing, key) for key in ("one", "two")] == [0, 512]


@pytest.mark.parametrize("tier", ["disk", pytest.param("redis", marks=pytest.mark.slow)])
def test_a_tier_serves_only_the_key_that_filled_it_even_after_a_restart(lab, tier, request, tmp_path):
    settings = {"kv_disk_size": "64Mi", "kv_disk_path": tmp_path / "kv"}
    if tier == "redis":
        settings = {"kv_shared": True, "redis_url": request.getfixturevalue("redis").url}
    server = lab.server("serve", api_keys=KEYS, prepare=loading_pays, **settings)
    assert cached(server, "one") == 0
    eventually(lambda: server.metric("baton_tier_bytes", tier=tier) >= 512 * 3 * 2 * 2 * 64 * 4)
    server.stop()
    server.start()
    assert [cached(server.wait_until_ready(), key) for key in ("two", "one")] == [0, 512]
    eventually(lambda: server.hits(tier) == 512)
