"""Erasing one person from a data folder.

People on one account share a session in a group. What someone says reaches that session's folder,
sandboxes and requests only as a file of theirs, or through a tool call in that turn or a later one.
Without either, the session goes on without their turns. Otherwise nothing tells which of its files
hold their data, so it ends for everyone.
"""

import contextlib
import time
from typing import NamedTuple

from cerco.gateway.audit import note
from cerco.gateway.audit_chain import Chain
from cerco.gateway.config.folder import Config
from cerco.gateway.database import Database, FolderInUseError, StateError, exclusively
from cerco.gateway.layers.session import SessionRecord
from cerco.gateway.layers.workspace import clear_session
from cerco.gateway.maintenance.verdicts import FORGOTTEN, erase_verdicts
from cerco.gateway.turns.inbox import Turn

_PATIENCE = 60  # for a serving gateway to stop the person's sandboxes
_PERSON = "sender = ?1 AND channel = coalesce(?2, channel)"


class Erased(NamedTuple):
    sessions: int
    messages: int
    notes: int
    decisions: int
    audit_entries: int
    sessions_of_others_ended: int = 0
    requests_of_others_ended: int = 0


def forget(config: Config, sender: str, channel: str | None) -> Erased:
    """Erases what is kept of a sender, even while a gateway serves the folder."""
    with contextlib.closing(Database(config.folder)) as database:
        chain = Chain(database)
        database.run("PRAGMA secure_delete = ON")
        ended: list[SessionRecord] = []
        sessions = requests = 0
        deadline = time.monotonic() + _PATIENCE
        # A serving gateway goes on meanwhile, so one more session may have to end after each wait.
        while True:
            busy = _clear(config, database, ended, sender, deadline)
            with database.transaction(synced=True):
                known = {session.id for session in ended}
                ending = [x for x in _to_end(database, sender, channel) if x.id not in known]
                for session in ending:
                    if _is_shared(database, session, sender):
                        sessions += session.state == "open"
                        note(chain, "end", session.id)  # so that no restore opens it again
                    requests += _end(database, session, sender)
                if not ending or time.monotonic() > deadline:
                    left = {session.id for session in (*busy, *ending)}
                    erased = _erase(database, chain, sender, channel, left)
                    _record(database, chain, sender, channel, erased)
                    break
            ended += ending
        if any(erased):
            _compact(database)
    if left:
        raise StateError(
            f"this sender is still active, so {len(left)} of their sessions could not be erased. "
            "All else was. Revoke their token or remove their account, and run this again."
        )
    return erased._replace(sessions_of_others_ended=sessions, requests_of_others_ended=requests)


def forget_again(database: Database, chain: Chain, backed_up: float) -> None:
    """Erases from a restored database whoever was forgotten since."""
    wanted = database.all("SELECT hash, channel FROM forgotten WHERE time >= ?", backed_up)
    if not wanted:
        return
    senders = {chain.mac(sender): sender for sender in known_senders(database)}
    with database.transaction(synced=True):
        for digest, channel in wanted:
            if sender := senders.get(digest):
                for session in _to_end(database, sender, channel):
                    _end(database, session, sender)
                _erase(database, chain, sender, channel, set())
    _compact(database)


def known_senders(database: Database) -> list[str]:
    rows = database.all(
        "SELECT sender FROM participants UNION SELECT sender FROM audit"
        " UNION SELECT sender FROM thread_lines UNION SELECT operator FROM pauses"
        " UNION SELECT approver FROM approvals WHERE approver IS NOT NULL"
        " UNION SELECT json_extract(owner, '$[2]') FROM memory WHERE owner != ''"
    )
    return [row[0] for row in rows]


def _record(
    database: Database, chain: Chain, sender: str, channel: str | None, erased: Erased
) -> None:
    """Lets a restore forget them again, without the name being kept.

    A backup may hold someone of whom this database has nothing, so they are recorded either way.
    """
    database.insert("forgotten", hash=chain.mac(sender), channel=channel, time=time.time())
    if any(erased):
        note(chain, "forget", "a sender")


def _sessions_of(database: Database, sender: str, channel: str | None) -> list[SessionRecord]:
    sql = f"SELECT sessions.* FROM sessions JOIN participants ON session = id WHERE {_PERSON}"
    return [SessionRecord(*row) for row in database.all(sql, sender, channel)]


def _to_end(database: Database, sender: str, channel: str | None) -> list[SessionRecord]:
    return [
        session
        for session in _sessions_of(database, sender, channel)
        if not _is_shared(database, session, sender) or _may_have_spread(database, session, sender)
    ]


def _is_shared(database: Database, session: SessionRecord, sender: str) -> bool:
    sql = "SELECT 1 FROM participants WHERE session = ? AND sender != ?"
    return database.one(sql, session.id, sender) is not None


def _may_have_spread(database: Database, session: SessionRecord, sender: str) -> bool:
    """Whether the sender's data may be beyond their own turns. An unfinished turn may yet call."""
    (since,) = database.one(
        "SELECT min(time) FROM ("
        " SELECT joined AS time FROM participants WHERE (session, sender) = (?1, ?2) UNION"
        " SELECT time FROM thread_lines WHERE (sender, channel, conversation) = (?2, ?3, ?4))",
        *(session.id, sender, session.channel, session.conversation),
    )
    rows = database.all(
        "SELECT * FROM turns WHERE session = ?1 AND id >= ("
        " SELECT min(id) FROM turns WHERE session = ?1 AND (sender = ?2 OR received >= ?3))",
        *(session.id, sender, since),
    )
    # A restore can leave a session with writes whose turns are lost, and which may be anybody's.
    has_stray_writes = database.one(
        "SELECT 1 FROM writes WHERE session = ?1"
        " AND turn NOT IN (SELECT id FROM turns WHERE session = ?1)",
        session.id,
    )
    return bool(has_stray_writes) or any(
        turn.state == "queued"
        or (turn.sender == sender and turn.attachments)
        or any("tool_calls" in step for step in turn.steps)
        for turn in map(Turn.of, rows)
    )


def _end(database: Database, session: SessionRecord, sender: str) -> int:
    """Ends a session with its requests, and gives how many of those were other people's."""
    database.run("UPDATE sessions SET state = 'ended' WHERE id = ? AND state = 'open'", session.id)
    # Telling them that a request has expired would leave a new trace of them.
    sql = "UPDATE approvals SET told = 'all' WHERE (session, sender) = (?, ?)"
    database.run(sql, session.id, sender)
    expire = (
        "UPDATE approvals SET expires = ?1 WHERE session = ?2 AND expires > ?1"
        " AND state IN ('pending', 'approved')"
    )
    now = time.time()
    others = database.run(f"{expire} AND sender != ?3", now, session.id, sender).rowcount
    database.run(expire, now, session.id)
    return others


def _clear(
    config: Config, database: Database, sessions: list[SessionRecord], sender: str, deadline: float
) -> list[SessionRecord]:
    """Gives the sessions that are not cleared by the deadline.

    A serving gateway must stop their sandboxes and turns first, and then clears them itself.
    It must also finish any turn that follows the sender's decision, which holds their reason.
    """
    busy = (
        "SELECT 1 FROM sessions WHERE id = ?1 AND state != 'cleared'"
        " UNION SELECT 1 FROM turns WHERE session = ?1 AND state = 'queued'"
        " UNION SELECT 1 FROM outbox WHERE session = ?1"
        " AND (state = 'sending' OR state = 'queued' AND created > ?2 - 2)"
    )
    following_up = (
        "SELECT 1 FROM turns JOIN approvals ON approval = approvals.id"
        " WHERE turns.state = 'queued' AND approver = ? AND reason IS NOT NULL"
    )
    while True:
        with contextlib.suppress(FolderInUseError), exclusively(config.folder):
            for session in sessions:
                clear_session(config, session.id)
            return []
        sessions = [x for x in sessions if database.one(busy, x.id, time.time())]
        is_late = time.monotonic() > deadline
        if not database.one(following_up, sender):
            if is_late or not sessions:
                return sessions
        elif is_late:
            raise StateError("the gateway is still acting on their decision. Run this again.")
        time.sleep(0.1)


def _erase(
    database: Database, chain: Chain, sender: str, channel: str | None, spared: set[str]
) -> Erased:
    """A session whose folder still exists must be spared, or nothing would lead to that folder."""
    # This comes first, because it reads and amends audit entries that are changed below.
    decisions = erase_verdicts(database, chain, sender, channel)
    sessions = [x for x in _sessions_of(database, sender, channel) if x.id not in spared]
    entries = {
        x["id"]: x for x in database.all(f"SELECT * FROM audit WHERE {_PERSON}", sender, channel)
    }
    ending = [x for x in _to_end(database, sender, channel) if x.id not in spared]
    _erase_summaries(database, sender, channel)
    messages = sum(_leave(database, session, sender) for session in sessions)
    for session in ending:
        _empty(database, session)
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
    database.run("UPDATE pauses SET operator = ? WHERE operator = ?", FORGOTTEN, sender)
    return Erased(len(sessions), messages, notes.rowcount, decisions, len(entries))


def _erase_summaries(database: Database, sender: str, channel: str | None) -> None:
    """Any summary in a conversation of theirs may hold their words. The next turn makes another."""
    database.run(
        "DELETE FROM summaries WHERE session IN ("
        f" SELECT id FROM sessions JOIN participants ON session = id WHERE {_PERSON}"
        " UNION SELECT id FROM sessions WHERE is_group AND channel = coalesce(?2, channel) AND ("
        "  instr(summaries.text, ?1) OR (channel, conversation) IN ("
        f"   SELECT channel, conversation FROM thread_lines WHERE {_PERSON})))",
        *(sender, channel),
    )


def _leave(database: Database, session: SessionRecord, sender: str) -> int:
    """Takes the sender's own turns and requests out of a session. Gives how many turns."""
    own, theirs = (session.id, sender), "WHERE (session, sender) = (?1, ?2)"
    database.run(
        f"DELETE FROM outbox WHERE session = ?1 AND turn IN (SELECT id FROM turns {theirs})", *own
    )
    # A stored answer to an approver may name no session, but its text has the request's ID.
    database.run(
        "DELETE FROM outbox WHERE session IS NULL AND EXISTS ("
        " SELECT 1 FROM approvals WHERE (approvals.session, sender) = (?, ?)"
        " AND instr(post, approvals.id))",
        *own,
    )
    count = database.run(f"DELETE FROM turns {theirs}", *own).rowcount
    for table in ("participants", "approvals"):
        database.run(f"DELETE FROM {table} {theirs}", *own)
    if session.opener == sender:
        database.update("sessions", session.id, opener=FORGOTTEN)
    return count


def _empty(database: Database, session: SessionRecord) -> None:
    """A group keeps the others' turns, and any other session goes whole."""
    if not database.one("SELECT 1 FROM participants WHERE session = ?", session.id):
        database.run("DELETE FROM sessions WHERE id = ?", session.id)
        return
    database.run("DELETE FROM outbox WHERE session = ? AND turn IS NULL", session.id)
    for table in ("files", "writes"):
        database.run(f"DELETE FROM {table} WHERE session = ?", session.id)
    database.update("sessions", session.id, state="cleared")


def _compact(database: Database) -> None:
    """Deleted rows would otherwise stay readable in free pages and in the write-ahead log."""
    database.run("VACUUM")
    database.run("PRAGMA main.wal_checkpoint(TRUNCATE)")
