"""Layer 7: no more than the connected account may do, at no other place than the tool names."""

import re
import unicodedata
from typing import Any
from urllib.parse import quote, urlencode

from cerco.gateway import jsontext
from cerco.gateway.config.agent import PLACEHOLDER, Http
from cerco.gateway.config.secrets import Secrets
from cerco.gateway.config.settings import Connection
from cerco.gateway.outbound import Outbound, Request
from cerco.gateway.refusal import Json, Refusal

# Escaping these is not enough: some servers decode a path once, or twice, before they route it.
_LEAVES_SEGMENT = re.compile(r"[/\\%?#;\x00-\x1f\x7f]|\.\.|^[.\s]*$")
_LONGEST_URL = 8000


def check_scopes(tool: Http, connection: Connection, agent: str) -> None:
    if agent not in connection.agents:
        reason = f'the connection "{tool.connection}" does not list this agent under "agents".'
        raise Refusal("external", "connection_not_granted", reason)
    if missing := [scope for scope in tool.scopes if scope not in connection.scopes]:
        reason = f'the connection "{tool.connection}" lacks the scope {", ".join(missing)}.'
        raise Refusal("external", "missing_scope", reason)


class Connections:
    def __init__(self, known: dict[str, Connection], secrets: Secrets, outbound: Outbound) -> None:
        self._known, self._secrets, self._outbound = known, secrets, outbound

    def prepare(self, agent: str, tool: Http, arguments: Json) -> Request:
        """Arguments that the path does not take go to the query, or to a JSON body."""
        connection = self._known[tool.connection]
        check_scopes(tool, connection, agent)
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
        headers = {}
        if connection.token:
            token = self._secrets[connection.token]
            name = connection.header or "Authorization"
            headers[name] = token if connection.header else f"Bearer {token}"
        service, body = f'the connection "{tool.connection}"', rest if has_body else None
        return Request(service, tool.method, url, headers, body, connection.timeout)

    async def send(self, tool: Http, request: Request) -> Json:
        send = self._outbound.write if tool.effect == "write" else self._outbound.read
        reply = await send(request)
        return {"status": reply.status, "body": reply.body}


def _segment(name: str, arguments: Json) -> str:
    value = arguments[name]
    folded = unicodedata.normalize("NFKC", str(value))  # as a server may, with full-width dots
    if type(value) not in (str, int) or _LEAVES_SEGMENT.search(folded):
        reason = f'"{name}" must be one segment of a path: not empty, and without .. / \\ % ? # ;'
        raise Refusal("external", "path_escape", reason)
    return quote(str(value), safe="")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else jsontext.canonical(value)
