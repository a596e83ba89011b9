"""Finding, pausing and ending the processes beneath this one.

Each command carries a number in the soft limit of RLIMIT_LOCKS, which Linux has ignored since
2.4.25 but which children inherit. It tells whose a daemon is after it has left its parent, its
process group and its session, and costs no extra process per command.
"""

import posix
import sys
import time

from cerco.core.linux.init.kernel import RLIMIT_LOCKS, libc, words

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


SIGKILL, SIGTERM, SIGCHLD, SIGCONT, SIGSTOP = 9, 15, 17, 18, 19

FIRST_TAG = 1 << 40
_PARENTS_SECONDS = 0.2
_GIT_SECONDS = 0.03  # short, since the guard may have stopped watching
_UNLIMITED = (1 << 64) - 1


def set_tag(tag: int) -> None:
    try:
        libc("setrlimit", RLIMIT_LOCKS, words(tag, _UNLIMITED))
    except OSError:
        return  # the hard limit was lowered; every orphan then counts as a stray


def tag_of(pid: int) -> int:
    limits = bytearray(16)
    try:
        libc("prlimit", pid, RLIMIT_LOCKS, None, limits)
    except OSError:
        return 0
    return int.from_bytes(limits[:8], "little")


def snapshot() -> dict[int, list[tuple[int, bytes]]]:
    """For each process, its children and their states."""
    children: dict[int, list[tuple[int, bytes]]] = {}
    for name in posix.listdir("/proc"):
        if name.isdigit():
            try:
                with open(f"/proc/{name}/stat", "rb", buffering=0) as file:
                    fields = file.read(1024).rpartition(b")")[2].split()
                # A zombie with threads is a live process whose main thread has ended.
                state = b"R" if fields[0] == b"Z" and fields[17] != b"1" else fields[0]
                children.setdefault(int(fields[1]), []).append((int(name), state))
            except (OSError, IndexError):
                continue
    return children


def descendants(
    tag: int = 0, spared: range = range(0), leaders: dict[int, int] | None = None
) -> list[tuple[int, bytes]]:
    """Live processes, parents first: all of them, or those of the command with this tag.

    `spared` holds every tag given out, and `leaders` the true tags of running commands. An orphan
    with any other tag has tampered with it, and counts as every command's.
    """
    children = snapshot()
    found = []
    for pid, state in children.pop(posix.getpid(), []):
        own = tag and ((leaders or {}).get(pid) or tag_of(pid))
        if own == tag or own not in spared:
            found.append((pid, state))
    for pid, _ in found:
        found += children.pop(pid, [])
    return [(pid, state) for pid, state in found if state not in (b"Z", b"X")]


def signal_each(pids: list[int], number: int) -> None:
    for pid in pids:
        try:
            posix.kill(pid, number)
        except OSError:
            continue


def end_command(tag: int, spared: range, leaders: dict[int, int]) -> None:
    deadline = time.monotonic() + 2
    _kill_sparing_locks(descendants(tag, spared, leaders))
    while (alive := descendants(tag, spared, leaders)) and time.monotonic() < deadline:
        signal_each([pid for pid, _ in alive], SIGKILL)
        time.sleep(0.001)


def end_all() -> None:
    """Returns once this process has no children left."""
    is_first_round = True
    while True:
        try:
            if posix.waitpid(-1, posix.WNOHANG)[0]:
                continue
        except ChildProcessError:
            return
        if is_first_round:
            _kill_sparing_locks(descendants())
        else:  # -1 means "the sandbox" only to the first process of a PID namespace
            signal_each([-1] if posix.getpid() == 1 else [pid for pid, _ in descendants()], SIGKILL)
        is_first_round = False
        time.sleep(0.001)


def _kill_sparing_locks(processes: list[tuple[int, bytes]]) -> None:
    """Git gets SIGTERM and a moment, in which it removes its locks. After SIGKILL they would stay
    in the person's repository, and stop their next command. A paused process must not run again."""
    gits = {pid for pid, state in processes if state not in b"Tt" and _is_live_git(pid)}
    signal_each(list(gits), SIGTERM)
    signal_each([pid for pid, _ in processes if pid not in gits], SIGKILL)
    deadline = time.monotonic() + _GIT_SECONDS
    while any(map(_is_live_git, gits)) and time.monotonic() < deadline:
        time.sleep(0.001)


def _is_live_git(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            start, _, rest = file.read(1024).rpartition(b") ")
    except OSError:
        return False
    return start.endswith(b" (git") and rest[:1] not in b"ZX"


class PausedProcesses:
    """Tracks who has asked for each process to be stopped. It resumes once all release it."""

    def __init__(self) -> None:
        self._held: dict[object, dict[int, None]] = {}

    def __contains__(self, pid: int) -> bool:
        return any(pid in pids for pids in self._held.values())

    def hold(
        self,
        holder: object,
        tag: int = 0,
        spared: range = range(0),
        leaders: dict[int, int] | None = None,
    ) -> None:
        """Stop every running process, or those of one command, as `descendants` finds them."""
        held = self._held.setdefault(holder, {})
        signalled: set[int] = set()
        patience = time.monotonic() + _PARENTS_SECONDS
        for _ in range(100):
            found = descendants(tag, spared, leaders)
            held |= {pid: None for pid, _ in found if pid in self}
            running = [pid for pid, state in found if state not in b"Tt" and pid not in signalled]
            if not running:
                return
            for pid in running:
                signal_each([pid], SIGSTOP)
                _await_stop_of_parent(pid, patience)
            signalled.update(running)
            held |= dict.fromkeys(running)

    def release(self, holder: object) -> None:
        # Children first, so that no shell sees its job as stopped.
        held = list(self._held.pop(holder, ()))
        signal_each([pid for pid in reversed(held) if pid not in self], SIGCONT)


def _await_stop_of_parent(pid: int, deadline: float) -> None:
    """A shell that was still awake would see its job stop, and put it in the background."""
    try:
        with open(f"/proc/{pid}/task/{pid}/children", "rb", buffering=0) as children:
            is_awake = bool(children.read(1))
        while is_awake and time.monotonic() < deadline:
            with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
                if is_awake := file.read(1024).rpartition(b") ")[2][:1] in (b"R", b"S"):
                    time.sleep(0.0001)
    except OSError:
        return


def group_of(pid: int) -> int:
    """Its process group, as `kill` names one; or just the process, if it leads none."""
    return -pid if posix.getpgid(pid) == pid else pid


def carry_out_order(message: bytes, pid: int, terminal: int | None) -> None:
    """Signal a command, or give it the terminal. Only its parent may call this."""
    verb, _, number = message.partition(b" ")
    try:
        if verb == b"foreground":
            posix.tcsetpgrp(terminal or 0, posix.getpgid(pid))
        else:
            posix.kill(group_of(pid) if verb == b"group" else pid, int(number))
    except OSError:
        return
