"""Quantized checkpoints, each beside the plain one that its own library makes of it."""

import copy
import gc
import json
import math
import shutil
from dataclasses import replace
from pathlib import Path
from types import FunctionType, ModuleType

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.kernels.cpu import _native
from baton.kernels.cpu.backend import NativeExperts, NativeLinear
from baton.kernels.torch_backend import TorchKernels
from baton.kernels.torch_moe import LoopedExperts
from baton.layers.weights import WeightLoader
from baton.models.registry import build_model
from baton.quantization.base import DequantizingLinear
from baton.store.weights.source import open_checkpoint
from benchmarks.quantizers import quantise, with_compressed_tensors
from tests.support.checkpoints import byte_tokenizer, reference_model, tiny_checkpoint
from tests.support.families import FAMILIES
from tests.support.steps import CONTEXT_TOKENS

FORMATS = ["qwen block", "tensor", "channel", "block"]
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
RECORDED = Path(__file__).parents[1] / "models" / "quantized"
SMALL_MOE = {  # The first layer is dense. Two ranks cut the down_proj's groups of 64, and get 96 inputs each.
    "architecture": "qwen3_moe",
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "attention_bias": True,
    "mlp_only_layers": [0],
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "tie_word_embeddings": True,
}
WIDE_MOE = SMALL_MOE | {"hidden_size": 128, "moe_intermediate_size": 96, "num_key_value_heads": 2}


def _ints(bits, strategy, symmetric=True, **more):
    """With INT8 activations, the library saves int-quantized, and otherwise pack-quantized."""
    weights = {"type": "int", "num_bits": bits, "strategy": strategy, "symmetric": symmetric}
    return {"weights": weights | ({"group_size": 64} if strategy == "group" else {})} | more


_STATIC = {"input_activations": {"type": "int", "num_bits": 8, "strategy": "tensor"}, "format": "int-quantized"}
COMPRESSED = {
    "mxfp4": {"Linear": "MXFP4A16"},
    "nvfp4": {"Linear": "NVFP4"},
    "int8 by channel": {"Linear": _ints(8, "channel", **_STATIC)},
    "int8 by tensor, asymmetric": {"Linear": _ints(8, "tensor", False, **_STATIC)},
    "int4 in bytes": {"Linear": _ints(4, "group", False, **_STATIC)},
    "packed int4": {"Linear": _ints(4, "group")},
    "packed int4, asymmetric": {"Linear": _ints(4, "group", False)},
    "packed int8 by channel, asymmetric": {"Linear": _ints(8, "channel", False)},
    "mixed": {  # within fused matrices, and between the experts of a layer
        "re:.*q_proj": "FP8_DYNAMIC",
        "re:.*k_proj": _ints(4, "tensor", False),
        r"re:.*(o_proj|mlp\.gate_proj)": _ints(8, "group"),
        r"re:.*(mlp\.(up|down)_proj|experts\.[01]\.)": "NVFP4A16",
        r"re:.*experts\.2\.": _ints(4, "group", False),
    },
}
RECORDINGS = sorted(path.parent.name for path in RECORDED.glob("*/config.json"))
STACKED = ["gpt-oss", "mistral 4"]
ON_LOAD = ["int8", "int4", "fp8"]
CHECKPOINTS = [*COMPRESSED, *RECORDINGS, *STACKED]


def quantized_checkpoint(folder, name):
    """Return its folder, and that of a plain checkpoint with the weights that the format's own library reads."""
    stored, plain = folder / "stored", folder / "plain"
    if name in STACKED:
        return (_gpt_oss if name == "gpt-oss" else _mistral_4)(stored, plain)
    if name in COMPRESSED:
        return compressed_checkpoint(folder, COMPRESSED[name], **SMALL_MOE)
    # The library is not installed. What Baton reads is checked against what that library once read.
    byte_tokenizer().save_pretrained(shutil.copytree(RECORDED / name, stored))
    expected = (stored / "expected.safetensors").rename(folder / "expected.safetensors")
    weights = dequantized(stored)
    torch.testing.assert_close(probe(weights), load_file(expected)["probe"], atol=1e-5, rtol=0)
    shutil.copytree(stored, plain, ignore=shutil.ignore_patterns("hf_quant_config.json"))
    config = json.loads((stored / "config.json").read_text())
    config.pop("quantization_config", None)
    (plain / "config.json").write_text(json.dumps(config))
    tensors = load_file(stored / "model.safetensors")
    return stored, _with_weights(
        plain, {k: it for k, it in tensors.items() if k.endswith((".weight", ".bias"))}, weights
    )


def compressed_checkpoint(folder, schemes, **config):
    """As `quantized_checkpoint`, saved by compressed-tensors."""
    plain = tiny_checkpoint(folder / "plain", **config)
    model = with_compressed_tensors(plain, stored := folder / "stored", schemes)
    weights = {key: _decompress(it) for key, it in model.named_modules() if hasattr(it, "weight_scale")}
    return stored, _with_weights(plain, load_file(plain / "model.safetensors"), weights)


def quantized_on_load(source, plain, quantization):
    """A plain checkpoint with the weights that one rank makes of `source`."""
    weights = dequantized(source, quantization)
    return _with_weights(shutil.copytree(source, plain), load_file(source / "model.safetensors"), weights)


def loader_for(folder, quantization=None, *tp):
    """A WeightLoader, the model, and its CheckpointWeights."""
    checkpoint = replace(open_checkpoint(str(folder)), quantization=quantization)
    weights = (model := build_model(checkpoint.config, *tp)).find_weights(checkpoint)
    return WeightLoader(weights, TorchKernels(torch.device("cpu"), torch.float32), torch.float32, 16), model, weights


def dequantized(folder, quantization=None):
    """By name, each whole quantized matrix as Baton reads it."""
    loader, model, weights = loader_for(folder, quantization)
    matrices = {it.name: it._replace(rows=slice(None)) for module in model.modules() for it in module.matrices()}
    return {
        name: loader.weight(it).dequantize(torch.float32) for name, it in matrices.items() if weights.formats[name].name
    }


def reachable(root):
    """Every object that `root` keeps alive, without code."""
    found, waiting = {}, [root]
    while waiting:
        if id(each := waiting.pop()) not in found and not isinstance(each, type | ModuleType):
            found[id(each)] = each
            waiting += (each.__closure__ or ()) if isinstance(each, FunctionType) else gc.get_referents(each)
    return list(found.values())


def held_bytes(root):
    """In tensors, and in the native kernels' own layouts."""
    objects = reachable(root)
    storages = [each.untyped_storage() for each in objects if isinstance(each, torch.Tensor)]
    packed = [each.nbytes for each in objects if isinstance(each, _native.Linear | NativeExperts)]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values()) + sum(packed)


def padding_bytes(model):
    """What fills the last panel of each native linear layer. A tiny router is mostly that, the more so with AVX-512."""
    linears = [each for each in reachable(model) if isinstance(each, NativeLinear)]
    sizes = [model.kernels.linear(torch.zeros(rows, 64)).packed.nbytes for rows in range(1, 65)] if linears else []
    width = sizes.count(sizes[0]) if sizes else 1
    return sum(each.packed.nbytes * (pad := -each._sums % width) / (each._sums + pad) for each in linears)


def assert_stays_small(runner, back_end, folder, bits, quantization=None, looped=False):
    """It holds what the memory budget counts, which is under `bits` a value. The native kernels run all of it."""
    model, (_, _, weights) = runner.model, loader_for(folder, quantization)
    expected = model.weight_bytes(weights, torch.float32, CONTEXT_TOKENS)
    held = held_bytes(model) - padding_bytes(model)
    assert held == pytest.approx(expected, rel=0.03 if back_end == "torch" else 0.08)
    for vocabulary, most in [(False, bits), (True, 8.6)][: 1 + (quantization in ("int8", "int4"))]:
        matrices = (it for each in model.modules() if each.holds_vocabulary == vocabulary for it in each.matrices())
        quantized = [it for it in matrices if weights.formats[it.name].name]
        size = sum(weights.formats[it.name].memory_bytes(weights.tensors, it, torch.float32) for it in quantized)
        assert 4 < 8 * size / sum(math.prod(it.shard_shape) for it in quantized) < most
    if back_end != "torch":
        kinds = set(map(type, reachable(model)))
        assert DequantizingLinear not in kinds and (LoopedExperts in kinds) == looped


def _with_weights(folder, tensors, weights):
    tensors = tensors | {f"{name}.weight": each for name, each in weights.items()}
    return _save(folder, {key: each.float() for key, each in tensors.items()})


def _save(folder, tensors, **config):
    save_file({key: it.contiguous().clone() for key, it in tensors.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def _decompress(linear):
    """In float32. For NVFP4 the library's decompressor would round to bfloat16, so its two steps are called here."""
    from compressed_tensors.compressors import decompress_module
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    if not hasattr(linear, "weight_global_scale"):
        decompress_module(linear)
        return linear.weight.data
    values = unpack_fp4_from_uint8(linear.weight_packed, linear.out_features, linear.in_features, torch.float32)
    settings, scale = linear.quantization_scheme.weights, linear.weight_scale.float()
    return dequantize(values, scale, args=settings, global_scale=linear.weight_global_scale)


def _gpt_oss(stored, plain):
    """Random MXFP4 experts, stacked as in the release."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = load_file(tiny_checkpoint(plain, **FAMILIES["gpt-oss"]) / "model.safetensors")
    packed, generator = dict(tensors), torch.Generator().manual_seed(0)
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = packed.pop(key).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator).byte()
        scales = torch.randint(120, 123, blocks.shape[:3], generator=generator).byte()
        packed |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        tensors[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    stated = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    return _save(shutil.copytree(plain, stored), packed, quantization_config=stated), _save(plain, tensors)


def _mistral_4(stored, plain):
    """FP8 with one scale for each matrix or stacked expert, and static activation scales."""
    tensors = load_file(tiny_checkpoint(plain, **FAMILIES["mistral 4"]) / "model.safetensors")
    packed = dict(tensors)
    for key, tensor in list(tensors.items()):
        if "_proj" in key and tensor.dim() > 1:
            stacked = tensor.dim() == 3
            scale = (tensor.abs().amax((1, 2), keepdim=True) if stacked else tensor.abs().max()) / 448
            packed[key], packed[f"{key}_scale_inv"] = (tensor / scale).to(torch.float8_e4m3fn), scale
            activations = f"{key}_activation_scale" if stacked else key.replace(".weight", ".activation_scale")
            packed[activations], tensors[key] = torch.ones(scale.shape[:1]), packed[key].float() * scale
    assert any(each.dim() == 3 for each in packed.values())
    stated = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    return _save(shutil.copytree(plain, stored), packed, quantization_config=stated), _save(plain, tensors)


def probe(weights):
    """A few numbers that depend on every value of these matrices, and on its place."""
    return torch.cat([it.float() @ torch.arange(it.shape[1]).cos() for _, it in sorted(weights.items())])


def fp8_checkpoint(folder, name, **config):
    """Return its folder, and that of the dequantised one."""
    plain, stored = tiny_checkpoint(folder / "plain", **WIDE | config), folder / "fp8"
    tensors = load_file(plain / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for key, tensor in tensors.items():
        if key.endswith("proj.weight"):  # so that a scale in the wrong place shows
            tensor *= (
                2
                ** torch.randint(-1, 2, (-(-len(tensor) // 128), 1), generator=generator)
                .repeat_interleave(128, 0)[: len(tensor)]
                .float()
            )
            tensor[:, :128] /= 2
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    widened = _as_qwen(plain, stored) if name == "qwen block" else _as_compressed_tensors(plain, stored, name)
    shutil.copytree(plain, dequantised := folder / "dequantised")
    save_file(
        {key: widened.get(key, tensor).float().clone() for key, tensor in tensors.items()},
        dequantised / "model.safetensors",
        {"format": "pt"},
    )
    return stored, dequantised


def _as_qwen(plain, stored):
    tensors, widened = load_file(quantise(plain, stored, "block") / "model.safetensors"), {}
    for key, values in tensors.items():
        if values.dtype == torch.float8_e4m3fn:
            scales = torch.kron(tensors[key + "_scale_inv"], torch.ones(128, 128))
            widened[key] = values.float() * scales[: values.shape[0], : values.shape[1]]
    return widened


def _as_compressed_tensors(plain, stored, strategy):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    weights = {"type": "float", "num_bits": 8, "strategy": strategy} | (
        {"block_structure": [128, 128]} if strategy == "block" else {}
    )
    model = copy.deepcopy(reference_model(plain))
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if (scale := getattr(module, "weight_scale", None)) is not None:
            largest = torch.nn.functional.adaptive_max_pool2d(
                module.weight.abs()[None], scale.shape if scale.dim() == 2 else 1
            )
            scale.data = (largest / 448).view(scale.shape).detach()
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="float-quantized")
    compressor.compress_model(model)
    shutil.copytree(plain, stored)
    save_file(
        {key: each.clone() for key, each in model.state_dict().items()}, stored / "model.safetensors", {"format": "pt"}
    )
    compressor.update_config(stored)
    compressor.decompress_model(model)
    return model.state_dict()


def with_kv_scales(folder, keys=0.03, values=0.011):
    tensors = load_file(folder / "model.safetensors")
    for layer in range(3):
        for kind, scale in ("k", keys), ("v", values):
            tensors[f"model.layers.{layer}.self_attn.{kind}_scale"] = torch.tensor([scale * (1 + layer)])
    save_file({key: each.clone() for key, each in tensors.items()}, folder / "edited", {"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")
    return folder
