"""What the processes beneath this one use, read from /proc. See proc_pid_stat(5)."""

import posix
import sys

from cerco.backends.linux.init import tree

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_PAGE = posix.sysconf("SC_PAGE_SIZE")
_TICKS_A_SECOND = posix.sysconf("SC_CLK_TCK")


class Reading:
    """One process. Raises OSError or IndexError if it has gone."""

    def __init__(self, pid: int, top: int) -> None:
        fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        resident, shared = map(int, _read(f"/proc/{pid}/statm").split()[1:3])
        self.pid, self.top = pid, top  # `top` is its ancestor among the init's children
        self.seconds = sum(map(int, fields[11:15])) / _TICKS_A_SECOND  # with its dead children's
        self.threads, self.started = int(fields[17]), int(fields[19])
        self.threads -= fields[0] == b"Z"  # nothing but its parent can remove a zombie
        self.resident, self.private = resident * _PAGE, (resident - shared) * _PAGE

    def shares(self) -> tuple[int, int]:
        """Its part of the private and of the shared memory that cannot be dropped. It is slow."""
        try:
            rows = map(bytes.split, _read(f"/proc/{self.pid}/smaps_rollup").splitlines()[1:])
            sizes = {row[0]: int(row[1]) << 10 for row in rows}
            return sizes[b"Pss_Anon:"] + sizes[b"SwapPss:"], sizes[b"Pss_Shmem:"]
        except (OSError, KeyError):
            return self.resident, 0  # it has made itself untraceable


def memory_in(shares: list[tuple[int, int]], files: int) -> int:
    """Shared memory is mostly `files` that are mapped, which must not count twice."""
    return sum(own for own, _ in shares) + max(files, sum(shared for _, shared in shares))


def take() -> list[Reading]:
    """Parents first."""
    own = posix.getpid()
    # Where /proc is the host's, reading all of it for each sample would cost too much.
    everyone = None if posix.access(f"/proc/{own}/task/{own}/children", 0) else tree.snapshot()

    def children(pid: int) -> list[int]:
        if everyone is not None:
            return [child for child, _ in everyone.get(pid, ())]
        tasks = posix.listdir(f"/proc/{pid}/task")
        return [
            int(n) for task in tasks for n in _read(f"/proc/{pid}/task/{task}/children").split()
        ]

    readings, pending = [], [(pid, pid) for pid in children(own)]
    for pid, top in pending:
        try:
            readings.append(Reading(pid, top))
            pending += [(child, top) for child in children(pid)]
        except (OSError, IndexError, ValueError):
            continue
    return readings


def reaped_seconds() -> float:
    times = posix.times()
    return times.children_user + times.children_system


def mounted_use(folder: str) -> tuple[int, bool]:
    """The bytes in a file system, and whether it is full."""
    status = posix.statvfs(folder)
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


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()
