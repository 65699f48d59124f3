"""Weights that are read straight to a GPU, and quantized there, have the bits that they have on the host."""

from dataclasses import replace

import pytest
import torch

from baton.kernels.torch_backend import TorchKernels
from baton.layers import weights as loading
from baton.models.registry import build_model
from baton.quantization import readers
from baton.store.weights.source import open_checkpoint
from tests.support.checkpoints import tiny_checkpoint
from tests.support.quantised import CHECKPOINTS, COMPRESSED, ON_LOAD, WIDE, quantized_checkpoint

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that tiny matrices take the threads, and reuse the pinned buffers."""
    monkeypatch.setattr(readers, "STAGING_BYTES", 4096)
    monkeypatch.setitem(loading.READ_AHEAD, "cuda", loading.READ_AHEAD["cuda"]._replace(min_bytes=0))


def loaded_tensors(folder, quantization, device):
    checkpoint = replace(open_checkpoint(str(folder)), quantization=quantization)
    weights = (model := build_model(checkpoint.config)).find_weights(checkpoint)
    loader = loading.WeightLoader(weights, TorchKernels(torch.device(device), torch.bfloat16), torch.bfloat16, 16)
    return readers.tensors_in([loader.weight(*each.matrices()[:2]) for each in model.modules() if each.matrices()])


def assert_same_on_both(folder, quantization=None):
    on_host, on_gpu = (loaded_tensors(folder, quantization, device) for device in ("cpu", "cuda"))
    assert on_gpu and all(each.is_cuda for each in on_gpu)
    for ours, theirs in zip(on_host, on_gpu, strict=True):
        assert ours.dtype == theirs.dtype and ours.double().equal(theirs.cpu().double())


@pytest.mark.parametrize("quantization", [None, *ON_LOAD])
def test_quantizing_on_the_device(tmp_path, quantization):
    assert_same_on_both(tiny_checkpoint(tmp_path, **WIDE), quantization)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_quantized_checkpoint(tmp_path, name):
    if name in COMPRESSED:
        pytest.importorskip("compressed_tensors")
    assert_same_on_both(quantized_checkpoint(tmp_path, name)[0])
