"""From tokens to text, one token at a time: whole characters only, and nothing of a stop string."""

import codecs
import re
from collections.abc import Sequence

from tokenizers import Tokenizer, decoders

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_HIDDEN = "\udfff"  # a lone surrogate, which no decoded text can hold

# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class TokenPieces(dict[int, bytes]):
    """The bytes that each token adds to a text, worked out on first use. Special and unknown tokens add none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.special: dict[int, str] = {index: token.content for index, token in added.items() if token.special}

    def __missing__(self, token: int) -> bytes:
        piece = self[token] = self._spell(token, after="a")
        return piece

    def opening(self, token: int) -> bytes:
        """The token as the first of a text, where SentencePiece drops a leading space."""
        return self._spell(token, after="")

    def label(self, token: int, piece: bytes) -> str:
        """How scores name a token: by its piece, with stray bytes as `\\xf0`, or else by its name in the vocabulary."""
        if piece := piece or self[token]:
            return piece.decode(errors="backslashreplace")
        return self._tokenizer.id_to_token(token) or f"token_id:{token}"

    def _spell(self, token: int, after: str) -> bytes:
        name = self._tokenizer.id_to_token(token)
        if name is None or token in self.special:
            return b""
        if (byte := _BYTE_TOKEN.fullmatch(name)) and isinstance(self._tokenizer.decoder, decoders.Metaspace):
            return bytes.fromhex(byte[1])  # which that decoder would leave as its name
        decoder = self._tokenizer.decoder
        names = [after, name] if after else [name]
        text: str = (decoder.decode(names) if decoder else " ".join(names))[len(after) :]
        if "\ufffd" in text:  # part of a character, whose bytes the decoder has thrown away
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if _BYTE_OF.keys() >= set(name):
                return bytes(_BYTE_OF[letter] for letter in name)
        return text.encode()


class Detokenizer:
    def __init__(self, pieces: TokenPieces, continues_text: bool) -> None:
        self.special = pieces.special
        self._pieces = pieces
        self._begun = continues_text
        self._partial = b""  # the start of a character

    def spell(self, token: int) -> bytes:
        """The bytes that the token would add if it came next."""
        return self._pieces[token] if self._begun else self._pieces.opening(token)

    def push(self, token: int) -> str:
        piece = self._pieces[token]
        if self._begun and not self._partial and piece.isascii():
            return piece.decode()
        if piece and not self._begun:
            self._begun = True
            piece = self._pieces.opening(token)
        data = self._partial + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        return self._partial.decode(errors="replace")


class StopStringMatcher:
    """Passes text on, less any tail that might yet become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._held = ""
        self._held_shown = ""  # the same, with _HIDDEN for each letter that is not passed on
        self.matched: str | None = None

    def push(self, text: str) -> str:
        return self._push(text, text) if self._stops else text

    def push_special(self, name: str) -> str:
        """A special token adds no text, but a stop string that holds its name matches it."""
        return self.push_as(name, "") if any(name in stop for stop in self._stops) else ""

    def push_as(self, name: str, shown: str) -> str:
        """Match a token by its name, and emit `shown` instead. It requires len(shown) <= len(name)."""
        return self._push(name, shown.rjust(len(name), _HIDDEN))

    def flush(self) -> str:
        shown, self._held, self._held_shown = self._held_shown, "", ""
        return shown.replace(_HIDDEN, "")

    def _push(self, text: str, shown: str) -> str:
        text, shown = self._held + text, self._held_shown + shown
        self._held = self._held_shown = ""
        # The string that is completed first wins, so the answer does not depend on how tokens divide the text.
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, start = min(found)
            self.matched = text[start:end]
            return shown[:start].replace(_HIDDEN, "")
        for at, letter in enumerate(text):
            if letter in self._initials and any(stop.startswith(text[at:]) for stop in self._stops):
                self._held, self._held_shown, shown = text[at:], shown[at:], shown[:at]
                break
        return shown.replace(_HIDDEN, "")
