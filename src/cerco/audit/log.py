"""Writing the audit log. This is on the path of every command, so imports and calls are few.

Under a lock on the head, a writer adds one line to the newest segment and then updates the head.
A kill therefore leaves at most one line, whole or torn, that the head does not count yet.
"""

from __future__ import annotations

import contextlib
import os
import time
from _thread import allocate_lock

from cerco.audit import entry_format
from cerco.audit.entry_format import HEAD_BYTES, Head, segment_name, segments_in, unseal
from cerco.core.host import fs, locks
from cerco.core.host.files import write_all
from cerco.core.host.folders import make_own_folder, user_name
from cerco.core.host.text import printable
from cerco.errors import SandboxError

SEGMENT_BYTES = 4 << 20
MOST_SEGMENTS = 16


class _OpenFile:
    """A descriptor that stays open for as long as its path leads to it."""

    def __init__(self, flags: int) -> None:
        self.fd = -1
        self._flags = flags | os.O_RDWR | os.O_CREAT | fs.O_NOFOLLOW | fs.O_NONBLOCK
        self._identity = (0, 0)

    def size_at(self, path: str) -> int | None:
        """None if this file is not the one at `path`."""
        try:
            status = fs.lstat(path)
        except FileNotFoundError:
            return None
        return status.st_size if (status.st_dev, status.st_ino) == self._identity else None

    def open(self, path: str) -> int:
        """Returns the file's size."""
        self.close()
        self.fd = fs.open(path, self._flags, 0o600)
        status = fs.fstat(self.fd)
        self._identity = (status.st_dev, status.st_ino)
        return status.st_size

    def close(self) -> None:
        fd, self.fd, self._identity = self.fd, -1, (0, 0)
        if fd >= 0:
            os.close(fd)


class AuditLog:
    """Safe from many threads and processes. Nothing is opened before the first entry."""

    def __init__(self, state_folder: str) -> None:
        self._folder = entry_format.log_folder(state_folder)
        self._head_path = f"{self._folder}/{entry_format.HEAD_FILE}"
        self._user = user_name()
        self._head, self._segment = _OpenFile(0), _OpenFile(os.O_APPEND)
        # By process: a forked child may inherit a lock that is held.
        self._locks = {os.getpid(): allocate_lock()}
        self._opener_pid = 0
        self._last_head = (Head().encode(), Head())
        self._second = (-1, "")

    def append(self, event: str, **fields: object) -> None:
        """Once this returns, the entry survives the process."""
        members = entry_format.encode_members(self._user, event, fields)
        pid = os.getpid()
        with self._locks.get(pid) or self._locks.setdefault(pid, allocate_lock()):
            try:
                try:
                    self._lock_head(pid)
                    self._add(self._prepare(), members)
                finally:
                    if self._head.fd >= 0:
                        locks.flock(self._head.fd, locks.LOCK_UN)
            except OSError as error:
                raise SandboxError(
                    f"cannot write the audit log in {printable(self._folder)} ({error.strerror}). "
                    "Free some space or make it writable, or set XDG_STATE_HOME to another folder."
                ) from None

    def close(self) -> None:
        with self._locks.setdefault(os.getpid(), allocate_lock()):
            self._head.close()
            self._segment.close()

    def _lock_head(self, pid: int) -> None:
        if pid != self._opener_pid:
            self._head.close()  # an inherited descriptor shares the parent's lock
            self._opener_pid = pid
        while True:
            if self._head.fd < 0:
                make_own_folder(self._folder, "XDG_STATE_HOME")
                self._head.open(self._head_path)
            locks.flock(self._head.fd, locks.LOCK_EX)
            if self._head.size_at(self._head_path) is not None:
                return
            locks.flock(self._head.fd, locks.LOCK_UN)
            self._head.close()

    def _prepare(self) -> Head:
        """Returns the head, once its segment is open and ready for another line."""
        raw = fs.pread(self._head.fd, HEAD_BYTES, 0)
        head = self._last_head[1] if raw == self._last_head[0] else entry_format.parse_head(raw)
        if head is None:
            head = self._start()
        size = self._open_segment(head)
        if size != head.size:
            head = self._save(self._mend(head, size))
        return self._rotate(head) if head.size >= SEGMENT_BYTES else head

    def _open_segment(self, head: Head) -> int:
        path = f"{self._folder}/{segment_name(head.segment)}"
        size = self._segment.size_at(path)
        return self._segment.open(path) if size is None else size

    def _add(self, head: Head, members: str) -> Head:
        line, own = entry_format.seal(head.seq + 1, self._now(), members, head.hash)
        write_all(self._segment.fd, line)
        return self._save(Head(head.first, head.segment, head.size + len(line), head.seq + 1, own))

    def _save(self, head: Head) -> Head:
        raw = head.encode()
        fs.pwrite(self._head.fd, raw, 0)
        self._last_head = (raw, head)
        return head

    def _start(self) -> Head:
        """Writes a new head. If the log has entries already, the loss of the old one is logged."""
        if not (segments := segments_in(self._folder)):
            return self._save(Head())
        head = Head(segments[0], segments[-1], seq=segments[-1] - 1)
        content = self._read_segment(head)
        if last := next(filter(None, map(unseal, reversed(content.splitlines(True)))), None):
            seq, _, own = last
            head = head._replace(seq=seq, hash=own)
        head = head._replace(size=self._end_line(len(content)))
        return self._add(head, entry_format.encode_members(self._user, entry_format.HEAD_LOST, {}))

    def _read_segment(self, head: Head) -> bytes:
        size = self._open_segment(head)
        return fs.pread(self._segment.fd, size, 0)

    def _mend(self, head: Head, size: int) -> Head:
        """Finishes what a killed writer left. Any other damage stays, for `verify` to find."""
        fd = self._segment.fd
        if size > head.size and (head.size == 0 or fs.pread(fd, 1, head.size - 1) == b"\n"):
            rest = fs.pread(fd, size - head.size, head.size)
            if b"\n" not in rest:
                os.ftruncate(fd, head.size)
                return head
            seq, prev, own = unseal(rest) or (0, "", "")
            if (seq, prev) == (head.seq + 1, head.hash):
                return head._replace(size=size, seq=seq, hash=own)
        return head._replace(size=self._end_line(size))

    def _end_line(self, size: int) -> int:
        if size == 0 or fs.pread(self._segment.fd, 1, size - 1) == b"\n":
            return size
        return size + os.write(self._segment.fd, b"\n")

    def _rotate(self, head: Head) -> Head:
        """The head gives up old segments before they go, so a kill between is no loss."""
        segments = [each for each in segments_in(self._folder) if each <= head.segment]
        kept = [*segments, head.seq + 1][-MOST_SEGMENTS:]
        first = max(head.first, kept[0]) if len(segments) >= MOST_SEGMENTS else head.first
        head = self._save(head._replace(first=first, segment=head.seq + 1, size=0))
        for old in (each for each in segments if each < first):
            with contextlib.suppress(FileNotFoundError):
                fs.unlink(f"{self._folder}/{segment_name(old)}")
        return head._replace(size=self._open_segment(head))

    def _now(self) -> str:
        second, millisecond = divmod(time.time_ns() // 1_000_000, 1000)
        if second != self._second[0]:
            self._second = (second, time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second)))
        return f"{self._second[1]}.{millisecond:03}Z"
