"""Drives a decoder by hand, with no runner, so that a test of the model tests nothing else."""

import torch

from baton.kernels.interface import AttentionMetadata, AttentionShape
from baton.kernels.torch_backend import TorchKernels
from baton.models.llama import load_decoder
from baton.store.weights.checkpoint import read_checkpoint

PAGE_SIZE = 8
CONTEXT_TOKENS = 256


def load(folder, kernels=None, dtype=torch.float32, overrides=None):
    kernels = kernels or TorchKernels(torch.device("cpu"), torch.float32)
    return load_decoder(read_checkpoint(folder, overrides), kernels, dtype, CONTEXT_TOKENS)


class Sequence:
    """One sequence, whose pages lie backwards in a pool that starts full of NaN."""

    def __init__(self, model, dtype=torch.float32):
        config, pages = model.config, CONTEXT_TOKENS // PAGE_SIZE
        self.model, self.length = model, 0
        self.shape = AttentionShape(
            config.heads, config.kv_heads, config.head_size, PAGE_SIZE, frozenset(config.windows)
        )
        size = (config.layers, pages, 2, config.kv_heads, PAGE_SIZE, config.head_size)
        self.pool = torch.full(size, torch.nan, dtype=dtype)
        self.table = list(reversed(range(pages)))

    def extend(self, tokens, wanted=None, **hooks):
        positions = range(self.length, self.length + len(tokens))
        self.length += len(tokens)
        slots = [self.table[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE for position in positions]
        pages = self.table[: -(-self.length // PAGE_SIZE)]
        arrays = [positions, slots, [0, len(tokens)], [0, len(pages)], pages, [self.length]]
        batch = AttentionMetadata(*(torch.tensor(array, dtype=torch.int32) for array in arrays))
        rows = None if wanted is None else torch.tensor(wanted, dtype=torch.int64)
        attention = self.model.kernels.attention(self.shape, batch)
        states = self.model.states(self.model.embed(torch.tensor(tokens)), attention, self.pool, rows, **hooks)
        return self.model.head(states)


def logprobs(model, tokens, dtype=torch.float32):
    """Of the token after each one: two chunks of prefill, then ten steps of decode."""
    sequence = Sequence(model, dtype)
    chunks = [tokens[:21], tokens[21:-10], *([token] for token in tokens[-10:])]
    return torch.cat([sequence.extend(chunk) for chunk in chunks]).float().log_softmax(-1)
