"""Decode steps on a CPU, played from a recording: one call from Python in place of hundreds."""

from collections.abc import Callable, Sequence

from torch import Tensor

from baton.engine.executor.batch import make_batch
from baton.engine.plan import Segment
from baton.kernels.interface import MAX_CPU_GRAPH_TOKENS, Attention, AttentionShape, SupportsCpuGraphs
from baton.models.llama import Decoder


class CpuGraphs:
    """One recording for each number of tokens, made when it is first needed."""

    def __init__(self, model: Decoder, kernels: SupportsCpuGraphs, shape: AttentionShape, pool: Tensor) -> None:
        self._model, self._kernels, self._shape, self._pool = model, kernels, shape, pool
        self._tapes: dict[int, Callable[[Tensor, Attention], Tensor]] = {}

    def covers(self, segments: Sequence[Segment]) -> bool:
        """A recording gives the logits of every row, so every row must be wanted."""
        rows = sum(len(segment.tokens) for segment in segments)
        return rows <= MAX_CPU_GRAPH_TOKENS and rows == sum(segment.drafts + 1 for segment in segments if segment.draw)

    def replay(self, segments: Sequence[Segment], tokens: Tensor, wanted: Tensor) -> Tensor:
        attention = self._model.kernels.attention(self._shape, make_batch(segments, self._shape.page_size))
        embeddings = self._model.embed(tokens)
        if len(tokens) not in self._tapes:
            self._tapes[len(tokens)] = self._kernels.record(self._forward, embeddings, attention)
        return self._tapes[len(tokens)](embeddings, attention)

    def _forward(self, embeddings: Tensor, attention: Attention) -> Tensor:
        return self._model.forward(embeddings, attention, self._pool)
