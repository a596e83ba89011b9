"""The FastAPI application."""

import contextlib
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.routing import Route

from cerco.gateway.assembly import Gateway
from cerco.gateway.refusal import Refusal
from cerco.gateway.web import api, console, pages, shapes
from cerco.gateway.web.door import Door, as_json, refusal_headers
from cerco.gateway.web.mcp import McpEndpoint
from cerco.gateway.web.webhooks import webhook_routes
from cerco.version import __version__


def build_app(gateway: Gateway) -> FastAPI:
    door = Door(gateway)
    mcp, approvers = McpEndpoint(gateway, door), console.Console(gateway, door)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with mcp.transport.run():
            yield

    app = FastAPI(
        title="Cerco gateway",
        version=__version__,
        lifespan=lifespan,
        docs_url=None,  # these two pages load scripts from another site
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        generate_unique_id_function=lambda route: route.name,
    )
    app.include_router(api.session_routes(gateway, door))
    app.include_router(api.approver_routes(gateway, door))
    app.include_router(webhook_routes(gateway, door))
    app.include_router(approvers.routes())
    app.router.routes.append(Route("/mcp", mcp))

    @app.get("/healthz", tags=["health"])
    async def health() -> Response:
        return as_json({"ok": True})

    @app.get("/", include_in_schema=False)
    async def front() -> Response:
        return pages.redirect(console.ROOT)

    @app.exception_handler(Refusal)
    async def refused(request: Request, refusal: Refusal) -> Response:
        refusal.reason = gateway.secrets.redact(refusal.reason)
        if request.url.path.startswith(console.ROOT):
            return approvers.refused(request, refusal)
        return as_json(refusal.body(), refusal.status, refusal_headers(refusal))

    @app.exception_handler(HTTPException)
    async def unknown(request: Request, error: HTTPException) -> Response:
        reason = "there is no such path, or not with this method. See /openapi.json."
        body = Refusal("route", "no_endpoint", reason).body()
        return as_json(body, error.status_code, dict(error.headers or {}))

    components = app.openapi().setdefault("components", {})
    components["schemas"] = shapes.COMPONENTS
    components["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
    return app
