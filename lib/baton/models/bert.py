"""BERT and its relatives, for embeddings and reranking. A batch's inputs lie end to end, with no padding."""

import math
import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from msgspec import Meta, Struct
from torch import Tensor

from baton.config.hf_config import Size
from baton.kernels.device import joined
from baton.kernels.interface import Kernels
from baton.layers.encoder_block import BlockNames, EncoderBlock, Function, attend
from baton.layers.linear import Linear
from baton.layers.module import Module, Parameter
from baton.layers.norm import LayerNorm
from baton.layers.pooling import as_bytes, pool
from baton.layers.weights import CheckpointWeights, WeightLoader
from baton.protocol.job import Job, PoolingInput
from baton.quantization.registry import weight_formats
from baton.store.weights.checkpoint import Checkpoint
from baton.utils.errors import BatonError
from baton.utils.parsing import convert

# Neighbouring inputs of up to so many tokens share one attention call, under a mask. On a GPU, calls cost far more.
_SHARED_TOKENS = {"cpu": 64, "cuda": 2048}
_DISTANCE_BUCKETS, _FARTHEST_DISTANCE = 32, 128  # of MPNet's relative attention bias
_PREFIX = re.compile(r"^(bert|roberta|distilbert|mpnet)\.")
_OLD_NORM_NAMES = {"gamma": "weight", "beta": "bias"}
_DISTILBERT_KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "activation": "hidden_act",
}


class BertVariant(NamedTuple):
    stack: str
    block: BlockNames
    head: tuple[str, str]  # of a cross-encoder: a square layer, and then the score's
    defaults: dict[str, Any]
    counts_from_padding: bool = False  # positions begin after the padding token's id


_MLP = "intermediate.dense", "output.dense", "output.LayerNorm"
_BERT = BlockNames(
    "attention.self.query",
    "attention.self.key",
    "attention.self.value",
    "attention.output.dense",
    "attention.output.LayerNorm",
    *_MLP,
)
_MPNET = BlockNames(
    "attention.attn.q",
    "attention.attn.k",
    "attention.attn.v",
    "attention.attn.o",
    "attention.LayerNorm",
    *_MLP,
)
_DISTILBERT = BlockNames(
    "attention.q_lin",
    "attention.k_lin",
    "attention.v_lin",
    "attention.out_lin",
    "sa_layer_norm",
    "ffn.lin1",
    "ffn.lin2",
    "output_layer_norm",
)
_ROBERTA = BertVariant("encoder.layer", _BERT, ("classifier.dense", "classifier.out_proj"), {"pad_token_id": 1}, True)
_VARIANTS = {
    "bert": BertVariant("encoder.layer", _BERT, ("pooler.dense", "classifier"), {}),
    "distilbert": BertVariant(
        "transformer.layer",
        _DISTILBERT,
        ("pre_classifier", "classifier"),
        {"num_hidden_layers": 6, "type_vocab_size": 0},
    ),
    "mpnet": _ROBERTA._replace(block=_MPNET, defaults={"pad_token_id": 1, "type_vocab_size": 0}),
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert"], _ROBERTA),
}


class EncoderConfig(Struct, frozen=True):
    """Named as in BERT's config.json."""

    model_type: str
    scores: bool  # it has a head that scores a pair
    vocab_size: Size = 30522
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Annotated[int, Meta(ge=1, le=1024)] = 12
    num_attention_heads: Size = 12
    max_position_embeddings: Size = 512
    type_vocab_size: Annotated[int, Meta(ge=0)] = 2
    pad_token_id: Annotated[int, Meta(ge=0)] = 0
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12

    @property
    def variant(self) -> BertVariant:
        return _VARIANTS[self.model_type]

    @property
    def context_tokens(self) -> int:
        return self.max_position_embeddings - self.variant.counts_from_padding * (self.pad_token_id + 1)


def parse_encoder(config: dict[str, Any]) -> EncoderConfig:
    given = {_DISTILBERT_KEYS.get(name, name): value for name, value in config.items() if value is not None}
    unusual = [name for name in ("is_decoder", "auto_map") if given.get(name)]
    unusual += ["quantization_config"] * (len(weight_formats(config)) > 1)
    unusual += ["position_embedding_type"] * (given.get("position_embedding_type", "absolute") != "absolute")
    if unusual:
        raise BatonError(f"config.json: an encoder with this {unusual[0]} is not supported")
    classes = convert(given.get("architectures", []), list[str], "config.json: architectures")
    scores = any(name.endswith("ForSequenceClassification") for name in classes)
    parsed = convert(_VARIANTS[given["model_type"]].defaults | given | {"scores": scores}, EncoderConfig, "config.json")
    if parsed.hidden_size % parsed.num_attention_heads or parsed.context_tokens < 2:
        raise BatonError("config.json: num_attention_heads must divide hidden_size, and there must be positions")
    return parsed


class BertModel(Module):
    def __init__(self, config: EncoderConfig) -> None:
        self._config, variant, hidden, eps = config, config.variant, config.hidden_size, config.layer_norm_eps
        self.words = Parameter("embeddings.word_embeddings.weight", config.vocab_size, hidden)
        self.positions = Parameter("embeddings.position_embeddings.weight", config.max_position_embeddings, hidden)
        types = Parameter("embeddings.token_type_embeddings.weight", config.type_vocab_size, hidden)
        self.types = types if config.type_vocab_size else None
        distances = Parameter("encoder.relative_attention_bias.weight", _DISTANCE_BUCKETS, config.num_attention_heads)
        self.distances = distances if config.model_type == "mpnet" else None
        self.norm = LayerNorm("embeddings.LayerNorm", hidden, eps)
        sizes = hidden, config.intermediate_size, config.hidden_act, eps
        self.layers = [
            EncoderBlock(f"{variant.stack}.{n}", variant.block, *sizes) for n in range(config.num_hidden_layers)
        ]
        dense, last = variant.head
        self.head = [Linear(dense, hidden, hidden, bias=True), Linear(last, hidden, 1, bias=True)] * config.scores

    def find_weights(self, checkpoint: Checkpoint) -> CheckpointWeights:
        stored = {_usual_name(name): tensor for name, tensor in checkpoint.tensors.items()}
        if self.head and (last := stored.get(f"{self.head[1].prefix}.weight")) and last.shape[:1] != (1,):
            raise BatonError(f"{checkpoint.folder} is a classifier of several labels. Baton reranks by a single score.")
        return CheckpointWeights(checkpoint, stored, self)

    def load_weights(self, checkpoint: Checkpoint, kernels: Kernels, dtype: torch.dtype) -> "BertModel":
        self._device = kernels.device
        loader = WeightLoader(self.find_weights(checkpoint), kernels, dtype, self._config.context_tokens)
        self.readers = loader.load(self)
        return self

    @torch.inference_mode()
    def __call__(self, jobs: Sequence[Job]) -> list[list[bytes]]:
        """For each job, the vector of each of its inputs."""
        inputs = [each for job in jobs for each in job.inputs]
        lengths = [each.length for each in inputs]
        x, attention = self._embed(joined(job.prompt for job in jobs), inputs), self._attention(lengths)
        for block in self.layers:
            x = block.post_norm(x, attention)
        states = iter(x.split(lengths))
        results = [self._vectors(job, [next(states) for _ in job.inputs]) for job in jobs]
        return [as_bytes(each.float().cpu()) for each in results]

    def _embed(self, tokens: Tensor, inputs: list[PoolingInput]) -> Tensor:
        lengths, padding = torch.tensor([each.length for each in inputs]), self._config.pad_token_id
        starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
        positions = offsets = torch.arange(len(tokens)) - starts
        if self._config.variant.counts_from_padding:  # and a padding token in the text is not counted
            counted = (real := (tokens != padding).long()).cumsum(0)
            positions = (counted - (counted - real)[starts]) * real + padding
        x = self.words.data[tokens.to(self._device)]
        if self.types:
            firsts = torch.tensor([each.length - each.second for each in inputs]).repeat_interleave(lengths)
            x += self.types.data[(offsets >= firsts).long().clamp_(max=len(self.types.data) - 1).to(self._device)]
        return self.norm(x + self.positions.data[positions.to(self._device)])

    def _attention(self, lengths: list[int]) -> Function:
        runs: list[list[int]] = []
        for length in lengths:
            if runs and sum(runs[-1]) + length <= _SHARED_TOKENS[self._device.type]:
                runs[-1].append(length)
            else:
                runs.append([length])
        parts = list(zip(pairwise(accumulate(map(sum, runs), initial=0)), map(self._bias, runs), strict=True))
        heads = self._config.num_attention_heads
        return lambda qkv: torch.cat([attend(qkv[None, start:end], heads, bias) for (start, end), bias in parts])

    def _bias(self, run: list[int]) -> Tensor | None:
        """What is added to the attention scores of one call."""
        if len(run) == 1 and not self.distances:
            return None
        owners = torch.from_numpy(np.arange(len(run)).repeat(run)).to(self._device)
        if not self.distances:
            bias = self.words.data.new_zeros(1, len(owners), len(owners))
        else:
            bias = self.distances.data[_distance_buckets(len(owners), self._device)].permute(2, 0, 1).contiguous()
        return bias.masked_fill_(owners[:, None] != owners, -math.inf)[None]

    def _vectors(self, job: Job, states: list[Tensor]) -> Tensor:
        if job.pooling:
            return torch.stack([pool(job.pooling, each, 0, len(each)) for each in states]).flatten(1)
        dense, last = self.head
        hidden = dense(torch.stack([each[0] for each in states]))
        return last(hidden.relu_() if self._config.model_type == "distilbert" else hidden.tanh_())


def _distance_buckets(length: int, device: torch.device) -> Tensor:
    """By query and key. Each direction has half of the buckets: half of those for exact distances, then ever wider."""
    ahead = (positions := torch.arange(length, device=device)) - positions[:, None]
    half, exact, distance = _DISTANCE_BUCKETS // 2, _DISTANCE_BUCKETS // 4, ahead.abs()
    wide = exact + (torch.log(distance.clamp(min=1) / exact) / math.log(_FARTHEST_DISTANCE / exact) * exact).long()
    return torch.where(distance < exact, distance, wide.clamp_(max=half - 1)) + half * (ahead > 0)


def _usual_name(name: str) -> str:
    layer, _, part = _PREFIX.sub("", name).rpartition(".")
    return f"{layer}.{_OLD_NORM_NAMES.get(part, part)}"
