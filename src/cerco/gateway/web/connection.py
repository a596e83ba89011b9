"""uvicorn's HTTP connection on httptools, with the limits and checks that it lacks.

The one on h11 has most of them, but takes a sixth of a tool call's time.

A request has 10 s for its head, and 30 s for its body plus 1 s for each 100 kB. A connection may
have 32 pipelined requests, and is dropped if its peer reads nothing for 60 s.
"""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEAD_SECONDS: float = 10
_LARGEST_HEAD = 64 << 10
_MOST_PIPELINED = 32


class BoundedConnection(HttpToolsProtocol):
    """uvicorn's only timer runs between requests, and any byte stops it.

    So a stranger could fill every place with connections that send nothing, half a request's head,
    or the rest of a body that has been refused. The parser would also keep a head of any length.
    """

    _cutoff: asyncio.TimerHandle | None = None
    _unparsed = 0  # bytes since the last whole head or piece of a body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_cutoff()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._unparsed += len(data)
        if not self._parse(data) or self._unparsed > _LARGEST_HEAD:
            self.send_400_response("This is not valid HTTP, or its head is over 64 KiB.")
        if self.cycle and not self.cycle.response_complete:
            self._stop_cutoff()
        else:
            self._start_cutoff()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_cutoff()
        super().connection_lost(exc)

    def on_headers_complete(self) -> None:
        """What is raised here makes the parser fail."""
        size = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        hosts = sum(name == b"host" for name, _ in self.headers)
        if size > _LARGEST_HEAD or len(self.pipeline) >= _MOST_PIPELINED:
            raise ValueError("too much at once")
        if hosts > 1 or (not hosts and self.parser.get_http_version() != "1.0"):
            raise ValueError("not exactly one Host")
        if self.parser.get_method() == b"CONNECT":
            raise ValueError("not a proxy")
        self._unparsed = 0
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self.headers = []  # or trailers would join the headers that the request has

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _parse(self, data: bytes) -> bool:
        """The parser skips the body of a request that offers an upgrade, as Java's client and
        `curl --http2` do. So such a request is parsed again without the offer."""
        while True:
            try:
                self.parser.feed_data(data)
                return True
            except httptools.HttpParserError:
                return False
            except httptools.HttpParserUpgrade as offer:
                data = self._head_without_upgrade() + data[offer.args[0] :]
                self.parser = httptools.HttpRequestParser(self)

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        first = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)
        fields = [b"%b: %b" % field for field in self.headers if field[0] != b"upgrade"]
        return b"\r\n".join([first, *fields, b"", b""])

    def _start_cutoff(self) -> None:
        self._cutoff = self._cutoff or self.loop.call_later(HEAD_SECONDS, self.transport.abort)

    def _stop_cutoff(self) -> None:
        if self._cutoff:
            self._cutoff.cancel()
        self._cutoff = None
