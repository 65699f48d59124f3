"""Token events become text here, once, for every dialect."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from baton.api.text import Detokenizer, StopStrings
from baton.core.job import Score, Tokens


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


class Delta(Struct, gc=False):
    """What one event adds to one choice. Its text is empty while it might be part of a character or a stop string."""

    index: int
    text: str
    finish: Literal["stop", "length"] | None = None
    positions: list[Position] | None = None  # if scores were asked for, one for each token, be it an end token


class Choice:
    def __init__(self, index: int, detokenizer: Detokenizer, stops: Sequence[str], offset: int) -> None:
        self.index = index
        self.tokens = 0  # up to its finish
        self.finished = False
        self._detokenizer = detokenizer
        self._stops = StopStrings(stops)
        self._characters = offset

    def read(self, event: Tokens) -> Delta:
        tokens, scores, finish, stops = event.tokens, event.scores, event.finish, self._stops
        positions: list[Position] | None = None if scores is None else []
        end_token_at = len(tokens) - 1 if finish == "stop" else -1
        text = ""
        for at, token in enumerate(tokens):
            self.tokens += 1
            if scores and positions is not None:
                positions.append(self._position(token, scores[at], worded=at != end_token_at))
            if at != end_token_at:  # which counts, but has no text
                characters = self._detokenizer.push(token)
                self._characters += len(characters)
                text += stops.push(characters)
                if stops.matched:
                    break
        if finish and not stops.matched:
            text += stops.push(self._detokenizer.flush()) + stops.flush()
        if stops.matched:
            finish = "stop"
        self.finished = finish is not None
        return Delta(self.index, text, finish, positions)

    def _position(self, token: int, score: Score, worded: bool) -> Position:
        spell = self._detokenizer.spell
        chosen = Scored(token, spell(token) if worded else b"", score.logprob)
        alternatives = [Scored(other, spell(other), logprob) for other, logprob in score.alternatives]
        return Position(chosen, alternatives, self._characters)
