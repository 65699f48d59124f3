"""The rules for a pool's stored state, and what a worker makes of it."""

import pytest

from baton.config.settings import WorkerSettings
from baton.config.spec import AdapterSpec
from baton.protocol.admin import AdminState, PoolState
from baton.protocol.pool_state import (
    MAX_MODELS,
    adapter_key,
    decode,
    merge,
    model_key,
    prune_adapter_commits,
    read_state,
)
from baton.protocol.wire import AdapterStatus, PageCounts
from baton.utils.errors import BatonError
from baton.worker.frontend.health import QUARANTINE_PATIENCE_SECONDS, HealthMonitor
from baton.worker.hub_revision_pins import HubRevisionPins, origin_of

A, B = "a" * 40, "b" * 40
SQL = AdapterSpec(name="sql", source="owner/sql")


def test_the_latest_change_wins_and_the_first_commit():
    first = PoolState(admin={"o": AdminState(5, source="/five")}, commits={model_key("o", "r"): A})
    stored = merge(PoolState(), first)
    assert merge(stored, PoolState(admin={"o": AdminState(4)}, commits={model_key("o", "r"): B})) is stored
    later = merge(stored, PoolState(admin={"o": AdminState(6)}))
    assert later == PoolState(stored.version + 1, {"o": AdminState(6)}, first.commits)
    assert merge(PoolState(1), later).version > later.version  # or its routers would ignore the store


def test_the_oldest_revisions_go_and_take_no_adapter_with_them():
    state = merge(PoolState(), PoolState(commits={adapter_key(SQL): B}))
    for number in map(str, range(MAX_MODELS + 1)):
        state = merge(state, PoolState(admin={number: AdminState(1)}, commits={model_key("o", number): A}))
    assert len(state.admin) == MAX_MODELS and "0" not in state.admin and model_key("o", "0") not in state.commits
    assert prune_adapter_commits(state, [SQL]).commits[adapter_key(SQL)] == B
    assert len(prune_adapter_commits(state, []).commits) == MAX_MODELS


def test_what_is_stored_keeps_its_meaning():
    settings = WorkerSettings(model="owner/tiny", config_overrides={"b": 1, "a": {"c": None}})
    assert origin_of(settings) == "bce34d04089223fc"
    text = '{"version":3,"admin":{"o":{"generation":7,"released":["weights"],"source":"/s","fingerprint":"f"}}}'
    assert decode(text, "") == PoolState(3, {"o": AdminState(7, ("weights",), "/s", "f")})


@pytest.mark.parametrize("content", [b"", b"[]", b'{"version": "1"}', b'{"commits": {"\xff": ""}}', b" " * (2 << 20)])
def test_a_damaged_file_is_refused_by_name(tmp_path, content):
    (path := tmp_path / "state.json").write_bytes(content)
    with pytest.raises(BatonError, match=r"state\.json"):
        read_state(path)


def test_a_worker_waits_for_a_decision_on_each_commit_and_withholds_an_adapter_that_lost():
    settings = WorkerSettings(model="owner/tiny", revision="r", state_file="/state.json")
    pins, model, adapters = (
        HubRevisionPins(settings),
        model_key(origin_of(settings), "r"),
        {"sql": AdapterStatus("d", None, ("k", B))},
    )

    def given(version, commits):
        pins.state = PoolState(version, commits=commits)
        pins.compare(A, adapters)
        return pins.confirmed, pins.unpinned, pins.overruled_by, pins.adapters["sql"].digest

    assert given(1, {}) == (False, {model: A, "k": B}, None, "d")
    assert given(2, {model: A}) == (False, {"k": B}, None, "d")
    assert given(3, {model: A, "k": A}) == (True, {}, None, "")
    assert given(4, {model: B, "k": B}) == (True, {}, B, "d")


@pytest.mark.parametrize("change_waits", [False, True])
def test_one_quarantined_page_ends_a_worker_only_if_it_holds_up_a_change(change_waits):
    health, verdicts = HealthMonitor(), []
    for _ in range(QUARANTINE_PATIENCE_SECONDS):
        health.observe(0, PageCounts(total=100, free=99, quarantined=1), change_waits)
        verdicts.append(health.quarantine_exceeded)
    assert verdicts == [False] * (QUARANTINE_PATIENCE_SECONDS - 1) + [change_waits]
