"""Passing one HTTP request upstream and its answer back."""

import time
from collections.abc import Iterator

import h11

from cerco.egress.messages import LARGEST_HEAD, Headers, end_to_end, next_event, value_of, without
from cerco.egress.refusal import RefusedError
from cerco.egress.stream import Stream
from cerco.egress.tunnel import copy, tunnel
from cerco.egress.vault import Mask

BODY_STALL_SECONDS = 120


class Exchange:
    """The parsers serve one exchange only, so that a plain body can bypass them."""

    def __init__(self, client: Stream, parser: h11.Connection, request: h11.Request) -> None:
        self._client, self._ours, self._request = client, parser, request
        self._theirs = h11.Connection(h11.CLIENT, LARGEST_HEAD)
        self.has_answered = False

    def forward(self, upstream: Stream, target: bytes, headers: Headers, mask: Mask | None) -> bool:
        """Whether both connections can take another request."""
        upgrade = value_of(self._request.headers, b"upgrade") or b""
        # After an upgrade to HTTP/2, further requests would pass unjudged.
        if (
            upgrade
            and b"h2" not in upgrade.lower()
            and (mask is None or upgrade.lower() == b"websocket")
        ):
            headers = [*headers, (b"Connection", b"Upgrade"), (b"Upgrade", upgrade)]
        request = h11.Request(method=self._request.method, target=target, headers=headers)
        is_whole = self._send_request(upstream, request)
        try:
            response = self._read_response(upstream)
        except (OSError, h11.ProtocolError):
            raise RefusedError(502, "the server gave no valid answer") from None
        if isinstance(response, h11.InformationalResponse):
            self._switch(upstream, response, mask)
            return False
        is_kept = is_whole and self._theirs.our_state is h11.DONE
        self._send_head(response, mask, is_kept=is_kept)
        is_complete = self._send_body(upstream, response, mask)
        self._client.unread = self._ours.trailing_data[0] + self._client.unread
        return is_kept and is_complete and self._ours.their_state is not h11.MUST_CLOSE

    def _send_request(self, upstream: Stream, request: h11.Request) -> bool:
        """False if the server stopped listening, as it may after an early refusal."""
        if self._ours.they_are_waiting_for_100_continue:
            self._client.send(
                self._ours.send(h11.InformationalResponse(status_code=100, headers=[]))
            )
        for data in self._request_bytes(request):
            try:
                upstream.send(data)
            except OSError:
                return False
        return True

    def _request_bytes(self, request: h11.Request) -> Iterator[bytes]:
        yield self._theirs.send(request)
        while isinstance(
            event := next_event(self._ours, self._client, time.monotonic() + BODY_STALL_SECONDS),
            h11.Data,
        ):
            yield self._theirs.send(event)
        if ending := self._theirs.send(h11.EndOfMessage()):  # trailers could restate a header
            yield ending

    def _read_response(self, upstream: Stream) -> h11.Response | h11.InformationalResponse:
        while True:
            event = next_event(self._theirs, upstream, None)
            if not isinstance(event, h11.Response | h11.InformationalResponse):
                raise ConnectionError
            if isinstance(event, h11.Response) or event.status_code == 101:
                return event

    def _switch(
        self, upstream: Stream, response: h11.InformationalResponse, mask: Mask | None
    ) -> None:
        headers = _masked(response.headers.raw_items(), mask)
        self.has_answered = True
        self._client.send(
            self._ours.send(h11.InformationalResponse(status_code=101, headers=headers))
        )
        self._client.unread = self._ours.trailing_data[0]
        upstream.unread = self._theirs.trailing_data[0]
        tunnel(self._client, upstream)

    def _send_head(self, response: h11.Response, mask: Mask | None, *, is_kept: bool) -> None:
        headers = _masked(end_to_end(response), mask)
        if value_of(headers, b"transfer-encoding"):
            headers = without(headers, [b"content-length"])
        if not is_kept:
            headers.append((b"Connection", b"close"))
        reason = mask.whole(response.reason) if mask else response.reason
        self.has_answered = True
        head = h11.Response(status_code=response.status_code, reason=reason, headers=headers)
        self._client.send(self._ours.send(head))

    def _send_body(self, upstream: Stream, response: h11.Response, mask: Mask | None) -> bool:
        length = value_of(response.headers, b"content-length")
        is_empty = self._request.method == b"HEAD" or response.status_code in (204, 304)
        if length and not (mask or is_empty or value_of(response.headers, b"transfer-encoding")):
            upstream.unread = self._theirs.trailing_data[0]
            return copy(upstream, self._client, int(length)) == int(length) and not upstream.unread
        while isinstance(event := next_event(self._theirs, upstream, None), h11.Data):
            self._send_data(mask.feed(bytes(event.data)) if mask else event.data)
        self._send_data(mask.finish() if mask else b"")
        if ending := self._ours.send(h11.EndOfMessage()):
            self._client.send(ending)
        return (
            self._theirs.their_state is h11.DONE
            and self._ours.our_state is h11.DONE
            and not self._theirs.trailing_data[0]
        )

    def _send_data(self, data: bytes) -> None:
        if data:
            self._client.send(self._ours.send(h11.Data(data=data)))


def _masked(headers: Headers, mask: Mask | None) -> Headers:
    return [(name, mask.whole(value)) for name, value in headers] if mask else headers
