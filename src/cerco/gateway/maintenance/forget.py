"""Erasing one person from a data folder."""

import contextlib
import time
from typing import NamedTuple

from cerco.gateway.audit import note
from cerco.gateway.audit_chain import Chain
from cerco.gateway.config.folder import Config
from cerco.gateway.database import Database, FolderInUseError, StateError, exclusively
from cerco.gateway.layers.session import SessionRecord
from cerco.gateway.layers.workspace import clear_session

FORGOTTEN = "(forgotten)"
_PATIENCE = 60  # for a serving gateway to stop the person's sandboxes
_PERSON = "sender = ?1 AND channel = coalesce(?2, channel)"


class Erased(NamedTuple):
    sessions: int
    messages: int
    notes: int
    audit_entries: int


def forget(config: Config, sender: str, channel: str | None) -> Erased:
    """Erases what is kept of a sender, even while a gateway serves the folder."""
    with contextlib.closing(Database(config.folder)) as database:
        chain = Chain(database)
        database.run("PRAGMA secure_delete = ON")
        sessions = _sessions_of(database, sender, channel)
        with database.transaction(synced=True):
            for session in sessions:
                sql = "UPDATE sessions SET state = 'ended' WHERE id = ? AND state = 'open'"
                database.run(sql, session.id)
                # Telling them that a request has expired would leave a new trace of them.
                sql = "UPDATE approvals SET told = 'all' WHERE (session, sender) = (?, ?)"
                database.run(sql, session.id, sender)
        _clear(config, database, sessions)
        with database.transaction(synced=True):
            erased = _erase(database, chain, sender, channel)
            if any(erased):
                # So that a restore can forget them again, without the name being kept.
                database.insert(
                    "forgotten", hash=chain.mac(sender), channel=channel, time=time.time()
                )
                note(chain, "forget", "a sender")
        if any(erased):
            _compact(database)
    return erased


def forget_again(database: Database, chain: Chain, backed_up: float) -> list[str]:
    """Erases from a restored database whoever was forgotten since. Gives their sessions."""
    wanted = database.all("SELECT hash, channel FROM forgotten WHERE time >= ?", backed_up)
    if not wanted:
        return []
    known = database.all(
        "SELECT sender FROM participants UNION SELECT sender FROM audit"
        " UNION SELECT sender FROM thread_lines"
        " UNION SELECT json_extract(owner, '$[2]') FROM memory WHERE owner != ''"
    )
    senders, sessions = {chain.mac(row[0]): row[0] for row in known}, []
    with database.transaction(synced=True):
        for digest, channel in wanted:
            if sender := senders.get(digest):
                sessions += [each.id for each in _sessions_of(database, sender, channel)]
                _erase(database, chain, sender, channel)
    _compact(database)
    return sessions


def _sessions_of(database: Database, sender: str, channel: str | None) -> list[SessionRecord]:
    sql = f"SELECT sessions.* FROM sessions JOIN participants ON session = id WHERE {_PERSON}"
    return [SessionRecord(*row) for row in database.all(sql, sender, channel)]


def _clear(config: Config, database: Database, sessions: list[SessionRecord]) -> None:
    """A serving gateway must stop their sandboxes and turns first, and then clears them itself."""
    deadline = time.monotonic() + _PATIENCE
    busy = (
        "SELECT 1 FROM sessions WHERE id = ?1 AND state != 'cleared'"
        " UNION SELECT 1 FROM turns WHERE session = ?1 AND state = 'queued'"
        " UNION SELECT 1 FROM outbox WHERE session = ?1"
        " AND (state = 'sending' OR state = 'queued' AND created > ?2 - 2)"
    )
    while True:
        with contextlib.suppress(FolderInUseError), exclusively(config.folder):
            for session in sessions:
                clear_session(config, session.id)
            return
        if not any(database.one(busy, session.id, time.time()) for session in sessions):
            return
        if time.monotonic() > deadline:
            raise StateError("the gateway is still ending this sender's sessions. Run this again.")
        time.sleep(0.1)


def _erase(database: Database, chain: Chain, sender: str, channel: str | None) -> Erased:
    sessions, messages = _sessions_of(database, sender, channel), 0
    entries = {
        x["id"]: x for x in database.all(f"SELECT * FROM audit WHERE {_PERSON}", sender, channel)
    }
    for session in sessions:
        messages += _leave(database, session, sender)
        # Other people's entries in their session hold their arguments and their address.
        entries |= {
            x["id"]: x for x in database.all("SELECT * FROM audit WHERE session = ?", session.id)
        }
    sql = (
        "SELECT * FROM audit WHERE action = 'notify' AND instr(arguments, ?)"
        " AND channel = coalesce(?, channel)"
    )
    entries |= {x["id"]: x for x in database.all(sql, sender, channel)}
    for entry in entries.values():
        changes = {"arguments": "", "result": "", "reason": entry["reason"] and FORGOTTEN}
        if entry["sender"] == sender:
            changes["sender"] = FORGOTTEN
        if entry["action"] == "upload":
            changes["target"] = ""
        chain.amend(dict(entry), **changes)
    notes = database.run(
        "DELETE FROM memory WHERE owner != '' AND json_extract(owner, '$[2]') = ?1"
        " AND json_extract(owner, '$[1]') = coalesce(?2, json_extract(owner, '$[1]'))",
        *(sender, channel),
    )
    messages += database.run(
        f"DELETE FROM thread_lines WHERE {_PERSON} AND session = ''", sender, channel
    ).rowcount
    for table in ("thread_lines", "logins"):
        database.run(f"DELETE FROM {table} WHERE {_PERSON}", sender, channel)
    database.run(
        "DELETE FROM outbox WHERE channel = coalesce(?2, channel) AND EXISTS ("
        " SELECT 1 FROM json_each(address) WHERE CAST(value AS TEXT) = ?1)",
        *(sender, channel),
    )
    database.run("UPDATE approvals SET approver = ? WHERE approver = ?", FORGOTTEN, sender)
    database.run("UPDATE pauses SET operator = ? WHERE operator = ?", FORGOTTEN, sender)
    return Erased(len(sessions), messages, notes.rowcount, len(entries))


def _leave(database: Database, session: SessionRecord, sender: str) -> int:
    """A group keeps the others' turns, and any other session goes whole. Gives how many went."""
    own = (session.id, sender)
    turns = "SELECT id FROM turns WHERE (session, sender) = (?1, ?2)"
    database.run(
        f"DELETE FROM outbox WHERE session = ?1 AND (turn IS NULL OR turn IN ({turns}))", *own
    )
    count = database.run("DELETE FROM turns WHERE (session, sender) = (?, ?)", *own).rowcount
    for table in ("participants", "approvals"):
        database.run(f"DELETE FROM {table} WHERE (session, sender) = (?, ?)", *own)
    if not database.one("SELECT 1 FROM participants WHERE session = ?", session.id):
        database.run("DELETE FROM sessions WHERE id = ?", session.id)
        return count
    for table in ("summaries", "files", "writes"):
        database.run(f"DELETE FROM {table} WHERE session = ?", session.id)
    opener = FORGOTTEN if session.opener == sender else session.opener
    database.update("sessions", session.id, opener=opener, state="cleared")
    return count


def _compact(database: Database) -> None:
    """Deleted rows would otherwise stay readable in free pages and in the write-ahead log."""
    database.run("VACUUM")
    database.run("PRAGMA wal_checkpoint(TRUNCATE)")
