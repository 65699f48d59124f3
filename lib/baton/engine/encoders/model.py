"""BERT and its relatives, on inputs that lie end to end with no padding."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from baton.core.job import Input, Job
from baton.engine.batch import joined
from baton.engine.encoders.config import DISTANCE_BUCKETS, DISTANCES, FIRST_NORM, POSITIONS, TYPES, WORDS, EncoderConfig
from baton.engine.hidden import as_bytes
from baton.engine.model.blocks import Block, Function, activation_named, attend, layer_norm
from baton.engine.model.shards import WHOLE
from baton.engine.model.weights import Weights
from baton.engine.pooling import pool

# Neighbouring inputs of up to so many tokens share one attention call, under a mask. On a GPU, calls cost far more.
_SHARED_TOKENS = {"cpu": 64, "cuda": 2048}
_FARTHEST_DISTANCE = 128  # that MPNet tells apart


class Encoder:
    def __init__(self, config: EncoderConfig, weights: Weights) -> None:
        self.readers = weights.readers
        self._config, self._device, eps = config, weights.kernels.device, config.layer_norm_eps
        self._words, self._positions = weights.tensor(WORDS), weights.tensor(POSITIONS)
        self._types, self._distances = (weights.tensor(it) if weights.has(it) else None for it in (TYPES, DISTANCES))
        self._norm = layer_norm(weights, FIRST_NORM, eps)
        self._blocks = [Block.load(weights, names, activation_named(config.hidden_act), eps) for names in config.blocks]
        self._head = [weights.linear({name: WHOLE}) for name in config.family.head if config.scores]

    @torch.inference_mode()
    def __call__(self, jobs: Sequence[Job]) -> list[list[bytes]]:
        """For each job, the vector of each of its inputs."""
        inputs = [each for job in jobs for each in job.inputs]
        lengths = [each.length for each in inputs]
        x, attention = self._embed(joined(job.prompt for job in jobs), inputs), self._attention(lengths)
        for block in self._blocks:
            x = block.norms_after(x, attention)
        states = iter(x.split(lengths))
        results = [self._vectors(job, [next(states) for _ in job.inputs]) for job in jobs]
        return [as_bytes(each.float().cpu()) for each in results]

    def _embed(self, tokens: Tensor, inputs: list[Input]) -> Tensor:
        lengths, padding = torch.tensor([each.length for each in inputs]), self._config.pad_token_id
        starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
        positions = offsets = torch.arange(len(tokens)) - starts
        if self._config.family.counts_from_padding:  # and a padding token in the text is not counted
            counted = (real := (tokens != padding).long()).cumsum(0)
            positions = (counted - (counted - real)[starts]) * real + padding
        x = self._words[tokens.to(self._device)]
        if self._types is not None:
            firsts = torch.tensor([each.length - each.second for each in inputs]).repeat_interleave(lengths)
            x += self._types[(offsets >= firsts).long().clamp_(max=len(self._types) - 1).to(self._device)]
        return self._norm(x + self._positions[positions.to(self._device)])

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
        if len(run) == 1 and self._distances is None:
            return None
        owners = torch.from_numpy(np.arange(len(run)).repeat(run)).to(self._device)
        if self._distances is None:
            bias = self._words.new_zeros(1, len(owners), len(owners))
        else:
            bias = self._distances[_distance_buckets(len(owners), self._device)].permute(2, 0, 1).contiguous()
        return bias.masked_fill_(owners[:, None] != owners, -math.inf)[None]

    def _vectors(self, job: Job, states: list[Tensor]) -> Tensor:
        if job.pooling:
            return torch.stack([pool(job.pooling, each, 0, len(each)) for each in states]).flatten(1)
        dense, last = self._head
        hidden = dense(torch.stack([each[0] for each in states]))
        return last(hidden.relu_() if self._config.model_type == "distilbert" else hidden.tanh_())


def _distance_buckets(length: int, device: torch.device) -> Tensor:
    """By query and key. Each direction has half of the buckets: half of those for exact distances, then ever wider."""
    ahead = (positions := torch.arange(length, device=device)) - positions[:, None]
    half, exact, distance = DISTANCE_BUCKETS // 2, DISTANCE_BUCKETS // 4, ahead.abs()
    wide = exact + (torch.log(distance.clamp(min=1) / exact) / math.log(_FARTHEST_DISTANCE / exact) * exact).long()
    return torch.where(distance < exact, distance, wide.clamp_(max=half - 1)) + half * (ahead > 0)
