"""What every chat service's module provides."""

import hashlib
import hmac
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Protocol, TypeVar
from urllib.parse import urlsplit

import msgspec

from cerco.gateway import jsontext
from cerco.gateway.config.settings import Chat
from cerco.gateway.files import File
from cerco.gateway.identity.caller import unauthenticated
from cerco.gateway.outbound import OutboundReply
from cerco.gateway.refusal import Json, Refusal

DAY = 24 * 3600
# Longer than any service goes on redelivering. Older messages are refused by their own date.
REMEMBERED = 8 * DAY
FILE_SECONDS = 120
_LONGEST_PIECE = 4000  # UTF-16 units, which every service takes in one message

Payload = TypeVar("Payload")


class Attachment(NamedTuple):
    name: str
    source: str = ""  # what the service gives it out by; empty if it cannot be had
    size: int = 0


class ChatMessage(NamedTuple):
    id: str  # the same in every delivery
    sender: str
    conversation: str  # the chat's ID, and after a slash that of a thread or topic
    text: str
    address: Json  # where the reply goes
    sent: float
    attachments: tuple[Attachment, ...] = ()
    is_group: bool = False
    # To whom a message in a group speaks. "thread" is to whoever has been talking in its thread.
    addressee: Literal["bot", "thread", "others"] = "bot"


class ButtonPress(NamedTuple):
    """Someone pressed a button."""

    id: str
    sender: str
    value: str
    address: Json


class Bounce(NamedTuple):
    """A post that the service took, and then could not deliver."""

    remote_id: str
    post: int | None
    problem: str
    then: Literal["retry", "hold", "give up"]  # "hold" is until its recipient writes


Event = ChatMessage | ButtonPress | Bounce


class Post(NamedTuple):
    """A message or a file that the gateway sends to a chat."""

    id: int
    address: Json
    text: str
    buttons: list[list[str]]  # each a label and a value
    file: File | None
    is_exact: bool  # it shows arguments, of which no character may be taken for formatting


class Service(Protocol):
    oldest: float  # in seconds, of a message that the service may still deliver
    listens: bool  # the gateway fetches its events, and so needs no public address

    @property
    def channel(self) -> Chat: ...

    def verify(self, headers: Mapping[str, str], body: bytes) -> None:
        """Raises a Refusal unless the service sent exactly this."""

    async def read(self, body: bytes) -> list[Event] | str:
        """The events in a verified body, or the answer to a challenge."""

    async def listen(self, take: Callable[[bytes], Awaitable[bool]]) -> None:
        """Listens until the connection ends, and acknowledges a body only if `take` gives True."""

    def address_of(self, chat: str) -> Json: ...

    async def send(self, post: Post) -> str | None:
        """Sends the post, and gives the service's ID for it."""

    async def acknowledge(self, press: ButtonPress) -> None: ...

    async def download(self, source: str, largest: int) -> bytes: ...


def no_webhook() -> Refusal:
    return Refusal("route", "no_channel", "this channel has no secret for a webhook.", 404)


def refused(service: str, reply: OutboundReply) -> Refusal:
    reason = f"{service} answered {reply.status}: {reply.content[:300].decode(errors='replace')}"
    return Refusal("external", "reply_refused", reason, 502)


def content_of(service: str, reply: OutboundReply) -> bytes:
    if reply.status != 200:
        raise refused(service, reply)
    return reply.content


def own_url(url: Any, api: str, domains: tuple[str, ...]) -> str:
    """A URL from an event or a reply gets the bot's token, so it must be the service's own."""
    try:
        given, known = urlsplit(url), urlsplit(api)
        is_api = (given.scheme.replace("ws", "http"), given.hostname) == (known[0], known.hostname)
        is_known = f".{given.netloc}".endswith(tuple(f".{domain}" for domain in domains))
        is_plain = url.isascii() and url.isprintable() and not set(given.netloc) & set("@\\ ")
        if is_plain and (is_api or (is_known and given.scheme in ("https", "wss"))):
            return str(url)
    except (ValueError, TypeError, AttributeError):
        pass
    raise Refusal("external", "foreign_url", "the service named an address that is not its own.")


def signature(secret: str, content: bytes) -> str:
    return hmac.new(secret.encode(), content, hashlib.sha256).hexdigest()


def require_equal(given: str | None, expected: str) -> None:
    if not hmac.compare_digest((given or "").encode(errors="replace"), expected.encode()):
        reason = "the signature or secret is wrong. Check the channel's secret at both ends."
        raise unauthenticated("bad_signature", reason)


def require_recent(sent: float, oldest: float) -> None:
    if not time.time() - oldest <= sent <= time.time() + oldest:
        raise unauthenticated("stale", "this is a replay, or this host's clock is wrong.")


def decode(body: bytes, shape: type[Payload]) -> Payload:
    try:
        return msgspec.convert(jsontext.parse(body, any_number=True), shape, strict=False)
    except (ValueError, msgspec.ValidationError) as error:
        raise Refusal("route", "bad_body", f"the body cannot be read: {error}.", 400) from None


def pieces(text: str, longest: int = _LONGEST_PIECE) -> Iterator[str]:
    start = units = 0
    for index, char in enumerate(text):
        width = 2 if char > "\uffff" else 1
        if units + width > longest:
            yield text[start:index]
            start, units = index, 0
        units += width
    if text[start:].strip():
        yield text[start:]
