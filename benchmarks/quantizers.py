"""Saves quantized copies of a checkpoint with the libraries that define the formats. The tests use them too.

compressed-tensors comes with the `dev` extra. AutoAWQ, GPTQModel and ModelOpt are imported only when they are called.
"""

import contextlib
import copy
import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from baton.kernels.fp8 import BLOCK, FP8, FP8_MAX
from baton.store.weights import files

Strategy = Literal["tensor", "channel", "block"]
Samples = Sequence[Sequence[int]]  # token ids to calibrate on, all of one length


def quantise(source: Path, target: Path, strategy: Strategy) -> Path:
    """To FP8, by the largest values. Blocks are saved in Qwen's format."""
    tensors = _read(source)
    for name in _projections(tensors):
        ending = "_scale_inv" if strategy == "block" else "_scale"
        tensors[name], tensors[name + ending] = _in_fp8(tensors[name].float(), strategy)
    stated: dict[str, object] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}
    if strategy != "block":
        group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "strategy": strategy}}
        stated = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"0": group}}
    _write(source, target, tensors)
    config = files.read_json(source / files.CONFIG) | {"quantization_config": stated}
    (target / files.CONFIG).write_text(json.dumps(config))
    return target


def _in_fp8(weight: Tensor, strategy: Strategy) -> tuple[Tensor, Tensor]:
    rows, columns = weight.shape
    size = {"tensor": (rows, columns), "channel": (1, columns), "block": (BLOCK, BLOCK)}[strategy]
    scales = functional.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0].clamp_(min=1e-12) / FP8_MAX
    spread = scales.repeat_interleave(size[0], 0).repeat_interleave(size[1], 1)[:rows, :columns]
    return (weight / spread).to(FP8), scales.flatten() if strategy == "tensor" else scales


def with_compressed_tensors(source: Path, target: Path, schemes: Mapping[str, str | dict[str, Any]]) -> Any:
    """Rounds to nearest. `schemes` maps a target, such as `Linear` or `re:.*_proj`, to a preset's name or a scheme.

    Each expert's matrices are linear layers of their own, as llm-compressor has them. Returns the compressed modules.
    """
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

    tensors, model = _read(source), nn.Module()
    for name in _projections(tensors):
        *parents, leaf, _ = name.split(".")
        parent = model
        for part in parents:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = parent.get_submodule(part)
        parent.add_module(leaf, _linear(tensors.pop(name)))
    groups = {
        f"group_{number}": preset_name_to_scheme(it, [name]) if isinstance(it, str) else it | {"targets": [name]}
        for number, (name, it) in enumerate(schemes.items())
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=groups), show_progress=False)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _observe(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    _write(source, target, tensors | model.state_dict())
    compressor.update_config(str(target))
    return model


def _observe(linear: Any) -> None:
    """Sets a layer's scales from the smallest and largest value of each group. Its input scales become 1."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, shape, global_scale = linear.weight.data, linear.weight_scale.shape, None
    if hasattr(linear, "weight_global_scale"):
        global_scale = linear.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    groups = weight.view(*shape, -1)
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), linear.quantization_scheme.weights, global_scale)
    linear.weight_scale.data, linear.weight_zero_point.data = scale.view(shape), zero.view(shape)
    for name, parameter in linear.named_parameters():
        if name.startswith("input_") and name.endswith("_scale"):
            parameter.data.fill_(1)


def with_autoawq(source: Path, target: Path, samples: Samples, group_size: int, clip: bool = True) -> None:
    """The search for a clipped range takes most of its time on a CPU."""
    from awq import AutoAWQForCausalLM
    from transformers import AutoTokenizer

    model = AutoAWQForCausalLM.from_pretrained(str(source), device_map="cpu", torch_dtype=torch.float32)
    for layer in model.model.model.layers:
        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts = _SeparateExperts(layer.mlp.experts)
    options = {"calib_data": list(map(list, samples)), "max_calib_seq_len": len(samples[0]), "apply_clip": clip}
    # It keeps the original weights with `.cpu()` while it searches, and that copies them only from a GPU.
    with mock.patch.object(Tensor, "cpu", Tensor.clone):
        model.quantize(AutoTokenizer.from_pretrained(source), {"q_group_size": group_size}, **options)
    model.model.half()  # as it is when AutoAWQ runs on a GPU
    model.save_quantized(str(target))
    _copy_texts(source, target)


class _SeparateExperts(nn.ModuleList):
    """Experts as transformers 4 had them, which AutoAWQ expects. Each runs on every token, so all are calibrated."""

    def __init__(self, stacked: Any) -> None:
        super().__init__()
        for gate_up, down in zip(stacked.gate_up_proj, stacked.down_proj, strict=True):
            self.append(expert := nn.Module())
            for name, weight in zip(("gate_proj", "up_proj", "down_proj"), (*gate_up.chunk(2), down), strict=True):
                expert.add_module(name, _linear(weight.detach().clone()))

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        experts: list[Any] = list(self)
        results = torch.stack([it.down_proj(functional.silu(it.gate_proj(x)) * it.up_proj(x)) for it in experts], dim=1)
        return (results.take_along_dim(chosen[:, :, None], dim=1) * weights[:, :, None]).sum(1)


def with_gptqmodel(source: Path, target: Path, samples: Samples, **settings: object) -> None:
    """`settings` are those of its QuantizeConfig."""
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # Its default is too few for it on two cores.
    from gptqmodel import GPTQModel, QuantizeConfig

    model = GPTQModel.load(str(source), QuantizeConfig(device="cpu", offload_to_disk=False, **settings))
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):  # It writes logs where it runs.
        model.quantize([{"input_ids": list(each), "attention_mask": [1] * len(each)} for each in samples])
    model.save(str(target))
    _copy_texts(source, target)


def with_modelopt(source: Path, target: Path, samples: Samples, recipes: Mapping[str, str], kv: bool = False) -> None:
    """`recipes` maps a pattern of layers' names to one of its configs, such as NVFP4_DEFAULT_CFG."""
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from transformers import AutoModelForCausalLM

    rules: list[dict[str, Any]] = [{"quantizer_name": "*", "enable": False}]
    for pattern, name in recipes.items():
        for rule in copy.deepcopy(getattr(quantization, name)["quant_cfg"]):
            if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                rule["quantizer_name"] = pattern + rule["quantizer_name"]
            rules += [rule] * (rule != rules[0])
    config = {"quant_cfg": rules + quantization.FP8_KV_CFG["quant_cfg"] * kv, "algorithm": "max"}
    model = AutoModelForCausalLM.from_pretrained(source)
    export_hf_checkpoint(quantization.quantize(model, config, lambda it: it(torch.tensor(samples))), export_dir=target)
    _copy_texts(source, target)


def _linear(weight: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    return linear


def _read(source: Path) -> dict[str, Tensor]:
    paths = files.weight_paths(source, files.list_folder(source))
    return {name: tensor for path in paths for name, tensor in load_file(path).items()}


def _projections(tensors: Mapping[str, Tensor]) -> list[str]:
    """The matrices of the layers, without the routers."""
    in_layers = [name for name, tensor in tensors.items() if ".layers." in name and tensor.dim() == 2]
    return [name for name in in_layers if not name.endswith(("gate.weight", "router.layer.weight"))]


def _write(source: Path, target: Path, tensors: Mapping[str, Tensor]) -> None:
    target.mkdir(exist_ok=True)
    save_file({name: each.contiguous() for name, each in tensors.items()}, target / files.WEIGHTS, {"format": "pt"})
    _copy_texts(source, target)


def _copy_texts(source: Path, target: Path) -> None:
    """Those that `target` lacks."""
    for name in files.text_names(files.list_folder(source), str(source)):
        if not (target / name).exists():
            shutil.copyfile(source / name, target / name)
