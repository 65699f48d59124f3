"""Mixtures of experts against transformers."""

from unittest import mock

import pytest
import torch

from baton.kernels.cpu.backend import NativeKernels
from baton.kernels.cpu.graph import GraphRecorder
from baton.kernels.torch_backend import TorchKernels
from baton.models.registry import build_model
from baton.utils.errors import BatonError
from tests.support.checkpoints import MOE_MODELS, tiny_checkpoint
from tests.support.decoding import described
from tests.support.families import FAMILIES
from tests.support.recurrent import RECURRENT_MODELS
from tests.support.steps import assert_matches_transformers, generate, make_prompts, make_runner

QWEN = MOE_MODELS["qwen3_moe"]
MODELS = MOE_MODELS | {
    "mixtral, window": MOE_MODELS["mixtral"] | {"sliding_window": 6},
    "qwen, weights as they are": QWEN | {"norm_topk_prob": False, "use_sliding_window": True, "sliding_window": 6},
    "qwen, plain layers": QWEN | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
}


@pytest.mark.parametrize("model", MODELS)
def test_a_mixture_equals_transformers(tmp_path, model):
    folder = tiny_checkpoint(tmp_path, **MODELS[model])
    for kernels in (TorchKernels(torch.device("cpu"), torch.float32), NativeKernels(torch.float32)):
        assert_matches_transformers(make_runner(folder, lambda *_, kernels=kernels: kernels), folder, 1e-4)


@pytest.mark.parametrize(
    ("model", "quantization"), [("gpt-oss", "int4"), ("glm-4.5", "fp8"), ("qwen3-next", None), ("nemotron 3", "int8")]
)
def test_a_decode_step_on_a_cpu_is_a_graph_with_no_python(tmp_path, model, quantization):
    folder = tiny_checkpoint(tmp_path, **(FAMILIES | RECURRENT_MODELS)[model])
    runner = make_runner(folder, lambda dtype, _: NativeKernels(dtype), quantization=quantization)
    with (
        mock.patch.object(runner.kernels, "record", wraps=runner.kernels.record) as record,
        mock.patch.object(GraphRecorder, "add_python") as add_python,
    ):
        generate(runner, make_prompts(5), [3])
    assert (record.call_count, add_python.call_count) == (1, 0)


@pytest.mark.parametrize("family", MOE_MODELS)
def test_an_absent_key_means_what_it_does_in_transformers(family):
    from transformers import AutoConfig

    assert described({"model_type": family}) == described(AutoConfig.for_model(family).to_dict())


def test_more_chosen_experts_than_there_are_is_refused():
    with pytest.raises(BatonError, match=r"num_experts_per_tok \(9\)"):
        build_model({"model_type": "mixtral", "num_experts_per_tok": 9})
