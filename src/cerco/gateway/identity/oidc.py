"""JWTs from an OpenID Connect provider, checked against its published keys."""

import asyncio
import contextlib
import math
import time
from typing import Any

import jwt

from cerco.gateway.config.settings import Oidc
from cerco.gateway.identity.caller import Caller, account_on, unauthenticated
from cerco.gateway.outbound import Outbound, Request
from cerco.gateway.refusal import Refusal
from cerco.host.text import printable

# No HMAC: with it, a public key could be used as the shared secret.
_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "EdDSA")
_CLOCK_SKEW = 60
_KEYS_LIFETIME = 3600
# An unknown key may mean a rotation, or a stranger who wants us to flood the provider.
FETCH_INTERVAL = 10


class Provider:
    def __init__(self, name: str, channel: Oidc, outbound: Outbound) -> None:
        self._name, self._channel, self._outbound = name, channel, outbound
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._fetched = self._tried = -math.inf
        self._fetching = asyncio.Lock()

    def is_named_in(self, claims: dict[str, Any]) -> bool:
        return claims.get("iss") == self._channel.issuer and (
            self._channel.audience in _texts(claims.get("aud"))
        )

    async def caller(self, token: str) -> Caller:
        channel = self._channel
        try:
            key = await self._key(jwt.get_unverified_header(token).get("kid"))
            claims = jwt.decode(
                token,
                key.key,
                algorithms=[key.algorithm_name],
                issuer=channel.issuer,
                audience=channel.audience,
                leeway=_CLOCK_SKEW,
                options={"require": ["exp", "iss", "aud", channel.sender_claim]},
            )
        except jwt.PyJWTError as error:
            reason = f"this JWT is not valid: {printable(str(error))[:200]}."
            raise unauthenticated("jwt_invalid", reason) from None
        sender = claims[channel.sender_claim]
        if not isinstance(sender, str) or not sender or not sender.isprintable():
            raise unauthenticated("jwt_invalid", f'its "{channel.sender_claim}" is not a name.')
        proven = _texts(claims.get(channel.account_claim or channel.sender_claim))
        return Caller(account_on(channel, proven), self._name, sender, None, float(claims["exp"]))

    async def _key(self, key_id: str | None) -> jwt.PyJWK:
        if key_id not in self._keys or self._is_stale():
            async with self._fetching:
                if time.monotonic() - self._tried >= FETCH_INTERVAL:
                    await self._fetch()
        if self._is_stale():
            reason = "the provider's signing keys cannot be fetched. Check the channel's \"jwks\"."
            raise Refusal("route", "keys_unavailable", reason, 503, retry_after=FETCH_INTERVAL)
        if key_id not in self._keys:
            raise unauthenticated("jwt_invalid", "the provider does not publish this JWT's key.")
        return self._keys[key_id]

    def _is_stale(self) -> bool:
        return time.monotonic() - self._fetched > _KEYS_LIFETIME

    async def _fetch(self) -> None:
        with contextlib.suppress(Refusal, jwt.PyJWTError, AttributeError, TypeError, ValueError):
            request = Request("the provider", "GET", self._channel.jwks, timeout=5)
            published = jwt.PyJWKSet.from_dict((await self._outbound.read(request)).body).keys
            keys = [
                key
                for key in published
                if key.algorithm_name in _ALGORITHMS and key.public_key_use in (None, "sig")
            ]
            self._keys = {key.key_id: key for key in keys}
            if len(keys) == 1:
                self._keys[None] = keys[0]  # a JWT need not name the only key
            self._fetched = time.monotonic()
        self._tried = time.monotonic()


async def caller_of(token: str, providers: list[Provider]) -> Caller:
    """The unverified claims only choose whose keys to check it with."""
    try:
        claims = jwt.decode(token, options={"verify_signature": False})
    except (jwt.PyJWTError, RecursionError):
        raise unauthenticated("token_unknown", "this is neither a token nor a JWT.") from None
    for provider in providers:
        if provider.is_named_in(claims):
            return await provider.caller(token)
    raise unauthenticated("jwt_invalid", "no channel has this JWT's issuer and audience.")


def _texts(claim: Any) -> list[str]:
    values = claim if isinstance(claim, list) else [claim]
    return [value for value in values if isinstance(value, str)]
