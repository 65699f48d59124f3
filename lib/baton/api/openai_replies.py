"""A choice in OpenAI's words, for each of the two completion routes."""

from typing import Any

from baton.api.answer import Answer
from baton.api.choice import Delta, Position, Scored
from baton.api.text import Pieces

Json = dict[str, Any]


class CompletionReplies:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces

    def whole(self, choice: Delta) -> Json:
        logprobs = None if choice.positions is None else self._logprobs(choice.positions)
        return {"index": choice.index, "text": choice.text, "logprobs": logprobs, "finish_reason": choice.finish}

    def chunk(self, delta: Delta, first: bool) -> Json:
        return self.whole(delta)

    def _logprobs(self, positions: list[Position]) -> Json:
        return {
            "tokens": [self._pieces.label(each.chosen.token, each.chosen.piece) for each in positions],
            "token_logprobs": [each.chosen.logprob for each in positions],
            "top_logprobs": [self._top(each) for each in positions],
            "text_offset": [each.offset for each in positions],
        }

    def _top(self, position: Position) -> dict[str, float]:
        top: dict[str, float] = {}
        for each in (*position.alternatives, position.chosen):
            top.setdefault(self._pieces.label(each.token, each.piece), each.logprob)  # two tokens may read alike
        return top


class ChatReplies:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces

    def whole(self, choice: Delta) -> Json:
        return self._choice(choice, "message", {"role": "assistant", "content": choice.text, "refusal": None})

    def chunk(self, delta: Delta, first: bool) -> Json:
        # The role rides with the first token: a chunk of its own would pass for that token with whoever times it.
        return self._choice(delta, "delta", ({"role": "assistant"} if first else {}) | {"content": delta.text})

    def _choice(self, delta: Delta, field: str, message: Json) -> Json:
        logprobs = None if delta.positions is None else self._logprobs(delta.positions)
        return {"index": delta.index, field: message, "logprobs": logprobs, "finish_reason": delta.finish}

    def _logprobs(self, positions: list[Position]) -> Json:
        content = [
            self._entry(each.chosen) | {"top_logprobs": list(map(self._entry, each.alternatives))} for each in positions
        ]
        return {"content": content, "refusal": None}

    def _entry(self, scored: Scored) -> Json:
        label = self._pieces.label(scored.token, scored.piece)
        return {"token": label, "logprob": scored.logprob, "bytes": list(scored.piece)}


Replies = CompletionReplies | ChatReplies


def usage(answer: Answer) -> Json:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.completion_tokens,
        "total_tokens": answer.prompt_tokens + answer.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
    }
