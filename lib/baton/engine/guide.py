"""One choice's way through its grammar: which tokens may come next, and which must.

A token is forced when llguidance's mask has no other. The guide walks ahead over forced tokens, and a step takes them
as guesses that cannot be wrong. So a jump of any length gives the same tokens, scores and hidden states as single
steps, and they depend on nothing but the tokens before them.
"""

import time

from llguidance import LLMatcher, LLTokenizer

from baton.core.errors import BatonError
from baton.engine.plan import Allowed

MAX_JUMP_TOKENS = 32
MAX_FORCED_BYTES = 16 << 10  # in a row. Each mask tokenises all of them, at many times their size in memory.
_LOOK_AHEAD_SECONDS = 0.01  # of processor time, after which a jump is cut short
_MAX_REASON_CHARACTERS = 500
_SPECIAL_MARK = b"\xff"  # with which llguidance begins the bytes of a special token
_PLAIN_REASONS = {
    "NoExtensionBias": "nothing can come next, as when a definition refers to itself without end",
    "Current row has": "too many things can come next, as in an object with over about 500 optional properties",
}


class GrammarError(BatonError):
    pass


def check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        reason = matcher.get_error().removesuffix("<non-verbose/>").strip()[:_MAX_REASON_CHARACTERS]
        raise GrammarError(next((plain for sign, plain in _PLAIN_REASONS.items() if sign in reason), reason))


class Guide:
    """Its methods raise GrammarError."""

    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer, vocab_size: int, job_ends: list[int]) -> None:
        self.allowed: list[Allowed] = []  # at the next positions. All are forced but perhaps the last.
        self.end_tokens = tokenizer.eos_tokens
        self.seconds = 0.0  # of processor time, that it last took
        self._matcher = matcher  # it has already taken the forced ones
        self._tokenizer = tokenizer
        self._vocabulary = (1 << vocab_size) - 1
        self._ignored_ends = sum(1 << token for token in self.end_tokens if token not in job_ends)

    def start(self, answer: list[int]) -> None:
        """After the tokens that the choice has emitted elsewhere."""
        for token in answer:
            self._matcher.consume_token(token)
        self._look_ahead()

    def follow(self, tokens: list[int]) -> None:
        """Move past tokens that were drawn as `allowed` said."""
        if isinstance(self.allowed[len(tokens) - 1], bytes):
            self._matcher.consume_token(tokens[-1])
        del self.allowed[: len(tokens)]
        self._look_ahead()

    def jump(self) -> list[int]:
        """The tokens that a step can take along with the last known one."""
        return [token for token in self.allowed[:-1] if isinstance(token, int)]

    def _look_ahead(self) -> None:
        began, allowed = time.thread_time(), self.allowed
        while not allowed or (
            isinstance(allowed[-1], int)
            and allowed[-1] not in self.end_tokens
            and len(allowed) <= MAX_JUMP_TOKENS
            and time.thread_time() - began < _LOOK_AHEAD_SECONDS
        ):
            allowed.append(self._next())
        self.seconds = time.thread_time() - began

    def _next(self) -> Allowed:
        if len(self._matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
            raise GrammarError(f"it forces more than {MAX_FORCED_BYTES} bytes in a row")
        mask = self._matcher.compute_bitmask()
        check(self._matcher)
        bits = int.from_bytes(mask, "little") & self._vocabulary
        bits = bits & ~self._ignored_ends or bits  # `ignore_eos` holds for as long as the grammar can go on
        if not bits:
            raise GrammarError("it allows no token that this model has")
        if bits & (bits - 1):
            return bits.to_bytes(len(mask), "little")
        token = self._faithful(bits.bit_length() - 1)
        if token not in self.end_tokens:
            self._matcher.consume_token(token)
        return token

    def _faithful(self, token: int) -> int:
        """A tokenizer may normalise forced text, or take it for a special token's name. Then its first byte will do."""
        if self._matcher.validate_tokens([token]):
            return token
        byte, tokenizer = self._matcher.compute_ff_bytes()[:1], self._tokenizer
        if byte in (b"", _SPECIAL_MARK):  # the grammar is complete, or does name an end token
            return token
        spelled = tokenizer.greedy_tokenize(byte.decode()) if byte.isascii() else tokenizer.tokenize_bytes(byte)
        if not spelled:
            raise GrammarError("it forces text that this model has no token for")
        return spelled[0]
