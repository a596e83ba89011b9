"""The audit trail: each request's way through the layers, and how it ended."""

import contextlib
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from cerco.gateway import jsontext
from cerco.gateway.config.secrets import Secrets
from cerco.gateway.database import Database
from cerco.gateway.identity.caller import Caller
from cerco.gateway.refusal import LAYERS, Json, Layer, Refusal

_LONGEST_TEXT = 4000
_MOST_OF_STRANGERS = 100_000
_NOBODY = Caller("", "", "")


@dataclass
class Trail:
    action: str
    target: str = ""
    caller: Caller = _NOBODY
    agent: str = ""
    session: str = ""
    arguments: Any = None
    passed: set[Layer] = field(default_factory=set)
    records_success: bool = True
    records_refusal: bool = True
    row: int | None = None


class Audit:
    def __init__(self, database: Database, secrets: Secrets) -> None:
        self._database, self._secrets = database, secrets

    @contextlib.contextmanager
    def following(self, trail: Trail) -> Iterator[Trail]:
        try:
            yield trail
        except Refusal as refusal:
            trail.passed.discard(refusal.layer)
            if trail.records_refusal:
                self._write(trail, "refused", refusal)
            raise
        except BaseException:
            self._write(trail, "interrupted")
            raise
        if trail.records_success:
            self._write(trail, "done")

    def begin(self, trail: Trail) -> None:
        """Before anything runs, so that a crash cannot hide a call."""
        self._write(trail, "started")

    def recover(self) -> None:
        self._database.run("UPDATE audit SET outcome = 'interrupted' WHERE outcome = 'started'")

    def forget_before(self, moment: float) -> None:
        """Strangers' rows are also capped in number. Nobody can push a known caller's out."""
        self._database.run(
            "DELETE FROM audit WHERE id < coalesce("
            " (SELECT id FROM audit WHERE time >= ? ORDER BY id LIMIT 1), 1 << 62)",
            moment,
        )
        self._database.run(
            "DELETE FROM audit WHERE account = '' AND id <= ("
            " SELECT id FROM audit WHERE account = '' ORDER BY id DESC LIMIT 1 OFFSET ?)",
            _MOST_OF_STRANGERS,
        )

    def newest(
        self,
        agents: Collection[str],
        *,
        session: str = "",
        only_refused: bool = False,
        before: int | None = None,
        limit: int = 100,
    ) -> list[Json]:
        """The rows of these agents, and those that never reached an agent."""
        rows = self._database.all(
            "SELECT * FROM audit WHERE agent IN (SELECT value FROM json_each(?1))"
            f" {'AND session = ?2' if session else ''} AND (NOT ?3 OR outcome = 'refused')"
            " AND id < ?4 ORDER BY id DESC LIMIT ?5",
            jsontext.canonical(["", *agents]),
            session,
            only_refused,
            before or 1 << 62,
            limit,
        )
        return [{**row, "passed": row["passed"].split()} for row in rows]

    def _write(self, trail: Trail, outcome: str, refusal: Refusal | None = None) -> None:
        ending = {
            "passed": " ".join(layer for layer in LAYERS if layer in trail.passed),
            "outcome": outcome,
            "layer": refusal and refusal.layer,
            "code": refusal and refusal.code,
            "reason": refusal and self._fit(refusal.reason),
        }
        if trail.row is not None:
            changes = ", ".join(f"{column} = ?" for column in ending)
            sql = f"UPDATE audit SET {changes} WHERE id = ?"
            self._database.run(sql, *ending.values(), trail.row)
            return
        arguments = self._secrets.redact(trail.arguments)
        trail.row = self._database.insert(
            "audit",
            time=time.time(),
            action=trail.action,
            target=self._fit(trail.target),
            account=trail.caller.account,
            channel=trail.caller.channel,
            sender=trail.caller.sender,
            agent=trail.agent,
            session=trail.session,
            arguments="" if arguments is None else _cut(jsontext.canonical(arguments)),
            **ending,
        )

    def _fit(self, text: str) -> str:
        return _cut(self._secrets.redact(text))


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."
