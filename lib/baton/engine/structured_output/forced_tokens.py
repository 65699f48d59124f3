"""Finds the text that a grammar forces, in bounded time and memory.

Left to itself, llguidance writes out all forced text before any mask, with the GIL held, and a short grammar can force
gigabytes. So grammars are compiled with `no_forcing`, under which each mask stays within llguidance's own limits. A
probe then follows the forced text one token at a time, and is rolled back. Only when it has found the end of that text
is llguidance asked to write it out and tokenise it.
"""

import json

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from baton.utils.errors import BatonError

MAX_FORCED_BYTES = 16 << 10  # in a row. Each forced token tokenises all of them, at many times their size in memory.
_MAX_REASON_CHARACTERS = 500
_SPECIAL_MARK = b"\xff"  # with which llguidance begins the bytes of a special token
_NO_FORCING = {"name": "no_forcing", "lark_grammar": '%llguidance {"no_forcing": true}\nstart: ""'}  # it holds for all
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


class CompiledGrammar:
    """Compiling releases the GIL."""

    def __init__(self, grammar: str, tokenizer: LLTokenizer) -> None:
        parts = json.loads(grammar)["grammars"] if grammar.lstrip().startswith("{") else [{"lark_grammar": grammar}]
        unforced = json.dumps({"grammars": [*parts, _NO_FORCING]}, ensure_ascii=False)
        self.tokenizer = tokenizer
        self.matcher = LLMatcher(tokenizer, unforced, log_level=0, limits=LLParserLimits(verbose_errors=False))
        first_token = int.from_bytes(self.matcher.compute_bitmask(), "little").bit_length() - 1
        check(self.matcher)
        trial = self.matcher.deep_copy()
        self.rolls_back = trial.consume_token(first_token) and trial.rollback(1)  # not with Lark's `max_tokens=`


class JumpForwardMatcher:
    """Its masks are those of a matcher that forces: in forced text, they allow only the tokenizer's own next token."""

    def __init__(self, grammar: CompiledGrammar) -> None:
        self._matcher, self._tokenizer = grammar.matcher.deep_copy(), grammar.tokenizer
        self._may_force = grammar.rolls_back  # otherwise the model chooses among the tokens that spell forced text
        self._in_forced_text = False  # whose end the probe has found
        self._probed_tokens = self._probed_bytes = 0

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)

    def next_mask(self) -> int | None:
        """A bit for each allowed token. It returns None while it is still scanning forced text: call it again."""
        matcher = self._matcher
        mask = None
        if not self._in_forced_text:
            mask = self._mask()
            if self._may_force and self._probe(mask):
                return None
            if self._probed_tokens:
                matcher.rollback(self._probed_tokens)
                mask, self._probed_tokens, self._probed_bytes = None, 0, 0
        if self._may_force and (forced := matcher.compute_ff_bytes()):
            tokens = matcher.compute_ff_tokens()  # none, if a token may reach past the end of the forced text
            self._in_forced_text = bool(tokens)
            return 1 << self._valid_forced_token(tokens[0], forced[:1]) if tokens else self._mask()
        self._in_forced_text = False
        return self._mask() if mask is None else mask

    def _mask(self) -> int:
        mask = self._matcher.compute_bitmask()
        check(self._matcher)
        return int.from_bytes(mask, "little")

    def _probe(self, mask: int) -> bool:
        """Take the longest allowed token, if all the others are prefixes of it. Return whether it did."""
        longest, text = -1, b""
        while mask:
            token = mask.bit_length() - 1
            mask ^= 1 << token
            piece = self._tokenizer.decode_bytes([token])
            if piece.startswith(text):
                longest, text = token, piece
            elif not text.startswith(piece):
                return False
        if self._matcher.is_accepting():
            return False
        if longest in self._tokenizer.eos_tokens:  # the grammar names it, and it cannot be rolled back
            self._may_force = False
            return False
        self._probed_tokens += 1
        self._probed_bytes += len(text) or 1
        if self._probed_bytes > MAX_FORCED_BYTES:
            raise GrammarError(f"it forces more than {MAX_FORCED_BYTES} bytes in a row")
        self._matcher.consume_token(longest)
        return True

    def _valid_forced_token(self, token: int, byte: bytes) -> int:
        """A tokenizer may normalise forced text, or take it for a special token's name. Then its first byte will do."""
        if byte == _SPECIAL_MARK or self._matcher.validate_tokens([token]):
            return token
        tokenizer = self._tokenizer
        spelled = tokenizer.greedy_tokenize(byte.decode()) if byte.isascii() else tokenizer.tokenize_bytes(byte)
        if not spelled:
            raise GrammarError("it forces text that this model has no token for")
        return spelled[0]
