"""The console, where operators decide requests, follow sessions and read the audit trail."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response

from cerco.gateway.assembly import Gateway
from cerco.gateway.audit import Trail
from cerco.gateway.layers.session import SessionRecord
from cerco.gateway.listing import ListFilter, whole_number
from cerco.gateway.refusal import Json, Refusal
from cerco.gateway.usage import daily_usage, spent
from cerco.gateway.web import pages
from cerco.gateway.web.logins import WebLogin
from cerco.gateway.web.request_checks import RequestChecks
from cerco.gateway.web.timeline import timeline

ROOT = "/console"
_PAGE = 50


class ConsoleRequest(NamedTuple):
    request: Request
    trail: Trail
    login: WebLogin
    agents: tuple[str, ...]

    @property
    def filter(self) -> ListFilter:
        return ListFilter.of(self.agents, self.request.query_params, _PAGE)


class Console:
    def __init__(self, gateway: Gateway, checks: RequestChecks) -> None:
        self._gateway, self._pipeline, self._checks = gateway, gateway.pipeline, checks

    def routes(self) -> APIRouter:
        router = APIRouter(prefix=ROOT, include_in_schema=False)
        router.get("")(self._requests)
        router.get("/history")(self._history)
        router.get("/approvals/{id}")(self._request)
        router.post("/approvals/{id}")(self._decide)
        router.get("/sessions")(self._sessions)
        router.get("/sessions/{id}")(self._session)
        router.post("/sessions/{id}")(self._end_session)
        router.get("/agents")(self._agents)
        router.post("/agents/{name}")(self._pause)
        router.get("/audit")(self._audit)
        return router

    async def _requests(self, request: Request) -> Response:
        """Lists the oldest first, so that a new request pushes no other under the pointer."""
        with self._visit(request) as visit:
            listed = partial(self._pipeline.approvals.listed, visit.filter)
            pending, has_more = listed(pending=True, oldest_first=True)
            return self._page(visit, "requests", pending=pending, has_more=has_more)

    async def _history(self, request: Request) -> Response:
        with self._visit(request) as visit:
            decided, has_more = self._pipeline.approvals.listed(visit.filter, pending=False)
            return self._page(visit, "history", decided=decided, has_more=has_more)

    async def _request(self, request: Request, id: str) -> Response:
        with self._visit(request) as visit:
            approval = self._pipeline.approvals.find(id, visit.login.caller, visit.agents)
            return self._page(visit, "request", approval=approval, problem="")

    async def _decide(self, request: Request, id: str) -> Response:
        """It leads to that request's own page, where a second click finds no other's button."""
        with self._visit(request, "decide") as visit:
            form = await self._checks.form(request, visit.login.csrf)
            if (verdict := form.get("verdict")) not in ("approve", "reject"):
                raise Refusal("tool", "invalid_request", "choose Approve or Reject.", 422)
            trail, is_approved = visit.trail, verdict == "approve"
            trail.action, trail.target = verdict, id
            approval = self._pipeline.approvals.find(id, trail.caller, visit.agents)
            if approval.approver and (approval.state != "rejected") == is_approved:
                trail.records_success = False  # a double click, or a colleague was quicker
            elif approval.standing != "pending":
                trail.records_success = False
                problem = "Your decision was not recorded, because this request was closed already."
                return self._page(visit, "request", 409, approval=approval, problem=problem)
            else:
                reason = form.get("reason", "")
                self._gateway.decisions.decide(trail, id, is_approved=is_approved, reason=reason)
        return pages.redirect(f"{ROOT}/approvals/{approval.id}")

    async def _sessions(self, request: Request) -> Response:
        with self._visit(request) as visit:
            sessions, has_more = self._pipeline.sessions.listed(visit.filter)
            described = list(map(self._pipeline.sessions.describe, sessions))
            return self._page(visit, "sessions", sessions=described, has_more=has_more)

    async def _session(self, request: Request, id: str) -> Response:
        with self._visit(request) as visit:
            session = self._own_session(visit, id)
            moments, has_more = timeline(self._gateway, session, visit.filter)
            described = self._pipeline.sessions.describe(session)
            return self._page(
                visit, "session", session=described, moments=moments, has_more=has_more
            )

    async def _end_session(self, request: Request, id: str) -> Response:
        with self._visit(request, "end") as visit:
            await self._checks.form(request, visit.login.csrf)
            session = self._own_session(visit, id)
            visit.trail.agent, visit.trail.session = session.agent, session.id
            await self._pipeline.end(session)
        return pages.redirect(f"{ROOT}/sessions/{session.id}")

    async def _agents(self, request: Request) -> Response:
        with self._visit(request) as visit:
            database, budgets = self._gateway.database, self._gateway.current.settings.budgets
            usage, has_more = daily_usage(database, visit.filter)
            return self._page(
                visit,
                "agents",
                budgets=[
                    (name, budget, spent(database, budget))
                    for name, budget in budgets.items()
                    if budget.agent in (None, *visit.agents)
                ],
                usage=usage,
                has_more=has_more,
            )

    async def _pause(self, request: Request, name: str) -> Response:
        with self._visit(request, "pause") as visit:
            form = await self._checks.form(request, visit.login.csrf)
            self._pipeline.set_paused(visit.trail, name, is_paused=form.get("state") != "running")
        return pages.redirect(f"{ROOT}/agents")

    async def _audit(self, request: Request, refused: str = "", before: str = "") -> Response:
        with self._visit(request) as visit:
            entries, has_more = self._gateway.audit.listed(
                visit.filter, only_refused=bool(refused), before=whole_number(before, "before")
            )
            return self._page(visit, "audit", entries=entries, has_more=has_more)

    def _own_session(self, visit: ConsoleRequest, session_id: str) -> SessionRecord:
        session = self._pipeline.sessions.find(session_id)
        if session is None or session.agent not in visit.agents:
            raise Refusal("session", "not_found", "your agents have no such session.", 404)
        return session

    @contextlib.contextmanager
    def _visit(self, request: Request, action: str = "read") -> Iterator[ConsoleRequest]:
        with self._checks.signed_in(request, action, "console") as (trail, login):
            yield ConsoleRequest(
                request, trail, login, self._pipeline.router.approved_by(login.caller)
            )

    def _page(self, visit: ConsoleRequest, name: str, status: int = 200, **values: Any) -> Response:
        gateway, settings = self._gateway, self._gateway.current.settings
        accounts = {x.account for x in settings.routes.values() if x.agent in visit.agents}
        shared: Json = {
            "tenant": settings.tenant,
            "login": visit.login,
            "agents": visit.agents,
            "accounts": sorted(accounts | {x for x, a in settings.accounts.items() if a.approves}),
            "query": dict(visit.request.query_params),
            "path": visit.request.url.path,
            "waiting": self._pipeline.approvals.count_pending(visit.agents),
            "made_before": self._pipeline.approvals.made_before,
            "paused": self._pipeline.pauses.operators,
            "failing": gateway.health.failing(),
            "audit_problems": gateway.health.audit_problems,
        }
        return pages.page(name, status, **shared, **values)
