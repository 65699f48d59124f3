"""The model metadata that a server needs to turn text into jobs. Routers fetch it from workers."""

import hashlib
from typing import Literal

import msgspec

from baton.config.settings import ParserChoice

ModelTask = Literal["generate", "embed", "rerank"]


class ModelCard(msgspec.Struct, frozen=True, kw_only=True):
    name: str  # the name under which the model is served
    fingerprint: str  # of the weights and the effective config
    files_digest: str = ""  # of `files` except config.json. Workers are interchangeable only if it matches too.
    commit: str | None = None  # the hub commit that the worker loaded at start-up
    context_tokens: int  # the limit on prompt and output together
    vocab_size: int  # rows of the embedding, which may be more than the tokenizer knows
    end_tokens: list[int]  # the EOS token ids, from config.json and generation_config.json
    files: dict[str, str]  # text by name: config.json, and the tokenizer, template and generation files that exist
    chat_template: str | None = None  # the user's override of the checkpoint's template
    parser: ParserChoice = "auto"  # of tool calls and reasoning
    tasks: tuple[ModelTask, ...] = ("generate",)

    def digest(self) -> str:
        return hashlib.sha256(msgspec.msgpack.encode(self, order="deterministic")).hexdigest()
