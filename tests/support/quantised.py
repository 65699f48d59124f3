"""FP8 checkpoints, each beside the plain one that its own library makes of it."""

import copy
import shutil

import torch
from safetensors.torch import load_file, save_file

from benchmarks.fp8 import quantise
from tests.support.checkpoints import reference_model, tiny_checkpoint

FORMATS = ["qwen block", "tensor", "channel", "block"]
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}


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
