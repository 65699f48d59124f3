"""Images and videos as a request names them, before any is fetched or decoded."""

import binascii
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from baton.utils.errors import RequestError

MAX_ATTACHMENTS = 64  # of one request
MAX_MEDIA_BYTES = 24 << 20  # likewise, so that its job fits a message to a worker

Kind = Literal["image", "video"]


class Attachment(NamedTuple):
    kind: Kind
    url: str  # a data URL, bare base64, or one to fetch

    @property
    def is_remote(self) -> bool:
        return self.url[:8].lower().startswith(("http://", "https://"))

    def inline_content(self) -> bytes:
        head, comma, data = self.url.partition(",")
        if comma and not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
            data = "?"
        try:
            return binascii.a2b_base64("".join((data if comma else head).split()), strict_mode=True)
        except ValueError:
            raise refusal("must be a data URL in base64, or an http(s) URL. A file's path is never read") from None


class MultimodalContent(str):
    """A message's text, if there are attachments between its parts."""

    parts: Sequence[str | Attachment]

    @classmethod
    def of(cls, parts: Sequence[str | Attachment]) -> "MultimodalContent":
        mixed = cls("".join(part for part in parts if isinstance(part, str)))
        mixed.parts = parts
        return mixed


class MediaNotFetchedError(Exception):
    """The work needs these files, and a thread in which it may take long. It begins again once it has both."""

    def __init__(self, attachments: Iterable[Attachment]) -> None:
        self.urls = list(dict.fromkeys(each.url for each in attachments if each.is_remote))


def left_out(kind: str) -> str:
    """What the model reads in place of a part of a tool's result."""
    return f"[The tool returned this {kind}, but it was left out: the model cannot be given it.]"


def refusal(reason: str) -> RequestError:
    """Whoever knows which attachment is meant puts that before the reason."""
    return RequestError("invalid_request", reason)
