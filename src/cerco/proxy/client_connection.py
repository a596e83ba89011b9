"""Serves one connection from the sandbox: detects its protocol, and sends any refusal in that."""

import contextlib
import re
import socket
import time
from collections.abc import Callable

import h11

from cerco.core.policy.addresses import Endpoint
from cerco.proxy import client_hello, socks
from cerco.proxy.dialler import DialPlan
from cerco.proxy.messages import refusal_response
from cerco.proxy.name_checks import check_hello, is_strict, mismatch
from cerco.proxy.refusal import RefusedError
from cerco.proxy.services import Services
from cerco.proxy.stream import Stream, TlsStream, await_final_data, first_readable
from cerco.proxy.tunnel import tunnel
from cerco.proxy.upstream import Upstream
from cerco.proxy.web import WebServer

_METHOD = re.compile(rb"(GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS|TRACE|CONNECT) [/*hH]")
_REQUEST_LINE = re.compile(rb"[!-~]+ [!-~]+ HTTP/1\.[01]\r?\n")
_SSH = b"SSH-"
_LINGER_SECONDS = 1


class ClientConnection:
    def __init__(
        self, services: Services, client: socket.socket, endpoint: Endpoint | None
    ) -> None:
        """`endpoint` is where a client that knows of no proxy is heading."""
        self._services, self._endpoint = services, endpoint
        self._network = services.dialler.network
        self._raw = Stream(client)
        self._client = self._raw  # it becomes a TlsStream if the proxy decrypts the connection
        self._upstream = Upstream(services.dialler)
        # How to tell the client of a refusal, in the protocol that it speaks by then.
        self._explain: Callable[[RefusedError], bytes] = refusal_response

    def serve(self) -> None:
        try:
            if self._endpoint:
                self._serve_direct(self._endpoint)
            else:
                self._serve_proxy()
        except RefusedError as error:
            self._refuse(error)
        except TimeoutError:
            self._refuse(RefusedError(408, "the request did not arrive in time"))
        except h11.RemoteProtocolError as error:
            status = error.error_status_hint
            self._refuse(RefusedError(status, "the request is malformed or too large"))
        except EOFError:
            pass  # one side has hung up, and closing tells the other
        except Exception as error:
            self._raw.break_off()
            self._upstream.abort()
            if not isinstance(error, OSError | h11.LocalProtocolError):
                raise
        finally:
            self._close()

    def abort(self, deadline: float) -> None:
        if link := self._upstream.link:
            await_final_data(self._raw, link.stream, deadline)
        self._raw.abort()
        self._upstream.abort()

    def _refuse(self, error: RefusedError) -> None:
        if error.denial:
            self._services.record(error.denial)
        if words := self._explain(error):
            with contextlib.suppress(OSError):
                self._client.send(words)
        else:
            self._raw.break_off()  # a clean end would pass for the server's empty answer

    def _close(self) -> None:
        with self._raw.socket, contextlib.suppress(OSError):
            link = self._upstream.link
            if self._raw.is_broken:
                self._upstream.abort()
            self._upstream.close()
            if self._raw.is_broken:
                return
            self._client.end_sending(like=link.stream if link else None)
            # Closing on unread data would reset the connection, and lose what was sent last.
            deadline = time.monotonic() + _LINGER_SECONDS
            while time.monotonic() < deadline and self._raw.receive(deadline):
                pass

    def _serve_proxy(self) -> None:
        deadline = time.monotonic() + self._services.timeouts.head
        if self._client.peek(1, deadline).startswith(socks.VERSION):
            self._explain = lambda error: socks.reply(error.status)
            wanted = socks.read_request(self._client, self._services.password, deadline)
            self._serve_tunnel(wanted, socks.reply(200))
        elif endpoint := self._serve_http(None):
            self._serve_tunnel(endpoint, b"HTTP/1.1 200 Connection established\r\n\r\n")

    def _serve_direct(self, endpoint: Endpoint) -> None:
        # The client has sent nothing yet, so only the port hints at its protocol.
        if endpoint.port == 443:
            self._explain = lambda _: client_hello.ACCESS_DENIED_ALERT
        elif endpoint.port != 80:
            self._explain = lambda _: b""
        self._serve_tunnel(endpoint, b"")

    def _serve_http(self, fixed: DialPlan | None) -> Endpoint | None:
        self._explain = refusal_response
        return WebServer(self._services, self._client, self._upstream, fixed).serve()

    def _serve_tunnel(self, endpoint: Endpoint, go_ahead: bytes) -> None:
        """Connects, sends the client `go_ahead`, and tells the protocol from its first bytes."""
        plan = self._upstream.open(endpoint)
        self._client.send(go_ahead)
        self._explain = lambda _: b""
        must_check = is_strict(self._network, endpoint)
        first = b"" if not must_check and self._is_servers_turn() else self._first_bytes()
        if first.startswith(client_hello.HANDSHAKE) and (must_check or first[1:2] == b"\x03"):
            self._serve_tls(plan)
        elif self._network.credentials_for(endpoint):
            self._serve_http(plan)
        elif must_check and first.startswith(_SSH):
            self._serve_ssh(plan)
        elif must_check or _is_http(first):
            self._serve_http(plan)
        else:
            tunnel(self._client, self._upstream.for_tunnel(plan))

    def _is_servers_turn(self) -> bool:
        """Waits for either side to speak. In some protocols, such as SMTP, the server is first."""
        link = self._upstream.link
        return bool(link and first_readable([self._client, link.stream], None) is link.stream)

    def _first_bytes(self) -> bytes:
        # Clients open connections before they need them, so the longer timeout applies.
        return self._client.peek(1, time.monotonic() + self._services.timeouts.idle)

    def _serve_tls(self, plan: DialPlan) -> None:
        self._explain = lambda _: client_hello.ACCESS_DENIED_ALERT
        deadline = time.monotonic() + self._services.timeouts.head
        check_hello(self._network, plan.endpoint, self._client, deadline)
        if self._network.credentials_for(plan.endpoint):
            assert self._services.authority is not None
            context = self._services.authority.server_context(plan.endpoint.host)
            self._client = TlsStream(self._client, context, None, deadline)
            self._serve_http(plan)
        else:
            tunnel(self._client, self._upstream.for_tunnel(plan))

    def _serve_ssh(self, plan: DialPlan) -> None:
        """The server must greet as ssh does, since a web server takes "SSH-2.0-x" for a method."""
        server, greeting = self._upstream.for_tunnel(plan), b""
        with contextlib.suppress(TimeoutError):
            greeting = server.peek(len(_SSH), time.monotonic() + self._services.timeouts.head)
        if not greeting.startswith(_SSH):
            raise mismatch(plan.endpoint, "it speaks ssh, and the server does not")
        tunnel(self._client, server)


def _is_http(first: bytes) -> bool:
    """Other protocols have a GET too, so a whole first line must be a request line."""
    return bool(_REQUEST_LINE.match(first) if b"\n" in first else _METHOD.match(first))
