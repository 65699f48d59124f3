"""The models and the steps that each part of gpu-check measures."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from baton.config.settings import Quantization
from benchmarks.harness.random_model import LLAMA_3_8B
from benchmarks.harness.shared_weights import Format
from benchmarks.harness.steady_steps import GREEDY, PENALISED, SAMPLED, Workload

CONTEXT_TOKENS = 16384
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000.0,
}
# The sizes that these leave out are their model_type's defaults.
GPT_OSS_20B = {"model_type": "gpt_oss", "dtype": "bfloat16", "num_hidden_layers": 24, "num_local_experts": 32}
GLM_4_7_FLASH = {"model_type": "glm4_moe_lite", "dtype": "bfloat16", "num_hidden_layers": 8}
QWEN3_5_35B_A3B = {"model_type": "qwen3_5_moe_text", "dtype": "bfloat16", "num_hidden_layers": 8}

_TINY = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64, "moe_intermediate_size": 128}
_TINY |= {"num_experts": 16, "num_local_experts": 16, "n_routed_experts": 16, "num_experts_per_tok": 2}
_TINY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_DRY_RUN_DIVISOR = 16  # of streams and tokens


class ModelVariant(NamedTuple):
    """A model's shape, in one weight format."""

    config: dict[str, Any]
    weight_format: Format = "bf16"
    quantization: Quantization | None = None  # on load


OTHER_MODELS = {
    "llama-8b-int4": ModelVariant(LLAMA_3_8B, quantization="int4"),
    "gpt-oss-20b": ModelVariant(GPT_OSS_20B, "mxfp4 experts"),
    "glm-4.7-flash-8-layers": ModelVariant(GLM_4_7_FLASH),
    "qwen3.5-35b-a3b-8-layers": ModelVariant(QWEN3_5_35B_A3B),
}
MODELS = {
    "llama-8b": ModelVariant(LLAMA_3_8B),
    "llama-8b-fp8": ModelVariant(LLAMA_3_8B, "fp8 by channel"),
    "qwen3-30b-a3b": ModelVariant(QWEN3_30B_A3B),
    "qwen3-30b-a3b-fp8": ModelVariant(QWEN3_30B_A3B, "fp8 by block"),
    **OTHER_MODELS,
}
CHUNKS = 256, 2048
WORKLOADS = {
    "decode-1": Workload(1, 2048),
    "decode-64": Workload(64, 2048),
    **{f"prefill-{tokens}": Workload(prompt_tokens=tokens) for tokens in (*CHUNKS, 4096, 8192)},
    **{f"mixed-{tokens}": Workload(64, 2048, tokens) for tokens in CHUNKS},
    "greedy-256": Workload(256, 512, sampling=GREEDY),
    "sampled-256": Workload(256, 512, sampling=SAMPLED),
    "penalised-256": Workload(256, 512, sampling=PENALISED),
    "experts-64": Workload(64, 128),
    "decode-16": Workload(16, 2048),
    "drafts-16": Workload(16, 2048, drafts=3),
    "lora-64": Workload(64, 2048, adapters=("a", "b", "c", "d")),
}
_DENSE, _MIXED = (
    ("llama-8b", "llama-8b-fp8"),
    [f"{kind}-{tokens}" for tokens in CHUNKS for kind in ("prefill", "mixed")],
)
STEP_PARTS: dict[str, dict[str, list[str]]] = {  # each model's workloads
    "decode": {model: ["decode-1", "decode-64"] for model in _DENSE},
    "prefill": {model: ["prefill-8192"] for model in _DENSE},
    "sampling": {"llama-8b": ["greedy-256", "sampled-256", "penalised-256"]},
    "mixed": {"llama-8b": ["decode-64", *_MIXED]},
    "experts": {model: ["experts-64"] for model in ("qwen3-30b-a3b", "qwen3-30b-a3b-fp8")},
    "features": {"llama-8b": ["decode-16", "drafts-16", "decode-64", "lora-64"]},
    "models": {model: ["decode-1", "decode-64", "prefill-4096"] for model in OTHER_MODELS},
}
PARTS = "tests", *STEP_PARTS, "transfer"


@dataclass(frozen=True)
class Sizes:
    """How a run departs from the real shapes."""

    dry_run: bool = False
    layers: int | None = None

    def config(self, model: str) -> dict[str, Any]:
        config = MODELS[model].config | {"max_position_embeddings": CONTEXT_TOKENS} | (_TINY if self.dry_run else {})
        layers = self.layers or config["num_hidden_layers"]
        # A hybrid model must keep one attention layer.
        return config | {"num_hidden_layers": layers, "full_attention_interval": min(4, layers)}

    def workload(self, name: str) -> Workload:
        full, divisor = WORKLOADS[name], _DRY_RUN_DIVISOR if self.dry_run else 1
        counts = {size: -(-getattr(full, size) // divisor) for size in ("streams", "context_tokens", "prompt_tokens")}
        return replace(full, **counts)


def workloads_of(model: str, parts: list[str]) -> list[str]:
    return list(dict.fromkeys(name for part in parts for name in STEP_PARTS.get(part, {}).get(model, [])))


def describe(workload: Workload) -> str:
    kind = "sampled" if workload.sampling.temperature else "greedy"
    kind += ", penalised" * workload.sampling.has_penalties
    streams = f"{workload.streams} {kind} stream{'s' * (workload.streams > 1)} of {workload.context_tokens:,} tokens"
    streams += f", {workload.drafts} drafts each" * bool(workload.drafts)
    streams += f", over {len(workload.adapters)} LoRA adapters" * bool(workload.adapters)
    prompt = f"a prompt of {workload.prompt_tokens:,} tokens"
    return " and ".join([streams] * bool(workload.streams) + [prompt] * bool(workload.prompt_tokens))
