"""The connection to the server that one client is using. It is dialled again when need be."""

import socket
from typing import Literal, NamedTuple

from cerco.core.policy.addresses import Endpoint
from cerco.proxy.dialler import Dialler, DialPlan
from cerco.proxy.stream import Stream, first_readable


class UpstreamConnection(NamedTuple):
    stream: Stream
    plan: DialPlan
    # "proxy": it ends at a company's proxy, which takes requests with full URLs.
    kind: Literal["plain", "secure", "proxy"]
    is_used: bool = False


class Upstream:
    def __init__(self, dialler: Dialler) -> None:
        self._dialler = dialler
        self.link: UpstreamConnection | None = None
        self._raw: Stream | None = None  # set while handshakes are still under way
        self._is_aborted = False

    def open(self, endpoint: Endpoint) -> DialPlan:
        """Connects at once, so that the client learns of a failure as it would without us."""
        plan = self._dialler.plan_for(endpoint, is_plain_http=endpoint.port == 80)
        # A company's proxy takes plain HTTP request by request, and seldom through a tunnel.
        if not (plan.proxy and endpoint.port == 80):
            self._dial(plan, tunnel=True)
        return plan

    def plan_for(self, endpoint: Endpoint, *, is_secure: bool) -> DialPlan:
        if self.link and self.link.plan.endpoint == endpoint:
            return self.link.plan
        return self._dialler.plan_for(endpoint, is_plain_http=not is_secure)

    def for_tunnel(self, plan: DialPlan) -> Stream:
        return (self.link or self._dial(plan, tunnel=True)).stream

    def for_request(self, plan: DialPlan, *, is_secure: bool) -> UpstreamConnection:
        """Reuses the open connection if it suits this request, and dials a new one otherwise."""
        link = self.link
        if (
            link is None
            or link.plan != plan
            or (link.is_used and (link.kind == "secure") != is_secure)
            # Anything to read between requests means that the server has hung up.
            or first_readable([link.stream], 0)
        ):
            link = self._dial(plan, tunnel=is_secure)
        if is_secure and link.kind != "secure":
            stream = self._dialler.secure(link.stream, plan.endpoint)
            link = UpstreamConnection(stream, plan, "secure")
        self.link = link._replace(is_used=True)
        return link

    def abort(self) -> None:
        """Resets the connection, even one that is being dialled. Any thread may call this."""
        self._is_aborted = True
        if raw := self._raw:
            raw.abort()

    def close(self) -> None:
        raw = self._raw
        self._raw = self.link = None
        if raw:
            if not raw.is_broken:
                raw.end_sending()  # a forked copy of this process may hold the socket too
            raw.socket.close()

    def _dial(self, plan: DialPlan, *, tunnel: bool) -> UpstreamConnection:
        self.close()
        stream = self._dialler.dial(plan, self._keep, tunnel=tunnel)
        self.link = UpstreamConnection(
            stream, plan, "proxy" if plan.proxy and not tunnel else "plain"
        )
        return self.link

    def _keep(self, connection: socket.socket) -> Stream:
        self._raw = Stream(connection)
        if self._is_aborted:
            raise ConnectionAbortedError
        return self._raw
