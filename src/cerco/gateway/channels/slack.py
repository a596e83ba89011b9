"""Slack's Events API, with version 0 signatures, and chat.postMessage."""

import html
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from cerco.gateway.channels import webhook
from cerco.gateway.channels.webhook import Message
from cerco.gateway.config.secrets import Secrets
from cerco.gateway.config.settings import Slack
from cerco.gateway.outbound import Reply, Request
from cerco.gateway.refusal import Json, Refusal

_SIGNATURE_LIFETIME = 300


class _Envelope(Struct):
    type: str
    challenge: str = ""
    team_id: str = ""
    event_time: int = 0
    event: dict[str, Any] = {}


class _Posted(Struct):
    user: str
    channel: str
    ts: str
    text: str
    thread_ts: str | None = None
    # The author's workspace, which in a shared channel may be another company's.
    user_team: str | None = None
    team: str | None = None


class _WithPost(Struct):
    event: _Posted


class SlackWebhook:
    oldest: float = 2 * webhook.DAY  # delayed events are retried for one

    def __init__(self, channel: Slack, secrets: Secrets) -> None:
        self._channel, self._secrets = channel, secrets

    def verify(self, headers: Mapping[str, str], body: bytes) -> None:
        stamp = headers.get("x-slack-request-timestamp", "")
        secret = self._secrets[self._channel.signing_secret]
        expected = webhook.signature(secret, f"v0:{stamp}:".encode() + body)
        webhook.require_equal(headers.get("x-slack-signature"), f"v0={expected}")
        webhook.require_recent(float(stamp) if stamp.isdecimal() else 0, _SIGNATURE_LIFETIME)

    def read(self, body: bytes) -> list[Message] | str:
        envelope = webhook.decode(body, _Envelope)
        if envelope.type == "url_verification":
            return envelope.challenge
        event = envelope.event
        # The bot's own replies come back as events, as do edits and joins.
        is_a_persons = not event.get("bot_id") and event.get("subtype") in (
            *(None, "file_share", "thread_broadcast"),
        )
        if event.get("type") not in ("message", "app_mention") or not is_a_persons:
            return []
        post = webhook.decode(body, _WithPost).event
        if {envelope.team_id, post.user_team or post.team or envelope.team_id} != {
            self._channel.team
        }:
            reason = 'the sender is in another Slack workspace than the channel\'s "team".'
            raise Refusal("route", "other_team", reason)
        thread = post.thread_ts or (None if post.channel.startswith("D") else post.ts)
        message = Message(
            # Not event_id: a mention arrives twice, as `message` and as `app_mention`.
            id=f"{post.channel}/{post.ts}",
            sender=post.user,
            conversation=f"{post.channel}/{thread}" if thread else post.channel,
            text=post.text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&"),
            address={"channel": post.channel, **({"thread_ts": thread} if thread else {})},
            sent=envelope.event_time,
        )
        return [message] if message.text else []

    def reply(self, address: Json, text: str) -> Request:
        # Escaped, <!channel> is text. A link's preview would send its URL out unasked.
        body = {
            "text": html.escape(text, quote=False),
            "unfurl_links": False,
            "unfurl_media": False,
        }
        headers = {"Authorization": f"Bearer {self._secrets[self._channel.token]}"}
        url = f"{self._channel.api.rstrip('/')}/chat.postMessage"
        return Request("Slack", "POST", url, headers, body | address)

    def is_delivered(self, reply: Reply) -> bool:
        return isinstance(reply.body, dict) and reply.body.get("ok") is True
