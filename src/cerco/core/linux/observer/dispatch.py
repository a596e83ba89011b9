"""The loop that takes each notice to the supervisor, the fast path, the emulator or the observer.

The host's thread shares its interpreter with the guard, the checkpoints and perhaps a busy
harness, and a watched call would wait for each of them. So once many calls in a row have passed
the fast path, a process of its own takes over, until it meets one that does not.
"""

import contextlib
import os
import select
import sys
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING

from cerco.core.host.files import Descriptor
from cerco.core.host.waiting import is_ready
from cerco.core.linux import bundle, seccomp
from cerco.core.linux.init import wire
from cerco.core.linux.notices import Notices
from cerco.core.linux.observer import fast_path
from cerco.core.linux.observer.calls import CallLayout
from cerco.core.linux.observer.fast_path import CallCheck, FastPath, Notice, Orders
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import Rule

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

if TYPE_CHECKING:
    from cerco.core.linux.emulation.emulator import Emulator
    from cerco.core.linux.supervisor import Supervisor

_HELPER = (*bundle.WIRE, Notices.__module__, fast_path.__name__)
_CALLS_BEFORE_STARTING = 200  # as many as take the time that the helper needs to start
_CALLS_BEFORE_RESUMING = 16
_FIRST_ARGUMENT = 3  # its position in a notice


class Dispatcher:
    def __init__(
        self,
        notices: Notices,
        root: int,
        stop: int,
        supervisor: "Supervisor | None",
        observe: Callable[[Notice], None],
        overhear: Callable[[Notice], bool],
        emulator: "Emulator | None" = None,
    ) -> None:
        """`overhear` is given the calls that pass, and says whether it needs the next as well."""
        self._notices, self._root, self._stop = notices, root, stop
        self._supervisor, self._observe, self._overhear = supervisor, observe, overhear
        rules = supervisor.rules if supervisor else ()
        self._supervised = {seccomp.number_of(rule.syscall) for rule in rules}
        self._emulator = emulator
        self._supervised |= emulator.exclusive if emulator else set()
        self._helper: bundle.Helper | None = None
        self._helpers_orders: Orders | None = None
        self._calls = supervisor.calls if supervisor else None

    def follow(self, orders: Orders) -> None:
        """Any thread may call this. A helper keeps its old orders until it hands a call back."""
        self._orders, self._fast_path = orders, FastPath(self._root, orders)

    def run(self) -> None:
        """Answer calls until `stop` is readable, or no process is left."""
        notices, poll = self._notices, select.poll()
        poll.register(notices.fd, select.POLLIN)
        poll.register(self._stop, select.POLLIN)
        is_pending, in_a_row = [(notices.fd, select.POLLIN)], 0
        try:
            while poll.poll() == is_pending:
                try:
                    notice = notices.receive()
                except (FileNotFoundError, InterruptedError):
                    continue
                in_a_row = in_a_row + 1 if self._take(notice) else 0
                if in_a_row >= (_CALLS_BEFORE_RESUMING if self._helper else _CALLS_BEFORE_STARTING):
                    in_a_row = 0
                    if handed_back := self._hand_over_to_helper():
                        self._take(handed_back)
        finally:
            self._dismiss_helper()
            if self._emulator:
                self._emulator.close()

    def _take(self, notice: Notice) -> bool:
        """Answer a call. Returns whether the helper could have answered it too."""
        if self._calls is None or notice[2] not in self._calls.numbers:
            return self._answer(notice)
        self._calls.begin()
        is_plain = self._answer(notice)
        self._calls.end([notice[1]])
        return is_plain

    def _answer(self, notice: Notice) -> bool:
        is_supervised = notice[2] in self._supervised
        if self._supervisor and is_supervised:
            identifier, pid, number, *arguments = notice
            if self._supervisor.answer(self._notices, identifier, pid, number, arguments):
                return False
        emulator = self._emulator
        goes_first = emulator is not None and emulator.goes_first(notice)
        if emulator and goes_first and emulator.answer(notice):
            return False
        if self._fast_path.passes(notice):
            is_overheard = self._overhear(notice)
            self._notices.let_continue(notice[0])
            return not (is_supervised or goes_first or is_overheard)
        if goes_first or not (emulator and emulator.answer(notice)):
            self._observe(notice)
        return False

    def _hand_over_to_helper(self) -> Notice | None:
        """Start the helper, or let it answer calls if it is ready. Returns one it hands back."""
        if self._helpers_orders not in (None, self._orders):
            self._dismiss_helper()
        if self._helper is None:
            with contextlib.suppress(OSError):  # this thread then goes on by itself
                self._helper = bundle.Helper(_HELPER)
            return None
        channel = self._helper.channel
        if self._helpers_orders is None:
            if not is_ready(channel.fileno(), 0):
                return None
            wire.receive(channel)
            self._helpers_orders = self._orders
            calls, levels, is_lenient = self._helpers_orders
            own = {number: how for number, how in calls.items() if number not in self._supervised}
            with (
                contextlib.suppress(OSError),
                Descriptor(wire.pack((own, levels, is_lenient))) as fd,
            ):
                wire.send(channel, b"orders", [self._notices.fd, self._root, fd])
        if self._calls:
            self._calls.begin()
        wire.send(channel, b"go on")
        poll = select.poll()
        poll.register(channel.fileno(), select.POLLIN)
        poll.register(self._stop, select.POLLIN)
        report = b"" if self._stop in dict(poll.poll()) else wire.receive(channel)[0]
        words, _, callers = report.partition(b";")
        if self._calls:
            self._calls.end(map(int, callers.split()) if report else None)
        if not words:
            self._dismiss_helper()
            return None
        self._fast_path.forget()
        return tuple(map(int, words.split()))

    def _dismiss_helper(self) -> None:
        helper, self._helper, self._helpers_orders = self._helper, None, None
        if helper:
            helper.close()


def orders_for(
    calls: Mapping[int, CallLayout],
    policy: Perimeter,
    own_folders: Collection[str],
    *,
    has_mounts: bool,
    reads: bool,
) -> Orders:
    def level_of(rule: Rule) -> int:
        if rule.level == "write" or (has_mounts and rule.name == "store"):
            return fast_path.WRITE
        # Where reads are watched, using the sandbox's own file in the place of the host's counts.
        is_own = rule.name == "cache" or (not reads and rule.name != "system")
        if rule.level == "private" and has_mounts and is_own:
            return fast_path.PRIVATE
        return fast_path.READ if rule.level == "read" else fast_path.NOTHING

    levels = {rule.path: level_of(rule) for rule in policy.rules}
    levels |= dict.fromkeys(own_folders, fast_path.WRITE)
    if reads and not has_mounts and (home := policy.private_home(has_mounts=False)):
        levels[home] = fast_path.NOTHING
    checks = {number: _check_for(call, reads and has_mounts) for number, call in calls.items()}
    return (
        {number: check for number, check in checks.items() if check},
        {os.fsencode(path.rstrip("/")): level for path, level in levels.items()},
        not reads,
    )


def _check_for(call: CallLayout, looks_count: bool) -> CallCheck | None:
    def position(argument: int | None) -> int:
        return 0 if argument is None else _FIRST_ARGUMENT + argument

    places = [(call.path, call.folder), *([call.second] if call.second else [])]
    how, need = fast_path.FOLLOWS if call.follows else fast_path.NAMES, fast_path.WRITE
    match call.kind:
        case "open":
            how = fast_path.OPENS
        case "stat":
            need = fast_path.READ
        case "chdir" | "fchdir":
            how, need = fast_path.MOVES_CALLER, fast_path.READ
            places = places if looks_count and call.kind == "chdir" else []
        case "symlink":
            how = fast_path.LINKS
        case "create" | "delete" | "rmdir" | "link" | "rename":
            how = fast_path.NAMES
        case "connect":
            how = fast_path.CONNECTS
        case "exec" | "open_how" | "bind" | "sendto" | "socket":
            return None
    paths = tuple((position(folder), position(path)) for path, folder in places)
    return how, need, position(call.flags), paths
