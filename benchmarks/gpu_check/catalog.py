"""The models and the steps that each part of gpu-check measures."""

from dataclasses import dataclass, replace
from typing import Any

from benchmarks.harness.random_model import LLAMA_3_8B
from benchmarks.harness.shared_weights import Fp8Scales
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
_TINY = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
_TINY_EXPERTS = {"moe_intermediate_size": 128, "num_experts": 16, "num_experts_per_tok": 2}
_DRY_RUN_DIVISOR = 16  # of streams and tokens

MODELS: dict[str, tuple[dict[str, Any], Fp8Scales | None]] = {
    "llama-8b": (LLAMA_3_8B, None),
    "llama-8b-fp8": (LLAMA_3_8B, "channel"),
    "qwen3-30b-a3b": (QWEN3_30B_A3B, None),
    "qwen3-30b-a3b-fp8": (QWEN3_30B_A3B, "block"),
}
CHUNKS = 256, 2048
WORKLOADS = {
    "decode-1": Workload(1, 2048),
    "decode-64": Workload(64, 2048),
    **{f"prefill-{tokens}": Workload(prompt_tokens=tokens) for tokens in (*CHUNKS, 8192)},
    **{f"mixed-{tokens}": Workload(64, 2048, tokens) for tokens in CHUNKS},
    "greedy-256": Workload(256, 512, sampling=GREEDY),
    "sampled-256": Workload(256, 512, sampling=SAMPLED),
    "penalised-256": Workload(256, 512, sampling=PENALISED),
    "experts-64": Workload(64, 128),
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
    "experts": {model: ["experts-64"] for model in MODELS if model not in _DENSE},
}
PARTS = "tests", *STEP_PARTS, "transfer"


@dataclass(frozen=True)
class Sizes:
    """How a run departs from the real shapes."""

    dry_run: bool = False
    layers: int | None = None

    def config(self, model: str) -> dict[str, Any]:
        config = MODELS[model][0] | {"max_position_embeddings": CONTEXT_TOKENS}
        if self.dry_run:
            config |= _TINY | (_TINY_EXPERTS if "num_experts" in config else {})
        return config | ({"num_hidden_layers": self.layers} if self.layers else {})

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
    prompt = f"a prompt of {workload.prompt_tokens:,} tokens"
    return " and ".join([streams] * bool(workload.streams) + [prompt] * bool(workload.prompt_tokens))
