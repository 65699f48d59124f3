"""Drafts with the checkpoint's own head for multi-token prediction (MTP), which `models/mtp.py` describes.

The head's KV is computed from the target's hidden states, so it starts at the first position that this worker computed.
Positions before that, whose KV came from a prefix hit, a prefill worker or a tier, are left out of the head's context.
The hidden state that the head is given has attended to them all, and prompt lookup still drafts what repeats them.
"""

import torch
from torch import Tensor

from baton.engine.executor.kv_pool import KVPool
from baton.engine.spec_decode.proposer import DraftModelProposer, DraftPass
from baton.models.base import CausalLM
from baton.models.mtp import MTPHead


class MTPProposer(DraftModelProposer):
    """It runs the head as a draft model that reads hidden states from a fixed buffer, so graphs can hold it."""

    uses_hidden_states = True

    def __init__(self, model: CausalLM, pool: KVPool, max_batch: int) -> None:
        assert isinstance(model, MTPHead)
        kernels, self._rows = model.kernels, 0
        self._hidden_states = torch.zeros(
            pool.max_tokens, model.hidden_size, dtype=kernels.activation_dtype, device=kernels.device
        )
        super().__init__(model.reading_from(self._hidden_states), pool, max_batch)

    def forward(self, step: DraftPass) -> tuple[Tensor, Tensor]:
        assert step.hidden_states is not None
        rows = len(step.tokens)
        self._hidden_states[:rows] = step.hidden_states
        if rows < self._rows:  # A CUDA graph's padding rows stay alike, so they are routed to the same few experts.
            self._hidden_states[rows : self._rows].zero_()
        self._rows = rows
        return super().forward(step)
