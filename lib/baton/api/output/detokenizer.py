"""Incremental detokenization, which emits only whole characters, and stop-string matching."""

import codecs
import re
from collections.abc import Sequence

from tokenizers import Tokenizer, decoders

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_HIDDEN = "\udfff"  # a lone surrogate, which no decoded text can hold

# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class TokenPieces(dict[int, bytes]):
    """The bytes that each token adds to a text, computed on first use. Special and unknown tokens add none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._at_start: dict[int, bytes] = {}  # like the dict itself, it has at most an entry for each token
        added = tokenizer.get_added_tokens_decoder()
        self.special: dict[int, str] = {index: token.content for index, token in added.items() if token.special}

    def __missing__(self, token: int) -> bytes:
        piece = self[token] = self._decode(token, after="a")
        return piece

    def at_start(self, token: int) -> bytes:
        """The token's bytes at the start of a text, where SentencePiece drops a leading space."""
        if token not in self._at_start:
            self._at_start[token] = self._decode(token, after="")
        return self._at_start[token]

    def label(self, token: int, piece: bytes) -> str:
        """The token's name in logprobs: its text, with partial bytes as `\\xf0`, or else its vocabulary entry."""
        if piece := piece or self[token]:
            return piece.decode(errors="backslashreplace")
        return self._tokenizer.id_to_token(token) or f"token_id:{token}"

    def _decode(self, token: int, after: str) -> bytes:
        name = self._tokenizer.id_to_token(token)
        if name is None or token in self.special:
            return b""
        byte, decoder = _BYTE_TOKEN.fullmatch(name), self._tokenizer.decoder
        if byte and isinstance(decoder, decoders.Metaspace):
            return bytes.fromhex(byte[1])  # that decoder would return the token's name
        names = [after, name] if after else [name]
        text: str = (decoder.decode(names) if decoder else " ".join(names))[len(after) :]
        if "\ufffd" in text:  # part of a character, whose bytes the decoder has thrown away
            if byte:
                return bytes.fromhex(byte[1])
            if BYTE_OF.keys() >= set(name):
                return bytes(BYTE_OF[char] for char in name)
        return text.encode()


class Detokenizer:
    def __init__(self, pieces: TokenPieces, continues_text: bool) -> None:
        self.special = pieces.special
        self._pieces = pieces
        self._started = continues_text
        self._partial = b""  # the first bytes of an incomplete character

    def piece_of(self, token: int) -> bytes:
        """The bytes that the token would add if it came next."""
        return self._pieces[token] if self._started else self._pieces.at_start(token)

    def push(self, token: int) -> str:
        piece = self._pieces[token]
        if self._started and not self._partial and piece.isascii():
            return piece.decode()
        if piece and not self._started:
            self._started = True
            piece = self._pieces.at_start(token)
        data = self._partial + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        return self._partial.decode(errors="replace")


class StopStringMatcher:
    """Passes text through, but holds back any tail that might become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._first_chars = {stop[0] for stop in stops}
        self._held = ""
        self._held_visible = ""  # the same text, with _HIDDEN for each character that is not emitted
        self.matched: str | None = None

    def push(self, text: str) -> str:
        return self._push(text, text) if self._stops else text

    def push_special(self, name: str) -> str:
        """A special token adds no text, but it can match a stop string that contains its name."""
        return self.push_as(name, "") if any(name in stop for stop in self._stops) else ""

    def push_as(self, name: str, visible: str) -> str:
        """Match a token by its name, and emit `visible` instead, which must not be longer than the name."""
        return self._push(name, visible.rjust(len(name), _HIDDEN))

    def flush(self) -> str:
        visible, self._held, self._held_visible = self._held_visible, "", ""
        return visible.replace(_HIDDEN, "")

    def _push(self, text: str, visible: str) -> str:
        text, visible = self._held + text, self._held_visible + visible
        self._held = self._held_visible = ""
        # The stop string that ends first wins, so the output does not depend on how tokens divide the text.
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, start = min(found)
            self.matched = text[start:end]
            return visible[:start].replace(_HIDDEN, "")
        for at, char in enumerate(text):
            if char in self._first_chars and any(stop.startswith(text[at:]) for stop in self._stops):
                self._held, self._held_visible, visible = text[at:], visible[at:], visible[:at]
                break
        return visible.replace(_HIDDEN, "")
