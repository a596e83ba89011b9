"""One run's baseline on disk, so that `recovery` can finish its guard's job after a crash.

A run's folder holds `journal.json`; `copies`, for the landlock backend; `owner`, locked by the
host process; `alive`, locked until the sandbox's last process has ended; `busy-WORKSPACE` and
`using-REPOSITORY`, one file that is locked while anything runs in it; and `cgroups`, which lists
those made for it.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
from collections.abc import Sequence

from cerco.core.host import light_json
from cerco.core.host.files import Descriptor, read_small, remove_tree, replace_file
from cerco.core.host.folders import digest, make_own_folder
from cerco.core.host.light_typing import Any, NamedTuple
from cerco.core.host.paths import is_within
from cerco.core.judge.editors import STARTUP_FILES
from cerco.core.judge.verdict import Version
from cerco.core.linux import bundle
from cerco.core.linux.guard.baseline import Baseline, Expectation
from cerco.core.linux.guard.judged import JudgedFiles
from cerco.core.linux.guard.sites import JudgedScope
from cerco.errors import BackendError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


JOURNAL_VERSION = 2
JOURNAL = "journal.json"
_CGROUPS = "cgroups"
_SHELL = "/bin/sh"
_WAIT = 'cd /; read -r word <&3 || exec "$@"'


class NewerJournalError(ValueError):
    """A later release wrote it, and will deal with it."""


class JournalRecord(NamedTuple):
    baseline: Baseline
    tmpdir: str
    judged_scope: JudgedScope | None
    known: dict[str, Version]
    anchored: list[str]
    known_since: int = 0  # a file that last changed before this time is the person's


class GuardJournal:
    def __init__(self, state_folder: str, run: str, workspace: str, tmpdir: str) -> None:
        """Only a run under Landlock has a `tmpdir`, which this makes, and a store of copies."""
        self.quarantine = f"{state_folder}/quarantine/{run}"
        self.folder = f"{state_folder}/runs/{run}"
        self.workspace, self._tmpdir = workspace, tmpdir
        make_own_folder(self.folder, "XDG_STATE_HOME")
        self._busy = self._create(busy_name(workspace))
        self._owner, self.alive = self._create("owner"), self._create("alive")
        self.judged: JudgedFiles | None = None
        self.store = self._create("copies") if tmpdir else None
        for fd in (self._owner, self.alive):
            fcntl.flock(fd, fcntl.LOCK_EX)
        if tmpdir:
            os.mkdir(tmpdir, 0o700)

    def _create(self, name: str) -> int:
        return os.open(f"{self.folder}/{name}", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)

    def write(self, baseline: Baseline) -> None:
        record = {"version": JOURNAL_VERSION, "scratch": self._tmpdir, **baseline._asdict()}
        if judged := self.judged:
            known = {
                path: (kind, content.decode("latin-1"), mode)
                for path, (kind, content, mode) in judged.known.items()
            }
            record |= {
                "terms": judged.judged_scope,
                "known": known,
                "anchored": list(judged.anchored),
            }
            judged.has_news = False
        replace_file(f"{self.folder}/{JOURNAL}", light_json.dumps(record))

    def share_busy(self, repository: str) -> None:
        """Let sandboxes in the repository's other folders see when this one is busy."""
        with contextlib.suppress(OSError):  # the file system has no hard links
            os.link(
                f"{self.folder}/{busy_name(self.workspace)}",
                f"{self.folder}/{using_name(repository)}",
            )

    def note_cgroups(self, folders: Sequence[str]) -> None:
        replace_file(f"{self.folder}/{_CGROUPS}", os.fsencode("\0".join(folders)))

    def set_busy(self, is_busy: bool) -> None:
        fcntl.flock(self._busy, fcntl.LOCK_EX if is_busy else fcntl.LOCK_UN)

    def beat(self) -> None:
        """Note that the sandbox is alive. If the init dies too, only this tells when it ended."""
        os.utime(self._owner)

    def discard(self) -> None:
        remove_run(self.folder, self._tmpdir)
        for fd in (self._owner, self.alive, self._busy, self.store):
            if fd is not None:
                os.close(fd)


def busy_name(workspace: str) -> str:
    return f"busy-{digest(workspace)}"


def using_name(repository: str) -> str:
    return f"using-{digest(repository)}"


def read_journal(folder: str) -> JournalRecord:
    """Raises ValueError if it cannot be understood."""
    try:
        data = light_json.loads(read_small(f"{folder}/{JOURNAL}", 1 << 28))
        if data["version"] > JOURNAL_VERSION:
            raise NewerJournalError
        since = _upgrade(data, folder) if data["version"] == 1 else 0
        expected = {path: Expectation(*fields) for path, fields in data["expected"].items()}
        baseline = Baseline(**{name: data[name] for name in Baseline._fields})
        known = {
            path: Version(kind, content.encode("latin-1"), mode)
            for path, (kind, content, mode) in data.get("known", {}).items()
        }
        judged_scope = JudgedScope(*data["terms"]) if "terms" in data else None
        baseline = baseline._replace(expected=expected)
        return JournalRecord(
            baseline, data["scratch"], judged_scope, known, data.get("anchored", []), since
        )
    except (KeyError, TypeError) as error:
        raise ValueError from error


def _upgrade(data: dict[str, Any], folder: str) -> int:
    """Version 1 knew the content of few of git's files, so the others go by their change time."""
    roots, expected = data["git_roots"], data["expected"]
    data["judged"], data["known"] = [], {}
    for path, (kind, _, _, text, *_) in list(expected.items()):
        if kind == "settings":
            data["known"][path] = ("file", os.fsencode(text).decode("latin-1"), 0o644)
        if kind == "settings" or (kind == "absent" and any(is_within(path, r) for r in roots)):
            del expected[path]
    workspace = data["workspace"]
    data["terms"] = (workspace, roots, [workspace], "/", [], STARTUP_FILES, [])
    return os.stat(f"{folder}/{busy_name(workspace)}").st_mtime_ns


def remove_run(folder: str, tmpdir: str) -> None:
    with contextlib.suppress(OSError):
        listed = os.fsdecode(read_small(f"{folder}/{_CGROUPS}", 1 << 16))
        from cerco.core.linux import cgroups

        cgroups.remove(listed.split("\0"))
    for path in filter(None, (tmpdir, folder)):
        try:
            _remove(path)
        except (OSError, BackendError):
            continue  # it holds no decision any more; a later start tries again


def _remove(path: str) -> None:
    try:
        remove_tree(path)
    except PermissionError:  # a disposable sandbox's other accounts have files in it
        from cerco.core.linux.disposable.accounts import call_as_owner

        call_as_owner(remove_tree, path)


class RecoveryProcess:
    """A shell that waits on a pipe, and runs `recovery` if Cerco is killed."""

    def __init__(self, state_folder: str, run: str) -> None:
        recovery = bundle.command_for("cerco.core.linux.guard.recovery")
        argv = [_SHELL, "-c", _WAIT, "cerco-successor", *recovery, state_folder, run]
        waited_on, self._held = os.pipe()
        self._pid: int | None = None
        # If it cannot start, the job is left to the next start.
        with Descriptor(waited_on), contextlib.suppress(OSError), open(os.devnull, "wb") as null:
            self._pid = bundle.start_program(argv, [null.fileno(), null.fileno(), waited_on])

    def dismiss(self) -> None:
        if self._pid is not None:
            with contextlib.suppress(OSError):
                os.write(self._held, b"\n")
            bundle.reap(self._pid)
        os.close(self._held)
