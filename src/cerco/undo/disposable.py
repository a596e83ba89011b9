"""What a disposable sandbox has changed in its workspace, as git would see it.

That is the files and links that differ from the host's, without `.git` and without those that are
ignored and untracked. They are read from the overlay's upper folder, so the time goes by the
changes and not by the workspace. All is then kept in memory, and so outlasts the sandbox.
"""

import contextlib
import os
import stat
import sys
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple, NoReturn

from cerco.core.host.files import Descriptor, open_folder, read_small
from cerco.core.host.recursion import run_nested
from cerco.core.policy.rules import RuleTable
from cerco.errors import ChangesError
from cerco.undo import gitignore, system
from cerco.undo.blocks import digest_of
from cerco.undo.change import Change, change_of
from cerco.undo.entries import Edit, Entry, folder_of, folders_above, is_link, joined
from cerco.undo.errors import explain, shown
from cerco.undo.git_index import LARGEST_INDEX, paths_in
from cerco.undo.handles import Changes, Conflicts, Path
from cerco.undo.patch import differs_for_git, is_for_git, patch_of_edit, patch_of_rename

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_MOST_BYTES = 1 << 30  # of the changed files, before and after
_LARGEST_IGNORE_FILE = 1 << 20

# Opens an O_PATH descriptor's file for reading, with these rights for its owner meanwhile.
Opener = Callable[[int, int], contextlib.AbstractContextManager[int]]


class Folders(NamedTuple):
    upper: str
    lower: str
    rules: RuleTable  # what these hide must be in no patch
    git_folder: str | None  # the host's, for what is tracked
    excludes: bytes  # the patterns that apply besides those in .gitignore files


class _Contents(dict[bytes, bytes]):
    def chunks(self, entry: Entry) -> Iterator[bytes]:
        yield self[entry.digest]


class DisposableChanges(Changes):
    def __init__(self, run: str, edits: list[Edit], contents: _Contents) -> None:
        self.run, self.remarks = run, ()
        self._found, self._contents = edits, contents

    def __len__(self) -> int:
        return len(self._found)

    def __iter__(self) -> Iterator[Change]:
        return (change_of(e, self._contents.__getitem__, protected=False) for e in self._found)

    def patch(self) -> bytes:
        gone: dict[Entry, list[bytes]] = {}
        for path, before, after, _ in reversed(self._found):
            if before and before.size and not after:
                gone.setdefault(before, []).append(path)
        moved = {}
        for path, before, after, _ in self._found:
            if after and not before and gone.get(after):
                moved[path] = gone[after].pop()
        lines, old_names = [], set(moved.values())
        for edit in self._found:
            if edit.path in moved:
                lines.append(patch_of_rename(moved[edit.path], edit.path))
            elif edit.path not in old_names:
                lines += patch_of_edit(edit, self._contents)
        return b"".join(lines)

    def apply(self, *paths: Path, conflicts: Conflicts = "stop") -> NoReturn:
        raise ChangesError(
            "a disposable sandbox changes nothing on the host. Give `patch()` to `git apply`."
        )

    def undo(self, *paths: Path, conflicts: Conflicts = "stop") -> NoReturn:
        self.discard()

    def discard(self, *paths: Path) -> NoReturn:
        raise ChangesError(
            "a disposable sandbox's changes go when it closes. To return to an earlier state, "
            "keep a `fork()` of it."
        )


def read_changes(run: str, folders: Folders | None, opened_up: Opener) -> DisposableChanges:
    """Without `folders` the workspace is read-only."""
    if folders is None:
        return DisposableChanges(run, [], _Contents())
    reader = _Reader(folders, opened_up)
    try:
        reader.read()
    except OSError as error:
        raise ChangesError(f"cannot read the changes {explain(error)}, and try again.") from None
    return DisposableChanges(run, sorted(reader.edits, key=lambda e: e.path), reader.contents)


class _Side(NamedTuple):
    """One name, in the upper folder or in the host's."""

    fd: int
    status: os.stat_result


class _Reader:
    def __init__(self, folders: Folders, opened_up: Opener) -> None:
        self._folders, self._opened_up = folders, opened_up
        self.edits: list[Edit] = []
        self.contents, self._room = _Contents(), _MOST_BYTES
        self._tracked: set[bytes] | None = None
        # Each folder's reading is a generator, so that depth costs no recursion.
        self._pending: list[Generator[None, None, None]] = []

    def read(self) -> None:
        patterns = gitignore.parse(self._folders.excludes, 0)
        with open_folder(self._folders.upper) as upper, open_folder(self._folders.lower) as lower:
            self._pending.append(self._read_folder(b"", upper, lower, False, patterns))
            run_nested(self._pending)

    def _read_folder(
        self,
        path: bytes,
        upper: int | None,
        lower: int | None,
        replaces: bool,  # whether what only the host has is gone
        patterns: list[gitignore.Pattern] | None,  # None within an ignored folder
    ) -> Generator[None, None, None]:
        with contextlib.ExitStack() as held:
            names: set[bytes] = set()
            if upper is not None:
                upper = held.enter_context(self._opened_up(upper, stat.S_IRUSR | stat.S_IXUSR))
                names.update(map(os.fsencode, os.listdir(upper)))
            replaces = replaces or upper is None or system.is_opaque(upper)
            is_own = b".gitignore" in names
            if replaces and lower is not None:
                with contextlib.suppress(PermissionError):
                    names.update(os.listdir(b"/proc/self/fd/%d" % lower))
            # The host's patterns also hold for a folder that has gone, as for what was in it.
            has_hosts = (upper is None or not replaces) and self._is_shown(path, b".gitignore")
            if patterns is not None and (is_own or has_hosts):
                text = _text_in(upper if is_own else lower, ".gitignore")
                patterns = [*patterns, *gitignore.parse(text, path.count(b"/") + bool(path))]
            for name in (each for each in names if self._is_shown(path, each)):
                with _side(upper, name) as after, _side(lower, name) as before:
                    yield from self._read_entry(
                        joined(path, name), before, after, replaces, patterns
                    )

    def _read_entry(
        self,
        path: bytes,
        before: _Side | None,
        after: _Side | None,
        replaces: bool,
        patterns: list[gitignore.Pattern] | None,
    ) -> Generator[None, None, None]:
        def is_ignored(*, is_folder: bool) -> bool:
            return patterns is None or gitignore.is_ignored(patterns, path, is_folder=is_folder)

        files = [s if s and Entry(s.status.st_mode).has_content else None for s in (before, after)]
        if any(files) and (not is_ignored(is_folder=False) or self._is_tracked(path)):
            self._compare(path, *files)
        lower, upper = (
            s.fd if s and stat.S_ISDIR(s.status.st_mode) else None for s in (before, after)
        )
        if lower is not None or upper is not None:
            inner = None if is_ignored(is_folder=True) else patterns
            if inner is not None or self._is_tracked(path):
                self._pending.append(self._read_folder(path, upper, lower, replaces, inner))
                yield

    def _is_shown(self, folder: bytes, name: bytes) -> bool:
        path = joined(folder, name)
        rule = self._folders.rules.governing(f"{self._folders.lower}/{os.fsdecode(path)}")
        return is_for_git(path, is_link=False) and rule.is_readable

    def _is_tracked(self, path: bytes) -> bool:
        """Tells whether the host's index or the sandbox's lists this path, or something in it."""
        if self._tracked is None:
            self._tracked = set()
            for folder in filter(None, (self._folders.git_folder, f"{self._folders.upper}/.git")):
                with contextlib.suppress(OSError), open_folder(folder) as fd:
                    index = read_small("index", LARGEST_INDEX, dir_fd=fd)
                    self._tracked.update(paths_in(index) or ())
            parents = {folder_of(each) for each in self._tracked}
            self._tracked |= parents.union(*map(folders_above, parents))
        return path in self._tracked

    def _compare(self, path: bytes, before: _Side | None, after: _Side | None) -> None:
        if sum(side.status.st_size for side in (before, after) if side) > self._room:
            raise ChangesError(
                f"the changed files, with {shown(path)}, hold more than 1 GiB. Remove the large "
                "ones in the sandbox, or name them in its .gitignore."
            )
        try:
            old = before and self._content(before, is_hosts=True)
        except PermissionError:
            return  # the sandbox could not read it either
        new = after and self._content(after, is_hosts=False)
        edit = Edit(path, old and old[0], new and new[0])
        has_link = is_link(edit.before) or is_link(edit.after)
        if differs_for_git(edit) and is_for_git(path, is_link=has_link):
            self.edits.append(edit)
            for entry, content in filter(None, (old, new)):
                self.contents[entry.digest] = content
                self._room -= len(content)

    def _content(self, side: _Side, *, is_hosts: bool) -> tuple[Entry, bytes]:
        if stat.S_ISLNK(side.status.st_mode):
            content = os.readlink(b"", dir_fd=side.fd)
        else:
            with self._opened_up(side.fd, 0 if is_hosts else stat.S_IRUSR) as fd:
                content = os.pread(fd, side.status.st_size, 0)
        return Entry(side.status.st_mode, len(content), digest_of(content)), content


@contextlib.contextmanager
def _side(folder: int | None, name: bytes) -> Iterator[_Side | None]:
    fd = None
    if folder is not None:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    if fd is None:
        yield None
    else:
        with Descriptor(fd):
            yield _Side(fd, os.fstat(fd))


def _text_in(folder: int | None, name: str) -> bytes:
    try:
        return b"" if folder is None else read_small(name, _LARGEST_IGNORE_FILE, dir_fd=folder)
    except OSError:
        return b""
