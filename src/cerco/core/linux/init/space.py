"""Stopping the sandbox before it fills a disk.

An ordinary user can set no quota, so the free space of each writable file system is polled. That
alone does not tell who is using it up, and honest work must not be killed because the person
downloads a film. So once a file system is within its reserve, each process's writes are counted
(see proc_pid_io(5)), and one is killed only if they are a good part of what was left.
"""

import posix
import sys

from cerco.core.linux.init import kernel, meter, tree

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_FASTEST_WRITING = 4 << 30  # bytes a second
_ALLOWANCE = 1 / 16  # of the free space, once that is within the reserve
_LEAST_ALLOWANCE = 1 << 20
_LARGEST_SHARE = 0.05  # of a file system, that a default reserve may be
_WHEN_LOW = 0.05  # seconds between looks
_TMPFS_MAGIC = 0x01021994  # linux/magic.h


class FileSystem:
    def __init__(self, path: str) -> None:
        self.path = path
        self._most_free = 0
        self.free_at_mark = 0  # when the counting of writes began

    def measure(self, reserve: float, is_default: bool) -> tuple[int, float]:
        """The free bytes, and how many of them are to stay free."""
        status = posix.statvfs(self.path)
        free = status.f_bavail * status.f_frsize
        self._most_free = max(self._most_free, free)
        if is_default:
            # Work goes on where the disk is small, or was nearly full to begin with.
            size = status.f_blocks * status.f_frsize
            reserve = min(reserve, size * _LARGEST_SHARE, self._most_free / 2)
        return free, reserve if status.f_blocks else 0

    def is_in_memory(self) -> bool:
        status = bytearray(256)
        kernel.libc("statfs", self.path.encode(errors="surrogateescape"), status)
        return int.from_bytes(status[:8], "little") == _TMPFS_MAGIC


class DiskReserve:
    def __init__(self, size: float, is_default: bool, folders: list[str]) -> None:
        self._size, self._is_default, self._unseen = size, is_default, folders
        self._systems: dict[int, FileSystem] = {}
        self._counted: FileSystem | None = None
        self._marks: dict[int, tuple[int, int]] = {}  # what `_written` said of each process
        self._free_after_kill = 0

    def add(self, folders: list[str]) -> None:
        self._unseen += folders

    def look(self, readings: list[meter.ProcessUsage]) -> tuple[bool, float]:
        """Whether a process was killed, and the seconds until the next look."""
        wait, low = float("inf"), []
        for system, free, reserve in self._measure():
            if free < reserve:
                low.append((system, free))
            else:
                system.free_at_mark = 0
                wait = min(wait, (free - reserve) / _FASTEST_WRITING if reserve else wait)
        if not low:
            self._counted, self._free_after_kill = None, 0
            return False, wait
        for system, free in low:
            system.free_at_mark = max(system.free_at_mark, free)
        system, free = max(low, key=lambda each: each[0].free_at_mark - each[1])
        was_killed = self._stop_writer(system, free, readings)
        return was_killed, min(wait, _WHEN_LOW, free / 4 / _FASTEST_WRITING)

    def is_used_up(self) -> bool:
        """A single call, such as `fallocate`, can take all that is left between two looks."""
        return any(free < reserve * _ALLOWANCE for _, free, reserve in self._measure())

    def _measure(self) -> list[tuple[FileSystem, int, float]]:
        while self._unseen:
            try:
                path = self._unseen.pop()
                self._systems.setdefault(posix.stat(path).st_dev, FileSystem(path))
            except OSError:
                continue
        found = []
        for system in self._systems.values():
            try:
                found.append((system, *system.measure(self._size, self._is_default)))
            except OSError:
                continue
        return found

    def _stop_writer(
        self, system: FileSystem, free: int, readings: list[meter.ProcessUsage]
    ) -> bool:
        allowance = max(system.free_at_mark * _ALLOWANCE, _LEAST_ALLOWANCE)
        is_marked = self._counted is system
        if is_marked and system.free_at_mark - free < allowance:
            return False
        try:
            # The kernel's count of bytes bound for storage leaves out a tmpfs.
            line = b"wchar:" if system.is_in_memory() else b"write_bytes:"
        except OSError:
            return False
        before, self._marks = self._marks, {each.pid: _written(each.pid, line) for each in readings}
        self._counted, system.free_at_mark = system, free
        if not is_marked:
            return False
        # A parent is charged with its children's writes as they end, so the sum loses nothing.
        wholes = {pid: now[0] - before.get(pid, (0, 0))[0] for pid, now in self._marks.items()}
        owns = {pid: now[1] - before.get(pid, (0, 0))[1] for pid, now in self._marks.items()}
        gone = sum(whole for pid, (whole, _) in before.items() if pid not in self._marks)
        if not wholes or max(sum(wholes.values()) - gone, *owns.values()) < allowance / 2:
            return False
        # Where no live process wrote much, it is one that keeps starting short-lived writers.
        counts = owns if max(owns.values()) >= allowance / 4 else wholes
        writer = max(readings, key=lambda each: counts[each.pid])
        victims = [writer.pid]
        if free < self._free_after_kill / 2:  # killing writers one by one has not stopped it
            victims = [each.pid for each in readings if each.top == writer.top]
        tree.signal_each(victims, tree.SIGKILL)
        self._free_after_kill = max(self._free_after_kill, free)
        return True


def _written(pid: int, line: bytes) -> tuple[int, int]:
    """The bytes that a process wrote with its dead threads and children, and without them."""

    def count(folder: str) -> int:
        try:
            cells = meter.read(f"{folder}/io").split()
            return int(cells[cells.index(line) + 1])
        except (OSError, ValueError):
            return 0

    try:
        threads = posix.listdir(f"/proc/{pid}/task")
    except OSError:
        threads = []
    return count(f"/proc/{pid}"), sum(count(f"/proc/{pid}/task/{each}") for each in threads)
