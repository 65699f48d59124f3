"""Token events become text here, once, for every dialect."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from baton.api.text import Detokenizer, StopStrings
from baton.core.job import Score, Tokens

Finish = Literal["stop", "length", "tool_calls"]


class Scored(Struct, gc=False):
    token: int
    piece: bytes  # which may be part of a character
    logprob: float


class Position(Struct, gc=False):
    """A token of a choice, and the likeliest ones in its place."""

    chosen: Scored
    alternatives: list[Scored]
    offset: int  # of the character that it begins or continues, in the text as it was before a stop string cut it
    scored: bool = True  # a prompt's first token is not, as nothing predicts it


class CallDelta(Struct, gc=False):
    """A piece of a tool call. Calls come one after another, and only the first piece of each has `id` and `name`."""

    index: int  # among its choice's calls
    id: str | None
    name: str | None
    arguments: str  # the pieces join to JSON text


class Delta(Struct, gc=False):
    """What one event adds to one choice. Its text is empty while it might be part of a character or a stop string.

    Its reasoning comes before its text, and that before its calls.
    """

    index: int
    text: str
    finish: Finish | None = None
    positions: list[Position] | None = None  # if scores were asked for, one for each token, be it an end token
    tokens: Sequence[int] = ()  # of the answer, be it an end token
    hidden: list[bytes] | None = None  # as in Tokens
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()
    matched: str | int | None = None  # the stop string or the end token that finished it
    broken_call: bool = False  # it finishes with a call whose arguments are not JSON, or not all there


class Choice:
    def __init__(self, index: int, detokenizer: Detokenizer, stops: Sequence[str], offset: int) -> None:
        self.index = index
        self.tokens = 0  # up to its finish
        self.jumped_tokens = 0
        self.reasoning_tokens = 0
        self.finished = False
        self.earlier: list[Delta] = []  # to go before the Delta that `read` gave, if one could not keep the order
        self._detokenizer = detokenizer
        self._stops = StopStrings(stops)
        self._unstoppable = not stops
        self._characters = offset  # kept up only for scores

    def read(self, event: Tokens) -> Delta:
        tokens, scores = event.tokens, event.scores
        if self._unstoppable and scores is None and len(tokens) == 1 and not (event.finish or event.jumped):
            self.tokens += 1  # This is nearly every event, and a router's pace depends on it.
            return Delta(self.index, self._detokenizer.push(tokens[0]), None, None, tokens, event.hidden)
        stops = self._stops
        positions: list[Position] | None = None if scores is None else []
        end_token_at = len(tokens) - 1 if event.finish == "stop" else -1
        text = ""
        for at, token in enumerate(tokens):
            self.tokens += 1
            if scores and positions is not None:
                positions.append(self._position(token, scores[at], worded=at != end_token_at))
            if at != end_token_at:  # which counts, but has no text
                text += self._text_of(token)
                if stops.matched:
                    return self._delta(event, at + 1, text, positions)
        if event.finish or event.jumped:
            return self._delta(event, len(tokens), text, positions)
        return Delta(self.index, text, None, positions, tokens, event.hidden)

    def _text_of(self, token: int) -> str:
        if token in self._detokenizer.special:
            return self._stops.push_special(self._detokenizer.special[token])
        characters = self._detokenizer.push(token)
        self._characters += len(characters)
        return self._stops.push(characters)

    def _delta(self, event: Tokens, count: int, text: str, positions: list[Position] | None) -> Delta:
        """Of the event's first `count` tokens."""
        hidden = event.hidden and event.hidden[:count]
        delta = Delta(self.index, text, event.finish, positions, event.tokens[:count], hidden)
        self.jumped_tokens += min(event.jumped, count)  # they are the event's first
        if event.finish or self._stops.matched:
            self._finish(delta)
        return delta

    def _finish(self, delta: Delta) -> None:
        self.finished, stops = True, self._stops
        if not stops.matched:
            delta.text += stops.push(self._detokenizer.flush()) + stops.flush()
        if stops.matched:
            delta.finish, delta.matched = "stop", stops.matched
        elif delta.finish == "stop" and delta.tokens:
            delta.matched = delta.tokens[-1]

    def _position(self, token: int, score: Score, worded: bool) -> Position:
        spell = self._detokenizer.spell
        chosen = Scored(token, spell(token) if worded else b"", score.logprob)
        alternatives = [Scored(other, spell(other), logprob) for other, logprob in score.alternatives]
        return Position(chosen, alternatives, self._characters)
