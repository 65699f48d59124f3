"""A chat choice, whose text is parsed into reasoning, content and tool calls."""

import hashlib
import string
from collections.abc import Sequence

from msgspec import msgpack

from baton.api.output.choice import ChoiceDelta, ChoiceProcessor, PositionLogprobs, ToolCallDelta
from baton.api.output.detokenizer import Detokenizer, StopStringMatcher
from baton.api.output.parsers.base import ChatParserConfig, PartKind
from baton.api.output.parsers.chat_parser import ChatParser
from baton.api.output.parsers.harmony import HarmonyParser
from baton.api.output.parsers.syntax import kimi_id
from baton.protocol.job import Job, Tokens

_ALPHANUMERIC = string.ascii_letters + string.digits
_MISTRAL_ID_LENGTH = 9


class ChatChoiceProcessor(ChoiceProcessor):
    """Stop strings match the content, not reasoning or tool calls.

    The content has no markers or special tokens, so a stop string that contains one is matched on the raw output.
    """

    def __init__(
        self, index: int, detokenizer: Detokenizer, stops: Sequence[str], config: ChatParserConfig, job: Job
    ) -> None:
        hidden = [*config.markers(), *detokenizer.special.values()] if stops else []
        raw_stops = [stop for stop in stops if any(name in stop for name in hidden)]
        super().__init__(index, detokenizer, raw_stops, 0)
        self._text_stops = StopStringMatcher([stop for stop in stops if stop not in raw_stops])
        self._has_text_stops = len(raw_stops) < len(stops)
        self._parser = (HarmonyParser if config.sentinels.format.is_harmony else ChatParser)(config)
        self._parts: list[tuple[PartKind, str]] = []  # the parser's output, up to a stop string
        self._sentinels, self._markers = config.sentinels.of_token, config.sentinels.markers
        self._job = job
        self._calls = 0

    def read(self, event: Tokens) -> ChoiceDelta:
        parser, tokens = self._parser, event.tokens
        if len(tokens) != 1 or event.finish or tokens[0] in self._sentinels:
            delta = self._read_each(event)
        else:  # the fast path: nearly every event takes it, and it costs little more than a plain choice
            delta = ChoiceProcessor.read(self, event)
            if not delta.finish and parser.is_passthrough(delta.text):
                if parser.is_reasoning:
                    delta.text, delta.reasoning, self.reasoning_tokens = "", delta.text, self.output_tokens
                    return delta
                if self._has_text_stops:
                    delta.text = self._text_stops.push(delta.text)
                    if self._text_stops.matched:
                        self._end(delta)
                return delta
            self._push(delta.text)
        if delta.finish and not parser.done:
            parser.flush()
            self._take_parts()
        ends = delta.finish or parser.done or self._text_stops.matched
        if ends:
            self._parts.append(("text", self._text_stops.flush()))
        self._fill(delta)
        if ends:
            self._end(delta)
        return delta

    def _end(self, delta: ChoiceDelta) -> None:
        """A broken tool call always finishes with `length`, because clients run the calls after any other reason."""
        self.finished = True
        if matched := self._text_stops.matched:
            delta.finish, delta.matched = "stop", matched
        elif self._parser.broken_call:
            delta.finish, delta.matched, delta.broken_call = "length", None, True
        elif self._parser.done:
            delta.finish, delta.matched = "stop", None
        if delta.finish == "stop" and self._calls:
            delta.finish = "tool_calls"

    def _read_each(self, event: Tokens) -> ChoiceDelta:
        entries, before = event.scores, self.output_tokens
        logprobs: list[PositionLogprobs] | None = None if entries is None else []
        end_token_at = len(event.tokens) - 1 if event.finish == "stop" else -1
        for at, token in enumerate(event.tokens):
            self.output_tokens += 1
            if entries and logprobs is not None:
                logprobs.append(self._position(token, entries[at], has_text=at != end_token_at))
            if at != end_token_at:
                self._push(self._text_with_sentinels(token))
                if self._stops.matched or self._text_stops.matched or self._parser.done:
                    break
        delta = self._delta(event, self.output_tokens - before, "", logprobs)
        self._parser.push(delta.text)  # what was held back, if this is the end
        self._take_parts()
        return delta

    def _text_with_sentinels(self, token: int) -> str:
        if not (sentinel := self._sentinels.get(token)):
            return self._text_of(token)
        characters = self._detokenizer.push(token)
        self._offset += len(characters)
        text = self._stops.push(characters.removesuffix(self._detokenizer.piece_of(token).decode()))  # half a character
        return text if self._stops.matched else text + self._stops.push_as(self._markers[ord(sentinel)], sentinel)

    def _push(self, text: str) -> None:
        was_reasoning = self._parser.is_reasoning
        self._parser.push(text)
        if was_reasoning or self._parser.is_reasoning or any(kind == "reasoning" for kind, _ in self._parser.parts):
            self.reasoning_tokens = self.output_tokens
        self._take_parts()

    def _take_parts(self) -> None:
        stops = self._text_stops
        for kind, text in self._parser.parts:
            if stops.matched:
                break
            if kind == "call":  # the text before it must go out first, so no stop string reaches across a call
                self._parts.append(("text", stops.flush()))
            self._parts.append((kind, stops.push(text) if kind == "text" else text))
        self._parser.parts.clear()

    def _fill(self, delta: ChoiceDelta) -> None:
        delta.text = ""
        calls: list[ToolCallDelta] = []
        for kind, text in self._parts:
            # A delta's order is reasoning, text, calls. What comes out of that order starts another delta.
            if text and ((kind == "text" and calls) or (kind == "reasoning" and (calls or delta.text))):
                self.pending.append(ChoiceDelta(self.index, delta.text, reasoning=delta.reasoning, calls=calls))
                delta.text, delta.reasoning, calls = "", "", []
            if kind == "reasoning":
                delta.reasoning += text
            elif kind == "text":
                delta.text += text
            elif kind == "call":
                calls.append(ToolCallDelta(self._calls, self._call_id(text), text, ""))
                self._calls += 1
            elif calls:
                calls[-1].arguments += text
            else:
                calls.append(ToolCallDelta(self._calls - 1, None, None, text))
        self._parts.clear()
        delta.calls = calls

    def _call_id(self, name: str) -> str:
        """Like the call itself, the id depends only on the prompt and the seed, and not on the servers."""
        job, config = self._job, self._parser.config
        style = syntax.ids if (syntax := config.sentinels.format.calls) else "openai"
        if style == "kimi":
            return kimi_id(name, config.first_call + self._calls)
        digest = hashlib.sha256(msgpack.encode([job.prompt, job.sampling.seed, self.index, self._calls])).digest()
        if style == "mistral":
            return "".join(_ALPHANUMERIC[byte % len(_ALPHANUMERIC)] for byte in digest[:_MISTRAL_ID_LENGTH])
        return f"call_{digest.hex()[:24]}"
