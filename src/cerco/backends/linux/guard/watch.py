"""Learning from inotify that a guarded name was touched. Constants are from linux/inotify.h."""

import os
import struct
import sys
from collections.abc import Mapping

from cerco.backends.linux.init.kernel import libc

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


IN_ATTRIB, IN_CLOSE_WRITE, IN_MOVED_FROM, IN_MOVED_TO = 0x4, 0x8, 0x40, 0x80
IN_CREATE, IN_DELETE, IN_DELETE_SELF, IN_MOVE_SELF = 0x100, 0x200, 0x400, 0x800
IN_DONT_FOLLOW = 0x2000000

_MASK = (
    IN_ATTRIB | IN_CLOSE_WRITE | IN_MOVED_FROM | IN_MOVED_TO | IN_CREATE | IN_DELETE
    | IN_DELETE_SELF | IN_MOVE_SELF | IN_DONT_FOLLOW
)  # fmt: skip
_HEADER = struct.Struct("iIII")


class Watch:
    """Where the kernel runs out of watches, `is_complete` is false and the guard polls."""

    def __init__(self) -> None:
        self._watched: dict[int, tuple[str, set[str] | None]] = {}
        self.fd: int | None
        try:
            self.fd = libc("inotify_init1", os.O_CLOEXEC | os.O_NONBLOCK)
        except OSError:
            self.fd = None
        self.is_complete = self.fd is not None

    def update(self, wanted: Mapping[str, set[str] | None]) -> bool:
        """Whether there is something new, which may have changed before it was watched."""
        if self.fd is None:
            return False
        watched, self.is_complete = {}, True
        for path, names in wanted.items():
            try:
                watched[libc("inotify_add_watch", self.fd, os.fsencode(path), _MASK)] = (
                    path,
                    names,
                )
            except OSError:
                self.is_complete = False
        for stale in self._watched.keys() - watched.keys():
            try:
                libc("inotify_rm_watch", self.fd, stale)
            except OSError:
                continue  # the kernel dropped it with its file
        is_new = not watched.keys() <= self._watched.keys()
        self._watched = watched
        return is_new

    def events(self) -> list[tuple[str, int]]:
        """The pending events that matter, as path and mask."""
        found: list[tuple[str, int]] = []
        for _ in range(64):  # a flood must not hold the guard here
            try:
                data = os.read(self.fd, 1 << 16) if self.fd is not None else b""
            except BlockingIOError:
                return found
            at = 0
            while at < len(data):
                watch, mask, _, size = _HEADER.unpack_from(data, at)
                at += _HEADER.size + size
                name = os.fsdecode(data[at - size : at].rstrip(b"\0"))
                path, names = self._watched.get(watch, ("", None))
                if not name or names is None or name in names:
                    found.append((f"{path}/{name}" if name else path, mask))
        return [*found, ("", 0)]

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
