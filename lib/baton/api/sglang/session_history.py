"""A session's stored token history. The prefix cache finds its KV, so a session is not tied to a worker."""

from msgspec import Struct

from baton.api.errors import invalid
from baton.api.sglang.protocol import SessionParams

SESSION_VERSION = 1
MAX_TURNS = 256  # how many of the latest turns a client can name


class Turn(Struct):
    rid: str
    request: str  # the server's request id
    start: int  # `start`, `answer` and `end` are token positions in the history
    answer: int
    end: int


class History(Struct):
    version: int = SESSION_VERSION
    tokenizer: str = ""  # a digest
    tokens: list[int] = []
    turns: list[Turn] = []

    def before(self, params: SessionParams, request: str | None) -> "History":
        """The part of the history that a new turn continues. A retried request replaces its own turn."""
        turns, length = self.turns, len(self.tokens)
        if turns and turns[-1].request == request:
            return self._truncated(turns[-1].start, turns[:-1])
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
        return self._truncated(len(range(length)[: params.offset or None]), turns)

    def with_turn(self, rid: str, request: str, tokenizer: str, prompt: list[int], output: list[int]) -> "History":
        """`prompt` starts with this history's tokens."""
        turn = Turn(rid, request, len(self.tokens), len(prompt), len(prompt) + len(output))
        return History(tokenizer=tokenizer, tokens=prompt + output, turns=[*self.turns, turn][-MAX_TURNS:])

    def _truncated(self, length: int, turns: list[Turn]) -> "History":
        cut = [Turn(t.rid, t.request, *(min(at, length) for at in (t.start, t.answer, t.end))) for t in turns]
        return History(tokenizer=self.tokenizer, tokens=self.tokens[:length], turns=cut)
