"""Speculative decoding by n-gram prompt lookup: the tokens that followed an earlier match become draft tokens.

A step verifies them by sampling at each of their positions just as it would have without them, so draft tokens change
only the speed.
"""

from baton.engine.scheduler.sequence_group import COPIED_TOKENS, ForkedTokenList, TokenList

_MATCH_LENGTHS = 16, 8, 4, 2
_MAX_BACKOFF_TOKENS = 32


class PromptLookup:
    def __init__(self, max_drafts: int) -> None:
        self._max_drafts = max_drafts
        self._text = ""  # one character for each token, since nothing in Python searches faster than `str.find`
        self._start = 0  # the position of its first token
        self._drafts: list[int] = []
        self._misses = 0
        self._backoff_until = 0

    def propose(self, tokens: TokenList) -> list[int]:
        """`tokens` may only have grown since the last call."""
        if not self._text and isinstance(tokens, ForkedTokenList):  # Otherwise every choice would copy the prompt.
            self._start = len(tokens) - COPIED_TOKENS
        if len(tokens) > (known := self._start + len(self._text)):
            self._text += "".join(map(chr, tokens[known:]))
            self._drafts = self._search(tokens) if len(tokens) >= self._backoff_until else []
        return self._drafts

    def update(self, accepted: int) -> None:
        """Backs off exponentially while no draft token is accepted, since verifying them is not free."""
        self._misses = 0 if accepted else self._misses + 1
        self._backoff_until = self._start + len(self._text) + min(2**self._misses, _MAX_BACKOFF_TOKENS)

    def _search(self, tokens: TokenList) -> list[int]:
        for length in _MATCH_LENGTHS:
            found = self._text.find(self._text[-length:], 0, -1)
            if found >= 0:
                # The longer the match, the further it is trusted.
                end = self._start + found + length
                return tokens[end : end + min(length, self._max_drafts)]
        return []
