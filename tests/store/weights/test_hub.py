"""The real client against a stand-in hub on loopback. It reads its settings on import, so each fetch is a process."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from baton.store.weights.checkpoint import read_checkpoint
from tests.support.folders import model_files, write_folder
from tests.support.hub import MODEL, Hub

FETCH = """
import sys
from baton.utils.errors import BatonError
from baton.store.weights.source import fetch_model
try:
    print(fetch_model(sys.argv[1], sys.argv[2], progress=bool(sys.argv[3])))
except BatonError as error:
    sys.exit(str(error))
"""
COMMITS = """
import sys
from baton.store.weights.source import commit_of, fetch_adapter, open_checkpoint
model, revision = sys.argv[1:3]
checkpoint = open_checkpoint(model, revision)
folder = str(checkpoint.folder)
print(checkpoint.commit, commit_of(model, fetch_adapter(model, revision)), open_checkpoint(folder).commit)
"""
PREVIEW = """
import sys
from baton.store.weights.source import open_checkpoint
def describe(checkpoint):
    print(checkpoint.missing_bytes, [(it.name, it.dtype, it.shape) for it in checkpoint.tensors.values()])
describe(open_checkpoint(sys.argv[1], before_download=describe))
"""
# Another client takes the files that follow the model's name, one by one as transformers does.
TAKE = """
import sys
from huggingface_hub import hf_hub_download
for name in sys.argv[2].split():
    hf_hub_download(sys.argv[1], name)
"""
TAKE_ALL = "import sys, huggingface_hub; huggingface_hub.snapshot_download(sys.argv[1], ignore_patterns=sys.argv[2])"
# As `baton up` starts its workers.
FETCH_FOR_AN_OFFLINE_CHILD = f"""
import os, subprocess, sys
from baton.store.weights.source import download
download(sys.argv[1], sys.argv[2])
command = [sys.executable, "-c", {FETCH!r}, *sys.argv[1:]]
sys.exit(subprocess.run(command, env=os.environ | {{"HF_HUB_OFFLINE": "1"}}).returncode)
"""
POOLING = {"modules.json": b"[]", "sentence_bert_config.json": b'{"a": 1}', "1_Pooling/config.json": b'{"b": 1}'}
EMBEDDER = model_files() | {"tokenizer_config.json": b"{}", ".gitattributes": b"*"} | POOLING
# The first fetch fills the cache and imports all that is needed, which the other user may not be able to read.
FETCH_AS_STRANGER = """
import os, subprocess, sys
from baton.store.weights.checkpoint import read_checkpoint
from baton.store.weights.source import fetch_model
first = read_checkpoint(fetch_model(sys.argv[1])).fingerprint()
subprocess.run(["chmod", "-R", "a-w", os.environ["HF_HOME"]], check=True)
if os.getuid() == 0:
    os.setgid(54321)
    os.setuid(54321)
assert not os.access(os.environ["HF_HOME"], os.W_OK)
assert read_checkpoint(fetch_model(sys.argv[1])).fingerprint() == first
fetch_model(sys.argv[1], "next")
"""


@pytest.fixture
def hub():
    with Hub() as server:
        server.publish(model_files())
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.answering.set()
        server.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    def run(model=MODEL, revision="main", progress=False, script=FETCH, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "home")}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"} | variables
        command = [sys.executable, "-c", script, model, revision, "yes" if progress else ""]
        hub.requests.clear()
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    return run


def folder_of(result):
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.strip())


def refusal(result):
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


def test_only_what_is_needed_is_downloaded_and_only_once(hub, fetch, tmp_path):
    needed = model_files(sharded=True) | {"additional_chat_templates/tools.jinja": b"x", "chat_template.jinja": b"y"}
    spare = ["consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx", "original/model.safetensors"]
    hub.publish(needed | dict.fromkeys([*spare, "vocab.json", "merges.txt", "trainer_state.json"], b"spare"))
    first = fetch(progress=True)
    assert hub.downloads() == sorted(needed)
    drawn = [line for line in first.stderr.splitlines() if line]
    assert all(line.startswith(f"{MODEL}: ") for line in drawn)
    assert "100%" in drawn[-1]

    from_hub, from_folder = read_checkpoint(folder_of(first)), read_checkpoint(write_folder(tmp_path / "copy", needed))
    assert (from_hub.fingerprint(), from_hub.files) == (from_folder.fingerprint(), from_folder.files)

    again = fetch(progress=True)
    assert (folder_of(again), again.stderr, len(hub.requests)) == (folder_of(first), "", 1)


def test_headers_describe_what_an_interrupted_download_lacks(hub, fetch):
    hub.publish(model_files(sharded=True))
    hub.withheld = last = "model-00002-of-00002.safetensors"
    assert "Cannot download" in refusal(fetch())
    hub.withheld, tensors = None, [("a", "F32", (4, 8)), ("b", "F32", (4, 8))]
    assert fetch(script=PREVIEW).stdout.splitlines() == [f"128 {tensors}", f"None {tensors}"]
    assert hub.downloads() == [last] * 3  # the header's length, the header, and the file


@pytest.mark.slow
def test_the_cache_serves_without_the_hub(hub, fetch):
    first = fetch()
    folder = folder_of(first)
    assert first.stderr == ""
    assert (folder_of(fetch(HF_HUB_OFFLINE="1")), hub.requests) == (folder, [])
    assert (folder_of(fetch(revision=hub.refs["main"])), hub.requests) == (folder, [])

    hub.answering.clear()
    silent = fetch()
    assert folder_of(silent) == folder
    assert "Using the cached copy" in silent.stderr

    hub.shutdown()
    hub.socket.close()
    assert folder_of(fetch()) == folder
    assert f"Cannot download {MODEL} from the hub" in refusal(fetch(revision="other"))


@pytest.mark.slow
def test_a_revision_moves_only_once_its_new_snapshot_is_complete(hub, fetch):
    old = folder_of(fetch())
    commit = hub.publish(model_files(value=2.0))
    hub.withheld = "model.safetensors"
    assert folder_of(fetch()) == folder_of(fetch(HF_HUB_OFFLINE="1")) == old
    assert "no complete copy" in refusal(fetch(revision=commit, HF_HUB_OFFLINE="1"))
    hub.withheld = None
    assert folder_of(fetch()).name == folder_of(fetch(HF_HUB_OFFLINE="1")).name == commit


@pytest.mark.slow
def test_the_commit_is_the_one_that_was_loaded(hub, fetch):
    first = hub.publish(model_files() | {"adapter_config.json": b"{}"})
    assert fetch(script=COMMITS).stdout.split() == [first, first, "None"]
    second = hub.publish(model_files(value=2.0) | {"adapter_config.json": b"{}"})
    hub.withheld = "model.safetensors"
    assert fetch(script=COMMITS).stdout.split() == [first, second, "None"]


def test_a_snapshot_that_transformers_left_is_completed_and_never_trusted(hub, fetch):
    commit = hub.publish(EMBEDDER)
    fetch(script=TAKE, revision="config.json tokenizer_config.json tokenizer.json model.safetensors")
    message = refusal(fetch(revision=commit, HF_HUB_OFFLINE="1"))
    assert "no complete copy" in message and f"hf download {MODEL} --revision {commit}" in message
    folder = folder_of(fetch(revision=commit))
    assert hub.downloads() == sorted(POOLING) and read_checkpoint(folder).files.keys() > POOLING.keys()
    assert (folder_of(fetch(revision=commit)), hub.requests) == (folder, [])

    (folder / "modules.json").unlink()
    assert "no complete copy" in refusal(fetch(HF_HUB_OFFLINE="1"))


@pytest.mark.slow
def test_a_download_of_the_whole_repository_serves_offline(hub, fetch, tmp_path):
    commit, repository = hub.publish(EMBEDDER), tmp_path / "home/hub/models--owner--tiny"
    assert not fetch(script=TAKE_ALL, revision="modules.json").returncode
    assert "no complete copy" in refusal(fetch(HF_HUB_OFFLINE="1"))
    assert not fetch(script=TAKE_ALL, revision="*.bin").returncode
    assert folder_of(fetch(HF_HUB_OFFLINE="1")).name == commit

    shutil.rmtree(repository / "trees", ignore_errors=True)  # which older clients do not write
    assert folder_of(fetch(HF_HUB_OFFLINE="1")).name == commit
    (repository / "blobs/0.incomplete").touch()
    assert "no complete copy" in refusal(fetch(HF_HUB_OFFLINE="1"))


@pytest.mark.slow
def test_a_download_with_no_record_serves_offline_once_it_has_been_checked(hub, fetch):
    hub.publish(EMBEDDER)
    folder = folder_of(fetch())
    shutil.rmtree(folder.parent.parent / "baton")
    assert "no complete copy" in refusal(fetch(HF_HUB_OFFLINE="1"))
    assert (folder_of(fetch()), hub.downloads()) == (folder, [])
    assert folder_of(fetch(HF_HUB_OFFLINE="1")) == folder


@pytest.mark.slow
def test_children_trust_a_snapshot_that_their_parent_checked_but_could_not_record(hub, fetch, tmp_path):
    commit = hub.publish(EMBEDDER)
    fetch(script=TAKE, revision=" ".join(sorted(EMBEDDER.keys() - {".gitattributes"})))
    (tmp_path / "home/hub/models--owner--tiny/baton").write_text("a file, so that no folder can be made here")
    assert "no complete copy" in refusal(fetch(HF_HUB_OFFLINE="1"))
    assert folder_of(fetch(script=FETCH_FOR_AN_OFFLINE_CHILD)).name == commit


def test_a_read_only_cache_serves_another_user(hub, fetch):
    hub.publish(model_files(value=2.0), "next")
    with tempfile.TemporaryDirectory() as home:  # only its owner may enter pytest's own
        os.chmod(home, 0o755)
        result = fetch(script=FETCH_AS_STRANGER, HF_HOME=home)
    assert re.search(f"BatonError: Cannot download {MODEL}: {home}.*Permission denied. HF_HOME", result.stderr)


def test_a_gated_model_needs_a_token(hub, fetch):
    hub.token = "made-up"
    assert re.match(f"{MODEL} is gated.*HF_TOKEN", refusal(fetch()))
    assert folder_of(fetch(HF_TOKEN="made-up")).name == hub.refs["main"]


def test_a_missing_model_or_revision_is_named(fetch):
    assert "The hub has no model owner/other" in refusal(fetch("owner/other"))
    assert f"{MODEL} has no revision 'v9'" in refusal(fetch(revision="v9"))


def test_a_model_without_safetensors_is_refused_before_any_download(hub, fetch):
    hub.publish({"config.json": b"{}", "tokenizer.json": b"{}", "pytorch_model.bin": b"pickle"})
    assert "does not read pytorch_model.bin" in refusal(fetch())
    assert hub.downloads() == []
