"""Slack: the Events API with version 0 signatures, or Socket Mode, and its Web API."""

import html
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal
from urllib.parse import parse_qs, urlsplit

from msgspec import Struct
from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

from cerco.gateway import jsontext
from cerco.gateway.channels import service
from cerco.gateway.channels.service import Attachment, ButtonPress, ChatMessage, Event, Post
from cerco.gateway.config.secrets import Secrets
from cerco.gateway.config.settings import Slack
from cerco.gateway.files import File
from cerco.gateway.outbound import Outbound, OutboundReply, OutboundRequest, unreachable
from cerco.gateway.refusal import Json, Refusal

_SIGNATURE_LIFETIME = 300
_DOMAINS = ("slack.com", "slack-gov.com")
_MENTION = re.compile(r"<@(\w+)(?:\|[^>]*)?>")
# Slack's errors after which a post is sent again, with the gateway's code for each.
_PASSING = {
    **dict.fromkeys(("ratelimited", "rate_limited"), "rate_limited"),
    **dict.fromkeys(("invalid_auth", "token_revoked", "token_expired"), "unauthorized"),
    "service_unavailable": "unavailable",
}
_SUBTYPES_OF_PEOPLE = (None, "file_share", "thread_broadcast")
_MAY_HAVE_POSTED = ("internal_error", "fatal_error")


class _Bot(Struct):
    user_id: str = ""
    is_bot: bool = True


class _Envelope(Struct):
    type: str
    challenge: str = ""
    team_id: str = ""
    event_time: int = 0
    event: dict[str, Any] = {}
    authorizations: list[_Bot] = []


class _File(Struct):
    name: str | None = None
    size: int = 0
    url_private_download: str = ""


class _Posted(Struct):
    type: str
    user: str
    channel: str
    ts: str
    text: str = ""
    thread_ts: str | None = None
    files: list[_File] = []
    # The author's workspace, which in a shared channel may be another company's.
    user_team: str | None = None
    team: str | None = None


class _WithPost(Struct):
    event: _Posted


class _Party(Struct):
    id: str
    team_id: str | None = None


class _Action(Struct):
    action_ts: str = ""
    value: str = ""


class _Interaction(Struct):
    user: _Party
    team: _Party
    actions: list[_Action]
    channel: _Party | None = None


class _Frame(Struct):
    type: str
    envelope_id: str = ""
    payload: dict[str, Any] = {}


class SlackService:
    oldest: float = 2 * service.DAY  # delayed events are retried for one

    def __init__(self, channel: Slack, secrets: Secrets, outbound: Outbound) -> None:
        self.channel, self._secrets, self._outbound = channel, secrets, outbound
        self.listens = channel.app_token is not None
        self._authorization = {"Authorization": f"Bearer {secrets[channel.token]}"}

    def verify(self, headers: Mapping[str, str], body: bytes) -> None:
        if self.channel.signing_secret is None:
            raise service.no_webhook()
        stamp = headers.get("x-slack-request-timestamp", "")
        secret = self._secrets[self.channel.signing_secret]
        expected = service.signature(secret, f"v0:{stamp}:".encode() + body)
        service.require_equal(headers.get("x-slack-signature"), f"v0={expected}")
        service.require_recent(float(stamp) if stamp.isdecimal() else 0, _SIGNATURE_LIFETIME)

    async def read(self, body: bytes) -> list[Event] | str:
        if body.startswith(b"payload="):  # buttons come as a form
            body = parse_qs(body.decode(errors="replace")).get("payload", [""])[0].encode()
        envelope = service.decode(body, _Envelope)
        if envelope.type == "url_verification":
            return envelope.challenge
        if envelope.type == "block_actions":
            return self._presses(service.decode(body, _Interaction))
        event = envelope.event
        # The bot's own replies come back as events, as do edits and joins.
        is_a_persons = not event.get("bot_id") and event.get("subtype") in _SUBTYPES_OF_PEOPLE
        if event.get("type") not in ("message", "app_mention") or not is_a_persons:
            return []
        post = service.decode(body, _WithPost).event
        self._check_team(envelope.team_id, post.user_team or post.team)
        return [_message(post, envelope)] if post.text or post.files else []

    async def listen(self, take: Callable[[bytes], Awaitable[bool]]) -> None:
        assert self.channel.app_token is not None
        headers = {"Authorization": f"Bearer {self._secrets[self.channel.app_token]}"}
        opened = await self._outbound.read(
            OutboundRequest("Slack", "POST", self._url("apps.connections.open"), headers)
        )
        url = service.own_url(_accepted(opened).field("url"), self.channel.api, _DOMAINS)
        trust = self._outbound.trust if url.startswith("wss:") else None
        proxy = self._outbound.proxy_for(urlsplit(url).hostname or "")
        try:
            async with _Connect(url, ssl=trust, proxy=proxy, close_timeout=1) as socket:
                async for received in socket:
                    text = received if isinstance(received, bytes) else received.encode()
                    frame = service.decode(text, _Frame)
                    if frame.type == "disconnect":
                        return
                    if frame.envelope_id and await take(jsontext.canonical(frame.payload).encode()):
                        await socket.send(jsontext.canonical({"envelope_id": frame.envelope_id}))
        except (OSError, WebSocketException):
            raise unreachable("Slack's socket") from None

    def address_of(self, chat: str) -> Json:
        return {"channel": chat}

    async def send(self, post: Post) -> str | None:
        if post.file:
            await self._upload(post.address, post.file)
            return None
        # Escaped, <!channel> is text. A link's preview would send its URL out unasked.
        body: Json = {
            "text": html.escape(post.text, quote=False),
            "unfurl_links": False,
            "unfurl_media": False,
            "mrkdwn": not post.is_exact,
        }
        if post.buttons:
            buttons = [
                {"type": "button", "text": _plain(label), "value": value, "action_id": value}
                for label, value in post.buttons
            ]
            # Plain text, so that no argument is taken for formatting, a link or an emoji.
            text = {"type": "section", "text": _plain(post.text)}
            body["blocks"] = [text, {"type": "actions", "elements": buttons}]
        reply = await self._call("chat.postMessage", body | post.address)
        return str(reply.field("ts"))

    async def acknowledge(self, press: ButtonPress) -> None:
        """Slack takes the answer to its event as the acknowledgement."""

    async def download(self, source: str, largest: int) -> bytes:
        url = service.own_url(source, self.channel.api, _DOMAINS)
        request = OutboundRequest(
            "Slack",
            "GET",
            url,
            self._authorization,
            timeout=service.FILE_SECONDS,
            largest_reply=largest,
        )
        return service.content_of("Slack", await self._outbound.read(request))

    async def _upload(self, address: Json, file: File) -> None:
        """Only the last step shows anything, so only that one can leave a doubt."""
        form = {"filename": file.name, "length": str(len(file.content))}
        url = self._url("files.getUploadURLExternal")
        asking = OutboundRequest("Slack", "POST", url, self._authorization, form=form)
        place = _accepted(await self._outbound.read(asking))
        url = service.own_url(place.field("upload_url"), self.channel.api, _DOMAINS)
        upload = OutboundRequest("Slack", "POST", url, {}, file.content, service.FILE_SECONDS)
        service.content_of("Slack", await self._outbound.read(upload))
        body = {"files": [{"id": place.field("file_id")}], "channel_id": address["channel"]}
        thread = {key: value for key, value in address.items() if key == "thread_ts"}
        await self._call("files.completeUploadExternal", body | thread)

    async def _call(self, method: str, body: Json) -> OutboundReply:
        request = OutboundRequest("Slack", "POST", self._url(method), self._authorization, body)
        return _accepted(await self._outbound.write(request))

    def _url(self, method: str) -> str:
        return f"{self.channel.api.rstrip('/')}/{method}"

    def _presses(self, interaction: _Interaction) -> list[Event]:
        user = interaction.user
        self._check_team(interaction.team.id, user.team_id)
        # A direct message is addressed as the request was, or the outcome would be told twice.
        room = interaction.channel
        address = self.address_of(room.id if room and not room.id.startswith("D") else user.id)
        return [
            ButtonPress(
                f"{user.id}/{action.action_ts}/{action.value}", user.id, action.value, address
            )
            for action in interaction.actions
        ]

    def _check_team(self, of_event: str, of_sender: str | None) -> None:
        if {of_event, of_sender or of_event} != {self.channel.team}:
            reason = 'the sender is in another Slack workspace than the channel\'s "team".'
            raise Refusal("route", "other_team", reason)


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception | str:
        return exc  # the gateway follows none


def _message(post: _Posted, envelope: _Envelope) -> ChatMessage:
    is_group = not post.channel.startswith("D")
    thread = post.thread_ts or (post.ts if is_group else None)
    bots = {each.user_id for each in envelope.authorizations if each.is_bot}
    mentioned = set(_MENTION.findall(post.text))
    addressee: Literal["bot", "thread", "others"] = "others"
    if not is_group or post.type == "app_mention" or bots & mentioned:
        addressee = "bot"
    elif post.thread_ts and not mentioned:
        addressee = "thread"
    text = _MENTION.sub(lambda found: "" if found[1] in bots else found[0], post.text).strip()
    return ChatMessage(
        # Not event_id: a mention arrives twice, as `message` and as `app_mention`.
        id=f"{post.channel}/{post.ts}",
        sender=post.user,
        conversation=f"{post.channel}/{thread}" if thread else post.channel,
        text=(text or post.text).replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&"),
        address={"channel": post.channel, **({"thread_ts": thread} if thread else {})},
        sent=envelope.event_time,
        attachments=tuple(
            Attachment(file.name or "file", file.url_private_download, file.size)
            for file in post.files
        ),
        is_group=is_group,
        addressee=addressee,
    )


def _plain(text: str) -> Json:
    return {"type": "plain_text", "text": text, "emoji": False}


def _accepted(reply: OutboundReply) -> OutboundReply:
    """Raises unless the reply says "ok", since Slack also refuses with status 200."""
    if reply.field("ok") is True:
        return reply
    refusal, error = service.refused("Slack", reply), str(reply.field("error"))
    refusal.code = _PASSING.get(error, refusal.code)
    refusal.may_have_run = error in _MAY_HAVE_POSTED
    raise refusal
