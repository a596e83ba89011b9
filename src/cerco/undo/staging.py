"""The folders in which new versions wait, and old ones are kept until a change is complete.

Each lies in the nearest folder that outlasts the change, so that a rename never has to cross
from one file system to another.
"""

import contextlib
import os
import stat
import sys
from collections.abc import Sequence

from cerco.core.host import fs
from cerco.core.host.files import Descriptor, remove_tree
from cerco.undo import attributes
from cerco.undo.cursor import TreeCursor
from cerco.undo.entries import Edit, Entry, folder_of, is_folder
from cerco.undo.objects import Objects
from cerco.undo.progress import ProgressBar


def new_name(number: int) -> bytes:
    return b"%d" % number


def old_name(number: int) -> bytes:
    return b"%d.old" % number


class Staging:
    def __init__(self, cursor: TreeCursor, edits: Sequence[Edit], run_id: str) -> None:
        self._cursor, self._edits, self._name = cursor, edits, f".cerco-{run_id}"
        self._homes: list[bytes] = []
        passing: dict[bytes, bytes] = {}
        for edit in edits:
            above = folder_of(edit.path)
            self._homes.append(passing.get(above, above))
            if edit.makes_folder or edit.removes_folder:
                passing[edit.path] = self._homes[-1]
        self._open: tuple[bytes, int] | None = None

    def close(self) -> None:
        if self._open:
            os.close(self._open[1])
            self._open = None

    def folder(self, number: int, *, create: bool = False) -> int:
        """Opens this edit's staging folder, which stays open until the next call."""
        home = self._homes[number]
        if self._open is None or self._open[0] != home:
            self.close()
            above = self._cursor.go(home, writing=create)
            is_new = False
            if create:
                with contextlib.suppress(FileExistsError):
                    fs.mkdir(self._name, 0o700, dir_fd=above)
                    is_new = True
            flags = os.O_RDONLY | fs.O_DIRECTORY | fs.O_NOFOLLOW
            self._open = home, fs.open(self._name, flags, dir_fd=above)
            if is_new and attributes.read(self._open[1]):
                # An inherited ACL may close it to its owner, and would pass to all that is staged.
                attributes.write(self._open[1], b"")
                fs.fchmod(self._open[1], 0o700)
        return self._open[1]

    def fill(self, objects: Objects, progress: ProgressBar) -> None:
        first_names: dict[Entry, int] = {}
        for number, (_, before, after, _) in enumerate(self._edits):
            progress.advance()
            if is_folder(before) and is_folder(after):
                continue
            folder = self.folder(number, create=True)
            if after is None:
                continue
            first = first_names.setdefault(after, number) if after.inode else number
            if first == number:
                _create(folder, new_name(number), after, objects, progress)
            elif not self._link(first, number):
                _create(self.folder(number), new_name(number), after, objects, progress)

    def _link(self, first: int, number: int) -> bool:
        if sys.platform == "win32":
            return False
        with Descriptor(os.dup(self.folder(first))) as source, contextlib.suppress(OSError):
            folders = {"src_dir_fd": source, "dst_dir_fd": self.folder(number)}
            fs.link(new_name(first), new_name(number), **folders, follow_symlinks=False)
            return True
        return False

    def clear(self) -> None:
        self.close()
        for home in dict.fromkeys(self._homes):
            if self._cursor.look((home + b"/" + self._name.encode()).lstrip(b"/")):
                remove_tree(self._name, dir_fd=self._cursor.go(home, writing=True))


def _create(
    folder: int, name: bytes, entry: Entry, objects: Objects, progress: ProgressBar
) -> None:
    times = (entry.mtime, entry.mtime)
    if stat.S_ISREG(entry.mode):
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with Descriptor(fs.open(name, flags, 0o600, dir_fd=folder)) as fd:
            objects.copy_to(entry, fd, progress.add_bytes)
            mode = _give(folder, name, entry)
            fs.fchmod(fd, mode & ~attributes.write(fd, entry.attributes or b""))
            fs.utime(fd, ns=times)
    elif stat.S_ISLNK(entry.mode):
        if sys.platform == "win32":
            fs.make_link(objects.get(entry.digest), name, entry.mode, dir_fd=folder)
        else:
            os.symlink(objects.get(entry.digest), name, dir_fd=folder)
        _give(folder, name, entry)
        fs.utime(name, ns=times, dir_fd=folder, follow_symlinks=False)
    elif stat.S_ISDIR(entry.mode):
        fs.mkdir(name, 0o700, dir_fd=folder)  # its mode and attributes wait until it is filled
        _give(folder, name, entry)
    elif sys.platform != "win32":  # which has no other kind
        os.mknod(name, stat.S_IFMT(entry.mode) | 0o600, dir_fd=folder)
        mode = _give(folder, name, entry)
        mode &= ~attributes.write(attributes.in_folder(folder, name), entry.attributes or b"")
        fs.chmod(name, mode, dir_fd=folder, follow_symlinks=False)


def _give(folder: int, name: bytes, entry: Entry) -> int:
    """Hand it to its recorded owner and group, as far as allowed. Returns the mode for it."""
    if sys.platform == "win32":
        return stat.S_IMODE(entry.mode)
    status, mode = fs.lstat(name, dir_fd=folder), stat.S_IMODE(entry.mode)
    for is_right, ids, bits in (
        (status.st_gid == entry.gid, (-1, entry.gid), only_for_its_group(mode)),
        (status.st_uid == entry.uid, (entry.uid, -1), stat.S_ISUID),
    ):
        try:
            if not is_right:
                fs.chown(name, *ids, dir_fd=folder, follow_symlinks=False)
        except OSError:
            mode &= ~bits  # they would be given to somebody who never had them
    return mode


def only_for_its_group(mode: int) -> int:
    """The bits of a mode that grant the group more than everybody has."""
    return mode & (stat.S_ISGID | stat.S_IRWXG & ~(mode << 3))
