"""A new weight format needs no kernel of its own to run on every back end, and in CPU graphs."""

import shutil
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.quantization import registry
from baton.quantization.base import ALL, Weight, WeightFormat
from baton.quantization.stored_tensors import read_tensor
from tests.support.checkpoints import MOE_MODELS, tiny_checkpoint
from tests.support.folders import edit_json
from tests.support.lora import assert_mixed_batches_match_peft
from tests.support.steps import BACK_ENDS, assert_matches_transformers, make_runner

STEP = 2**-9


class Int8Format(WeightFormat):
    name = "int8"

    def stores(self, tensors, name):
        return f"{name}.qweight" in tensors

    def find(self, tensors, matrix, ranks):
        return [f"{matrix.name}.qweight"]

    def memory_bytes(self, tensors, matrix, dtype):
        return matrix.shard_shape[0] * matrix.shard_shape[1]

    def load(self, tensors, matrix, dtype):
        return Int8Weight(read_tensor(tensors[f"{matrix.name}.qweight"], matrix.rows)[:, matrix.columns])


@dataclass(frozen=True)
class Int8Weight(Weight):
    values: torch.Tensor

    @property
    def shape(self):
        return self.values.shape

    def to(self, device):
        return Int8Weight(self.values.to(device, copy=True))

    def dequantize(self, dtype, rows=ALL):
        return self.values[rows].to(dtype) * STEP


def int8_checkpoint(folder, **config):
    """The quantized folder, and its dequantized twin. One k_proj stays as it was, beside a quantized q_proj."""
    plain = tiny_checkpoint(folder / "plain", **config)
    stored, tensors, quantized = shutil.copytree(plain, folder / "int8"), load_file(plain / "model.safetensors"), {}
    for name, tensor in tensors.items():
        if tensor.dim() == 2 and ".layers." in name and "0.self_attn.k_proj" not in name:
            values = quantized[name.replace(".weight", ".qweight")] = (tensor / STEP).clamp(-127, 127).to(torch.int8)
            tensors[name] = values * STEP
        else:
            quantized[name] = tensors[name] = tensor.clone()
    for target, content in ((stored, quantized), (plain, tensors)):
        (target / "model.safetensors").unlink()
        save_file(content, target / "model.safetensors", {"format": "pt"})
    edit_json(stored / "config.json", quantization_config={"quant_method": "int8"})
    return stored, plain


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(registry.METHODS, "int8", lambda settings: [Int8Format()])


@pytest.mark.parametrize("config", [{"attention_bias": True, "mlp_bias": True}, MOE_MODELS["qwen3_moe"]])
def test_it_equals_its_dequantized_checkpoint(tmp_path, config):
    stored, plain = int8_checkpoint(tmp_path, **config)
    for back_end in ("torch", "portable"):
        assert_matches_transformers(make_runner(stored, BACK_ENDS[back_end]), plain, 1e-4)


def test_it_takes_adapters(tmp_path):
    stored, plain = int8_checkpoint(tmp_path)
    assert_mixed_batches_match_peft(make_runner(stored, BACK_ENDS["portable"]), plain, tmp_path, 1e-4)
