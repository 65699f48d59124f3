"""Token events become text here, once, for every dialect."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from baton.api.output.detokenizer import Detokenizer, StopStringMatcher, TokenPieces
from baton.protocol.job import LogprobEntry, Tokens

Finish = Literal["stop", "length", "tool_calls"]


class DecodedLogprob(Struct, gc=False):
    token: int
    piece: bytes  # which may be part of a character
    logprob: float


class PositionLogprobs(Struct, gc=False):
    """A token of a choice, and the likeliest ones in its place."""

    chosen: DecodedLogprob
    alternatives: list[DecodedLogprob]
    offset: int  # of the character that it begins or continues, in the text as it was before a stop string cut it
    scored: bool = True  # a prompt's first token is not, as nothing predicts it


class ToolCallDelta(Struct, gc=False):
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
    positions: list[PositionLogprobs] | None = None  # if scores were asked for, one for each token, be it an end token
    tokens: Sequence[int] = ()  # of the answer, be it an end token
    hidden: list[bytes] | None = None  # as in Tokens
    reasoning: str = ""
    calls: Sequence[ToolCallDelta] = ()
    matched: str | int | None = None  # the stop string or the end token that finished it
    broken_call: bool = False  # it finishes with a call whose arguments are not JSON, or not all there


class ChoiceProcessor:
    def __init__(self, index: int, detokenizer: Detokenizer, stops: Sequence[str], offset: int) -> None:
        self.index = index
        self.tokens = 0  # up to its finish
        self.jumped_tokens = 0
        self.reasoning_tokens = 0
        self.finished = False
        self.earlier: list[Delta] = []  # to go before the Delta that `read` gave, if one could not keep the order
        self._detokenizer = detokenizer
        self._stops = StopStringMatcher(stops)
        self._unstoppable = not stops
        self._characters = offset  # kept up only for scores

    def read(self, event: Tokens) -> Delta:
        tokens, scores = event.tokens, event.scores
        if self._unstoppable and scores is None and len(tokens) == 1 and not (event.finish or event.jumped):
            self.tokens += 1  # This is nearly every event, and a router's pace depends on it.
            return Delta(self.index, self._detokenizer.push(tokens[0]), None, None, tokens, event.hidden)
        stops = self._stops
        positions: list[PositionLogprobs] | None = None if scores is None else []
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

    def _delta(self, event: Tokens, count: int, text: str, positions: list[PositionLogprobs] | None) -> Delta:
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

    def _position(self, token: int, score: LogprobEntry, worded: bool) -> PositionLogprobs:
        spell = self._detokenizer.spell
        chosen = DecodedLogprob(token, spell(token) if worded else b"", score.logprob)
        alternatives = [DecodedLogprob(other, spell(other), logprob) for other, logprob in score.alternatives]
        return PositionLogprobs(chosen, alternatives, self._characters)


# A choice's Deltas, joined into one.


class DeltaAccumulator:
    def __init__(self, index: int) -> None:
        self._tokens: list[int] = []
        self._whole = Delta(index, "", tokens=self._tokens)
        self._text, self._reasoning = bytearray(), bytearray()  # far smaller than lists of pieces
        self._calls: list[tuple[ToolCallDelta, bytearray]] = []

    def add(self, delta: Delta) -> None:
        whole = self._whole
        whole.finish, whole.matched = delta.finish, delta.matched
        self._tokens += delta.tokens
        self._text += delta.text.encode()
        if delta.reasoning:
            self._reasoning += delta.reasoning.encode()
        for call in delta.calls:
            if call.index == len(self._calls):
                self._calls.append((call, bytearray()))
            self._calls[call.index][1].extend(call.arguments.encode())
        if delta.positions is not None:
            whole.positions = whole.positions or []
            whole.positions += delta.positions
        if delta.hidden is not None:
            whole.hidden = whole.hidden or []
            whole.hidden += delta.hidden

    def whole(self) -> Delta:
        whole = self._whole
        whole.text, whole.reasoning = self._text.decode(), self._reasoning.decode()
        whole.calls = [
            ToolCallDelta(call.index, call.id, call.name, arguments.decode()) for call, arguments in self._calls
        ]
        return whole


# A prompt's tokens with their scores, for a reply that repeats the prompt.


def decode_prompt_logprobs(
    pieces: TokenPieces, prompt: list[int], text: str, scores: list[LogprobEntry]
) -> list[PositionLogprobs]:
    """`scores` are those of the prompt's last tokens. Offsets are into `text`, which may spell out special tokens."""
    detokenizer, offset, positions = Detokenizer(pieces, continues_text=False), 0, []
    unscored: list[LogprobEntry | None] = [None] * (len(prompt) - len(scores))
    for token, score in zip(prompt, [*unscored, *scores], strict=True):
        spell = detokenizer.spell
        chosen = DecodedLogprob(token, spell(token), score.logprob if score else 0.0)
        alternatives = (
            [DecodedLogprob(other, spell(other), logprob) for other, logprob in score.alternatives] if score else []
        )
        # A tokenizer that normalises text may make it longer.
        positions.append(PositionLogprobs(chosen, alternatives, min(offset, len(text)), scored=score is not None))
        offset += len(detokenizer.push(token))
        if not pieces[token] and text.startswith(name := pieces.label(token, b""), offset):
            offset += len(name)
            detokenizer = Detokenizer(pieces, continues_text=True)
    return positions
