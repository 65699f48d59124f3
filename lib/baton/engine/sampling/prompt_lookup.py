"""Speculation by prompt lookup: where an answer repeats earlier text, guess that it goes on as that text did.

A step checks the guesses by drawing at each of their positions just as it would have without them, so a guess can
change only the speed.
"""

from baton.engine.scheduler.sequence_group import COPIED_TOKENS, SharedTokens, TokenList

_MATCH_LENGTHS = 16, 8, 4, 2
_LONGEST_REST = 32


class PromptLookup:
    def __init__(self, most: int) -> None:
        self._most = most
        self._text = ""  # one character for each token, since nothing in Python searches faster than `str.find`
        self._start = 0  # the position of its first token
        self._guess: list[int] = []
        self._misses = 0
        self._rest_until = 0

    def guess(self, tokens: TokenList) -> list[int]:
        """`tokens` may only have grown since the last call."""
        if not self._text and isinstance(tokens, SharedTokens):  # or every choice would copy the prompt after all
            self._start = len(tokens) - COPIED_TOKENS
        if len(tokens) > (known := self._start + len(self._text)):
            self._text += "".join(map(chr, tokens[known:]))
            self._guess = self._search(tokens) if len(tokens) >= self._rest_until else []
        return self._guess

    def learn(self, right: int) -> None:
        """After guesses that were all wrong, rest for twice as long each time: checking them is not free."""
        self._misses = 0 if right else self._misses + 1
        self._rest_until = self._start + len(self._text) + min(2**self._misses, _LONGEST_REST)

    def _search(self, tokens: TokenList) -> list[int]:
        for length in _MATCH_LENGTHS:
            found = self._text.find(self._text[-length:], 0, -1)
            if found >= 0:
                # The longer the match, the further it is trusted.
                end = self._start + found + length
                return tokens[end : end + min(length, self._most)]
        return []
