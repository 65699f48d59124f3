"""SGLang's dialect: /generate, /abort_request and /get_model_info."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from functools import partial

from msgspec import UNSET, Struct
from msgspec.json import encode
from starlette.responses import Response

from baton.api.errors import error_event, invalid
from baton.api.http.endpoint import ApiRequest, Endpoint
from baton.api.http.streaming import EventStream, json_response
from baton.api.input.sampling_options import RequestModel
from baton.api.model import ServedModel
from baton.api.output.choice import Delta
from baton.api.sglang.aborts import Abortable, Switchboard
from baton.api.sglang.replies import Draft, Generation, Prompt
from baton.api.sglang.requests import AbortRequest, GenerateRequest
from baton.api.sglang.sessions import SESSION_ENDPOINTS, SessionTurn
from baton.utils.errors import RequestError

MAX_HELD_BYTES = 128 << 20  # of one request's reply. A stream holds only its unfinished choices.

_switchboard = Switchboard()

_Call = ApiRequest[GenerateRequest]


class Aborted(Struct):
    aborted: int  # prompts


class ModelInfo(Struct):
    model_path: str
    tokenizer_path: str
    is_generation: bool


async def _generate(call: _Call) -> Response:
    return EventStream(_events(call), error_event) if call.body.stream else await call.reply(_whole(call))


def _has_several_choices(body: GenerateRequest) -> bool:
    return body.is_batch or body.items[0].sampling_params.n > 1


async def _whole(call: _Call) -> bytes:
    finished = {}
    async with aclosing(_progress(call)) as progress:
        async for step in progress:
            if step and step[0].finish:
                finished[step[0].index] = encode(step[1].reply(call.arrived))
    choices = b",".join(finished.pop(index) for index in sorted(finished))
    return b"[%b]" % choices if _has_several_choices(call.body) else choices


async def _events(call: _Call) -> AsyncGenerator[bytes, None]:
    indexed = _has_several_choices(call.body)
    async with aclosing(_progress(call)) as progress:
        async for step in progress:
            if step:
                yield b"data: %b\n\n" % encode(step[1].reply(call.arrived, step[0].index if indexed else UNSET))
            else:
                yield b""  # admitted: the status line may go
    yield b"data: [DONE]\n\n"


async def _progress(call: _Call) -> AsyncGenerator[tuple[Delta, Draft] | None, None]:
    """Each Delta of an answer, with its choice so far. None says that the request is admitted."""
    body, rids, held = call.body, call.body.rids(call.id), 0
    with _in_the_clients_words(), _switchboard.connect(call.caller.storage_key(""), rids) as switches:
        turn = await SessionTurn.begin(call)
        answer = await call.with_model(body.model, turn.answer if turn else partial(body.answer, call.id))
        prompts = [
            Prompt(own[0], item, task, switch, answer.model.pieces, body.return_text_in_logprobs)
            for own, item, task, switch in zip(rids, body.items, answer.tasks, switches, strict=True)
        ]
        drafts = dict(enumerate(Draft(prompt) for prompt in prompts for _ in prompt.task.job.choices))
        sizes = dict.fromkeys(drafts, 0)
        backend = Abortable(call.backend, {prompt.task.job.id: prompt.switch for prompt in prompts})
        del prompts  # so that a prompt's scores go with its last choice
        async with aclosing(answer.deltas(backend, call.arrived)) as deltas:
            async for delta in deltas:
                if delta is None:
                    yield None
                    continue
                draft = drafts[delta.index]
                if delta.positions and not delta.tokens:
                    if not draft.prompt.scored:
                        await asyncio.to_thread(draft.prompt.score, delta.positions)
                    continue
                draft.add(delta)
                held -= sizes[delta.index] - (size := draft.size)
                sizes[delta.index] = size
                if held > MAX_HELD_BYTES:
                    raise invalid("sampling_params", f"the reply has outgrown {MAX_HELD_BYTES >> 20} MiB")
                if turn and not switches[0].thrown:
                    await turn.take(delta, answer, rids[0][0])
                yield delta, draft
                if delta.finish:
                    del drafts[delta.index]
                    held -= size if body.stream else 0


@contextmanager
def _in_the_clients_words() -> Iterator[None]:
    """Only a worker knows which processors there are, and it knows no dialect."""
    try:
        yield
    except RequestError as error:
        if error.param != "processor":
            raise
        raise invalid("custom_logit_processor", error.message.removeprefix("processor: ")) from None


async def _abort(call: ApiRequest[AbortRequest]) -> Response:
    found = _switchboard.abort(call.caller.storage_key(""), None if call.body.abort_all else call.body.rid)
    return json_response(Aborted(found))


async def _model_info(call: ApiRequest[RequestModel]) -> Response:
    def describe(model: ServedModel) -> ModelInfo:
        return ModelInfo(model.card.name, model.card.name, "generate" in model.card.tasks)

    return await call.reply(call.with_model(None, describe))


SGLANG_ENDPOINTS = [
    Endpoint(
        path="/generate",
        summary="Continue one prompt or several, as SGLang does",
        handle=_generate,
        body=GenerateRequest,
        reply=Generation | list[Generation],
        event=Generation,
    ),
    Endpoint(path="/abort_request", summary="End a /generate request", handle=_abort, body=AbortRequest, reply=Aborted),
    Endpoint(path="/get_model_info", summary="Name the served model", handle=_model_info, reply=ModelInfo),
    *SESSION_ENDPOINTS,
]
