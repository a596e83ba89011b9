"""WhatsApp's Cloud API, whose webhooks are signed with the app's secret."""

import mimetypes
from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import quote

from msgspec import Struct, field

from cerco.gateway import jsontext
from cerco.gateway.channels import service
from cerco.gateway.channels.service import Attachment, Bounce, ButtonPress, ChatMessage, Event, Post
from cerco.gateway.config.secrets import Secrets
from cerco.gateway.config.settings import WhatsApp
from cerco.gateway.files import File
from cerco.gateway.outbound import Outbound, OutboundReply, OutboundRequest
from cerco.gateway.refusal import Json

LARGEST_BATCH = 3 << 20  # Meta sends up to 3 MB
_LARGEST_PICTURE = 5 << 20
_DOMAINS = ("fbsbx.com", "facebook.com", "whatsapp.net")
_MEDIA = ("image", "document", "audio", "video", "sticker")
_NEED_NO_ANSWER = ("reaction", "system", "request_welcome")
# Meta's error codes for rate limits and outages, and for a person who has not written for a day.
_PASSING = (2, 4, 80007, 130429, 131000, 131016, 131056, 131057, 133004)
_OUTSIDE_WINDOW = 131047


class _Text(Struct):
    body: str = ""
    text: str = ""


class _Media(Struct):
    id: str
    mime_type: str = ""
    filename: str | None = None
    caption: str = ""


class _Choice(Struct):
    id: str


class _Interactive(Struct):
    button_reply: _Choice | None = None


class _Posted(Struct):
    id: str
    timestamp: int
    type: str = "text"
    phone: str = field(default="", name="from")
    from_user_id: str = ""  # all that is known of someone who hides behind a username
    text: _Text | None = None
    button: _Text | None = None
    interactive: _Interactive | None = None
    image: _Media | None = None
    document: _Media | None = None
    audio: _Media | None = None
    video: _Media | None = None
    sticker: _Media | None = None
    location: Any = None
    contacts: Any = None


class _Error(Struct):
    code: int = 0
    title: str = ""


class _Status(Struct):
    id: str
    status: str
    errors: list[_Error] = []
    biz_opaque_callback_data: str = ""


class _Value(Struct):
    metadata: dict[str, str] = {}
    messages: list[_Posted] = []
    statuses: list[_Status] = []


class _Change(Struct):
    field: str
    value: _Value


class _Entry(Struct):
    changes: list[_Change] = []


class _Notification(Struct):
    entry: list[_Entry] = []


class WhatsAppService:
    oldest: float = 7.5 * service.DAY  # Meta retries for seven
    listens = False

    def __init__(self, channel: WhatsApp, secrets: Secrets, outbound: Outbound) -> None:
        self.channel, self._secrets, self._outbound = channel, secrets, outbound
        self._authorization = {"Authorization": f"Bearer {secrets[channel.token]}"}

    def subscribe(self, query: Mapping[str, str]) -> str:
        """The answer to the GET with which Meta tries a webhook's address."""
        given = query.get("hub.verify_token") if query.get("hub.mode") == "subscribe" else None
        service.require_equal(given, self._secrets[self.channel.verify_token])
        return query.get("hub.challenge", "")

    def verify(self, headers: Mapping[str, str], body: bytes) -> None:
        expected = service.signature(self._secrets[self.channel.app_secret], body)
        service.require_equal(headers.get("x-hub-signature-256"), f"sha256={expected}")

    async def read(self, body: bytes) -> list[Event]:
        """One app may serve several numbers. The others' messages are not this channel's."""
        events: list[Event] = []
        for entry in service.decode(body, _Notification).entry:
            for change in entry.changes:
                number = change.value.metadata.get("phone_number_id")
                if change.field == "messages" and number == self.channel.phone_number_id:
                    events += [_bounce(x) for x in change.value.statuses if x.status == "failed"]
                    events += filter(None, map(self._event, change.value.messages))
        return events

    async def listen(self, take: Callable[[bytes], Awaitable[bool]]) -> None:
        """WhatsApp delivers only by webhook, so there is nothing to listen to."""

    def address_of(self, chat: str) -> Json:
        """Given a user's ID as "to", Meta answers 200 and delivers nothing."""
        return {"recipient": chat} if "." in chat else {"to": chat}

    async def send(self, post: Post) -> str | None:
        content: Json = {"type": "text", "text": {"body": post.text, "preview_url": False}}
        if post.file:
            content = await self._upload(post.file)
        elif post.buttons:
            buttons = [
                {"type": "reply", "reply": {"id": value, "title": label[:20]}}
                for label, value in post.buttons
            ]
            form = {"type": "button", "body": {"text": post.text}, "action": {"buttons": buttons}}
            content = {"type": "interactive", "interactive": form}
        # A failure can be reported before this request has returned with the message's ID.
        tag = {"biz_opaque_callback_data": f"cerco {post.id}"}
        body = {"messaging_product": "whatsapp", **post.address, **content, **tag}
        url = self._url(f"{self.channel.phone_number_id}/messages")
        reply = await self._outbound.write(
            OutboundRequest("WhatsApp", "POST", url, self._authorization, body)
        )
        return str(_accepted(reply).field("messages", 0, "id"))

    async def acknowledge(self, press: ButtonPress) -> None:
        """WhatsApp takes the answer to its webhook as the acknowledgement."""

    async def download(self, source: str, largest: int) -> bytes:
        asking = OutboundRequest(
            "WhatsApp", "GET", self._url(quote(source, safe="")), self._authorization
        )
        found = _accepted(await self._outbound.read(asking))
        request = OutboundRequest(
            "WhatsApp",
            "GET",
            service.own_url(found.field("url"), self.channel.api, _DOMAINS),
            self._authorization,
            timeout=service.FILE_SECONDS,
            largest_reply=largest,
        )
        return service.content_of("WhatsApp", await self._outbound.read(request))

    async def _upload(self, file: File) -> Json:
        """Gives a message's content. It shows nothing yet, so it may be repeated like a read."""
        # Of text files, it takes only those that are called plain.
        media_type = "text/plain" if file.media_type.startswith("text/") else file.media_type
        request = OutboundRequest(
            "WhatsApp",
            "POST",
            self._url(f"{self.channel.phone_number_id}/media"),
            self._authorization,
            timeout=service.FILE_SECONDS,
            form={"messaging_product": "whatsapp", "type": media_type},
            files={"file": (file.name, file.content, media_type)},
        )
        media = {"id": _accepted(await self._outbound.read(request)).field("id")}
        if media_type in ("image/png", "image/jpeg") and len(file.content) <= _LARGEST_PICTURE:
            return {"type": "image", "image": media}
        return {"type": "document", "document": media | {"filename": file.name}}

    def _event(self, post: _Posted) -> Event | None:
        known = [each for each in (post.phone, post.from_user_id) if each]
        if not known or post.type in _NEED_NO_ANSWER:
            return None
        sender = next((each for each in known if each in self.channel.accounts), known[0])
        address = self.address_of(sender)
        if post.interactive and post.interactive.button_reply:
            return ButtonPress(post.id, sender, post.interactive.button_reply.id, address)
        text, attachments = _content(post)
        return ChatMessage(post.id, sender, sender, text, address, post.timestamp, attachments)

    def _url(self, path: str) -> str:
        return f"{self.channel.api.rstrip('/')}/{path}"


def _content(post: _Posted) -> tuple[str, tuple[Attachment, ...]]:
    if (said := post.text or post.button) and (said.body or said.text):
        return said.body or said.text, ()
    for kind in _MEDIA:
        if media := getattr(post, kind):
            ending = mimetypes.guess_extension(media.mime_type.partition(";")[0]) or ""
            return media.caption, (Attachment(media.filename or kind + ending, media.id),)
    if shared := post.location or post.contacts:
        return f"[{post.type}: {jsontext.canonical(shared)}]", ()
    return "", (Attachment(post.type),)


def _bounce(status: _Status) -> Bounce:
    error = status.errors[0] if status.errors else _Error()
    tag = status.biz_opaque_callback_data.removeprefix("cerco ")
    is_tagged = tag != status.biz_opaque_callback_data and tag.isdecimal() and len(tag) < 18
    post = int(tag) if is_tagged else None
    bounce = Bounce(status.id, post, f"{error.code} {error.title}", "give up")
    if error.code == _OUTSIDE_WINDOW:
        return bounce._replace(then="hold")
    return bounce._replace(then="retry") if error.code in _PASSING else bounce


def _accepted(reply: OutboundReply) -> OutboundReply:
    if reply.status == 200:
        return reply
    refusal, code = service.refused("WhatsApp", reply), reply.field("error", "code")
    if code in _PASSING:
        refusal.code = "rate_limited"
    elif code == _OUTSIDE_WINDOW:
        refusal.code = "outside_window"
    raise refusal
