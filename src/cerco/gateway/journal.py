"""The journal of writes. Each is noted before it starts, so that no retry or restart repeats it."""

import hashlib
import time
from typing import NamedTuple

from cerco.gateway import jsontext
from cerco.gateway.database import Database
from cerco.gateway.refusal import Json, Refusal, outcome_unknown

# Longer than clients and agents go on retrying by themselves.
_DOUBT_SECONDS = 600
_KEYLESS = "keyless "


class Write(NamedTuple):
    session: str
    key: str
    turn: int | None
    digest: str

    @classmethod
    def of(
        cls, session: str, key: str | None, turn: int | None, tool: str, arguments: Json
    ) -> "Write":
        """Without a key, it is known by its arguments, and only while under way or in doubt."""
        digest = hashlib.sha256(jsontext.canonical([tool, arguments]).encode()).hexdigest()
        return cls(session, key or _KEYLESS + digest, turn, digest)

    @property
    def is_keyless(self) -> bool:
        return self.key.startswith(_KEYLESS)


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
            cause = "an earlier attempt at this call was cut short"
            if not write.is_keyless:
                raise outcome_unknown("tool", cause, 409)
            if time.time() < row["doubted"] + _DOUBT_SECONDS:
                then = f"If it did not, add an idempotency key, or wait {_DOUBT_SECONDS // 60} min"
                reason = f"{cause}, so check whether the write happened. {then}."
                raise Refusal("tool", "outcome_unknown", reason, 409)
            self._forget(write)
            return None
        return dict(jsontext.parse_own(row["result"]))

    def begin(self, write: Write) -> None:
        self._database.insert("writes", **write._asdict(), state="running")

    def finish(self, write: Write, result: Json) -> None:
        if write.is_keyless:
            self._forget(write)
            return
        sql = "UPDATE writes SET state = 'done', result = ? WHERE (session, key) = (?, ?)"
        self._database.run(sql, jsontext.canonical(result), write.session, write.key)

    def abandon(self, write: Write, *, may_have_run: bool) -> None:
        if not may_have_run:
            self._forget(write)
            return
        sql = "UPDATE writes SET state = 'unknown', doubted = ? WHERE (session, key) = (?, ?)"
        self._database.run(sql, time.time(), write.session, write.key)

    def recover(self) -> None:
        sql = "UPDATE writes SET state = 'unknown', doubted = ? WHERE state = 'running'"
        self._database.run(sql, time.time())

    def _forget(self, write: Write) -> None:
        sql = "DELETE FROM writes WHERE (session, key) = (?, ?)"
        self._database.run(sql, write.session, write.key)
