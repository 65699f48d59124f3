"""The token embedding and the LM head. Each rank has some of the vocabulary's rows."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.layers.module import Module, Shapes
from baton.layers.parallel import TensorParallelGroup
from baton.layers.weights import WeightLoader
from baton.quantization.base import WeightShard


class VocabParallelEmbedding(Module):
    holds_vocabulary = True

    def __init__(self, prefix: str, vocab_size: int, size: int, tp: TensorParallelGroup, scale: float = 1.0) -> None:
        self.prefix, self.scale, self._tp = prefix, scale, tp
        self.matrix = WeightShard(prefix, (vocab_size, size), _vocab_shards(vocab_size, tp)[tp.rank])

    def matrices(self) -> list[WeightShard]:
        return [self.matrix]

    def tensors(self) -> Shapes:
        """It is held as a linear kernel, which a tied head shares, but a checkpoint may not have it quantized."""
        return {f"{self.prefix}.weight": self.matrix.shape}

    def load(self, weights: WeightLoader) -> None:
        self.kernel = weights.linear([self.matrix], bias=False)
        self._scale = float(torch.tensor(self.scale, dtype=weights.dtype))  # rounded as it was in training

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._tp.size == 1:
            x = self.kernel.rows(tokens)
        else:
            local = tokens - self.matrix.rows.start
            nearest = local.clamp(0, self.matrix.shard_shape[0] - 1)
            x = self._tp.all_reduce(self.kernel.rows(nearest).masked_fill_((local != nearest)[:, None], 0))
        return x if self._scale == 1 else x.mul_(self._scale)


class ParallelLMHead(Module):
    """From hidden states to logits, times `scale`. With `soft_cap`, they become soft_cap * tanh(logits / soft_cap)."""

    holds_vocabulary = True

    def __init__(
        self,
        prefix: str,
        embedding: VocabParallelEmbedding,
        tp: TensorParallelGroup,
        soft_cap: float | None = None,
        scale: float = 1.0,
    ) -> None:
        self.prefix, self.soft_cap, self.scale, self._embedding, self._tp = prefix, soft_cap, scale, embedding, tp
        self._matrix = embedding.matrix._replace(name=prefix)
        self._widths = [each.stop - each.start for each in _vocab_shards(self._matrix.shape[0], tp)]

    def matrices(self) -> list[WeightShard]:
        return [self._matrix]

    def load(self, weights: WeightLoader) -> None:
        """It shares the embedding's kernel if their values are equal, whatever the config says."""
        self._kernels, embedding = weights.kernels, self._embedding
        if weights.are_equal(embedding.matrix, self._matrix):
            self.kernel = embedding.kernel
            ours, theirs = (weights.tensors[f"{each.prefix}.weight"].name for each in (self, embedding))
            weights.readers[ours] = weights.readers[theirs]
        else:
            self.kernel = weights.linear([self._matrix], bias=False)

    def __call__(self, x: Tensor) -> Tensor:
        if self.scale != 1:  # A hidden state is far shorter than its logits.
            x = self._kernels.unfused(lambda states: states * self.scale, x.shape[1], x)
        if self._tp.size == 1 and not self.soft_cap:
            return self.kernel(x)
        return self._kernels.unfused(self._gather_and_cap, self._matrix.shape[0], self.kernel(x))

    def _gather_and_cap(self, logits: Tensor) -> Tensor:
        if self._tp.size > 1:
            parts = self._tp.all_gather(functional.pad(logits, (0, max(self._widths) - logits.shape[1])))
            logits = torch.cat([part[:, :width] for part, width in zip(parts, self._widths, strict=True)], dim=1)
        return torch.tanh(logits / self.soft_cap) * self.soft_cap if self.soft_cap else logits


def _vocab_shards(vocab_size: int, tp: TensorParallelGroup) -> list[slice]:
    if vocab_size < tp.size:
        raise tp.size_error(f"is more than vocab_size ({vocab_size})")
    return [slice(vocab_size * rank // tp.size, vocab_size * (rank + 1) // tp.size) for rank in range(tp.size)]
