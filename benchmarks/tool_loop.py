"""Whether a trained model completes tool loops under `tool_choice: auto`, through the openai client and `baton serve`.

Each question needs one or more calls, whose results the model cannot guess. A loop is complete if the model makes just
those calls and its answer has each result. Each runs whole and streamed. The exit status is 1 if any is not complete.
"""

import argparse
import asyncio
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import openai

from benchmarks.harness import servers

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TEMPLATE = Path(__file__).parents[1] / "examples/smollm2-tools.jinja"
MAX_TURNS = 3
MAX_TOKENS = 128


def _tool(name: str, description: str, parameter: str, kind: str) -> Any:
    parameters = {"type": "object", "properties": {parameter: {"type": kind}}, "required": [parameter]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    _tool("get_temperature", "Get the current temperature in a city.", "city", "string"),
    _tool("get_order_status", "Look up an order by its number.", "order_number", "integer"),
]


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    result: dict[str, Any]
    fact: str  # of the result, which the answer must have


def _temperature(city: str, celsius: int) -> Call:
    return Call("get_temperature", {"city": city}, {"city": city, "celsius": celsius}, str(celsius))


QUESTIONS = {
    "How warm is it in Lisbon right now?": [_temperature("Lisbon", 23)],
    "Where is my order 4711?": [
        Call("get_order_status", {"order_number": 4711}, {"status": "in transit", "location": "Leipzig"}, "Leipzig")
    ],
    "What is the temperature in Oslo and in Cairo?": [_temperature("Oslo", 7), _temperature("Cairo", 34)],
}


async def completes(client: openai.AsyncOpenAI, model: str, question: str, stream: bool) -> bool:
    needed = QUESTIONS[question]
    made: list[Call] = []
    messages: list[Any] = [{"role": "user", "content": question}]
    print(f"user: {question}")
    for _ in range(MAX_TURNS):
        fields: Any = {"model": model, "messages": messages, "tools": TOOLS, "tool_choice": "auto"}
        fields |= {"temperature": 0, "max_tokens": MAX_TOKENS}
        if stream:
            async with client.chat.completions.stream(**fields) as events:
                choice: Any = (await events.until_done()).current_completion_snapshot.choices[0]
        else:
            choice = (await client.chat.completions.create(**fields)).choices[0]
        if choice.finish_reason != "tool_calls":
            print(f"assistant: {choice.message.content}")
            has_facts = all(call.fact in (choice.message.content or "") for call in needed)
            return choice.finish_reason == "stop" and made == needed and has_facts
        messages.append(choice.message)
        for asked in choice.message.tool_calls:
            name, arguments = asked.function.name, json.loads(asked.function.arguments)
            print(f"call: {name} {arguments}")
            if not (call := next((it for it in needed if (it.name, it.arguments) == (name, arguments)), None)):
                return False
            made.append(call)
            messages.append({"role": "tool", "tool_call_id": asked.id, "content": json.dumps(call.result)})
    return False


async def run(model: str) -> int:
    """Return how many loops were not complete."""
    settings = {"chat_template": TEMPLATE} if model == MODEL else {}
    async with servers.serve(model, kv_cache_tokens=2048, **settings) as server:
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=f"{server.client.url}/v1", api_key="unused", http_client=direct
        ) as client:
            name = (await client.models.list()).data[0].id
            results = [await completes(client, name, each, stream) for each in QUESTIONS for stream in (False, True)]
    print(f"{sum(results)} of {len(results)} loops were complete.")
    return results.count(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help=f"default: {MODEL}, with {TEMPLATE.name}")
    sys.exit(bool(asyncio.run(run(parser.parse_args().model))))


if __name__ == "__main__":
    main()
