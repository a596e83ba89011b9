"""`box.files`: a sandbox's files, as its commands see them.

Each call is a command that runs `file_worker`. The host never opens a path that the sandbox could
have turned into a link, and trusts nothing that comes back.
"""

import contextlib
import errno
import io
import os
import stat
import subprocess
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Literal

from cerco.api import call, file_commands, file_worker
from cerco.api.call import BYTES, CallOptions, RunOptions, Spawner, Word
from cerco.api.downloads import save_tree
from cerco.api.execution import Execution
from cerco.api.process import Process
from cerco.core.denials import Denial
from cerco.core.host.paths import is_within
from cerco.errors import UsageError

Content = bytes | bytearray | memoryview | str | IO[bytes] | Iterable[bytes]
Kind = Literal["file", "folder", "link", "other"]

# A command can make a file of any size at no cost, by leaving it sparse.
_LARGEST_READ = 1 << 30
_LARGEST_NUMBER = (1 << 63) - 1
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
_Names = list[str]  # within `Files`, `list` is a method


@dataclass(frozen=True, slots=True)
class FileInfo:
    name: str
    kind: Kind
    size: int
    #: The permission bits.
    mode: int
    #: Seconds since 1970.
    modified: float
    #: Of a link, as it is written.
    target: str | None

    @property
    def is_dir(self) -> bool:
        return self.kind == "folder"


class Files:
    """Paths are absolute, or relative to the workspace. A failure raises the usual `OSError`."""

    def __init__(self, sandbox: object, session: Spawner, account: str | int | None = None) -> None:
        self._sandbox = sandbox  # which would be closed if it were collected
        self._session, self._account = session, account

    def as_account(self, account: str | int | None) -> "Files":
        """The same files with another user's rights, in a sandbox that has `accounts`."""
        return Files(self._sandbox, self._session, account)

    def read(self, path: Word, *, offset: int = 0, limit: int | None = None) -> bytes:
        """At most `limit` bytes. A negative `offset` counts from the end."""
        count = _count(offset, limit)
        if limit is not None:
            output = self._run("read", path, offset, count, most=count + file_commands.HEADER_BYTES)
            return output.partition(b"\n")[2]
        # Most files are small, and need neither a stream nor a look at their size.
        size, _, data = self._run("read", path, offset, file_worker.CHUNK).partition(b"\n")
        if len(data) < file_worker.CHUNK:
            return data
        if size.isdigit() and (int(size) - offset if offset >= 0 else -offset) <= _LARGEST_READ:
            data = self.read(path, offset=offset, limit=_LARGEST_READ + 1)
            if len(data) <= _LARGEST_READ:
                return data
        raise OSError(errno.EFBIG, "Over 1 GiB; pass a limit, or use stream", _path(path))

    def stream(
        self, path: Word, *, offset: int = 0, limit: int | None = None
    ) -> Generator[bytes, None, None]:
        """As `read`, in chunks."""
        with self._started("read", path, offset, _count(offset, limit)) as (_, output):
            output.readline(file_commands.HEADER_BYTES)
            yield from _chunks_of(output)

    def write(self, path: Word, content: Content) -> None:
        """Create or replace a file, and the folders that it needs. A failure leaves the old one.

        Text is written as UTF-8. A binary file, or an iterable of bytes, is sent as it is read.
        """
        if isinstance(content, bytes | bytearray | memoryview | str):
            data = BYTES.encode(content)
            self._run("write", path, len(data), input=data)
            return
        if not isinstance(content, Iterable) and not hasattr(content, "read"):
            raise UsageError(_not_content(content))
        chunks = _chunks_of(content) if hasattr(content, "read") else content  # type: ignore[arg-type]
        self._feed("write", path, [-1], file_worker.framed(map(_checked, chunks)))

    def stat(self, path: Word, *, follow_symlinks: bool = True) -> FileInfo:
        return _infos(self._run("stat", path, int(bool(follow_symlinks))))[0]

    def exists(self, path: Word) -> bool:
        """Links are followed. A path that may not be looked at raises `PermissionError`."""
        try:
            self.stat(path)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return False
            raise
        return True

    def list(self, path: Word = ".") -> Sequence[FileInfo]:
        """A folder's entries, by name. Links among them are not followed."""
        return _infos(self._run("list", path))

    def realpath(self, path: Word) -> str:
        """Absolute, with every link followed. It need not exist."""
        return os.fsdecode(self._run("realpath", path))

    def mkdir(self, path: Word) -> None:
        """As `mkdir -p`."""
        self._run("mkdir", path)

    def remove(self, path: Word, *, recursive: bool = False) -> None:
        """A file, a link or an empty folder; with `recursive`, any folder."""
        self._run("remove", path, int(bool(recursive)))

    def rename(self, path: Word, to: Word) -> None:
        """As `os.replace`."""
        self._run("rename", path, _path(to))

    def upload(self, source: Word, path: Word) -> None:
        """Copy a file or folder of the host's to `path`, with its permissions and its links."""
        self._feed("receive", path, [], file_worker.tree_of(_path(source)))

    def download(self, path: Word, destination: Word, *, max_size: int | None = None) -> _Names:
        """Copy a file or folder to `destination` on the host, up to `max_size` bytes in all.

        Returns the names that were left out: links that lead out of the folder, and special files.
        """
        most, to = _count(0, max_size, "max_size"), _path(destination)
        with self._started("send", path) as (_, output):
            return save_tree(output, to, most)

    def _run(
        self,
        verb: str,
        path: Word,
        *details: int | str,
        input: bytes | None = None,
        most: int = _LARGEST_READ,
    ) -> bytes:
        argv = file_commands.command(verb, _path(path), *details)
        options = RunOptions(input=input, max_output=most, account=self._account)
        result = Execution(self._session, argv, False, options).finish()
        _raise_failure(file_commands.failure_of(result), argv)
        if result.denials and verb in ("write", "mkdir", "remove", "rename"):
            self._raise_if_undone(result.denials, argv)
        output: bytes = result.stdout
        return output

    def _feed(self, verb: str, path: Word, details: Sequence[int], chunks: Iterable[bytes]) -> None:
        with self._started(verb, path, *details) as (input, _):
            for chunk in chunks:
                try:
                    input.write(chunk)
                except BrokenPipeError:
                    break  # the worker says why

    @contextlib.contextmanager
    def _started(
        self, verb: str, path: Word, *details: int
    ) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """Yields the worker's stdin and stdout. Closing them ends it, and lets it clear up."""
        argv = file_commands.command(verb, _path(path), *details)
        options = CallOptions(account=self._account)
        started = call.start(self._session, argv, options, [subprocess.PIPE] * 3, wants_pid=True)
        process = Process(self._sandbox, self._session, argv, started, BYTES)
        assert process.stdin and process.stdout and process.stderr

        def raise_workers_failure() -> None:
            stderr = process.communicate()[1]
            failure = file_commands.failure_from(process.wait(), stderr, process.limit_hit)
            if failure and not failure.number:
                call.require_running(self._session)
            _raise_failure(failure, argv)

        try:
            try:
                yield process.stdin, process.stdout
            except OSError as error:
                if verb == "send" and error.errno == errno.EIO and not process.stdout.read(1):
                    raise_workers_failure()  # which is why the tree was cut short
                raise
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()
            raise_workers_failure()
        finally:
            process.__exit__(None)
        if verb in ("write", "receive"):
            self._raise_if_undone(process.denials, argv)

    def _raise_if_undone(self, denials: Sequence[Denial], argv: Sequence[str]) -> None:
        """The guard takes a change to a protected name back, after the worker has succeeded."""
        undone = [each for each in denials if each.is_from_guard and each.blocked]
        if not undone:
            return
        for path in argv[2:4] if argv[1] == "rename" else argv[2:3]:
            real = self.realpath(path)
            for each in undone:
                if is_within(real, each.target) or is_within(each.target, real):
                    raise PermissionError(errno.EACCES, "The name is protected", each.target)


def _raise_failure(failure: file_commands.Failure | None, argv: Sequence[str]) -> None:
    if failure:
        raise OSError(failure.number or errno.EIO, failure.words, argv[2])


def _path(path: Word) -> str:
    if not (name := call.path_of(path, "a path")):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), "")
    return name


def _count(offset: int, limit: int | None, name: str = "limit") -> int:
    if type(offset) is not int or abs(offset) > _LARGEST_NUMBER:
        raise UsageError(f"offset must be a number of bytes, not {offset!r}.")
    if limit is not None and (type(limit) is not int or limit < 0):
        raise UsageError(f"{name} must be a number of bytes, zero or more, not {limit!r}.")
    return -1 if limit is None else limit


def _chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    while chunk := file.read(file_worker.CHUNK):
        yield chunk


def _checked(chunk: object) -> bytes:
    if not isinstance(chunk, bytes | bytearray | memoryview):
        raise UsageError(_not_content(chunk))
    return bytes(chunk)


def _not_content(given: object) -> str:
    return (
        "content must be bytes, text, a binary file or an iterable of bytes, but there is "
        f"{type(given).__name__} in place of bytes. Nothing was written."
    )


def _infos(output: bytes) -> list[FileInfo]:
    infos = []
    for name, mode, size, modified, target in file_worker.records(io.BytesIO(output)):
        kind = _KINDS.get(stat.S_IFMT(mode), "other")
        infos.append(FileInfo(name, kind, size, stat.S_IMODE(mode), modified / 1e9, target or None))
    return infos
