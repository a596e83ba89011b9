"""Webhooks. A message is acknowledged once it is on disk, and answered afterwards.

The services deliver again whatever gets no 2xx. So an authentic message that is refused for good
gets 200 with its `denied` object, while a busy gateway or a full disk gives 429 or 503.

Slack proves an event with X-Slack-Signature, which lasts 5 minutes, and WhatsApp with
X-Hub-Signature-256. Telegram signs nothing, and sends X-Telegram-Bot-Api-Secret-Token. A message's
ID is remembered for eight days, which is longer than any of them is accepted.
"""

from fastapi import APIRouter, Request, Response

from cerco.gateway.assembly import Gateway
from cerco.gateway.audit import Trail
from cerco.gateway.channels.whatsapp import LARGEST_BATCH, WhatsAppService
from cerco.gateway.refusal import Refusal
from cerco.gateway.web.request_checks import RequestChecks, as_json, as_text


def webhook_routes(gateway: Gateway, checks: RequestChecks) -> APIRouter:
    router = APIRouter(prefix="/v1/channels", tags=["webhooks"], responses={"default": {}})

    @router.post("/{name}")
    async def receive(request: Request, name: str) -> Response:
        """Events from Slack, Telegram or WhatsApp, proven as each service specifies."""
        with checks.stranger(request, Trail("webhook", name, records_success=False)) as trail:
            checks.check_tenant(trail)
            service, limit = gateway.chats.named(name), gateway.current.limits.body
            if isinstance(service, WhatsAppService):
                # Refusing a large batch would lose every message in it, however often it was sent.
                limit = max(limit, LARGEST_BATCH)
            body = await checks.body(request, limit)
            service.verify(request.headers, body)
        taken = await gateway.intake.take(name, body)
        if isinstance(taken, str):
            return as_text(taken)
        if taken.busy:
            raise taken.busy
        denied = taken.refusals[0].body() if taken.refusals else {}
        return as_json({"accepted": taken.accepted, **gateway.current.secrets.redact(denied)})

    @router.get("/{name}")
    async def subscribe(request: Request, name: str) -> Response:
        """WhatsApp's verification of the address."""
        with checks.stranger(request, Trail("webhook", name)) as trail:
            checks.check_tenant(trail)
            if not isinstance(service := gateway.chats.named(name), WhatsAppService):
                raise Refusal("route", "no_channel", "this channel takes only POST.", 405)
            return as_text(service.subscribe(request.query_params))

    return router
