"""One choice of one job, as the scheduler sees it."""

from dataclasses import dataclass, field
from typing import Literal

from baton.core.hashing import chain
from baton.core.job import Job
from baton.engine.pages import Lease
from baton.engine.plan import PENDING, Draw, Segment


@dataclass(slots=True, eq=False)
class Sequence:
    """Positions [0, computed) have their KV, and [computed, planned) get it from steps in flight.

    To roll back is to lower both, and to advance by k tokens is to append them to `tokens`.
    """

    number: int
    job: Job
    tokens: list[int]  # the prompt, then the answer so far
    max_length: int  # of `tokens`. A sequence that starts at this length only has its KV computed.
    lease: Lease = field(default_factory=Lease)
    computed: int = 0
    planned: int = 0
    draws_in_flight: int = 0
    waits: set[str] = field(default_factory=set)  # while it waits for anything, it is neither admitted nor stepped
    holds: int = 0  # steps and transfers that touch its pages, which outlive the sequence until none is left
    admissions: int = 0
    ended: bool = False
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def generates(self) -> bool:
        """Whether a token remains to be drawn, beyond those in flight."""
        return len(self.tokens) + self.draws_in_flight < self.max_length

    @property
    def ready_tokens(self) -> int:
        """How many tokens a step could take now."""
        if self.waits:
            return 0
        if self.draws_in_flight:
            # Penalties depend on the token in flight, so the next draw cannot be planned ahead of it.
            return int(self.generates and not self.job.sampling.penalised)
        return len(self.tokens) - self.planned

    def page_hashes(self, length: int, root: bytes, page_size: int) -> list[bytes]:
        """The names of the full pages among the first `length` tokens."""
        hashes, pages = self._hashes, length // page_size
        for page in range(len(hashes), pages):
            hashes.append(chain(hashes[-1] if hashes else root, self.tokens[page * page_size : (page + 1) * page_size]))
        return hashes[:pages]

    def advance(self, count: int, pages: int) -> Segment:
        """Plan the next `count` tokens, which end within the first `pages` pages."""
        start, self.planned = self.planned, self.planned + count
        draw = self._draw() if self.planned >= len(self.tokens) and self.generates else None
        self.draws_in_flight += draw is not None
        self.holds += 1
        return Segment(
            self.number, start, self.tokens[start : self.planned] or [PENDING], self.lease.pages[:pages], draw
        )

    def accept(self, token: int) -> Literal["stop", "length"] | None:
        """Append a drawn token, and say why it is the last, if it is."""
        self.tokens.append(token)
        if token in self.job.end_tokens:
            return "stop"
        return "length" if len(self.tokens) == self.max_length else None

    def _draw(self) -> Draw:
        prompt, sampling = self.job.prompt, self.job.sampling
        draw = Draw(sampling, choice=0, position=self.planned - len(prompt))
        if sampling.penalised:
            draw.prompt, draw.answer = prompt, self.tokens[len(prompt) :]
        return draw
