"""A session is token history. Its KV is found as any prefix is, so it is tied to no worker."""

from dataclasses import dataclass

from msgspec import Struct

from baton.api.errors import invalid
from baton.api.sglang.requests import SessionParams

SESSION_VERSION = 1
MAX_TURNS = 256  # the latest, which can be named


class Turn(Struct):
    rid: str
    request: str  # the server's own id
    start: int  # these three are positions in the history
    answer: int
    end: int


class History(Struct):
    version: int = SESSION_VERSION
    tokenizer: str = ""  # a digest
    tokens: list[int] = []
    turns: list[Turn] = []

    def before(self, params: SessionParams, request: str | None) -> "History":
        """The part that a turn builds on. A request that is asked again replaces its own turn."""
        turns, length = self.turns, len(self.tokens)
        if turns and turns[-1].request == request:
            return self._first(turns[-1].start, turns[:-1])
        if params.rid:
            named = [number for number, turn in enumerate(turns) if turn.rid == params.rid]
            if not named:
                raise invalid("session_params.rid", f"it names none of the session's last {MAX_TURNS} turns")
            turns = turns[: named[-1] + 1]
            length = turns[-1].end
        elif params.replace:
            turns, length = [], 0
        if params.drop_previous_output and turns:
            length = min(length, turns[-1].answer)
        return self._first(len(range(length)[: params.offset or None]), turns)

    def _first(self, length: int, turns: list[Turn]) -> "History":
        cut = [Turn(t.rid, t.request, *(min(at, length) for at in (t.start, t.answer, t.end))) for t in turns]
        return History(tokenizer=self.tokenizer, tokens=self.tokens[:length], turns=cut)


@dataclass(frozen=True)
class Exchange:
    rid: str
    request: str
    tokenizer: str
    prompt: list[int]  # with the history
    answer: list[int]

    def after(self, earlier: History) -> History:
        tokens = self.prompt + self.answer
        turn = Turn(self.rid, self.request, len(earlier.tokens), len(self.prompt), len(tokens))
        return History(tokenizer=self.tokenizer, tokens=tokens, turns=[*earlier.turns, turn][-MAX_TURNS:])
