"""One choice as a run of blocks of reasoning, text and tool calls, as Anthropic and Responses tell it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from baton.api.errors import invalid
from baton.api.output.choice import Delta, Finish, PositionLogprobs
from baton.api.output.processor import MAX_BUFFERED_LOGPROBS

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"
    written: bytearray = field(default_factory=bytearray)  # of a call, its arguments
    positions: list[PositionLogprobs] = field(default_factory=list)
    broken: bool = False  # a call whose arguments are not JSON, or not all there

    @property
    def text(self) -> str:
        return self.written.decode()


class Step(NamedTuple):
    change: Literal["open", "grow", "close"]
    block: Block
    text: str = ""
    positions: Sequence[PositionLogprobs] = ()


class Blocks:
    """One block is open at a time. Each Step shows its block as it is then, so use it before taking the next."""

    def __init__(self) -> None:
        self.all: list[Block] = []
        self.finish: Finish | None = None
        self.matched: str | int | None = None
        self.scores = 0
        self._unplaced: list[PositionLogprobs] = []  # of tokens that have yet to show where they belong

    def read(self, delta: Delta) -> Iterator[Step]:
        self._hold(delta.positions or [])
        if delta.reasoning:
            yield from self._write("reasoning", delta.reasoning)
        if delta.text:
            yield from self._write("text", delta.text, self._unplaced)
        for call in delta.calls:
            if call.name is not None:
                yield from self._open(Block("call", len(self.all), call.id or "", call.name))
            if call.arguments:
                yield from self._write("call", call.arguments)
        if delta.reasoning or delta.text or delta.calls:
            self._unplaced = []
        if delta.finish:
            self.finish, self.matched = delta.finish, delta.matched
            if delta.broken_call:
                self.all[-1].broken = True
            yield from self._close(cut=delta.finish == "length")

    def _hold(self, positions: list[PositionLogprobs]) -> None:
        self._unplaced += (position for position in positions if position.chosen.piece)  # an end token has no text
        self.scores += sum(1 + len(position.alternatives) for position in positions)
        if self.scores > MAX_BUFFERED_LOGPROBS:
            raise invalid("top_logprobs", f"a reply may have at most {MAX_BUFFERED_LOGPROBS} scores")

    def _write(self, kind: Kind, text: str, positions: Sequence[PositionLogprobs] = ()) -> Iterator[Step]:
        if not self.all or self.all[-1].kind != kind:
            yield from self._open(Block(kind, len(self.all)))
        block = self.all[-1]
        block.written += text.encode()
        block.positions += positions
        yield Step("grow", block, text, positions)

    def _open(self, block: Block) -> Iterator[Step]:
        yield from self._close(cut=False)
        self.all.append(block)
        yield Step("open", block)

    def _close(self, cut: bool) -> Iterator[Step]:
        if self.all:
            self.all[-1].status = "incomplete" if cut else "completed"
            yield Step("close", self.all[-1])
