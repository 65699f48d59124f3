"""Decode steps on a CPU, replayed from a recorded graph: one call from Python in place of hundreds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton.engine.executor.kv_pool import KVPool
from baton.engine.plan import SequenceSegment
from baton.kernels.interface import MAX_CPU_GRAPH_TOKENS, AttentionKernel, CpuGraph, SupportsCpuGraphs
from baton.models.base import CausalLM


class CpuGraphs:
    """One graph for each number of tokens, recorded when it is first needed."""

    def __init__(self, model: CausalLM, kernels: SupportsCpuGraphs, pool: KVPool) -> None:
        self._model, self._kernels, self._pool = model, kernels, pool
        self._graphs: dict[int, CpuGraph] = {}
        self._hidden_states: dict[int, Tensor] = {}  # where each graph leaves them
        self._positions = torch.zeros(MAX_CPU_GRAPH_TOKENS, dtype=torch.int32)

    def fits(self, rows: int) -> bool:
        return rows <= MAX_CPU_GRAPH_TOKENS

    def covers(self, segments: Sequence[SequenceSegment]) -> bool:
        """A graph gives the logits of every row, so every row must be sampled."""
        rows = sum([len(segment.tokens) for segment in segments])
        return self.fits(rows) and rows == sum([segment.samples + segment.drafts for segment in segments])

    def replay(self, segments: Sequence[SequenceSegment], tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the logits and the hidden states of every row. They are valid until the next replay."""
        batch, embeddings, rows = self._pool.forward_batch(segments), self._model.embed_tokens(tokens), len(tokens)
        self._positions[:rows] = batch.positions
        if rows not in self._graphs:
            self._graphs[rows] = self._kernels.record(self._forward, embeddings, batch.attention)
        return self._graphs[rows](embeddings, batch.attention), self._hidden_states[rows]

    def _forward(self, embeddings: Tensor, attention: Sequence[AttentionKernel]) -> Tensor:
        batch = self._pool.batch_of(attention, self._positions[: len(embeddings)])
        states = self._hidden_states[len(embeddings)] = self._model(embeddings, batch)
        return self._model.lm_head(states)
