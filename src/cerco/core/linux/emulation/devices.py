"""A private /dev/shm, and terminals of the sandbox's own. Landlock keeps the host's closed."""

import contextlib
import errno
import fcntl
import os
import stat
import sys

from cerco.core.host.files import Descriptor
from cerco.core.linux.emulation.call import EmulatedCall, failure

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

TIOCGPTN = 0x80045430
_SHM, _SHM_FOLDER = b"/dev/shm/", ".shm"
_MULTIPLEXERS = (b"/dev/ptmx", b"/dev/pts/ptmx")
_STREAMS = {b"/dev/stdin": b"0", b"/dev/stdout": b"1", b"/dev/stderr": b"2"}
_MOST_TERMINALS = 256  # the machine has 4,096 for everybody
# Where each call has its paths. The flags and the mode of `open` come next.
_PATHS = {
    "open": (0,),
    "openat": (1,),
    "link": (0, 1),
    "linkat": (1, 3),
    "unlink": (0,),
    "unlinkat": (1,),
}


class SharedMemory:
    """The calls behind `shm_open` and `sem_open`, on a folder in the sandbox's TMPDIR.

    The sandbox can write there, so no link is followed and only regular files are handed over.
    """

    def __init__(self, tmpdir: str) -> None:
        self._tmpdir_path = tmpdir
        self._tmpdir: int | None = None

    def perform(self, call: EmulatedCall) -> bool:
        positions = _PATHS.get(call.name, ())
        names = [_name_in_shm(call.hint(position)) for position in positions]
        if not names or not all(names) or (call.name == "unlinkat" and call.integer(2)):
            return False
        call.confirm()
        with Descriptor(self._open_folder()) as folder:
            if call.name.startswith("open"):
                return _open_regular(call, names[0], folder, positions[0])
            if call.name.startswith("link"):
                source, target = names
                os.link(source, target, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
            else:
                os.unlink(names[0], dir_fd=folder)
        return call.succeed()

    def close(self) -> None:
        if self._tmpdir is not None:
            os.close(self._tmpdir)

    def _open_folder(self) -> int:
        flags = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
        if self._tmpdir is None:
            self._tmpdir = os.open(self._tmpdir_path, flags)
        with contextlib.suppress(FileExistsError):
            os.mkdir(_SHM_FOLDER, 0o700, dir_fd=self._tmpdir)
        return os.open(_SHM_FOLDER, flags, dir_fd=self._tmpdir)


def _name_in_shm(path: bytes) -> bytes:
    name = path[len(_SHM) :] if path.startswith(_SHM) else b""
    return b"" if b"/" in name or name in (b".", b"..") else name


def _open_regular(call: EmulatedCall, name: bytes, folder: int, position: int) -> bool:
    flags, mode = call.integer(position + 1), call.integer(position + 2) & 0o777
    kept = flags & (os.O_ACCMODE | os.O_CREAT | os.O_EXCL | os.O_TRUNC | os.O_APPEND)
    # Without O_NONBLOCK, a named pipe under that name would stop this thread.
    own = kept | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    mode = mode & ~call.umask() if flags & os.O_CREAT else 0
    with Descriptor(_open_with_exact_mode(name, own, mode, folder)) as fd:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise failure(errno.EACCES)
        os.set_blocking(fd, not flags & os.O_NONBLOCK)
        return call.give(fd, flags)


def _open_with_exact_mode(name: bytes, flags: int, mode: int, folder: int) -> int:
    """The host's umask must not narrow a new file's mode, and a file that exists keeps its own."""
    if flags & os.O_CREAT:
        with (
            contextlib.suppress(FileExistsError),
            Descriptor(os.open(name, flags | os.O_EXCL, mode, dir_fd=folder)) as fd,
        ):
            os.fchmod(fd, mode)
            return os.dup(fd)
    return os.open(name, flags, mode, dir_fd=folder)


class Terminals:
    """Opens masters, and the slaves of those masters and no others.

    The kernel gives a closed terminal's number to the next that anyone opens. So a slave is opened
    through a handle on its inode, which dies with the terminal, and never by its name.
    """

    def __init__(self) -> None:
        self._slaves: dict[bytes, int] = {}  # O_PATH descriptors, by path

    def are_in_use(self) -> bool:
        for path, handle in list(self._slaves.items()):
            if os.fstat(handle).st_nlink:
                return True
            os.close(self._slaves.pop(path))
        return False

    def owns(self, path: str) -> bool:
        handle = self._slaves.get(os.fsencode(path))
        return handle is not None and os.fstat(handle).st_nlink > 0

    def perform(self, call: EmulatedCall) -> bool:
        if call.name == "ioctl":
            return self._open_slave(call, _slave_of(call), call.integer(2))
        if not call.name.startswith("open"):
            return False
        (position,) = _PATHS[call.name]
        path, flags = call.hint(position), call.integer(position + 1)
        if flags & (os.O_PATH | os.O_DIRECTORY | os.O_EXCL):
            return False
        if path in _MULTIPLEXERS:
            return self._open_master(call, flags)
        return self._open_slave(call, _behind_descriptor(call, path), flags)

    def close(self) -> None:
        while self._slaves:
            os.close(self._slaves.popitem()[1])

    def _open_master(self, call: EmulatedCall, flags: int) -> bool:
        for path in [path for path in self._slaves if not self.owns(os.fsdecode(path))]:
            os.close(self._slaves.pop(path))
        if len(self._slaves) >= _MOST_TERMINALS:
            raise failure(errno.ENOSPC)
        with Descriptor(os.open("/dev/ptmx", _for_terminal(flags))) as master:
            number = int.from_bytes(fcntl.ioctl(master, TIOCGPTN, bytes(4)), "little")
            path = b"/dev/pts/%d" % number
            handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            if path in self._slaves:  # that one was closed a moment ago
                os.close(self._slaves[path])
            self._slaves[path] = handle
            return call.give(master, flags)

    def _open_slave(self, call: EmulatedCall, path: bytes, flags: int) -> bool:
        if not self.owns(os.fsdecode(path)):
            return False
        own = f"/proc/self/fd/{self._slaves[path]}"
        with Descriptor(os.open(own, _for_terminal(flags))) as slave:
            return call.give(slave, flags)


def _for_terminal(flags: int) -> int:
    return flags & (os.O_ACCMODE | os.O_NONBLOCK) | os.O_NOCTTY


def _behind_descriptor(call: EmulatedCall, path: bytes) -> bytes:
    """Where a path such as /dev/stderr leads for the caller. Any other is returned as it is."""
    folder, _, name = path.rpartition(b"/")
    fd = name if folder in (b"/dev/fd", b"/proc/self/fd") else _STREAMS.get(path, b"")
    if fd.isdigit():
        with contextlib.suppress(OSError):
            return os.fsencode(os.readlink(call.descriptor(int(fd))))
    return path


def _slave_of(call: EmulatedCall) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{call.pid}/fdinfo/{call.integer(0)}") as rows:
        for row in rows:
            if row.startswith("tty-index:"):
                return b"/dev/pts/%d" % int(row.split()[1])
    return b""
