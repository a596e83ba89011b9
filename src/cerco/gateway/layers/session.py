"""Layer 3: one conversation, keyed by agent, account, channel and conversation."""

import secrets
import time
from typing import NamedTuple

from cerco.gateway.config.current import CurrentConfig
from cerco.gateway.database import Database
from cerco.gateway.identity.caller import Caller
from cerco.gateway.listing import ListFilter, joined
from cerco.gateway.refusal import Json, Refusal


class SessionRecord(NamedTuple):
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
    is_group: bool = False  # then people besides the sender read the replies

    @property
    def chat(self) -> str | None:
        """The chat service's ID for the place, without a thread or topic."""
        return None if self.owner else self.conversation.partition("/")[0]

    def caller(self, sender: str) -> Caller:
        return Caller(self.account, self.channel, sender, chat=self.chat)


class Sessions:
    def __init__(self, database: Database, current: CurrentConfig) -> None:
        self._database, self._current = database, current

    def open(
        self, caller: Caller, agent: str, conversation: str, *, is_group: bool
    ) -> SessionRecord:
        """The conversation's session, which is new if the last one has ended."""
        owner, now = "" if caller.chat else caller.sender, time.time()
        key = (agent, caller.account, caller.channel, conversation, owner)
        with self._database.transaction():
            row = self._database.one(
                "SELECT * FROM sessions WHERE state = 'open'"
                " AND (agent, account, channel, conversation, owner) = (?, ?, ?, ?, ?)",
                *key,
            )
            session = row and SessionRecord(*row)
            if session and not self._is_live(session):
                self.end(session)
                session = None
            if not session:
                self._check_room(caller, owner)
                session = SessionRecord(
                    secrets.token_hex(16), *key, caller.sender, now, now, "open", is_group
                )
                self._database.insert("sessions", **session._asdict())
            self._database.run(
                "INSERT OR IGNORE INTO participants VALUES (?, ?, ?)",
                session.id,
                caller.sender,
                now,
            )
            self.touch(session)
        return self.check(caller, agent, session.id)

    def check(
        self, caller: Caller, agent: str, session_id: str, *, live: bool = True
    ) -> SessionRecord:
        """Someone else's session is refused in the same words as one that does not exist."""
        row = self._database.one(
            "SELECT sessions.* FROM sessions JOIN participants ON session = id"
            " WHERE (id, agent, account, channel, sender) = (?, ?, ?, ?, ?)",
            *(session_id, agent, caller.account, caller.channel, caller.sender),
        )
        if row is None:
            reason = "you have no session with this ID. Open one with POST /v1/sessions."
            raise Refusal("session", "not_found", reason, 404)
        if live and not self._is_live(SessionRecord(*row)):
            raise Refusal("session", "expired", "this session has ended. Open a new one.", 410)
        return SessionRecord(*row)

    def find(self, session_id: str) -> SessionRecord | None:
        row = self._database.one("SELECT * FROM sessions WHERE id = ?", session_id)
        return SessionRecord(*row) if row else None

    def is_open_in(self, channel: str, conversation: str) -> bool:
        sql = "SELECT 1 FROM sessions WHERE (channel, conversation, state) = (?, ?, 'open')"
        return self._database.one(sql, channel, conversation) is not None

    def touch(self, session: SessionRecord) -> None:
        """A burst of calls is not worth a write to the table and its index for each."""
        now = time.time()
        if now - session.active > min(1, self._current.limits.session_expiry / 1000):
            self._database.run("UPDATE sessions SET active = ? WHERE id = ?", now, session.id)

    def end(self, session: SessionRecord) -> None:
        sql = "UPDATE sessions SET state = 'ended' WHERE id = ? AND state = 'open'"
        self._database.run(sql, session.id)

    def to_clear(self) -> list[SessionRecord]:
        """Ends the sessions that have expired, and gives all ended ones that still have files."""
        sql = "UPDATE sessions SET state = 'ended' WHERE state = 'open' AND active <= ?"
        self._database.run(sql, time.time() - self._current.limits.session_expiry)
        rows = self._database.all("SELECT * FROM sessions WHERE state = 'ended'")
        return [SessionRecord(*row) for row in rows]

    def mark_cleared(self, session: SessionRecord) -> None:
        self._database.run("UPDATE sessions SET state = 'cleared' WHERE id = ?", session.id)
        self._database.run("DELETE FROM files WHERE session = ?", session.id)

    def clear_again(self, session: SessionRecord) -> None:
        sql = "UPDATE sessions SET state = 'ended' WHERE id = ? AND state = 'cleared'"
        self._database.run(sql, session.id)

    def forget_before(self, moment: float) -> None:
        self._database.run("DELETE FROM sessions WHERE state = 'cleared' AND active < ?", moment)

    def listed(self, wanted: ListFilter) -> tuple[list[SessionRecord], bool]:
        """Gives a page of sessions. The search also covers what was said in them."""
        senders = "(SELECT group_concat(sender, ' ') FROM participants WHERE session = sessions.id)"
        said = (
            f"(SELECT group_concat({joined('text', 'reply')}, ' ') FROM turns"
            " WHERE session = sessions.id)"
        )
        rows, has_more = wanted.select(
            self._database,
            "sessions",
            searched=joined("id", "channel", "conversation", senders, said),
            dated="active",
            order="active DESC",
        )
        return [SessionRecord(*row) for row in rows], has_more

    def describe(self, session: SessionRecord) -> Json:
        sql = "SELECT sender FROM participants WHERE session = ? ORDER BY joined"
        shown = ("id", "agent", "account", "channel", "conversation", "created", "active")
        return {
            **{name: getattr(session, name) for name in shown},
            "participants": [row["sender"] for row in self._database.all(sql, session.id)],
            "expires": session.active + self._current.limits.session_expiry,
            "state": "open" if self._is_live(session) else "ended",
        }

    def _is_live(self, session: SessionRecord) -> bool:
        return session.state == "open" and (
            time.time() < session.active + self._current.limits.session_expiry
        )

    def _check_room(self, caller: Caller, owner: str) -> None:
        (count,) = self._database.one(
            "SELECT count(*) FROM sessions INDEXED BY open_sessions WHERE state = 'open'"
            " AND (account, channel, owner, opener) = (?, ?, ?, ?)",
            *(caller.account, caller.channel, owner, caller.sender),
        )
        if count >= self._current.limits.sessions_per_sender:
            reason = f"you have {count} open sessions (limits.sessions_per_sender). End one first."
            raise Refusal("session", "too_many_sessions", reason, 429)
