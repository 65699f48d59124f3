"""Every architecture and weight format, as a tiny checkpoint and a worker's settings, for counting what a step does."""

from functools import partial

from tests.support import quantised
from tests.support.checkpoints import tiny_checkpoint
from tests.support.families import WRAPPED
from tests.support.gpu_models import GPU_MODELS
from tests.support.recurrent import RECURRENT_MODELS
from tests.support.steps import MODELS


def _plain(config, folder, **settings):
    return tiny_checkpoint(folder, **config), settings


def _quantized(make, name, folder):
    return make(folder, name)[0], {}


_CONFIGS = MODELS | WRAPPED | RECURRENT_MODELS | {name: config for name, (config, _) in GPU_MODELS.items()}
ARCHITECTURE_CASES = {name: partial(_plain, config) for name, config in _CONFIGS.items()}
FORMAT_CASES = {
    **{name: partial(_quantized, quantised.quantized_checkpoint, name) for name in quantised.CHECKPOINTS},
    **{f"fp8, {name}": partial(_quantized, quantised.fp8_checkpoint, name) for name in quantised.FORMATS},
    **{f"{name} on load": partial(_plain, quantised.WIDE_MOE, quantization=name) for name in quantised.ON_LOAD},
    "fp8 KV": partial(_plain, {}, kv_dtype="fp8"),
}
TRANSFORMERS_CASES = {
    name: partial(_plain, _CONFIGS[name], implementation="transformers") for name in ("llama", "gemma 3", "mixtral")
}
