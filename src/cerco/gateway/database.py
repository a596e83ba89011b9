"""The gateway's SQLite file.

One connection serves the event loop. No transaction spans an `await`, so each is atomic for the
other requests too.
"""

import collections
import contextlib
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from cerco import CercoError
from cerco.core.host import locks
from cerco.core.host.files import Descriptor
from cerco.core.host.text import printable
from cerco.gateway.migrations import MIGRATIONS
from cerco.gateway.refusal import Refusal

DATABASE_FILE = "gateway.sqlite3"
_LONGEST_BACKLOG = 10_000
_STORAGE_FAULTS = (
    *(sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_READONLY),
    *(sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CORRUPT),
)


class StateError(CercoError):
    """The data folder's state cannot be used."""


class FolderInUseError(StateError):
    """A gateway is serving the data folder."""


class StorageError(StateError):
    """The disk failed or is full. The same step may work later."""

    def refusal(self) -> Refusal:
        reason = "the gateway cannot write to its disk, so nothing was done. Try again later."
        return Refusal("tenant", "storage_failed", reason, 503, retry_after=10)


def exclusively(folder: Path) -> Descriptor:
    """Takes the lock that a serving gateway holds, or raises FolderInUseError."""
    lock = os.open(folder / "state" / "lock", os.O_CREAT | os.O_RDWR, 0o600)
    try:
        locks.flock(lock, locks.LOCK_EX | locks.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        name = printable(str(folder))
        raise FolderInUseError(f"a gateway is serving {name} already. Stop it first.") from None
    return Descriptor(lock)


def copy_database(source: Path, target: Path) -> None:
    """A consistent copy, also while a gateway writes. The source is not migrated."""
    try:
        with (
            contextlib.closing(sqlite3.connect(source, timeout=10)) as original,
            contextlib.closing(sqlite3.connect(target)) as copy,
        ):
            original.backup(copy)
    except sqlite3.Error as error:
        raise _unusable(source, error) from None


class Database:
    def __init__(self, folder: Path) -> None:
        self.path = path = folder / "state" / DATABASE_FILE
        self._backlog: collections.deque[Callable[[], object]] = collections.deque()
        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            if not path.exists():
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
            self._connection = sqlite3.connect(path, isolation_level=None, timeout=10)
            self._connection.row_factory = sqlite3.Row
            self._migrate()
            for pragma in ("journal_mode = WAL", "synchronous = NORMAL", "foreign_keys = ON"):
                self.run(f"PRAGMA {pragma}")
        except (sqlite3.Error, OSError, StorageError) as error:
            raise _unusable(path, error) from None

    def run(self, sql: str, *values: Any) -> sqlite3.Cursor:
        try:
            return self._connection.execute(sql, values)
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _STORAGE_FAULTS:
                raise StorageError(f"the database failed: {error}") from None
            raise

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

    def update(self, table: str, row_id: int | str, **columns: Any) -> None:
        changes = ", ".join(f"{column} = ?" for column in columns)
        self.run(f"UPDATE {table} SET {changes} WHERE id = ?", *columns.values(), row_id)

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
            yield
            self.run("COMMIT")
        finally:
            self._connection.rollback()
            if synced:
                self.run("PRAGMA synchronous = NORMAL")

    def eventually(self, record: Callable[[], object]) -> None:
        """Records what has happened already, and so cannot be refused for want of disk.

        If the disk fails, the record waits in memory, in order, until `catch_up` succeeds.
        """
        if self._connection.in_transaction:
            record()
            return
        self._backlog.append(record)
        with contextlib.suppress(StorageError):
            self.catch_up()

    def catch_up(self) -> None:
        """Writes the records that wait in memory. Raises StorageError if the disk still fails."""
        while self._backlog:
            record = self._backlog.popleft()
            try:
                with self.transaction():
                    record()
            except StorageError:
                self._backlog.appendleft(record)
                raise

    @property
    def is_far_behind(self) -> bool:
        return len(self._backlog) > _LONGEST_BACKLOG

    def close(self) -> None:
        with contextlib.suppress(StorageError):
            self.catch_up()
        self._connection.close()

    def _migrate(self) -> None:
        with self.transaction():
            version = self.one("PRAGMA user_version")[0]
            if version > len(MIGRATIONS):
                raise StateError(
                    f"{printable(str(self.path))} has version {version}, which is newer than this "
                    f"Cerco understands ({len(MIGRATIONS)}). Upgrade Cerco."
                )
            if 0 < version < len(MIGRATIONS):
                # An older gateway that is serving the file would fail on the new columns.
                with exclusively(self.path.parents[1]):
                    pass
            for number, script in enumerate(MIGRATIONS[version:], version + 1):
                for statement in script.split(";"):
                    self.run(statement)
                self.run(f"PRAGMA user_version = {number}")


def _unusable(path: Path, error: Exception) -> StateError:
    return StateError(
        f"cannot open {printable(str(path))} ({error}). "
        "Run this as the folder's owner, free some disk, or restore the folder from a backup."
    )
