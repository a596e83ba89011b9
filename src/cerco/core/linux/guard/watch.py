"""Watches folders and files with inotify. The constants are from linux/inotify.h."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import struct
import sys

from cerco.core.linux.init.kernel import libc

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


IN_MODIFY, IN_OPEN, IN_MASK_ADD = 0x2, 0x20, 0x20000000
IN_ATTRIB, IN_CLOSE_WRITE, IN_MOVED_FROM, IN_MOVED_TO = 0x4, 0x8, 0x40, 0x80
IN_CREATE, IN_DELETE, IN_DELETE_SELF, IN_MOVE_SELF = 0x100, 0x200, 0x400, 0x800
IN_IGNORED, IN_DONT_FOLLOW, IN_ISDIR = 0x8000, 0x2000000, 0x40000000

_MASK = (
    IN_ATTRIB | IN_CLOSE_WRITE | IN_MOVED_FROM | IN_MOVED_TO | IN_CREATE | IN_DELETE
    | IN_DELETE_SELF | IN_MOVE_SELF | IN_DONT_FOLLOW | IN_MASK_ADD
)  # fmt: skip
_HEADER = struct.Struct("iIII")

# Each a path and a mask. An empty path says that there may have been more.
Events = list[tuple[str, int]]


class Watch:
    def __init__(self) -> None:
        self._paths: dict[int, str] = {}
        self._alarms: set[int] = set()
        self.count = 0  # of the watches that were ever added
        self.has_stirred = True  # set by any event or alarm, for the caller to clear
        self.fd: int | None = None
        self._most = 8192
        with contextlib.suppress(OSError):
            self.fd = libc("inotify_init1", os.O_CLOEXEC | os.O_NONBLOCK)
            with open("/proc/sys/fs/inotify/max_user_watches", "rb") as limit:
                self._most = int(limit.read()) // 2  # the person's editor needs some too
        self._unread = select.poll()
        if self.fd is not None:
            self._unread.register(self.fd, select.POLLIN)

    @property
    def is_full(self) -> bool:
        return self.fd is None or len(self._paths) + len(self._alarms) >= self._most

    def add(self, path: str, *, is_urgent: bool = False) -> bool:
        """Returns whether the path is watched now. An urgent watch may take the editor's share."""
        if self.fd is None or (self.is_full and not is_urgent):
            return False
        try:
            number = libc("inotify_add_watch", self.fd, os.fsencode(path), _MASK)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                self._most = len(self._paths)
            return False
        if number not in self._paths:
            self.count += 1
        self._paths[number] = path
        return True

    def add_alarm(self, path: str, *, counts_opening: bool) -> bool:
        """Have `has_stirred` set by whatever may change this path. Returns whether that is so.

        A file is watched itself, since its folder hears nothing of a write under a second name.
        A write to a mapping makes no event until it is closed, which `counts_opening` makes up for.
        """
        while not os.path.lexists(path):
            path = os.path.dirname(path)
        if self.fd is None or self.is_full:
            return False
        mask = _MASK
        if not os.path.isdir(path):
            mask |= IN_MODIFY | (IN_OPEN if counts_opening else 0)
        try:
            number = libc("inotify_add_watch", self.fd, os.fsencode(path), mask)
        except OSError:
            return False
        if number not in self._paths:
            self._alarms.add(number)
        return True

    def events(self) -> Events:
        found: Events = []
        for _ in range(16):  # a flood must not hold the guard here
            if self.fd is None or not self._unread.poll(0):
                return found
            data = os.read(self.fd, 1 << 16)
            self.has_stirred = True
            at = 0
            while at < len(data):
                number, mask, _, size = _HEADER.unpack_from(data, at)
                at += _HEADER.size + size
                name = os.fsdecode(data[at - size : at].rstrip(b"\0"))
                if mask & IN_IGNORED:
                    self._paths.pop(number, None)
                    self._alarms.discard(number)
                elif mask & (IN_MODIFY | IN_OPEN):
                    continue
                elif (path := self._paths.get(number)) is not None or number < 0:
                    found.append((f"{path}/{name}" if name else path or "", mask))
        return [*found, ("", 0)]

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
