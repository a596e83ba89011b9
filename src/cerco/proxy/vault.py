"""The real values of credentials: put into allowed requests, and kept out of the answers."""

import base64
import binascii
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from cerco.core.policy.addresses import Endpoint
from cerco.core.policy.network import Credential
from cerco.core.policy.requests import normalise_path, parse_request_rule
from cerco.core.policy.rules import BUILT_IN, Decision
from cerco.errors import PolicyError
from cerco.proxy.messages import Headers, value_of, without
from cerco.proxy.refusal import RefusedError, blocked

if TYPE_CHECKING:
    from cerco.proxy.dialler import Dialler
    from cerco.proxy.logins import SavedLogin

# Where clients put a key unasked. In any other header a placeholder stays one: a server might
# store or repeat it.
_KEY_HEADERS = (b"x-api-key", b"api-key", b"x-goog-api-key", b"private-token", b"x-auth-token")
# These would make the server act on another method or path than the one that was judged.
_OVERRIDES = (
    b"x-http-method-override x-http-method x-method-override x-original-url x-rewrite-url".split()
)
# These would let a secret in the answer past the mask: in pieces, or in another encoding.
_RESHAPING = b"accept-encoding accept-charset range if-range request-range".split()
ECHOING_METHODS = ("TRACE", "TRACK")
# Masking anything shorter would garble ordinary text.
_SHORTEST_MASKED = 8


class Vault:
    def __init__(self, credentials: Sequence[Credential], environ: Mapping[str, str]) -> None:
        usable = [each for each in credentials if not each.problem]
        self._secrets = {e.env: _read_secret(e, environ) for e in usable if not e.login}
        self._logins = {e.login: _saved_login(e, environ) for e in usable if e.login}
        self.placeholders = {
            each.env: each.placeholder or f"cerco-placeholder-{os.urandom(12).hex()}"
            for each in credentials
        }

    def close(self) -> None:
        for login in self._logins.values():
            login.close()

    def authorise(
        self,
        credentials: Sequence[Credential],
        endpoint: Endpoint,
        method: str,
        target: str,
        headers: Headers,
        dialler: "Dialler | None" = None,
    ) -> tuple[str, Headers, "Mask"]:
        """Returns the target and headers to send and a mask for the answer, or raises RefusedError.

        A log-in is renewed through `dialler`.
        """
        written, mark, query = target.partition("?")
        try:
            path = normalise_path(written)
        except ValueError as error:
            raise RefusedError(400, str(error)) from None
        if method.upper() in ECHOING_METHODS:
            reason = "the answer would repeat the credential"
            decision = Decision(False, "credentials.echo", BUILT_IN, reason, None)
            raise blocked(f"{method} {endpoint}{path[:200]}", decision, "request")
        # CGI and its heirs read "_" in a header's name as "-".
        dropped = (*_OVERRIDES, *_RESHAPING)
        headers = [each for each in headers if each[0].lower().replace(b"_", b"-") not in dropped]
        # A client that shows a placeholder has said which credential it means.
        shown = b" ".join(_decoded(value) for _, value in headers)
        meant = [each for each in credentials if self.placeholders[each.env].encode() in shown]
        is_overridden = bool(re.search(r"(^|[&;])(_|%5f)method=", query, re.IGNORECASE))
        for each in meant or credentials:
            if each.requests is None or (
                not is_overridden and any(rule.covers(method, path) for rule in each.requests)
            ):
                added, mask = self._with_secret(each, headers, dialler)
                if each.preset:
                    # Aider also puts Google's key here, where it could outweigh the header.
                    stale = f"key={self.placeholders[each.env]}"
                    query = "&".join(part for part in query.split("&") if part != stale)
                return path + mark + query, [*added, (b"Accept-Encoding", b"identity")], mask
        decision = _not_for_request((meant or credentials)[0], method, path, is_overridden)
        raise blocked(f"{method} {endpoint}{path[:200]}", decision, "request")

    def _with_secret(
        self, credential: Credential, headers: Headers, dialler: "Dialler | None"
    ) -> tuple[Headers, "Mask"]:
        if credential.problem:
            raise RefusedError(403, credential.problem)
        on_rejection = None
        if credential.login:
            assert dialler is not None
            login = self._logins[credential.login]
            token = login.token(dialler)
            secret, on_rejection = token.encode(), partial(login.rejected, token, dialler)
        else:
            secret = self._secrets[credential.env]
        placeholder = self.placeholders[credential.env].encode()
        name, value = _secret_header(credential, headers, placeholder, secret)
        # Every secret is masked, as a server may repeat what an earlier request brought.
        tokens = (token.encode() for each in self._logins.values() for token in each.secrets)
        spellings = (s for each in (*self._secrets.values(), *tokens) for s in _spellings(each))
        mask = Mask([*spellings, value.rpartition(b" ")[2]], on_rejection)
        return [*without(headers, [name.lower()]), (name, value)], mask


class Mask:
    """Stars out secrets in a stream of chunks, keeping its length."""

    def __init__(
        self, secrets: Iterable[bytes], on_rejection: Callable[[], None] | None = None
    ) -> None:
        """A log-in has `on_rejection`, to be called on a 401. It raises RefusedError."""
        self.on_rejection = on_rejection
        self._secrets = sorted(
            {each for each in secrets if len(each) >= _SHORTEST_MASKED}, key=len, reverse=True
        )
        self._held = b""

    def whole(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(secret, b"*" * len(secret))
        return data

    def feed(self, chunk: bytes) -> bytes:
        """Holds back only an ending that could be the start of a secret."""
        data = self.whole(self._held + chunk)
        cut = min((_start_of_part(each, data) for each in self._secrets), default=len(data))
        self._held = data[cut:]
        return data[:cut]

    def finish(self) -> bytes:
        held, self._held = self._held, b""
        return held


def _not_for_request(credential: Credential, method: str, path: str, overrides: bool) -> Decision:
    """Explains a request that no rule covers. `overrides` is whether its query names a method."""
    source = credential.host.source
    reason = f"the credential {credential.env} is not for this method and path"
    if overrides or not parse_request_rule("* /**").covers(method, path):
        reason = "a server could read another method or path into this request"
        fix = "send it without _method, and without dots or separators in disguise"
    elif credential.login:
        fix = "give an API key in [[credentials]], since a log-in serves only the model"
    elif credential.preset:
        fix = f"write a [[credentials]] entry for {credential.env}, in place of the preset's"
    else:
        fix = f'add "{method} {path[:200]}" to its allow list in {source}'
    return Decision(False, "credentials.allow", source, reason, fix)


def _secret_header(
    credential: Credential, headers: Headers, placeholder: bytes, secret: bytes
) -> tuple[bytes, bytes]:
    """Chooses the header that carries the secret: the policy's, the client's, or a bearer token."""
    if credential.header:
        name = credential.header.encode()
        return name, _filled(value_of(headers, name.lower()) or b"", placeholder, secret) or secret
    if credential.username is not None:
        login = credential.username.encode() + b":" + secret
        return b"Authorization", b"Basic " + base64.b64encode(login)
    if filled := _filled(value_of(headers, b"authorization") or b"", placeholder, secret):
        return b"Authorization", filled
    for name in _KEY_HEADERS:
        if value_of(headers, name) == placeholder:
            return name, secret
    return b"Authorization", b"Bearer " + secret


def _start_of_part(secret: bytes, data: bytes) -> int:
    """Where the longest ending of `data` starts that is a beginning of `secret`."""
    start = data.find(secret[0], max(len(data) - len(secret) + 1, 0))
    while start >= 0 and not secret.startswith(data[start:]):
        start = data.find(secret[0], start + 1)
    return start if start >= 0 else len(data)


def _saved_login(credential: Credential, environ: Mapping[str, str]) -> "SavedLogin":
    from cerco.core.policy.agents import AGENTS
    from cerco.core.policy.logins import LOGINS
    from cerco.proxy.logins import SavedLogin

    command = AGENTS[credential.preset].login_command
    return SavedLogin(LOGINS[credential.login], credential.login_file, command, environ)


def _read_secret(credential: Credential, environ: Mapping[str, str]) -> bytes:
    value = environ.get(credential.env, "").strip()
    if not re.fullmatch(r"[ -~]+", value):
        problem = "holds characters that no HTTP header can carry" if value else "is not set"
        raise PolicyError(
            f"{credential.host.source} has a credential in the variable {credential.env}, which "
            f"{problem}. Export it on the host, or remove the credential."
        )
    return value.encode()


def _spellings(secret: bytes) -> list[bytes]:
    """The secret, and what it becomes in a Basic login, for a user name of any length."""
    whole_groups = (secret[skip:][: (len(secret) - skip) // 3 * 3] for skip in range(3))
    return [secret, *map(base64.b64encode, whole_groups)]


def _decoded(value: bytes) -> bytes:
    if value[:6].lower() != b"basic ":
        return value
    try:
        return base64.b64decode(value[6:])
    except binascii.Error:
        return value


def _filled(value: bytes, placeholder: bytes, secret: bytes) -> bytes | None:
    """The client's own header with the secret in it, if it has one of the usual shapes."""
    if re.fullmatch(rb"([A-Za-z-]+ )?" + placeholder, value):
        return value.replace(placeholder, secret)
    login = _decoded(value)
    if login != value and login.count(placeholder) == 1 and placeholder in login.split(b":", 1):
        return b"Basic " + base64.b64encode(login.replace(placeholder, secret))
    return None
