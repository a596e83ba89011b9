"""Carrying what happened after a backup from the folder's present database into the backup's.

The present database is a copy, attached under the name `present`. Rows are merged by their keys, so
the backup's stay wherever it lacks them. It is one of two kinds.

- It **continues** the backup, and so its row wins where both have one.
- It has a gap, because it is an older copy or was begun after a loss. The backup's row then wins,
  but what it does record has still happened: people were forgotten, sessions ended and writes made.
"""

import contextlib
import shutil
import sqlite3
import time
from pathlib import Path

from cerco.gateway.audit import note
from cerco.gateway.audit_chain import KEY_FILE, Chain
from cerco.gateway.database import DATABASE_FILE, Database, StateError, copy_database
from cerco.gateway.maintenance.backup import Manifest
from cerco.gateway.maintenance.forget import known_senders

_MERGED_TABLES = (
    *("sessions", "participants", "turns", "files", "writes", "approvals"),
    *("outbox", "thread_lines", "usage", "summaries", "pauses"),
)
# The sessions that were ended on purpose. The host's own notes name theirs as the target.
_ENDED = (
    "SELECT iif(session = '', target, session) FROM {}.audit"
    " WHERE action = 'end' AND outcome != 'refused'"
)
_SAME_CONVERSATION = (
    "SELECT ours.id, theirs.id FROM main.sessions ours JOIN present.sessions theirs"
    " USING (agent, account, channel, conversation, owner, state)"
    " WHERE state = 'open' AND ours.id != theirs.id"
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

    # The numbers of turns are given out again after a loss.
    is_diverged = database.one(
        "SELECT 1 FROM main.turns ours JOIN present.turns theirs USING (id)"
        " WHERE (ours.session, ours.received) != (theirs.session, theirs.received)"
    )
    # It may hold a person again whom the backup had forgotten.
    has_revived = database.one(
        "SELECT hash FROM main.forgotten EXCEPT SELECT hash FROM present.forgotten"
    )
    if is_diverged or has_revived or not has_newest("tokens", "id, created", "created"):
        return False
    if has_newest("audit", "id, time", "id"):
        return True
    # The restore of an earlier backup cuts the audit trail short, but keeps all the rest.
    sql = "SELECT 1 FROM present.audit WHERE action = 'restore' AND time > ?"
    return bool(database.one(sql, manifest.time)) and not any(map(database.one, _GAPS))


def merge(database: Database, chain: Chain, manifest: Manifest, is_continued: bool) -> None:
    """Foreign keys must be off, or replacing a session would delete the backup's rows of it."""
    _keep_ended(database, chain)
    if is_continued:
        _take_over(database, manifest)
    else:
        _join_conversations(database)
        _salvage(database, manifest)
    _keep_numbers(database)
    for table, row, *_ in database.all("PRAGMA main.foreign_key_check"):
        database.run(f"DELETE FROM main.{table} WHERE rowid = ?", row)


def _keep_ended(database: Database, chain: Chain) -> None:
    """Ends what was ended on purpose, or may have been because the trail has nothing of it."""
    ended = _ENDED.format("present")
    database.run(
        f"UPDATE main.sessions SET state = 'ended' WHERE state = 'open' AND id IN ({ended}"
        " UNION SELECT id FROM present.sessions"
        " WHERE state != 'open' AND id NOT IN (SELECT session FROM present.audit))"
    )
    # The present trail is about to be replaced, and the next restore must know these too.
    for (session,) in database.all(f"{ended} EXCEPT {_ENDED.format('main')}"):
        note(chain, "end", session)


def _join_conversations(database: Database) -> None:
    """Where both have a session for one conversation, the backup's stays and gets the records."""
    database.run("UPDATE present.approvals SET turn = NULL")  # their turns are left behind
    for ours, theirs in database.all(_SAME_CONVERSATION):
        database.run("DELETE FROM present.sessions WHERE id = ?", theirs)
        sql = "UPDATE present.approvals SET session = ? WHERE session = ?"
        database.run(sql, ours, theirs)
        sql = "INSERT OR IGNORE INTO main.participants SELECT ?, sender, joined"
        database.run(f"{sql} FROM present.participants WHERE session = ?", ours, theirs)
        database.run(
            "INSERT OR IGNORE INTO main.writes SELECT ?, key, turn, digest, state, result,"
            " doubted, sent_key FROM present.writes WHERE session = ?",
            *(ours, theirs),
        )


def _take_over(database: Database, manifest: Manifest) -> None:
    # A later session has what keeps its conversation's writes from being repeated, so it goes on.
    for ours, _ in database.all(_SAME_CONVERSATION):
        database.run("UPDATE main.sessions SET state = 'ended' WHERE id = ?", ours)
    # The backup decides about any other session that has merely expired or is missing since.
    revived = "state = 'open' AND id NOT IN (SELECT id FROM present.sessions WHERE state = 'open')"
    database.run(f"UPDATE main.sessions SET active = ? WHERE {revived}", time.time())
    database.run(f"REPLACE INTO present.sessions SELECT * FROM main.sessions WHERE {revived}")
    # The gateway itself deletes or renames these rows once they are out of date.
    database.run(
        "DELETE FROM main.writes WHERE key LIKE 'keyless %' AND (state = 'running' OR (session,"
        " digest) IN (SELECT session, digest FROM present.writes WHERE key LIKE 'doubt %'))"
    )
    for table in ("summaries", "pauses"):
        database.run(f"DELETE FROM main.{table}")
    for table in _MERGED_TABLES:
        database.run(f"REPLACE INTO main.{table} SELECT * FROM present.{table}")
    database.run(
        "REPLACE INTO main.tokens SELECT * FROM present.tokens"
        " WHERE id NOT IN (SELECT id FROM main.tokens WHERE revoked IS NOT NULL)"
    )
    database.run(
        "UPDATE main.owner"
        " SET amnesia_until = coalesce((SELECT amnesia_until FROM present.owner), ?)",
        manifest.time,
    )


def _salvage(database: Database, manifest: Manifest) -> None:
    """An older row that the backup lacks was deleted on purpose, so only later ones are taken."""
    for table, at in ("sessions", "created"), ("participants", "joined"), ("approvals", "created"):
        sql = f"INSERT OR IGNORE INTO main.{table} SELECT * FROM present.{table} WHERE {at} >= ?"
        database.run(sql, manifest.time)
    database.run(
        "INSERT OR IGNORE INTO main.writes SELECT * FROM present.writes"
        " WHERE session IN (SELECT id FROM main.sessions WHERE state = 'open')"
    )
    database.run("INSERT OR IGNORE INTO main.pauses SELECT * FROM present.pauses")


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
