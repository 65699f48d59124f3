"""A stand-in for structured output: one grammar that forces about half of its tokens, and whose masks may be late."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial

from baton.engine.plan import AllowedTokens
from baton.engine.scheduler.sequence import MatcherInterface, Sequence
from baton.protocol.job import Failed
from baton_sim.workers.memory import InvariantViolation

GRAMMAR = "simulated"
MASK_SECONDS = 0.03  # that a late mask takes
_MASKS = 0b000111, 0b011010, 0b110001, 0b111110
_MAX_JUMP_TOKENS = 3
_LATE_EVERY = 5  # One mask in this many is computed beside the step loop.


def allowed_after(answer: Iterable[int], mask_bytes: int = 1) -> AllowedTokens:
    """It depends on every token of the answer, so a mask for another position shows."""
    forces, choice = divmod(hash((*answer, 0)) % 8, len(_MASKS))
    return choice if forces else _MASKS[choice].to_bytes(mask_bytes, "little")


def restrict(token: int, allowed: AllowedTokens) -> int:
    """The token that is sampled under a grammar, in place of this one."""
    if isinstance(allowed, int):
        return allowed
    candidates = [each for each in range(8) if allowed[0] >> each & 1]
    return candidates[token % len(candidates)]


class _Matcher:
    def __init__(self, answer: list[int], mask_bytes: int) -> None:
        self.allowed: list[AllowedTokens] = []
        self.end_tokens: list[int] = []
        self.seconds = 0.0
        self._answer: list[int] = []
        self._mask_bytes = mask_bytes
        self.follow(answer)

    def follow(self, tokens: list[int]) -> None:
        self._answer += tokens
        self.allowed, ahead = [allowed_after(self._answer, self._mask_bytes)], list(self._answer)
        while isinstance(forced := self.allowed[-1], int) and len(self.allowed) <= _MAX_JUMP_TOKENS:
            ahead.append(forced)
            self.allowed.append(allowed_after(ahead, self._mask_bytes))

    def jump(self) -> list[int]:
        return [token for token in self.allowed[:-1] if isinstance(token, int)]


class SimulatedGrammars:
    """A StructuredOutputInterface. `later` must run a function on the engine's thread, between two steps."""

    def __init__(self, later: Callable[[Callable[[], None]], object], vocab_size: int = 8) -> None:
        self._later, self._mask_bytes = later, -(-vocab_size // 32) * 4
        self._masks = itertools.count(1)
        self._finished: list[tuple[Sequence, MatcherInterface | Failed]] = []

    def start(self, sequence: Sequence) -> None:
        matcher = _Matcher(sequence.job.choices[sequence.choice], self._mask_bytes)
        self._later(partial(self._finish, sequence, matcher, []))

    def follow(self, sequence: Sequence, tokens: list[int]) -> bool:
        if not sequence.matcher or "grammar" in sequence.waits:
            raise InvariantViolation("a sequence got a token before its mask was ready")
        if on_time := bool(next(self._masks) % _LATE_EVERY):
            sequence.matcher.follow(tokens)
        else:
            self._later(partial(self._finish, sequence, sequence.matcher, tokens))
        return on_time

    def take_finished(self) -> list[tuple[Sequence, MatcherInterface | Failed]]:
        finished, self._finished = self._finished, []
        return finished

    def _finish(self, sequence: Sequence, matcher: MatcherInterface, tokens: list[int]) -> None:
        matcher.follow(tokens)
        self._finished.append((sequence, matcher))
