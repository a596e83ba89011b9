"""Layer 7: no more than the connected account may do, at no other place than the tool names."""

import re
import unicodedata
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import quote, urlencode

from cerco.gateway import jsontext
from cerco.gateway.config.agent import Http
from cerco.gateway.config.current import CurrentConfig
from cerco.gateway.config.settings import ConnectionSettings
from cerco.gateway.config.wording import PLACEHOLDER
from cerco.gateway.outbound import Outbound, OutboundRequest
from cerco.gateway.refusal import Json, Refusal

# Escaping these is not enough: some servers decode a path once, or twice, before they route it.
_LEAVES_SEGMENT = re.compile(r"[/\\%?#;\x00-\x1f\x7f]|\.\.|^[.\s]*$")
_LONGEST_URL = 8000

# A call that is ready to be made. A write is given its idempotency key.
Work = Callable[[str | None], Awaitable[Json]]


def check_grant(
    name: str, connection: ConnectionSettings, agent: str, scopes: Sequence[str] = ()
) -> None:
    if agent not in connection.agents:
        reason = f'the connection "{name}" does not list this agent under "agents".'
        raise Refusal("external", "connection_not_granted", reason)
    if missing := [scope for scope in scopes if scope not in connection.scopes]:
        reason = f'the connection "{name}" lacks the scope {", ".join(missing)}.'
        raise Refusal("external", "missing_scope", reason)


class Connections:
    def __init__(self, current: CurrentConfig, outbound: Outbound) -> None:
        self._current, self._outbound = current, outbound

    def granted(
        self, name: str, agent: str, scopes: Sequence[str] = ()
    ) -> tuple[ConnectionSettings, dict[str, str]]:
        """Gives a connection that the agent may use, and the headers with its credential."""
        connection = self._current.settings.connections[name]
        check_grant(name, connection, agent, scopes)
        if not connection.token:
            return connection, {}
        token = self._current.secrets[connection.token]
        if connection.header:
            return connection, {connection.header: token}
        return connection, {"Authorization": f"Bearer {token}"}

    def prepare(self, agent: str, tool: Http, arguments: Json) -> Work:
        """Arguments that the path does not take go to the query, or to a JSON body."""
        connection, headers = self.granted(tool.connection, agent, tool.scopes)
        path = PLACEHOLDER.sub(lambda found: _segment(found[1], arguments), tool.path)
        used = PLACEHOLDER.findall(tool.path)
        rest = {name: value for name, value in arguments.items() if name not in used}
        url, has_body = connection.url.rstrip("/") + path, tool.method not in ("GET", "DELETE")
        if rest and not has_body:
            lists = {
                name: each if isinstance(each, list) else [each] for name, each in rest.items()
            }
            url += "?" + urlencode([(name, _text(x)) for name, each in lists.items() for x in each])
        if len(url) > _LONGEST_URL:
            reason = f"the arguments make a URL of over {_LONGEST_URL} characters. Shorten them."
            raise Refusal("external", "url_too_long", reason, 422)
        service, body = f'the connection "{tool.connection}"', rest if has_body else None
        request = OutboundRequest(service, tool.method, url, headers, body, connection.timeout)

        async def send(idempotency_key: str | None) -> Json:
            if tool.effect == "read":
                reply = await self._outbound.read(request)
            else:
                keyed = headers | {connection.idempotency_header: idempotency_key or ""}
                reply = await self._outbound.write(replace(request, headers=keyed))
            return {"status": reply.status, "body": reply.body}

        return send


def _segment(name: str, arguments: Json) -> str:
    value = arguments[name]
    folded = unicodedata.normalize("NFKC", str(value))  # as a server may, with full-width dots
    if type(value) not in (str, int) or _LEAVES_SEGMENT.search(folded):
        reason = f'"{name}" must be one segment of a path: not empty, and without .. / \\ % ? # ;'
        raise Refusal("external", "path_escape", reason)
    return quote(str(value), safe="")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else jsontext.canonical(value)
