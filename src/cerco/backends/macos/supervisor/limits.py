"""Holding a sandbox to the limits that macOS has no mechanism for, by looking now and then."""

import contextlib
import os
import signal
import sys
from collections.abc import Mapping

from cerco.backends.macos.supervisor.process_set import ProcessInfo, ProcessSet, signal_each

if sys.platform == "win32":
    raise ImportError("the seatbelt launcher needs a POSIX system")

POLLED = ("memory", "processes", "tmp_size")


class MacosLimitMonitor:
    def __init__(self, limits: Mapping[str, float], tmpdir: str) -> None:
        self._most = {name: limits[name] for name in POLLED if name in limits}
        self._tmpdir = tmpdir
        self.hits = dict.fromkeys(self._most, 0)
        self._known: set[int] = set()
        self._tmp_before = 0.0

    def look(self, processes: ProcessSet) -> bool:
        """Put right what is over a limit. Returns whether there is a reason to look again."""
        if not self._most:
            return False
        members = processes.members()
        if "processes" in self._most and len(members) > self._most["processes"]:
            self._hold_processes(processes)
        if "memory" in self._most:
            self._hold_memory(members)
        if "tmp_size" in self._most:
            self._hold_tmp(processes)
        self._known = {each.pid for each in members}
        return bool(members or processes.leaders)  # a leader's command may be yet to start

    def _hold_processes(self, processes: ProcessSet) -> None:
        self.hits["processes"] += 1
        stopped = processes.stop()  # or they would multiply faster than they are counted
        pids = [each.pid for each in processes.members()]
        oldest_first = sorted(pids, key=lambda pid: (pid not in self._known, pid))
        signal_each(oldest_first[int(self._most["processes"]) :], signal.SIGKILL)
        signal_each(stopped, signal.SIGCONT)

    def _hold_memory(self, members: list[ProcessInfo]) -> None:
        by_size = sorted(members, key=lambda each: each.memory)
        while sum(each.memory for each in by_size) > self._most["memory"]:
            self.hits["memory"] += 1
            signal_each([by_size.pop().pid], signal.SIGKILL)

    def _hold_tmp(self, processes: ProcessSet) -> None:
        """What is over but not growing is left, so that a command can still clear the folder."""
        used = _bytes_in(self._tmpdir)
        if used > max(self._most["tmp_size"], self._tmp_before):
            self.hits["tmp_size"] += 1
            processes.end()  # nothing tells which process is the writer
            used = _bytes_in(self._tmpdir)
        self._tmp_before = used


def _bytes_in(top: str) -> int:
    used, pending = 0, [top]
    while pending:
        with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    used += entry.stat(follow_symlinks=False).st_blocks * 512
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
    return used
