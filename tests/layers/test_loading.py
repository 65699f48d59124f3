"""How weights are read: ahead, on threads, within bounds, and from files that are opened once."""

import json
import logging
import os
import random
import threading
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.kernels.torch_backend import TorchKernels
from baton.layers import weights as loading
from baton.layers.load_progress import INTERVAL_SECONDS, LoadProgress
from baton.layers.parallel import SINGLE_RANK, TensorParallelGroup
from baton.layers.read_ahead import ReadAhead, ReadAheadLimits
from baton.models.registry import build_model
from baton.quantization import readers
from baton.quantization.stored_tensors import opened, read_tensor
from baton.store.weights.checkpoint import StoredTensor, read_checkpoint
from baton.store.weights.open_files import OpenFiles
from baton.utils.errors import BatonError

CPU = torch.device("cpu")
CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 64, "hidden_size": 32}
CONFIG |= {"intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 64}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A tiny checkpoint, whose matrices are mapped and read ahead as large ones are."""
    monkeypatch.setattr(readers, "MIN_MAPPED_BYTES", 1024)
    monkeypatch.setitem(loading.READ_AHEAD, "cpu", loading.READ_AHEAD["cpu"]._replace(min_bytes=0))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    shapes, generator = build_model(CONFIG).checkpoint_shapes(), torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path


@pytest.fixture
def reads(monkeypatch):
    """The tensor, the bytes and the thread of each read."""
    seen, read = [], readers.TensorReader.read

    def recorded(reader, stored, start, size, dtype):
        seen.append((stored.name, size, threading.current_thread()))
        return read(reader, stored, start, size, dtype)

    monkeypatch.setattr(readers.TensorReader, "read", recorded)
    return seen


def load(checkpoint, tp=SINGLE_RANK):
    return build_model(CONFIG, tp).load_weights(checkpoint, TorchKernels(CPU, torch.float32), torch.float32, 16)


def test_threads_read_each_matrix_once_from_a_file_that_is_opened_once(folder, reads, monkeypatch, caplog):
    checkpoint, paths, real_open = read_checkpoint(folder, tokenizer=False), [], os.open
    monkeypatch.setattr(os, "open", lambda path, *rest: paths.append(path) or real_open(path, *rest))
    with caplog.at_level(logging.INFO):
        model = load(checkpoint)
    assert paths == [folder / "model.safetensors"] and "Read the weights" in caplog.text
    threads = [thread for name, _, thread in reads if "_proj" in name]
    assert len(threads) == 14 and not any(each.is_alive() for each in threads)
    assert str(folder) not in Path("/proc/self/maps").read_text() + str(psutil.Process().open_files())
    for name, tensor in load_file(folder / "model.safetensors").items():
        assert model.readers[name][1](len(tensor)).equal(tensor)


def test_a_rank_reads_only_its_own_rows(folder, reads):
    load(read_checkpoint(folder, tokenizer=False), TensorParallelGroup(1, 2))
    assert [size for name, size, _ in reads if "up_proj" in name] == [4 * 32 * 32] * 2


def test_a_head_that_differs_from_the_embedding_only_at_its_end_is_not_tied(folder, monkeypatch):
    monkeypatch.setattr(loading, "_COMPARED_AT_ONCE", 5 * 32)
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    for change in 0, 1:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"][-1, -1] += change
        save_file(tensors, folder / "model.safetensors")
        model = load(read_checkpoint(folder, tokenizer=False))
        assert (model.lm_head.kernel is model.embed_tokens.kernel) == (not change)


def test_a_file_that_is_written_to_meanwhile_is_refused(folder, monkeypatch):
    monkeypatch.setattr(loading, "trim_heap", lambda: os.utime(path, ns=(0, path.stat().st_mtime_ns + 1)))
    path = folder / "model.safetensors"
    with pytest.raises(BatonError, match=r"model\.safetensors was written to while its weights were being read"):
        load(read_checkpoint(folder, tokenizer=False))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (Path.unlink, "Cannot read .*: No such file"),
        (lambda path: os.truncate(path, 20_000), "is cut off"),
        (lambda path: save_file({"other": torch.ones(1)}, path), "was written to"),
    ],
)
def test_a_file_that_has_changed_since_it_was_listed_is_named(folder, change, message):
    checkpoint = read_checkpoint(folder, tokenizer=False)
    change(folder / "model.safetensors")
    with pytest.raises(BatonError, match=message):
        load(checkpoint)


@pytest.mark.parametrize("staged", [False, True])
def test_a_file_that_is_cut_off_while_it_is_open_is_refused(folder, monkeypatch, staged):
    monkeypatch.setattr(readers, "STAGING_BYTES", 100)
    with closing(readers.StagedReader(OpenFiles(), CPU) if staged else readers.TensorReader(OpenFiles())) as reader:
        stored = opened(read_checkpoint(folder, tokenizer=False).tensors, reader)["lm_head.weight"]
        read_tensor(stored)
        os.truncate(stored.path, 100)
        with pytest.raises(BatonError, match="was written to"):
            read_tensor(stored)


@pytest.mark.parametrize("rows", [slice(None), slice(3, 4), slice(1, None, 2), slice(0)])
def test_chunks_arrive_whole_through_fewer_staging_buffers(folder, monkeypatch, rows):
    monkeypatch.setattr(readers, "STAGING_BYTES", 200)
    expected = load_file(folder / "model.safetensors")["lm_head.weight"]
    content = bytearray(expected.numpy().tobytes())
    pushed = StoredTensor("redis://", "head", "F32", (64, 32), lambda span: content[span.start : span.stop])
    tensors = {"file": read_checkpoint(folder, tokenizer=False).tensors["lm_head.weight"], "pushed": pushed}
    with closing(readers.StagedReader(OpenFiles(), CPU)) as reader:
        assert all(read_tensor(each, rows).equal(expected[rows]) for each in opened(tensors, reader).values())


def test_a_tensor_at_an_odd_offset_is_aligned(tmp_path):
    values = torch.arange(float(readers.MIN_MAPPED_BYTES))
    entry = {"dtype": "F32", "shape": [len(values)], "data_offsets": [0, values.nbytes]}
    header = json.dumps({"w": entry}).encode().ljust(101)
    (path := tmp_path / "odd").write_bytes(len(header).to_bytes(8, "little") + header + values.numpy().tobytes())
    result = read_tensor(StoredTensor(path, "w", "F32", (len(values),)))
    assert result.equal(values) and not result.data_ptr() % 4


def test_reads_run_at_the_same_time():
    together = threading.Barrier(3, timeout=10)
    with closing(ReadAhead(lambda _: together.wait(), [1] * 3, ReadAheadLimits(2, 10, 10, 0))) as ahead:
        assert sorted(map(ahead.take, range(3))) == [0, 1, 2]


@pytest.mark.parametrize("seed", range(5))
def test_read_ahead_keeps_to_its_limits_in_any_order(seed):
    rng, limits, held = random.Random(seed), ReadAheadLimits(threads=3, bytes=20, reads=4, min_bytes=2), []
    sizes = [rng.choice([1, 2, 2, 9, 15, 30]) for _ in range(100)]

    def read(number):
        if threading.current_thread() is not threading.main_thread():
            held.append(number)
        return number

    with closing(ReadAhead(read, sizes, limits)) as ahead:
        for position in sorted(rng.sample(range(100), 80)):
            late = rng.randrange(position + 1)
            assert ahead.take(position) == position and ahead.take(late) == late
            waiting = [sizes[each] for each in list(held) if each > position]
            assert sum(waiting) <= limits.bytes and len(waiting) <= limits.reads
    assert held and len(set(held)) == len(held) and all(2 <= sizes[each] <= 20 for each in held)


def test_progress_is_logged_at_intervals(caplog):
    clock = iter([0, 1, INTERVAL_SECONDS, INTERVAL_SECONDS + 1, 8])
    progress = LoadProgress(lambda: 2000 << 20, clock.__next__)
    with caplog.at_level(logging.INFO):
        for fraction in 0.1, 0.5, 0.6:
            progress.update(fraction)
        progress.finish()
    assert caplog.messages == [
        "Loading weights: 50%, 2,000 MiB in 5.0 s (400 MiB/s)",
        "Read the weights: 2,000 MiB in 8.0 s (250 MiB/s)",
    ]
