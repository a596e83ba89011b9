"""Restoring a backup without undoing what must never be undone.

Since the backup, tokens may have been revoked, approvals spent, payments made and people forgotten.
If the folder's present database can still be read, all that is taken over from it. Otherwise the
worst is assumed: every token is revoked, and whatever was open may have happened.
"""

import contextlib
import shutil
import sqlite3
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from cerco.core.host import fs
from cerco.core.host.files import remove_tree
from cerco.core.host.text import printable, quoted
from cerco.gateway import jsontext
from cerco.gateway.approvals import ApprovalRecord
from cerco.gateway.audit import note
from cerco.gateway.audit_chain import Chain
from cerco.gateway.config.agent import FILES_LINK
from cerco.gateway.config.folder import check_place
from cerco.gateway.config.settings import SETTINGS_FILE, load_settings
from cerco.gateway.database import DATABASE_FILE, Database, StateError, copy_database, exclusively
from cerco.gateway.journal import Write, key_for
from cerco.gateway.layers.workspace import clear_moved_sessions
from cerco.gateway.maintenance.backup import Manifest, unpack
from cerco.gateway.maintenance.forget import forget_again
from cerco.gateway.refusal import restored

REPLACED = "replaced-"


class Restored(NamedTuple):
    made: float
    kept_configuration: bool
    replaced: Path | None  # where the state that was there has gone
    knew_the_rest: bool  # of what happened after the backup
    revoked_tokens: int
    doubtful_approvals: int


def restore(file: Path, folder: Path) -> Restored:
    """A folder that has a configuration keeps it and its secrets, and gets only the state."""
    check_place(folder)
    if file.is_dir() or folder.is_file():
        raise StateError("name the backup's file first, and then the data folder.")
    has_configuration = (folder / SETTINGS_FILE).exists()
    if not has_configuration and folder.exists() and {x.name for x in folder.glob("*")} - {"state"}:
        raise StateError(
            f"{printable(str(folder))} is neither empty nor a data folder. Name another."
        )
    folder.mkdir(0o700, parents=True, exist_ok=True)
    folder, state = folder.resolve(), folder.resolve() / "state"
    state.mkdir(0o700, exist_ok=True)
    if state.stat().st_uid != fs.geteuid():
        raise StateError(f"another account owns {printable(str(state))}. Run this as that one.")
    with exclusively(folder):
        draft = Path(tempfile.mkdtemp(prefix="restoring-", dir=state))
        try:
            manifest = unpack(file, draft)
            if has_configuration and load_settings(folder).tenant != manifest.tenant:
                raise StateError(f"this backup is of another tenant, {quoted(manifest.tenant)}.")
            knew, tokens, approvals = _bring_up_to_date(draft, folder, manifest)
            if replaced := _swap(draft, folder, has_configuration):
                clear_moved_sessions(folder, replaced)
        finally:
            remove_tree(str(draft))
    return Restored(manifest.time, has_configuration, replaced, knew, tokens, approvals)


def _bring_up_to_date(draft: Path, folder: Path, manifest: Manifest) -> tuple[bool, int, int]:
    with contextlib.closing(Database(draft)) as database:
        if database.one("PRAGMA quick_check")[0] != "ok":
            raise StateError("the database in this backup is damaged. Nothing was changed.")
        chain = Chain(database)
        knows = _attach_present(database, folder, draft / "present", manifest)
        with database.transaction(synced=True):
            if knows:
                _take_over(database)
            else:
                database.run("UPDATE owner SET amnesia_until = ?", int(time.time()))
            tokens, closed = _assume_the_worst(database, knows)
            when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(manifest.time))
            note(chain, "restore", f"the backup of {when}")
        for session in forget_again(database, chain, manifest.time):
            remove_tree(str(draft / "state" / "sessions" / session))
        # Those of a person who was forgotten again are gone.
        approvals = sum(
            bool(database.one("SELECT 1 FROM main.approvals WHERE id = ?", x)) for x in closed
        )
        for row in database.all("SELECT id, agent FROM sessions WHERE state = 'open'"):
            link = draft / "state" / "sessions" / row["id"] / FILES_LINK
            if link.is_symlink():  # the folder may have moved
                link.unlink()
                link.symlink_to(folder / "agents" / row["agent"] / "files")
    return knows, tokens, approvals


def _attach_present(database: Database, folder: Path, scratch: Path, manifest: Manifest) -> bool:
    """Attaches the folder's database, if it is whole and is a later state of the backup's."""
    if not (folder / "state" / DATABASE_FILE).exists():
        return False
    (scratch / "state").mkdir(parents=True)
    try:
        copy_database(folder / "state" / DATABASE_FILE, scratch / "state" / DATABASE_FILE)
        with contextlib.closing(Database(scratch)) as present:
            if present.one("PRAGMA quick_check")[0] != "ok":
                return False
            # A new database, or an older copy, knows nothing of what came after the backup.
            for table, sql in (
                ("audit", "SELECT id, time FROM audit ORDER BY id DESC LIMIT 1"),
                ("tokens", "SELECT id, created FROM tokens ORDER BY created DESC LIMIT 1"),
            ):
                last = database.one(sql)
                if last and not present.one(
                    f"SELECT 1 FROM {table} WHERE ({', '.join(last.keys())}) = (?, ?)", *last
                ):
                    return False
            amnesia = present.one("SELECT amnesia_until FROM owner")
    except (StateError, sqlite3.Error):
        return False
    database.run("ATTACH ? AS present", str(scratch / "state" / DATABASE_FILE))
    database.run("UPDATE owner SET amnesia_until = ?", amnesia[0] if amnesia else manifest.time)
    return True


def _take_over(database: Database) -> None:
    ours = "session IN (SELECT id FROM main.sessions)"
    for table in ("tokens", "events", "usage"):
        database.run(f"REPLACE INTO main.{table} SELECT * FROM present.{table}")
    for table in ("pauses", "forgotten"):
        database.run(f"DELETE FROM main.{table}")
        database.run(f"INSERT INTO main.{table} SELECT * FROM present.{table}")
    database.run("DELETE FROM main.writes WHERE session IN (SELECT id FROM present.sessions)")
    for table in ("writes", "turns", "approvals", "outbox"):
        database.run(f"REPLACE INTO main.{table} SELECT * FROM present.{table} WHERE {ours}")
    # A write is known by its turn's number, so no number may be given out twice.
    database.run("DELETE FROM main.sqlite_sequence")
    database.run("INSERT INTO main.sqlite_sequence SELECT * FROM present.sqlite_sequence")


def _assume_the_worst(database: Database, knows: bool) -> tuple[int, list[str]]:
    """Revokes or closes whatever the present database has not vouched for.

    Gives how many tokens it revoked, and which approvals it closed.
    """
    now = time.time()

    def unvouched(table: str) -> str:
        return f"id NOT IN (SELECT id FROM present.{table})" if knows else "1"

    database.run("DELETE FROM logins")
    sql = f"UPDATE main.tokens SET revoked = ? WHERE revoked IS NULL AND {unvouched('tokens')}"
    tokens = database.run(sql, now).rowcount
    database.run(
        "UPDATE main.outbox SET state = 'unconfirmed', problem = 'it was in a restored backup'"
        f" WHERE state IN ('queued', 'held') AND {unvouched('outbox')}"
    )
    database.run(
        "UPDATE main.turns SET state = 'unconfirmed'"
        f" WHERE state = 'answered' AND {unvouched('turns')}"
    )
    refusal = restored()
    database.run(
        f"UPDATE main.turns SET refusal = ? WHERE state = 'queued' AND {unvouched('turns')}",
        jsontext.canonical({**refusal.body(), "status": refusal.status}),
    )
    rows = database.all(
        "SELECT * FROM main.approvals WHERE state IN ('pending', 'approved') AND told != 'all'"
        f" AND {unvouched('approvals')}"
    )
    for approval in (ApprovalRecord(*row) for row in rows):
        database.update(
            "approvals", approval.id, state="used", outcome="unknown", detail=refusal.reason
        )
        # If it is asked for and approved again, the external system gets the same key again.
        arguments = jsontext.parse_own(approval.arguments)
        write = Write.of(approval.session, f"doubt {approval.id}", None, approval.tool, arguments)
        database.run(
            "REPLACE INTO main.writes VALUES (?, ?, ?, ?, 'unknown', NULL, ?, ?)",
            *(*write, now, key_for(approval.id)),
        )
    return tokens, [row["id"] for row in rows]


def _swap(draft: Path, folder: Path, has_configuration: bool) -> Path | None:
    """The database goes first and comes last, so that none is ever left among another's files."""
    state, replaced = folder / "state", None
    old = [x for x in state.iterdir() if x.name != "lock" and x != draft]
    old = [each for each in old if not each.name.startswith(REPLACED)]
    if old:
        stamp = time.strftime("%Y%m%d-%H%M%S-", time.gmtime())
        replaced = Path(tempfile.mkdtemp(prefix=REPLACED + stamp, dir=state))
        for path in sorted(old, key=lambda each: each.name != DATABASE_FILE):
            path.rename(replaced / path.name)
    for path in sorted((draft / "state").iterdir(), key=lambda each: each.name == DATABASE_FILE):
        path.rename(state / path.name)
    if not has_configuration:
        (draft / "secrets").mkdir(0o700, exist_ok=True)
        for name in ("secrets", "agents", SETTINGS_FILE):
            if (draft / name).exists():
                shutil.move(draft / name, folder / name)
        (folder / "secrets").chmod(0o700)
    return replaced
