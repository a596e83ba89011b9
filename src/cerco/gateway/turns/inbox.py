"""Turns as they are stored: a session's history, and the queue of what is still to do."""

import sqlite3
import time
from dataclasses import dataclass
from typing import Any, Literal

from cerco.gateway import jsontext
from cerco.gateway.config.current import CurrentConfig
from cerco.gateway.database import Database
from cerco.gateway.identity.tokens import hashed
from cerco.gateway.layers.session import SessionRecord
from cerco.gateway.refusal import Json, Refusal

NEW = "/new"
_MOST_WAITING = 20  # in one session
_ENCODED = ("resources", "address", "steps", "refusal", "actions", "attachments")

# A chat's turn is "answered" while its reply is in the outbox, and then ends as that does.
State = Literal["queued", "answered", "done", "undelivered", "unconfirmed"]


@dataclass
class Turn:
    """One message to an agent, with all that the model and the gateway did about it."""

    id: int
    session: str
    key: str | None
    sender: str
    text: str
    resources: list[str]
    address: Json  # empty if the reply is only fetched
    approval: str | None  # set if a request's fate started it, and not a message
    steps: list[Json]  # the model's messages and the tools' results
    state: State
    reply: str | None  # the model's words
    refusal: Json | None
    received: float
    answered: float | None
    actions: list[Json]  # each write, with its outcome
    # Each has a name, and a "source" at its service until it has a "path" or a "problem".
    attachments: list[Json]
    notice: str | None  # the gateway's own words

    @classmethod
    def of(cls, row: sqlite3.Row) -> "Turn":
        return cls(**{**row, **{x: jsontext.parse_own(row[x] or "null") for x in _ENCODED}})

    @property
    def said(self) -> str:
        """All that the person is told."""
        return "\n\n".join(filter(None, [self.reply, self.notice]))

    def describe(self) -> Json:
        shown = ("id", "sender", "text", "state", "reply", "notice", "actions", "approval")
        return {
            **{name: getattr(self, name) for name in (*shown, "received", "answered")},
            "attachments": [each.get("path", each["name"]) for each in self.attachments],
            **(self.refusal or {}),
        }


class Inbox:
    def __init__(self, database: Database, current: CurrentConfig) -> None:
        self._database, self._current = database, current

    def note_event(self, channel: str, event: str) -> None:
        """An event's ID can hold its sender's, so only a hash of it is kept."""
        sql = (
            "INSERT INTO events SELECT ?1, ?2, ?4"
            " WHERE NOT EXISTS (SELECT 1 FROM events WHERE channel = ?1 AND id IN (?2, ?3))"
        )
        if not self._database.run(sql, channel, hashed(event), event, time.time()).rowcount:
            raise Refusal("route", "duplicate", "this message has been received before.", 409)

    def forget_events_before(self, moment: float) -> None:
        self._database.run("DELETE FROM events WHERE time < ?", moment)

    def accept(
        self, session: SessionRecord, sender: str, text: str, *, key: str | None = None, **more: Any
    ) -> Turn:
        """The reply's address is fixed here, and nothing changes it later."""
        text = self._current.secrets.redact(text)
        if text.strip().lower() in (NEW, "!new"):  # Slack keeps what begins with a slash
            text = NEW
        if earlier := self._find("(session, key) = (?, ?)", session.id, key):
            if earlier[0].text != text:
                reason = "this Idempotency-Key was used for another message. Use a new one."
                raise Refusal("session", "key_reused", reason, 422)
            return earlier[0]
        if len(self._find("state = 'queued' AND session = ?", session.id)) >= _MOST_WAITING:
            reason = f"{_MOST_WAITING} of this session's messages already wait for a reply."
            raise Refusal("session", "too_many_messages", reason, 429, retry_after=5)
        return self._add(session=session.id, sender=sender, text=text, key=key, **more)

    def follow_up(self, origin: Turn, approval: str, text: str, **more: Any) -> Turn:
        same = {x: getattr(origin, x) for x in ("session", "sender", "resources", "address")}
        return self._add(**same, approval=approval, text=text, **more)

    def get(self, turn: int) -> Turn:
        return self._find("id = ?", turn)[0]

    def next_in(self, session: str) -> Turn | None:
        found = self._find("state = 'queued' AND session = ? ORDER BY id LIMIT 1", session)
        return found[0] if found else None

    def history(
        self, session: str, limit: int, before: int | None = None, after: int = 0
    ) -> list[Turn]:
        """The newest turns, oldest first."""
        clause = "session = ? AND id < ? AND id > ? ORDER BY id DESC LIMIT ?"
        return self._find(clause, session, before or 1 << 62, after, limit)[::-1]

    def last_fresh_start(self, turn: Turn) -> Turn | None:
        clause = "session = ? AND id < ? AND text = ? ORDER BY id DESC LIMIT 1"
        return next(iter(self._find(clause, turn.session, turn.id, NEW)), None)

    def has_follow_up(self, session: str, approval: str) -> bool:
        return bool(self._find("(session, approval) = (?, ?)", session, approval))

    def save(self, turn: Turn) -> None:
        changing = ("steps", "state", "reply", "refusal", "answered", "actions", "attachments")
        values = {name: getattr(turn, name) for name in (*changing, "notice")}
        self._database.update("turns", turn.id, **_encoded(values))

    def waiting_sessions(self) -> list[str]:
        rows = self._database.all("SELECT DISTINCT session FROM turns WHERE state = 'queued'")
        return [row["session"] for row in rows]

    def recover(self) -> list[Turn]:
        """Gives the replies that a version without an outbox had yet to send."""
        self._database.run("UPDATE turns SET state = 'unconfirmed' WHERE state = 'sending'")
        return self._find(
            "state = 'answered' AND NOT EXISTS ("
            " SELECT 1 FROM outbox WHERE (outbox.session, turn) = (turns.session, turns.id))"
        )

    def _find(self, clause: str, *values: Any) -> list[Turn]:
        rows = self._database.all(f"SELECT * FROM turns WHERE {clause}", *values)
        return [Turn.of(row) for row in rows]

    def _add(self, **columns: Any) -> Turn:
        blank = {"resources": [], "address": {}, "steps": [], "state": "queued"}
        values = _encoded({**blank, "received": time.time(), **columns})
        return self.get(self._database.insert("turns", **values))


def _encoded(values: Json) -> Json:
    return {
        name: jsontext.canonical(value) if name in _ENCODED and value is not None else value
        for name, value in values.items()
    }
