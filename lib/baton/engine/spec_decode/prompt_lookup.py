"""Speculative decoding by n-gram prompt lookup: the tokens that followed an earlier match become draft tokens.

A step verifies them by sampling at each of their positions just as it would have without them, so draft tokens change
only the speed.
"""

from collections.abc import Sequence

from baton.engine.scheduler.sequence_group import COPIED_TOKENS, ForkedTokenList, TokenList

_MATCH_LENGTHS = 2, 4, 8, 16
_MAX_BACKOFF_TOKENS = 32


class PromptLookup:
    def __init__(self, max_drafts: int) -> None:
        self._max_drafts = max_drafts
        self._text = ""  # one character for each token, since nothing in Python searches faster than `str.find`
        self._start = 0  # the position of its first token
        self._source = self._count = 0  # the position after the match, and how many tokens to propose from it
        self._misses = 0
        self._backoff_until = 0

    def propose(self, tokens: TokenList, in_flight: Sequence[int] | None = None) -> list[int]:
        """`tokens` may only have grown since the last call. `in_flight` has the draft tokens of a step in flight.

        That step is expected to accept those that agree with the match, and to sample the match's next token.
        """
        if not self._text and isinstance(tokens, ForkedTokenList):  # Otherwise every choice would copy the prompt.
            self._start = len(tokens) - COPIED_TOKENS
        if len(tokens) > (known := self._start + len(self._text)):
            self._text += "".join(map(chr, tokens[known:]))
            self._source, self._count = self._search() if len(tokens) >= self._backoff_until else (0, 0)
        if not self._count:
            return []
        first = self._source
        if in_flight is not None:
            for draft, expected in zip(in_flight, tokens[first : first + len(in_flight)], strict=False):
                if draft != expected:
                    break
                first += 1
            first += 1
        return tokens[first : first + self._count]

    def update(self, accepted: int) -> None:
        """Backs off exponentially while no draft token is accepted, since verifying them is not free."""
        self._misses = 0 if accepted else self._misses + 1
        self._backoff_until = self._start + len(self._text) + min(2**self._misses, _MAX_BACKOFF_TOKENS)

    def _search(self) -> tuple[int, int]:
        """Returns the position after the first longest match, and how many draft tokens to propose from there.

        A longer match cannot end before the first shorter one does, so the text is read only once.
        """
        text, end, trusted = self._text, 0, 0
        for length in _MATCH_LENGTHS:
            found = text.find(text[-length:], max(0, end - length), -1)
            if found < 0:
                break
            end, trusted = found + length, length  # A longer match proposes more tokens.
        return self._start + end, min(trusted, self._max_drafts)
