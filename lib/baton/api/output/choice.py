"""Turns one choice's token events into deltas of text and logprobs, for every API."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, structs

from baton.api.output.detokenizer import Detokenizer, StopStringMatcher, TokenPieces
from baton.protocol.job import LogprobEntry, Tokens

Finish = Literal["stop", "length", "tool_calls"]


class DecodedLogprob(Struct, gc=False):
    token: int
    piece: bytes  # the token's bytes, which may be part of a character
    logprob: float


class PositionLogprobs(Struct, gc=False):
    """The logprob of one token, and the top logprobs at its position."""

    chosen: DecodedLogprob
    top: list[DecodedLogprob]
    offset: int  # of the character that the token starts or continues, before any stop string cuts the text
    has_logprob: bool = True  # False for a prompt's first token, which nothing predicts


class ToolCallDelta(Struct, gc=False):
    """A fragment of a tool call. Calls come one after another, and only a call's first delta has `id` and `name`."""

    index: int  # among its choice's calls
    id: str | None
    name: str | None
    arguments: str  # the fragments join to JSON text


class ChoiceDelta(Struct, gc=False):
    """What one event adds to one choice, in the order reasoning, text, tool calls.

    Text is held back while it might be part of a character or of a stop string.
    """

    index: int
    text: str
    finish: Finish | None = None
    logprobs: list[PositionLogprobs] | None = None  # if requested: one for each token, including an end token
    tokens: Sequence[int] = ()  # the new output tokens, including an end token
    hidden: list[bytes] | None = None  # hidden states, as in Tokens
    reasoning: str = ""
    calls: Sequence[ToolCallDelta] = ()
    matched: str | int | None = None  # the stop string or the end token that finished it
    broken_call: bool = False  # it ends with a tool call whose arguments are incomplete or not JSON


class ChoiceProcessor:
    def __init__(self, index: int, detokenizer: Detokenizer, stops: Sequence[str], offset: int) -> None:
        self.index = index
        self.output_tokens = 0  # up to the finish
        self.jumped_tokens = 0
        self.reasoning_tokens = 0
        self.finished = False
        self.pending: list[ChoiceDelta] = []  # to send before the delta from `read`, if one delta cannot keep the order
        self._detokenizer = detokenizer
        self._stops = StopStringMatcher(stops)
        self._no_stops = not stops
        self._offset = offset  # in characters; kept current only if logprobs are requested

    def read(self, event: Tokens) -> ChoiceDelta:
        tokens, entries = event.tokens, event.scores
        if self._no_stops and entries is None and len(tokens) == 1 and not (event.finish or event.jumped):
            self.output_tokens += 1  # the fast path, which a router's throughput depends on
            return ChoiceDelta(self.index, self._detokenizer.push(tokens[0]), None, None, tokens, event.hidden)
        stops = self._stops
        logprobs: list[PositionLogprobs] | None = None if entries is None else []
        end_token_at = len(tokens) - 1 if event.finish == "stop" else -1
        text = ""
        for at, token in enumerate(tokens):
            self.output_tokens += 1
            if entries and logprobs is not None:
                logprobs.append(self._position(token, entries[at], has_text=at != end_token_at))
            if at != end_token_at:  # an end token is counted, but has no text
                text += self._text_of(token)
                if stops.matched:
                    return self._delta(event, at + 1, text, logprobs)
        if event.finish or event.jumped:
            return self._delta(event, len(tokens), text, logprobs)
        return ChoiceDelta(self.index, text, None, logprobs, tokens, event.hidden)

    def _text_of(self, token: int) -> str:
        if token in self._detokenizer.special:
            return self._stops.push_special(self._detokenizer.special[token])
        characters = self._detokenizer.push(token)
        self._offset += len(characters)
        return self._stops.push(characters)

    def _delta(self, event: Tokens, count: int, text: str, logprobs: list[PositionLogprobs] | None) -> ChoiceDelta:
        """The delta of the event's first `count` tokens."""
        hidden = event.hidden and event.hidden[:count]
        delta = ChoiceDelta(self.index, text, event.finish, logprobs, event.tokens[:count], hidden)
        self.jumped_tokens += min(event.jumped, count)  # forced tokens come first in an event
        if event.finish or self._stops.matched:
            self._finish(delta)
        return delta

    def _finish(self, delta: ChoiceDelta) -> None:
        self.finished, stops = True, self._stops
        if not stops.matched:
            delta.text += stops.push(self._detokenizer.flush()) + stops.flush()
        if stops.matched:
            delta.finish, delta.matched = "stop", stops.matched
        elif delta.finish == "stop" and delta.tokens:
            delta.matched = delta.tokens[-1]

    def _position(self, token: int, entry: LogprobEntry, has_text: bool) -> PositionLogprobs:
        piece_of = self._detokenizer.piece_of
        chosen = DecodedLogprob(token, piece_of(token) if has_text else b"", entry.logprob)
        top = [DecodedLogprob(other, piece_of(other), logprob) for other, logprob in entry.alternatives]
        return PositionLogprobs(chosen, top, self._offset)


class DeltaAccumulator:
    """Joins a choice's deltas into one."""

    def __init__(self, index: int) -> None:
        self._tokens: list[int] = []
        self._result = ChoiceDelta(index, "", tokens=self._tokens)
        self._text, self._reasoning = bytearray(), bytearray()  # far smaller than lists of strings
        self._calls: list[tuple[ToolCallDelta, bytearray]] = []

    def add(self, delta: ChoiceDelta) -> None:
        result = self._result
        result.finish, result.matched = delta.finish, delta.matched
        self._tokens += delta.tokens
        self._text += delta.text.encode()
        if delta.reasoning:
            self._reasoning += delta.reasoning.encode()
        for call in delta.calls:
            if call.index == len(self._calls):
                self._calls.append((call, bytearray()))
            self._calls[call.index][1].extend(call.arguments.encode())
        if delta.logprobs is not None:
            result.logprobs = result.logprobs or []
            result.logprobs += delta.logprobs
        if delta.hidden is not None:
            result.hidden = result.hidden or []
            result.hidden += delta.hidden

    def result(self) -> ChoiceDelta:
        result = self._result
        result.text, result.reasoning = self._text.decode(), self._reasoning.decode()
        result.calls = [structs.replace(call, arguments=arguments.decode()) for call, arguments in self._calls]
        return result


def decode_prompt_logprobs(
    pieces: TokenPieces, prompt: list[int], text: str, entries: list[LogprobEntry]
) -> list[PositionLogprobs]:
    """`entries` belong to the prompt's last tokens. Offsets are into `text`, which may spell out special tokens."""
    detokenizer, offset, logprobs = Detokenizer(pieces, continues_text=False), 0, []
    missing: list[LogprobEntry | None] = [None] * (len(prompt) - len(entries))
    for token, entry in zip(prompt, [*missing, *entries], strict=True):
        piece_of = detokenizer.piece_of
        chosen = DecodedLogprob(token, piece_of(token), entry.logprob if entry else 0.0)
        top = [DecodedLogprob(it, piece_of(it), logprob) for it, logprob in entry.alternatives] if entry else []
        # A tokenizer that normalizes text may make it longer.
        logprobs.append(PositionLogprobs(chosen, top, min(offset, len(text)), has_logprob=entry is not None))
        offset += len(detokenizer.push(token))
        if not pieces[token] and text.startswith(name := pieces.label(token, b""), offset):
            offset += len(name)
            detokenizer = Detokenizer(pieces, continues_text=True)
    return logprobs
