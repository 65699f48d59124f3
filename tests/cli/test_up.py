import json
import os
import re
import socket
import subprocess

import pytest
import yaml

from baton.config.settings import ApiSettings
from baton.config.spec import PoolSpec
from baton.utils.errors import BatonError
from baton.utils.sockets import url_of
from baton_cli.local.up import run_pool
from baton_cli.local.workers import Machine, plan_workers
from tests.operator.harness import pool
from tests.support.checkpoints import reference_tokens
from tests.support.lora import Lora
from tests.support.pool import Server, eventually, fetch, tokens_in
from tests.support.tools import tool
from tests.support.up import BATON, alive, baton_up, run_main_job


def write_manifest(folder, source, **spec):
    spec = {"model": {"source": str(source), "name": "model"}} | spec
    pool = {
        "apiVersion": "serving.baton.dev/v1alpha1",
        "kind": "InferencePool",
        "metadata": {"name": "p"},
        "spec": spec,
    }
    (folder / "pool.yaml").write_text(yaml.safe_dump(pool))
    return folder / "pool.yaml"


def complete(up, prompt):
    body = {"model": "model", "prompt": prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    return tokens_in(fetch(up.url + "/v1/completions", body)[1])


def refusal(*arguments, **environment):
    command = [*BATON, *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | environment)
    assert run.returncode and "Traceback" not in run.stderr, run.stderr
    return run.stderr


@pytest.mark.usefixtures("smollm")
def test_with_no_argument_it_serves_the_real_model_and_ctrl_c_leaves_nothing(tmp_path):
    with baton_up(tmp_path) as up:
        run_main_job(up)
        assert re.search(r"prefill-\w+ > decode-\w+ .* first token \d+ ms", up.log())
        chat = [*BATON, "chat", "--url", up.url, "Say hello."]
        assert subprocess.run(chat, capture_output=True, text=True, check=True, timeout=240).stdout.strip()

        processes = up.descendants()
        assert len(processes) == 6  # with the shell that removes its folder
        up.press_ctrl_c()
        assert up.process.wait(30) == 0
        assert not alive(processes) and "Traceback" not in up.log()


@pytest.mark.slow
def test_dead_workers_are_restarted_and_sigkill_leaves_nothing(tmp_path, numbered_model):
    spec = {"image": "unused", "decode": {"replicas": 2}, "routing": {"disaggregate": "always"}}
    manifest = write_manifest(tmp_path, numbered_model, **spec)
    with baton_up(tmp_path, "-f", manifest) as up:
        up.curl()
        up.wait_for("only on Kubernetes: spec.image")
        assert complete(up, [5, 6, 7]) == complete(up, [5, 6, 7]) == reference_tokens(numbered_model, [5, 6, 7], 4)
        eventually(lambda: len(set(re.findall(r"> (decode-\w+)", up.log()))) == 2)

        def ready_ids():
            return {worker["id"] for worker in json.loads(fetch(up.url + "/workers")[1]) if worker["ready"]}

        before = ready_ids()
        victims = {process.cmdline()[-1]: process for process in up.descendants()}
        engine = next(process for process in up.descendants() if "baton_prefill" in process.cmdline())
        orphans = victims["decode"].children()
        engine.kill()
        victims["decode"].kill()
        eventually(lambda: len(ready_ids() - before) == 2, 120)
        assert not alive([*orphans, victims["prefill"]])
        assert complete(up, [8, 9]) == reference_tokens(numbered_model, [8, 9], 4)

        processes = up.descendants()
        up.process.kill()
        eventually(lambda: not alive(processes), 10)


@pytest.mark.slow
def test_chat_talks_to_the_colocated_server_too(tmp_path, smollm):
    with Server("serve", tmp_path, model=smollm) as server:
        chat = [*BATON, "chat", "--url", server.wait_until_ready().url, "Say hello."]
        assert subprocess.run(chat, capture_output=True, text=True, check=True, timeout=240).stdout.strip()
        assert server.computed() > 10


@pytest.mark.slow
def test_a_pool_without_prefill_workers_is_colocated(tmp_path, numbered_model):
    with baton_up(tmp_path, "-f", write_manifest(tmp_path, numbered_model, prefill={"replicas": 0})) as up:
        up.curl()
        assert complete(up, [5, 6, 7]) == reference_tokens(numbered_model, [5, 6, 7], 4)
        up.wait_for("| no transfer |")


def test_with_keys_the_printed_curl_works_and_only_the_router_is_given_them(tmp_path, numbered_model):
    template = "{{ messages[0].content }}"
    model = {"source": str(numbered_model), "name": "model", "chatTemplate": template, "maxContextTokens": 8}
    manifest = write_manifest(tmp_path, "", model=model, prefill={"replicas": 0}, router={"apiKeySecretName": "keys"})
    secrets = {"BATON_API_KEYS": "MARK-one,MARK-two", "HF_TOKEN": "MARK-hub"}
    with baton_up(tmp_path, "-f", manifest, **secrets) as up:
        curl = subprocess.run(up.curl(), shell=True, capture_output=True, env=os.environ | secrets, timeout=60)
        assert curl.stdout.endswith(b"data: [DONE]\n\n")
        assert [fetch(up.url + "/workers", token=key)[0] for key in (None, "MARK-two")] == [401, 200]
        held = [sorted({*secrets, "BATON_POOL_TOKEN"} & process.environ().keys()) for process in up.descendants()]
        cleaner, engine, worker, router = sorted(held, key=len)
        assert cleaner == engine == []
        assert (worker, router) == (["BATON_POOL_TOKEN"], ["BATON_API_KEYS", "BATON_POOL_TOKEN"])
    assert "MARK" not in up.log()


def test_nothing_runs_open_when_keys_were_asked_for(tmp_path, numbered_model):
    manifest = write_manifest(tmp_path, numbered_model, router={"apiKeySecretName": "keys"})
    assert "apiKeySecretName asks for API keys" in refusal("up", "-f", manifest, "--port", 0)
    (tmp_path / "keys").write_text("\r\n")
    empty = {"BATON_API_KEYS_FILE": tmp_path / "keys", "BATON_PORT": "0"}
    for command in ("up", "serve"):
        assert "keys holds no key" in refusal(command, numbered_model, **empty)
    with socket.create_server(("127.0.0.1", 0)) as worker:
        assert "keys holds no key" in refusal("router", "--decode", url_of(worker), BATON_POOL_TOKEN="token", **empty)


@pytest.mark.parametrize("processes_started", [2, 6])
def test_ctrl_c_while_it_loads_leaves_nothing(tmp_path, numbered_model, processes_started):
    with baton_up(tmp_path, numbered_model) as up:
        processes = eventually(lambda: len(found := up.descendants()) >= processes_started and found, 120)
        up.press_ctrl_c()
        up.process.wait(30)
        assert not alive(processes) and "Traceback" not in up.log() and "Serving" not in up.log()


@pytest.mark.slow
def test_a_model_that_cannot_load_ends_the_pool_with_its_reason(tmp_path, numbered_model):
    manifest = write_manifest(tmp_path, numbered_model)
    manifest.write_text(
        manifest.read_text().replace("name: model", "configOverrides: {hidden_act: unknown_activation}")
    )
    message = refusal("up", "-f", manifest, "--port", 0)
    assert "unknown_activation" in message and "could not start" in message


@pytest.mark.parametrize("command", ["up", "serve"])
def test_a_busy_port_is_named(command, numbered_model):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"port {port}: Address already in use" in refusal(command, numbered_model, "--port", port)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["serve"], "model (BATON_MODEL)"),
        (["serve", "./m", "--dtype", "int4"], "dtype"),
        (["up", "--port", "70000"], "port"),
        (["up", "./m", "-f", "pool.yaml"], "not both"),
        (["up", "-f", "absent.yaml"], "absent.yaml"),
        (["decode", "./m"], "BATON_POOL_TOKEN"),
        (["router", "--port", "0"], "BATON_DECODE"),
    ],
)
def test_a_bad_flag_is_named(arguments, named):
    assert named in refusal(*arguments)


def shares(variable, machine, inherited=None, **spec):
    workers = plan_workers(PoolSpec.model_validate({"model": {"source": "m"}} | spec), machine, inherited or {})
    return {worker.name: worker.environment[variable] for worker in workers}


def test_the_machine_is_divided_among_the_workers():
    machine = Machine(cores=5, memory_limit=6000, gpus=["a", "b"])
    assert shares("BATON_THREADS", machine) == {"decode-0": "3", "prefill-0": "2"}
    assert shares("BATON_THREADS", machine, {"BATON_THREADS": "4"}) == {"decode-0": "4", "prefill-0": "4"}
    assert shares("BATON_MEMORY_BYTES", machine) == {"decode-0": "3000", "prefill-0": "3000"}
    assert shares("CUDA_VISIBLE_DEVICES", machine) == {"decode-0": "a", "prefill-0": "b"}
    assert set(shares("BATON_THREADS", Machine(1, None, [])).values()) == {"1"}


def test_workers_that_share_a_gpu_need_their_pools_sized():
    with pytest.raises(BatonError, match="kvCacheTokens"):
        shares("CUDA_VISIBLE_DEVICES", Machine(2, None, ["a"]))
    sized = {"engine": {"kvCacheTokens": 99}}
    assert set(shares("CUDA_VISIBLE_DEVICES", Machine(2, None, ["a"]), prefill=sized, decode=sized).values()) == {"a"}


def test_a_role_that_may_sleep_gets_one_worker_and_rdma_is_not_kept_on_loopback():
    machine, sleepy = Machine(2, None, []), {"replicas": 0, "maxReplicas": 4}
    assert shares("UCX_NET_DEVICES", machine, prefill=sleepy, decode=sleepy) == {"decode-0": "lo", "prefill-0": "lo"}
    with pytest.raises(KeyError, match="UCX_NET_DEVICES"):
        shares("UCX_NET_DEVICES", machine, transfer={"transport": "rdma"})


def test_rdma_with_no_device_is_refused_before_anything_starts(tmp_path, monkeypatch):
    monkeypatch.setattr("baton.transfer.transports.rdma.ROOT", tmp_path)
    (path := tmp_path / "pool.yaml").write_text(json.dumps(pool(transfer={"transport": "rdma"})))
    with pytest.raises(BatonError, match="no RDMA device"):
        run_pool(None, path, ApiSettings())


@pytest.mark.slow
def test_a_pool_that_needs_redis_gets_one_that_is_restarted_and_ends_with_it(tmp_path, numbered_model):
    spec = {"kvCache": {"shared": True}, "routing": {"sharedQueue": True}, "prefill": {"replicas": 0}}
    manifest, folder = write_manifest(tmp_path, numbered_model, **spec), tmp_path / "with space é"
    assert "This pool needs Redis" in refusal("up", "-f", manifest, "--port", 0, PATH="")
    folder.mkdir()
    (folder / "redis-server").symlink_to(tool("redis-server"))
    with baton_up(tmp_path, "-f", manifest, PATH=str(folder), TMPDIR=str(folder)) as up:
        up.curl()
        for count in (1, 2):
            eventually(lambda count=count: up.log().count("go through the shared queue") == count)
            assert complete(up, [count] * 200) == reference_tokens(numbered_model, [count] * 200, 4)
            assert f"baton_shared_queue_taken_total {count}.0" in fetch(up.url + "/metrics")[1]
            processes = up.descendants()
            (server,) = (each for each in processes if each.name() == "redis-server")
            if count == 1:
                server.kill()
        up.wait_for("Cache tiers: redis")
        up.process.kill()
        eventually(lambda: not alive(processes), 10)
    assert not list(folder.glob("baton-redis-*"))


@pytest.mark.slow
def test_an_edit_to_the_manifests_adapters_takes_effect_with_no_restart(tmp_path, numbered_model):
    manifest, lora = (
        write_manifest(tmp_path, numbered_model, prefill={"replicas": 0}),
        Lora(numbered_model, tmp_path / "lora", 1),
    )

    def edit(adapters):
        pool = yaml.safe_load(manifest.read_text())
        pool["spec"]["model"]["adapters"] = adapters
        manifest.write_text(yaml.safe_dump(pool))

    def ask():
        return fetch(
            up.url + "/generate",
            {"input_ids": [5, 6], "lora_path": "mine", "sampling_params": {"temperature": 0, "max_new_tokens": 4}},
        )

    with baton_up(tmp_path, "-f", manifest) as up:
        up.curl()
        processes = up.descendants()
        edit([{"name": "mine", "source": "./lora"}])
        eventually(lambda: ask()[0] == 200)
        edit([{"name": "mine", "source": "./lora"}] * 2)
        up.wait_for("two adapters are named mine")
        assert json.loads(ask()[1])["output_ids"] == lora.tokens([5, 6], 4)
        edit([])
        eventually(lambda: ask()[0] == 404)
        assert up.descendants() == processes and "without a restart" not in up.log()


def test_each_rank_gets_a_gpu_and_its_share_of_the_cores():
    roles = {"prefill": {"engine": {"tensorParallel": 2}}, "decode": {"engine": {"tensorParallel": 4}}}
    spec = PoolSpec.model_validate({"model": {"source": "m"}} | roles)
    workers = plan_workers(spec, Machine(12, None, list("abcdef")), {})
    assert [(each.environment["CUDA_VISIBLE_DEVICES"], each.environment["BATON_THREADS"]) for each in workers] == [
        ("a,b,c,d", "8"),
        ("e,f", "4"),
    ]
    with pytest.raises(BatonError, match="a worker needs 4 GPUs, and there are 2"):
        plan_workers(spec, Machine(12, None, list("ab")), {})
