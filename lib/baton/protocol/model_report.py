"""What a model check finds out about a model that loads. It passes from the checking process to the command."""

import msgspec

from baton.protocol.model_card import ModelTask


class KVReport(msgspec.Struct, frozen=True, kw_only=True):
    """Sizes are in bytes, for each rank."""

    dtype: str
    token_bytes: int  # one token in every layer
    context_bytes: int  # one request of the full context. A sliding-window layer counts only its window.
    state_bytes: int  # one request's recurrent state


class FitReport(msgspec.Struct, frozen=True, kw_only=True):
    """How the model fits the memory that one rank has."""

    origin: str  # what `total_bytes` is, such as "this machine's memory"
    total_bytes: int
    refusal: str | None = None  # why it does not fit
    pool_tokens: int = 0  # the size that the KV pool would have
    context_tokens: int = 0  # the context that this pool allows
    state_slots: int = 0  # for recurrent states


class ModelReport(msgspec.Struct, frozen=True, kw_only=True):
    commit: str | None
    model_type: str
    tasks: tuple[ModelTask, ...]
    takes_images: bool
    implementation: str
    fallback_reason: str | None  # why the implementation is not the native one
    dtype: str
    quantization: list[str]  # the formats of its quantized matrices, the most used first
    parser: str | None  # None if the model has no chat
    context_tokens: int
    download_bytes: int  # of the weights that the cache lacks
    tensor_parallel: int
    weight_bytes: int  # for each rank, as is the next
    working_bytes: int
    kv: KVReport | None  # An encoder has none.
    fit: FitReport
    drafts_from: str | None = None  # what proposes draft tokens. Its memory counts in `working_bytes`.
