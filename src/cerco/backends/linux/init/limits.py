"""Holding the sandbox to its limits where no cgroup does, and telling which one was hit."""

import posix
import sys
import time

from cerco.backends.linux.init import meter, tree
from cerco.backends.linux.init.kernel import libc, words

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


# Numbered as in `policy.limits.LIMITS`, from 1.
MEMORY, PROCESSES, CPU, FILE_SIZE, TMP_SIZE = range(1, 6)

_SIGXFSZ = 25
_FASTEST_GROWTH = 4 << 30  # bytes a second; the nearer the limit, the sooner the next look
SOONEST, _LATEST = 0.01, 0.05
_GIVING_UP = 3
_LONGEST_THROTTLE = 0.5
_CPU_CREDIT = 0.1  # seconds of an idle sandbox's share that it may save up

# Every limit, with 0 for a /tmp that `memory` sizes; those to poll; rlimits; for each descriptor,
# the line that counts a cgroup's hits; the private file systems; and /tmp's stand-in, if none.
Orders = tuple[dict[int, float], list[int], dict[int, int], dict[int, bytes], list[str], str]


class Limits:
    def __init__(
        self, orders: Orders, fds: list[int], oom_score: int | None, pauses: tree.Pauses
    ) -> None:
        self._most, self._polled, rlimits, lines, self._mounts, self._scratch = orders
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
        self._debt, self._looked = 0.0, time.monotonic()
        for resource, value in rlimits.items():
            libc("setrlimit", resource, words(value, value))

    @property
    def needs_looking(self) -> bool:
        return bool(self._polled) or TMP_SIZE in self._most

    def offer_next_child(self, is_offered: bool) -> None:
        """Children inherit this score, so that the kernel ends any of them before the init."""
        if self._score is not None:
            posix.write(self._score, b"1000" if is_offered else self._usual_score)

    def hits(self) -> dict[int, int]:
        counts = dict(self._hits)
        for limit, (fd, line) in self._counters.items():
            cells = posix.pread(fd, 4096, 0).split()
            counts[limit] += int(cells[cells.index(line) + 1]) if line in cells else 0
        return counts

    def blame(self, before: dict[int, int], status: int, was_alone: bool) -> int:
        """The limit that a command has hit, or 0. Beside others, only a failure is blamed."""
        if FILE_SIZE in self._most and status in (-_SIGXFSZ, 128 + _SIGXFSZ):
            return FILE_SIZE
        # A command can come and go between two looks.
        if self._look_at_tmp() and status:
            return self._behind_tmp
        if PROCESSES in self._polled:
            self._look_at_what_is_left(_GIVING_UP if status else 1)
        risen = (limit for limit, count in self.hits().items() if count > before[limit])
        hit = min(risen, default=0) if status or was_alone else 0
        return self._behind_tmp if hit == TMP_SIZE else hit

    def look(self, readings: list[meter.Reading]) -> float:
        """Put right what is over a limit. Returns the seconds until the next look."""
        wait = _LATEST
        self._look_at_tmp()
        if PROCESSES in self._polled:
            wait = SOONEST if _count(readings) != self._last[PROCESSES] else wait
            self._hold_processes(_count(readings))
        if MEMORY in self._polled:
            wait = min(wait, max(SOONEST, self._hold_memory(readings) / _FASTEST_GROWTH))
        if CPU in self._polled:
            wait = self._hold_cpu(readings) or wait
        return wait

    def _has_grown_past(self, limit: int, used: int) -> bool:
        """What is over but not growing is left, so that a command can still clear /tmp."""
        has_grown = used > max(self._most[limit], self._last[limit])
        self._last[limit] = used
        self._hits[limit] += has_grown
        return has_grown

    def _look_at_tmp(self) -> bool:
        """Whether it is full."""
        if TMP_SIZE not in self._most:
            return False
        uses = [meter.mounted_use(folder) for folder in self._mounts]
        if TMP_SIZE not in self._polled:
            is_full = any(is_full for _, is_full in uses)
            self._hits[TMP_SIZE] += is_full and not self._last[TMP_SIZE]
            self._last[TMP_SIZE] = is_full
            return is_full
        used = meter.folder_use(self._scratch) if self._scratch else max(n for n, _ in uses)
        if self._has_grown_past(TMP_SIZE, used):
            tree.end_command(0, range(0), {})  # nothing tells which process is the writer
            self._last[TMP_SIZE] = float("inf")  # it wrote on meanwhile
        return used > self._most[TMP_SIZE]

    def _look_at_what_is_left(self, gone: int) -> None:
        """A fork that the rlimit refuses leaves no trace but a count at the limit, less the few
        processes that have given up and `gone` since."""
        most, count = self._most[PROCESSES], _count(meter.take())
        self._hits[PROCESSES] += self._left < count >= most - min(gone, most // 3)
        self._left = count
        self._hold_processes(count)

    def _hold_processes(self, count: int) -> None:
        most = self._most[PROCESSES]
        self._hits[PROCESSES] += count > most or self._last[PROCESSES] < count == most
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

    def _hold_memory(self, readings: list[meter.Reading]) -> float:
        """As the kernel would, by ending the largest process. Returns the room that is left."""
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

    def _hold_cpu(self, readings: list[meter.Reading]) -> float:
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


def _count(readings: list[meter.Reading]) -> int:
    return sum(each.threads for each in readings)
