"""A choice whose text is split into reasoning, an answer and calls."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import msgpack

from baton.api.chat.formats import Reasoning
from baton.api.chat.splitter import Signs, Splitter
from baton.api.choice import CallDelta, Choice, Delta, Position
from baton.api.text import Detokenizer
from baton.core.job import Job, Tokens


@dataclass(frozen=True)
class Turn:
    """What to look for in a job's choices."""

    signs: Signs
    reasoning: Reasoning
    names: frozenset[str]  # of the tools that may be called
    parallel: bool


class TurnChoice(Choice):
    def __init__(self, index: int, detokenizer: Detokenizer, stops: Sequence[str], turn: Turn, job: Job) -> None:
        super().__init__(index, detokenizer, stops, 0)
        self._splitter = Splitter(turn.signs, turn.reasoning, turn.names, turn.parallel)
        self._signs = turn.signs.of_token
        self._job = job
        self._calls = 0

    def read(self, event: Tokens) -> Delta:
        splitter, tokens = self._splitter, event.tokens
        if len(tokens) != 1 or event.finish or tokens[0] in self._signs:
            delta = self._read_each(event)
        else:  # nearly every event, so it costs little more than a plain choice's
            delta = Choice.read(self, event)
            if not delta.finish and splitter.passes(delta.text):
                if splitter.is_reasoning:
                    delta.text, delta.reasoning, self.reasoning_tokens = "", delta.text, self.tokens
                return delta
            self._push(delta.text)
        if splitter.done:
            self.finished, delta.finish, delta.matched = True, "tool_calls", None
        elif delta.finish:
            splitter.flush()
            if delta.finish == "stop" and splitter.calls and not splitter.in_call:
                delta.finish = "tool_calls"
        self._word(delta)
        return delta

    def _read_each(self, event: Tokens) -> Delta:
        scores, before = event.scores, self.tokens
        positions: list[Position] | None = None if scores is None else []
        end_token_at = len(event.tokens) - 1 if event.finish == "stop" else -1
        for at, token in enumerate(event.tokens):
            self.tokens += 1
            if scores and positions is not None:
                positions.append(self._position(token, scores[at], worded=at != end_token_at))
            if at != end_token_at:
                self._push(self._text_of(token))
                if self._stops.matched or self._splitter.done:
                    break
        delta = self._delta(event, self.tokens - before, "", positions)
        self._splitter.push(delta.text)  # what was held back, if this is the end
        return delta

    def _text_of(self, token: int) -> str:
        characters = self._detokenizer.push(token)
        self._characters += len(characters)
        text = self._stops.push(characters)
        if token not in self._signs or self._stops.matched:
            return text
        return (text + self._stops.flush()).removesuffix(self._detokenizer.spell(token).decode()) + self._signs[token]

    def _push(self, text: str) -> None:
        was_reasoning = self._splitter.is_reasoning
        self._splitter.push(text)
        if was_reasoning or self._splitter.is_reasoning:
            self.reasoning_tokens = self.tokens

    def _word(self, delta: Delta) -> None:
        delta.text = ""
        calls: list[CallDelta] = []
        for kind, text in self._splitter.parts:
            if kind == "reasoning":
                delta.reasoning += text
            elif kind == "text":
                if calls:  # which a Delta would put after this text
                    self.earlier.append(Delta(self.index, delta.text, reasoning=delta.reasoning, calls=calls))
                    delta.text, delta.reasoning, calls = "", "", []
                delta.text += text
            elif kind == "call":
                calls.append(CallDelta(self._calls, self._call_id(), text, ""))
                self._calls += 1
            elif calls:
                calls[-1].arguments += text
            else:
                calls.append(CallDelta(self._calls - 1, None, None, text))
        self._splitter.parts.clear()
        delta.calls = calls

    def _call_id(self) -> str:
        """Like the call itself, it follows from the prompt and the seed, whichever servers took part."""
        job = self._job
        origin = msgpack.encode([job.prompt, job.sampling.seed, self.index, self._calls])
        return f"call_{hashlib.sha256(origin).hexdigest()[:24]}"
