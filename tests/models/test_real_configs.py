"""`baton check` on the configs and tensor tables of published models, which real_configs/README.md describes."""

import math
from functools import cache

import pytest

from baton.config.settings import WorkerSettings
from baton.layers.parallel import TensorParallelGroup
from baton.models.registry import build_model
from baton.store.weights.checkpoint import preview_checkpoint
from baton.store.weights.headers import read_header
from baton.utils.errors import BatonError
from baton.worker.model_check import check_model
from tests.support.folders import write_folder
from tests.support.real_models import Shard, real_model, real_model_names

SPARSE = {"deepseek-v3.2": "deepseek_v32", "deepseek-v4-flash": "deepseek_v4", "glm-5": "glm_moe_dsa"}
KIB, GIB = 1 << 10, 1 << 30
# The tensorParallel to check at, the weight format, and the KV of one token on one rank, worked out from each config:
# layers * 2 * KV heads of the rank * head size * 2 bytes, or for a latent, layers * its size * 2 bytes.
EXPECTED = {
    "combined-gptq": (2, "int4", 36 * 2 * 4 * 128 * 2),
    "combined-nvfp4-compressed": (2, "nvfp4", 36 * 2 * 4 * 128 * 2),
    "combined-w8a8": (2, "int8", 36 * 2 * 4 * 128 * 2),
    "deepseek-r1": (8, "fp8", 61 * 576 * 2),
    "glm-4.5-air": (4, "", 46 * 2 * 2 * 128 * 2),
    "glm-4.5-fp8": (8, "fp8", 92 * 2 * 1 * 128 * 2),
    "glm-4.7": (8, "", 92 * 2 * 1 * 128 * 2),
    "glm-4.7-flash": (2, "", 47 * 576 * 2),
    "gpt-oss-120b": (4, "mxfp4", 36 * 2 * 2 * 64 * 2),
    "gpt-oss-20b": (2, "mxfp4", 24 * 2 * 4 * 64 * 2),
    "granite-3.1-1b-a400m": (2, "", 24 * 2 * 4 * 64 * 2),
    "granite-3.3-2b": (2, "", 40 * 2 * 4 * 64 * 2),
    "granite-4.0-350m": (2, "", 28 * 2 * 2 * 64 * 2),
    "kimi-k2": (16, "fp8", 61 * 576 * 2),
    "kimi-k2-thinking": (8, "int4", 61 * 576 * 2),
    "kimi-k2.5": (8, "int4", 61 * 576 * 2),
    "minimax-m2.7": (4, "fp8", 62 * 2 * 2 * 128 * 2),
    "mistral-small-4": (2, "fp8", 36 * 320 * 2),
    "nemotron-3-nano": (2, "", 6 * 2 * 1 * 128 * 2),
    "nemotron-3-super": (4, "", 8 * 2 * 1 * 128 * 2),
    "nemotron-h-56b": (4, "", 10 * 2 * 2 * 128 * 2),
    "olmo-2-1b": (2, "", 16 * 2 * 8 * 128 * 2),
    "phi-3-mini": (2, "", 32 * 2 * 16 * 96 * 2),
    "phi-3.5-mini": (2, "", 32 * 2 * 16 * 96 * 2),
    "phi-4": (2, "", 40 * 2 * 5 * 128 * 2),
    "phi-4-mini": (2, "", 32 * 2 * 4 * 128 * 2),
    "qwen3-30b-a3b": (2, "", 48 * 2 * 2 * 128 * 2),
    "qwen3-32b-awq": (2, "int4", 64 * 2 * 4 * 128 * 2),
    "qwen3-32b-nvfp4": (2, "nvfp4", 64 * 2 * 4 * 128 * 2),
    "qwen3-8b": (2, "", 36 * 2 * 4 * 128 * 2),
    "qwen3-next-80b-a3b": (4, "", 12 * 2 * 1 * 256 * 2),
    "qwen3.5-27b": (2, "", 16 * 2 * 2 * 256 * 2),
    "qwen3.5-35b-a3b": (2, "", 10 * 2 * 1 * 256 * 2),
    "smollm3-3b": (2, "", 36 * 2 * 2 * 128 * 2),
}
RECURRENT = ("nemotron", "qwen3-next", "qwen3.5")
QUICK = ("granite", "olmo", "phi-4", "qwen3-8b", "qwen3-32b", "qwen3.5-27b", "smollm3")  # The rest have many tensors.


@pytest.fixture
def preview(tmp_path):
    @cache
    def preview(name):
        model = real_model(name)
        files = model.files()
        shards = {name: files.pop(name) for name, it in list(files.items()) if isinstance(it, Shard)}
        headers = {
            name: read_header(lambda span, it=it: (it[span.start : span.stop], len(it)), name)
            for name, it in shards.items()
        }
        return preview_checkpoint(model.model, write_folder(tmp_path / name, files), headers, None)

    return preview


@pytest.fixture
def checker(preview):
    def check(name, gpu_bytes=None, **settings):
        return check_model(WorkerSettings(model=name, **settings), preview(name), gpu_bytes)

    return check


def test_every_published_model_is_checked():
    assert sorted([*EXPECTED, *SPARSE]) == real_model_names()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name.startswith(QUICK) else pytest.mark.slow) for name in EXPECTED]
)
def test_a_published_model_loads_natively_at_its_stored_size(checker, name):
    model, (ranks, form, token_bytes) = real_model(name), EXPECTED[name]
    if model.count:
        shapes = [shape for _, shape in model.table.values()]
        assert (len(shapes), sum(map(math.prod, shapes))) == (model.count, model.values)
    # A short context keeps the RoPE tables, which count as weights, out of the comparison.
    shard = checker(name, tensor_parallel=ranks, max_context_tokens=2048)
    assert (shard.implementation, shard.tasks[0], shard.takes_images) == ("native", "generate", False)
    assert [each.split()[0] for each in shard.quantization] == [form] * bool(form)
    # Every rank has the norms and the routers, and with MLA or few KV heads some of the attention.
    assert 0.99 < shard.weight_bytes * ranks / model.used_bytes < 1.07
    if len(model.table) < 10_000:
        whole = checker(name, max_context_tokens=2048)
        assert whole.weight_bytes == pytest.approx(model.used_bytes, rel=0.04 if form else 0.005)
    assert shard.kv.token_bytes == token_bytes
    assert bool(shard.kv.state_bytes) == name.startswith(RECURRENT)


@pytest.mark.parametrize(("name", "model_type"), SPARSE.items())
def test_sparse_attention_is_refused_by_name(checker, name, model_type):
    with pytest.raises(BatonError, match=f"{model_type}.*sparse attention"):
        checker(name)


def test_sliding_windows_shrink_the_kv_of_a_full_context(checker):
    kv = checker("gpt-oss-20b", gpu_bytes=80 * GIB).kv
    assert kv.token_bytes == 48 * KIB
    # Half of the layers keep all 131,072 tokens, and the others a window of 128 and one step of 8,192.
    assert kv.context_bytes == pytest.approx(24 * KIB * (131072 + 128 + 8192), rel=0.001)


def test_a_recurrent_state_is_counted_for_each_request(checker):
    # 48 layers, each with 48 heads of 128 x 128 and the last 3 inputs of 10,240 channels, in float32
    assert checker("qwen3.5-27b").kv.state_bytes == 48 * (48 * 128 * 128 + 3 * 10240) * 4


def test_a_size_that_does_not_shard_is_answered_with_those_that_do(checker):
    with pytest.raises(
        BatonError, match=r"tensorParallel is 4, .* Set tensorParallel to one of: 1, 2, 5, 10, 20, 40\."
    ):
        checker("phi-4", tensor_parallel=4)


def test_a_model_too_large_for_its_gpus_is_answered_with_how_many_it_needs(checker):
    fit = checker("qwen3.5-27b", gpu_bytes=24 * GIB).fit
    assert fit.refusal.startswith("The model does not fit") and fit.refusal.endswith("It fits with tensorParallel 4.")
    assert checker("qwen3.5-27b", gpu_bytes=24 * GIB, tensor_parallel=2).fit.refusal
    assert checker("qwen3.5-27b", gpu_bytes=24 * GIB, tensor_parallel=4).fit.pool_tokens > 10_000


@pytest.mark.parametrize(
    "name",
    [
        "qwen3.5-27b",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("deepseek-r1", "glm-4.5-fp8", "glm-4.7-flash", "qwen3-next-80b-a3b", "qwen3.5-35b-a3b")
        ),
    ],
)
def test_a_published_mtp_head_reads_all_its_tensors_but_the_copies_of_the_embedding_and_the_lm_head(preview, name):
    checkpoint = preview(name)
    head = build_model(checkpoint.config, TensorParallelGroup(0, EXPECTED[name][0])).mtp_head(checkpoint)
    saved = {each for each in checkpoint.tensors if each.startswith(f"{head.prefix}.")}
    copies = {each for each in saved if ".embed_tokens." in each or ".shared_head.head." in each}
    assert set(head.find_weights(checkpoint).tensors) == saved - copies


@pytest.mark.parametrize(
    ("name", "drafts_from"),
    [("qwen3.5-27b", "the checkpoint's MTP head"), pytest.param("minimax-m2.7", None, marks=pytest.mark.slow)],
)
def test_the_report_says_whether_a_head_will_draft(checker, name, drafts_from):
    assert checker(name, speculative_tokens=2).drafts_from == drafts_from
