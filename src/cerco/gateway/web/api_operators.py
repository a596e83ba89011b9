"""The HTTP API for approvers. Every list takes q, account, agent, from, to and page."""

from fastapi import APIRouter, Request, Response

from cerco.gateway.assembly import Gateway
from cerco.gateway.audit import Trail
from cerco.gateway.listing import ListFilter, whole_number
from cerco.gateway.usage import daily_usage
from cerco.gateway.web import shapes
from cerco.gateway.web.request_checks import RequestChecks, as_json
from cerco.gateway.web.shapes import documented


def operator_routes(gateway: Gateway, checks: RequestChecks) -> APIRouter:
    router, pipeline = APIRouter(prefix="/v1", tags=["approvers"]), gateway.pipeline

    def wanted(request: Request, trail: Trail, size: int) -> ListFilter:
        return ListFilter.of(pipeline.router.approved_by(trail.caller), request.query_params, size)

    @router.get("/approvals", **documented(shapes.Approvals))
    async def list_approvals(request: Request) -> Response:
        """The newest 1,000 requests that wait for this approver."""
        async with checks.bearer(request, "read", "approvals") as trail:
            pending, more = pipeline.approvals.listed(wanted(request, trail, 1000), pending=True)
            return as_json({"approvals": [each.describe() for each in pending]} | _more(more))

    @router.get("/approvals/{id}", **documented(shapes.Approval))
    async def show_approval(request: Request, id: str) -> Response:
        """For its requester too."""
        async with checks.bearer(request, "read", "approval") as trail:
            account = gateway.current.settings.accounts.get(trail.caller.account)
            agents = (
                pipeline.router.approved_by(trail.caller) if account and account.approves else ()
            )
            return as_json(pipeline.approvals.find(id, trail.caller, agents).describe())

    @router.post("/approvals/{id}/approve", **documented(shapes.Approval))
    async def approve(request: Request, id: str) -> Response:
        async with checks.bearer(request, "approve", id) as trail:
            return as_json(gateway.decisions.decide(trail, id, is_approved=True).describe())

    @router.post("/approvals/{id}/reject", **documented(shapes.Approval, shapes.Rejection))
    async def reject(request: Request, id: str) -> Response:
        async with checks.bearer(request, "reject", id) as trail:
            reason = shapes.read(await checks.json(request), shapes.Rejection).reason
            rejected = gateway.decisions.decide(trail, id, is_approved=False, reason=reason)
            return as_json(rejected.describe())

    @router.get("/audit", **documented())
    async def list_audit(request: Request, session: str = "", before: str = "") -> Response:
        """The newest 100 entries, or those before one's ID, newest first."""
        async with checks.bearer(request, "read", "audit") as trail:
            entries, more = gateway.audit.listed(
                wanted(request, trail, 100), session=session, before=whole_number(before, "before")
            )
            return as_json({"entries": entries} | _more(more))

    @router.get("/usage", **documented())
    async def list_usage(request: Request) -> Response:
        """Tokens and cost for each day, agent, account and model; the newest 1,000."""
        async with checks.bearer(request, "read", "usage") as trail:
            usage, more = daily_usage(gateway.database, wanted(request, trail, 1000))
            return as_json({"usage": usage} | _more(more))

    @router.post("/agents/{name}/pause", **documented())
    async def pause(request: Request, name: str) -> Response:
        async with checks.bearer(request, "pause", name) as trail:
            pipeline.set_paused(trail, name, is_paused=True)
            return as_json({"agent": name, "paused": True})

    @router.post("/agents/{name}/resume", **documented())
    async def resume(request: Request, name: str) -> Response:
        async with checks.bearer(request, "resume", name) as trail:
            pipeline.set_paused(trail, name, is_paused=False)
            return as_json({"agent": name, "paused": False})

    return router


def _more(has_more: bool) -> dict[str, bool]:
    return {"more": True} if has_more else {}
