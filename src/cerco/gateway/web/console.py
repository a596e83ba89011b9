"""The console, where approvers decide requests and read the audit trail."""

import contextlib
import hmac
import re
import secrets
from collections.abc import Iterator
from functools import partial
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request, Response

from cerco.gateway.assembly import Gateway
from cerco.gateway.audit import Trail
from cerco.gateway.refusal import Json, Refusal
from cerco.gateway.web import pages
from cerco.gateway.web.api import row_number
from cerco.gateway.web.door import Door, require_same_origin
from cerco.gateway.web.logins import LIFETIME, Logins

ROOT = "/console"
_LOGIN_COOKIE, _FORM_COOKIE = "cerco_login", "cerco_form"
_PAGE = 100


class Console:
    def __init__(self, gateway: Gateway, door: Door) -> None:
        self._gateway, self._pipeline, self._door = gateway, gateway.pipeline, door
        self._logins = Logins(gateway.database, gateway.tokens)
        self._page = partial(pages.page, tenant=gateway.config.settings.tenant, login=None)

    def routes(self) -> APIRouter:
        router = APIRouter(prefix=ROOT, include_in_schema=False)
        router.get("")(self._requests)
        router.get("/sessions")(self._sessions)
        router.get("/sessions/{id}")(self._session)
        router.get("/audit")(self._audit)
        router.get("/console.css")(pages.stylesheet)
        router.get("/icon.svg")(pages.icon)
        router.get("/login")(self._login_form)
        router.post("/login")(self._sign_in)
        router.post("/logout")(self._sign_out)
        router.post("/approvals/{id}")(self._decide)
        return router

    def refused(self, request: Request, refusal: Refusal) -> Response:
        if request.url.path == f"{ROOT}/login":
            return self._login_page(request, refusal)
        if refusal.status == 401 or refusal.code == "no_account":
            return pages.redirect(f"{ROOT}/login")
        return self._page("refused", refusal.status, refusal=refusal)

    async def _login_form(self, request: Request) -> Response:
        return self._login_page(request, None)

    def _login_page(self, request: Request, refusal: Refusal | None) -> Response:
        """The form repeats a cookie, so that another site cannot sign a person in as its own."""
        kept = request.cookies.get(_FORM_COOKIE, "")
        csrf = kept if re.fullmatch("[0-9a-f]{64}", kept) else secrets.token_hex(32)
        response = self._page(
            "login", refusal.status if refusal else 200, csrf=csrf, refusal=refusal
        )
        return _with_cookie(response, request, _FORM_COOKIE, csrf)

    async def _sign_in(self, request: Request) -> Response:
        with self._door.stranger(request, Trail("sign in")) as trail:
            form = await self._form(request, request.cookies.get(_FORM_COOKIE, ""))
            await self._door.identify(trail, form.get("token", "").strip())
            self._pipeline.router.approved_by(trail.caller)
            cookie = self._logins.start(trail.caller)
        return _with_cookie(pages.redirect(ROOT), request, _LOGIN_COOKIE, cookie)

    async def _sign_out(self, request: Request) -> Response:
        with self._signed_in(request, "sign out") as (_, shown):
            await self._form(request, shown["login"].csrf)
            self._logins.end(request.cookies[_LOGIN_COOKIE])
        return _with_cookie(pages.redirect(f"{ROOT}/login"), request, _LOGIN_COOKIE, "")

    async def _requests(self, request: Request) -> Response:
        with self._signed_in(request, "read") as (_, shown):
            newest = partial(self._pipeline.approvals.newest, shown["agents"])
            pending, decided = newest(pending=True, limit=_PAGE), newest(pending=False, limit=20)
            return self._page("requests", pending=pending, decided=decided, **shown)

    async def _decide(self, request: Request, id: str) -> Response:
        with self._signed_in(request, "decide") as (trail, shown):
            verdict = (await self._form(request, shown["login"].csrf)).get("verdict", "")
            if verdict not in ("approve", "reject"):
                raise Refusal("tool", "invalid_request", "choose Approve or Reject.", 422)
            trail.action, trail.target = verdict, id
            self._gateway.decide(trail, id, is_approved=verdict == "approve")
        return pages.redirect(ROOT)

    async def _sessions(self, request: Request) -> Response:
        with self._signed_in(request, "read") as (_, shown):
            sessions = self._pipeline.sessions
            listed = [sessions.describe(each) for each in sessions.newest(shown["agents"], _PAGE)]
            return self._page("sessions", sessions=listed, **shown)

    async def _session(self, request: Request, id: str) -> Response:
        with self._signed_in(request, "read") as (_, shown):
            session = self._pipeline.sessions.find(id)
            if session is None or session.agent not in shown["agents"]:
                raise Refusal("session", "not_found", "your agents have no such session.", 404)
            return self._page(
                "session",
                session=self._pipeline.sessions.describe(session),
                turns=[turn.describe() for turn in self._gateway.inbox.history(id, _PAGE)],
                entries=self._gateway.audit.newest(shown["agents"], session=id, limit=_PAGE),
                **shown,
            )

    async def _audit(self, request: Request, refused: str = "", before: str = "") -> Response:
        with self._signed_in(request, "read") as (_, shown):
            entries = self._gateway.audit.newest(
                shown["agents"], only_refused=bool(refused), before=row_number(before), limit=_PAGE
            )
            older = entries[-1]["id"] if len(entries) == _PAGE else None
            return self._page("audit", entries=entries, refused=bool(refused), older=older, **shown)

    @contextlib.contextmanager
    def _signed_in(self, request: Request, action: str) -> Iterator[tuple[Trail, Json]]:
        """Gives the trail, and what every page shows."""
        cookie, is_form = request.cookies.get(_LOGIN_COOKIE, ""), request.method == "POST"
        trail = Trail(action, "console", records_success=is_form)
        trail.records_refusal = is_form or bool(cookie)  # a first visit is no refusal
        with self._door.stranger(request, trail):
            self._door.check_tenant(trail)
            login = self._logins.find(cookie)
            trail.caller = login.caller
            self._door.count(trail)
            yield trail, {"login": login, "agents": self._pipeline.router.approved_by(login.caller)}

    async def _form(self, request: Request, csrf: str) -> dict[str, str]:
        require_same_origin(request)
        form = dict(parse_qsl((await self._door.body(request)).decode(errors="replace")))
        if not csrf or not hmac.compare_digest(form.get("csrf", "").encode(), csrf.encode()):
            raise Refusal("route", "csrf", "this form is out of date. Load the page again.")
        return form


def _with_cookie(response: Response, request: Request, name: str, value: str) -> Response:
    response.set_cookie(
        name,
        value,
        max_age=LIFETIME if value else 0,
        path=ROOT,
        secure=request.url.scheme == "https",
        httponly=True,
        samesite="strict",
    )
    return response
