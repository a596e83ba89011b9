"""File access that a hostile folder cannot redirect or stall.

Paths given to `open_folder` are already resolved, so any link on the way was put there since.
"""

import errno
import os
import select
import stat
import sys

# The Linux init loads this file by itself, so there it can import nothing else of Cerco's.
if sys.platform == "win32":
    from cerco.core.host import fs
    from cerco.core.host.paths import root_of
else:
    import os as fs

CLOCK_TICK_NS = 10_000_000  # file times lag the clock by up to this
# With a descriptor's number after it, this begins a path from that folder. No resolved or
# normalised path has the dot, so only Cerco's own code can have spelt it.
BY_DESCRIPTOR = "/proc/self/./fd/"
_PATH_ONLY = getattr(fs, "O_PATH", os.O_RDONLY)


class Descriptor:
    """Closes a file descriptor at the end of a `with` block."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __enter__(self) -> int:
        return self.fd

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)


def split_descriptor(path: str) -> tuple[int, str]:
    """The descriptor with which a path in `BY_DESCRIPTOR` begins, and the rest."""
    number, _, rest = path.removeprefix(BY_DESCRIPTOR).partition("/")
    return int(number), rest


def open_folder(path: str, *, create: bool = False, root: int | None = None) -> Descriptor:
    """A handle for `dir_fd` arguments, reached without following any link."""
    flags = _PATH_ONLY | fs.O_DIRECTORY | fs.O_NOFOLLOW
    top = "/"
    if sys.platform == "win32" and root is None:
        top, path = root_of(path), path.removeprefix(root_of(path))
    elif root is None and path.startswith(BY_DESCRIPTOR):
        root, path = split_descriptor(path)
    fd = fs.open(top, flags) if root is None else os.dup(root)
    for name in filter(None, path.split("/")):
        with Descriptor(fd) as above:
            try:
                fd = fs.open(name, flags, dir_fd=above)
            except FileNotFoundError:
                if not create:
                    raise
                try:  # noqa: SIM105  (the init does without contextlib)
                    fs.mkdir(name, dir_fd=above)
                except FileExistsError:
                    pass  # another sandbox is starting too
                fd = fs.open(name, flags, dir_fd=above)
    return Descriptor(fd)


def open_regular(path: str, *, dir_fd: int | None = None) -> Descriptor:
    """Open a file for reading. With `dir_fd`, a link is refused; a FIFO always is."""
    flags = os.O_RDONLY | fs.O_NONBLOCK | fs.O_NOCTTY | (0 if dir_fd is None else fs.O_NOFOLLOW)
    fd = fs.open(path, flags, dir_fd=dir_fd)
    if not stat.S_ISREG(fs.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EINVAL, "Not a regular file", path)
    return Descriptor(fd)


def read_small(path: str, limit: int, *, dir_fd: int | None = None) -> bytes:
    """A regular file's content; EFBIG if there is more than `limit`."""
    chunks, size = [], 0
    with open_regular(path, dir_fd=dir_fd) as fd:
        while chunk := os.read(fd, 1 << 16):
            chunks.append(chunk)
            size += len(chunk)
            if size > limit:
                raise OSError(errno.EFBIG, "File too large", path)
    return b"".join(chunks)


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:
            if sys.platform == "linux":
                poll = select.poll()
                poll.register(fd, select.POLLOUT)
                poll.poll()
            else:
                select.select([], [fd], [])


def draft_name() -> str:
    """A name for something that is about to be renamed into its place."""
    return f".cerco-{os.urandom(6).hex()}"


class Draft:
    """An atomic write: a new file that replaces `path` at the end of a `with` block.

    The block writes to the descriptor. If it raises, the draft is removed and `path` stays as it
    was. A link at `path` is replaced, not followed. The draft lies beside `path`, unless `at` names
    another place on the same file system. With `syncs` a power cut cannot tear the file either.
    """

    def __init__(
        self,
        path: str,
        *,
        dir_fd: int | None = None,
        at: str = "",
        mode: int = 0o600,
        syncs: bool = False,
    ) -> None:
        self._path, self._folder, self._syncs = path, dir_fd, syncs
        # On Windows this takes the system's form of a path as well as Cerco's.
        self._draft = at or path.removesuffix(os.path.basename(path)) + draft_name()
        self._fd = fs.open(self._draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=dir_fd)
        self.is_wanted = True  # the block may clear this, to have the draft removed after all

    def __enter__(self) -> int:
        return self._fd

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        is_in_place = False
        try:
            # It is closed first, because a running sandbox's guard takes a file that is closed
            # under its new name for one that a command has written to.
            with Descriptor(self._fd):
                if self._syncs and not error:
                    os.fsync(self._fd)
            if self.is_wanted and not error:
                fs.rename(self._draft, self._path, src_dir_fd=self._folder, dst_dir_fd=self._folder)
                is_in_place = True
        finally:
            if not is_in_place:
                self._remove()

    def _remove(self) -> None:
        try:
            fs.unlink(self._draft, dir_fd=self._folder)
        except FileNotFoundError:
            return  # Ctrl-C came just after the rename, and must not be hidden by this error


def replace_file(name: str, data: bytes, *, dir_fd: int | None = None, mode: int = 0o600) -> None:
    """Give a file this content and exactly this mode, in one step.

    Without `dir_fd`, `name` is a resolved path.
    """
    if dir_fd is None:
        above, _, name = name.rpartition("/")
        with open_folder(above or "/") as folder:
            replace_file(name, data, dir_fd=folder, mode=mode)
        return
    with Draft(name, dir_fd=dir_fd) as fd:
        write_all(fd, data)
        fs.fchmod(fd, mode)


def unlock(folder: int) -> None:
    """Give its owner full access to a folder that was made unreadable or read-only."""
    mode = stat.S_IMODE(fs.fstat(folder).st_mode)
    if mode & 0o700 != 0o700:
        # `fchmod` refuses a descriptor opened with O_PATH.
        fs.chmod(f"/proc/self/fd/{folder}" if sys.platform == "linux" else folder, mode | 0o700)


def remove_tree(name: str, *, dir_fd: int | None = None) -> None:
    """Delete a file or folder, whatever its depth and permissions, following no link."""
    flags = _PATH_ONLY | fs.O_DIRECTORY | fs.O_NOFOLLOW
    try:
        if sys.platform == "darwin" and _unlink(name, dir_fd):
            return
        top = fs.open(name, flags, dir_fd=dir_fd)
    except FileNotFoundError:
        return
    except NotADirectoryError:
        fs.unlink(name, dir_fd=dir_fd)
        return
    with Descriptor(top):
        unlock(top)
        pending = list_folder(top)
        while pending:
            child = pending.pop()
            if not _unlink(child, top):
                with Descriptor(fs.open(child, flags, dir_fd=top)) as folder:
                    pending += _empty(folder, top, levels=4)
                fs.rmdir(child, dir_fd=top)
    fs.rmdir(name, dir_fd=dir_fd)


def _unlink(name: str, folder: int | None) -> bool:
    """False for a folder, which can then be opened."""
    try:
        fs.unlink(name, dir_fd=folder)
    except IsADirectoryError:
        return False
    except PermissionError:
        # That is what macOS says of a folder. It has no O_PATH, so opening one takes permission.
        if sys.platform != "darwin" or not stat.S_ISDIR(fs.lstat(name, dir_fd=folder).st_mode):
            raise
        fs.chmod(name, 0o700, dir_fd=folder, follow_symlinks=False)
        return False
    return True


def _empty(folder: int, top: int, levels: int) -> list[str]:
    """Empty `folder`. What lies over `levels` deep is moved up to `top` and its new names are
    returned, so that depth costs no descriptors."""
    unlock(folder)
    moved = []
    for name in list_folder(folder):
        if _unlink(name, folder):
            continue
        with open_folder(name, root=folder) as inner:
            if levels:
                moved += _empty(inner, top, levels - 1)
                fs.rmdir(name, dir_fd=folder)
            else:
                unlock(inner)  # moving a folder rewrites its ".."
                moved.append(os.urandom(8).hex())
                fs.rename(name, moved[-1], src_dir_fd=folder, dst_dir_fd=top)
    return moved


def list_folder(folder: int) -> list[str]:
    with Descriptor(fs.open(".", os.O_RDONLY | fs.O_DIRECTORY, dir_fd=folder)) as readable:
        return fs.listdir(readable)
