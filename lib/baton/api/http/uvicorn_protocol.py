"""Uvicorn's HTTP/1 protocol, with fixes for legal requests that Python clients never send."""

from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

REUSED_CONNECTION = "baton.reused_connection"  # scope key: an earlier request used the same connection
BODY_ARRIVED = "baton.body_arrived"  # scope key: the whole request has been received
MAX_HEAD_BYTES = 1 << 20  # of a request's line and headers. Uvicorn has no limit.


class HttpProtocol(HttpToolsProtocol):
    """Java's HttpClient and `curl --http2` offer `Upgrade: h2c`, after which httptools drops the request's body.

    A server may ignore the offer. So such a request's head is parsed again without it.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.parser = _Parser(self)
        self._head_bytes: int | None = 0  # None while a body arrives

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                return self.send_400_response(f"The request's headers are larger than {MAX_HEAD_BYTES >> 20} MiB.")
        super().data_received(data)

    def on_headers_complete(self) -> None:
        if self.declines_upgrade():
            return
        self._head_bytes = None
        self.scope[REUSED_CONNECTION] = self.cycle is not None  # type: ignore[literal-required]
        super().on_headers_complete()
        if self.cycle and not self.parser.should_keep_alive():  # uvicorn 0.46 misses a `close` among other options
            self.cycle.keep_alive = False
        if self.scope["http_version"] == "1.0" and self.cycle:
            self.cycle.__class__ = _UnchunkedCycle  # uvicorn has no setting for the class

    def on_message_complete(self) -> None:
        if not self.declines_upgrade():
            self._head_bytes = 0
            self.scope[BODY_ARRIVED] = True  # type: ignore[literal-required]
            super().on_message_complete()

    def declines_upgrade(self) -> bool:
        return self.parser.should_upgrade() and self._get_upgrade() not in (None, b"websocket")

    def head_without_upgrade(self) -> bytes:
        line = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        return b"\r\n".join([line, *(b"%b: %b" % each for each in self.headers if each[0] != b"upgrade"), b"", b""])


class _Parser(httptools.HttpRequestParser):
    def __init__(self, protocol: HttpProtocol) -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        self._protocol = protocol

    def feed_data(self, data: Any) -> None:
        protocol = self._protocol
        while True:
            try:
                return httptools.HttpRequestParser.feed_data(protocol.parser, data)
            except httptools.HttpParserUpgrade as upgrade:
                if not protocol.declines_upgrade():
                    raise
                data = protocol.head_without_upgrade() + data[upgrade.args[0] :]
                protocol.parser = _Parser(protocol)  # After `Connection: close`, the old one ignores all that follows.


class _UnchunkedCycle(RequestResponseCycle):
    """HTTP/1.0, which nginx speaks to its upstreams by default, has no chunks. A stream ends with its connection."""

    async def send(self, message: Any) -> None:
        self.chunked_encoding = False
        self.expected_content_length = len(message.get("body", b""))
        await super().send(message)
