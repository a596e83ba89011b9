"""Turns as they are stored: a session's history, and the queue of what is still to do."""

import sqlite3
import time
from dataclasses import dataclass
from typing import Any, Literal

from cerco.gateway import jsontext
from cerco.gateway.config.secrets import Secrets
from cerco.gateway.database import Database
from cerco.gateway.layers.session import Session
from cerco.gateway.refusal import Json, Refusal

_MOST_WAITING = 20  # in one session
_UNFINISHED = "state IN ('queued', 'answered')"

# "sending" is written before a reply goes out. Found after a crash, it becomes "unconfirmed".
State = Literal["queued", "answered", "sending", "done", "undelivered", "unconfirmed"]


@dataclass
class Turn:
    id: int
    session: str
    key: str | None
    sender: str
    text: str
    resources: list[str]
    address: Json  # empty if the reply is only fetched
    approval: str | None  # set if an approver's decision started it, and not a message
    steps: list[Json]  # the model's messages and the tools' results
    state: State
    reply: str | None
    refusal: Json | None
    received: float
    answered: float | None

    @classmethod
    def of(cls, row: sqlite3.Row) -> "Turn":
        encoded = ("resources", "address", "steps", "refusal")
        return cls(**{**row, **{name: jsontext.parse_own(row[name] or "null") for name in encoded}})

    def describe(self) -> Json:
        shown = ("id", "sender", "text", "state", "reply", "approval", "received", "answered")
        return {name: getattr(self, name) for name in shown} | (self.refusal or {})


class Inbox:
    def __init__(self, database: Database, secrets: Secrets) -> None:
        self._database, self._secrets = database, secrets

    def note_event(self, channel: str, event: str) -> None:
        sql = "INSERT OR IGNORE INTO events VALUES (?, ?, ?)"
        if not self._database.run(sql, channel, event, time.time()).rowcount:
            raise Refusal("route", "duplicate", "this message has been received before.", 409)

    def forget_events_before(self, moment: float) -> None:
        self._database.run("DELETE FROM events WHERE time < ?", moment)

    def accept(
        self,
        session: Session,
        sender: str,
        text: str,
        *,
        address: Json | None = None,
        resources: list[str] | None = None,
        key: str | None = None,
    ) -> Turn:
        """The reply's address is fixed here, and nothing changes it later."""
        text = self._secrets.redact(text)
        if earlier := self._find("(session, key) = (?, ?)", session.id, key):
            if earlier[0].text != text:
                reason = "this Idempotency-Key was used for another message. Use a new one."
                raise Refusal("session", "key_reused", reason, 422)
            return earlier[0]
        if len(self._find(f"{_UNFINISHED} AND session = ?", session.id)) >= _MOST_WAITING:
            reason = f"{_MOST_WAITING} of this session's messages already wait for a reply."
            raise Refusal("session", "too_many_messages", reason, 429, retry_after=5)
        return self._add(session.id, sender, text, resources or [], address or {}, [], key=key)

    def follow_up(self, origin: int, approval: str, notice: str, steps: list[Json]) -> Turn:
        first = self.get(origin)
        return self._add(
            first.session,
            first.sender,
            notice,
            first.resources,
            first.address,
            steps,
            approval=approval,
        )

    def get(self, turn: int) -> Turn:
        return self._find("id = ?", turn)[0]

    def next_in(self, session: str) -> Turn | None:
        found = self._find(f"{_UNFINISHED} AND session = ? ORDER BY id LIMIT 1", session)
        return found[0] if found else None

    def history(self, session: str, limit: int, before: int | None = None) -> list[Turn]:
        """The newest turns, oldest first."""
        clause = "session = ? AND id < ? ORDER BY id DESC LIMIT ?"
        return self._find(clause, session, before or 1 << 62, limit)[::-1]

    def save(self, turn: Turn) -> None:
        self._database.run(
            "UPDATE turns SET (steps, state, reply, refusal, answered) = (?, ?, ?, ?, ?)"
            " WHERE id = ?",
            *(jsontext.canonical(turn.steps), turn.state, turn.reply),
            *(turn.refusal and jsontext.canonical(turn.refusal), turn.answered, turn.id),
        )

    def recover(self) -> list[str]:
        """The sessions with work left."""
        self._database.run("UPDATE turns SET state = 'unconfirmed' WHERE state = 'sending'")
        rows = self._database.all(f"SELECT DISTINCT session FROM turns WHERE {_UNFINISHED}")
        return [row["session"] for row in rows]

    def _find(self, clause: str, *values: Any) -> list[Turn]:
        rows = self._database.all(f"SELECT * FROM turns WHERE {clause}", *values)
        return [Turn.of(row) for row in rows]

    def _add(
        self,
        session: str,
        sender: str,
        text: str,
        resources: list[str],
        address: Json,
        steps: list[Json],
        **more: str | None,
    ) -> Turn:
        number = self._database.insert(
            "turns",
            session=session,
            sender=sender,
            text=text,
            resources=jsontext.canonical(resources),
            address=jsontext.canonical(address),
            steps=jsontext.canonical(steps),
            state="queued",
            received=time.time(),
            **more,
        )
        return self.get(number)
