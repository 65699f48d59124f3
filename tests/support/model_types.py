"""A tiny random checkpoint of any causal model type of transformers, and the fallback's check against it."""

import inspect
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from baton.config.settings import WorkerSettings
from baton.engine import loader
from tests.support.checkpoints import byte_tokenizer
from tests.support.pool import fetch, prompt
from tests.support.steps import generate_with_logprobs, make_prompts

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MAX_PARAMETERS = 20_000_000
TOLERANCE = 2e-4  # of a logprob, in float32

# Each value goes to those of its keys that a config class has.
_SIZES = [
    (259, "vocab_size vocab_size_per_layer_input"),
    (64, "hidden_size mlp_dim output_channels n_embd d_model embed_dim word_embed_proj_dim embedding_size dim"),
    (96, "intermediate_size n_inner ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff d_ff"),
    (96, "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"),
    (4, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads"),
    (2, "num_key_value_heads"),
    (16, "head_dim v_head_dim kv_lora_rank q_lora_rank hidden_size_per_layer_input global_head_dim"),
    (8, "qk_rope_head_dim rotary_dim"),
    (16, "qk_nope_head_dim"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok moe_k moe_topk top_k_experts n_group"),
    (1, "topk_group first_k_dense_replace bos_token_id"),
    (512, "max_position_embeddings n_positions"),
    (6, "sliding_window attention_chunk_size"),
    (2, "eos_token_id max_window_layers sliding_window_pattern"),
    (0, "pad_token_id num_kv_shared_layers"),
    (True, "use_sliding_window is_decoder"),
    (2.0, "attn_logit_softcapping final_logit_softcapping"),
]
_LATENT = {"num_key_value_heads": 4, "head_dim": 8}
_SPECIAL = {
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 2.0}, "max_seq_len": 512},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma3n_text": {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "modernbert-decoder": {"local_attention": 12},
    "moshi": {"audio_vocab_size": 16},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
}


def tiny_config(model_type, **changes):
    config_class = CONFIG_MAPPING[model_type]
    nested = {}
    with suppress(Exception):  # A few classes cannot be made from their defaults.
        parts = {name: getattr(config_class(), name) for name in config_class.sub_configs}
        nested = {name: _sizes(type(part)) for name, part in parts.items() if part}
    return config_class(**_sizes(config_class) | nested | _SPECIAL.get(model_type, {}) | changes)


def _sizes(config_class):
    keys = inspect.signature(config_class.__init__).parameters
    sizes = {key: value for value, names in _SIZES for key in names.split() if key in keys}
    return sizes | {key: value for key, value in _LATENT.items() if key in keys and "kv_lora_rank" in keys}


def random_checkpoint(folder, model_type, seed=0, dtype=torch.float32, **changes) -> Path:
    """No norm, bias, gate or sink keeps its initial value, since a 0 or a 1 would hide that it was left out."""
    config = tiny_config(model_type, **changes)
    with torch.device("meta"):
        if (count := AutoModelForCausalLM.from_config(config).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"{model_type} still has {count} parameters")
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config)
    biases = [each for name, each in model.named_buffers() if "bias" in name and name in model.state_dict()]
    with torch.no_grad():
        for tensor in [*model.parameters(), *filter(torch.is_floating_point, biases)]:
            noise = torch.randn(tensor.shape)
            if tensor.dim() > 1 and tensor.std() > 0:
                tensor.copy_(noise / 64**0.5)
            else:
                tensor.add_(0.2 * noise * (float(tensor.abs().max()) or 1))
    model.to(dtype).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return Path(folder)


def eager_logprobs(folder):
    """A function from tokens to the logprobs of the token after each. SDPA would ignore soft caps and sinks."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return torch.inference_mode()(lambda tokens: model(input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1))


def start(folder, **settings):
    """The runner of a worker, in this process."""
    defaults = {"implementation": "transformers", "kernels": "native", "threads": 1, "page_size": 4}
    settings = WorkerSettings(model=str(folder), **defaults | {"kv_cache_tokens": 2048} | settings)
    _, runner = loader.ModelLoader(settings, loader.open_model(settings)).start()
    runner.pool.fill_(torch.nan)
    return runner


def assert_runner_matches(runner, folder, tolerance=TOLERANCE, **options):
    """Every logprob, in steps that mix chunked prefill and decode, on scattered pages."""
    prompts, reference = make_prompts(1, 5, 23), eager_logprobs(folder)
    answers, logprobs = generate_with_logprobs(runner, prompts, [12, 8, 3], **options)
    for tokens, answer, actual in zip(prompts, answers, logprobs, strict=True):
        torch.testing.assert_close(actual, reference(tokens + answer[:-1])[len(tokens) - 1 :], atol=tolerance, rtol=0)


def assert_handover_matches(lab, folder):
    """Two prompts at once, and then one that extends the first. Prefill computes them in chunks."""
    pool = lab.pool(model=folder, implementation="transformers", max_batch_tokens=24, kv_cache_tokens=2048)
    reference, prompts = eager_logprobs(folder), [prompt(40, 0), prompt(21, 1), prompt(40, 0) + prompt(9, 2)]

    def generate(tokens):
        sampling = {"temperature": 0, "max_new_tokens": 10, "ignore_eos": True}
        body = {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True}
        status, text = fetch(pool.router.url + "/generate", body)
        assert status == 200, text
        return json.loads(text)["meta_info"]["output_token_logprobs"]

    with ThreadPoolExecutor(2) as threads:
        answers = [*threads.map(generate, prompts[:2]), generate(prompts[2])]
    for tokens, answer in zip(prompts, answers, strict=True):
        logprobs, chosen, _ = zip(*answer, strict=True)
        expected = reference([*tokens, *chosen[:-1]])[len(tokens) - 1 :]
        for best in (expected[range(10), chosen], expected.amax(-1)):
            torch.testing.assert_close(torch.tensor(logprobs), best, atol=TOLERANCE, rtol=0)
    assert pool.moved_bytes() > 0 and pool.decode.computed() == len(prompts)
    assert pool.prefill.computed() == sum(len(each) - 1 for each in prompts) - 32
