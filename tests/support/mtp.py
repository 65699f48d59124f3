"""Tiny checkpoints with a head for multi-token prediction under its published names, and that head in plain torch."""

import json
import math
from typing import NamedTuple

import torch
from safetensors.torch import load, save_file
from torch.nn import functional

from baton.engine.spec_decode.drafter import Drafter
from baton.engine.spec_decode.mtp import MTPProposer
from baton.store.weights.checkpoint import read_checkpoint
from tests.support.checkpoints import DEEPSEEK_V3, SPECIAL_TOKENS, reference_model, tiny_checkpoint
from tests.support.drafts import LIMITS, DraftEngine
from tests.support.families import FAMILIES
from tests.support.folders import edit_json
from tests.support.recurrent import RECURRENT_MODELS
from tests.support.steps import make_runner


class Names(NamedTuple):
    enorm: str
    hnorm: str
    eh_proj: str
    norm: str
    attention_norm: str
    attention: str
    mlp_norm: str
    mlp: str


def _deepseek_names(layer):
    parts = "enorm hnorm eh_proj shared_head.norm input_layernorm self_attn post_attention_layernorm mlp"
    return Names(*(f"model.layers.{layer}.{part}" for part in parts.split()))


_QWEN = Names(
    *(f"mtp.{part}" for part in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")),
    *(f"mtp.layers.0.{part}" for part in ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")),
)
_NEMOTRON = Names(
    *(f"mtp.layers.{part}" for part in ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")),
    *(f"mtp.layers.{part}" for part in ("0.norm", "0.mixer", "1.norm", "1.mixer")),
)
MTP_MODELS = {
    "deepseek v3": DEEPSEEK_V3,
    **{name: FAMILIES[name] for name in ("glm-4.5", "glm-4.7-flash")},
    **{name: RECURRENT_MODELS[name] for name in ("qwen3-next", "qwen3.5", "qwen3.5 moe", "nemotron 3")},
}


def head_names(config):
    kind = config["model_type"]
    return (
        _QWEN if "qwen" in kind else _NEMOTRON if "nemotron" in kind else _deepseek_names(config["num_hidden_layers"])
    )


def read_tensors(folder):
    return dict(sorted(load((folder / "model.safetensors").read_bytes()).items()))


def write_tensors(folder, tensors):
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder


def _config(folder):
    return json.loads((folder / "config.json").read_text())


def mtp_checkpoint(folder, seed=0, **config):
    """A random model and a random head. The head's blocks have the tensors of the model's last ones, shuffled."""
    tensors, config = read_tensors(folder := tiny_checkpoint(folder, seed=seed, **config)), _config(folder)
    names, size, generator = head_names(config), config["hidden_size"], torch.Generator().manual_seed(seed + 1)

    def last_block(*endings):
        blocks = {name.partition(end)[0] for name in tensors for end in endings if end in name}
        return max(blocks) if blocks else None

    sources = {names.attention: last_block(".o_proj."), names.mlp: last_block(".experts.") or last_block(".down_proj.")}
    head = {
        block + name.removeprefix(source): each.flatten()[torch.randperm(each.numel(), generator=generator)].view_as(
            each
        )
        for block, source in sources.items()
        for name, each in tensors.items()
        if name.startswith(f"{source}.")
    }
    for norm in names.enorm, names.hnorm, names.norm, names.attention_norm, names.mlp_norm:
        head[f"{norm}.weight"] = (names != _QWEN) + 0.2 * torch.randn(size, generator=generator)
    head[f"{names.eh_proj}.weight"] = torch.randn(size, 2 * size, generator=generator) / (2 * size) ** 0.5
    if names not in (_QWEN, _NEMOTRON):  # These releases repeat the embedding and the LM head.
        prefix = names.enorm.removesuffix("enorm")
        head[f"{prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        head[f"{prefix}shared_head.head.weight"] = tensors["lm_head.weight"]
    if config["model_type"] != "qwen3_next":
        edit_json(
            folder / "config.json", **{"mtp_num_hidden_layers" if names == _QWEN else "num_nextn_predict_layers": 1}
        )
    return write_tensors(folder, tensors | head)


def without_head(folder):
    """Removes the head's tensors and leaves config.json alone, as many quantizers do."""
    enorm = head_names(_config(folder)).enorm
    prefix = "mtp." if enorm.startswith("mtp.") else enorm.removesuffix("enorm")
    return write_tensors(folder, {name: it for name, it in read_tensors(folder).items() if not name.startswith(prefix)})


def counting_checkpoint(folder, step=1, **config):
    """A model that most likely follows byte b with byte b + step, and a head that knows it. Prompt lookup does not.

    A byte's embedding is a point on each of many circles, so one rotation turns it into the next byte's. The head adds
    its token's embedding to the rotated hidden state, in equal parts, so it is unsure if either is of another position.
    The layers stay random, and are only made faint.
    """
    tensors, config = read_tensors(folder := mtp_checkpoint(folder, **config)), _config(folder)
    names, size = head_names(config), config["hidden_size"]
    angles = (torch.randperm(127, generator=torch.Generator().manual_seed(0))[: size // 2] + 1) * 2 * math.pi / 256

    def embed(tokens):
        return torch.view_as_real(torch.polar(torch.ones(()), tokens[:, None] * angles)).flatten(1)

    tokens = torch.arange(config["vocab_size"])
    turns = zip((step * angles).cos(), (step * angles).sin(), strict=True)
    rotation = torch.block_diag(*(torch.tensor([[cos, -sin], [sin, cos]]) for cos, sin in turns))
    unit_norms = "model.norm", "model.language_model.norm", "backbone.norm_f", "model.norm_f"
    unit_norms += names.enorm, names.hnorm, names.norm
    for name, tensor in tensors.items():
        if name.removesuffix(".weight") in unit_norms:
            tensor.fill_(names != _QWEN)
        elif ".embed" in name:
            tensor.copy_(embed(tokens))
        elif name.endswith(("lm_head.weight", "shared_head.head.weight")):
            tensor.copy_(embed(tokens - step) * 12 / size * (tokens >= len(SPECIAL_TOKENS))[:, None])
        elif any(part in name for part in (".o_proj", ".out_proj", ".down_proj")):
            tensor *= 0.05
    tensors[f"{names.eh_proj}.weight"] = torch.cat([torch.eye(size), rotation], dim=1) / 2
    return write_tensors(folder, tensors)


def runner_with_head(folder, make_kernels, dtype="float32", limits=LIMITS, **options):
    def make_drafter(target):
        head = target.mtp_head(checkpoint := read_checkpoint(folder))
        drafter = Drafter(limits._replace(uses_hidden_states=True), MTPProposer, head.kv_cache_spec(4, dtype), target)
        drafter.set_weights(head.load_weights(checkpoint, target.kernels, getattr(torch, dtype), limits.context_tokens))
        return drafter

    runner = make_runner(folder, make_kernels, dtype, make_drafter=make_drafter, **options)
    runner.drafter._proposer.pool.memory.fill_(0xFF)
    return runner


class HeadEngine(DraftEngine):
    """It also notes the whole sequence and the sampling parameters of each proposal."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.sequences = []

    def _complete(self, plan, wait_for_result):
        for request in plan.drafts.requests if plan.drafts else ():
            sequence = self.scheduler._live[plan.segments[request.segment].sequence]
            if request.count and not sequence.ended:
                self.sequences.append((sequence.tokens[:], sequence.job.sampling))
        super()._complete(plan, wait_for_result)


@torch.inference_mode()
def assert_proposals_are_the_heads(engine, folder, tolerance=1e-3):
    """Each greedy draft token is the reference head's best, from the hidden states that transformers computes."""
    head = ReferenceHead(folder)
    assert engine.proposals
    for (tokens, sampling), (context, drafts) in zip(engine.sequences, engine.proposals, strict=True):
        states = reference_model(folder).base_model(torch.tensor([tokens[:-1]])).last_hidden_state[0, -len(context) :]
        for depth, draft in enumerate(drafts):
            logits, own = (each[-1] for each in head(torch.tensor(context + drafts[:depth]), states))
            logits[list(sampling.logit_bias)] += torch.tensor(list(sampling.logit_bias.values()))
            assert logits.max() - logits[draft] <= tolerance
            states = torch.cat([states, own[None]])


class ReferenceHead:
    """It shares no code with Baton. Its rotary embedding has no scaling."""

    def __init__(self, folder):
        self.config, self.tensors = _config(folder), read_tensors(folder)
        self.names = head_names(self.config)
        self.eps = self.config.get("rms_norm_eps") or self.config["layer_norm_epsilon"]

    def __call__(self, tokens, hidden_states):
        """The logits and the hidden states of rows that start at position 0."""
        names, table = self.names, next(it for name, it in sorted(self.tensors.items()) if ".embed" in name)
        both = self.norm(table[tokens], names.enorm), self.norm(hidden_states, names.hnorm)
        x = self.linear(torch.cat(both, dim=1), names.eh_proj)
        attention = self.latent_attention if "kv_lora_rank" in self.config else self.attention
        x = x + attention(self.norm(x, names.attention_norm), names.attention)
        x = self.norm(x + self.feed_forward(self.norm(x, names.mlp_norm), names.mlp), names.norm)
        return self.linear(x, "lm_head"), x

    def has(self, name):
        return f"{name}.weight" in self.tensors

    def linear(self, x, name):
        return functional.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def norm(self, x, name, eps=None):
        gain = self.tensors[f"{name}.weight"] + (self.names == _QWEN)
        return x * (x.square().mean(-1, keepdim=True) + (eps or self.eps)).rsqrt() * gain

    def rotate(self, x, width, interleaved=False):
        """Turns the first `width` values of each head of [rows, heads, size]."""
        speeds = self.config["rope_parameters"]["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        turns = torch.polar(torch.ones(()), torch.arange(len(x))[:, None, None] * speeds)
        pairs = (x[..., :width:2], x[..., 1:width:2]) if interleaved else x[..., :width].chunk(2, dim=-1)
        turned = torch.complex(*pairs) * turns
        return torch.cat([turned.real, turned.imag, x[..., width:]], dim=-1)

    @staticmethod
    def attend(queries, keys, values):
        keys, values = (each.repeat_interleave(queries.shape[1] // each.shape[1], dim=1) for each in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", queries, keys) / queries.shape[2] ** 0.5
        future = torch.ones(len(queries), len(keys), dtype=torch.bool).triu(1)
        return torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -math.inf).softmax(-1), values)

    def attention(self, x, at):
        size, gate = self.config["head_dim"], None
        queries = self.linear(x, f"{at}.q_proj").unflatten(1, (self.config["num_attention_heads"], -1))
        keys, values = (self.linear(x, f"{at}.{each}_proj").unflatten(1, (-1, size)) for each in "kv")
        if self.names == _QWEN:
            queries, gate = queries.chunk(2, dim=2)
        if self.has(f"{at}.q_norm"):
            queries, keys = self.norm(queries, f"{at}.q_norm"), self.norm(keys, f"{at}.k_norm")
        if self.names != _NEMOTRON:
            width = int(size * self.config["rope_parameters"]["partial_rotary_factor"])
            queries, keys = self.rotate(queries, width), self.rotate(keys, width)
        attended = self.attend(queries, keys, values)
        return self.linear((attended if gate is None else attended * gate.sigmoid()).flatten(1), f"{at}.o_proj")

    def latent_attention(self, x, at):
        config = self.config
        heads, nope, rope = config["num_attention_heads"], config["qk_nope_head_dim"], config["qk_rope_head_dim"]
        low_rank = self.norm(self.linear(x, f"{at}.q_a_proj"), f"{at}.q_a_layernorm", 1e-6)
        q_nope, q_rope = self.linear(low_rank, f"{at}.q_b_proj").unflatten(1, (heads, -1)).tensor_split([nope], dim=2)
        latent, k_rope = self.linear(x, f"{at}.kv_a_proj_with_mqa").tensor_split([-rope], dim=1)
        expanded = self.linear(self.norm(latent, f"{at}.kv_a_layernorm", 1e-6), f"{at}.kv_b_proj")
        k_nope, values = expanded.unflatten(1, (heads, -1)).tensor_split([nope], dim=2)
        queries = torch.cat([q_nope, self.rotate(q_rope, rope, True)], dim=2)
        keys = torch.cat([k_nope, self.rotate(k_rope[:, None], rope, True).expand(-1, heads, -1)], dim=2)
        return self.linear(self.attend(queries, keys, values).flatten(1), f"{at}.o_proj")

    def mlp(self, x, at):
        up = self.linear(x, f"{at}.up_proj")
        gated = self.has(f"{at}.gate_proj")
        inner = functional.silu(self.linear(x, f"{at}.gate_proj")) * up if gated else up.relu().square()
        return self.linear(inner, f"{at}.down_proj")

    def route(self, x, at):
        """[rows, experts]: each expert's weight, or 0."""
        config, logits = self.config, self.linear(x, f"{at}.gate")
        scores = ranking = logits.softmax(1)
        if self.names != _QWEN:
            scores = logits.sigmoid()
            groups = (scores + self.tensors[f"{at}.gate.e_score_correction_bias"]).unflatten(1, (config["n_group"], -1))
            sums = groups.topk(2).values.sum(2)
            dropped = sums < sums.topk(config["topk_group"]).values[:, -1:]
            ranking = groups.masked_fill(dropped[..., None], -math.inf).flatten(1)
        chosen = scores * (ranking >= ranking.topk(config["num_experts_per_tok"]).values[:, -1:])
        return chosen / chosen.sum(1, keepdim=True) * config.get("routed_scaling_factor", 1)

    def feed_forward(self, x, at):
        if not self.has(f"{at}.gate"):
            return self.mlp(x, at)
        weights, latent = self.route(x, at), self.has(f"{at}.fc1_latent_proj")
        inputs = self.linear(x, f"{at}.fc1_latent_proj") if latent else x
        routed = sum(weights[:, [n]] * self.mlp(inputs, f"{at}.experts.{n}") for n in range(weights.shape[1]))
        routed = self.linear(routed, f"{at}.fc2_latent_proj") if latent else routed
        if self.names == _QWEN:
            return routed + self.mlp(x, f"{at}.shared_expert") * self.linear(x, f"{at}.shared_expert_gate").sigmoid()
        return routed + self.mlp(x, f"{at}.shared_experts")
