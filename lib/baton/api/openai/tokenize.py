"""vLLM's /tokenize, /detokenize and /tokenizer_info, for clients that have no copy of the tokenizer."""

from typing import Annotated

from msgspec import Struct
from pydantic import Field
from starlette.responses import Response

from baton.api.errors import invalid
from baton.api.http.endpoint import ApiRequest, Endpoints
from baton.api.input.fields import FAIL_FAST
from baton.api.input.sampling_options import RequestModel, TokenId
from baton.api.model import ServedModel
from baton.api.openai.protocol import ChatFields

MAX_TOKENS = 1 << 18  # more than most contexts, because clients use /tokenize to see whether a text is too long


def tokenize_limit(model: ServedModel) -> int:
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
            tokens = self.chat().encode(model, tokenize_limit(model))
        else:
            tokens = self.encode_prompt(model, self.prompt, tokenize_limit(model))
        return Tokenized(tokens, len(tokens), model.max_input_tokens)


class Detokenized(Struct):
    prompt: str


class DetokenizeRequest(RequestModel):
    model: str | None = None
    tokens: Annotated[list[TokenId], FAIL_FAST] = Field(default_factory=list)

    def detokenize(self, model: ServedModel) -> Detokenized:
        if len(self.tokens) > tokenize_limit(model):
            raise invalid("tokens", f"may have at most {tokenize_limit(model)} entries")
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
        return cls(bos, eos, pad, unk, model.template.source, model.max_input_tokens)


routes = Endpoints()


@routes.add("/tokenize", "Tokenize a prompt or a conversation", TokenizeRequest, Tokenized)
async def tokenize(request: ApiRequest[TokenizeRequest]) -> Response:
    return await request.reply(request.with_model(request.body.model, request.body.tokenize))


@routes.add("/detokenize", "Turn tokens into text", DetokenizeRequest, Detokenized)
async def detokenize(request: ApiRequest[DetokenizeRequest]) -> Response:
    return await request.reply(request.with_model(request.body.model, request.body.detokenize))


@routes.add("/tokenizer_info", "Get the special tokens and the chat template", None, TokenizerInfo)
async def tokenizer_info(request: ApiRequest[RequestModel]) -> Response:
    return await request.reply(request.with_model(None, TokenizerInfo.of))
