"""Carrying what happened after a backup from the folder's present database into the backup's.

The present database is attached under the name `present`, and is one of two kinds.

- It **continues** the backup: it knows all that the backup knows, and what followed. Its sessions,
  with their turns, requests and writes, replace the backup's.
- It has a gap, because it is an older copy or was begun after a loss. It then vouches for nothing,
  but what it does record has still happened: people were forgotten, sessions ended and writes made.
"""

import contextlib
import shutil
import sqlite3
from pathlib import Path

from cerco.gateway.approvals import ApprovalRecord
from cerco.gateway.audit_chain import KEY_FILE, Chain
from cerco.gateway.database import DATABASE_FILE, Database, StateError, copy_database
from cerco.gateway.maintenance.backup import Manifest
from cerco.gateway.maintenance.forget import known_senders

# Sessions come first, because the other tables refer to them.
_REPLACED_TABLES = (
    *("sessions", "participants", "turns", "summaries", "files", "writes", "approvals"),
    *("outbox", "thread_lines", "pauses"),
)
# Each finds something that the backup knows, and the present database does not.
_GAPS = (
    "SELECT 1 FROM main.sessions ours LEFT JOIN present.sessions theirs USING (id)"
    " WHERE theirs.id IS NULL OR ours.state != 'open' AND theirs.state = 'open'",
    "SELECT 1 FROM main.approvals ours LEFT JOIN present.approvals theirs USING (id)"
    " WHERE theirs.id IS NULL OR theirs.state IN ('pending', 'approved')"
    " AND ours.state NOT IN ('pending', theirs.state)",
    "SELECT id FROM main.turns EXCEPT SELECT id FROM present.turns",
    "SELECT session, digest FROM main.writes WHERE state != 'running'"
    " EXCEPT SELECT session, digest FROM present.writes",
)


def share_key(folder: Path, draft: Path) -> None:
    """A backup without a key gets the folder's, under which the forgotten people are recorded."""
    if not (draft / "state" / KEY_FILE).exists():
        with contextlib.suppress(FileNotFoundError):
            shutil.copy(folder / "state" / KEY_FILE, draft / "state" / f"{KEY_FILE}.new")


def attach(database: Database, chain: Chain, folder: Path, scratch: Path, tenant: str) -> bool:
    """Attaches the folder's database if it can be read, and adds the people whom it forgot."""
    if not (folder / "state" / DATABASE_FILE).exists():
        return False
    (scratch / "state").mkdir(parents=True)
    with contextlib.suppress(FileNotFoundError):
        shutil.copy(folder / "state" / KEY_FILE, scratch / "state" / KEY_FILE)
    try:
        copy_database(folder / "state" / DATABASE_FILE, scratch / "state" / DATABASE_FILE)
        with contextlib.closing(Database(scratch)) as present:
            is_whole = present.one("PRAGMA quick_check")[0] == "ok"
            if not is_whole or present.one("SELECT 1 FROM owner WHERE tenant != ?", tenant):
                return False
            forgotten = present.all("SELECT hash, channel, time FROM forgotten")
            theirs = Chain(present)
    except (StateError, sqlite3.Error):
        return False
    # A database that was begun after a loss has another key, and so other hashes for the names.
    hashes = {theirs.mac(sender): chain.mac(sender) for sender in known_senders(database)}
    with database.transaction():
        for digest, channel, moment in forgotten:
            sql = "INSERT INTO forgotten SELECT ?, ?, ? EXCEPT SELECT * FROM forgotten"
            database.run(sql, hashes.get(digest, digest), channel, moment)
    database.run("ATTACH ? AS present", str(scratch / "state" / DATABASE_FILE))
    return True


def continues(database: Database, manifest: Manifest) -> bool:
    """Call it once the forgotten people are erased from the backup, or they would count as gaps."""

    def has_newest(table: str, columns: str, order: str) -> bool:
        newest = f"SELECT {columns} FROM main.{table} ORDER BY {order} DESC LIMIT 1"
        sql = f"SELECT * FROM ({newest}) EXCEPT SELECT {columns} FROM present.{table}"
        return database.one(sql) is None

    if not has_newest("tokens", "id, created", "created"):
        return False
    if has_newest("audit", "id, time", "id"):
        return True
    # The restore of an earlier backup cuts the audit trail short, but keeps all the rest.
    sql = "SELECT 1 FROM present.audit WHERE action = 'restore' AND time > ?"
    return bool(database.one(sql, manifest.time)) and not any(map(database.one, _GAPS))


def take_over(database: Database, manifest: Manifest) -> None:
    """Takes from a database that continues the backup."""
    for table in _REPLACED_TABLES:
        database.run(f"DELETE FROM main.{table}")
        database.run(f"INSERT INTO main.{table} SELECT * FROM present.{table}")
    database.run(
        "REPLACE INTO main.tokens SELECT * FROM present.tokens"
        " WHERE id NOT IN (SELECT id FROM main.tokens WHERE revoked IS NOT NULL)"
    )
    database.run("REPLACE INTO main.usage SELECT * FROM present.usage")
    database.run(
        "UPDATE main.owner"
        " SET amnesia_until = coalesce((SELECT amnesia_until FROM present.owner), ?)",
        manifest.time,
    )
    _keep_numbers(database)


def salvage(database: Database, manifest: Manifest) -> None:
    """Takes from a database with a gap. Its open requests come along, to be closed and counted."""
    database.run(
        "UPDATE main.sessions SET state = 'ended' WHERE state = 'open'"
        " AND id IN (SELECT id FROM present.sessions WHERE state != 'open')"
    )
    # An older session that the backup lacks was deleted on purpose.
    database.run(
        "INSERT OR IGNORE INTO main.sessions SELECT * FROM present.sessions"
        " WHERE state = 'open' AND created >= ?",
        manifest.time,
    )
    # Where both have a session for one conversation, the backup's stays and gets the records.
    pairs = database.all(
        "SELECT ours.id, theirs.id FROM main.sessions ours JOIN present.sessions theirs"
        " USING (agent, account, channel, conversation, owner, state) WHERE state = 'open'"
    )
    for ours, theirs in pairs:
        for table, columns in (
            ("participants", "sender, joined"),
            ("writes", "key, turn, digest, state, result, doubted, sent_key"),
        ):
            database.run(
                f"INSERT OR IGNORE INTO main.{table} (session, {columns})"
                f" SELECT ?, {columns} FROM present.{table} WHERE session = ?",
                *(ours, theirs),
            )
        sql = "SELECT * FROM present.approvals WHERE session = ? AND created >= ?"
        for row in database.all(sql, theirs, manifest.time):
            approval = ApprovalRecord(*row)._replace(session=ours, turn=None)
            # The backup's time is taken before its database is copied, so it may have this one.
            if not database.one("SELECT 1 FROM main.approvals WHERE id = ?", approval.id):
                database.insert("approvals", **approval._asdict())
    database.run("INSERT OR IGNORE INTO main.pauses SELECT * FROM present.pauses")
    _keep_numbers(database)


def _keep_numbers(database: Database) -> None:
    """A write is known by its turn's number and a message by its event's, so none may recur."""
    database.run("REPLACE INTO main.events SELECT * FROM present.events")
    highest = database.all(
        "SELECT name, max(seq) FROM (SELECT * FROM main.sqlite_sequence"
        " UNION ALL SELECT * FROM present.sqlite_sequence) GROUP BY name"
    )
    database.run("DELETE FROM main.sqlite_sequence")
    for row in highest:
        database.run("INSERT INTO main.sqlite_sequence VALUES (?, ?)", *row)
