"""From a worker's settings to a loaded encoder."""

import logging

import torch
from msgspec import structs

from baton.config.settings import WorkerSettings
from baton.engine.loader import context_tokens, require_alike
from baton.kernels.selector import torch_kernels
from baton.models.bert import BertModel, parse_encoder
from baton.protocol.model_card import ModelCard
from baton.store.weights.checkpoint import Checkpoint
from baton.store.weights.source import served_name
from baton.utils.cgroups import cpu_limit
from baton.utils.errors import BatonError

log = logging.getLogger(__name__)

_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}  # on a CPU, more would only spill activations out of the cache


class EncoderLoader:
    def __init__(self, settings: WorkerSettings, checkpoint: Checkpoint) -> None:
        if settings.tensor_parallel > 1:
            raise BatonError(
                f"tensorParallel is {settings.tensor_parallel}, and an encoder is not split. Add replicas."
            )
        config = self._config = parse_encoder(checkpoint.config)
        weights = self.weights = BertModel(config).find_weights(checkpoint)
        self.dtype: torch.dtype = getattr(torch, weights.dtype if settings.dtype == "auto" else settings.dtype)
        self._kernels = torch_kernels(self.dtype, torch.cuda.is_available() and settings.kernels != "native")
        self.device, self.activation_dtype = self._kernels.device, self._kernels.activation_dtype
        self.batch_tokens = settings.max_batch_tokens or _BATCH_TOKENS[self.device.type]
        self.card = ModelCard(
            name=settings.model_name or served_name(settings.model),
            fingerprint=checkpoint.fingerprint(),
            files_digest=checkpoint.files_digest(),
            commit=checkpoint.commit,
            context_tokens=context_tokens(settings, config.context_tokens),
            vocab_size=config.vocab_size,
            end_tokens=[],
            files=checkpoint.files,
            tasks=("rerank",) if config.scores else ("embed",),
        )
        torch.set_num_threads(max(1, settings.threads or int(cpu_limit())))

    def encoder(self, checkpoint: Checkpoint) -> BertModel:
        encoder = BertModel(self._config).load_weights(checkpoint, self._kernels, self.dtype)
        log.info("Loaded the encoder %s on %s, in %s", self.card.name, self.device, self.activation_dtype)
        return encoder

    def check_successor(self, checkpoint: Checkpoint) -> None:
        require_alike(
            {"model_type": self._config.model_type}, {"model_type": checkpoint.config.get("model_type")}, checkpoint
        )
        require_alike(structs.asdict(self._config), structs.asdict(parse_encoder(checkpoint.config)), checkpoint)
        BertModel(self._config).find_weights(checkpoint)
