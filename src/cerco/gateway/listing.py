"""Searching, filtering and paging a table, the same way for every list."""

import calendar
import sqlite3
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cerco.gateway import jsontext
from cerco.gateway.database import Database
from cerco.gateway.refusal import Refusal


@dataclass(frozen=True)
class ListFilter:
    agents: Collection[str]  # that the reader may see
    text: str = ""
    account: str = ""
    agent: str = ""
    since: float = 0
    until: float = float("inf")
    page: int = 1
    size: int = 100

    @classmethod
    def of(cls, agents: Collection[str], query: Mapping[str, str], size: int) -> "ListFilter":
        """Reads a URL's query. The days "from" and "to" are in UTC, and both are included."""
        first, last = query.get("from"), query.get("to")
        return cls(
            agents,
            query.get("q", "").strip(),
            query.get("account", ""),
            query.get("agent", ""),
            _midnight(first) if first else 0,
            _midnight(last) + 24 * 3600 if last else float("inf"),
            whole_number(query.get("page", ""), "page") or 1,
            size,
        )

    def select(
        self,
        database: Database,
        table: str,
        *,
        searched: str,
        dated: str,
        order: str,
        where: str = "1",
        values: Sequence[Any] = (),
    ) -> tuple[Sequence[sqlite3.Row], bool]:
        """A page of rows, and whether more follow. `searched` and `dated` are SQL expressions."""
        clauses: list[tuple[str, Any]] = [
            ("+agent IN (SELECT value FROM json_each(?))", jsontext.canonical(list(self.agents))),
            (f"{dated} >= ?", self.since),
            (f"{dated} < ?", self.until),
        ]
        if self.account:
            clauses.append(("account = ?", self.account))
        if self.agent:
            clauses.append(("agent = ?", self.agent))
        if self.text:
            clauses.append((f"instr(lower({searched}), lower(?))", self.text))
        rows = database.all(
            f"SELECT * FROM {table} WHERE {where} AND {' AND '.join(sql for sql, _ in clauses)}"
            f" ORDER BY {order} LIMIT ? OFFSET ?",
            *values,
            *(value for _, value in clauses),
            *(self.size + 1, (self.page - 1) * self.size),
        )
        return rows[: self.size], len(rows) > self.size


def joined(*columns: str) -> str:
    """An SQL expression for the text of these columns."""
    return " || ' ' || ".join(f"coalesce({column}, '')" for column in columns)


def whole_number(text: str, name: str) -> int | None:
    if text and not (text.isdecimal() and len(text) < 13):
        raise Refusal("session", "invalid_request", f'"{name}" must be a whole number.', 422)
    return int(text) if text else None


def _midnight(day: str) -> float:
    try:
        return calendar.timegm(time.strptime(day, "%Y-%m-%d"))
    except ValueError:
        reason = '"from" and "to" must be days, such as 2030-01-31.'
        raise Refusal("session", "invalid_request", reason, 422) from None
