"""One choice's position in its grammar: which tokens may come next, and which must.

A token is forced when the mask allows no other. The matcher looks ahead over forced tokens, and a step takes them as
draft tokens that are always accepted (jump-forward decoding). So a jump gives the same tokens, logprobs and hidden
states as single steps, and they depend only on the tokens before them.
"""

import time

from baton.engine.plan import AllowedTokens
from baton.engine.structured_output.forced_tokens import CompiledGrammar, GrammarError, JumpForwardMatcher

MAX_JUMP_TOKENS = 32
_LOOK_AHEAD_SECONDS = 0.01  # of processor time, after which a call returns with what it has


class GrammarMatcher:
    """Its methods raise GrammarError. While they leave `allowed` empty, call `follow` again, with no tokens."""

    def __init__(self, grammar: CompiledGrammar, vocab_size: int, job_ends: list[int]) -> None:
        self.allowed: list[AllowedTokens] = []  # at the next positions. All are forced but perhaps the last.
        self.end_tokens = grammar.tokenizer.eos_tokens
        self.seconds = 0.0  # the processor time that its last look-ahead took
        self._matcher = JumpForwardMatcher(grammar)  # it has already taken the forced ones
        self._vocabulary = (1 << vocab_size) - 1
        self._mask_bytes = (grammar.tokenizer.vocab_size + 31) // 32 * 4
        self._ignored_ends = sum(1 << token for token in self.end_tokens if token not in job_ends)

    def start(self, answer: list[int]) -> None:
        """Moves past the tokens that the choice has already emitted on another worker."""
        for token in answer:
            self._matcher.consume(token)
        self._look_ahead()

    def follow(self, tokens: list[int]) -> None:
        """Moves past tokens that were sampled as `allowed` said."""
        if tokens and isinstance(self.allowed[len(tokens) - 1], bytes):
            self._matcher.consume(tokens[-1])
        del self.allowed[: len(tokens)]
        self._look_ahead()

    def jump(self) -> list[int]:
        """The tokens that a step can take along with the last known one."""
        return [token for token in self.allowed[:-1] if isinstance(token, int)]

    def _look_ahead(self) -> None:
        began, allowed = time.thread_time(), self.allowed
        self.seconds = 0.0
        while self.seconds < _LOOK_AHEAD_SECONDS and (
            not allowed
            or (isinstance(allowed[-1], int) and allowed[-1] not in self.end_tokens and len(allowed) <= MAX_JUMP_TOKENS)
        ):
            if (mask := self._matcher.next_mask()) is not None:
                allowed.append(self._take(mask))
            self.seconds = time.thread_time() - began

    def _take(self, mask: int) -> AllowedTokens:
        bits = mask & self._vocabulary
        bits = bits & ~self._ignored_ends or bits  # `ignore_eos` holds for as long as the grammar can go on
        if not bits:
            raise GrammarError("it allows no token that this model has")
        if bits & (bits - 1):
            return bits.to_bytes(self._mask_bytes, "little")
        token = bits.bit_length() - 1
        if token not in self.end_tokens:
            self._matcher.consume(token)
        return token
