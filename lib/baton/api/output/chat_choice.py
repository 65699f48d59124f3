"""A choice whose text is split into reasoning, an answer and calls."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import msgpack

from baton.api.output.choice import ChoiceProcessor, Delta, PositionLogprobs, ToolCallDelta
from baton.api.output.detokenizer import Detokenizer, StopStringMatcher
from baton.api.output.parsers.chat_parser import ChatParser, Kind, MarkerSentinels
from baton.api.output.parsers.formats import END_THINK, THINK, Reasoning
from baton.protocol.job import Job, Tokens


@dataclass(frozen=True)
class ChatParserConfig:
    """What to look for in a job's choices."""

    signs: MarkerSentinels
    reasoning: Reasoning
    names: frozenset[str]  # of the tools that may be called
    parallel: bool
    constrained: bool = False  # the answer's text must match a constraint

    def markers(self) -> list[str]:
        """Those that are taken out of the text."""
        syntax = self.signs.form.calls if self.names else None
        calls = [] if not syntax else [syntax.opener] if syntax.bare else [syntax.opener, syntax.closer]
        return calls if self.reasoning == "impossible" else [*calls, THINK, END_THINK]


class ChatChoiceProcessor(ChoiceProcessor):
    """Stop strings match the answer's text, and not reasoning or calls.

    That text has no markers and no special tokens. So a stop string that holds one matches all that the model writes.
    """

    def __init__(
        self, index: int, detokenizer: Detokenizer, stops: Sequence[str], turn: ChatParserConfig, job: Job
    ) -> None:
        unseen = [*turn.markers(), *detokenizer.special.values()] if stops else []
        raw_stops = [stop for stop in stops if any(name in stop for name in unseen)]
        super().__init__(index, detokenizer, raw_stops, 0)
        self._text_stops = StopStringMatcher([stop for stop in stops if stop not in raw_stops])
        self._has_text_stops = len(raw_stops) < len(stops)
        self._splitter = ChatParser(turn.signs, turn.reasoning, turn.names, turn.parallel)
        self._parts: list[tuple[Kind, str]] = []  # the splitter's, up to a stop string
        self._signs, self._spellings = turn.signs.of_token, turn.signs.spellings
        self._job = job
        self._calls = 0

    def read(self, event: Tokens) -> Delta:
        splitter, tokens = self._splitter, event.tokens
        if len(tokens) != 1 or event.finish or tokens[0] in self._signs:
            delta = self._read_each(event)
        else:  # nearly every event, so it costs little more than a plain choice's
            delta = ChoiceProcessor.read(self, event)
            if not delta.finish and splitter.passes(delta.text):
                if splitter.is_reasoning:
                    delta.text, delta.reasoning, self.reasoning_tokens = "", delta.text, self.tokens
                    return delta
                if self._has_text_stops:
                    delta.text = self._text_stops.push(delta.text)
                    if self._text_stops.matched:
                        self._end(delta)
                return delta
            self._push(delta.text)
        if delta.finish and not splitter.done:
            splitter.flush()
            self._take_parts()
        ends = delta.finish or splitter.done or self._text_stops.matched
        if ends:
            self._parts.append(("text", self._text_stops.flush()))
        self._word(delta)
        if ends:
            self._end(delta)
        return delta

    def _end(self, delta: Delta) -> None:
        """A broken call finishes with `length` whatever broke it, as clients run the calls of any other finish."""
        self.finished = True
        if matched := self._text_stops.matched:
            delta.finish, delta.matched = "stop", matched
        elif self._splitter.broken_call:
            delta.finish, delta.matched, delta.broken_call = "length", None, True
        elif self._splitter.done:
            delta.finish, delta.matched = "stop", None
        if delta.finish == "stop" and self._calls:
            delta.finish = "tool_calls"

    def _read_each(self, event: Tokens) -> Delta:
        scores, before = event.scores, self.tokens
        positions: list[PositionLogprobs] | None = None if scores is None else []
        end_token_at = len(event.tokens) - 1 if event.finish == "stop" else -1
        for at, token in enumerate(event.tokens):
            self.tokens += 1
            if scores and positions is not None:
                positions.append(self._position(token, scores[at], worded=at != end_token_at))
            if at != end_token_at:
                self._push(self._signed_text_of(token))
                if self._stops.matched or self._text_stops.matched or self._splitter.done:
                    break
        delta = self._delta(event, self.tokens - before, "", positions)
        self._splitter.push(delta.text)  # what was held back, if this is the end
        self._take_parts()
        return delta

    def _signed_text_of(self, token: int) -> str:
        if not (sign := self._signs.get(token)):
            return self._text_of(token)
        characters = self._detokenizer.push(token)
        self._characters += len(characters)
        text = self._stops.push(characters.removesuffix(self._detokenizer.spell(token).decode()))  # half a character
        return text if self._stops.matched else text + self._stops.push_as(self._spellings[ord(sign)], sign)

    def _push(self, text: str) -> None:
        was_reasoning = self._splitter.is_reasoning
        self._splitter.push(text)
        if was_reasoning or self._splitter.is_reasoning:
            self.reasoning_tokens = self.tokens
        self._take_parts()

    def _take_parts(self) -> None:
        stops = self._text_stops
        for kind, text in self._splitter.parts:
            if stops.matched:
                break
            if kind == "call":  # the text before it must go out first, so no stop string reaches across a call
                self._parts.append(("text", stops.flush()))
            self._parts.append((kind, stops.push(text) if kind == "text" else text))
        self._splitter.parts.clear()

    def _word(self, delta: Delta) -> None:
        delta.text = ""
        calls: list[ToolCallDelta] = []
        for kind, text in self._parts:
            if kind == "reasoning":
                delta.reasoning += text
            elif kind == "text":
                if calls and text:  # which a Delta would put after this text
                    self.earlier.append(Delta(self.index, delta.text, reasoning=delta.reasoning, calls=calls))
                    delta.text, delta.reasoning, calls = "", "", []
                delta.text += text
            elif kind == "call":
                calls.append(ToolCallDelta(self._calls, self._call_id(), text, ""))
                self._calls += 1
            elif calls:
                calls[-1].arguments += text
            else:
                calls.append(ToolCallDelta(self._calls - 1, None, None, text))
        self._parts.clear()
        delta.calls = calls

    def _call_id(self) -> str:
        """Like the call itself, it follows from the prompt and the seed, whichever servers took part."""
        job = self._job
        origin = msgpack.encode([job.prompt, job.sampling.seed, self.index, self._calls])
        return f"call_{hashlib.sha256(origin).hexdigest()[:24]}"
