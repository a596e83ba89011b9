"""An OpenID Connect provider: its JWTs, checked against its published keys, and signing in."""

import asyncio
import base64
import contextlib
import hashlib
import math
import time
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import jwt

from cerco.core.host.text import printable
from cerco.gateway.config import values
from cerco.gateway.config.secrets import Secrets
from cerco.gateway.config.settings import Oidc
from cerco.gateway.identity.caller import Caller, account_on, unauthenticated
from cerco.gateway.identity.entra import Graph, has_overage
from cerco.gateway.outbound import Outbound, OutboundReply, OutboundRequest
from cerco.gateway.refusal import Json, Refusal

# No HMAC: with it, a public key could be used as the shared secret.
_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "EdDSA")
_CLOCK_SKEW = 60
_KEYS_LIFETIME = 3600
# An unknown key may mean a rotation, or a stranger who wants us to flood the provider.
FETCH_INTERVAL = 10


class SignIn(NamedTuple):
    """One attempt. Its browser keeps the secret in a cookie, and all else follows from that."""

    secret: str
    redirect: str

    def derived(self, purpose: str) -> str:
        return hashlib.sha256(f"{purpose} {self.secret}".encode()).hexdigest()


class Provider:
    def __init__(self, name: str, channel: Oidc, secrets: Secrets, outbound: Outbound) -> None:
        self.name, self._channel, self._outbound = name, channel, outbound
        self._client_secret = secrets[channel.client_secret] if channel.client_secret else None
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._fetched = self._tried = -math.inf
        self._fetching, self._describing = asyncio.Lock(), asyncio.Lock()
        self._description: OutboundReply | None = None
        self._described = -math.inf
        self._graph = Graph(channel, self._grant, outbound)

    @property
    def signs_in(self) -> bool:
        return self._channel.client_id is not None

    def is_named_in(self, claims: Json) -> bool:
        return claims.get("iss") == self._channel.issuer and (
            self._channel.audience in _texts(claims.get("aud"))
        )

    async def caller(self, token: str) -> Caller:
        return await self._holder(await self._claims(token, self._channel.audience))

    async def sign_in_url(self, attempt: SignIn) -> str:
        """The authorisation code flow, with PKCE."""
        challenge = hashlib.sha256(attempt.derived("verifier").encode()).digest()
        query = {
            "response_type": "code",
            "client_id": self._channel.client_id,
            "redirect_uri": attempt.redirect,
            "scope": " ".join(dict.fromkeys(("openid", *self._channel.scopes))),
            "state": attempt.derived("state"),
            "nonce": attempt.derived("nonce"),
            "code_challenge": base64.urlsafe_b64encode(challenge).decode().rstrip("="),
            "code_challenge_method": "S256",
        }
        url = await self._endpoint("authorization_endpoint")
        return f"{url}{'&' if '?' in url else '?'}{urlencode(query, quote_via=quote)}"

    async def signed_in(self, attempt: SignIn, code: str) -> Caller:
        form = {"grant_type": "authorization_code", "code": code, "redirect_uri": attempt.redirect}
        token = await self._grant(form | {"code_verifier": attempt.derived("verifier")}, "id_token")
        claims = await self._claims(token, self._channel.client_id or "")
        if claims.get("nonce") != attempt.derived("nonce"):
            raise unauthenticated("jwt_invalid", "the provider's token is for another sign-in.")
        # An ID token often lasts only minutes. It proves the sign-in, and does not bound it.
        return replace(await self._holder(claims), expires=None)

    async def _claims(self, token: str, audience: str) -> Json:
        try:
            key = await self._key(jwt.get_unverified_header(token).get("kid"))
            return jwt.decode(
                token,
                key.key,
                algorithms=[key.algorithm_name],
                issuer=self._channel.issuer,
                audience=audience,
                leeway=_CLOCK_SKEW,
                options={"require": ["exp", "iss", "aud", self._channel.sender_claim]},
            )
        except jwt.PyJWTError as error:
            reason = f"this JWT is not valid: {printable(str(error))[:200]}."
            raise unauthenticated("jwt_invalid", reason) from None

    async def _holder(self, claims: Json) -> Caller:
        channel = self._channel
        sender = claims[channel.sender_claim]
        if not isinstance(sender, str) or not sender or not sender.isprintable():
            raise unauthenticated("jwt_invalid", f'its "{channel.sender_claim}" is not a name.')
        proven = _texts(claims.get(channel.account_claim or channel.sender_claim))
        if channel.account_claim == "groups" and has_overage(claims):
            proven = await self._graph.groups_of(claims)
        return Caller(account_on(channel, proven), self.name, sender, None, float(claims["exp"]))

    async def _grant(self, form: dict[str, str], wanted: str) -> str:
        """A token from the token endpoint."""
        url, client = await self._endpoint("token_endpoint"), self._channel.client_id or ""
        assert self._description is not None
        methods = _texts(self._description.field("token_endpoint_auth_methods_supported"))
        headers, form = {}, form | {"client_id": client}
        if self._client_secret and methods and "client_secret_basic" not in methods:
            form["client_secret"] = self._client_secret
        elif self._client_secret:
            login = f"{quote(client, safe='')}:{quote(self._client_secret, safe='')}"
            headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        reply = await self._outbound.write(
            OutboundRequest("the provider", "POST", url, headers, form=form)
        )
        if not isinstance(token := reply.field(wanted), str):
            said = printable(str(reply.field("error") or reply.status))[:200]
            raise unauthenticated("sign_in_failed", f"the provider gave no token ({said}).")
        return token

    async def _endpoint(self, name: str) -> str:
        async with self._describing:
            age = time.monotonic() - self._described
            if age >= (_KEYS_LIFETIME if self._description else FETCH_INTERVAL):
                await self._describe()
        try:
            return values.url_with_query(self._description and self._description.field(name))
        except ValueError:
            reason = (
                f'the provider does not describe its {name}. Check that the channel\'s "issuer" '
                "is spelled exactly as the provider spells it."
            )
            raise Refusal("route", "provider_unavailable", reason, 503) from None

    async def _describe(self) -> None:
        issuer = self._channel.issuer
        url = f"{issuer.rstrip('/')}/.well-known/openid-configuration"
        with contextlib.suppress(Refusal):
            reply = await self._outbound.read(
                OutboundRequest("the provider", "GET", url, timeout=5)
            )
            self._description = reply if reply.field("issuer") == issuer else None
        self._described = time.monotonic()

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
            url = self._channel.jwks or await self._endpoint("jwks_uri")
            request = OutboundRequest("the provider", "GET", url, timeout=5)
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
