"""The supervisor, which performs a call for a command where a mount would wrongly refuse it.

The kernel will not rename over a mount point, remove one, or move a file across one, and honest
tools do all three. So a seccomp filter sends those calls here. Nearly all go on untouched, and the
mounts decide them. The rest go to a `CallHandler`: the guard's for git's files, one for an overlay,
and one for stores. Each acts on its own copy of the arguments, so it does not matter what the
caller changes in the meantime.
"""

from __future__ import annotations

import _thread
import errno
import os
import select
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from cerco.core.host.files import Descriptor
from cerco.core.host.light_typing import TYPE_CHECKING
from cerco.core.linux import seccomp
from cerco.core.linux.init.kernel import AT_FDCWD, AT_REMOVEDIR
from cerco.core.linux.seccomp import SyscallRule

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

if TYPE_CHECKING:
    from cerco.core.linux.notices import Notices, ProcessMemory


# For each call, the positions of its paths, each after that of its folder's descriptor, if any.
_PATHS: dict[str, tuple[tuple[int | None, int], ...]] = {
    "unlink": ((None, 0),),
    "rmdir": ((None, 0),),
    "unlinkat": ((0, 1),),
    "rename": ((None, 0), (None, 1)),
    "renameat": ((0, 1), (2, 3)),
    "renameat2": ((0, 1), (2, 3)),
    "link": ((None, 0),),
    "linkat": ((0, 1),),
}
REMOVING = ("unlink", "rmdir", "unlinkat")
RENAMING = ("rename", "renameat", "renameat2")
LINKING = ("link", "linkat")
GO_ON = -1


# The calls that can make a name, or give a descriptor for writing. Only an observer gets them all.
_NAMING_CALLS = (
    *("open", "openat", "openat2", "creat", "truncate", "mknod", "mknodat", "mkdir", "mkdirat"),
    *("symlink", "symlinkat", "link", "linkat", "rename", "renameat", "renameat2"),
)


class CallTracker:
    """Tracks the calls that can make a name. The listener's thread fills it for `authorship`."""

    def __init__(self) -> None:
        self.numbers = frozenset(map(seccomp.number_of, _NAMING_CALLS))
        self.turn = 0  # odd while some are being answered
        self.is_whole = True  # whether every caller is known
        self.callers: deque[int] = deque()

    def begin(self) -> None:
        self.turn += 1

    def end(self, threads: Iterable[int] | None) -> None:
        """`threads` are those whose calls went on, or None if that is not known."""
        self.is_whole = self.is_whole and threads is not None
        self.callers.extend(threads or ())
        self.turn += 1


class CallHandler:
    """Performs the calls that the supervisor takes.

    A method returns None to leave the call to the kernel, and raises OSError to refuse it.
    """

    calls: tuple[str, ...] = ()  # those that it wants to hear of

    def use_root(self, root: int) -> None:
        """Take a descriptor of the sandbox's root folder, before any command runs."""

    def may_concern(self, folder: str, name: str) -> bool:
        return True

    def remove(self, path: str, pid: int, *, is_folder: bool) -> bool | None:
        return None

    def rename(self, source: str, target: str, flags: int, pid: int) -> bool | None:
        return None

    def link(self, source: str, pid: int) -> None:
        return None

    def open_to_write(self, path: str, flags: int) -> int | None:
        """A descriptor for the caller, or `GO_ON` if the call can now succeed by itself."""
        return None

    def has_mode(self, path: str, mode: int) -> bool:
        """Whether a `chmod` has nothing to do, though a mount would refuse it."""
        return False

    def note_removal(self, pid: int, named: str) -> None:
        """Hears of every removal of a file, with the path as the caller gave it."""

    def note_refused(self, pid: int) -> None:
        """The observer has seen this process try something that the policy refuses."""


class Supervisor:
    def __init__(self, handlers: Sequence[CallHandler], on_failure: Callable[[str], None]) -> None:
        calls = dict.fromkeys(name for each in handlers for name in each.calls)
        self.rules = tuple(SyscallRule("", name) for name in calls)
        self.calls = CallTracker()
        self._handlers, self._on_failure = handlers, on_failure
        self._names = {seccomp.number_of(name): name for name in calls}
        self._memory: ProcessMemory | None = None
        self._stop: int | None = None
        self._running = _thread.allocate_lock()

    def start(self, listener: int) -> None:
        """Serve the listener in a thread. With an observer, the dispatcher calls `answer`."""
        self._stop = os.eventfd(0, os.EFD_CLOEXEC)
        self._running.acquire()
        _thread.start_new_thread(self._serve, (listener, self._stop))

    def note_refused(self, pid: int) -> None:
        for handler in self._handlers:
            handler.note_refused(pid)

    def answer_open(self, notices: Notices, notice: int, path: str, flags: int) -> bool:
        """Like `answer`, for an `open` to write that the observer has found not plainly allowed."""
        for handler in self._handlers:
            try:
                fd = handler.open_to_write(path, flags)
            except OSError as error:
                notices.fail(notice, error.errno or errno.EPERM)
                return True
            if fd is None:
                continue
            if fd == GO_ON:
                notices.let_continue(notice)
            else:
                with Descriptor(fd):
                    notices.return_descriptor(notice, fd, flags & os.O_CLOEXEC)
            return True
        return False

    def answer_chmod(self, notices: Notices, notice: int, path: str, mode: int) -> bool:
        if is_done := any(each.has_mode(path, mode) for each in self._handlers):
            notices.succeed(notice)
        return is_done

    def stop(self) -> None:
        if self._stop is not None:
            os.eventfd_write(self._stop, 1)
            self._running.acquire()
            os.close(self._stop)

    def _serve(self, listener: int, stop: int) -> None:
        poll, notices = select.poll(), None
        poll.register(listener, select.POLLIN)
        poll.register(stop, select.POLLIN)
        try:
            while poll.poll() == [(listener, select.POLLIN)]:
                if notices is None:  # most short runs never get this far
                    from cerco.core.linux.notices import Notices

                    notices = Notices(listener)
                try:
                    notice, pid, number, *arguments = notices.receive()
                except (FileNotFoundError, InterruptedError):
                    continue
                if not self.answer(notices, notice, pid, number, arguments):
                    notices.let_continue(notice)
        except Exception as error:
            self._on_failure(f"the sandbox was stopped, because its supervisor failed ({error!r})")
        finally:
            os.close(listener)
            self._running.release()

    def answer(
        self, notices: Notices, notice: int, pid: int, number: int, arguments: Sequence[int]
    ) -> bool:
        """Returns whether the call has been answered."""
        if (name := self._names.get(number)) is None:
            return False
        try:
            paths = self._paths(name, pid, arguments)
        except OSError:
            return False  # the caller has gone, or its descriptor is not open
        if not paths:
            return False
        try:
            is_done = any(_act(each, name, paths, pid, arguments) for each in self._handlers)
        except OSError as error:
            notices.fail(notice, error.errno or errno.EPERM)
            return True
        if is_done:
            notices.succeed(notice)
        return is_done

    def _paths(self, name: str, pid: int, arguments: Sequence[int]) -> list[str]:
        """The call's absolute paths, or none if it is certain to concern no handler."""
        if self._memory is None:
            from cerco.core.linux import notices

            self._memory, self._absolute = notices.ProcessMemory(), notices.absolute
        places = _PATHS[name]
        texts = [self._memory.text(pid, arguments[at]).rstrip("/") for _, at in places]
        for handler in self._handlers if name in REMOVING else ():
            handler.note_removal(pid, texts[0])
        folders = [AT_FDCWD if at is None else arguments[at] for at, _ in places]
        parts = [text.rpartition("/") for text in texts]
        is_in_one_folder = parts[0][0] == parts[-1][0] and folders[0] == folders[-1]
        concerns = (each.may_concern(at, last) for each in self._handlers for at, _, last in parts)
        if not all(texts) or (is_in_one_folder and not any(concerns)):
            return []
        return [self._absolute(pid, text, at) for text, at in zip(texts, folders, strict=True)]


def _act(
    handler: CallHandler, call: str, paths: list[str], pid: int, arguments: Sequence[int]
) -> bool | None:
    if call in LINKING:
        handler.link(paths[0], pid)
        return None
    if call in RENAMING:
        flags = arguments[4] & 0xFFFFFFFF if call == "renameat2" else 0
        return handler.rename(paths[0], paths[1], flags, pid)
    is_folder = call == "rmdir" or (call == "unlinkat" and arguments[2] & AT_REMOVEDIR)
    return handler.remove(paths[0], pid, is_folder=bool(is_folder))
