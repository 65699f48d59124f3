import hashlib
import json
import os
import subprocess
import sys

import pytest
from huggingface_hub import constants

from baton.store.weights import checkpoint as checkpoints
from baton.store.weights import files
from baton.store.weights.checkpoint import read_checkpoint
from baton.store.weights.source import fetch_model, served_name
from baton.utils.errors import BatonError
from tests.support.folders import CONFIG, edit_json, model_files, weights, write_folder

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1000\n"
INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def notes(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "model", model_files())


@pytest.fixture
def hashed(monkeypatch):
    """The files that were read to take their digest."""
    names, real = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: names.append(file.name) or real(file, kind))
    return names


def test_reading_a_folder_imports_no_torch_and_finding_it_no_hub_client(folder):
    script = (
        "import sys; from baton.store.weights.source import fetch_model; folder = fetch_model(sys.argv[1])\n"
        "assert 'huggingface_hub' not in sys.modules\n"
        "from baton.store.weights.checkpoint import read_checkpoint; read_checkpoint(folder).fingerprint()\n"
        "import baton.store.weights.hub, baton.engine.kv_cache.sizing\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, folder], check=True, env=os.environ | {"HF_HOME": str(folder.parent)})


@pytest.mark.parametrize("source", ["./model", "./model/", "./model/../model/.", "~/model", "{root}/model"])
def test_each_spelling_of_a_folder(folder, monkeypatch, source):
    monkeypatch.chdir(folder.parent)
    monkeypatch.setenv("HOME", str(folder.parent))
    source = source.format(root=folder.parent)
    assert (fetch_model(source), served_name(source)) == (folder, "model")


def test_a_hub_model_is_served_under_its_id():
    assert served_name("owner/name") == "owner/name"


def test_a_source_that_is_no_folder_is_named(folder):
    with pytest.raises(BatonError, match=r"config\.json is not a folder"):
        fetch_model(str(folder / "config.json"))
    with pytest.raises(BatonError, match="'s3://bucket/model' is not a hub id"):
        fetch_model("s3://bucket/model")


def test_overrides_merge_at_every_depth(folder):
    checkpoint = read_checkpoint(folder, {"rope_scaling": {"factor": 4.0}, "eos_token_id": [7]})
    expected = {"model_type": "llama", "eos_token_id": [7], "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    assert checkpoint.config == json.loads(checkpoint.files["config.json"]) == expected
    assert checkpoint.end_tokens == [7]
    assert read_checkpoint(folder, {"rope_scaling": None}).config["rope_scaling"] is None


@pytest.mark.parametrize(("stated", "expected"), [(0, [0, 2]), ([9, 2, 5], [2, 5, 9]), (None, [2])])
def test_end_tokens_come_from_both_configs(folder, stated, expected):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stated}))
    assert read_checkpoint(folder).end_tokens == expected


def test_the_card_gets_tokenizer_and_template_files_and_no_others(folder):
    wanted = [
        *("generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
        *("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"),
    ]
    write_folder(folder, dict.fromkeys([*wanted, "vocab.json", "merges.txt", "README.md", "onnx/config.json"], b"{}"))
    assert read_checkpoint(folder).files.keys() == {"config.json", "tokenizer.json", *wanted}
    (folder / "tokenizer.json").unlink()
    assert read_checkpoint(folder).files.keys() == {"config.json", "vocab.json", "merges.txt", *wanted}


def test_files_saved_on_windows_read_the_same(folder, tmp_path):
    texts = {"config.json": json.dumps(CONFIG, indent=2), "chat_template.jinja": "café\n{{ messages }}\n"}
    clean = read_checkpoint(write_folder(folder, {name: text.encode() for name, text in texts.items()}))
    saved = {name: text.replace("\n", "\r\n").encode("utf-8-sig") for name, text in texts.items()}
    windows = read_checkpoint(write_folder(tmp_path / "windows", model_files() | saved))
    assert (windows.files, windows.fingerprint()) == (clean.files, clean.fingerprint())
    assert windows.files["chat_template.jinja"] == texts["chat_template.jinja"]


def test_only_the_listed_shards_are_read(tmp_path):
    write_folder(tmp_path, model_files(sharded=True) | {"consolidated.safetensors": weights(names=["c"])})
    found = {name: (it.path.name[:11], it.dtype, it.shape) for name, it in read_checkpoint(tmp_path).tensors.items()}
    assert found == {"a": ("model-00001", "F32", (4, 8)), "b": ("model-00002", "F32", (4, 8))}


def with_both_copies(folder, place_of_a):
    """Each of two shards has a copy of `a`, with other values. The second also has a tensor that is not listed."""
    index = {"weight_map": {"a": place_of_a, "b": "1.safetensors", "c": "2.safetensors"}}
    shards = {"1.safetensors": weights(1.0, "ab"), "2.safetensors": weights(2.0, ["a", "c", "unlisted"])}
    return write_folder(folder, model_files() | shards | {"model.safetensors": None, INDEX: json.dumps(index).encode()})


def test_the_index_decides_which_copy_is_read_and_the_fingerprint_says_which(tmp_path):
    places = ["1.safetensors", "2.safetensors"]
    first, second = both = [read_checkpoint(with_both_copies(tmp_path / place, place)) for place in places]
    assert [each.tensors["a"].path.name for each in both] == places
    assert first.tensors.keys() == second.tensors.keys() == {"a", "b", "c"}
    assert first.fingerprint() != second.fingerprint()
    assert first.fingerprint() == read_checkpoint(with_both_copies(tmp_path / "copy", places[0])).fingerprint()


@pytest.mark.parametrize("sharded", [False, True])
def test_an_ordinary_fingerprint_is_that_of_the_files_and_the_config(tmp_path, sharded):
    """Stored KV is named by it."""
    content = model_files(sharded=sharded)
    digests = sorted(hashlib.sha256(each).hexdigest() for name, each in content.items() if name.endswith("tensors"))
    expected = hashlib.sha256(json.dumps([digests, CONFIG], sort_keys=True).encode()).hexdigest()
    assert read_checkpoint(write_folder(tmp_path, content)).fingerprint() == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config.json": None}, "has no config.json"),
        ({"config.json": b'{"model_type": "ll'}, "config.json is cut off"),
        ({"config.json": b"[]"}, "config.json must hold a JSON object"),
        ({"config.json": "{}".encode("utf-16")}, "config.json is cut off or is not UTF-8"),
        ({"generation_config.json": b'{"eos_token_id": "</s>"}'}, "generation_config.json: eos_token_id"),
        ({"tokenizer.json": None, "tokenizer.model": b""}, "has no tokenizer.json"),
        ({"tokenizer.json": b'{"model": {'}, "tokenizer.json is cut off"),
        ({"tokenizer.json": LFS_POINTER}, "tokenizer.json is a Git LFS pointer"),
        ({"chat_template.jinja": b" " * 1001}, "chat_template.jinja is larger than"),
        ({"model.safetensors": weights()[:-1]}, "model.safetensors is cut off"),
        ({"model.safetensors": weights()[:20]}, "model.safetensors is cut off"),
        ({"model.safetensors": b""}, "model.safetensors is cut off"),
        ({"model.safetensors": LFS_POINTER}, "model.safetensors is a Git LFS pointer"),
        ({INDEX: None}, "has neither model.safetensors nor"),
        ({INDEX: None, "pytorch_model.bin": b""}, "does not read pytorch_model.bin"),
        ({INDEX: b"{}"}, "has no weight_map"),
        ({INDEX: b'{"weight_map": {"a": "../other.safetensors"}}'}, "not a file of its folder"),
        ({"model-00002-of-00002.safetensors": weights(names="a")}, "puts b in model-00002.*, which lacks it"),
        ({"model-00002-of-00002.safetensors": None}, "model-00002-of-00002.safetensors: No such file"),
    ],
)
def test_a_broken_folder_is_refused_by_name(tmp_path, monkeypatch, changes, message):
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 1000)
    with pytest.raises(BatonError, match=message):
        read_checkpoint(write_folder(tmp_path, model_files(sharded=True) | changes))


def test_the_fingerprint_follows_content_and_not_place(folder, tmp_path):
    original = read_checkpoint(folder).fingerprint()
    copy = write_folder(tmp_path / "copy", model_files())
    edit_json(copy / "config.json", _name_or_path="elsewhere", transformers_version="9")
    assert read_checkpoint(copy).fingerprint() == original

    edit_json(copy / "config.json", rope_theta=5)
    assert read_checkpoint(copy).fingerprint() == read_checkpoint(folder, {"rope_theta": 5}).fingerprint() != original
    assert read_checkpoint(write_folder(copy, model_files(value=2.0))).fingerprint() != original


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja", "1_Pooling/config.json", "modules.json"])
def test_the_files_digest_tells_apart_what_the_fingerprint_does_not(folder, tmp_path, name):
    original, copy = read_checkpoint(folder), write_folder(tmp_path / "copy", model_files())
    edit_json(copy / "config.json", _name_or_path="elsewhere")
    assert read_checkpoint(copy).files_digest() == original.files_digest()
    edited = read_checkpoint(write_folder(copy, {name: b'{"other": 1}'}))
    assert edited.fingerprint() == original.fingerprint()
    assert edited.files_digest() != original.files_digest()


def test_a_digest_is_remembered_until_the_file_changes(folder, hashed, monkeypatch):
    monkeypatch.setattr(checkpoints, "SETTLE_SECONDS", 0)
    path = folder / "model.safetensors"
    assert checkpoints.file_digest(path) == checkpoints.file_digest(path) == hashlib.sha256(weights()).hexdigest()
    assert len(hashed) == 1

    # The same inode, size and modification time, as `cp -p` can leave them.
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(weights(2.0))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert checkpoints.file_digest(path) == hashlib.sha256(weights(2.0)).hexdigest()


def test_a_file_that_has_just_been_written_is_not_remembered(folder, notes, monkeypatch):
    monkeypatch.setattr(checkpoints, "SETTLE_SECONDS", 3600)
    checkpoints.file_digest(folder / "model.safetensors")
    assert not notes.exists()


def test_a_digest_needs_no_writable_cache(folder, notes, monkeypatch):
    monkeypatch.setattr(checkpoints, "SETTLE_SECONDS", 0)
    notes.write_text("a file, so that no folder can be made here")
    assert checkpoints.file_digest(folder / "model.safetensors") == hashlib.sha256(weights()).hexdigest()


def test_the_hubs_digest_is_used_though_its_blob_links_to_a_shared_store(tmp_path, hashed):
    digest = hashlib.sha256(weights()).hexdigest()
    write_folder(tmp_path, {f"blobs/{'f' * 64}": weights()})
    blob, pointer = tmp_path / "models--a--b/blobs" / digest, tmp_path / "models--a--b/snapshots/c/model.safetensors"
    for link, target in [(blob, f"../../blobs/{'f' * 64}"), (pointer, f"../../blobs/{digest}")]:
        link.parent.mkdir(parents=True)
        link.symlink_to(target)
    assert (checkpoints.file_digest(pointer), hashed) == (digest, [])


def test_the_real_models_stored_digest_is_its_sha256(smollm, hashed):
    stored = checkpoints.file_digest(smollm / "model.safetensors")
    assert not hashed
    with (smollm / "model.safetensors").open("rb") as file:
        assert stored == hashlib.file_digest(file, "sha256").hexdigest()
