"""A proposer turns tokens into the logits that draft tokens are sampled from. The Drafter runs it, pass by pass."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from baton.engine.executor.cpu_graphs import CpuGraphs
from baton.engine.executor.graphs import make_graphs
from baton.engine.executor.kv_pool import KVPool
from baton.engine.plan import SequenceSegment
from baton.models.base import CausalLM

_MAX_UNUSED_LOGIT_ROWS = 4  # for each segment. A CPU graph computes the logits of every row.


@dataclass(slots=True)
class DraftPass:
    """One forward pass of a proposer. The tensors are on the device."""

    segments: Sequence[SequenceSegment]  # in the proposer's own KV pool. Only the number of their tokens counts.
    tokens: Tensor
    logit_rows: Tensor  # They ascend. A pass that only catches up has none.
    rejected: Tensor | None  # as in `KVPool.forward_batch`
    # With `uses_hidden_states`, for each row the state that predicted its token: the target's at depth 0, and later
    # the proposer's own. It may be overwritten.
    hidden_states: Tensor | None
    depth: int  # how many draft tokens of this step come before the one that it proposes


class Proposer(ABC):
    """It is made anew whenever its weights or its pool change, so it may hold graphs."""

    uses_hidden_states: ClassVar[bool] = False

    def __init__(self, model: CausalLM, pool: KVPool, max_batch: int) -> None:
        """`max_batch` is the most sequences in a pass, for which it may record graphs."""
        self.model, self.pool = model, pool

    @abstractmethod
    def forward(self, step: DraftPass) -> tuple[Tensor, Tensor]:
        """Writes every row's KV. Returns the logits and the hidden states of `logit_rows`, until the next pass."""


class DraftModelProposer(Proposer):
    """A smaller model with the target's tokenizer."""

    def __init__(self, model: CausalLM, pool: KVPool, max_batch: int) -> None:
        super().__init__(model, pool, max_batch)
        self._graphs = make_graphs(model, pool, max_batch)

    def forward(self, step: DraftPass) -> tuple[Tensor, Tensor]:
        model, graphs, rows = self.model, self._graphs, step.logit_rows
        tokens = step.tokens.clamp(max=model.vocab_size - 1)  # The target may pad its vocabulary further.
        if isinstance(graphs, CpuGraphs):
            if graphs.fits(len(tokens)) and len(tokens) <= _MAX_UNUSED_LOGIT_ROWS * len(rows):
                logits, states = graphs.replay(step.segments, tokens)
                return (logits, states) if len(rows) == len(tokens) else (logits[rows], states[rows])
        elif graphs and graphs.covers(step.segments):
            logits, states = graphs.replay(step.segments, tokens, rows, step.rejected)
            return logits, states.index_select(0, rows)
        batch = self.pool.forward_batch(step.segments, step.rejected)
        batch.output_rows = rows
        states = model(model.embed_tokens(tokens), batch)
        return model.lm_head(states) if len(rows) else states, states
