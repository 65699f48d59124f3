"""`baton check`, and the same check in the commands that download, against a hub that counts what it sends."""

import json
import os
import pty
import re
import resource
import subprocess
from types import SimpleNamespace

import psutil
import pytest
from safetensors.numpy import load, save

from baton.config.spec import PoolSpec
from baton.utils.errors import BatonError
from baton_cli.local import up
from baton_cli.local.workers import Machine
from tests.operator.harness import pool
from tests.support.checkpoints import tiny_checkpoint
from tests.support.folders import write_folder
from tests.support.hub import MODEL
from tests.support.publishing import hub_variables, running_hub
from tests.support.real_models import real_model
from tests.support.retrieval import tiny_encoder
from tests.support.up import BATON, baton_up

slow = pytest.mark.slow


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def with_config(files, **changes):
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | changes).encode()}


def without_tensor(files, name):
    tensors = load(files["model.safetensors"])
    return files | {"model.safetensors": save({each: tensors[each] for each in tensors.keys() - {name}})}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return files_of(tiny_checkpoint(tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def hub():
    with running_hub() as hub:
        yield hub


@pytest.fixture
def variables(hub, tmp_path):
    return hub_variables(hub, tmp_path / "cache") | {"BATON_KERNELS": "native"}


@pytest.fixture
def baton(variables, tmp_path):
    def run(*arguments, stderr=subprocess.PIPE, **more):
        options = {"stdout": subprocess.PIPE, "stderr": stderr, "text": True, "timeout": 240, "cwd": tmp_path}
        return subprocess.run([*BATON, *arguments], env=os.environ | variables | more, **options)

    return run


def facts(result):
    assert result.returncode == 0, result.stderr
    return dict(re.findall(r"^  (\S.*?)  +(.*)$", result.stdout, re.MULTILINE))


def refusal(result):
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    return result.stderr.splitlines()[-1]


def test_a_model_on_the_hub_is_described_and_no_weight_is_sent(hub, baton, tiny):
    commit = hub.publish(tiny, "next")
    flags = ["--revision", "next", "--tensor-parallel", "2", "--dtype", "bfloat16", "--max-context-tokens", "1024"]
    result = baton("check", MODEL, *flags, "--kv-dtype", "fp8", "--gpu-memory", "24Gi")
    assert result.stdout.startswith(f"Baton can load {MODEL}\n") and "Memory of each of 2 ranks" in result.stdout
    assert (
        facts(result).items()
        >= {
            "Commit": commit,
            "Implementation": "native",
            "Weight format": "bfloat16",
            "Tool parser": "none",
            "Context": "1,024 tokens",
            "To download": "2.2 MiB",
            "KV for a token": "0.4 KiB, in fp8",  # 3 layers * 2 * 1 head * 64
            "KV for a full context": "384.0 KiB",
            "Available": "24.0 GiB, which is the GPU's free memory",
        }.items()
    )
    assert hub.tensor_bytes_sent and sum(hub.tensor_bytes_sent) == 0


@slow
def test_a_draft_model_on_the_hub_is_checked_and_no_weight_is_sent(hub, baton, tiny, tmp_path):
    hub.publish(tiny)
    write_folder(tmp_path / "target", tiny)
    found = facts(baton("check", "./target", "--draft-model", MODEL))
    assert (found["Draft tokens from"], found["To download"]) == (MODEL, "2.2 MiB") and not sum(hub.tensor_bytes_sent)


@slow
def test_a_model_of_163_shards_and_92000_tensors_takes_seconds(hub, baton):
    hub.publish(real_model("deepseek-r1").files(shards=163))
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    result = baton("check", MODEL, "--tensor-parallel", "8")
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before < 30
    found = facts(result)
    assert (found["To download"], found["Weight format"]) == ("641.3 GiB", "fp8, and the rest in bfloat16")
    assert 627 / 8 < float(found["Weights"].removesuffix(" GiB")) < 1.07 * 627 / 8
    assert len([name for name in hub.downloads() if name.endswith(".safetensors")]) == 2 * 163
    assert sum(hub.tensor_bytes_sent) == 0
    # This machine's memory decides nothing unless a size is given.
    assert "Not on this machine: The model does not fit" in result.stdout
    too_small = baton("check", MODEL, "--tensor-parallel", "8", "--gpu-memory", "80Gi")
    assert refusal(too_small).endswith("It fits with tensorParallel 16.") and "KV for a token" in too_small.stdout


@slow
def test_a_mirror_that_ignores_ranges_is_hung_up_on(hub, baton):
    hub.publish(real_model("qwen3-8b").files(shards=2))
    hub.serves_ranges = False
    assert facts(baton("check", MODEL))["To download"] == "15.3 GiB"
    assert sum(hub.tensor_bytes_sent) < 100 << 20  # what fits in the sockets' buffers


@slow
def test_a_check_leaves_the_cache_as_usable_as_it_was(hub, baton, tiny, variables, tmp_path):
    first = hub.publish(tiny)
    hub.token, token = "made-up", {"HF_TOKEN": "made-up"}
    assert "To download" in facts(baton("check", MODEL, **token))
    assert "no complete copy" in refusal(baton("check", MODEL, HF_HUB_OFFLINE="1"))
    with baton_up(tmp_path, MODEL, **variables | token) as running:
        running.wait_for(f"Serving {MODEL}")
    tensor_bytes = sum(each.nbytes for each in load(tiny["model.safetensors"]).values())
    assert sum(hub.tensor_bytes_sent) == tensor_bytes

    # A newer commit that is refused does not displace the cached one, nor does the cached one hide the refusal.
    hub.publish(without_tensor(tiny, "model.norm.weight"))
    assert "lacks the tensor model.norm.weight" in refusal(baton("serve", MODEL, "--port", "0", **token))
    hub.requests.clear()
    offline = facts(baton("check", MODEL, HF_HUB_OFFLINE="1"))
    assert (offline["Commit"], "To download" in offline, hub.requests) == (first, False, [])
    hub.withheld = "model.safetensors"
    result = baton("check", MODEL, **token)
    assert facts(result)["Commit"] == first and "Using the cached copy" in result.stderr
    assert sum(hub.tensor_bytes_sent) == tensor_bytes


# A change to the repository, the manifest's spec, more variables, and the refusal.
REFUSALS = {
    "architecture": (
        lambda files: with_config(files, model_type="glm_moe_dsa", index_topk=2048),
        {},
        {},
        "glm_moe_dsa.*sparse attention",
    ),
    "quantization": (
        lambda files: with_config(files, quantization_config={"quant_method": "bitsandbytes"}),
        {},
        {},
        "bitsandbytes.*is not supported",
    ),
    "tensor": (lambda files: without_tensor(files, "lm_head.weight"), {}, {}, f"{MODEL} lacks the tensor lm_head"),
    "cut file": (lambda files: files | {"model.safetensors": files["model.safetensors"][:-9]}, {}, {}, "is cut off"),
    "tokenizer": (lambda files: files | {"tokenizer.json": b"{}"}, {}, {}, "Cannot load tokenizer.json"),
    "prefill's ranks": (dict, {"prefill": {"engine": {"tensorParallel": 3}}}, {}, r"one of: 1, 2, 4\.$"),
    "context": (dict, {"model": {"source": MODEL, "maxContextTokens": 5000}}, {}, "the model's limit is 4096"),
    "memory": (dict, {}, {"BATON_MEMORY_BYTES": str(100 << 20)}, "The model does not fit"),
}


@slow
@pytest.mark.parametrize("cause", REFUSALS)
def test_up_refuses_before_it_downloads(hub, baton, tiny, tmp_path, cause):
    change, spec, more, message = REFUSALS[cause]
    hub.publish(change(tiny))
    (tmp_path / "pool.yaml").write_text(json.dumps(pool(**{"model": {"source": MODEL}} | spec)))
    result = baton("up", "-f", "pool.yaml", "--port", "0", **more)
    assert re.match(f"baton: Cannot serve the model: .*{message}", refusal(result))
    assert sum(hub.tensor_bytes_sent) == 0


@slow
def test_up_counts_the_weights_of_all_its_workers(tiny, tmp_path, monkeypatch):
    """Each worker's own check passes, since its process sees the machine's real memory."""
    monkeypatch.setattr(up, "_machine", lambda: Machine(2, None, []))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=10 << 20))
    spec = {"model": {"source": str(write_folder(tmp_path, tiny))}, "decode": {"replicas": 3}}
    with pytest.raises(BatonError, match=r"Its 4 workers take 1\d\.\d MiB for weights, .* is 10.0 MiB"):
        up._check_workers(PoolSpec.model_validate(spec), {})


@slow
@pytest.mark.parametrize("command", ["serve", "prefill"])
def test_a_worker_refuses_before_it_downloads(hub, baton, tiny, command):
    hub.publish(tiny)
    result = baton(command, MODEL, "--port", "0", BATON_MEMORY_BYTES=str(100 << 20), BATON_POOL_TOKEN="made-up")
    assert refusal(result).startswith("baton: Cannot serve the model: The model does not fit")
    assert sum(hub.tensor_bytes_sent) == 0


@slow
def test_a_worker_on_a_terminal_refuses_before_it_shows_a_download(hub, baton, tiny):
    hub.publish(without_tensor(tiny, "lm_head.weight"))
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb") as stderr:
        assert baton("serve", MODEL, "--port", "0", stderr=stderr).returncode == 1
        assert b"lacks the tensor lm_head.weight" in terminal.read(1 << 16)
    assert sum(hub.tensor_bytes_sent) == 0


@slow
def test_plan_refuses_before_it_downloads(hub, baton, tiny, tmp_path):
    hub.publish(without_tensor(tiny, "lm_head.weight"))
    spec = pool(model={"source": MODEL}, targets={"firstTokenMs": 1000, "interTokenMs": 100})
    (tmp_path / "pool.yaml").write_text(json.dumps(spec))
    result = baton("plan", "-f", "pool.yaml", "--rate", "1", "--prompt-tokens", "8", "--answer-tokens", "8")
    assert "lacks the tensor lm_head.weight" in refusal(result)
    assert sum(hub.tensor_bytes_sent) == 0


@slow
def test_up_checks_an_encoder_as_one(hub, baton, variables, tmp_path):
    """It gets no prefill worker, so the size that prefill could not have is no fault."""
    hub.publish(files_of(tiny_encoder(tmp_path / "encoder", "bert")))
    spec = pool(model={"source": MODEL}, prefill={"engine": {"tensorParallel": 2}})
    (tmp_path / "pool.yaml").write_text(json.dumps(spec))
    with baton_up(tmp_path, "-f", "pool.yaml", **variables) as running:
        running.wait_for("/v1/embeddings")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Bad setting: model"),
        ([MODEL, "--gpu-memory", "lots"], "--gpu-memory must be"),
        ([MODEL, "--gpu-memory", "1Gi", "--memory", "1Gi"], "not both"),
        ([MODEL, "--config-overrides", "[]"], "--config-overrides must hold a JSON object"),
        ([MODEL, "--tensor-parallel", "0"], "Bad setting: tensor_parallel"),
    ],
)
def test_a_bad_flag_is_named(hub, baton, arguments, message):
    assert message in refusal(baton("check", *arguments)) and not hub.requests
