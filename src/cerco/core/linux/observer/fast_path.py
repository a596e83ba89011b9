"""The observer's fast path, which lets a system call continue at once if it is plainly allowed.

A watched call waits until it is answered, and nearly all are in a folder where the policy allows
them. So the fast path resolves each folder once, as the sandbox sees it, and remembers what may be
done there. Whatever it is unsure of is left to the observer, which is thorough and slow. Its
memory can be stale for a moment, which costs an explanation and nothing else.

It runs in the dispatcher's thread, or through `main` in a process of its own. So it imports
nothing of Cerco's but the kernel's calls, and its orders are plain values.
"""

import os
import select
import sys
from time import monotonic

from cerco.core.linux.init import wire
from cerco.core.linux.init.kernel import AT_SYMLINK_NOFOLLOW, open_inside
from cerco.core.linux.notices import CURRENT_FOLDER, Notices, ProcessMemory

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

# What may be done in a folder, and what a call needs.
NOTHING, READ, WRITE, PRIVATE = range(4)
# How a call is checked: as `open`; as one that does or does not follow a link in the last name;
# as one after which a path may lead elsewhere, with a name to make or without; as `connect`.
OPENS, FOLLOWS, NAMES, LINKS, MOVES_CALLER, CONNECTS = range(6)

WRITING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
_NOT_FOLLOWING = os.O_NOFOLLOW | os.O_EXCL
_DOTS = frozenset((b"", b".", b".."))
_STREAMS = frozenset(
    b"/dev/" + name for name in b"null zero full tty random urandom stdout stderr".split()
)
# The C library and loggers try these in most programs, and do without them.
_ROUTINE_SOCKETS = (
    b"/var/run/nscd/",
    b"/run/nscd/",
    b"/run/systemd/",
    b"/dev/log",
    b"/var/lib/sss/",
)
_AF_UNIX = b"\1\0"
_REMEMBER_SECONDS = 0.5
_IDLE_MILLISECONDS = 2000
_MOST_CALLERS = 1000  # as many as fit in a packet

Notice = tuple[int, ...]  # its id, the caller's PID, the call's number and six arguments
# How it is checked, what it needs, and the positions in a notice of its flags and of each path,
# which comes after that of its folder's descriptor. Zero stands for none.
CallCheck = tuple[int, int, int, tuple[tuple[int, int], ...]]
# The calls by number, what each rule's path allows, and whether routine refusals are passed over.
Orders = tuple[dict[int, CallCheck], dict[bytes, int], bool]
# What it allows, the names in it that lead to another rule, and its real path.
_Folder = tuple[int, "set[bytes] | tuple[()]", bytes]
_UNKNOWN: _Folder = (NOTHING, (), b"")


class FastPath:
    """Tells whether a call is plainly allowed. Only one thread may use it.

    `root` is a descriptor of the sandbox's root folder.
    """

    def __init__(self, root: int, orders: Orders) -> None:
        self._root, self._read_text = root, ProcessMemory().raw_text
        self._calls, self._levels, self._is_lenient = orders
        self._sees_moves = any(how == MOVES_CALLER for how, *_ in self._calls.values())
        self._branches: dict[bytes, set[bytes]] = {}
        for path in self._levels:
            while path:
                path, _, name = path.rpartition(b"/")
                self._branches.setdefault(path, set()).add(name)
        self._folders: dict[bytes, _Folder] = {}
        self._working_folders: dict[int, bytes] = {}
        self._expiry = 0.0

    def forget(self) -> None:
        """Calls have gone by that this fast path did not see."""
        self._expiry = 0.0

    def passes(self, notice: Notice) -> bool:
        try:
            how, need, flags_at, places = self._calls[notice[2]]
        except KeyError:
            return False
        if how >= LINKS or monotonic() > self._expiry:
            if how == CONNECTS:
                return self._is_routine_socket(notice)
            self._working_folders.clear()
            self._folders.clear()
            self._expiry = monotonic() + _REMEMBER_SECONDS
        follows = how == FOLLOWS and not (flags_at and notice[flags_at] & AT_SYMLINK_NOFOLLOW)
        if how == OPENS:
            flags = notice[flags_at]
            need, follows = WRITE if flags & WRITING else READ, not flags & _NOT_FOLLOWING
        try:
            for folder_at, path_at in places:
                path = self._read_text(notice[1], notice[path_at])
                start = notice[folder_at] & 0xFFFFFFFF if folder_at else CURRENT_FOLDER
                if not path or not self._allows(notice[1], start, path, need, follows):
                    return False
        except OSError:
            return False
        finally:
            if how >= LINKS:
                self.forget()  # what was just learnt is about to change
        return True

    def _allows(self, pid: int, start: int, path: bytes, need: int, follows: bool) -> bool:
        if path[0] != 47:  # a slash
            if start != CURRENT_FOLDER:
                base = os.readlink(b"/proc/%d/fd/%d" % (pid, start))
            elif not (base := self._working_folders.get(pid, b"")):
                base = os.readlink(b"/proc/%d/cwd" % pid)
                if self._sees_moves:
                    self._working_folders[pid] = base
            path = base + b"/" + path
        folder, _, name = path.rpartition(b"/")
        if name in _DOTS:
            return self._folder(path)[0] >= need
        level, branches, real = self._folders.get(folder) or self._folder(folder)
        if level >= need and name not in branches:
            return not (follows and self._is_link(real, name))
        # Python tries to cache bytecode beside every library, and does as well without.
        return path in _STREAMS or (self._is_lenient and b"/__pycache__" in path)

    def _folder(self, path: bytes) -> _Folder:
        if found := self._folders.get(path):
            return found
        try:
            fd = open_inside(self._root, path + b"/")
        except FileNotFoundError:
            found = self._missing_folder(path)
        except OSError:
            found = _UNKNOWN
        else:
            try:
                above = real = os.readlink(b"/proc/self/fd/%d" % fd).rstrip(b"/")
            finally:
                os.close(fd)
            while above and above not in self._levels:
                above = above.rpartition(b"/")[0]
            found = self._levels[above], self._branches.get(real, ()), real
        self._folders[path] = found
        return found

    def _missing_folder(self, path: bytes) -> _Folder:
        """Programs often try a name before they make its folder."""
        above, _, name = path.rpartition(b"/")
        if name in _DOTS or path.count(b"/") > 64:
            return _UNKNOWN
        level, branches, real = self._folder(above)
        # In a private folder, what is missing may be a folder of the host's that was meant.
        if level == PRIVATE or name in branches or self._is_link(real, name):
            return _UNKNOWN
        return level, (), real + b"/" + name

    def _is_link(self, folder: bytes, name: bytes) -> bool:
        try:
            os.readlink((folder + b"/" + name)[1:], dir_fd=self._root)
        except OSError:
            return False
        return True

    def _is_routine_socket(self, notice: Notice) -> bool:
        if not self._is_lenient or self._read_text(notice[1], notice[4]) != _AF_UNIX[:1]:
            return False
        return self._read_text(notice[1], notice[4] + len(_AF_UNIX)).startswith(_ROUTINE_SOCKETS)


def main() -> None:
    """Each time the dispatcher says so, answer calls until one does not pass, and hand that back,
    with the threads whose calls went on.

    It ends when the dispatcher does, or once there has been nothing to do for a while.
    """
    channel = wire.adopt(3)
    wire.send(channel, b"ready")
    listener, root, packed = wire.receive(channel)[1]
    notices, fast_path = Notices(listener), FastPath(root, wire.unpack(packed))  # type: ignore[arg-type, unused-ignore]
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    poll.register(channel.fileno(), select.POLLIN)
    is_pending = [(listener, select.POLLIN)]
    while wire.receive(channel)[0]:
        fast_path.forget()
        callers: set[int] = set()
        handed_back: Notice = ()
        while not handed_back and poll.poll(_IDLE_MILLISECONDS) == is_pending:
            try:
                notice = notices.receive()
            except (FileNotFoundError, InterruptedError):
                continue
            if len(callers) < _MOST_CALLERS and fast_path.passes(notice):
                callers.add(notice[1])
                notices.let_continue(notice[0])
            else:
                handed_back = notice
        lists = (b" ".join(b"%d" % each for each in numbers) for numbers in (handed_back, callers))
        wire.send(channel, b";".join(lists))
        if not handed_back:
            return
