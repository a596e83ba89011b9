"""Works around two system calls that behave differently on overlayfs than on other file systems.

An overlay in a user namespace cannot record that a folder has moved, and answers EXDEV. `mv` then
copies, but `git mv`, `os.rename` and package managers fail. So each rename comes here first. If it
is of such a folder, that is replaced by an equal one which lies wholly in the upper layer. The
call then goes on, and the kernel alone decides it.

Every step of the replacing leaves the same files under the same names, with the same owners and
modes. So it gives nothing away if the caller has altered its arguments, or may not rename that
folder. A process that stands in the folder has to enter it again, though.

A hard link to a file of a lower layer gives that file a new inode, which `git clone` takes for an
attack. It is told that no link can be made, and then copies.
"""

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from threading import RLock

from cerco.core.host.files import Descriptor, draft_name
from cerco.core.host.paths import name_of, parent_of
from cerco.core.linux.copying import copy_attributes, copy_owner, opened_up
from cerco.core.linux.git_command import git_command_of
from cerco.core.linux.init import kernel
from cerco.core.linux.supervisor import LINKING, RENAMING, CallHandler
from cerco.errors import BackendError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


RENAME_EXCHANGE = 2  # linux/fs.h


class OverlayCalls(CallHandler):
    calls = (*RENAMING, *LINKING)

    def __init__(self, mount_points: Sequence[str], *, has_accounts: bool) -> None:
        self._mount_points, self._has_accounts = mount_points, has_accounts
        self.lock = RLock()  # held while files are rearranged
        self._root = -1
        self._overlays: set[int] = set()  # their device numbers

    def use_root(self, root: int) -> None:
        self._root = root
        for path in self._mount_points:
            with contextlib.suppress(OSError), _open_inside(root, path) as layer:
                self._overlays.add(os.fstat(layer).st_dev)

    def link(self, source: str, pid: int) -> None:
        words = git_command_of(pid) if "/objects/" in source else [""]
        if words[0] == "clone" and {"-l", "--local"}.isdisjoint(words):  # those forbid copying
            raise OSError(errno.EXDEV, "an overlay's file")

    def rename(self, source: str, target: str, flags: int, pid: int) -> None:
        for path in (source, target) if flags & RENAME_EXCHANGE else (source,):
            # If this fails, the kernel refuses the call as it would have anyway.
            with contextlib.suppress(OSError, RecursionError, BackendError):
                self._prepare(path)

    def _prepare(self, path: str) -> None:
        if (name := name_of(path)) in ("", ".", ".."):
            return
        with _open_inside(self._root, parent_of(path)) as above:
            is_folder = stat.S_ISDIR(os.lstat(name, dir_fd=above).st_mode)
            if is_folder and os.fstat(above).st_dev in self._overlays:
                with self.lock:
                    self._copy_up_as_its_owner(above, name)

    def _copy_up_as_its_owner(self, above: int, name: str) -> None:
        try:
            _copy_up(above, name)
        except PermissionError:
            # A folder that another account owns is in the upper layer, and most are only there.
            if self._has_accounts and os.lstat(name, dir_fd=above).st_nlink == 1:
                from cerco.core.linux.disposable.accounts import call_as_owner

                call_as_owner(_copy_up, above, name, fds=[above])


def _open_inside(root: int, path: str) -> Descriptor:
    return Descriptor(kernel.open_inside(root, os.fsencode(path)))


def _open_entry(folder: int, name: str) -> Descriptor:
    """It follows no link, and fails for a mount point."""
    flags = os.O_PATH | os.O_CLOEXEC | os.O_NOFOLLOW
    resolve = kernel.RESOLVE_NO_XDEV | kernel.RESOLVE_NO_SYMLINKS
    return Descriptor(kernel.openat2(folder, os.fsencode(name), flags, resolve))


def _copy_up(above: int, name: str) -> None:
    """Bring an entry wholly into the upper layer. Raises OSError if something is mounted in it."""
    with _open_entry(above, name) as entry:
        status = os.fstat(entry)
        times = (status.st_atime_ns, status.st_mtime_ns)
        os.utime(name, ns=times, dir_fd=above, follow_symlinks=False)  # any change copies it up
        # An overlay gives a folder that is merged from several layers a link count of 1.
        if not stat.S_ISDIR(status.st_mode) or os.fstat(entry).st_nlink != 1:
            return
        with opened_up(entry, stat.S_IRWXU) as folder:
            names = os.listdir(folder)
            for each in names:
                _copy_up(folder, each)
            with _new_folder(above) as (draft, new):
                copy_owner(status, draft, above)
                try:
                    _move(names, folder, new)
                    os.rename(draft, name, src_dir_fd=above, dst_dir_fd=above)
                except OSError:
                    _move(os.listdir(new), new, folder)
                    raise
                copy_attributes(folder, new, status)


@contextlib.contextmanager
def _new_folder(above: int) -> Iterator[tuple[str, int]]:
    """It is removed afterwards, unless it has been renamed."""
    name = draft_name()
    os.mkdir(name, 0o700, dir_fd=above)
    try:
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        with Descriptor(os.open(name, flags, dir_fd=above)) as folder:
            yield name, folder
    finally:
        with contextlib.suppress(OSError):
            os.rmdir(name, dir_fd=above)


def _move(names: Sequence[str], source: int, target: int) -> None:
    for name in names:
        try:
            os.rename(name, name, src_dir_fd=source, dst_dir_fd=target)
        except PermissionError:
            # Moving a folder rewrites its "..", which takes the right to write it.
            with _open_entry(source, name) as folder, opened_up(folder, stat.S_IRWXU):
                os.rename(name, name, src_dir_fd=source, dst_dir_fd=target)
