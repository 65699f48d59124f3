"""Drives a model by hand, with no runner, so that a test of the model tests nothing else."""

import torch
from msgspec import structs

from baton.engine.executor.kv_pool import KVPool
from baton.engine.plan import SequenceSegment
from baton.kernels.torch_backend import TorchKernels
from baton.models.registry import build_model
from baton.store.weights.checkpoint import read_checkpoint

PAGE_SIZE = 8
CONTEXT_TOKENS = 256


def load(folder, kernels=None, dtype=torch.float32, overrides=None):
    kernels, checkpoint = (
        kernels or TorchKernels(torch.device("cpu"), torch.float32),
        read_checkpoint(folder, overrides),
    )
    return build_model(checkpoint.config).load_weights(checkpoint, kernels, dtype, CONTEXT_TOKENS)


def described(config):
    return (model := build_model(config)).describe() | {"end tokens": model.end_tokens}


class Sequence:
    """One sequence, whose pages lie backwards in a pool that starts full of NaN. Every layer keeps every token."""

    def __init__(self, model, dtype=torch.float32):
        spec = structs.replace(model.kv_cache_spec(PAGE_SIZE, str(dtype).removeprefix("torch.")), windows=())
        self.model, self.length, pages = model, 0, CONTEXT_TOKENS // PAGE_SIZE
        self.kv = KVPool(model, spec, pages, state_slots=0, max_tokens=CONTEXT_TOKENS)
        self.pool, self.table = self.kv.tensor.fill_(torch.nan), list(reversed(range(pages)))

    def extend(self, tokens, wanted=None, before_layer=None, after_layer=None):
        start, self.length = self.length, self.length + len(tokens)
        batch = self.kv.forward_batch([SequenceSegment(0, start, tokens, [self.table[: -(-self.length // PAGE_SIZE)]])])
        batch.output_rows = None if wanted is None else torch.tensor(wanted, dtype=torch.int64)
        batch.before_layer, batch.after_layer = before_layer, after_layer
        return self.model.lm_head(self.model(self.model.embed_tokens(torch.tensor(tokens)), batch))


def logprobs(model, tokens, dtype=torch.float32):
    """Of the token after each one: two chunks of prefill, then ten steps of decode."""
    sequence = Sequence(model, dtype)
    chunks = [tokens[:21], tokens[21:-10], *([token] for token in tokens[-10:])]
    return torch.cat([sequence.extend(chunk) for chunk in chunks]).float().log_softmax(-1)
