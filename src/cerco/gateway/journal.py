"""The journal of writes. Each is noted before it starts, so that no retry or restart repeats it."""

import hashlib
import time
import uuid
from typing import Any, NamedTuple

from cerco.gateway import jsontext, outcomes
from cerco.gateway.database import Database
from cerco.gateway.refusal import Json, Refusal, outcome_unknown

# Longer than clients and agents go on retrying by themselves.
_DOUBT_SECONDS = 600
_KEYLESS = "keyless "


class Write(NamedTuple):
    """Identifies a write in the journal. `digest` covers its tool and its arguments."""

    session: str
    key: str
    turn: int | None
    digest: str

    @classmethod
    def of(
        cls, session: str, key: str | None, turn: int | None, tool: str, arguments: Json
    ) -> "Write":
        """A write without a key is known by its arguments, and only while under way or in doubt."""
        digest = hashlib.sha256(jsontext.canonical([tool, arguments]).encode()).hexdigest()
        return cls(session, key or _KEYLESS + digest, turn, digest)

    @property
    def is_keyless(self) -> bool:
        return self.key.startswith(_KEYLESS)

    @property
    def is_callers(self) -> bool:
        """A caller who chooses a new key says that this is a new write."""
        return self.turn is None and not self.is_keyless


def key_for(*parts: str) -> str:
    """An idempotency key for an external system. Some take nothing but a UUID."""
    digest = hashlib.sha256(jsontext.canonical(parts).encode()).digest()
    return str(uuid.UUID(bytes=digest[:16], version=4))


class WriteJournal:
    def __init__(self, database: Database) -> None:
        self._database = database

    def earlier_result(self, write: Write, *, is_outward: bool) -> Json | None:
        """Gives the result to replay, or None if the write may run. It refuses one in doubt."""
        self._database.catch_up()
        row = self._database.one("SELECT * FROM writes WHERE (session, key) = (?, ?)", *write[:2])
        if row and row["digest"] != write.digest:
            reason = "this Idempotency-Key was used for another call. Use a new one."
            raise Refusal("tool", "key_reused", reason, 422)
        if row and row["state"] == "running":
            raise Refusal("tool", "in_progress", "this call is under way.", 409, retry_after=1)
        if row and row["state"] == "done":
            return dict(jsontext.parse_own(row["result"]))
        cause = "an earlier attempt at this call was cut short"
        if row and not write.is_keyless:
            raise outcome_unknown("tool", cause, 409)
        if not write.is_callers and (doubt := self._doubt(write)):
            if write.turn is not None and doubt["turn"] == write.turn:
                raise outcome_unknown("tool", cause, 409)
            if is_outward and time.time() < doubt["doubted"] + _DOUBT_SECONDS:
                then = "wait" if write.turn is not None else "add an idempotency key, or wait"
                reason = (
                    f"{cause}, so check whether the write happened. If it did not, {then} "
                    f"{_DOUBT_SECONDS // 60} min."
                )
                raise Refusal("tool", "outcome_unknown", reason, 409)
        return None

    def recorded(self, session: str, key: str) -> Json | Refusal | None:
        """How the write under this key ended, if there was one."""
        self._database.catch_up()
        row = self._database.one("SELECT * FROM writes WHERE (session, key) = (?, ?)", session, key)
        if row is None:
            return None
        if row["state"] == "done":
            return dict(jsontext.parse_own(row["result"]))
        return outcome_unknown("tool", "this call was cut short", 409)

    def check_not_repeated(self, write: Write) -> None:
        """A model that goes round in circles would otherwise pay at every step."""
        sql = "SELECT result FROM writes WHERE (session, digest, turn, state) = (?, ?, ?, 'done')"
        rows = self._database.all(sql, write.session, write.digest, write.turn)
        if any(outcomes.of_result(jsontext.parse_own(x["result"]))[0] == "done" for x in rows):
            reason = "this very call has succeeded in this turn, so it is not made again."
            raise Refusal("tool", "already_done", reason, 409)

    def key_in_doubt(self, write: Write) -> str | None:
        """Gives the key that an earlier attempt at this write sent, if that may have succeeded."""
        doubt = None if write.is_callers else self._doubt(write)
        return doubt["sent_key"] if doubt else None

    def begin(self, write: Write, approval: str | None) -> str:
        """Gives the key for the external system, which is the same for whatever may be a repeat."""
        if doubted := self.key_in_doubt(write):
            sent_key = doubted
        elif write.is_callers:
            sent_key = key_for(write.session, write.key, write.digest)
        else:
            sent_key = key_for(approval) if approval else str(uuid.uuid4())
        # A doubt is kept apart from its repeat, so that it outlasts one that never gets through.
        self._database.run(
            "UPDATE writes SET key = 'doubt ' || hex(randomblob(8)) WHERE (session, key) = (?, ?)",
            *(write.session, write.key),
        )
        self._database.insert("writes", **write._asdict(), state="running", sent_key=sent_key)
        return sent_key

    def finish(self, write: Write, result: Json, sent_key: str) -> None:
        if outcomes.of_result(result)[0] == "done":
            # The doubt is settled, so the next such call is a new one, and needs a new key.
            self._database.run(
                "UPDATE writes SET sent_key = NULL WHERE (session, digest, sent_key) = (?, ?, ?)",
                *(write.session, write.digest, sent_key),
            )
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

    def _doubt(self, write: Write) -> Any:
        return self._database.one(
            "SELECT turn, sent_key, coalesce(doubted, 0) AS doubted FROM writes"
            " WHERE (session, digest, state) = (?, ?, 'unknown') ORDER BY doubted DESC LIMIT 1",
            *(write.session, write.digest),
        )

    def _forget(self, write: Write) -> None:
        sql = "DELETE FROM writes WHERE (session, key) = (?, ?)"
        self._database.run(sql, write.session, write.key)
