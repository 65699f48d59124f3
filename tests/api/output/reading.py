"""Passes a model's output through a chat request's own processor, with no server and no event loop."""

import json

from baton.api.openai.protocol import ChatRequest
from baton.api.output.choice import DeltaAccumulator
from baton.protocol.job import Tokens
from tests.api.families import TOOLS
from tests.api.scripted import END
from tests.api.turns import HI


def output_for(model, **fields):
    usual = {"messages": HI, "tools": TOOLS, "seed": 1, "enable_thinking": True}
    return ChatRequest.model_validate(usual | fields).create_output("id", model)


def deltas_of(output, chunks, finish="stop"):
    (processor,) = output._create_choices(0)
    for number, chunk in enumerate(chunks, 1):
        delta = processor.read(Tokens(chunk, finish if number == len(chunks) else None))
        while processor.pending:
            yield processor.pending.pop(0)
        yield delta
        if delta.finish:
            return


def joined(deltas):
    choice = DeltaAccumulator(0)
    for delta in deltas:
        choice.add(delta)
    return choice.result()


def read(model, written, finish="stop", **fields):
    """`written` is chunks of tokens, or a text, which comes token by token with an end token after it."""
    chunks = [[token] for token in [*model.encode_text(written), END]] if isinstance(written, str) else written
    return joined(deltas_of(output_for(model, **fields), chunks, finish))


def outcome(choice):
    return choice.reasoning, choice.text, [(it.name, json.loads(it.arguments)) for it in choice.calls], choice.finish
