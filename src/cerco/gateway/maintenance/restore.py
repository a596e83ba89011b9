"""Restoring a backup without undoing what must never be undone.

Since the backup, tokens may have been revoked, approvals spent, payments made and people forgotten.
If the folder's present database continues the backup's, all that is taken over from it. Otherwise
the worst is assumed: every token is revoked, and whatever was open may have happened.
"""

import contextlib
import logging
import shutil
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
from cerco.gateway.database import DATABASE_FILE, Database, StateError, exclusively
from cerco.gateway.journal import Write, key_for
from cerco.gateway.layers.workspace import clear_moved_sessions
from cerco.gateway.maintenance import present
from cerco.gateway.maintenance.backup import Manifest, unpack
from cerco.gateway.maintenance.forget import forget_again
from cerco.gateway.refusal import restored

REPLACED = "replaced-"
_WITHHELD = (
    "Folders withheld, because their sessions were ended since the backup: %d. "
    "Restoring into a new folder gives them back."
)

log = logging.getLogger(__name__)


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
            knew, tokens, approvals, withheld = _bring_up_to_date(draft, folder, manifest)
            if replaced := _swap(draft, folder, has_configuration):
                clear_moved_sessions(folder, replaced)
        finally:
            remove_tree(str(draft))
    if withheld:
        log.warning(_WITHHELD, withheld)
    return Restored(manifest.time, has_configuration, replaced, knew, tokens, approvals)


def _bring_up_to_date(draft: Path, folder: Path, manifest: Manifest) -> tuple[bool, int, int, int]:
    with contextlib.closing(Database(draft)) as database:
        if database.one("PRAGMA quick_check")[0] != "ok":
            raise StateError("the database in this backup is damaged. Nothing was changed.")
        database.run("PRAGMA secure_delete = ON")
        present.share_key(folder, draft)
        chain = Chain(database)
        is_attached = present.attach(database, chain, folder, draft / "present", manifest.tenant)
        # This comes first, so that it spares what a person did after they were forgotten.
        forget_again(database, chain, manifest.time)
        knows = is_attached and present.continues(database, manifest)
        database.run("PRAGMA foreign_keys = OFF")
        with database.transaction(synced=True):
            if is_attached:
                present.merge(database, chain, manifest, knows)
            database.run("DELETE FROM main.logins")
            tokens = _revoke_tokens(database, knows)
            approvals = _assume_the_worst(database, knows)
            when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(manifest.time))
            note(chain, "restore", f"the backup of {when}")
        return knows, tokens, approvals, _fit_session_files(database, draft, folder)


def _fit_session_files(database: Database, draft: Path, folder: Path) -> int:
    """Only open sessions get their files back. Gives how many folders it withheld."""
    database.run(
        "DELETE FROM main.files"
        " WHERE session IN (SELECT id FROM main.sessions WHERE state != 'open')"
    )
    rows = database.all("SELECT id, agent FROM main.sessions WHERE state = 'open'")
    agents = {row["id"]: row["agent"] for row in rows}
    sessions = list((draft / "state" / "sessions").glob("*"))
    for session in sessions:
        link = session / FILES_LINK
        if session.name not in agents:
            remove_tree(str(session))
        elif link.is_symlink():  # the folder may have moved
            link.unlink()
            link.symlink_to(folder / "agents" / agents[session.name] / "files")
    return sum(session.name not in agents for session in sessions)


def _unvouched(table: str, knows: bool) -> str:
    return f"id NOT IN (SELECT id FROM present.{table})" if knows else "1"


def _revoke_tokens(database: Database, knows: bool) -> int:
    """Revokes the tokens that the present database does not vouch for, and gives how many."""
    unvouched = _unvouched("tokens", knows)
    sql = f"UPDATE main.tokens SET revoked = ? WHERE revoked IS NULL AND {unvouched}"
    return database.run(sql, time.time()).rowcount


def _assume_the_worst(database: Database, knows: bool) -> int:
    """Closes what the present database does not vouch for. Gives how many approvals."""
    now, refusal = time.time(), restored()
    if not knows:
        database.run("UPDATE main.owner SET amnesia_until = ?", int(now))
        # Any session may have been in use until now, so its expiry counts from the restore.
        database.run("UPDATE main.sessions SET active = ? WHERE state = 'open'", now)
    database.run(
        "UPDATE main.outbox SET state = 'unconfirmed', problem = 'it was in a restored backup'"
        f" WHERE state IN ('queued', 'held') AND {_unvouched('outbox', knows)}"
    )
    turns = _unvouched("turns", knows)
    database.run(
        f"UPDATE main.turns SET state = 'unconfirmed' WHERE state = 'answered' AND {turns}"
    )
    database.run(
        f"UPDATE main.turns SET refusal = ? WHERE state = 'queued' AND {turns}",
        jsontext.canonical({**refusal.body(), "status": refusal.status}),
    )
    rows = database.all(
        "SELECT * FROM main.approvals WHERE state IN ('pending', 'approved') AND told != 'all'"
        f" AND {_unvouched('approvals', knows)}"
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
    return len(rows)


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
