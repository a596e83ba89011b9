"""Finding, stopping and ending the processes of one command, or of a whole sandbox."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

if sys.platform == "win32":
    raise ImportError("the seatbelt launcher needs a POSIX system")

HasMark = Callable[[int, str], bool]

_PS = ("/bin/ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "rss=", "-o", "stat=")
_MOST_ROUNDS = 50


class ProcessInfo(NamedTuple):
    pid: int
    parent: int
    memory: int  # resident bytes
    is_stopped: bool


def list_processes() -> list[ProcessInfo]:
    """Every live process. Raises OSError if they cannot be listed."""
    listing = subprocess.run(_PS, capture_output=True, env={}, start_new_session=True)
    if listing.returncode:
        raise OSError(f"ps failed: {listing.stderr.decode(errors='replace').strip()}")
    rows = (row for row in map(bytes.split, listing.stdout.splitlines()) if len(row) == 4)
    return [
        ProcessInfo(int(pid), int(parent), int(kibibytes) << 10, state.startswith(b"T"))
        for pid, parent, kibibytes, state in rows
        if not state.startswith(b"Z")
    ]


def signal_each(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


class ProcessSet(NamedTuple):
    """The processes that have a mark, or are in the session of one of the `leaders`.

    No leader may have been reaped, or its number could name another session by now.
    """

    mark: str
    leaders: Collection[int]
    has_mark: HasMark

    def members(self) -> list[ProcessInfo]:
        """Lists them with their descendants. One that is just starting has no mark yet."""
        children: dict[int, list[ProcessInfo]] = {}
        pending, found = [], {}
        for each in list_processes():
            children.setdefault(each.parent, []).append(each)
            if each.pid not in self.leaders and self._belongs(each.pid):
                pending.append(each)
        while pending:
            if (each := pending.pop()).pid not in found:
                found[each.pid] = each
                pending += children.get(each.pid, ())
        return list(found.values())

    def stop(self) -> set[int]:
        """Returns those that were running. It looks again until no new process has appeared."""
        stopped: set[int] = set()
        for _ in range(_MOST_ROUNDS):
            running = {each.pid for each in self.members() if not each.is_stopped} - stopped
            if not running:
                break
            signal_each(running, signal.SIGSTOP)
            stopped |= running
        return stopped

    def end(self) -> None:
        """They are stopped first, since a child whose parent has died is harder to find."""
        for _ in range(_MOST_ROUNDS):
            if not (members := self.members()):
                return
            signal_each((each.pid for each in members), signal.SIGSTOP)
            signal_each({each.pid for each in (*members, *self.members())}, signal.SIGKILL)

    def _belongs(self, pid: int) -> bool:
        with contextlib.suppress(OSError):
            if os.getsid(pid) in self.leaders:
                return True
        return self.has_mark(pid, self.mark)
