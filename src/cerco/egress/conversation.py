"""One connection from the sandbox, from its first byte to its last."""

import base64
import contextlib
import hmac
import re
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple
from urllib.parse import urlsplit

import h11

from cerco.activity.denials import Denial
from cerco.egress import hello, socks
from cerco.egress.dialler import Dialler, Route
from cerco.egress.forward import Exchange
from cerco.egress.messages import LARGEST_HEAD, end_to_end, next_event, refusal_response, value_of
from cerco.egress.refusal import RefusedError, blocked
from cerco.egress.stream import Stream, TlsStream, first_readable
from cerco.egress.tunnel import tunnel
from cerco.egress.vault import Vault
from cerco.policy.addresses import Endpoint, bracketed, parse_endpoint
from cerco.policy.decision import Decision
from cerco.policy.network import WEB_PORTS, denial_of
from cerco.policy.rules import BUILT_IN

if TYPE_CHECKING:
    from cerco.egress.authority import Authority

HEAD_SECONDS = 15
# Clients open connections ahead of need, and keep them between requests.
IDLE_SECONDS = 120
PROXY_USER = "cerco"

_METHOD = re.compile(rb"(GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS|TRACE|CONNECT) [/*hH]")
_REQUEST_LINE = re.compile(rb"[!-~]+ [!-~]+ HTTP/1\.[01]\r?\n")


class Services(NamedTuple):
    """What the conversations of one sandbox share."""

    dialler: Dialler
    vault: Vault
    authority: "Authority | None"
    password: str | None  # needed where other programs can reach the proxy's port
    record: Callable[[Denial], None]


class _Link(NamedTuple):
    """The connection to the server."""

    stream: Stream
    route: Route
    # "fresh": nothing has been sent on it. "proxy": a company's proxy takes its requests.
    use: Literal["fresh", "plain", "secure", "proxy"]


class Conversation:
    def __init__(
        self, services: Services, client: socket.socket, endpoint: Endpoint | None
    ) -> None:
        """`endpoint` is where a client that knows of no proxy is heading."""
        self._endpoint = endpoint
        self._services, self._dialler = services, services.dialler
        self._client = Stream(client)
        self._streams = [self._client]
        self._link: _Link | None = None
        self._is_aborted = False
        # How to tell the client of a refusal, in the protocol that it speaks by then.
        self._explain: Callable[[RefusedError], bytes] = refusal_response

    def serve(self) -> None:
        try:
            try:
                self._serve_direct(self._endpoint) if self._endpoint else self._serve_proxy()
            except TimeoutError:
                raise RefusedError(408, "the request did not arrive in time") from None
            except h11.RemoteProtocolError as error:
                raise RefusedError(
                    error.error_status_hint, "the request is malformed or too large"
                ) from None
        except RefusedError as error:
            self._refuse(error)
        except (OSError, EOFError, h11.LocalProtocolError):
            pass  # one side has gone, and closing tells the other
        finally:
            self._client.end_sending()
            for stream in self._streams:
                stream.socket.close()

    def abort(self) -> None:
        self._is_aborted = True
        for stream in list(self._streams):
            stream.abort()

    def _refuse(self, error: RefusedError) -> None:
        if error.denial:
            self._services.record(error.denial)
        with contextlib.suppress(OSError):
            self._client.send(self._explain(error))
            self._client.end_sending()
            # Closing on unread data would reset the connection, and lose the explanation.
            deadline = time.monotonic() + 1
            while time.monotonic() < deadline and self._client.receive(deadline):
                pass

    def _serve_proxy(self) -> None:
        deadline = time.monotonic() + HEAD_SECONDS
        if not self._client.peek(1, deadline).startswith(socks.VERSION):
            self._serve_http(None)
            return
        self._explain = lambda error: socks.reply(error.status)
        route = self._open(socks.read_request(self._client, self._services.password, deadline))
        self._client.send(socks.reply(200))
        self._inspect(route)

    def _serve_direct(self, endpoint: Endpoint) -> None:
        if endpoint.port != 80:
            self._explain = lambda _: hello.ACCESS_DENIED_ALERT if endpoint.port == 443 else b""
        self._inspect(self._open(endpoint))

    def _open(self, endpoint: Endpoint) -> Route:
        route = self._dialler.route(endpoint, is_plain_http=endpoint.port == 80)
        # A company's proxy takes plain HTTP request by request, and seldom through a tunnel.
        if not (route.proxy and endpoint.port == 80):
            self._dial(route, tunnel=True)
        return route

    def _dial(self, route: Route, *, tunnel: bool) -> Stream:
        for stale in self._streams[1:]:
            self._streams.remove(stale)
            stale.socket.close()
        stream = self._dialler.dial(route, self._keep, tunnel=tunnel)
        self._link = _Link(stream, route, "proxy" if route.proxy and not tunnel else "fresh")
        return stream

    def _keep(self, connection: socket.socket) -> Stream:
        self._streams.append(stream := Stream(connection))
        if self._is_aborted:
            raise ConnectionAbortedError
        return stream

    def _inspect(self, route: Route) -> None:
        """Holds the client to the name that was allowed, since one address may serve many."""
        endpoint, upstream = route.endpoint, self._link and self._link.stream
        self._explain = lambda _: b""
        has_credential = bool(self._dialler.network.credentials_for(endpoint))
        is_strict = has_credential or (
            endpoint.port in WEB_PORTS and not self._is_by_address(endpoint)
        )
        if upstream and not is_strict and not self._client.unread:
            is_servers_turn = upstream.unread or not upstream.is_plain
            if is_servers_turn or first_readable([self._client, upstream], None) is upstream:
                tunnel(self._client, upstream)
                return
        first = self._client.peek(1, time.monotonic() + IDLE_SECONDS)
        deadline = time.monotonic() + HEAD_SECONDS
        if first.startswith(hello.HANDSHAKE) and (is_strict or first[1:2] == b"\x03"):
            self._explain = lambda _: hello.ACCESS_DENIED_ALERT
            self._check_server_name(endpoint, deadline, is_strict=is_strict)
            if has_credential:
                assert self._services.authority is not None
                context = self._services.authority.server_context(endpoint.host)
                self._client = TlsStream(self._client, context, None, deadline)
                self._serve_http(route)
                return
        elif has_credential or _is_http(first) or (is_strict and not first.startswith(b"SSH-2.0-")):
            self._serve_http(route)
            return
        tunnel(self._client, upstream or self._dial(route, tunnel=True))

    @staticmethod
    def _is_by_address(endpoint: Endpoint) -> bool:
        """Then no name was allowed, and any may be asked for, unless a rule denies it."""
        return not isinstance(endpoint.host, str) or endpoint.host == "localhost"

    def _check_server_name(self, endpoint: Endpoint, deadline: float, *, is_strict: bool) -> None:
        try:
            name = hello.peek_server_name(self._client, deadline)
        except ValueError:
            raise self._mismatch(endpoint, "its TLS handshake is malformed") from None
        if name is not None:
            self._check_name(endpoint, name, "TLS server name")
        elif is_strict and not self._is_by_address(endpoint):
            raise self._mismatch(endpoint, "its TLS handshake names no server")

    def _check_name(self, endpoint: Endpoint, written: str, what: str) -> None:
        try:
            named = parse_endpoint(written, endpoint.port).host
        except ValueError:
            raise self._mismatch(endpoint, f"its {what} is malformed") from None
        if named == endpoint.host:
            return
        if refusal := denial_of(self._dialler.network, named, endpoint.port):
            raise blocked(Endpoint(named, endpoint.port), refusal)
        if not self._is_by_address(endpoint) or self._dialler.network.credentials_for(endpoint):
            raise self._mismatch(endpoint, f"its {what} is {named}")

    @staticmethod
    def _mismatch(endpoint: Endpoint, reason: str) -> RefusedError:
        fix = "connect to the host that you ask for by name"
        return blocked(endpoint, Decision(False, "network.names", BUILT_IN, reason, fix))

    def _serve_http(self, fixed: Route | None) -> None:
        """Every request is judged. With a `fixed` route, the client takes us for the server."""
        self._explain = refusal_response
        while True:
            parser = h11.Connection(h11.SERVER, LARGEST_HEAD)
            request = next_event(parser, self._client, time.monotonic() + HEAD_SECONDS)
            if not isinstance(request, h11.Request):
                return
            if fixed is None:
                self._check_password(request)
            if request.method == b"CONNECT":
                self._serve_connect(parser, request, is_proxy=fixed is None)
                return
            exchange = Exchange(self._client, parser, request)
            try:
                if not self._forward(exchange, request, fixed):
                    return
            except (TimeoutError, h11.ProtocolError):
                if exchange.has_answered:
                    return
                raise
            if not self._has_next_request():
                return

    def _has_next_request(self) -> bool:
        """When the server hangs up on an idle connection, so do we: clients expect that."""
        deadline = time.monotonic() + IDLE_SECONDS
        if self._client.is_plain and self._link and not self._client.unread:
            return first_readable([self._client, self._link.stream], deadline) is self._client
        try:
            return bool(self._client.peek(1, deadline))
        except TimeoutError:
            return False

    def _serve_connect(
        self, parser: h11.Connection, request: h11.Request, *, is_proxy: bool
    ) -> None:
        try:
            endpoint = parse_endpoint(request.target.decode(), 443)
        except ValueError:
            raise RefusedError(400, "CONNECT needs HOST:PORT") from None
        if not is_proxy:
            raise RefusedError(405, "an allowed host cannot be used as a proxy")
        route = self._open(endpoint)
        self._client.unread = parser.trailing_data[0]
        self._client.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
        self._inspect(route)

    def _forward(self, exchange: Exchange, request: h11.Request, fixed: Route | None) -> bool:
        if value_of(request.headers, b"transfer-encoding") and value_of(
            request.headers, b"content-length"
        ):
            raise RefusedError(400, "the request has two lengths")
        endpoint, target, is_secure = self._destination(request, fixed)
        route = fixed or (
            self._link.route if self._link and self._link.route.endpoint == endpoint else None
        )
        route = route or self._dialler.route(endpoint, is_plain_http=not is_secure)
        headers, mask = end_to_end(request), None
        if (host := value_of(headers, b"host")) is not None:
            self._check_name(endpoint, host.decode("latin-1"), "Host header")
        else:
            headers.insert(0, (b"Host", str(endpoint).encode()))
        if credentials := self._dialler.network.credentials_for(endpoint):
            if not is_secure and not route.stays_on_this_machine:
                reason = "plain HTTP would expose its credential"
                raise blocked(
                    endpoint, Decision(False, "credentials.tls", BUILT_IN, reason, "use https")
                )
            method = request.method.decode()
            target, headers, mask = self._services.vault.authorise(
                credentials, endpoint, method, target, headers
            )
        upstream = self._upstream_for(route, is_secure=is_secure)
        if route.proxy and self._link and self._link.use == "proxy":
            target, headers = f"http://{endpoint}{target}", [*headers, *route.proxy.headers]
        return exchange.forward(upstream, target.encode(), headers, mask)

    def _destination(self, request: h11.Request, fixed: Route | None) -> tuple[Endpoint, str, bool]:
        """The endpoint, the path with its query, and whether to use TLS."""
        target, is_secure = request.target.decode(), not self._client.is_plain
        if fixed and (target.startswith("/") or target == "*"):
            return fixed.endpoint, target, is_secure
        try:
            url = urlsplit(target)
            port = {"http": 80, "https": 443}[url.scheme]
            endpoint = parse_endpoint(url.netloc.rpartition("@")[2], port)
        except (ValueError, KeyError):
            raise RefusedError(400, "a request to a proxy needs a full http:// URL") from None
        path = (url.path or "/") + ("?" + url.query if "?" in target else "")
        if fixed:
            self._check_name(fixed.endpoint, bracketed(endpoint.host), "URL's host")
            return fixed.endpoint, path, is_secure
        return endpoint, path, url.scheme == "https"

    def _upstream_for(self, route: Route, *, is_secure: bool) -> Stream:
        link, fitting = self._link, ("secure",) if is_secure else ("plain", "proxy")
        # Anything to read between requests means that the server has hung up.
        is_alive = link is not None and link.route == route and not first_readable([link.stream], 0)
        if link and is_alive and link.use in fitting:
            return link.stream
        is_fresh = link and is_alive and link.use == "fresh"
        stream = link.stream if link and is_fresh else self._dial(route, tunnel=is_secure)
        if is_secure:
            self._link = _Link(self._dialler.secure(stream, route.endpoint), route, "secure")
        elif is_fresh or not route.proxy:
            self._link = _Link(stream, route, "plain")
        assert self._link is not None
        return self._link.stream

    def _check_password(self, request: h11.Request) -> None:
        if password := self._services.password:
            expected = base64.b64encode(f"{PROXY_USER}:{password}".encode())
            given = (value_of(request.headers, b"proxy-authorization") or b"").rpartition(b" ")[2]
            if not hmac.compare_digest(given, expected):
                raise RefusedError(
                    407, "this proxy serves one sandbox; use its HTTPS_PROXY variable"
                )


def _is_http(first: bytes) -> bool:
    """Other protocols have a GET too, so a whole first line must be a request line."""
    return bool(_REQUEST_LINE.match(first) if b"\n" in first else _METHOD.match(first))
