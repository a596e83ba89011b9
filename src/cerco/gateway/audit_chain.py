"""How the audit trail's rows store a hash chain, which `cerco.audit.chain` verifies.

Every value here is an HMAC under a key that lies beside the database, and not in it.

- A row's `link` covers its ID, its time and the chain's state before it, so it fixes the order.
- A row's `seal` covers its link and all else. It is made anew when a call ends or a person is
  forgotten, and the chain stays as it is.
- The state after a row follows from its link, but only with the key. A chain stores its newest
  state, so its end cannot be cut off, and a sealed oldest state, so neither can its beginning.

Strangers' rows are capped in number, and so go sooner than the others. They have a chain of their
own, so that rows only ever leave a chain at its beginning.

The trail is no part of the command's audit log, because amending an entry would break that log's
chain.
"""

import hmac
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import msgspec

from cerco.audit.chain import Link, Walk
from cerco.core.host.files import open_folder, replace_file
from cerco.core.host.text import printable
from cerco.gateway.database import Database, StateError

KEY_FILE = "audit-key"
CHAINS = {"callers": "account != ''", "strangers": "account = ''"}
_SEALED = (
    *("action", "target", "account", "channel", "sender", "agent", "session", "arguments"),
    *("passed", "outcome", "layer", "code", "reason", "result"),
)

Row = Mapping[str, Any]


class Chain:
    def __init__(self, database: Database) -> None:
        self._database = database
        path = database.path.with_name(KEY_FILE)
        try:
            if not path.exists():
                self._begin()
            self._keyed = hmac.new(path.read_bytes(), digestmod="sha256")
        except OSError as error:
            raise StateError(
                f"cannot use {printable(str(path))} ({error.strerror}). Run this as its owner."
            ) from None

    def append(self, row: Row) -> Row:
        """Gives the row as it is stored."""
        with self._database.transaction():
            (last,) = self._database.one("SELECT coalesce(max(id), 0) FROM audit")
            linked = self._linked({**row, "id": last + 1})
            self._database.insert("audit", **linked)
        return linked

    def amend(self, row: Row, **changes: Any) -> None:
        """Changes a row and seals it anew. A row that was tampered with keeps its wrong seal."""
        if row["seal"] == self._seal(row):
            changes["seal"] = self._seal({**row, **changes})
        self._database.update("audit", row["id"], **changes)

    def problems(self) -> Iterator[str]:
        """Yields whatever is wrong with the chains. Call it within one read transaction."""
        for name, members in CHAINS.items():
            walk, head = self._ends(name)
            rows = self._database.run(f"SELECT * FROM audit WHERE {members} ORDER BY id")
            yield from self._follow(walk, rows)
            if problem := walk.finish(head):
                yield f"the chain of {name}: {problem}"

    def drop_through(self, name: str, last: int) -> list[str]:
        """Deletes a chain's oldest rows. Gives what was wrong with them."""
        clause = f"FROM audit WHERE {CHAINS[name]} AND id <= ?"
        with self._database.transaction():
            rows = self._database.all(f"SELECT * {clause} ORDER BY id", last)
            if not rows:
                return []
            walk, _ = self._ends(name)
            found = list(self._follow(walk, rows))
            self._database.run(f"DELETE {clause}", last)
            self._database.run(
                "UPDATE audit_chains SET start = ?, start_seal = ? WHERE name = ?",
                *(walk.last.hash, self.mac("start", name, walk.last.hash), name),
            )
        return found

    def head(self) -> str:
        return self._ends("callers")[1]

    def mac(self, *parts: Any) -> str:
        mac = self._keyed.copy()  # which is quicker than setting the key up again
        mac.update(msgspec.msgpack.encode(parts))
        return mac.digest()[:16].hex()

    def _follow(self, walk: Walk, rows: Iterable[Any]) -> Iterator[str]:
        for row in rows:
            after = self.mac("after", row["link"])
            link = Link(row["id"], row["link"], after, is_intact=row["seal"] == self._seal(row))
            if problem := walk.step(link, partial(self._link, row)):
                yield f"entry {row['id']}: {problem}"

    def _ends(self, name: str) -> tuple[Walk, str]:
        """Gives a walk that starts at the chain's oldest state, and the chain's newest state."""
        row = self._database.one("SELECT * FROM audit_chains WHERE name = ?", name)
        is_genuine = row and row["start_seal"] == self.mac("start", name, row["start"])
        # A forged start gives way to one that nobody can guess, so that nothing follows from it.
        start = row["start"] if is_genuine else secrets.token_hex()
        return Walk(Link(0, "", start)), row["head"] if row else ""

    def _linked(self, row: Row) -> Row:
        name = "callers" if row["account"] else "strangers"
        found = self._database.one("SELECT head FROM audit_chains WHERE name = ?", name)
        link = self._link(row, found["head"] if found else "")
        self._database.run(
            "INSERT INTO audit_chains VALUES (?1, '', '', ?2)"
            " ON CONFLICT (name) DO UPDATE SET head = ?2",
            *(name, self.mac("after", link)),
        )
        linked = {**row, "link": link}
        return {**linked, "seal": self._seal(linked)}

    def _link(self, row: Row, state: str) -> str:
        return self.mac("link", state, row["id"], row["time"])

    def _seal(self, row: Row) -> str:
        return self.mac("seal", row["link"], *(row[column] for column in _SEALED))

    def _begin(self) -> None:
        """Makes the key, and chains the rows that an earlier version left.

        The key gets its name last, so that a crash in between is taken up again.
        """
        database = self._database
        draft = database.path.with_name(f"{KEY_FILE}.new")
        if not draft.exists():
            with open_folder(os.path.realpath(draft.parent)) as folder:
                replace_file(draft.name, secrets.token_bytes(32), dir_fd=folder)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
            self._keyed = hmac.new(file.read(), digestmod="sha256")
        with database.transaction(synced=True):
            if not database.one("SELECT 1 FROM audit_chains"):
                for name in CHAINS:
                    start = self.mac("first", name)
                    seal = self.mac("start", name, start)
                    database.insert(
                        "audit_chains", name=name, start=start, start_seal=seal, head=start
                    )
                last, sql = 0, "SELECT * FROM audit WHERE id > ? ORDER BY id LIMIT 1000"
                while rows := database.all(sql, last):
                    for row in map(self._linked, map(dict, rows)):
                        database.update("audit", row["id"], link=row["link"], seal=row["seal"])
                    last = rows[-1]["id"]
        draft.rename(draft.with_name(KEY_FILE))
