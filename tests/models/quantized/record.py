"""Saves the checkpoints beside this file with their own libraries, which are not among the project's dependencies.

    pip install --no-deps --target FOLDER autoawq==0.2.9 zstandard
    PYTHONPATH=FOLDER python -m tests.models.quantized.record awq

`LIBRARIES` has the packages for each. Each checkpoint is a random Qwen3 MoE, with one dense layer and one of experts.
`expected.safetensors` has `probe` of the weights that the library itself dequantizes from the saved files.
"""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks import quantizers
from tests.support.checkpoints import tiny_checkpoint
from tests.support.quantised import RECORDED, SMALL_MOE, probe

LIBRARIES = {
    "awq": "autoawq==0.2.9 zstandard",
    "gptq": "gptqmodel==7.7.0 defuser device-smi logbar pypcre tokenicer torchao",
    "modelopt": "nvidia-modelopt==0.49.0 antlr4-python3-runtime==4.9.3 omegaconf pulp",
    "compressed": "compressed-tensors==0.12.2",  # Later releases no longer save a group index.
}
SAMPLES = torch.randint(3, 256, (8, 64), generator=torch.Generator().manual_seed(0)).tolist()


def awq(source, target):
    from awq.utils.packing_utils import dequantize_gemm

    quantizers.with_autoawq(source, target, SAMPLES, group_size=64)
    return {
        name: dequantize_gemm(it["qweight"], it["qzeros"], it["scales"].float(), 4, 64).T
        for name, it in _by_matrix(target, "qweight").items()
    }


def gptq(source, target, **settings):
    from gptqmodel import BACKEND, GPTQModel
    from gptqmodel.models.definitions.qwen3_moe import Qwen3MoeQModel

    # It does not know that this family may have dense layers.
    Qwen3MoeQModel.module_tree[-1]["mlp:moe:?"][""] = "gate_proj:0:in=x", "up_proj:0:in=x", "down_proj:1"
    Qwen3MoeQModel.layer_modules_strict = False
    quantizers.with_gptqmodel(source, target, SAMPLES, **settings)
    weights = {}
    for name, layer in GPTQModel.load(str(target), backend=BACKEND.TORCH, device="cpu").model.named_modules():
        if hasattr(layer, "qweight"):
            layer.scales = load_file(target / "model.safetensors")[f"{name}.scales"].float()
            weights[name] = layer.dequantize_weight().T
    return weights


def modelopt(source, target, recipes, kv=False, old_layout=False):
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor

    quantizers.with_modelopt(source, target, SAMPLES, recipes, kv)
    if old_layout:  # Older releases state the quantization only in hf_quant_config.json.
        config = json.loads((target / "config.json").read_text())
        del config["quantization_config"]
        (target / "config.json").write_text(json.dumps(config, indent=2))

    def dequantize(weight, weight_scale, weight_scale_2=None, **_):
        if weight.dtype == torch.int8:
            return from_quantized_weight(weight, weight_scale, "int8_wo", torch.float32)
        if weight.dtype != torch.uint8:
            scale = weight_scale.view(-1, 1)
            return FP8QTensor(weight.shape, torch.float32, weight).dequantize(scale=scale)
        kind, size = (MXFP4QTensor, 32) if weight_scale_2 is None else (NVFP4QTensor, 16)
        packed = kind(torch.Size([len(weight), 2 * weight.shape[1]]), torch.float32, weight)
        return packed.dequantize(scale=weight_scale, double_scale=weight_scale_2, block_sizes={-1: size})

    return {name: dequantize(**tensors) for name, tensors in _by_matrix(target, "weight_scale").items()}


def compressed_act_order(source, target):
    from compressed_tensors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    weights = {"num_bits": 4, "strategy": "group", "group_size": 32, "actorder": "group"}
    scheme, compressor = QuantizationScheme(targets=["Linear"], weights=weights), PackedQuantizationCompressor()
    tensors, expected = load_file(source / "model.safetensors"), {}
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        weight, name = tensors.pop(key).float(), key.removesuffix(".weight")
        order = torch.randperm(weight.shape[1])  # Each matrix has its own, so fused matrices differ.
        groups, index = weight[:, order].unflatten(1, (-1, 32)), (order.argsort() // 32).int()
        scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        saved = compressor.compress_weight(weight, scale, scheme.weights, g_idx=index)
        saved |= {"weight_scale": scale, "weight_g_idx": index}
        tensors |= {f"{name}.{ending}": tensor for ending, tensor in saved.items()}
        expected[name] = compressor.decompress_weight(saved, scheme.weights)
    shutil.copytree(source, target)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    stated = QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized").model_dump(mode="json")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": stated}
    (target / "config.json").write_text(json.dumps(config, indent=2))
    return expected


def _by_matrix(folder, ending):
    """The tensors of each matrix that has one with this ending."""
    tensors = load_file(folder / "model.safetensors")
    names = [key.removesuffix(f".{ending}") for key in tensors if key.endswith(f".{ending}")]
    return {
        name: {key[len(name) + 1 :]: it for key, it in tensors.items() if key.startswith(f"{name}.")} for name in names
    }


MIXED = {
    "*q_proj": "FP8_DEFAULT_CFG",
    "*[kv]_proj": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "*o_proj": "INT8_WEIGHT_ONLY_CFG",
    "*layers.0.mlp": "MXFP4_DEFAULT_CFG",
    "*experts": "NVFP4_DEFAULT_CFG",
}
RECIPES = {
    "awq": awq,
    "gptq": partial(
        gptq, bits=4, group_size=64, desc_act=False, dynamic={r".*\.k_proj": {"bits": 8, "group_size": 32}}
    ),
    "gptq-act-order": partial(gptq, bits=4, group_size=32, desc_act=True, sym=False),
    "gptq-v2-int8": partial(gptq, bits=8, group_size=-1, act_group_aware=False, sym=False, format="gptq_v2"),
    "modelopt-nvfp4": partial(modelopt, recipes={"": "NVFP4_DEFAULT_CFG"}, kv=True, old_layout=True),
    "modelopt-fp8": partial(modelopt, recipes={"": "FP8_DEFAULT_CFG"}),
    "modelopt-mixed": partial(modelopt, recipes=MIXED),
    "compressed-act-order": compressed_act_order,
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            source = tiny_checkpoint(Path(scratch, "source"), dtype="bfloat16", **SMALL_MOE)
            expected = probe(RECIPES[name](source, saved := Path(scratch, "saved")))
            (RECORDED / name).mkdir(exist_ok=True)
            save_file({"probe": expected}, RECORDED / name / "expected.safetensors")
            for file in ("config.json", "hf_quant_config.json", "model.safetensors"):
                if (saved / file).exists():
                    shutil.copyfile(saved / file, RECORDED / name / file)
