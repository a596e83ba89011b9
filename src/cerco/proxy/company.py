"""The proxy that the host itself must use, from HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY."""

import base64
import contextlib
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from cerco.core.policy.addresses import Endpoint, parse_host
from cerco.core.policy.network import HostRule, parse_host_rule
from cerco.errors import UsageError


class CompanyProxy(NamedTuple):
    endpoint: Endpoint
    is_tls: bool
    headers: tuple[tuple[bytes, bytes], ...]

    def __repr__(self) -> str:
        return f"CompanyProxy({self.endpoint})"  # the headers hold a password


class CompanyProxies:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._for_tunnels = _parse(*_first_set(environ, "https_proxy", "all_proxy"))
        self._for_http = _parse(*_first_set(environ, "http_proxy", "https_proxy", "all_proxy"))
        self._exempt: list[HostRule] = []
        for entry in _first_set(environ, "no_proxy")[1].replace(",", " ").split():
            name = entry if entry == "*" else entry.lstrip("*.")
            for written in (name, f"*.{name}"):
                with contextlib.suppress(ValueError):
                    self._exempt.append(parse_host_rule(written))

    def choose(self, endpoint: Endpoint, *, is_plain_http: bool) -> CompanyProxy | None:
        if any(
            rule.covers(endpoint.host) and rule.port in (None, endpoint.port)
            for rule in self._exempt
        ):
            return None
        return self._for_http if is_plain_http else self._for_tunnels


def _first_set(environ: Mapping[str, str], *names: str) -> tuple[str, str]:
    """Returns the name and value of the first variable that is set, in lower or upper case."""
    for name in names:
        for spelling in (name, name.upper()):
            if environ.get(spelling):
                return spelling, environ[spelling]
    return "", ""


def _parse(variable: str, url: str) -> CompanyProxy | None:
    if not url:
        return None
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
        endpoint = Endpoint(parse_host(parts.hostname or ""), port)
        if parts.scheme not in ("http", "https"):
            raise ValueError
    except (ValueError, KeyError):
        # The value may hold a password, so it is not shown.
        raise UsageError(
            f"{variable} must name an HTTP proxy, as http://HOST:PORT or https://HOST:PORT. "
            "Correct it, or unset it to connect directly."
        ) from None
    login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
    value = b"Basic " + base64.b64encode(login.encode(errors="surrogateescape"))
    headers = ((b"Proxy-Authorization", value),) if parts.username else ()
    return CompanyProxy(endpoint, parts.scheme == "https", headers)
