"""Images and videos as a request refers to them, before any is fetched or decoded."""

import binascii
from collections.abc import Iterable
from typing import Literal, NamedTuple

from baton.utils.errors import RequestError

MAX_ATTACHMENTS = 64  # of one request
MAX_MEDIA_BYTES = 24 << 20  # of one request, so that its job fits in one message to a worker

MediaKind = Literal["image", "video"]


class Attachment(NamedTuple):
    kind: MediaKind
    url: str  # a data URL, bare base64, or an http(s) URL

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
            raise media_error("must be a data URL in base64, or an http(s) URL. A file's path is never read") from None


class MediaNotFetchedError(Exception):
    """Preprocessing needs these files, and a thread that may block for long. It is run again once it has both."""

    def __init__(self, attachments: Iterable[Attachment]) -> None:
        self.urls = list(dict.fromkeys(each.url for each in attachments if each.is_remote))


def omitted_note(kind: str) -> str:
    """The text that replaces a part of a tool result that the model cannot take."""
    return f"[The tool returned this {kind}, but it was left out: the model cannot be given it.]"


def media_error(reason: str) -> RequestError:
    """An error about one attachment. A caller that knows which attachment it is adds that to the message."""
    return RequestError("invalid_request", reason)
