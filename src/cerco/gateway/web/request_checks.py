"""The checks that all HTTP endpoints share: authentication, rate and body limits, and refusals."""

import asyncio
import contextlib
import hmac
import math
from collections.abc import AsyncIterator, Iterator
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from cerco.gateway import jsontext
from cerco.gateway.assembly import Gateway
from cerco.gateway.audit import Trail
from cerco.gateway.layers.route import authenticate
from cerco.gateway.refusal import Refusal
from cerco.gateway.web.logins import LOGIN_COOKIE, Logins, WebLogin

_BODY_SECONDS = 30
_SLOWEST_UPLOAD = 100_000  # bytes a second
NO_SNIFFING = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


class RequestChecks:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.logins = Logins(gateway.database, gateway.tokens)

    @contextlib.contextmanager
    def stranger(self, request: Request, trail: Trail) -> Iterator[Trail]:
        """Audits a request that has yet to prove who sent it."""
        with self._gateway.audit.following(trail):
            try:
                yield trail
            except Refusal:
                if not trail.caller.account:
                    address = request.client and request.client.host
                    self._gateway.throttle.count_failure(trail, address)
                raise

    @contextlib.asynccontextmanager
    async def bearer(self, request: Request, action: str, target: str = "") -> AsyncIterator[Trail]:
        """Audits a request to the API. Reads are recorded only if refused."""
        trail = Trail(action, target, records_success=request.method != "GET")
        with self.stranger(request, trail):
            if (csrf := request.headers.get("x-csrf-token")) is not None:  # from the chat's page
                require_csrf(request, csrf, self._admit(request, trail).csrf)
            else:
                scheme, _, given = request.headers.get("authorization", "").partition(" ")
                await self.identify(trail, given.strip() if scheme.lower() == "bearer" else "")
            yield trail

    @contextlib.contextmanager
    def signed_in(
        self, request: Request, action: str, target: str
    ) -> Iterator[tuple[Trail, WebLogin]]:
        """Audits a request for a page, or a form from one."""
        is_form = request.method == "POST"
        trail = Trail(action, target, records_success=is_form)
        # A first visit is no refusal.
        trail.records_refusal = is_form or LOGIN_COOKIE in request.cookies
        with self.stranger(request, trail):
            yield trail, self._admit(request, trail)

    async def identify(self, trail: Trail, credential: str) -> None:
        gateway = self._gateway
        self.check_tenant(trail, credential)
        trail.caller = await authenticate(credential, gateway.tokens, gateway.providers)
        gateway.throttle.count(trail)

    def check_tenant(self, trail: Trail, credential: str = "") -> None:
        self._gateway.pipeline.tenant.check(credential)
        trail.passed.add("tenant")

    async def body(self, request: Request, limit: int | None = None) -> bytes:
        limit, content = limit or self._gateway.current.limits.body, bytearray()
        length = int(request.headers.get("content-length", 0))
        seconds = _BODY_SECONDS + length // _SLOWEST_UPLOAD
        if length <= limit:
            try:
                async with asyncio.timeout(seconds):
                    async for chunk in request.stream():
                        content += chunk
                        if len(content) > limit:
                            break
                    else:
                        return bytes(content)
            except (TimeoutError, ClientDisconnect):
                reason = f"the body did not arrive within {seconds} s."
                raise Refusal("route", "body_incomplete", reason, 408) from None
        raise Refusal("route", "body_too_large", f"a body may have {limit} bytes at most.", 413)

    async def json(self, request: Request) -> Any:
        return parse_body(await self.body(request))

    async def form(self, request: Request, csrf: str) -> dict[str, str]:
        form = dict(parse_qsl((await self.body(request)).decode(errors="replace")))
        require_csrf(request, form.get("csrf", ""), csrf)
        return form

    def _admit(self, request: Request, trail: Trail) -> WebLogin:
        self.check_tenant(trail)
        login = self.logins.find(request.cookies.get(LOGIN_COOKIE, ""))
        trail.caller = login.caller
        self._gateway.throttle.count(trail)
        return login


def require_csrf(request: Request, given: str, expected: str) -> None:
    require_same_origin(request)
    if not expected or not hmac.compare_digest(given.encode(), expected.encode()):
        reason = "this page is out of date, so nothing was changed. Load it again."
        raise Refusal("route", "csrf", reason)


def parse_body(body: bytes) -> Any:
    """An empty body is an empty object."""
    try:
        return jsontext.parse(body.removeprefix(b"\xef\xbb\xbf").strip() or b"{}")
    except ValueError as error:
        raise Refusal("route", "bad_body", f"the body cannot be used: {error}.", 400) from None


def require_same_origin(request: Request) -> None:
    """Browsers say where a request comes from, and other sites' pages cannot change that."""
    origin = request.headers.get("origin")
    with contextlib.suppress(ValueError):
        if origin is None or urlsplit(origin).netloc == request.headers.get("host"):
            return
    raise Refusal("route", "cross_origin", "this request came from another site's page.")


def as_json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    content = msgspec.json.encode(value)
    return Response(content, status, NO_SNIFFING | (headers or {}), "application/json")


def as_text(text: str) -> Response:
    return Response(text, 200, NO_SNIFFING, "text/plain")


def refusal_headers(refusal: Refusal) -> dict[str, str]:
    headers = {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else {}
    # Nobody is invited to repeat a write that may have happened.
    if refusal.retry_after is not None and not refusal.may_have_run:
        headers["Retry-After"] = str(math.ceil(refusal.retry_after))
    return headers
