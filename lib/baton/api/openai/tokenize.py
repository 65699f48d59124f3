"""The served model's tokenizer, for clients that have no copy of it. The routes and fields are vLLM's."""

from typing import Annotated

from msgspec import Struct
from pydantic import Field
from starlette.responses import Response

from baton.api.errors import invalid
from baton.api.http.endpoint import ApiRequest, Endpoint
from baton.api.input.sampling_options import RequestModel, TokenId
from baton.api.model import ServedModel
from baton.api.openai.requests import ChatFields
from baton.api.pooling.limits import advertised_tokens

MAX_TOKENS = 1 << 18  # or the context, if that is more: clients ask here whether a text is too long for it


def counting_limit(model: ServedModel) -> int:
    return max(MAX_TOKENS, model.card.context_tokens)


class Tokenized(Struct):
    tokens: list[int]
    count: int
    max_model_len: int


class TokenizeRequest(ChatFields):
    prompt: str = ""

    def tokenize(self, model: ServedModel) -> Tokenized:
        if self.prompt and self.messages:
            raise invalid("prompt", "cannot be combined with messages")
        if self.messages:
            tokens = self.chat().encode(model, counting_limit(model))
        else:
            tokens = self.encode_prompt(model, self.prompt, counting_limit(model))
        return Tokenized(tokens, len(tokens), advertised_tokens(model))


class Detokenized(Struct):
    prompt: str


class DetokenizeRequest(RequestModel):
    model: str | None = None
    tokens: Annotated[list[TokenId], Field(fail_fast=True)] = Field(default_factory=list)

    def detokenize(self, model: ServedModel) -> Detokenized:
        if len(self.tokens) > counting_limit(model):
            raise invalid("tokens", f"may have at most {counting_limit(model)} entries")
        return Detokenized(model.decode(self.tokens))


class TokenizerInfo(Struct):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | None
    model_max_length: int

    @classmethod
    def of(cls, model: ServedModel) -> "TokenizerInfo":
        bos, eos, pad, unk = (model.special_tokens.get(f"{name}_token") for name in ("bos", "eos", "pad", "unk"))
        return cls(bos, eos, pad, unk, model.template.source, advertised_tokens(model))


async def _tokenize(call: ApiRequest[TokenizeRequest]) -> Response:
    return await call.reply(call.with_model(call.body.model, call.body.tokenize))


async def _detokenize(call: ApiRequest[DetokenizeRequest]) -> Response:
    return await call.reply(call.with_model(call.body.model, call.body.detokenize))


async def _info(call: ApiRequest[RequestModel]) -> Response:
    return await call.reply(call.with_model(None, TokenizerInfo.of))


TOKENIZER_ENDPOINTS = [
    Endpoint(
        path="/tokenize", summary="Turn a prompt into tokens", handle=_tokenize, body=TokenizeRequest, reply=Tokenized
    ),
    Endpoint(
        path="/detokenize",
        summary="Turn tokens into text",
        handle=_detokenize,
        body=DetokenizeRequest,
        reply=Detokenized,
    ),
    Endpoint(path="/tokenizer_info", summary="Name the special tokens and template", handle=_info, reply=TokenizerInfo),
]
