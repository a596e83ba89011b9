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
from cerco.undo import system
from cerco.undo.blocks import digest_of
from cerco.undo.change import Change, change_of
from cerco.undo.entries import Edit, Entry, is_file, is_link, joined
from cerco.undo.errors import explain, shown
from cerco.undo.git_rules import LARGEST_IGNORE_FILE, FolderRules, Places, Repositories
from cerco.undo.handles import Changes, Conflicts, Path
from cerco.undo.patch import (
    differs_for_git,
    hash_function_of,
    is_for_git,
    patch_of_edit,
    patch_of_rename,
)

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_MOST_BYTES = 1 << 30  # of the changed files, before and after

# Opens an O_PATH descriptor's file for reading, with these rights for its owner meanwhile.
Opener = Callable[[int, int], contextlib.AbstractContextManager[int]]


class Folders(NamedTuple):
    upper: str
    places: Places
    rules: RuleTable  # what these hide must be in no patch


class _Contents(dict[bytes, bytes]):
    def chunks(self, entry: Entry) -> Iterator[bytes]:
        yield self[entry.digest]


class DisposableChanges(Changes):
    def __init__(
        self, run: str, edits: list[Edit], contents: _Contents, hash_function: str
    ) -> None:
        self.run, self.remarks = run, ()
        self._found, self._contents, self._hash_function = edits, contents, hash_function

    def __len__(self) -> int:
        return len(self._found)

    def __iter__(self) -> Iterator[Change]:
        return (change_of(e, self._contents.__getitem__, protected=False) for e in self._found)

    def patch(self) -> bytes:
        gone: dict[Entry, list[bytes]] = {}
        for path, before, after, _ in reversed(self._found):
            # A rename states no mode, so git would not see that a link makes way for a folder.
            if before and before.size and not after and not is_link(before):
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
                lines += patch_of_edit(edit, self._contents, self._hash_function)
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
        return DisposableChanges(run, [], _Contents(), "sha1")
    reader = _Reader(folders, opened_up)
    try:
        reader.read()
    except OSError as error:
        raise ChangesError(f"cannot read the changes {explain(error)}, and try again.") from None
    edits = sorted(reader.edits, key=lambda e: e.path)
    return DisposableChanges(run, edits, reader.contents, hash_function_of(folders.places.top))


class _Side(NamedTuple):
    """One name, in the upper folder or in the host's."""

    fd: int
    status: os.stat_result


class _Reader:
    def __init__(self, folders: Folders, opened_up: Opener) -> None:
        self._folders, self._opened_up = folders, opened_up
        self.edits: list[Edit] = []
        self.contents, self._room = _Contents(), _MOST_BYTES
        self._workspace, self._repositories = folders.places.workspace, Repositories(folders.places)
        # Each folder's reading is a generator, so that depth costs no recursion.
        self._pending: list[Generator[None, None, None]] = []

    def read(self) -> None:
        git = self._repositories.around_workspace()
        with open_folder(self._folders.upper) as upper, open_folder(self._workspace) as lower:
            self._pending.append(self._read_folder(b"", upper, lower, False, git))
            run_nested(self._pending)

    def _read_folder(
        self,
        path: bytes,
        upper: int | None,
        lower: int | None,
        replaces: bool,  # whether what only the host has is gone
        git: FolderRules,
    ) -> Generator[None, None, None]:
        with contextlib.ExitStack() as held:
            names: set[bytes] = set()
            if upper is not None:
                upper = held.enter_context(self._opened_up(upper, stat.S_IRUSR | stat.S_IXUSR))
                names.update(map(os.fsencode, os.listdir(upper)))
            replaces = replaces or upper is None or system.is_opaque(upper)
            with _side(lower, b".git") as hosts_git:
                if hosts_git or b".git" in names:
                    git = self._repositories.at(path, git, is_on_host=bool(hosts_git))
            on_host = _text_in(lower, ".gitignore") if self._is_shown(path, b".gitignore") else b""
            is_own = replaces or b".gitignore" in names
            git = git.with_patterns(on_host, _text_in(upper, ".gitignore") if is_own else on_host)
            if replaces and lower is not None:
                with contextlib.suppress(PermissionError):
                    names.update(os.listdir(b"/proc/self/fd/%d" % lower))
            for name in (each for each in names if self._is_shown(path, each)):
                with _side(upper, name) as after, _side(lower, name) as before:
                    yield from self._read_entry(joined(path, name), before, after, replaces, git)

    def _read_entry(
        self,
        path: bytes,
        before: _Side | None,
        after: _Side | None,
        replaces: bool,
        git: FolderRules,
    ) -> Generator[None, None, None]:
        name = path.rpartition(b"/")[2]
        old, new = (
            s if s and Entry(s.status.st_mode).has_content else None for s in (before, after)
        )
        if (old or new) and git.counts(name, is_folder=False, is_gone=not new):
            self._compare(path, old, new, has_modes=git.has_modes)
        lower, upper = (
            s.fd if s and stat.S_ISDIR(s.status.st_mode) else None for s in (before, after)
        )
        is_folder = lower is not None or upper is not None
        if is_folder and git.counts(name, is_folder=True, is_gone=upper is None):
            inner = git.of_subfolder(name)
            self._pending.append(self._read_folder(path, upper, lower, replaces, inner))
            yield

    def _is_shown(self, folder: bytes, name: bytes) -> bool:
        path = joined(folder, name)
        rule = self._folders.rules.governing(f"{self._workspace}/{os.fsdecode(path)}")
        return is_for_git(path, is_link=False) and rule.is_readable

    def _compare(
        self, path: bytes, before: _Side | None, after: _Side | None, *, has_modes: bool
    ) -> None:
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
        if not has_modes:
            edit = _without_new_mode(edit)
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


def _without_new_mode(edit: Edit) -> Edit:
    """With core.fileMode off, a file keeps its mode, and a new one is not executable."""
    if edit.after is None or not is_file(edit.after):
        return edit
    mode = edit.before.mode if edit.before and is_file(edit.before) else stat.S_IFREG | 0o644
    return edit._replace(after=edit.after._replace(mode=mode))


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
        return b"" if folder is None else read_small(name, LARGEST_IGNORE_FILE, dir_fd=folder)
    except OSError:
        return b""
