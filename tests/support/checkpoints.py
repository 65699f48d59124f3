"""Tiny random checkpoints, made with no network, and what transformers makes of a checkpoint."""

import copy
import functools
from pathlib import Path

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0 to 2; the 256 bytes follow
END_TOKEN = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TINY = {
    "vocab_size": 256 + len(SPECIAL_TOKENS),
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,  # the smallest that every back end takes
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": END_TOKEN,
}


def tiny_checkpoint(folder, architecture="llama", seed=0, dtype="float32", wrapper=None, **config) -> Path:
    """`wrapper` is the config of a multimodal model, whose text model it then becomes."""
    import torch
    from transformers import AutoConfig

    config = copy.deepcopy({"model_type": architecture} | TINY | config)  # transformers edits what is nested
    config = AutoConfig.for_model(**(copy.deepcopy(wrapper) | {"text_config": config} if wrapper else config))
    model = _auto_class(config).from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name:
            parameter.data = (
                parameter.data.round() + 0.2 * noise
            )  # A norm starts at 1, or at 0 if it adds the 1 itself.
        elif name.endswith("A_log"):
            parameter.data = 1.5 * noise - 3  # Some heads then remember hundreds of tokens, so a lost state shows.
        elif name.endswith("sinks"):
            parameter.data = 1 + noise
        elif name.endswith("bias"):
            parameter.data = 0.2 * noise
        else:
            # Sharp attention and a faint embedding make each token depend on the context, not just on the last one.
            gain = 1.5 if "q_proj" in name or "k_proj" in name else 1
            parameter.data = gain * noise / parameter.shape[-1] ** 0.5
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(0.2 * torch.randn(buffer.shape, generator=generator))
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    if config.model_type == "kimi_k25":
        _restore_kimi_names(Path(folder) / "model.safetensors")
    byte_tokenizer().save_pretrained(folder)
    return Path(folder)


def _restore_kimi_names(path):
    """transformers saves the decoder's layers under the vision tower's name for its own, unlike the release."""
    from safetensors.torch import load, save_file

    tensors = {name.replace(".model.blocks.", ".model.layers."): it for name, it in load(path.read_bytes()).items()}
    save_file(tensors, path, {"format": "pt"})


def reference_model(folder, dtype="float32"):
    """Loaded once, and again if a file changes."""
    folder = Path(folder).absolute()
    return _load(folder, dtype, frozenset((path.name, path.stat().st_mtime_ns) for path in folder.iterdir()))


def reference_tokens(folder, prompt, n) -> list[int]:
    """The greedy continuation in float32. No token ends it."""
    import torch

    ids = torch.tensor([list(prompt)])
    output = reference_model(folder).generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=n)
    return output[0, len(prompt) :].tolist()


def reference_logprobs(folder, tokens, dtype="float32"):
    """[len(tokens), vocabulary]: of the token that follows each one."""
    import torch

    with torch.inference_mode():
        return reference_model(folder, dtype)(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


@functools.lru_cache(maxsize=4)
def _load(folder, dtype, _versions):
    import torch
    from transformers import AutoConfig, GenerationConfig

    torch.set_num_threads(1)  # beside busy servers, two threads mostly wait for each other
    model = _auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=getattr(torch, dtype)).eval()
    for module in model.modules():
        if type(module).__name__ == "Mistral4Attention":  # transformers ignores Mistral's `apply_scale: false`.
            module.scaling = module.qk_head_dim**-0.5
        elif type(module).__name__ == "GptOssExperts":  # The `gpu` tests also run with 5.17, which always takes 7.
            module.limit = model.config.swiglu_limit
    model.generation_config = GenerationConfig(do_sample=False)  # without the checkpoint's end tokens and penalties
    return model


def _auto_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    multimodal = hasattr(config, "vision_config") or config.model_type == "mistral4"  # transformers lists it as such
    return AutoModelForImageTextToText if multimodal else AutoModelForCausalLM


def byte_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    symbols = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|im_start|>", eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )


MOE_MODELS = {
    "mixtral": {"architecture": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {
        "architecture": "qwen3_moe",
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
}
GEMMA3 = {
    "architecture": "gemma3_text",
    "num_hidden_layers": 5,
    "sliding_window": 6,
    "sliding_window_pattern": 3,
    "query_pre_attn_scalar": 40,
    "tie_word_embeddings": False,  # Tied to a scaled embedding, random weights repeat the last token.
}
DEEPSEEK_V3 = {
    "architecture": "deepseek_v3",
    "num_key_value_heads": 4,
    "head_dim": 16,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 16,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
}
