"""Entra leaves the groups out of a token whose holder has too many. Microsoft Graph knows them."""

import time
from collections.abc import Awaitable, Callable
from urllib.parse import quote, urlsplit

from cerco.gateway.config.settings import Oidc
from cerco.gateway.outbound import Outbound, OutboundRequest
from cerco.gateway.refusal import Json, Refusal

_LIFETIME = 300  # of an answer
_GROUPS_AT_ONCE = 20  # Graph's limit


def has_overage(claims: Json) -> bool:
    names = claims.get("_claim_names")
    is_elsewhere = isinstance(names, dict) and "groups" in names
    return "groups" not in claims and (is_elsewhere or bool(claims.get("hasgroups")))


class Graph:
    def __init__(
        self,
        channel: Oidc,
        grant: Callable[[dict[str, str], str], Awaitable[str]],
        outbound: Outbound,
    ) -> None:
        self._channel, self._grant, self._outbound = channel, grant, outbound
        self._known: dict[str, tuple[float, list[str]]] = {}

    async def groups_of(self, claims: Json) -> list[str]:
        """Gives the person's groups among the channel's. It never asks the token's own address."""
        person, now = claims.get("oid"), time.monotonic()
        if not self._channel.graph or not isinstance(person, str):
            # To go on without them would silently give this person everyone else's account.
            raise Refusal(
                "route",
                "groups_overage",
                "this person is in more groups than a token can list. Give the channel a "
                '"graph" to ask, or have Entra list only the groups assigned to the application.',
            )
        self._known = {who: each for who, each in self._known.items() if now < each[0]}
        if person not in self._known:
            try:
                groups = await self._ask(self._channel.graph, person)
            except Refusal as refusal:
                reason = f"this person's groups cannot be looked up: {refusal.reason}"
                raise Refusal("route", "groups_unavailable", reason, 503) from None
            self._known[person] = (now + _LIFETIME, groups)
        return self._known[person][1]

    async def _ask(self, graph: str, person: str) -> list[str]:
        scope = urlsplit(graph)._replace(path="/.default").geturl()
        token = await self._grant(
            {"grant_type": "client_credentials", "scope": scope}, "access_token"
        )
        url = f"{graph.rstrip('/')}/directoryObjects/{quote(person, safe='')}/checkMemberGroups"
        headers, listed, found = {"Authorization": f"Bearer {token}"}, [*self._channel.accounts], []
        for start in range(0, len(listed), _GROUPS_AT_ONCE):
            body = {"groupIds": listed[start : start + _GROUPS_AT_ONCE]}
            reply = await self._outbound.read(OutboundRequest("Graph", "POST", url, headers, body))
            if not isinstance(groups := reply.field("value"), list):
                raise Refusal("external", "unavailable", f"Graph answered {reply.status}.")
            found += groups
        return found
