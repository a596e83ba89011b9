"""Holding the sandbox to its limits where no cgroup does, and telling which one was hit.

The default limits are always held here, since making a cgroup would slow every start. They are far
away, so looks can be rare: each is due just before the fastest growth could reach a limit.
"""

import posix
import sys
import time

from cerco.core.linux.init import meter, space, tree
from cerco.core.linux.init.kernel import libc, words

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


# Numbered as in `policy.limits.LIMITS`, from 1.
MEMORY, PROCESSES, CPU, FILE_SIZE, TMP_SIZE, DISK_RESERVE = range(1, 7)

_SIGXFSZ = 25
_CORES = len(posix.sched_getaffinity(0))
_FASTEST_GROWTH = max(2, _CORES) * (2 << 30)  # bytes a second
_FASTEST_FORKING = 40_000  # processes or threads a second
_SOONEST, _USUAL, _LATEST = 0.01, 0.05, 1
_GIVING_UP = 3
_MANY_PROCESSES, _NEARLY = 1000, 0.8
_LONGEST_THROTTLE = 0.5
_CPU_CREDIT = 0.1  # seconds of an idle sandbox's share that it may save up

Orders = tuple[
    dict[int, float],  # every limit, with 0 for a /tmp that `memory` sizes
    list[int],  # those to poll
    list[int],  # those that no policy set
    dict[int, int],  # rlimits
    dict[int, bytes],  # for each descriptor, the line that counts a cgroup's hits
    list[str],  # the private file systems
    str,  # /tmp's stand-in, if there are none
    list[str],  # the writable folders
]


class LimitMonitor:
    def __init__(
        self, orders: Orders, fds: list[int], oom_score: int | None, pauses: tree.PausedProcesses
    ) -> None:
        most, polled, defaults, rlimits, lines, mounts, tmpdir, folders = orders
        self._most, self._polled, self._mounts, self._tmpdir = most, polled, mounts, tmpdir
        self._set = [limit for limit in self._most if limit not in defaults]
        self.reserve = space.DiskReserve(
            self._most.get(DISK_RESERVE, 0), DISK_RESERVE in defaults, folders
        )
        self._counters = {limit: (fd, lines[limit]) for limit, fd in zip(lines, fds, strict=False)}
        self._score = fds[-1] if len(fds) > len(lines) else oom_score
        self._score = self._score if MEMORY in lines else None
        self._usual_score = b"" if self._score is None else posix.pread(self._score, 16, 0)
        self._pauses = pauses
        # The memory limit sizes /tmp too, unless it has a smaller size of its own.
        self._behind_tmp = TMP_SIZE if self._most.get(TMP_SIZE) else MEMORY
        self._hits = dict.fromkeys(self._most, 0)
        self._last = dict.fromkeys(self._most, 0.0)
        self._left = 0  # processes, when the last command ended
        self._close_calls = 0  # how many looks found the processes near their limit
        self._debt, self._looked = 0.0, time.monotonic()
        for resource, value in rlimits.items():
            _lower_rlimit(resource, value)
        self.needs_looking = bool(self._polled) or TMP_SIZE in self._most
        #: Seconds from a command's start to its first look.
        self.first_wait = _USUAL if set(self._polled).isdisjoint(self._set) else _SOONEST

    def offer_next_child(self, is_offered: bool) -> None:
        """Children inherit this score, so that the kernel ends any of them before the init."""
        if self._score is not None:
            posix.write(self._score, b"1000" if is_offered else self._usual_score)

    def hits(self) -> dict[int, int]:
        """How often each limit was hit. The key 0 has how often the processes came near theirs."""
        counts = {0: self._close_calls, **self._hits}
        for limit, (fd, line) in self._counters.items():
            cells = posix.pread(fd, 4096, 0).split()
            counts[limit] += int(cells[cells.index(line) + 1]) if line in cells else 0
        return counts

    def blame(self, before: dict[int, int], status: int, was_alone: bool) -> int:
        """The limit that a command has hit, or 0. Beside others, only a failure is blamed."""
        if FILE_SIZE in self._most and status in (-_SIGXFSZ, 128 + _SIGXFSZ):
            return FILE_SIZE
        # A command can come and go between two looks. One that succeeds pays for no default.
        if (status or TMP_SIZE in self._set) and self._look_at_tmp() and status:
            return self._behind_tmp
        if PROCESSES in self._polled and (status or PROCESSES in self._set):
            self._look_at_what_is_left(_GIVING_UP if status else 1)
        hits = self.hits()
        if hits != before and (status or was_alone):
            if hit := min((each for each in self._hits if hits[each] > before[each]), default=0):
                return self._behind_tmp if hit == TMP_SIZE else hit
            if status:  # threads that could not multiply any further have all gone by now
                return PROCESSES
        if status and DISK_RESERVE in self._polled and self.reserve.is_used_up():
            return DISK_RESERVE
        return 0

    def look(self, readings: list[meter.ProcessUsage]) -> float:
        """Put right what is over a limit. Returns the seconds until the next look."""
        waits = [_USUAL if TMP_SIZE in self._set or CPU in self._polled else _LATEST]
        self._look_at_tmp()
        if PROCESSES in self._polled:
            most, count = self._most[PROCESSES], _count(readings)
            least = _USUAL if count == self._last[PROCESSES] else _SOONEST
            waits.append(max(least, (most - count) / _FASTEST_FORKING))
            if most >= _MANY_PROCESSES and count > max(most * _NEARLY, self._last[PROCESSES]):
                self._close_calls += 1
            self._hold_processes(count)
        if MEMORY in self._polled:
            waits.append(self._hold_memory(readings) / _FASTEST_GROWTH)
        if DISK_RESERVE in self._polled:
            was_killed, wait = self.reserve.look(readings)
            self._hits[DISK_RESERVE] += was_killed
            waits.append(wait)
        pause = self._hold_cpu(readings) if CPU in self._polled else 0
        return pause or max(_SOONEST, min(waits))

    def _has_grown_past(self, limit: int, used: int) -> bool:
        """What is over but not growing is left, so that a command can still clear /tmp."""
        has_grown = used > max(self._most[limit], self._last[limit])
        self._last[limit] = used
        self._hits[limit] += has_grown
        return has_grown

    def _look_at_tmp(self) -> bool:
        """Returns whether /tmp is full, and counts a hit if it has become so."""
        if TMP_SIZE not in self._most:
            return False
        if TMP_SIZE not in self._polled:
            is_full = any(meter.mounted_use(folder)[1] for folder in self._mounts)
            self._hits[TMP_SIZE] += is_full and not self._last[TMP_SIZE]
            self._last[TMP_SIZE] = is_full
            return is_full
        used = meter.folder_use(self._tmpdir)
        if self._has_grown_past(TMP_SIZE, used):
            tree.end_command(0, range(0), {})  # nothing tells which process is the writer
            self._last[TMP_SIZE] = float("inf")  # it wrote on meanwhile
        return used > self._most[TMP_SIZE]

    def _look_at_what_is_left(self, gone: int) -> None:
        """A fork that the rlimit refuses leaves no trace but a count at the limit, less the few
        processes that have given up and `gone` since."""
        most, count = self._most[PROCESSES], _count(meter.take())
        if count > self._left and count >= most - min(gone, most // 3):
            self._hits[PROCESSES] += 1
        self._left = count
        self._hold_processes(count)

    def _hold_processes(self, count: int) -> None:
        most = self._most[PROCESSES]
        if count > most or (count == most and count > self._last[PROCESSES]):
            self._hits[PROCESSES] += 1
        self._last[PROCESSES] = count
        if count <= most:
            return
        self._pauses.hold(self)  # or a fork bomb would outrun this
        kept = 0
        for each in sorted(meter.take(), key=lambda each: each.started):
            kept += each.threads
            if kept > most:
                tree.signal_each([each.pid], tree.SIGKILL)
        self._pauses.release(self)

    def _hold_memory(self, readings: list[meter.ProcessUsage]) -> float:
        """End the largest processes, as the kernel would. Returns the room that is left."""
        most = self._most[MEMORY]
        files = sum(meter.mounted_use(folder)[0] for folder in self._mounts)
        if (used := files + sum(each.resident for each in readings)) > most:
            shares = {each.pid: each.shares() for each in readings}
            by_size = sorted(shares, key=lambda pid: sum(shares[pid]))
            # Files that are over the limit, but not growing, must leave room to delete them.
            counted = 0 if most < files <= self._last[MEMORY] else files
            while (used := meter.memory_in(list(shares.values()), counted)) > most and by_size:
                tree.signal_each(by_size[-1:], tree.SIGKILL)
                del shares[by_size.pop()]
                self._hits[MEMORY] += 1
        self._last[MEMORY] = files
        return most - used

    def _hold_cpu(self, readings: list[meter.ProcessUsage]) -> float:
        """Pauses the sandbox until it has earned what it used. Returns for how long."""
        cores, now = self._most[CPU], time.monotonic()
        used = meter.reaped_seconds() + sum(each.seconds for each in readings)
        owed = self._debt + max(0, used - self._last[CPU]) - cores * (now - self._looked)
        self._debt, self._last[CPU], self._looked = max(owed, -cores * _CPU_CREDIT), used, now
        if self._debt <= 0:
            self._pauses.release(CPU)
            return 0
        self._pauses.hold(CPU)
        return min(self._debt / cores + 0.001, _LONGEST_THROTTLE)


def _lower_rlimit(resource: int, value: int) -> None:
    """Set the init's own rlimit, which commands inherit. A lower one of the caller's stays."""
    current = bytearray(16)
    libc("getrlimit", resource, current)
    value = min(value, int.from_bytes(current[:8], "little"))
    libc("setrlimit", resource, words(value, value))


def _count(readings: list[meter.ProcessUsage]) -> int:
    return sum(each.threads for each in readings)
