"""Passing one HTTP request upstream and its answer back."""

import threading
import time

import h11

from cerco.proxy.messages import Headers, Peer, end_to_end, tokens_of, value_of, without
from cerco.proxy.redirects import RedirectFollower
from cerco.proxy.refusal import RefusedError
from cerco.proxy.stream import first_readable
from cerco.proxy.tunnel import copy, tunnel
from cerco.proxy.upstream import UpstreamConnection
from cerco.proxy.vault import Mask

_Answer = h11.Response | h11.InformationalResponse


class HttpExchange:
    def __init__(
        self,
        client: Peer,
        request: h11.Request,
        link: UpstreamConnection,
        mask: Mask | None,
        stall_seconds: float,
    ) -> None:
        """`stall_seconds` is how long the client may pause in the request's body."""
        self._client, self._server = client, Peer(h11.CLIENT, link.stream)
        self._request, self._mask, self._stall_seconds = request, mask, stall_seconds
        self._is_reused = link.is_used
        self._upload: threading.Thread | None = None
        self._upload_error: Exception | None = None
        self._is_sent = self._is_redirected = False

    def forward(
        self, target: bytes, headers: Headers, follower: RedirectFollower | None = None
    ) -> bool:
        """Returns whether both connections can take another request."""
        try:
            self._send_request(target, headers)
            response = self._read_response()
            if follower:
                response = self._follow(response, follower)
            try:
                if isinstance(response, h11.InformationalResponse):
                    self._switch_protocols(response)
                    return False
                if response.status_code == 401 and self._mask and self._mask.on_rejection:
                    self._mask.on_rejection()
                return self._send_response(response)
            except (OSError, h11.ProtocolError):
                # It is too late for a refusal, so a reset tells the client that the answer is cut.
                raise ConnectionAbortedError from None
        finally:
            self._stop_upload()

    def _send_request(self, target: bytes, headers: Headers) -> None:
        length = int(value_of(headers, b"content-length") or 0)
        has_body = bool(length or value_of(headers, b"transfer-encoding"))
        if not has_body and (upgrade := self._allowed_upgrade()):
            headers = [*headers, (b"Connection", b"Upgrade"), (b"Upgrade", upgrade)]
        if self._client.parser.they_are_waiting_for_100_continue:
            self._client.send(h11.InformationalResponse(status_code=100, headers=[]))
        self._pass_on(h11.Request(method=self._request.method, target=target, headers=headers))
        if has_body:
            # In a thread, because a server may answer before it has read the body.
            upload = threading.Thread(target=self._send_body, name="cerco-egress", daemon=True)
            upload.start()
            self._upload = upload
        else:
            self._send_body()

    def _follow(self, response: _Answer, follower: RedirectFollower) -> _Answer:
        while isinstance(response, h11.Response) and (hop := follower.next_request(response)):
            link, request = hop
            self._server = Peer(h11.CLIENT, link.stream)
            self._is_reused, self._is_redirected = False, True
            self._pass_on(request)
            self._pass_on(h11.EndOfMessage())
            response = self._read_response()
        return response

    def _allowed_upgrade(self) -> bytes | None:
        """Drops an upgrade to a protocol that could carry unjudged requests, such as HTTP/2."""
        upgrade = value_of(self._request.headers, b"upgrade") or b""
        if self._mask and self._mask.on_rejection:
            return None  # nothing in a WebSocket can be masked, and no agent's log-in needs one
        if self._mask:
            return upgrade if upgrade.lower() == b"websocket" else None
        is_web = any(word in upgrade.lower() for word in (b"h2", b"http/", b"tls/"))
        return None if is_web else upgrade

    def _send_body(self) -> None:
        try:
            while True:
                event = self._client.receive(time.monotonic() + self._stall_seconds)
                if not isinstance(event, h11.Data):
                    break
                if not self._pass_on(event):
                    return
            self._is_sent = self._pass_on(h11.EndOfMessage())  # trailers could restate a header
        except (OSError, h11.ProtocolError) as error:
            self._upload_error = error
            self._server.stream.abort()

    def _pass_on(self, event: h11.Event) -> bool:
        """Returns False if the server has stopped reading. Its answer may still say why."""
        try:
            self._server.send(event)
        except (OSError, h11.LocalProtocolError):
            return False
        return True

    def _stop_upload(self) -> None:
        if self._upload and self._upload.is_alive():
            self._server.stream.abort()
            self._upload.join(1)
            if self._upload.is_alive():  # it is waiting for the client
                self._client.stream.stop_receiving()
                self._upload.join()

    def _read_response(self) -> _Answer:
        has_begun = False
        try:
            self._wait_for_server()
            has_begun = bool(self._server.stream.peek(1, None))
            while isinstance(event := self._server.receive(None), _Answer):
                if event.status_code == 101 or isinstance(event, h11.Response):
                    return event
        except (OSError, h11.ProtocolError):
            pass
        if self._upload_error:
            raise self._upload_error
        if self._is_reused and not has_begun:
            # The server closed an idle connection just now. On a hang-up, clients try again.
            raise EOFError
        raise RefusedError(502, "the server gave no valid answer")

    def _wait_for_server(self) -> None:
        """Tells the server if the client hangs up meanwhile, so that it can stop its work."""
        client, server = self._client.stream, self._server.stream
        while self._upload and self._upload.is_alive():
            if first_readable([server], time.monotonic() + 0.25):
                return
        if server.is_broken:  # by a failed upload, which on Windows does not make it readable
            return
        if self._client.has_more or first_readable([server, client], None) is server:
            return
        if not client.peek(1, None):
            server.end_sending()

    def _switch_protocols(self, response: h11.InformationalResponse) -> None:
        headers = self._masked(response.headers.raw_items())
        self._client.send(
            h11.InformationalResponse(
                status_code=101, reason=b"Switching Protocols", headers=headers
            )
        )
        tunnel(self._client.release(), self._server.release())

    def _send_response(self, response: h11.Response) -> bool:
        mask = self._mask
        is_empty = self._request.method == b"HEAD" or response.status_code in (204, 304)
        if mask and not is_empty and tokens_of(response, b"content-encoding") - {b"identity"}:
            raise RefusedError(502, "the answer is compressed, so a secret in it cannot be masked")
        headers = self._masked(end_to_end(response))
        if value_of(headers, b"transfer-encoding"):
            headers = without(headers, [b"content-length"])
        length = value_of(headers, b"content-length")
        is_framed = is_empty or length or value_of(headers, b"transfer-encoding")
        # Under TLS, only the closing alert shows that such a body is whole. Were it sent in
        # chunks, the last chunk would vouch for it.
        ends_with_tls = not is_framed and not self._client.stream.is_plain
        is_kept = self._may_keep_alive(response) and not ends_with_tls
        if not is_kept:
            headers.append((b"Connection", b"close"))
        reason = mask.whole(response.reason) if mask else response.reason
        # A parser that has seen no request takes its peer for one that knows no chunks.
        writer = Peer(h11.SERVER, self._client.stream) if ends_with_tls else self._client
        writer.send(h11.Response(status_code=response.status_code, reason=reason, headers=headers))
        if length and not mask and not is_empty:
            is_whole = copy(self._server.release(), self._client.stream, int(length)) == int(length)
        else:
            self._send_parsed_body(writer)
            is_whole = True
        if self._upload and is_whole:
            # After an error, a server may neither read the rest nor hang up.
            self._upload.join(1 if response.status_code >= 300 else None)
        if not (is_kept and is_whole and self._is_sent):
            return False
        if self._upload:
            self._upload.join()
        self._client.release()
        return True

    def _may_keep_alive(self, response: h11.Response) -> bool:
        if self._is_redirected:
            return False  # the connection now leads to a host that the client may not use
        return _keeps_alive(self._request) and _keeps_alive(response)

    def _send_parsed_body(self, writer: Peer) -> None:
        mask = self._mask
        # A quiet stream of events must not outlive the client that asked for it.
        while isinstance(event := self._server.receive(None, self._wait_for_server), h11.Data):
            data = mask.feed(bytes(event.data)) if mask else event.data
            if data:
                writer.send(h11.Data(data=data))
        if mask and (data := mask.finish()):
            writer.send(h11.Data(data=data))
        writer.send(h11.EndOfMessage())
        self._server.release()

    def _masked(self, headers: Headers) -> Headers:
        if self._mask is None:
            return headers
        return [(self._mask.whole(name), self._mask.whole(value)) for name, value in headers]


def _keeps_alive(message: h11.Request | h11.Response) -> bool:
    return message.http_version >= b"1.1" and b"close" not in tokens_of(message, b"connection")
