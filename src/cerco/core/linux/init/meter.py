"""What the processes beneath this one use, read from /proc. See proc_pid_stat(5)."""

import posix
import sys

from cerco.core.linux.init import tree

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_PAGE = posix.sysconf("SC_PAGE_SIZE")
_TICKS_A_SECOND = posix.sysconf("SC_CLK_TCK")
_PF_FORKNOEXEC = 0x40  # linux/sched.h
_FEW_FAULTS = 100


class ProcessUsage:
    """One process. Raises OSError or IndexError if it has gone."""

    def __init__(self, pid: int) -> None:
        fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        resident, shared = map(int, read(f"/proc/{pid}/statm").split()[1:3])
        self.pid, self.parent = pid, int(fields[1])
        self.top = pid  # its ancestor among the init's children
        self.seconds = sum(map(int, fields[11:15])) / _TICKS_A_SECOND  # with its dead children's
        self.threads, self.started = int(fields[17]), int(fields[19])
        self.threads -= fields[0] == b"Z"  # nothing but its parent can remove a zombie
        self.resident, self.private = resident * _PAGE, (resident - shared) * _PAGE
        self._is_newborn = bool(int(fields[6]) & _PF_FORKNOEXEC) and int(fields[7]) < _FEW_FAULTS

    def shares(self) -> tuple[int, int]:
        """Its part of the private and of the shared memory that cannot be dropped. It is slow."""
        try:
            sizes = _sizes(f"/proc/{self.pid}/smaps_rollup")
            own, shared = sizes[b"Pss_Anon:"], sizes[b"Pss_Shmem:"]
        except (OSError, KeyError):
            return self._shares_if_untraceable()
        # A child of `vfork` runs in its parent's memory until `exec`, and shows it as its own.
        if self._is_newborn and self.top != self.pid and own > self.private * 0.75:
            return 0, 0
        return own + sizes.get(b"SwapPss:", 0), shared

    def _shares_if_untraceable(self) -> tuple[int, int]:
        try:
            sizes = _sizes(f"/proc/{self.pid}/status")
        except OSError:
            return 0, 0
        return sizes.get(b"RssAnon:", 0) + sizes.get(b"VmSwap:", 0), sizes.get(b"RssShmem:", 0)


def _sizes(path: str) -> dict[bytes, int]:
    rows = map(bytes.split, read(path).splitlines()[1:])
    return {row[0]: int(row[1]) << 10 for row in rows if row[2:] == [b"kB"]}


def memory_in(shares: list[tuple[int, int]], files: int) -> int:
    """Shared memory is mostly `files` that are mapped, which must not count twice."""
    return sum(own for own, _ in shares) + max(files, sum(shared for _, shared in shares))


def take() -> list[ProcessUsage]:
    """A reading of each process beneath this one, with parents before their children."""
    own = posix.getpid()
    if own == 1:
        # All of /proc is the sandbox's, and listing it costs nothing for each thread.
        pids = [int(name) for name in posix.listdir("/proc") if name.isdigit() and name != "1"]
    elif posix.access(f"/proc/{own}/task/{own}/children", 0):
        pids = _children(own)
        for pid in pids:
            pids += _children(pid)
    else:
        pids = [pid for pid, _ in tree.descendants()]
    children: dict[int, list[ProcessUsage]] = {}
    for pid in set(pids):
        try:
            reading = ProcessUsage(pid)
        except (OSError, IndexError, ValueError):
            continue
        children.setdefault(reading.parent, []).append(reading)
    # One whose parent ended while it was read has become the init's child.
    present = {each.pid for family in children.values() for each in family}
    children.pop(0, None)  # a helper of the host's, which has entered the namespace
    readings = [each for parent in children.keys() - present for each in children[parent]]
    for reading in readings:
        for child in children.get(reading.pid, ()):
            child.top = reading.top
            readings.append(child)
    return readings


def _children(pid: int) -> list[int]:
    found: list[int] = []
    try:
        threads = posix.listdir(f"/proc/{pid}/task")
    except OSError:
        return found
    for thread in threads:
        try:
            found += map(int, read(f"/proc/{pid}/task/{thread}/children").split())
        except OSError:
            continue
    return found


def reaped_seconds() -> float:
    times = posix.times()
    return times.children_user + times.children_system


def mounted_use(folder: str) -> tuple[int, bool]:
    """The bytes in a file system, and whether it is full."""
    try:
        status = posix.statvfs(folder)
    except OSError:
        return 0, False
    return (status.f_blocks - status.f_bfree) * status.f_frsize, not status.f_bavail


def folder_use(top: str) -> int:
    used, pending = 0, [top]
    while pending:
        try:
            with posix.scandir(pending.pop()) as entries:
                for entry in entries:
                    used += entry.stat(follow_symlinks=False).st_blocks * 512
                    pending += [entry.path] if entry.is_dir(follow_symlinks=False) else []
        except OSError:
            continue
    return used


def read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()
