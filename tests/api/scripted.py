"""A Backend that follows a script, behind the real API on a loopback port."""

import asyncio
import contextlib
import functools

from prometheus_client import CollectorRegistry

from baton.api.app import create_app
from baton.api.http.auth import Authenticator
from baton.api.http.server import serve
from baton.api.model import ServedModel
from baton.api.openai.protocol import ChatRequest
from baton.config.settings import ApiSettings
from baton.protocol.job import Admitted, LogprobEntry, Output, PromptLogprobs, Tokens
from baton.protocol.model_card import ModelCard
from baton.utils.sockets import listen

NAME = "smollm"
END = 2
VOCAB = 49152
CONTEXT = 8192
SILENCE = object()  # a step that never ends


def card_of(folder, **fields):
    paths = [path for path in folder.rglob("*") if path.suffix in (".json", ".jinja", ".txt")]
    files = {path.relative_to(folder).as_posix(): path.read_bytes().decode() for path in paths}
    usual = {
        "name": NAME,
        "fingerprint": "abc",
        "context_tokens": CONTEXT,
        "vocab_size": VOCAB,
        "end_tokens": [END],
        "files": files,
    }
    return ModelCard(**usual | fields)


@functools.cache
def model_of(folder):
    return ServedModel(card_of(folder))


def chat_prompt(model, messages):
    return ChatRequest.model_validate({"messages": messages}).create_output("id", model).prompts[0].job.prompt


def logprob_of(token, alternatives):
    """A function of the token, so that a logprob on the wrong token shows. Tokens from 1000 on are likelier."""
    return LogprobEntry(-1 - token / 2**16, [(1000 + rank, -(rank + 1) / 32) for rank in range(alternatives)])


class ScriptedBackend:
    """Each step of `script(job)` is an event to yield, an error to raise, seconds to sleep, or SILENCE."""

    def __init__(self, model):
        self.served = model
        self.is_ready = True
        self.jobs = []
        self.arrivals = []
        self.yielded = 0
        self.closed = 0
        self.close_seconds = 0.001
        self.says("Hello there.")

    def says(self, text):
        """Answer as an engine would: the text's tokens, then the end token, within the job's limit."""
        tokens = [*self.served.encode_text(text), END]

        def script(job):
            yield Admitted(cached_tokens=0)
            if job.scored_from:
                event = PromptLogprobs([logprob_of(token, job.logprobs) for token in job.prompt[job.scored_from :]])
                job.record(event)
                yield event
            if not job.max_tokens:
                yield from (Tokens([], "length", choice) for choice in job.open_choices)
            for count, token in enumerate(tokens, 1):
                finish = "stop" if token in job.end_tokens else "length" if count == job.max_tokens else None
                for choice in job.open_choices:
                    scores = None if job.logprobs is None else [logprob_of(token, job.logprobs)]
                    yield Tokens([token], finish, choice, scores)

        self.script = script
        return tokens

    def follows(self, *steps):
        self.script = lambda job: steps

    def ready(self):
        return self.is_ready

    async def model(self, name=None, metadata_only=False):
        return self.served

    async def generate(self, job, arrival):
        self.jobs.append(job)
        self.arrivals.append(arrival.at)
        try:
            for step in self.script(job):
                if isinstance(step, Exception):
                    raise step
                if isinstance(step, Output):
                    self.yielded += 1
                    yield step
                else:
                    await (asyncio.Event().wait() if step is SILENCE else asyncio.sleep(step))
        finally:
            await asyncio.sleep(self.close_seconds)  # so `closed` counts only clean-ups that were allowed to wait
            self.closed += 1


def app_of(backend, token=None, registry=None, request_metrics=None, **settings):
    settings = ApiSettings(**settings)
    return create_app(
        backend,
        registry or CollectorRegistry(),
        settings,
        Authenticator(settings, token),
        request_metrics=request_metrics,
    )


@contextlib.asynccontextmanager
async def serving(app):
    """Yield the URL."""
    sock, stop = listen("127.0.0.1", 0), asyncio.Event()
    server = asyncio.create_task(serve(app, sock, stop))
    try:
        yield f"http://127.0.0.1:{sock.getsockname()[1]}"
    finally:
        stop.set()
        await server


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)
