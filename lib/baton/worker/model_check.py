"""Makes a worker's start-up checks without reading a weight, and reports what the model needs.

It runs the loaders' and the API's own constructors, so it cannot disagree with a worker. A worker calls it before a
download. The commands run it as a process, which takes settings as JSON in its argument and prints JSON.
"""

import json
import signal
import sys
from collections import Counter
from dataclasses import replace

import msgspec

from baton.api.model import ServedModel
from baton.config.hf_config import is_encoder
from baton.config.settings import MAX_TENSOR_PARALLEL, WorkerSettings
from baton.engine.encoders.loader import EncoderLoader
from baton.engine.kv_cache import sizing
from baton.engine.loader import ModelLoader, can_shard, measure_budget
from baton.layers.weights import CheckpointWeights
from baton.models.config import UnsupportedFeatureError
from baton.models.registry import build_model
from baton.protocol.model_report import FitReport, KVReport, ModelReport
from baton.store.weights.checkpoint import Checkpoint
from baton.store.weights.source import inspect_checkpoint
from baton.telemetry.logs import configure_logging, flush_logs
from baton.utils.errors import BatonError
from baton.worker.frontend.chat_template import read_chat_template


def check_model(settings: WorkerSettings, checkpoint: Checkpoint, gpu_bytes: int | None = None) -> ModelReport:
    """Raises if no machine could serve the model with these settings. The report says whether this one can.

    With `gpu_bytes`, the report is for GPUs with that much free memory each.
    """
    if settings.chat_template:
        settings = settings.model_copy(update={"chat_template": read_chat_template(settings.chat_template)})
    checkpoint = replace(checkpoint, digests=list)  # A fingerprint would read every weight.
    return (_check_encoder if is_encoder(checkpoint.config) else _check_decoder)(settings, checkpoint, gpu_bytes)


def require_servable(settings: WorkerSettings, checkpoint: Checkpoint) -> None:
    """Raises if this worker could not serve the model."""
    if refusal := check_model(settings, checkpoint).fit.refusal:
        raise BatonError(refusal)


def _check_decoder(settings: WorkerSettings, checkpoint: Checkpoint, gpu_bytes: int | None) -> ModelReport:
    loader = ModelLoader(settings, checkpoint, download=False)
    model, kv_spec = loader.unloaded, loader.kv_spec.of_rank(0)
    served = ServedModel(card := loader.card(model, "", loader.context_tokens))
    budget, batch_tokens = loader.expected_budget(gpu_bytes)
    fit, drafts = _fit(loader, budget, batch_tokens, gpu_bytes), loader.drafts
    if fit.refusal and gpu_bytes and (size := _least_size(settings, checkpoint, budget, gpu_bytes)):
        fit = msgspec.structs.replace(fit, refusal=f"{fit.refusal} It fits with tensorParallel {size}.")
    return ModelReport(
        commit=checkpoint.commit,
        model_type=str(checkpoint.config.get("model_type")),
        tasks=card.tasks,
        takes_images=bool(model.vision_tower),
        implementation=model.implementation,
        fallback_reason=None if model.implementation == "native" else _fallback_reason(checkpoint),
        dtype=kv_spec.model_dtype or kv_spec.dtype,
        quantization=_quantization(loader.weights),
        parser=served.format.name if "generate" in card.tasks else None,
        context_tokens=served.max_input_tokens if "generate" not in card.tasks else card.context_tokens,
        download_bytes=(checkpoint.missing_bytes or 0) + (drafts.download_bytes if drafts else 0),
        tensor_parallel=settings.tensor_parallel,
        weight_bytes=budget.weights,
        working_bytes=budget.overhead,
        kv=KVReport(
            dtype="fp8" if kv_spec.model_dtype else kv_spec.dtype,
            token_bytes=kv_spec.pool_pages(1) * kv_spec.page_bytes // kv_spec.page_size,
            context_bytes=sizing.sequence_pages(kv_spec, card.context_tokens, batch_tokens) * kv_spec.page_bytes,
            state_bytes=kv_spec.state.slot_bytes if kv_spec.state else 0,
        ),
        fit=fit,
        drafts_from=drafts.name if drafts else None,
    )


def _fit(loader: ModelLoader, budget: sizing.MemoryBudget, batch_tokens: int, gpu_bytes: int | None) -> FitReport:
    try:
        if not gpu_bytes:
            loader.require_gpus()
        pages = loader.pool_pages(budget, batch_tokens)
    except BatonError as error:
        return FitReport(origin=budget.origin, total_bytes=budget.total, refusal=str(error))
    return FitReport(
        origin=budget.origin,
        total_bytes=budget.total,
        pool_tokens=loader.kv_spec.pool_tokens(pages),
        context_tokens=sizing.context_limit(loader.kv_spec, pages, loader.context_tokens, batch_tokens),
        state_slots=loader.state_slots(budget),
    )


def _least_size(
    settings: WorkerSettings, checkpoint: Checkpoint, budget: sizing.MemoryBudget, gpu_bytes: int
) -> int | None:
    """The least tensorParallel, above the present one, at which the model fits GPUs of this size."""
    size = settings.tensor_parallel
    # Sizes at which the weights could not fit even if none were replicated are skipped.
    for larger in range(size + 1, MAX_TENSOR_PARALLEL + 1):
        if budget.weights * size / larger < budget.total and can_shard(settings, checkpoint, larger):
            loader = ModelLoader(settings.model_copy(update={"tensor_parallel": larger}), checkpoint, download=False)
            if not _fit(loader, *loader.expected_budget(gpu_bytes), gpu_bytes).refusal:
                return larger
    return None


def _fallback_reason(checkpoint: Checkpoint) -> str:
    try:
        build_model(checkpoint.config, implementation="native")
    except UnsupportedFeatureError as lack:
        return str(lack).partition(". Baton has ")[0].rstrip(".")
    except BatonError:
        pass
    return "The implementation setting asks for it"


def _quantization(weights: CheckpointWeights) -> list[str]:
    counts = Counter(each.name for each in weights.formats.values())
    return [name for name, _ in counts.most_common() if name]


def _check_encoder(settings: WorkerSettings, checkpoint: Checkpoint, gpu_bytes: int | None) -> ModelReport:
    loader = EncoderLoader(settings, checkpoint)
    if gpu_bytes:
        budget = sizing.cuda_budget(gpu_bytes, loader.weights.memory_bytes(loader.dtype), 0)
    else:
        budget = measure_budget(settings, loader.device, loader.weights.memory_bytes(loader.activation_dtype), 0)
    refusal = (
        f"The model does not fit. It takes {sizing.mebibytes(budget.weights + budget.overhead)} for weights and "
        f"working memory, but {budget.origin} is {sizing.mebibytes(budget.total)}."
    )
    return ModelReport(
        commit=checkpoint.commit,
        model_type=str(checkpoint.config.get("model_type")),
        tasks=loader.card.tasks,
        takes_images=False,
        implementation="native",
        fallback_reason=None,
        dtype=str(loader.dtype).removeprefix("torch."),
        quantization=_quantization(loader.weights),
        parser=None,
        context_tokens=ServedModel(loader.card).max_input_tokens,
        download_bytes=checkpoint.missing_bytes or 0,
        tensor_parallel=1,
        weight_bytes=budget.weights,
        working_bytes=budget.overhead,
        kv=None,
        fit=FitReport(origin=budget.origin, total_bytes=budget.total, refusal=refusal if budget.rest < 0 else None),
    )


def main() -> None:
    """The last line of its output is a ModelReport, or a refusal as a string."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The command that started it gets Ctrl-C too.
    flags = json.loads(sys.argv[1])
    gpu_bytes = flags.pop("gpu_bytes", None)
    result: ModelReport | str
    try:
        settings = WorkerSettings.load(**flags)
        configure_logging(settings.log_level, settings.log_format)
        result = check_model(settings, inspect_checkpoint(settings), gpu_bytes)
    except BatonError as error:
        result = str(error)
    flush_logs()
    print(f"\n{msgspec.json.encode(result).decode()}")


if __name__ == "__main__":
    main()
