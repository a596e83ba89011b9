"""The output folder: results.jsonl, and under files/ what each job added or modified.

A result counts once its whole line is there, and the line is written after its files. A job that
runs again gets a second line, and the earlier one moves to replaced.jsonl when the run ends or the
next one starts.
"""

import contextlib
import errno
import json
import os
from collections.abc import Iterator
from typing import IO, Any
from urllib.parse import quote

from msgspec.structs import replace

from cerco.cluster.errors import ClusterError
from cerco.cluster.inputs import is_beneath
from cerco.cluster.jobs import spill_table
from cerco.cluster.result import (
    RESULT_VERSION,
    FileChange,
    JobFault,
    JobResult,
    from_record,
    to_record,
)
from cerco.core.host import fs, locks
from cerco.core.host.files import Descriptor, Draft, open_folder, read_small, remove_tree, write_all
from cerco.core.host.folders import digest
from cerco.core.host.text import native, printable

RESULTS = "results.jsonl"
_REPLACED, _DRAFT, _FILES = "replaced.jsonl", ".results.new", "files"
_LONGEST_NAME = 200
_OPENING = b'{"version": '
# The output's file system may ignore case, or take fewer names than the node's.
_BAD_NAME = (errno.EEXIST, errno.ENOTDIR, errno.EINVAL, errno.EILSEQ, errno.ENAMETOOLONG)


def folder_name(job: str) -> str:
    """Turns a job's id into a folder's name that is harmless, and that no other id gets."""
    name = quote(job, safe="")
    name = "%2E" + name[1:] if name.startswith(".") else name
    return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}={digest(native(job))}"


class OutputFolder:
    def __init__(self, path: str) -> None:
        real, self._label = os.path.realpath(path), printable(os.path.join(path, RESULTS))
        self._is_tidy = True
        with contextlib.ExitStack() as stack, self._explained():
            os.makedirs(real, exist_ok=True)
            self._folder = stack.enter_context(Descriptor(os.open(real, os.O_RDONLY)))
            self._lock(path)
            self._index = spill_table("id TEXT PRIMARY KEY, start INTEGER")
            stack.callback(self._index.close)
            if self._tidy():
                self._tidy()  # the lines have moved
            # Two descriptors, since appending moves the offset under a reader's buffer.
            self._results = stack.enter_context(self._open(RESULTS, "rb"))
            self._end = stack.enter_context(self._open(RESULTS, "ab"))
            self._held = stack.pop_all()

    def close(self) -> None:
        with self._held, self._explained():
            os.fsync(self._end.fileno())
            if not self._is_tidy:
                self._tidy()

    def earlier(self, job: str) -> tuple[JobResult, str] | None:
        """Gives a job's result from an earlier run, and the fingerprint that the job had then."""
        record = self._record(job)
        if record is None:
            return None
        return replace(from_record(record), resumed=True), record["definition"]

    def with_content(self, result: JobResult) -> JobResult:
        record, changes = self._record(result.id) or {}, list(result.changes)
        for number, change in enumerate(changes):
            if record["changes"][number].get("saved") and is_beneath(os.fsencode(change.path)):
                above, name = os.path.split(f"{_FILES}/{folder_name(result.id)}/{change.path}")
                with contextlib.suppress(OSError), open_folder(above, root=self._folder) as folder:
                    content = read_small(name, change.size, dir_fd=folder)
                    changes[number] = replace(change, content=content)
        return replace(result, changes=tuple(changes))

    def add(self, result: JobResult, definition: str) -> None:
        with self._explained():
            if self._start_of(result.id) is not None:
                self._is_tidy = False
                # Or a crash could leave the earlier line standing for the new files.
                lost = JobFault("lost", "the run was cut short while it saved this result.")
                self._append(JobResult(result.id, error=lost), definition)
            self._append(self._save_files(result), definition)

    def _append(self, result: JobResult, definition: str) -> None:
        has_files = any(change.content is not None for change in result.changes)
        files = f"{_FILES}/{folder_name(result.id)}" if has_files else None
        line = json.dumps({**to_record(result), "files": files, "definition": definition})
        was_tidy, self._is_tidy = self._is_tidy, False
        write_all(self._end.fileno(), f"{line}\n".encode())
        self._is_tidy = was_tidy

    def _save_files(self, result: JobResult) -> JobResult:
        """Saves the job's files, and gives its result without those that could not be saved."""
        name, changes, is_cut = folder_name(result.id), [], result.changes_truncated
        with open_folder(_FILES, root=self._folder, create=True) as files:
            remove_tree(name, dir_fd=files)
            for change in result.changes:
                is_lost = change.content is not None and not _save(change, name, files)
                changes.append(replace(change, content=None) if is_lost else change)
                is_cut |= is_lost
        return replace(result, changes=tuple(changes), changes_truncated=is_cut)

    def _lock(self, path: str) -> None:
        try:
            locks.flock(self._folder, locks.LOCK_EX | locks.LOCK_NB)
        except BlockingIOError:
            raise ClusterError(
                f"another run is writing to {printable(path)}. Wait for it, or choose another "
                "output folder."
            ) from None
        if (names := os.listdir(self._folder)) and RESULTS not in names:
            raise ClusterError(
                f"{printable(path)} holds other files, and no {RESULTS}. Choose a new or empty "
                "output folder."
            )

    def _tidy(self) -> bool:
        """Index the file, and leave one whole line for each id. True if it was rewritten."""
        self._index.execute("DELETE FROM rows")
        with self._open(RESULTS, "a+b") as file:
            count, line = 0, b"\n"
            for start, line in _lines(file):
                if _is_torn(line):
                    file.truncate(start)
                    line = b"\n"
                    break
                count += 1
                if line.strip():
                    row = (self._id_in(line, count), start)
                    self._index.execute("INSERT OR REPLACE INTO rows VALUES (?, ?)", row)
            if not line.endswith(b"\n"):
                file.write(b"\n")
            if count == self._index.execute("SELECT count(*) FROM rows").fetchone()[0]:
                return False
            with contextlib.suppress(FileNotFoundError):
                os.unlink(_DRAFT, dir_fd=self._folder)  # a killed run may have left it
            draft = Draft(RESULTS, dir_fd=self._folder, at=_DRAFT, mode=0o644, syncs=True)
            with draft as kept, self._open(_REPLACED, "ab") as replaced:
                for start, line in _lines(file):
                    if line.strip():
                        record = json.loads(line)
                        if self._start_of(record["id"]) == start:
                            write_all(kept, line)
                        elif record["error"] is None:
                            replaced.write(line)
                replaced.flush()
                os.fsync(replaced.fileno())
        return True

    def _id_in(self, line: bytes, number: int) -> str:
        try:
            record = json.loads(line)
            if record["version"] > RESULT_VERSION:
                raise ClusterError(f"{self._label} is from a newer Cerco. Upgrade this one.")
            if not isinstance(record["definition"], str) or "error" not in record:
                raise ValueError
            return from_record(record).id
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ClusterError(
                f"{self._label}, line {number}: this is not a job's result. Delete that line, and "
                "its job runs again."
            ) from None

    def _start_of(self, job: str) -> int | None:
        row = self._index.execute("SELECT start FROM rows WHERE id = ?", (job,)).fetchone()
        return row[0] if row else None

    def _record(self, job: str) -> dict[str, Any] | None:
        if (start := self._start_of(job)) is None:
            return None
        self._results.seek(start)
        return dict(json.loads(self._results.readline()))

    def _open(self, name: str, mode: str) -> IO[bytes]:
        def beneath(name: str, flags: int) -> int:
            return os.open(name, flags | fs.O_NOFOLLOW, 0o644, dir_fd=self._folder)

        return open(name, mode, opener=beneath)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ClusterError(
                f"cannot write {self._label} or its files ({error.strerror}). Fix that and run "
                "again; finished jobs are kept."
            ) from None


def _save(change: FileChange, job: str, files: int) -> bool:
    """Saves a file, never as executable. Gives False for a bad name, since a job chose that."""
    if not is_beneath(os.fsencode(change.path)):
        return False
    above, name = os.path.split(f"{job}/{change.path}")
    try:
        with open_folder(above, root=files, create=True) as folder:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with Descriptor(os.open(name, flags, 0o644, dir_fd=folder)) as fd:
                write_all(fd, change.content or b"")
    except OSError as error:
        if error.errno not in _BAD_NAME:
            raise
        return False
    return True


def _lines(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    start = file.seek(0)
    for line in file:
        yield start, line
        start += len(line)


def _is_torn(line: bytes) -> bool:
    """Whether a crash cut the line short, and not an editor or another program."""
    written = line.partition(b"\0")[0]  # a power cut can leave zeros for what was not synced
    if line.endswith(b"\n") or not _OPENING.startswith(written[: len(_OPENING)]):
        return False
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return True
    return False
