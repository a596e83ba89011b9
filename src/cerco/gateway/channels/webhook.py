"""What every chat service's module provides."""

import hashlib
import hmac
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from cerco.gateway import jsontext
from cerco.gateway.identity.caller import unauthenticated
from cerco.gateway.outbound import Reply, Request
from cerco.gateway.refusal import Json, Refusal

DAY = 24 * 3600
# Longer than any service goes on redelivering. Older messages are refused by their own date.
REMEMBERED = 8 * DAY
_LONGEST_PIECE = 4000  # UTF-16 units, which every service takes in one message

Payload = TypeVar("Payload")


class Message(NamedTuple):
    id: str  # the same in every delivery
    sender: str
    conversation: str
    text: str
    address: Json  # where the reply goes
    sent: float


class Webhook(Protocol):
    oldest: float  # in seconds, of a message that the service may still deliver

    def verify(self, headers: Mapping[str, str], body: bytes) -> None:
        """Raises a Refusal unless the service sent exactly this."""

    def read(self, body: bytes) -> list[Message] | str:
        """The text messages in a verified body, or the answer to a challenge."""

    def reply(self, address: Json, text: str) -> Request: ...

    def is_delivered(self, reply: Reply) -> bool: ...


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


def pieces(text: str) -> Iterator[str]:
    start = units = 0
    for index, char in enumerate(text):
        width = 2 if char > "\uffff" else 1
        if units + width > _LONGEST_PIECE:
            yield text[start:index]
            start, units = index, 0
        units += width
    if text[start:].strip():
        yield text[start:]
