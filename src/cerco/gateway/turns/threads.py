"""What everyone in a group's thread can read: its messages and the agents' replies.

People on different accounts have a session each, even in one thread, and share no file, note or
tool's result. These lines are all that they have in common.
"""

import sqlite3
import time
from collections.abc import Sequence

from cerco.gateway.database import Database
from cerco.gateway.layers.session import SessionRecord

_MOST_LINES = 50
_LONGEST_LINE = 4000


class Threads:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(
        self,
        channel: str,
        conversation: str,
        line_id: str,
        sender: str,
        text: str,
        *,
        session: str = "",
        speaker: str = "",
    ) -> None:
        """A reply has the `sender` whom it answers, and its agent as the `speaker`."""
        verb = "REPLACE" if session else "INSERT OR IGNORE"  # a mention can arrive twice
        self._database.run(
            f"{verb} INTO thread_lines VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            *(channel, line_id, conversation, session, sender, speaker or sender),
            *(text[:_LONGEST_LINE], time.time()),
        )

    def heard_by(self, session: SessionRecord, after: float, until: float) -> Sequence[sqlite3.Row]:
        """The newest lines that are not the session's own, oldest first."""
        if not session.is_group:
            return []
        return self._database.all(
            "SELECT * FROM thread_lines WHERE (channel, conversation) = (?, ?) AND session != ?"
            " AND time > ? AND time <= ? ORDER BY time DESC LIMIT ?",
            *(session.channel, session.conversation, session.id, after, until, _MOST_LINES),
        )[::-1]

    def forget_before(self, moment: float) -> None:
        self._database.run("DELETE FROM thread_lines WHERE time < ?", moment)
