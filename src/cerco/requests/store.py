"""Requests in SQLite, shared by every sandbox and command of one user."""

import contextlib
import json
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

from cerco.core.host.folders import Host, make_own_folder
from cerco.core.host.paths import system_path
from cerco.core.host.text import printable
from cerco.errors import CercoError
from cerco.requests import places
from cerco.requests.request import Request

FORMAT_VERSION = 1
MOST_CLOSED = 1000
_BUSY_SECONDS = 10

# Paths are blobs, because a file's name need not be text.
_TABLE = """
CREATE TABLE requests (
    id TEXT PRIMARY KEY, operation TEXT NOT NULL, target BLOB NOT NULL, why TEXT NOT NULL,
    asked_as BLOB NOT NULL, warnings TEXT NOT NULL, workspace BLOB NOT NULL, run TEXT NOT NULL,
    agent BLOB NOT NULL, policy TEXT NOT NULL, policy_file BLOB, keeps_running INTEGER NOT NULL,
    created REAL NOT NULL, expires REAL NOT NULL, times INTEGER NOT NULL, status TEXT NOT NULL,
    scope TEXT, decided_by TEXT, note BLOB NOT NULL, effect TEXT
)"""
_BLOBS = ("target", "asked_as", "workspace", "agent", "policy_file", "note")
_COLUMNS = ", ".join(Request._fields)


class StoreError(CercoError):
    """The requests cannot be read or written."""


class RequestStore:
    """Safe to share between threads. Whatever reads and then writes does so in `transaction`."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._path = places.database(host)
        self._lock = threading.RLock()
        make_own_folder(places.folder(host), "XDG_STATE_HOME")
        with self._guarded():
            self._db = sqlite3.connect(
                system_path(self._path),
                timeout=_BUSY_SECONDS,
                isolation_level=None,
                check_same_thread=False,
            )
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise

    def _prepare(self) -> None:
        if self._version() == 0:
            with self.transaction():
                if self._version() == 0:
                    self._execute(_TABLE)
                    self._execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        if (version := self._version()) != FORMAT_VERSION:
            raise StoreError(
                f"{printable(self._path)} has format {version}, and this Cerco reads format "
                f"{FORMAT_VERSION}. Upgrade Cerco, or delete the file to forget all requests."
            )
        # The switch does not wait for other users of the file. If it fails, the next opener tries.
        with contextlib.suppress(StoreError):
            self._execute("PRAGMA journal_mode = WAL")

    def _version(self) -> int:
        return int(self._execute("PRAGMA user_version")[0][0])

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except sqlite3.Error as error:
                raise StoreError(
                    f"cannot use {printable(self._path)} ({error}). "
                    "If it is damaged, delete it to forget all requests."
                ) from None

    def _execute(self, statement: str, *values: object) -> list[Any]:
        with self._guarded():
            return self._db.execute(statement, values).fetchall()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with self._guarded(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def find(self, **wanted: str) -> list[Request]:
        """The requests whose fields have these values, oldest first."""
        # Expiry is worked out on reading, so that no process need be alive to do it.
        stored = {name: value for name, value in wanted.items() if name != "status"}
        tests = " AND ".join(["1", *(f"{name} = ?" for name in stored)])
        rows = self._execute(
            f"SELECT {_COLUMNS} FROM requests WHERE {tests} ORDER BY created",
            *(_to_column(name, value) for name, value in stored.items()),
        )
        found = map(_from_row, rows)
        return [each for each in found if each.status == wanted.get("status", each.status)]

    def pending(self) -> list[Request]:
        """Returns the requests that wait, oldest first, without reading the many that do not."""
        rows = self._execute(
            f"SELECT {_COLUMNS} FROM requests WHERE status = 'pending' AND expires > ? "
            "ORDER BY created",
            time.time(),
        )
        return list(map(_from_row, rows))

    def get(self, identifier: str) -> Request | None:
        return next(iter(self.find(id=printable(identifier))), None)

    def revision(self) -> tuple[int, int]:
        """Differs after any process has written, and is far cheaper than reading requests."""
        with self._guarded():
            return self._execute("PRAGMA data_version")[0][0], self._db.total_changes

    def put(self, request: Request) -> Request:
        marks = ", ".join("?" * len(request))
        values = map(_to_column, Request._fields, request)
        self._execute(f"INSERT OR REPLACE INTO requests ({_COLUMNS}) VALUES ({marks})", *values)
        return request

    def new_id(self) -> str:
        while self.get(identifier := os.urandom(4).hex()):
            pass
        return identifier

    def prune(self) -> None:
        """Forget the oldest requests that nothing waits on. The audit log is the lasting record."""
        self._execute(
            """DELETE FROM requests WHERE id IN (
                SELECT id FROM requests
                WHERE (expires <= ? OR status IN ('rejected', 'refused') OR effect != 'next run')
                ORDER BY created DESC LIMIT -1 OFFSET ?)""",
            time.time(),
            MOST_CLOSED,
        )

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _to_column(name: str, value: Any) -> object:
    if name == "warnings":
        return json.dumps(value)
    return os.fsencode(value) if name in _BLOBS and value is not None else value


def _from_row(row: tuple[Any, ...]) -> Request:
    fields: dict[str, Any] = {
        name: os.fsdecode(value) if isinstance(value, bytes) else value
        for name, value in zip(Request._fields, row, strict=True)
    }
    fields["warnings"] = tuple(json.loads(fields["warnings"]))
    fields["keeps_running"] = bool(fields["keeps_running"])
    if fields["status"] == "pending" and fields["expires"] <= time.time():
        fields["status"] = "expired"
    return Request(**fields)
