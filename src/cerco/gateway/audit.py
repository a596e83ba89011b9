"""The audit trail: each request's way through the layers, and how it ended."""

import contextlib
import itertools
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cerco.gateway import jsontext
from cerco.gateway.audit_chain import CHAINS, Chain, Row
from cerco.gateway.config.current import CurrentConfig
from cerco.gateway.database import Database, StorageError
from cerco.gateway.identity.caller import Caller
from cerco.gateway.listing import ListFilter, joined
from cerco.gateway.metrics import Metrics
from cerco.gateway.refusal import LAYERS, Json, Layer, Refusal

_LONGEST_TEXT = 4000
_MOST_OF_STRANGERS = 100_000
_PRUNED_AT_ONCE = 2000  # every request waits meanwhile
_MOST_PROBLEMS = 20
_NOBODY = Caller("", "", "")
_HOST = "(host)"  # no account can have this name
_LOGGED = ("id", "action", "target", "account", "channel", "agent", "session", "outcome", "code")

log = logging.getLogger(__name__)


@dataclass
class Trail:
    """What one request has done so far, from which its row in the audit trail is made."""

    action: str
    target: str = ""
    caller: Caller = _NOBODY
    agent: str = ""
    session: str = ""
    arguments: Any = None
    result: Any = None
    outcome: str = "done"  # unless it is refused or interrupted
    passed: set[Layer] = field(default_factory=set)
    records_success: bool = True
    records_refusal: bool = True
    row: Row | None = None


class Audit:
    def __init__(self, database: Database, current: CurrentConfig, metrics: Metrics) -> None:
        self._database, self._current, self._metrics = database, current, metrics
        self._chain = Chain(database)

    @contextlib.contextmanager
    def following(self, trail: Trail) -> Iterator[Trail]:
        started = time.perf_counter()
        try:
            yield trail
        except Refusal as refusal:
            trail.passed.discard(refusal.layer)
            self._metrics.refusals.labels(refusal.layer, refusal.code).inc()
            if trail.records_refusal:
                self._end(trail, "refused", started, refusal)
            raise
        except StorageError as error:
            self._end(trail, "refused", started, error.refusal())
            raise
        except BaseException:
            self._end(trail, "interrupted", started)
            raise
        if trail.records_success:
            self._end(trail, trail.outcome, started)

    def begin(self, trail: Trail) -> Row:
        """Records a call before it runs, so that a crash cannot hide it.

        The row goes into the trail only once its transaction has committed.
        """
        return self._chain.append(self._beginning(trail) | self._ending(trail, "started"))

    def recover(self) -> list[Row]:
        """Marks the calls that were under way as interrupted, and gives them."""
        sql = "SELECT * FROM audit WHERE outcome = 'started'"
        rows: list[Row] = [dict(row) for row in self._database.all(sql)]
        for row in rows:
            self._chain.amend(row, outcome="interrupted")
        return rows

    def forget_before(self, moment: float) -> bool:
        """Prunes some old rows, and says whether more remain. Strangers push out only their own."""
        oldest = self._database.all(
            "SELECT id, time FROM audit ORDER BY id LIMIT ?", _PRUNED_AT_ONCE
        )
        expired = [row["id"] for row in itertools.takewhile(lambda x: x["time"] < moment, oldest)]
        (strangers,) = self._database.one("SELECT count(*) FROM audit WHERE account = ''")
        surplus = self._database.all(
            "SELECT id FROM audit WHERE account = '' ORDER BY id LIMIT ?",
            max(0, min(strangers - _MOST_OF_STRANGERS, _PRUNED_AT_ONCE)),
        )
        with self._database.transaction():
            for name in CHAINS:
                going = [*expired, *(row["id"] for row in surplus if name == "strangers")]
                # Or someone could back-date rows, and have the gateway destroy the evidence.
                if problems := self._chain.drop_through(name, max(going, default=0)):
                    note(self._chain, "tampering", problems[0])
        return _PRUNED_AT_ONCE in (len(expired), len(surplus))

    def listed(
        self,
        wanted: ListFilter,
        *,
        session: str = "",
        only_refused: bool = False,
        before: int | None = None,
    ) -> tuple[list[Json], bool]:
        """The newest rows of the reader's agents, and those that never reached an agent."""
        clauses, values = ["id < ?"], list[Any]([before or 1 << 62])
        if session:
            clauses.append("session = ?")
            values.append(session)
        if only_refused:
            clauses.append("outcome != 'done'")
        rows, has_more = replace(wanted, agents=["", *wanted.agents]).select(
            self._database,
            "audit",
            searched=joined(
                *("action", "target", "sender", "session", "arguments", "code", "reason", "result")
            ),
            dated="time",
            order="id DESC",
            where=" AND ".join(clauses),
            values=values,
        )
        return [_shown(dict(row)) for row in rows], has_more

    def get(self, entry: int) -> Json:
        return _shown(dict(self._database.one("SELECT * FROM audit WHERE id = ?", entry)))

    def _end(
        self, trail: Trail, outcome: str, started: float, refusal: Refusal | None = None
    ) -> None:
        self._metrics.requests.labels(trail.action, trail.agent, outcome).inc()
        self._metrics.seconds.labels(trail.action).observe(time.perf_counter() - started)
        ending = self._ending(trail, outcome, refusal)
        if trail.row is not None:
            self._database.eventually(partial(self._chain.amend, trail.row, **ending))
            row = {**trail.row, **ending}
        else:
            row = self._beginning(trail) | ending
            if not self._database.is_far_behind:
                self._database.eventually(partial(self._chain.append, row))
        if log.isEnabledFor(logging.INFO):
            log.info("request", extra={"fields": {x: row[x] for x in _LOGGED if row.get(x)}})

    def _beginning(self, trail: Trail) -> Json:
        return {
            "time": time.time(),
            "action": trail.action,
            "target": self._fit(trail.target),
            "account": trail.caller.account,
            "channel": trail.caller.channel,
            "sender": trail.caller.sender,
            "agent": trail.agent,
            "session": trail.session,
            "arguments": self._fit_json(trail.arguments),
        }

    def _ending(self, trail: Trail, outcome: str, refusal: Refusal | None = None) -> Json:
        return {
            "passed": " ".join(layer for layer in LAYERS if layer in trail.passed),
            "outcome": outcome,
            "layer": refusal and refusal.layer,
            "code": refusal and refusal.code,
            "reason": refusal and self._fit(refusal.reason),
            # The pipeline has redacted a tool's result value by value, so one pass will do here.
            "result": "" if trail.result is None else self._fit(jsontext.canonical(trail.result)),
        }

    def _fit(self, text: str) -> str:
        return _cut(self._current.secrets.redact(text))

    def _fit_json(self, value: Any) -> str:
        clean = self._current.secrets.redact(value)
        return "" if value is None else _cut(jsontext.canonical(clean))


class TrailVerification(NamedTuple):
    entries: int
    head: str
    problems: list[str]


def verify(folder: Path) -> TrailVerification:
    """Checks the chains on a connection of its own, so it can run in a thread of the gateway."""
    with contextlib.closing(Database(folder)) as database:
        chain = Chain(database)
        database.run("BEGIN")
        try:
            problems = list(itertools.islice(chain.problems(), _MOST_PROBLEMS))
            sql = "SELECT target FROM audit WHERE action = 'tampering' LIMIT ?"
            problems += [f"{x['target']} (since pruned)" for x in database.all(sql, _MOST_PROBLEMS)]
            return TrailVerification(
                database.one("SELECT count(*) FROM audit")[0], chain.head(), problems
            )
        except StorageError as error:
            return TrailVerification(0, "", [str(error)])


def note(chain: Chain, action: str, target: str) -> None:
    """Records what was done on the host, and not by a caller."""
    empty = dict.fromkeys(("channel", "sender", "agent", "session", "arguments", "passed"), "")
    ending = {"outcome": "done", "layer": None, "code": None, "reason": None, "result": ""}
    beginning = {"time": time.time(), "action": action, "target": target, "account": _HOST}
    chain.append({**beginning, **empty, **ending})


def _shown(row: Json) -> Json:
    del row["link"], row["seal"]
    return {**row, "passed": row["passed"].split()}


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."
