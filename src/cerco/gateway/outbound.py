"""Every request that the gateway makes: bounded in time and size, and never redirected.

It uses httpx's transports without a client, so no cookie or proxy variable takes part.
"""

import asyncio
import functools
import ssl
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import httpx2

from cerco.gateway import jsontext
from cerco.gateway.refusal import Refusal, outcome_unknown
from cerco.version import __version__

_ATTEMPTS = 3
_FIRST_PAUSE = 0.2
_LONGEST_PAUSE = 5
_NOT_RECEIVED = ("unreachable", "rate_limited")


@dataclass(frozen=True)
class Request:
    service: str  # for messages, which never show the URL: it may hold a secret
    method: str
    url: str = field(repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    body: Any = None
    timeout: float = 20


class Reply(NamedTuple):
    status: int
    body: Any  # parsed JSON, or else text


class Outbound:
    def __init__(self, largest_reply: int) -> None:
        self._largest = largest_reply
        self._transports: dict[bool, httpx2.AsyncHTTPTransport] = {}

    async def read(self, request: Request) -> Reply:
        return await self._repeat(request, (*_NOT_RECEIVED, "unavailable"), is_write=False)

    async def write(self, request: Request) -> Reply:
        return await self._send(request, is_write=True)

    async def deliver(self, request: Request) -> Reply:
        """A write, tried again only when the service certainly did not take it."""
        return await self._repeat(request, _NOT_RECEIVED, is_write=True)

    async def close(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()

    async def _repeat(self, request: Request, codes: tuple[str, ...], *, is_write: bool) -> Reply:
        for attempt in range(_ATTEMPTS - 1):
            try:
                return await self._send(request, is_write=is_write)
            except Refusal as refusal:
                asked = refusal.retry_after
                pause = _FIRST_PAUSE * 2**attempt if asked is None else asked
                if refusal.code not in codes or pause > _LONGEST_PAUSE:
                    raise
            await asyncio.sleep(pause)
        return await self._send(request, is_write=is_write)

    async def _send(self, request: Request, *, is_write: bool) -> Reply:
        service = request.service
        try:
            async with asyncio.timeout(request.timeout):
                response = await self._transport(is_write).handle_async_request(_build(request))
                try:
                    _check_status(response, service, is_write=is_write)
                    content = await self._receive(response, service, is_write=is_write)
                finally:
                    await response.aclose()
        except (httpx2.ConnectError, httpx2.ConnectTimeout):
            reason = f"{service} cannot be reached, or its certificate is not valid."
            raise Refusal("external", "unreachable", reason, 502) from None
        except TimeoutError:
            cause = f"{service} did not answer within {request.timeout:g} s"
            raise _failure("timeout", cause, 504, is_write=is_write) from None
        except (httpx2.HTTPError, ssl.SSLError):
            raise _failure("unavailable", f"{service} broke off", 502, is_write=is_write) from None
        try:
            return Reply(response.status_code, jsontext.parse(content, any_number=True))
        except ValueError:
            return Reply(response.status_code, content.decode(errors="replace"))

    async def _receive(self, response: httpx2.Response, service: str, *, is_write: bool) -> bytes:
        def unusable(code: str, problem: str) -> Refusal:
            reason = f"{service} answered {response.status_code}, but its reply {problem}."
            return Refusal("external", code, reason, 502, may_have_run=is_write)

        if response.headers.get("content-encoding", "identity") != "identity":
            raise unusable("reply_compressed", "is compressed, which was not asked for")
        content = bytearray()
        async for chunk in response.aiter_raw():
            content += chunk
            if len(content) > self._largest:
                raise unusable("reply_too_large", f"is over {self._largest} bytes (limits.output)")
        return bytes(content)

    def _transport(self, is_write: bool) -> httpx2.AsyncHTTPTransport:
        if is_write not in self._transports:
            # A kept connection may have been closed meanwhile, which would leave a write in doubt.
            kept = 0 if is_write else 20
            limits = httpx2.Limits(max_connections=None, max_keepalive_connections=kept)
            self._transports[is_write] = httpx2.AsyncHTTPTransport(
                verify=self._trust, limits=limits
            )
        return self._transports[is_write]

    @functools.cached_property
    def _trust(self) -> ssl.SSLContext:
        return ssl.create_default_context()


def _build(request: Request) -> httpx2.Request:
    headers = {
        "Accept": "application/json",
        "Accept-Encoding": "identity",
        "User-Agent": f"cerco/{__version__}",
    }
    content = None
    if request.body is not None:
        headers["Content-Type"] = "application/json; charset=utf-8"
        content = jsontext.canonical(request.body).encode()
    return httpx2.Request(
        request.method,
        request.url,
        headers=headers | request.headers,
        content=content,
        extensions={"timeout": {"connect": request.timeout / 2}},
    )


def _check_status(response: httpx2.Response, service: str, *, is_write: bool) -> None:
    status = response.status_code
    cause = f"{service} answered {status}"
    if status == 401:
        raise Refusal("external", "unauthorized", f"{cause}: it does not accept the credential.")
    if status == 403:
        raise Refusal("external", "forbidden", f"{cause}: the connected account may not do this.")
    if status == 429:
        asked = response.headers.get("retry-after", "")
        pause = int(asked) if asked.isdecimal() and len(asked) < 8 else None
        reason = f"{cause}: too many requests. Try again later."
        raise Refusal("external", "rate_limited", reason, 429, retry_after=pause)
    if 300 <= status < 400:
        reason = f"{cause}, and redirects are not followed."
        raise Refusal("external", "redirect", reason, 502, may_have_run=is_write)
    if status >= 500:
        raise _failure("unavailable", cause, 502, is_write=is_write)


def _failure(code: str, cause: str, status: int, *, is_write: bool) -> Refusal:
    if is_write:
        return outcome_unknown("external", cause, status)
    return Refusal("external", code, f"{cause}.", status)
