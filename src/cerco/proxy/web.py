"""Serving a client that speaks HTTP. Each of its requests is judged by itself."""

import base64
import hmac
import time
from typing import NamedTuple
from urllib.parse import urlsplit

import h11

from cerco.core.policy.addresses import Endpoint, bracketed, parse_endpoint
from cerco.core.policy.rules import BUILT_IN, Decision
from cerco.proxy.dialler import DialPlan
from cerco.proxy.forward import HttpExchange
from cerco.proxy.messages import Headers, Peer, end_to_end, value_of
from cerco.proxy.name_checks import check_name
from cerco.proxy.redirects import RedirectFollower, is_download
from cerco.proxy.refusal import RefusedError, blocked
from cerco.proxy.services import PROXY_USER, Services
from cerco.proxy.stream import Stream, first_readable
from cerco.proxy.upstream import Upstream
from cerco.proxy.vault import ECHOING_METHODS, Mask


class _Destination(NamedTuple):
    plan: DialPlan
    target: str  # the path with its query
    is_secure: bool


class WebServer:
    """Reads the requests of one connection, and forwards those that the policy allows."""

    def __init__(
        self, services: Services, client: Stream, upstream: Upstream, fixed: DialPlan | None
    ) -> None:
        """With a `fixed` plan the client takes us for the server, and otherwise for a proxy."""
        self._services, self._network = services, services.dialler.network
        self._client, self._upstream, self._fixed = client, upstream, fixed

    def serve(self) -> Endpoint | None:
        """Returns where the client wants a tunnel, if it asks for one."""
        while True:
            client = Peer(h11.SERVER, self._client)
            request = client.receive(time.monotonic() + self._services.timeouts.head)
            if not isinstance(request, h11.Request):
                return None
            if not request.http_version.startswith(b"1."):
                raise RefusedError(400, "without TLS of its own, a client must speak HTTP/1")
            if self._fixed is None:
                self._check_password(request)
            if request.method == b"CONNECT":
                client.release()
                return self._tunnel_target(request)
            if not self._forward(client, request) or not self._has_next_request():
                return None

    def _check_password(self, request: h11.Request) -> None:
        if password := self._services.password:
            expected = base64.b64encode(f"{PROXY_USER}:{password}".encode())
            given = (value_of(request.headers, b"proxy-authorization") or b"").rpartition(b" ")[2]
            if not hmac.compare_digest(given, expected):
                raise RefusedError(
                    407, "this proxy serves one sandbox; use its HTTPS_PROXY variable"
                )

    def _tunnel_target(self, request: h11.Request) -> Endpoint:
        if self._fixed:
            raise RefusedError(405, "an allowed host cannot be used as a proxy")
        try:
            return parse_endpoint(request.target.decode(), 443)
        except ValueError:
            raise RefusedError(400, "CONNECT needs HOST:PORT") from None

    def _has_next_request(self) -> bool:
        """When the server hangs up on an idle connection, so do we: clients expect that."""
        assert self._upstream.link is not None
        deadline = time.monotonic() + self._services.timeouts.idle
        return first_readable([self._client, self._upstream.link.stream], deadline) is self._client

    def _forward(self, client: Peer, request: h11.Request) -> bool:
        """Returns whether the connection can take another request."""
        if {b"transfer-encoding", b"content-length"} <= {name for name, _ in request.headers}:
            raise RefusedError(400, "the request has two lengths")
        destination = self._destination(request.target.decode())
        plan, method = destination.plan, request.method
        target, headers, mask = self._judge(request, destination)
        link = self._upstream.for_request(plan, is_secure=destination.is_secure)
        if plan.proxy and link.kind == "proxy":
            if plan.proxy.headers and method.decode().upper() in ECHOING_METHODS:
                raise RefusedError(405, "the answer would show the company proxy's password")
            target = f"http://{plan.endpoint}{'' if target == '*' else target}"
            headers = [*headers, *plan.proxy.headers]
        exchange = HttpExchange(client, request, link, mask, self._services.timeouts.idle)
        follower = None
        if plan.endpoint in self._network.relayed and is_download(request, target):
            follower = RedirectFollower(self._services.dialler, self._upstream)
        return exchange.forward(target.encode(), headers, follower)

    def _destination(self, target: str) -> _Destination:
        fixed, is_secure = self._fixed, not self._client.is_plain
        if fixed and fixed.endpoint in self._network.relayed:
            is_secure = True
        if fixed and (target.startswith("/") or target == "*"):
            return _Destination(fixed, target, is_secure)
        try:
            url = urlsplit(target)
            port = {"http": 80, "https": 443}[url.scheme]
            endpoint = parse_endpoint(url.netloc.rpartition("@")[2], port)
        except (ValueError, KeyError):
            raise RefusedError(400, "a request to a proxy needs a full http:// URL") from None
        path = (url.path or "/") + ("?" + url.query if "?" in target else "")
        if fixed:
            named = bracketed(endpoint.host).encode()
            check_name(self._network, fixed.endpoint, named, "URL's host")
            return _Destination(fixed, path, is_secure)
        is_secure = url.scheme == "https" or endpoint in self._network.relayed
        return _Destination(self._upstream.plan_for(endpoint, is_secure=is_secure), path, is_secure)

    def _judge(
        self, request: h11.Request, destination: _Destination
    ) -> tuple[str, Headers, Mask | None]:
        """Returns the target and headers to send, with the credential if there is one."""
        plan, target, is_secure = destination
        endpoint, headers = plan.endpoint, end_to_end(request)
        if (host := value_of(headers, b"host")) is not None:
            check_name(self._network, endpoint, host, "Host header")
        else:
            headers.insert(0, (b"Host", str(endpoint).encode()))
        if not (credentials := self._network.credentials_for(endpoint)):
            return target, headers, None
        if not is_secure and not plan.stays_on_this_machine:
            reason = "plain HTTP would expose its credential"
            decision = Decision(False, "credentials.tls", BUILT_IN, reason, "use https")
            raise blocked(endpoint, decision)
        method = request.method.decode()
        vault, dialler = self._services.vault, self._services.dialler
        return vault.authorise(credentials, endpoint, method, target, headers, dialler)
