"""The journal of writes. Each is noted before it starts, so that no retry or restart repeats it."""

import hashlib
from typing import NamedTuple

from cerco.gateway import jsontext
from cerco.gateway.database import Database
from cerco.gateway.refusal import Json, Refusal, outcome_unknown


class Write(NamedTuple):
    session: str
    key: str
    turn: int | None
    digest: str

    @classmethod
    def of(cls, session: str, key: str, turn: int | None, tool: str, arguments: Json) -> "Write":
        call = jsontext.canonical([tool, arguments]).encode()
        return cls(session, key, turn, hashlib.sha256(call).hexdigest())


class Journal:
    def __init__(self, database: Database) -> None:
        self._database = database

    def earlier_result(self, write: Write) -> Json | None:
        """None if it may run. A model that proposes a doubtful write again is refused too."""
        row = self._database.one(
            "SELECT * FROM writes WHERE session = ?"
            " AND (key = ? OR turn = ? AND digest = ? AND state = 'unknown')",
            *write,
        )
        if row is None:
            return None
        if row["digest"] != write.digest:
            reason = "this Idempotency-Key was used for another call. Use a new one."
            raise Refusal("tool", "key_reused", reason, 422)
        if row["state"] == "running":
            raise Refusal("tool", "in_progress", "this call is under way.", 409, retry_after=1)
        if row["state"] == "unknown":
            raise outcome_unknown("tool", "an earlier attempt at this call was cut short", 409)
        return dict(jsontext.parse_own(row["result"]))

    def begin(self, write: Write) -> None:
        self._database.insert("writes", **write._asdict(), state="running")

    def finish(self, write: Write, result: Json) -> None:
        sql = "UPDATE writes SET state = 'done', result = ? WHERE (session, key) = (?, ?)"
        self._database.run(sql, jsontext.canonical(result), write.session, write.key)

    def abandon(self, write: Write, *, may_have_run: bool) -> None:
        change = "UPDATE writes SET state = 'unknown'" if may_have_run else "DELETE FROM writes"
        self._database.run(f"{change} WHERE (session, key) = (?, ?)", write.session, write.key)

    def recover(self) -> None:
        self._database.run("UPDATE writes SET state = 'unknown' WHERE state = 'running'")
