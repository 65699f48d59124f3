"""A pool's state in a file, and the changes that must not be lost or held up, on real workers."""

import shutil

import pytest

from tests.pool.operations.test_admin import COUNT, PROMPT, admin, ask, update
from tests.support.calls import Call, in_thread
from tests.support.checkpoints import reference_tokens
from tests.support.handover import LONG_PAGES, SlowHandover
from tests.support.pool import Server, eventually, prompt
from tests.support.publishing import model_versions


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return model_versions(tmp_path_factory, 2)


def test_a_change_is_stored_before_it_is_made_and_a_new_worker_waits_for_it(lab, versions, tmp_path):
    (folder := tmp_path / "state").mkdir()
    stored = {"state_file": folder / "state.json"}
    settings = {"model": versions[0], "kv_cache_tokens": 2048, "transport": "tcp"} | stored
    worker = lab.enter_context(Server("decode", lab.folder, forked=True, **settings))
    router = lab.server("router", decode=worker.url, **stored)
    shutil.rmtree(folder)
    assert "Nothing has changed" in admin(router, "update_weights", 503, source=str(versions[1]))
    assert "pool's router" in admin(worker, "update_weights", 409, source=str(versions[1]))
    assert ask(router)[0] == reference_tokens(versions[0], PROMPT, COUNT)

    folder.mkdir()
    update(router, versions[1])
    router.stop(), worker.stop(), worker.start()
    eventually(lambda: worker.status().fingerprint, 60)
    assert worker.probe("/ready") == 503
    router.start()
    assert ask(router)[0] == reference_tokens(versions[1], PROMPT, COUNT)


def with_a_quick_kubelet():
    from baton.worker.frontend import server

    server.FILE_LAG_SECONDS = 1


@pytest.mark.slow
def test_with_no_operator_a_new_pool_comes_to_trust_its_mounted_file(lab, versions, tmp_path):
    stored = {"state_file": tmp_path / "state.json"}
    pool = lab.pool(model=versions[0], router=stored, **stored)
    update(pool.router, versions[1])
    for each in pool.servers:
        each.stop()
    worker = Server(
        "decode", lab.folder, prepare=with_a_quick_kubelet, model=versions[0], kv_cache_tokens=2048, **stored
    )
    router = lab.server("router", decode=lab.enter_context(worker).url, state_from_operator=True)
    assert ask(router)[0] == reference_tokens(versions[1], PROMPT, COUNT)
    assert "Nothing has changed" in admin(router, "update_weights", 503)


@pytest.mark.slow
def test_a_router_undoes_a_change_that_one_worker_took_alone_and_allows_no_other(lab, versions):
    worker = lab.server("decode", model=versions[0], transport="tcp")
    update(worker, versions[1]), admin(worker, "release_memory"), admin(worker, "resume_memory")
    assert ask(worker)[0] == reference_tokens(versions[1], PROMPT, COUNT)
    assert ask(lab.server("router", decode=worker.url))[0] == reference_tokens(versions[0], PROMPT, COUNT)
    assert "pool's router" in admin(worker, "release_memory", 409)


@pytest.mark.slow
def test_a_worker_whose_quarantine_holds_up_a_change_is_replaced(lab, versions):
    handover = SlowHandover(lab, "tcp", model=versions[0], kv_cache_tokens=8192)
    pool = handover.pool
    handover.freeze_prefill(reading=False).connection.close()
    eventually(lambda: pool.decode.pages("quarantined") == LONG_PAGES and not pool.workers()["prefill"]["id"])
    assert admin(pool.router, "update_weights", source=str(versions[1]), timeout=40) == {"workers": []}
    assert pool.decode.process.wait(10) == 1 and "quarantined" in pool.decode.log()
    pool.prefill.stop(), pool.prefill.start(), pool.decode.start()
    assert ask(pool.router)[0] == reference_tokens(versions[1], PROMPT, COUNT)


def assert_a_stalled_stream_outlasts(change, server, workers):
    def texts(call):
        assert call.wait().done, call.error
        return [[each["text"] for each in choice] for choice in call.choices()]

    def admitted():
        return sum(each.metric("baton_prompt_tokens_admitted_total") for each in workers)

    whole = texts(Call(server, prompt(30, 2), 500, n=16))
    before, stalled = admitted(), Call(server, prompt(30, 2), 500, reading=False, n=16)
    eventually(lambda: admitted() > before and not any(each.pages("in_use") for each in workers), 60)
    paused = admitted()
    change()
    assert texts(stalled.read()) == whole and admitted() > paused


@pytest.mark.slow
def test_a_servers_own_stalled_stream_ends_on_its_weights(lab, versions):
    server = lab.server("serve", model=versions[0])
    assert_a_stalled_stream_outlasts(lambda: update(server, versions[1]), server, [server])


@pytest.mark.slow
def test_streams_end_on_their_weights_though_a_client_stops_reading_or_a_worker_dies(lab, versions):
    brakes = [lab.brake(), lab.brake()]
    pool = lab.pool(model=versions[0], decode=[{"prepare": each} for each in brakes])
    # The change goes to a router that has neither stream.
    other = lab.server("router", prefill=pool.prefill.url, decode=",".join(each.url for each in pool.decodes))
    assert_a_stalled_stream_outlasts(lambda: update(other, versions[1]), pool.router, pool.decodes)

    for brake in brakes:
        brake.apply(0.2)
    running = Call(pool.router, PROMPT, 100).wait_for(2)
    busy, idle = sorted(pool.decodes, key=lambda each: -each.jobs())
    change = in_thread(admin, other, "update_weights", 409)
    eventually(lambda: busy.status().paused and idle.status().given == busy.status().given)
    busy.stop()
    for brake in brakes:
        brake.release()
    assert running.tokens() == reference_tokens(versions[1], PROMPT, 100)
    assert "It was lost" in change.result(60) and ask(pool.router)[0] == reference_tokens(versions[0], PROMPT, COUNT)


@pytest.mark.slow
def test_a_router_beside_another_release_changes_nothing(lab, versions):
    pool = lab.pool(model=versions[0], router={"upgrading": True})
    before = pool.decode.status().fingerprint
    assert "being upgraded" in admin(pool.router, "update_weights", 409, source=str(versions[1]))
    assert "being upgraded" in admin(pool.router, "release_memory", 409)
    assert (pool.decode.status().fingerprint, pool.decode.probe("/ready")) == (before, 200)
