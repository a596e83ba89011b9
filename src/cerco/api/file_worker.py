"""Works on files from inside a sandbox, so that the kernel decides as it does for any command.

On Linux a fork of the init runs it, in a root that may hold no Python. So it imports only what is
built or frozen into the interpreter. Elsewhere it runs as `python -I -S`.

    read PATH OFFSET COUNT    prints the file's size, a newline and the bytes; COUNT -1 is all
    write PATH SIZE           takes the content from stdin, in frames if SIZE is -1
    stat PATH FOLLOW          prints a record
    list PATH                 prints a record for each entry
    realpath PATH, mkdir PATH, remove PATH RECURSIVE, rename PATH TO
    send PATH, receive PATH   a tree, on stdout or from stdin

A frame is a size, a newline and that many bytes. An empty frame ends the content, so a sender that
gives up cannot be taken for one that has finished. A record is a line of numbers, a name and a
link's target. A tree is records, each file's followed by its frames, and then `END_OF_TREE`.

A failure prints the error's number and words to stderr.
"""

import errno
import os
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import IO

FAILED = 3
CHUNK = 1 << 18
END_OF_TREE = b".\n"
_LONGEST_LINE, _LONGEST_NAME = 100, 1 << 15
_BINARY = getattr(os, "O_BINARY", 0)
# A FIFO must not make the call wait, nor a terminal become the process's own.
_CAREFULLY = getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOCTTY", 0) | _BINARY
# A file can be granted without its folder, or be a mount point.
_CANNOT_REPLACE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)

# The name, st_mode, the size, the time of the last change in nanoseconds, and a link's target.
Record = tuple[str, int, int, int, str]


def error_for(number: int, words: str = "") -> OSError:
    return OSError(number, words or os.strerror(number))


def _cut_short() -> OSError:
    return error_for(errno.EIO, "The content did not arrive whole")


def _exactly(source: "IO[bytes]", size: int) -> "Iterator[bytes]":
    while size:
        if not (chunk := source.read(min(size, CHUNK))):
            raise _cut_short()
        size -= len(chunk)
        yield chunk


def _numbers(line: bytes, count: int) -> list[int]:
    words = line.split()
    is_whole = line.endswith(b"\n") and len(words) == count
    if not is_whole or not all(word.isdigit() for word in words):
        raise _cut_short()
    return [int(word) for word in words]


def framed(chunks: "Iterable[bytes]") -> "Iterator[bytes]":
    for chunk in chunks:
        if chunk:
            yield b"%d\n%s" % (len(chunk), chunk)
    yield b"0\n"


def unframed(source: "IO[bytes]") -> "Iterator[bytes]":
    while size := _numbers(source.readline(_LONGEST_LINE), 1)[0]:
        yield from _exactly(source, size)


def _record(path: str, name: str, status: os.stat_result) -> bytes:
    target = os.fsencode(os.readlink(path)) if stat.S_ISLNK(status.st_mode) else b""
    encoded = os.fsencode(name)
    numbers = (status.st_mode, status.st_size, max(0, status.st_mtime_ns), len(encoded))
    return b"%d %d %d %d %d\n%s%s" % (*numbers, len(target), encoded, target)


def records(source: "IO[bytes]") -> "Iterator[Record]":
    """Up to `END_OF_TREE`. The host also reads these, so nothing in them is taken on trust."""
    while (line := source.readline(_LONGEST_LINE)) != END_OF_TREE:
        mode, size, modified, *lengths = _numbers(line, 5)
        if max(lengths) > _LONGEST_NAME or mode > 0o177777:
            raise _cut_short()
        name, target = (os.fsdecode(b"".join(_exactly(source, each))) for each in lengths)
        yield name, mode, size, modified, target


def _open_regular(path: str, access: int) -> int:
    _require_regular(os.stat(path))  # opening a device can act on it
    fd = os.open(path, access | _CAREFULLY)
    _require_regular(status := os.fstat(fd))
    if sys.platform == "linux" and not status.st_size:
        # This process is a fork of the init, and so has earlier commands' arguments and variables.
        opened = os.path.realpath(f"/proc/self/fd/{fd}")
        if opened.startswith("/proc/") and opened.endswith("/mem"):
            raise error_for(errno.EACCES)
    return fd


def _require_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise error_for(errno.EISDIR)
    if not stat.S_ISREG(status.st_mode):
        raise error_for(errno.EINVAL, "Not a regular file")


def _chunks_of(fd: int, count: int = -1) -> "Iterator[bytes]":
    while count and (chunk := os.read(fd, CHUNK if count < 0 else min(count, CHUNK))):
        count -= len(chunk)
        yield chunk


def _read(path: str, offset: int, count: int) -> "Iterator[bytes]":
    fd = _open_regular(path, os.O_RDONLY)
    size = os.fstat(fd).st_size
    if offset:
        os.lseek(fd, offset if offset > 0 else max(0, size + offset), os.SEEK_SET)
    yield b"%d\n" % size
    yield from _chunks_of(fd, count)


def _write(path: str, content: "Iterable[bytes]", mode: int | None = None) -> str:
    """Returns the real path. Without a `mode`, a file keeps the one that it has."""
    if os.path.basename(path) in ("", ".", ".."):
        raise error_for(errno.EISDIR)
    real = os.path.realpath(path)
    try:
        # Opened first, so that a file that may not be written is not replaced either.
        existing = _open_regular(path, os.O_WRONLY)
    except FileNotFoundError:
        _create(real, content, mode)
        return real
    old = os.fstat(existing)
    os.close(existing)  # Windows replaces no file that is open
    _replace(real, content, old.st_mode if mode is None else mode, old)
    return real


def _create(path: str, content: "Iterable[bytes]", mode: int | None) -> None:
    missing, folder = [], os.path.dirname(path)
    while not os.path.lexists(folder):
        missing.append(folder)
        folder = os.path.dirname(folder)
    try:
        if missing:
            os.makedirs(missing[0], exist_ok=True)
        _replace(path, content, mode, None)
    except OSError:
        for folder in missing:
            if os.path.isdir(folder) and not os.listdir(folder):
                os.rmdir(folder)
        raise


def _new_draft(beside: str, mode: int) -> tuple[str, int]:
    draft = os.path.join(os.path.dirname(beside), f".cerco-{os.urandom(6).hex()}")
    return draft, os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY, mode)


def _replace(
    path: str, content: "Iterable[bytes]", mode: int | None, old: os.stat_result | None
) -> None:
    try:
        draft, fd = _new_draft(path, 0o666 if mode is None else 0o600)
    except OSError as error:
        if old is None or error.errno not in _CANNOT_REPLACE:
            raise
        _overwrite(path, b"".join(content))
        return
    try:
        with open(fd, "wb") as file:
            file.writelines(content)
            is_alike = old is None or _give_owner(fd, old)
            if mode is not None and sys.platform != "win32":
                os.fchmod(fd, mode & 0o777)
        try:
            if is_alike:
                os.replace(draft, path)
                return
        except OSError as error:
            if old is None or error.errno not in _CANNOT_REPLACE:
                raise
        with open(draft, "rb") as written:
            _overwrite(path, written.read())
    finally:
        if os.path.lexists(draft):
            os.unlink(draft)


def _give_owner(fd: int, old: os.stat_result) -> bool:
    """False if the file is another user's, who would lose it if it were replaced."""
    new = os.fstat(fd)
    try:
        if sys.platform != "win32" and (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
            os.fchown(fd, old.st_uid, old.st_gid)
    except OSError as error:
        # Most user namespaces know only one user and group, and answer EINVAL for any other.
        return error.errno == errno.EINVAL or new.st_uid == old.st_uid
    return True


def _overwrite(path: str, content: bytes) -> None:
    """What makes the file longer goes first, so that a full disk leaves the old content whole."""
    fd = _open_regular(path, os.O_WRONLY)
    size = os.fstat(fd).st_size
    try:
        _write_at(fd, size, content[size:])
    except OSError:
        os.ftruncate(fd, size)
        raise
    _write_at(fd, 0, content[:size])
    os.ftruncate(fd, len(content))
    os.close(fd)


def _write_at(fd: int, offset: int, data: bytes) -> None:
    os.lseek(fd, offset, os.SEEK_SET)
    while data:
        data = data[os.write(fd, data) :]


def _list(path: str) -> "Iterator[bytes]":
    for name in sorted(os.listdir(path)):
        entry = os.path.join(path, name)
        try:
            yield _record(entry, name, os.lstat(entry))
        except FileNotFoundError:
            continue  # it was removed meanwhile
    yield END_OF_TREE


def _walk(top: str, status: os.stat_result) -> "Iterator[tuple[str, str, os.stat_result]]":
    """Each path, with its name beneath `top`. A folder comes before what it holds."""
    waiting = [(top, "", status)]
    while waiting:
        yield (found := waiting.pop())
        path, name, status = found
        if stat.S_ISDIR(status.st_mode):
            for each in sorted(os.listdir(path), reverse=True):
                entry = os.path.join(path, each)
                waiting.append((entry, f"{name}/{each}" if name else each, os.lstat(entry)))


def _remove(path: str, *, is_recursive: bool) -> None:
    """A link is removed itself, even if it is written with a slash after it."""
    path = path.rstrip("/")
    if os.path.basename(path) in ("", ".", ".."):
        raise error_for(errno.EINVAL, "Name the folder itself, from outside it")
    status = os.lstat(path)
    if stat.S_ISDIR(status.st_mode):
        real = os.path.join(os.path.realpath(path), "")
        if os.path.join(os.getcwd(), "").startswith(real):
            raise error_for(errno.EINVAL, "The workspace itself cannot be removed")
    found = list(_walk(path, status)) if is_recursive else [(path, "", status)]
    for each, _, status in reversed(found):
        os.rmdir(each) if stat.S_ISDIR(status.st_mode) else os.unlink(each)


def tree_of(top: str) -> "Iterator[bytes]":
    """Only a link at the top is followed."""
    if not stat.S_ISDIR((status := os.stat(top)).st_mode):
        _require_regular(status)
    for path, name, each in _walk(top, status):
        if not stat.S_ISREG(each.st_mode):
            yield _record(path, name, each)
            continue
        fd = _open_regular(path, os.O_RDONLY)
        try:
            yield _record(path, name, each)
            yield from framed(_chunks_of(fd))
        finally:
            os.close(fd)
    yield END_OF_TREE


def _receive(top: str, source: "IO[bytes]") -> None:
    for name, mode, _, _, target in records(source):
        path = os.path.join(top, name) if name else top
        if name and os.path.islink(path):
            os.unlink(path)
        if stat.S_ISDIR(mode):
            os.makedirs(path, mode & 0o777 | 0o700, exist_ok=True)
        elif stat.S_ISREG(mode):
            _write(path, unframed(source), mode)
        elif stat.S_ISLNK(mode):
            if os.path.lexists(path):
                os.unlink(path)
            os.symlink(target, path)


def _perform(verb: str, path: str, *details: str) -> "Iterable[bytes]":
    """Returns what to print."""
    match verb, details:
        case "read", (offset, count):
            return _read(path, int(offset), int(count))
        case "write", (size,):
            with open(0, "rb", closefd=False) as source:
                content = unframed(source) if size == "-1" else _exactly(source, int(size))
                return [os.fsencode(_write(path, content))]
        case "stat", (follows,):
            status = os.stat(path, follow_symlinks=follows == "1")
            return [_record(path, os.path.basename(os.path.abspath(path)), status), END_OF_TREE]
        case "list", ():
            return _list(path)
        case "realpath", ():
            return [os.fsencode(os.path.realpath(path))]
        case "send", ():
            return tree_of(path)
        case "receive", ():
            with open(0, "rb", closefd=False) as source:
                _receive(path, source)
        case "mkdir", ():
            os.makedirs(path, exist_ok=True)
        case "remove", (is_recursive,):
            _remove(path, is_recursive=is_recursive == "1")
        case "rename", (to,):
            os.replace(path, to)
        case _:
            raise error_for(errno.EINVAL)
    return []


def main(*arguments: str) -> int:
    try:
        with open(1, "wb", closefd=False) as output:
            output.writelines(_perform(*arguments))
    except OSError as error:
        os.write(2, f"{error.errno or 0} {error.strerror}\n".encode())
        return FAILED
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
