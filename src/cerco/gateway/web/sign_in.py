"""Signing in to the console and the chat: through an OIDC provider, or with a token."""

import hmac
import re
import secrets
from typing import Literal
from urllib.parse import quote, unquote

from fastapi import APIRouter, Request, Response

from cerco.core.host.text import printable
from cerco.gateway.assembly import Gateway
from cerco.gateway.audit import Trail
from cerco.gateway.identity.caller import unauthenticated
from cerco.gateway.identity.oidc import Provider, SignIn
from cerco.gateway.refusal import Refusal
from cerco.gateway.web import pages
from cerco.gateway.web.logins import LIFETIME, LOGIN_COOKIE
from cerco.gateway.web.request_checks import RequestChecks

CALLBACK = "/login/callback"
_FORM_COOKIE, _ATTEMPT_COOKIE = "cerco_form", "cerco_attempt"
_ATTEMPT_SECONDS = 600


class SignInPages:
    def __init__(self, gateway: Gateway, checks: RequestChecks) -> None:
        self._gateway, self._checks = gateway, checks

    def routes(self) -> APIRouter:
        router = APIRouter(include_in_schema=False)
        for area in ("/console", "/chat"):
            router.get(f"{area}/login")(self._form)
            router.post(f"{area}/login")(self._with_token)
            router.post(f"{area}/logout")(self._sign_out)
        router.get(CALLBACK)(self._returned)
        router.get("/login/with/{name}")(self._leave)
        return router

    def page(self, request: Request, goal: str, problem: str = "", status: int = 200) -> Response:
        """The form repeats a cookie, so that another site cannot sign a person in as its own."""
        kept = request.cookies.get(_FORM_COOKIE, "")
        csrf = kept if re.fullmatch("[0-9a-f]{64}", kept) else secrets.token_hex(32)
        response = pages.page(
            "login",
            status,
            tenant=self._gateway.current.settings.tenant,
            area=area_of(goal),
            csrf=csrf,
            goal=goal,
            problem=problem,
            providers=[each.name for each in self._gateway.providers if each.signs_in],
        )
        return self._with_cookie(response, request, _FORM_COOKIE, csrf)

    def goal_of(self, request: Request) -> str:
        """Where the person was going. It is never another site."""
        if request.url.path == CALLBACK:
            asked = unquote(request.cookies.get(_ATTEMPT_COOKIE, "").rpartition(":")[2])
        else:
            asked = request.query_params.get("next", "")
        is_own = re.fullmatch(r"/chat|/console(/[a-z]+(/[0-9a-f]+)?)?", asked)
        return asked if is_own else area_of(request.url.path)

    async def _form(self, request: Request) -> Response:
        return self.page(request, self.goal_of(request))

    async def _with_token(self, request: Request) -> Response:
        with self._checks.stranger(request, Trail("sign in")) as trail:
            form = await self._checks.form(request, request.cookies.get(_FORM_COOKIE, ""))
            await self._checks.identify(trail, form.get("token", "").strip())
            return self._admit(request, trail, pages.redirect(self.goal_of(request)))

    async def _leave(self, request: Request, name: str) -> Response:
        with self._checks.stranger(request, Trail("sign in", records_success=False)):
            attempt = SignIn(secrets.token_hex(32), self._callback_url(request))
            response = pages.redirect(await self._provider(name).sign_in_url(attempt))
        kept = f"{name}:{attempt.secret}:{quote(self.goal_of(request), safe='')}"
        # A strict cookie would not come back with the person from the provider's site.
        return self._with_cookie(response, request, _ATTEMPT_COOKIE, kept, _ATTEMPT_SECONDS, "lax")

    async def _returned(self, request: Request) -> Response:
        with self._checks.stranger(request, Trail("sign in")) as trail:
            self._checks.check_tenant(trail)
            name, _, rest = request.cookies.get(_ATTEMPT_COOKIE, "").partition(":")
            attempt = SignIn(rest.partition(":")[0], self._callback_url(request))
            query = request.query_params
            given, expected = query.get("state", "").encode(), attempt.derived("state").encode()
            if not attempt.secret or not hmac.compare_digest(given, expected):
                reason = "this sign-in took too long, or began in another browser. Try again."
                raise unauthenticated("sign_in_failed", reason)
            if "code" not in query:
                said = printable(query.get("error", "no code"))[:100]
                raise unauthenticated(
                    "sign_in_failed", f"the provider did not sign you in ({said})."
                )
            trail.caller = await self._provider(name).signed_in(attempt, query["code"])
            # A redirect would still count as the provider's, and so go without the strict cookie.
            onward = pages.page("onward", goal=self.goal_of(request))
            return self._with_cookie(
                self._admit(request, trail, onward), request, _ATTEMPT_COOKIE, ""
            )

    async def _sign_out(self, request: Request) -> Response:
        area = area_of(request.url.path)
        with self._checks.signed_in(request, "sign out", area) as (_, login):
            await self._checks.form(request, login.csrf)
            self._checks.logins.end(request.cookies[LOGIN_COOKIE])
        return self._with_cookie(pages.redirect(f"{area}/login"), request, LOGIN_COOKIE, "")

    def _admit(self, request: Request, trail: Trail, response: Response) -> Response:
        pipeline = self._gateway.pipeline
        if area_of(self.goal_of(request)) == "/chat":
            pipeline.route(trail)
        else:
            pipeline.router.approved_by(trail.caller)
        cookie = self._checks.logins.start(trail.caller)
        return self._with_cookie(response, request, LOGIN_COOKIE, cookie)

    def _provider(self, name: str) -> Provider:
        for provider in self._gateway.providers:
            if provider.name == name and provider.signs_in:
                return provider
        raise Refusal("route", "no_channel", 'no channel of this name has a "client_id".', 404)

    def _callback_url(self, request: Request) -> str:
        return (self._gateway.current.settings.url or str(request.base_url)).rstrip("/") + CALLBACK

    def _with_cookie(
        self,
        response: Response,
        request: Request,
        name: str,
        value: str,
        seconds: int = LIFETIME,
        same_site: Literal["strict", "lax"] = "strict",
    ) -> Response:
        public_url = self._callback_url(request)
        response.set_cookie(
            name,
            value,
            max_age=seconds if value else 0,
            secure=request.url.scheme == "https" or public_url.startswith("https:"),
            httponly=True,
            samesite=same_site,
        )
        return response


def area_of(path: str) -> str:
    return "/chat" if path.startswith("/chat") else "/console"
