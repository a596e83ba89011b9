"""Every request that the gateway makes: bounded in time and size, and never redirected.

No cookie or proxy variable takes part. Only the configuration names a proxy.
"""

import asyncio
import contextlib
import email.utils
import functools
import http.cookiejar
import ssl
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import httpx2

from cerco import __version__
from cerco.gateway import jsontext
from cerco.gateway.config.current import CurrentConfig
from cerco.gateway.config.values import is_loopback
from cerco.gateway.refusal import Refusal, outcome_unknown

_ATTEMPTS = 3
_FIRST_PAUSE = 0.2
_LONGEST_PAUSE = 5
_PASSING = ("unreachable", "rate_limited", "unavailable")
NOT_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)


@dataclass(frozen=True)
class OutboundRequest:
    service: str  # for messages, which never show the URL: it may hold a secret
    method: str
    url: str = field(repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    body: Any = None  # sent as JSON, unless it is bytes
    timeout: float = 20
    form: Mapping[str, str] | None = field(default=None, repr=False)
    files: Mapping[str, tuple[str, bytes, str]] | None = field(default=None, repr=False)
    largest_reply: int | None = None  # in place of limits.output


class OutboundReply(NamedTuple):
    status: int
    content: bytes

    @property
    def body(self) -> Any:
        """Parsed JSON, or else text."""
        try:
            return jsontext.parse(self.content, any_number=True)
        except ValueError:
            return self.content.decode(errors="replace")

    def field(self, *path: str | int) -> Any:
        """A value within the JSON, or None."""
        value = self.body
        try:
            for key in path:
                value = None if isinstance(value, str) else value[key]
        except (LookupError, TypeError):
            return None
        return value


class UnusableReplyError(httpx2.TransportError):
    def __init__(self, code: str, problem: str) -> None:
        super().__init__(problem)
        self.code = code


class Outbound:
    def __init__(self, current: CurrentConfig) -> None:
        self._current = current
        self._transports: dict[tuple[bool, str | None], httpx2.AsyncHTTPTransport] = {}

    async def read(self, request: OutboundRequest) -> OutboundReply:
        for attempt in range(_ATTEMPTS - 1):
            try:
                return await self._send(request, is_write=False)
            except Refusal as refusal:
                await pause_before_retry(refusal, attempt)
        return await self._send(request, is_write=False)

    async def write(self, request: OutboundRequest) -> OutboundReply:
        return await self._send(request, is_write=True)

    def client(
        self, largest_reply: int, *, is_write: bool, prepare: Callable[[httpx2.Request], None]
    ) -> httpx2.AsyncClient:
        """Gives an SDK a client under the same rules. `prepare` may change each request."""
        no_cookies = http.cookiejar.CookieJar(
            http.cookiejar.DefaultCookiePolicy(allowed_domains=[])
        )
        transport = _SdkTransport(self, largest_reply, is_write, prepare)
        return httpx2.AsyncClient(
            transport=transport, trust_env=False, cookies=no_cookies, timeout=None
        )

    async def open(self, request: httpx2.Request, largest: int, is_write: bool) -> httpx2.Response:
        request.headers["Accept-Encoding"] = "identity"
        response = await self._transport(request.url.host, is_write).handle_async_request(request)
        response.stream = _BoundedStream(response, largest)
        return response

    def proxy_for(self, host: str) -> str | None:
        """Gives the URL and login of the proxy that leads to this host, if one does."""
        proxy = self._current.settings.proxy
        if proxy is None or is_loopback(host):
            return None
        if any(f".{host}".endswith(f".{x.lower().lstrip('*.')}") for x in proxy.bypass):
            return None
        url = httpx2.URL(proxy.url)
        if proxy.login:
            user, _, password = self._current.secrets[proxy.login].partition(":")
            url = url.copy_with(username=user, password=password)
        return str(url)

    @functools.cached_property
    def trust(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    async def close(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()

    async def _send(self, request: OutboundRequest, *, is_write: bool) -> OutboundReply:
        service, largest = request.service, request.largest_reply or self._current.limits.output
        try:
            async with asyncio.timeout(request.timeout):
                response = await self.open(_build(request), largest, is_write)
                async with contextlib.aclosing(response):
                    await _check_status(response, service, is_write=is_write)
                    return OutboundReply(response.status_code, await response.aread())
        except NOT_SENT:
            raise unreachable(service) from None
        except UnusableReplyError as error:
            reason = f"{service} answered {response.status_code}, but its reply {error}."
            raise Refusal("external", error.code, reason, 502, may_have_run=is_write) from None
        except TimeoutError:
            cause = f"{service} did not answer within {request.timeout:g} s"
            raise _failure("timeout", cause, 504, is_write=is_write) from None
        except (httpx2.HTTPError, ssl.SSLError):
            raise _failure("unavailable", f"{service} broke off", 502, is_write=is_write) from None

    def _transport(self, host: str, is_write: bool) -> httpx2.AsyncHTTPTransport:
        proxy = self.proxy_for(host)
        if (is_write, proxy) not in self._transports:
            # A kept connection may have been closed meanwhile, which would leave a write in doubt.
            kept = 0 if is_write else 20
            limits = httpx2.Limits(max_connections=None, max_keepalive_connections=kept)
            is_tls = proxy is not None and proxy.startswith("https:")
            self._transports[is_write, proxy] = httpx2.AsyncHTTPTransport(
                verify=self.trust,
                limits=limits,
                proxy=proxy and httpx2.Proxy(proxy, ssl_context=self.trust if is_tls else None),
            )
        return self._transports[is_write, proxy]


@dataclass
class _SdkTransport(httpx2.AsyncBaseTransport):
    outbound: Outbound
    largest_reply: int
    is_write: bool
    prepare: Callable[[httpx2.Request], None]

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        self.prepare(request)
        response = await self.outbound.open(request, self.largest_reply, self.is_write)
        response.headers.pop("location", None)  # an SDK would follow it
        return response


class _BoundedStream(httpx2.AsyncByteStream):
    def __init__(self, response: httpx2.Response, largest: int) -> None:
        self._stream: Any = response.stream
        self._is_plain = response.headers.get("content-encoding", "identity") == "identity"
        self._largest = largest

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if not self._is_plain:
            raise UnusableReplyError("reply_compressed", "is compressed, which was not asked for")
        size = 0
        async for chunk in self._stream:
            size += len(chunk)
            if size > self._largest:
                raise UnusableReplyError("reply_too_large", f"is over {self._largest} bytes")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


async def pause_before_retry(refusal: Refusal, attempt: int) -> None:
    """Waits before the next attempt, or raises the refusal if a short wait would not help."""
    pause = _FIRST_PAUSE * 2**attempt if refusal.retry_after is None else refusal.retry_after
    if refusal.code not in _PASSING or pause > _LONGEST_PAUSE or attempt >= _ATTEMPTS - 1:
        raise refusal
    await asyncio.sleep(pause)


def unreachable(service: str) -> Refusal:
    reason = f"{service} cannot be reached, or its certificate is not valid."
    return Refusal("external", "unreachable", reason, 502)


def refusal_for(response: httpx2.Response, service: str, *, is_write: bool) -> Refusal | None:
    """Turns a status into a refusal, or gives None if the reply counts as a result."""
    status = response.status_code
    cause, refusal = f"{service} answered {status}", None
    if status == 401:
        reason = f"{cause}: it does not accept the credential."
        refusal = Refusal("external", "unauthorized", reason)
    elif status == 403:
        reason = f"{cause}: the connected account may not do this."
        refusal = Refusal("external", "forbidden", reason)
    elif status == 429:
        reason = f"{cause}: too many requests. Try again later."
        refusal = Refusal("external", "rate_limited", reason, 429)
    elif 300 <= status < 400:
        reason = f"{cause}, and redirects are not followed."
        refusal = Refusal("external", "redirect", reason, 502, may_have_run=is_write)
    elif status >= 500:
        refusal = _failure("unavailable", cause, 502, is_write=is_write)
    if refusal:
        refusal.service_status, refusal.retry_after = status, _asked_pause(response)
    return refusal


async def _check_status(response: httpx2.Response, service: str, *, is_write: bool) -> None:
    if (refusal := refusal_for(response, service, is_write=is_write)) is None:
        return
    if refusal.code == "rate_limited" and refusal.retry_after is None:
        # Telegram may give the wait only in the body.
        with contextlib.suppress(httpx2.HTTPError):
            asked = OutboundReply(429, await response.aread()).field("parameters", "retry_after")
            refusal.retry_after = asked if type(asked) is int and 0 <= asked < 10**7 else None
    raise refusal


def _asked_pause(response: httpx2.Response) -> float | None:
    asked = response.headers.get("retry-after", "")
    if asked.isdecimal() and len(asked) < 8:
        return int(asked)
    try:
        return max(0, email.utils.parsedate_to_datetime(asked).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None


def _build(request: OutboundRequest) -> httpx2.Request:
    headers = {"Accept": "application/json", "User-Agent": f"cerco/{__version__}"}
    content = request.body
    if isinstance(content, bytes):
        headers["Content-Type"] = "application/octet-stream"
    elif content is not None:
        headers["Content-Type"] = "application/json; charset=utf-8"
        content = jsontext.canonical(content).encode()
    return httpx2.Request(
        request.method,
        request.url,
        headers=headers | request.headers,
        content=content,
        data=request.form,
        files=request.files,
        extensions={"timeout": {"connect": request.timeout / 2}},
    )


def _failure(code: str, cause: str, status: int, *, is_write: bool) -> Refusal:
    if is_write:
        return outcome_unknown("external", cause, status)
    return Refusal("external", code, f"{cause}.", status)
