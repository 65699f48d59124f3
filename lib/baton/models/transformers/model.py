"""A transformers model as a CausalLM. What does not fit is refused by its config, a trace or a self-test."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from baton.kernels.interface import Kernels
from baton.layers.attention import ForwardBatch
from baton.layers.module import Module, Parameter
from baton.layers.parallel import TensorParallelGroup
from baton.layers.weights import CheckpointWeights, WeightReaders
from baton.models.base import CausalLM, architecture_name
from baton.models.transformers.attention import PAGED, PagedAttention, trace_layers, use_attention
from baton.models.transformers.config import context_limit, parse_config
from baton.models.transformers.self_test import LENGTH, TOLERANCE, SelfTest
from baton.models.transformers.weights import (
    KernelWeight,
    ZeroKernel,
    in_float32,
    load_model,
    place_weights,
    placed_weights,
)
from baton.quantization.stored_tensors import FLOAT_DTYPES
from baton.store.weights.checkpoint import Checkpoint, StoredTensor
from baton.utils.errors import BatonError

# Rounding may tip a router's choice between two experts, so one case that differs proves nothing.
_SELF_TEST_CASES = 3
_UNDESCRIBED_KEYS = "_name_or_path", "architectures", "dtype", "eos_token_id", "transformers_version", "use_cache"

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class TransformersForCausalLM(CausalLM):
    """It runs in two parts: the decoder on all of a step's tokens, and the rest on the rows that need logits."""

    implementation = f"transformers {transformers.__version__}"  # Another release may lay out its keys differently.

    def __init__(self, config: dict[str, Any], tp: TensorParallelGroup) -> None:
        self.tp, self._name = tp, architecture_name(config)
        with self._refusing():
            if tp.size > 1:
                raise BatonError("tensor parallelism (tensorParallel) needs a native implementation")
            self._class, self._config = parse_config(config)
            text = self._config.get_text_config(decoder=True)
            self.context_tokens = context_limit(text)
            ends = getattr(text, "eos_token_id", None)
            self.end_tokens = [ends] if isinstance(ends, int) else list(ends or [])
            self._trace()

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """The decoder embeds the tokens itself, with whatever scale or extra embeddings it has."""
        return tokens

    def __call__(self, embeddings: Tensor, batch: ForwardBatch) -> Tensor:
        states = self._attention.run(self._decoder, embeddings, batch)
        return states if batch.output_rows is None else states.index_select(0, batch.output_rows)

    def lm_head(self, states: Tensor) -> Tensor:
        logits: Tensor = self._head(inputs_embeds=states[None], use_cache=False).logits[0]
        return logits

    def find_weights(self, checkpoint: Checkpoint) -> CheckpointWeights:
        with self._refusing():
            load_model(self._class, self._config, checkpoint, torch.float32, read=False)
        floats = [each for each in checkpoint.tensors.values() if each.dtype in FLOAT_DTYPES]
        return CheckpointWeights(checkpoint, checkpoint.tensors, _StoredModel(floats))

    def load_weights(
        self, checkpoint: Checkpoint, kernels: Kernels, dtype: torch.dtype, context_tokens: int
    ) -> CausalLM:
        def dense(tensor: Tensor) -> Tensor:
            """What transformers keeps in float32 stays so."""
            return tensor.to(kernels.device, kernels.activation_dtype if tensor.dtype == dtype else None, copy=True)

        self.kernels = kernels
        with self._refusing():
            model = load_model(self._class, self._config, checkpoint, dtype, read=True)
            place_weights(model, kernels.linear, dense, dtype)
            self.readers = _readers(model, checkpoint)
            self._attention = PagedAttention(model, self.layers)
            self._decoder, self._head = model.get_submodule(self._decoder_name), model
            with in_float32(model), torch.inference_mode():
                if not any(self._passes_self_test(seed, context_tokens) for seed in range(_SELF_TEST_CASES)):
                    raise BatonError("its logits differ from those of its own attention in the start-up self-test")
        return self

    def weight_bytes(self, weights: CheckpointWeights, dtype: torch.dtype, context_tokens: int) -> int:
        return self._matrix_values * dtype.itemsize + self._dense_values * 4

    def peak_activations_per_token(self) -> int:
        """An activation function in plain torch holds several copies of the widest layer's outputs."""
        return 8 * self._widest

    def describe(self) -> dict[str, object]:
        settings = {key: value for key, value in self._config.to_dict().items() if key not in _UNDESCRIBED_KEYS}
        return {"the implementation": self.implementation} | settings

    def _trace(self) -> None:
        """Find the model's attention layers and sizes, from a copy whose weights are zeros that take no memory."""
        with torch.device("meta"):
            config = copy.deepcopy(self._config)
            model = self._class._from_config(
                config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
            ).eval()
        place_weights(model, lambda matrix: ZeroKernel(matrix.shape), _zeros_like, torch.float32)
        with torch.inference_mode():
            self.layers, self._decoder_name, self.vocab_size = trace_layers(model, self.context_tokens)
        self.kv_cache_spec(1, "float32")  # which refuses layers that differ in their heads
        values = (value if isinstance(value, list) else [value] for *_, value in placed_weights(model))
        tensors = {id(each): each for value in values for each in value}.values()
        matrices = [each for each in tensors if isinstance(each, KernelWeight)]
        self._matrix_values = sum(each.numel() for each in matrices)
        self._dense_values = sum(each.numel() for each in tensors) - self._matrix_values
        embeddings = [each.weight for each in model.modules() if isinstance(each, nn.Embedding)]
        lengths = {self.vocab_size, *(each.shape[0] for each in embeddings)}
        self._widest = max(min(each.shape) if each.shape[0] in lengths else max(each.shape) for each in matrices)

    def _passes_self_test(self, seed: int, context_tokens: int) -> bool:
        """It first runs the model whole, with eager attention. It leaves the model split, with paged attention."""
        model, generator = self._head, torch.Generator().manual_seed(seed)
        tokens = torch.randint(self.vocab_size, (2, LENGTH), generator=generator).to(self.kernels.device)
        model.set_submodule(self._decoder_name, self._decoder)
        use_attention(model, "eager")
        test = SelfTest(model, tokens, context_tokens)
        use_attention(model, PAGED)
        model.set_submodule(self._decoder_name, _PassthroughDecoder())
        return test.error(lambda *step: self.lm_head(self(*step)), self.layers) < TOLERANCE

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        """A model that does not fit may raise anything. Errors of memory and of reading keep their own handling."""
        try:
            yield
        except (MemoryError, OSError, SafetensorError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            reason = error if isinstance(error, BatonError) else f"{type(error).__name__}: {error!s:.300}"
            raise BatonError(f"{self._name} cannot run on the transformers fallback: {reason}") from error


class _PassthroughDecoder(nn.Module):
    """Takes the decoder's place, so that what is left of the model turns hidden states into logits."""

    def forward(self, *_: Any, inputs_embeds: Any, **__: Any) -> BaseModelOutputWithPast:
        return _DecoderOutput(last_hidden_state=inputs_embeds)


class _DecoderOutput(BaseModelOutputWithPast):
    def __getattr__(self, name: str) -> None:
        """Each model's decoder has further outputs of its own, such as router logits, which are all optional."""
        return None


class _StoredModel(Module):
    def __init__(self, tensors: list[StoredTensor]) -> None:
        """The largest tensor comes first, since its dtype is the model's if config.json states none."""
        ordered = sorted(tensors, key=lambda each: -torch.Size(each.shape).numel())
        self.parameters = [Parameter(each.name, *each.shape) for each in ordered]


def _zeros_like(tensor: Tensor) -> Tensor:
    """Only one row takes memory. A vector is whole, since RoPE may write to its frequencies."""
    return torch.zeros(tensor.shape[-1:], dtype=tensor.dtype).expand(tensor.shape)


def _readers(model: Any, checkpoint: Checkpoint) -> WeightReaders:
    """A checkpoint that was saved without its head has no prefix. Tensors that were fused cannot be read."""
    return {
        stored.name: (stored.shape, partial(_first_rows, value))
        for name, _, _, value in placed_weights(model)
        for stored in map(checkpoint.tensors.get, (name, name.removeprefix(f"{model.base_model_prefix}.")))
        if stored and stored.shape and torch.is_tensor(value)
    }


def _first_rows(weight: Tensor, count: int) -> Tensor:
    if isinstance(weight, KernelWeight) and not weight.transposed:
        return weight.kernel.rows(torch.arange(count, device=weight.device))
    return weight[:count]
