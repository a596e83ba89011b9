"""Telegram's Bot API: a webhook with a secret token, or long polling."""

import contextlib
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal
from urllib.parse import quote

from msgspec import Struct, field

from cerco.gateway import jsontext
from cerco.gateway.channels import service
from cerco.gateway.channels.service import Attachment, ButtonPress, ChatMessage, Event, Post
from cerco.gateway.config.secrets import Secrets
from cerco.gateway.config.settings import Telegram
from cerco.gateway.outbound import Outbound, OutboundReply, OutboundRequest
from cerco.gateway.refusal import Json, Refusal

_POLL_SECONDS = 25
_LARGEST_BATCH = 8 << 20
_LARGEST_PHOTO = 10 << 20
_FILES = {
    "document": "file",
    "audio": "audio.mp3",
    "voice": "voice.ogg",
    "video": "video.mp4",
    "video_note": "video.mp4",
}
_DESCRIBED = ("location", "venue", "contact", "poll", "dice")
_UNREADABLE = ("story", "game", "paid_media", "checklist")


class _Party(Struct):
    id: int
    is_bot: bool = False


class _File(Struct):
    file_id: str
    file_name: str | None = None
    file_size: int = 0
    emoji: str = ""


class _Quoted(Struct):
    author: _Party | None = field(default=None, name="from")


class _Posted(Struct):
    message_id: int
    date: int
    chat: _Party
    author: _Party | None = field(default=None, name="from")
    sender_chat: _Party | None = None  # then `from` is a placeholder that many people share
    text: str = ""
    caption: str = ""
    is_topic_message: bool = False
    message_thread_id: int | None = None
    reply_to_message: _Quoted | None = None
    photo: list[_File] = []  # one picture, in growing sizes
    sticker: _File | None = None
    document: _File | None = None
    audio: _File | None = None
    voice: _File | None = None
    video: _File | None = None
    video_note: _File | None = None


class _Callback(Struct):
    id: str
    author: _Party = field(name="from")
    message: _Posted | None = None
    data: str = ""


class _Update(Struct):
    message: _Posted | None = None
    callback_query: _Callback | None = None


class _Raw(Struct):
    message: dict[str, Any] = {}


class TelegramService:
    oldest: float = 2 * service.DAY  # updates are kept for one

    def __init__(self, channel: Telegram, secrets: Secrets, outbound: Outbound) -> None:
        self.channel, self._secrets, self._outbound = channel, secrets, outbound
        self.listens = channel.polling
        self._token = quote(secrets[channel.token], safe=":")
        self._username: str | None = None
        self._offset = 0

    def verify(self, headers: Mapping[str, str], body: bytes) -> None:
        """Telegram signs nothing. It repeats the secret that setWebhook was given."""
        if self.channel.secret_token is None:
            raise service.no_webhook()
        given = headers.get("x-telegram-bot-api-secret-token")
        service.require_equal(given, self._secrets[self.channel.secret_token])

    async def read(self, body: bytes) -> list[Event]:
        update = service.decode(body, _Update)
        if press := update.callback_query:
            place = _address(press.message) if press.message else {"chat_id": press.author.id}
            return [ButtonPress(press.id, str(press.author.id), press.data, place)]
        post = update.message
        if not post or not post.author or post.author.is_bot or post.sender_chat:
            return []
        raw = service.decode(body, _Raw).message
        described = [f"[{x}: {jsontext.canonical(raw[x])}]" for x in _DESCRIBED if x in raw]
        sticker = [f"[sticker {post.sticker.emoji}]"] if post.sticker else []
        text = "\n".join(filter(None, [post.text or post.caption, *described, *sticker]))
        attachments = (*_attachments(post), *(Attachment(x) for x in _UNREADABLE if x in raw))
        if not text and not attachments:
            return []  # someone joined, or the like
        addressee, text = await self._addressee(post, text) if post.chat.id < 0 else ("bot", text)
        message = ChatMessage(
            # Not update_id, which starts again at random after a quiet week.
            id=f"{post.chat.id}/{post.message_id}",
            sender=str(post.author.id),
            conversation="/".join(map(str, _address(post).values())),
            text=text,
            address=_address(post),
            sent=post.date,
            attachments=attachments,
            is_group=post.chat.id < 0,
            addressee=addressee,
        )
        return [message]

    async def listen(self, take: Callable[[bytes], Awaitable[bool]]) -> None:
        """Asking from a later offset is what acknowledges an update."""
        kinds = ["message", "callback_query"]
        body = {"offset": self._offset, "timeout": _POLL_SECONDS, "allowed_updates": kinds}
        url = self._url("getUpdates")
        reply = await self._outbound.read(
            OutboundRequest(
                "Telegram", "POST", url, {}, body, _POLL_SECONDS + 15, largest_reply=_LARGEST_BATCH
            )
        )
        if not isinstance(updates := reply.field("result"), list):
            raise service.refused("Telegram", reply)
        if not updates:
            self._offset = 0  # all is acknowledged, and the next ID may be a lower one
        for update in updates:
            if not await take(jsontext.canonical(update).encode()):
                raise Refusal("route", "rate_limited", "the gateway is busy.", 429, retry_after=1)
            self._offset = update["update_id"] + 1

    def address_of(self, chat: str) -> Json:
        return {"chat_id": int(chat) if re.fullmatch(r"-?[0-9]{1,19}", chat) else chat}

    async def send(self, post: Post) -> str | None:
        if file := post.file:
            is_photo = file.picture_type in ("image/png", "image/jpeg")
            if is_photo and len(file.content) <= _LARGEST_PHOTO:
                reply = await self._upload("photo", post)
                if reply.status != 400:  # which is what it says of unusual proportions
                    return _id_in(reply)
            return _id_in(await self._upload("document", post))
        body = {**post.address, "text": post.text, "link_preview_options": {"is_disabled": True}}
        if post.buttons:
            row = [{"text": label, "callback_data": value} for label, value in post.buttons]
            body["reply_markup"] = {"inline_keyboard": [row]}
        request = OutboundRequest("Telegram", "POST", self._url("sendMessage"), body=body)
        return _id_in(await self._outbound.write(request))

    async def acknowledge(self, press: ButtonPress) -> None:
        """Stops the button's spinner. A failure to do so does no harm."""
        body, url = {"callback_query_id": press.id}, self._url("answerCallbackQuery")
        with contextlib.suppress(Refusal):
            await self._outbound.write(
                OutboundRequest("Telegram", "POST", url, body=body, timeout=3)
            )

    async def download(self, source: str, largest: int) -> bytes:
        asking = OutboundRequest("Telegram", "POST", self._url("getFile"), body={"file_id": source})
        found = await self._outbound.read(asking)
        if not isinstance(path := found.field("result", "file_path"), str):
            raise service.refused("Telegram", found)
        url = f"{self.channel.api.rstrip('/')}/file/bot{self._token}/{quote(path)}"
        request = OutboundRequest(
            "Telegram", "GET", url, timeout=service.FILE_SECONDS, largest_reply=largest
        )
        return service.content_of("Telegram", await self._outbound.read(request))

    async def _upload(self, kind: str, post: Post) -> OutboundReply:
        assert post.file is not None
        request = OutboundRequest(
            "Telegram",
            "POST",
            self._url(f"send{kind.title()}"),
            timeout=service.FILE_SECONDS,
            form={key: str(value) for key, value in post.address.items()},
            files={kind: (post.file.name, post.file.content, post.file.media_type)},
        )
        return await self._outbound.write(request)

    async def _addressee(self, post: _Posted, text: str) -> tuple[Literal["bot", "others"], str]:
        """Says to whom a message in a group speaks, and gives its text without the bot's name."""
        if "@" in text and (name := await self._own_name()):
            rest, mentions = re.subn(rf"(?i)@{re.escape(name)}\b", "", text)
            if mentions:
                return "bot", rest.strip() or text
        quoted = post.reply_to_message.author if post.reply_to_message else None
        is_reply = quoted is not None and self._token.startswith(f"{quoted.id}:")
        return "bot" if is_reply or re.match(r"/\w+(\s|$)", text) else "others", text

    async def _own_name(self) -> str | None:
        if self._username is None:
            try:
                me = await self._outbound.read(
                    OutboundRequest("Telegram", "POST", self._url("getMe"))
                )
            except Refusal as refusal:
                refusal.status = 503  # so that the update is delivered again
                raise
            self._username = me.field("result", "username")
        return self._username

    def _url(self, method: str) -> str:
        return f"{self.channel.api.rstrip('/')}/bot{self._token}/{method}"


def _address(post: _Posted) -> Json:
    topic = {"message_thread_id": post.message_thread_id} if post.is_topic_message else {}
    return {"chat_id": post.chat.id, **topic}


def _attachments(post: _Posted) -> list[Attachment]:
    files = [(getattr(post, kind), name) for kind, name in _FILES.items()]
    files += [(photo, "photo.jpg") for photo in post.photo[-1:]]
    return [Attachment(x.file_name or name, x.file_id, x.file_size) for x, name in files if x]


def _id_in(reply: OutboundReply) -> str:
    service.content_of("Telegram", reply)
    return str(reply.field("result", "message_id"))
