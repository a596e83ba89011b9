"""The gateway's SQLite file, and its migrations.

One connection serves the event loop. No transaction spans an `await`, so each is atomic for the
other requests too.
"""

import contextlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cerco.errors import CercoError
from cerco.host.text import printable

# The file's `user_version` is how many of these have run. Never edit one; append another.
MIGRATIONS = (
    """
    CREATE TABLE owner (tenant TEXT NOT NULL);
    CREATE TABLE tokens (
        id TEXT PRIMARY KEY, hash TEXT NOT NULL UNIQUE, account TEXT NOT NULL,
        created REAL NOT NULL, expires REAL, revoked REAL);
    CREATE TABLE logins (
        hash TEXT PRIMARY KEY, csrf TEXT NOT NULL, token TEXT,
        account TEXT NOT NULL, channel TEXT NOT NULL, sender TEXT NOT NULL, expires REAL NOT NULL);
    CREATE TABLE sessions (
        id TEXT PRIMARY KEY, agent TEXT NOT NULL, account TEXT NOT NULL, channel TEXT NOT NULL,
        conversation TEXT NOT NULL, owner TEXT NOT NULL, opener TEXT NOT NULL,
        created REAL NOT NULL, active REAL NOT NULL, state TEXT NOT NULL);
    CREATE UNIQUE INDEX open_sessions ON sessions (account, channel, owner, agent, conversation)
        WHERE state = 'open';
    CREATE INDEX sessions_by_state ON sessions (state, active);
    CREATE TABLE participants (
        session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE, sender TEXT NOT NULL,
        joined REAL NOT NULL, PRIMARY KEY (session, sender));
    CREATE TABLE events (
        channel TEXT NOT NULL, id TEXT NOT NULL, time REAL NOT NULL, PRIMARY KEY (channel, id));
    CREATE TABLE turns (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE, key TEXT,
        sender TEXT NOT NULL, text TEXT NOT NULL, resources TEXT NOT NULL, address TEXT NOT NULL,
        approval TEXT, steps TEXT NOT NULL, state TEXT NOT NULL, reply TEXT, refusal TEXT,
        received REAL NOT NULL, answered REAL, UNIQUE (session, key));
    CREATE INDEX turns_by_state ON turns (state, session);
    CREATE TABLE writes (
        session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE, key TEXT NOT NULL,
        turn INTEGER, digest TEXT NOT NULL, state TEXT NOT NULL, result TEXT,
        PRIMARY KEY (session, key));
    CREATE TABLE approvals (
        id TEXT PRIMARY KEY, session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
        turn INTEGER, agent TEXT NOT NULL, tool TEXT NOT NULL, arguments TEXT NOT NULL,
        account TEXT NOT NULL, channel TEXT NOT NULL, sender TEXT NOT NULL, state TEXT NOT NULL,
        created REAL NOT NULL, expires REAL NOT NULL, approver TEXT, decided REAL);
    CREATE INDEX approvals_by_session ON approvals (session, state);
    CREATE TABLE memory (
        agent TEXT NOT NULL, owner TEXT NOT NULL, key TEXT NOT NULL, text TEXT NOT NULL,
        PRIMARY KEY (agent, owner, key));
    CREATE TABLE audit (
        id INTEGER PRIMARY KEY, time REAL NOT NULL, action TEXT NOT NULL, target TEXT NOT NULL,
        account TEXT NOT NULL, channel TEXT NOT NULL, sender TEXT NOT NULL, agent TEXT NOT NULL,
        session TEXT NOT NULL, arguments TEXT NOT NULL, passed TEXT NOT NULL,
        outcome TEXT NOT NULL, layer TEXT, code TEXT, reason TEXT);
    CREATE INDEX audit_by_session ON audit (session);
    CREATE INDEX audit_of_strangers ON audit (id) WHERE account = '';
    """,
    "ALTER TABLE writes ADD COLUMN doubted REAL",
)


class StateError(CercoError):
    """The data folder's state cannot be used."""


class Database:
    def __init__(self, folder: Path) -> None:
        path = folder / "state" / "gateway.sqlite3"
        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            if not path.exists():
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
            self._connection = sqlite3.connect(path, isolation_level=None, timeout=10)
            self._connection.row_factory = sqlite3.Row
            self._migrate(path)
            for pragma in ("journal_mode = WAL", "synchronous = NORMAL", "foreign_keys = ON"):
                self.run(f"PRAGMA {pragma}")
        except (sqlite3.Error, OSError) as error:
            raise StateError(
                f"cannot open {printable(str(path))} ({error}). "
                "Run this as the folder's owner, or restore the file from a backup."
            ) from None

    def run(self, sql: str, *values: Any) -> sqlite3.Cursor:
        return self._connection.execute(sql, values)

    def one(self, sql: str, *values: Any) -> Any:
        """The first row, or None."""
        rows = self.all(sql, *values)
        return rows[0] if rows else None

    def all(self, sql: str, *values: Any) -> Sequence[sqlite3.Row]:
        return self.run(sql, *values).fetchall()

    def insert(self, table: str, **columns: Any) -> int:
        marks = ", ".join("?" * len(columns))
        sql = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks})"
        return self.run(sql, *columns.values()).lastrowid or 0

    @contextlib.contextmanager
    def transaction(self, *, synced: bool = False) -> Iterator[None]:
        """Any commit survives SIGKILL. A synced one waits for the disk, to survive a power cut."""
        if self._connection.in_transaction:
            yield
            return
        if synced:
            self.run("PRAGMA synchronous = FULL")
        try:
            self.run("BEGIN IMMEDIATE")
            with self._connection:
                yield
        finally:
            if synced:
                self.run("PRAGMA synchronous = NORMAL")

    def close(self) -> None:
        self._connection.close()

    def _migrate(self, path: Path) -> None:
        with self.transaction():
            version = self.one("PRAGMA user_version")[0]
            if version > len(MIGRATIONS):
                raise StateError(
                    f"{printable(str(path))} has version {version}, which is newer than this "
                    f"Cerco understands ({len(MIGRATIONS)}). Upgrade Cerco."
                )
            for number, script in enumerate(MIGRATIONS[version:], version + 1):
                for statement in script.split(";"):
                    self.run(statement)
                self.run(f"PRAGMA user_version = {number}")
