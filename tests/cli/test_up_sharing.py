"""The workers of one `baton up` share its cores and one copy of the weights."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.config.spec import PoolSpec
from baton.engine.kv_cache import sizing
from baton.utils.core_table import CORE_TABLE_VARIABLE, CoreShare
from baton.utils.memfds import can_share_memfds
from baton.utils.weight_folder import WEIGHT_FOLDER_VARIABLE, WEIGHT_SHARERS_VARIABLE
from baton_cli.local.sharing import share_machine
from baton_cli.local.workers import Machine, plan_workers
from tests.operator.harness import pool
from tests.pool.operations.test_admin import COUNT, PROMPT, admin, update
from tests.support.calls import Call
from tests.support.checkpoints import reference_tokens, tiny_checkpoint
from tests.support.pool import ADMIN_KEY, fetch, prompt, with_numbered_tokens
from tests.support.shared_memory import weight_files
from tests.support.up import alive, baton_up
from tests.support.waiting import eventually

on_linux = pytest.mark.skipif(not can_share_memfds(), reason="It needs memfd and /proc")
SHAPE = {"hidden_size": 256, "intermediate_size": 1024}  # so that a product has tasks for two threads
TWO_RANKS = {"engine": {"tensorParallel": 2}}


def environments(scratch, machine, inherited=None, **spec):
    workers = plan_workers(PoolSpec.model_validate({"model": {"source": "m"}} | spec), machine, inherited or {})
    with share_machine(workers, machine, inherited or {}, scratch):
        return [worker.environment for worker in workers]


@pytest.mark.parametrize(
    ("gpus", "inherited", "spec", "shared"),
    [
        ([], {}, {}, True),
        ([], {"BATON_THREADS": "1"}, {}, False),
        ([], {}, {"prefill": {"replicas": 0}}, False),
        (["a", "b"], {}, {}, False),
    ],
)
def test_cores_are_shared_among_cpu_workers_unless_the_user_has_set_their_threads(
    tmp_path, gpus, inherited, spec, shared
):
    found = environments(tmp_path, Machine(4, None, gpus), inherited, **spec)
    assert {CORE_TABLE_VARIABLE in each for each in found} == {shared}


def test_only_workers_with_as_many_ranks_count_on_one_copy_of_the_weights(tmp_path):
    found = environments(tmp_path, Machine(4, None, [], shares_weights=True), decode={"replicas": 2}, prefill=TWO_RANKS)
    assert [each.get(WEIGHT_SHARERS_VARIABLE) for each in found] == ["2", "2", None]
    assert [WEIGHT_FOLDER_VARIABLE in each for each in found] == [True, True, False]


@pytest.mark.parametrize(("total", "pool_bytes"), [(2000, 900), (1000, 100), (700, 25)])
def test_shared_weights_count_once_but_a_pool_leaves_memory_for_an_update_where_it_can(total, pool_bytes):
    budget = sizing.with_shared_weights(sizing.MemoryBudget(total, "", weights=1000, overhead=100), 2)
    assert budget.weights == 500 and budget.rest * budget.share == pytest.approx(pool_bytes)


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    made = tmp_path_factory.mktemp
    return [with_numbered_tokens(tiny_checkpoint(made("source"), seed=n, **SHAPE), made("model")) for n in range(2)]


@contextmanager
def running_pair(folder, model, **spec):
    spec = {"model": {"source": str(model), "name": "model"}, "routing": {"disaggregate": "always"}} | spec
    (folder / "pool.yaml").write_text(json.dumps(pool(**spec)))
    with baton_up(folder, "-f", "pool.yaml", BATON_ADMIN_KEY=ADMIN_KEY) as up:
        up.wait_for("Serving model")
        yield up


def engines(up):
    return [next(it for it in up.descendants() if f"baton_{role}" in it.cmdline()) for role in ("prefill", "decode")]


def one_copy(first, second):
    """The inodes of the blocks that both map. Each process is charged for half of every one."""
    files = weight_files(first)
    assert files and files == weight_files(second)
    for process in first, second:
        assert sum(weight_files(process, "Pss").values()) == pytest.approx(sum(files.values()) / 2, rel=0.01)
    return set(files)


def holds_no_weights(process):
    opened = [os.readlink(each) for each in Path(f"/proc/{process.pid}/fd").iterdir()]
    return not weight_files(process) and not any("baton-weights" in each for each in opened)


@pytest.mark.slow
@on_linux
def test_a_pair_holds_one_copy_through_a_restart_an_update_and_a_release(tmp_path, versions):
    def ready_ids():
        return {worker["id"] for worker in json.loads(fetch(up.url + "/workers")[1]) if worker["ready"]}

    with running_pair(tmp_path, versions[0]) as up:
        first = one_copy(*engines(up))
        assert sum(weight_files(engines(up)[0]).values()) > 0.95 * (versions[0] / "model.safetensors").stat().st_size
        for role in range(2):
            before = ready_ids()
            engines(up)[role].kill()
            eventually(lambda: ready_ids() - before, 120)  # noqa: B023
            assert one_copy(*engines(up)) == first
        assert Call(up, PROMPT, COUNT).tokens() == reference_tokens(versions[0], PROMPT, COUNT)

        update(up, versions[1])
        assert not one_copy(*engines(up)) & first
        admin(up, "release_memory")
        eventually(lambda: all(map(holds_no_weights, engines(up))))
        admin(up, "resume_memory")
        one_copy(*engines(up))
        assert Call(up, PROMPT, COUNT).tokens() == reference_tokens(versions[1], PROMPT, COUNT)

        processes, scratch = up.descendants(), Path(engines(up)[0].environ()[WEIGHT_FOLDER_VARIABLE]).parent
        assert scratch.stat().st_mode & 0o777 == 0o700
        up.process.kill()
        eventually(lambda: not alive(processes) and not scratch.exists(), 10)


@pytest.mark.slow
@on_linux
def test_each_rank_shares_with_the_same_rank_of_the_other_worker(tmp_path, versions):
    with running_pair(tmp_path, versions[0], prefill=TWO_RANKS, decode=TWO_RANKS) as up:
        assert Call(up, PROMPT, COUNT).tokens() == reference_tokens(versions[0], PROMPT, COUNT)
        assert not one_copy(*engines(up)) & one_copy(*(engine.children()[0] for engine in engines(up)))


@pytest.mark.slow
def test_each_role_borrows_the_cores_of_the_other_while_that_is_idle_or_frozen(tmp_path, versions):
    def share_of(engine):
        index, _, path = engine.environ()[CORE_TABLE_VARIABLE].partition(":")
        return CoreShare(Path(path), int(index))

    with running_pair(tmp_path, versions[0]) as up:
        prefill, decode = map(share_of, engines(up))
        if decode.machine_cores < 2:
            pytest.skip("One core cannot be lent")
        assert prefill.saved_seconds == decode.saved_seconds == 0  # Start-up times its steps on its own cores.
        for seed in range(3):
            tokens = prompt(300, seed)
            assert Call(up, tokens, COUNT).tokens() == reference_tokens(versions[0], tokens, COUNT)
        assert prefill.saved_seconds > 0 and decode.saved_seconds > 0

        # A prefill worker that is frozen in a step keeps its cores until its hold ends, and no longer.
        prefill.hold(600)
        before = decode.saved_seconds
        assert Call(up, [5], 50).wait().done and decode.saved_seconds == before
        prefill.hold(0.1)
        eventually(lambda: Call(up, [5], 50).wait().done and decode.saved_seconds > before)


@pytest.mark.slow
def test_a_pair_drafts_with_the_manifests_draft_model(tmp_path, versions):
    with running_pair(tmp_path, versions[0], decode={"engine": {"draftModel": str(versions[0])}}) as up:
        Call(up, PROMPT, COUNT, temperature=100, seed=1).wait()  # Nothing repeats, so prompt lookup cannot hit.
        (decode,) = [each["url"] for each in json.loads(fetch(up.url + "/workers")[1]) if each["role"] == "decode"]
        metrics = {it.name: it.samples for it in text_string_to_metric_families(fetch(decode + "/metrics")[1])}
        assert metrics["baton_speculated_tokens_accepted"][0].value > 0
        assert Call(up, PROMPT, COUNT).tokens() == reference_tokens(versions[0], PROMPT, COUNT)
