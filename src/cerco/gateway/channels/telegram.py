"""Telegram's Bot API: a webhook with a secret token, and sendMessage."""

from collections.abc import Mapping
from urllib.parse import quote

from msgspec import Struct, field

from cerco.gateway.channels import webhook
from cerco.gateway.channels.webhook import Message
from cerco.gateway.config.secrets import Secrets
from cerco.gateway.config.settings import Telegram
from cerco.gateway.outbound import Reply, Request
from cerco.gateway.refusal import Json


class _Party(Struct):
    id: int
    is_bot: bool = False


class _Posted(Struct):
    message_id: int
    date: int
    chat: _Party
    author: _Party | None = field(default=None, name="from")
    sender_chat: _Party | None = None  # then `from` is a placeholder that many people share
    text: str = ""
    is_topic_message: bool = False
    message_thread_id: int | None = None


class _Update(Struct):
    message: _Posted | None = None


class TelegramWebhook:
    oldest: float = 2 * webhook.DAY  # updates are kept for one

    def __init__(self, channel: Telegram, secrets: Secrets) -> None:
        self._channel, self._secrets = channel, secrets

    def verify(self, headers: Mapping[str, str], body: bytes) -> None:
        """Telegram signs nothing. It repeats the secret that setWebhook was given."""
        given = headers.get("x-telegram-bot-api-secret-token")
        webhook.require_equal(given, self._secrets[self._channel.secret_token])

    def read(self, body: bytes) -> list[Message]:
        post = webhook.decode(body, _Update).message
        if not post or not post.text or not post.author or post.author.is_bot or post.sender_chat:
            return []
        address: Json = {"chat_id": post.chat.id}
        if post.is_topic_message:
            address["message_thread_id"] = post.message_thread_id
        conversation = "/".join(map(str, address.values()))
        # Not update_id, which starts again at random after a quiet week.
        identity = f"{post.chat.id}/{post.message_id}"
        return [Message(identity, str(post.author.id), conversation, post.text, address, post.date)]

    def reply(self, address: Json, text: str) -> Request:
        token = quote(self._secrets[self._channel.token], safe=":")
        url = f"{self._channel.api.rstrip('/')}/bot{token}/sendMessage"
        body = {**address, "text": text, "link_preview_options": {"is_disabled": True}}
        return Request("Telegram", "POST", url, body=body)

    def is_delivered(self, reply: Reply) -> bool:
        return reply.status == 200
