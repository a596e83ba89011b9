"""Layer 3: one conversation, keyed by agent, account, channel and conversation."""

import secrets
import time
from collections.abc import Collection
from typing import NamedTuple

from cerco.gateway import jsontext
from cerco.gateway.config.settings import Limits
from cerco.gateway.database import Database
from cerco.gateway.identity.caller import Caller
from cerco.gateway.refusal import Json, Refusal


class Session(NamedTuple):
    id: str
    agent: str
    account: str
    channel: str
    conversation: str
    # The one sender who may use it. Empty where the chat service says who is in a conversation.
    owner: str
    opener: str
    created: float
    active: float
    state: str  # "open", "ended", or "cleared" once its files are gone


class Sessions:
    def __init__(self, database: Database, limits: Limits) -> None:
        self._database, self._limits = database, limits

    def open(self, caller: Caller, agent: str, conversation: str, *, is_shared: bool) -> Session:
        """The conversation's session, which is new if the last one has ended."""
        owner, now = "" if is_shared else caller.sender, time.time()
        key = (agent, caller.account, caller.channel, conversation, owner)
        with self._database.transaction():
            row = self._database.one(
                "SELECT * FROM sessions WHERE state = 'open'"
                " AND (agent, account, channel, conversation, owner) = (?, ?, ?, ?, ?)",
                *key,
            )
            session = row and Session(*row)
            if session and not self._is_live(session):
                self.end(session)
                session = None
            if not session:
                self._check_room(caller, owner)
                session = Session(secrets.token_hex(16), *key, caller.sender, now, now, "open")
                self._database.insert("sessions", **session._asdict())
            self._database.run(
                "INSERT OR IGNORE INTO participants VALUES (?, ?, ?)",
                session.id,
                caller.sender,
                now,
            )
            self.touch(session)
        return self.check(caller, agent, session.id)

    def check(self, caller: Caller, agent: str, session_id: str, *, live: bool = True) -> Session:
        """Someone else's session is refused in the same words as one that does not exist."""
        row = self._database.one(
            "SELECT sessions.* FROM sessions JOIN participants ON session = id"
            " WHERE (id, agent, account, channel, sender) = (?, ?, ?, ?, ?)",
            *(session_id, agent, caller.account, caller.channel, caller.sender),
        )
        if row is None:
            reason = "you have no session with this ID. Open one with POST /v1/sessions."
            raise Refusal("session", "not_found", reason, 404)
        if live and not self._is_live(Session(*row)):
            raise Refusal("session", "expired", "this session has ended. Open a new one.", 410)
        return Session(*row)

    def find(self, session_id: str) -> Session | None:
        row = self._database.one("SELECT * FROM sessions WHERE id = ?", session_id)
        return Session(*row) if row else None

    def touch(self, session: Session) -> None:
        self._database.run("UPDATE sessions SET active = ? WHERE id = ?", time.time(), session.id)

    def end(self, session: Session) -> None:
        sql = "UPDATE sessions SET state = 'ended' WHERE id = ? AND state = 'open'"
        self._database.run(sql, session.id)

    def to_clear(self) -> list[Session]:
        """Those that have ended or expired, and still have files."""
        sql = "UPDATE sessions SET state = 'ended' WHERE state = 'open' AND active <= ?"
        self._database.run(sql, time.time() - self._limits.session_expiry)
        rows = self._database.all("SELECT * FROM sessions WHERE state = 'ended'")
        return [Session(*row) for row in rows]

    def mark_cleared(self, session: Session) -> None:
        self._database.run("UPDATE sessions SET state = 'cleared' WHERE id = ?", session.id)

    def clear_again(self, session: Session) -> None:
        sql = "UPDATE sessions SET state = 'ended' WHERE id = ? AND state = 'cleared'"
        self._database.run(sql, session.id)

    def forget_before(self, moment: float) -> None:
        self._database.run("DELETE FROM sessions WHERE state = 'cleared' AND active < ?", moment)

    def newest(self, agents: Collection[str], limit: int) -> list[Session]:
        rows = self._database.all(
            "SELECT * FROM sessions WHERE agent IN (SELECT value FROM json_each(?))"
            " ORDER BY active DESC LIMIT ?",
            jsontext.canonical(list(agents)),
            limit,
        )
        return [Session(*row) for row in rows]

    def describe(self, session: Session) -> Json:
        sql = "SELECT sender FROM participants WHERE session = ? ORDER BY joined"
        shown = ("id", "agent", "account", "channel", "conversation", "created", "active")
        return {
            **{name: getattr(session, name) for name in shown},
            "participants": [row["sender"] for row in self._database.all(sql, session.id)],
            "expires": session.active + self._limits.session_expiry,
            "state": "open" if self._is_live(session) else "ended",
        }

    def _is_live(self, session: Session) -> bool:
        return session.state == "open" and (
            time.time() < session.active + self._limits.session_expiry
        )

    def _check_room(self, caller: Caller, owner: str) -> None:
        (count,) = self._database.one(
            "SELECT count(*) FROM sessions INDEXED BY open_sessions WHERE state = 'open'"
            " AND (account, channel, owner, opener) = (?, ?, ?, ?)",
            *(caller.account, caller.channel, owner, caller.sender),
        )
        if count >= self._limits.sessions_per_sender:
            reason = f"you have {count} open sessions (limits.sessions_per_sender). End one first."
            raise Refusal("session", "too_many_sessions", reason, 429)
