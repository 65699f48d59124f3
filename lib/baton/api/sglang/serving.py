"""SGLang's routes /generate, /abort_request and /get_model_info."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from functools import partial

from msgspec import UNSET
from msgspec.json import encode
from starlette.responses import Response

from baton.api.errors import error_event, invalid
from baton.api.http.endpoint import ApiRequest, Endpoints
from baton.api.http.streaming import EventStream, json_response
from baton.api.input.sampling_options import RequestModel
from baton.api.model import ServedModel
from baton.api.output.choice import ChoiceDelta
from baton.api.sglang.aborts import AbortRegistry, abortable
from baton.api.sglang.outputs import ChoiceOutput, PromptOutput
from baton.api.sglang.protocol import AbortRequest, AbortResponse, GenerateRequest, GenerateResponse, ModelInfo
from baton.api.sglang.sessions import SessionTurn
from baton.utils.errors import RequestError

MAX_BUFFERED_BYTES = 128 << 20  # of one response. A stream buffers only its unfinished choices.

_aborts = AbortRegistry()
routes = Endpoints()

_Request = ApiRequest[GenerateRequest]


@routes.add(
    "/generate",
    "Generate from raw prompts",
    GenerateRequest,
    GenerateResponse | list[GenerateResponse],
    GenerateResponse,
)
async def generate(request: _Request) -> Response:
    if request.body.stream:
        return EventStream(_stream(request), error_event)
    return await request.reply(_full_response(request))


@routes.add("/abort_request", "Abort a /generate request", AbortRequest, AbortResponse)
async def abort_request(request: ApiRequest[AbortRequest]) -> Response:
    rid = None if request.body.abort_all else request.body.rid
    return json_response(AbortResponse(_aborts.abort(request.caller.storage_key(""), rid)))


@routes.add("/get_model_info", "Get the served model's name", None, ModelInfo)
async def get_model_info(request: ApiRequest[RequestModel]) -> Response:
    def describe(model: ServedModel) -> ModelInfo:
        return ModelInfo(model.card.name, model.card.name, "generate" in model.card.tasks)

    return await request.reply(request.with_model(None, describe))


async def _full_response(request: _Request) -> bytes:
    finished = {}
    async with aclosing(_progress(request)) as progress:
        async for step in progress:
            if step and step[0].finish:
                finished[step[0].index] = encode(step[1].response(request.arrived))
    choices = b",".join(finished.pop(index) for index in sorted(finished))
    return b"[%b]" % choices if request.body.has_several_choices else choices


async def _stream(request: _Request) -> AsyncGenerator[bytes, None]:
    indexed = request.body.has_several_choices
    async with aclosing(_progress(request)) as progress:
        async for step in progress:
            if step:
                yield b"data: %b\n\n" % encode(step[1].response(request.arrived, step[0].index if indexed else UNSET))
            else:
                yield b""  # the request is admitted, so the status line can be sent
    yield b"data: [DONE]\n\n"


async def _progress(request: _Request) -> AsyncGenerator[tuple[ChoiceDelta, ChoiceOutput] | None, None]:
    """Yield each delta with its choice's output so far. None means that the request is admitted."""
    body, rids, buffered = request.body, request.body.rids(request.id), 0
    with _rename_processor_errors(), _aborts.register(request.caller.storage_key(""), rids) as signals:
        turn = await SessionTurn.begin(request)
        output = await request.with_model(
            body.model, turn.create_output if turn else partial(body.create_output, request.id)
        )
        prompts = [
            PromptOutput(ids[0], item, state, signal, output.model.pieces, body.return_text_in_logprobs)
            for ids, item, state, signal in zip(rids, body.items, output.prompts, signals, strict=True)
        ]
        choices = dict(enumerate(ChoiceOutput(prompt) for prompt in prompts for _ in prompt.state.job.choices))
        sizes = dict.fromkeys(choices, 0)
        backend = abortable(request.backend, {prompt.state.job.id: prompt.abort for prompt in prompts})
        del prompts  # so that a prompt's logprobs are freed with its last choice
        async with aclosing(output.deltas(backend, request.arrived)) as deltas:
            async for delta in deltas:
                if delta is None:
                    yield None
                    continue
                choice = choices[delta.index]
                if delta.logprobs and not delta.tokens:
                    if not choice.prompt.has_logprobs:
                        await asyncio.to_thread(choice.prompt.add_logprobs, delta.logprobs)
                    continue
                choice.add(delta)
                buffered -= sizes[delta.index] - (size := choice.size)
                sizes[delta.index] = size
                if buffered > MAX_BUFFERED_BYTES:
                    raise invalid("sampling_params", f"the response is larger than {MAX_BUFFERED_BYTES >> 20} MiB")
                if turn and not signals[0].is_set:
                    await turn.record(delta, output, rids[0][0])
                yield delta, choice
                if delta.finish:
                    del choices[delta.index]
                    buffered -= size if body.stream else 0


@contextmanager
def _rename_processor_errors() -> Iterator[None]:
    """A worker rejects an unknown logit processor under the job's field name. Use the request's instead."""
    try:
        yield
    except RequestError as error:
        if error.param != "processor":
            raise
        raise invalid("custom_logit_processor", error.message.removeprefix("processor: ")) from None
