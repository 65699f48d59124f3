"""What a server must know of a model to turn text into jobs, without its weights."""

import hashlib
from typing import Literal

import msgspec

from baton.config.settings import ParserChoice

ModelTask = Literal["generate", "embed", "rerank"]


class ModelCard(msgspec.Struct, frozen=True, kw_only=True):
    name: str  # served under
    fingerprint: str  # of the weights and the effective config
    files_digest: str = ""  # of `files` but for config.json. Workers serve as one only if this is equal too.
    commit: str | None = None  # of a model from the hub: the one that the worker loaded at its start
    context_tokens: int  # prompt and answer together
    vocab_size: int  # rows of the embedding, which may be more than the tokenizer knows
    end_tokens: list[int]  # from config.json and generation_config.json
    files: dict[str, str]  # text by name: config.json, and the tokenizer, template and generation files that exist
    chat_template: str | None = None  # the user's, which wins over the checkpoint's
    parser: ParserChoice = "auto"  # of tool calls and reasoning
    tasks: tuple[ModelTask, ...] = ("generate",)

    def digest(self) -> str:
        return hashlib.sha256(msgspec.msgpack.encode(self, order="deterministic")).hexdigest()
