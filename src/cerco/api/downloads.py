"""Saving a tree that came out of a sandbox. Any name or link in it may be a trap for the host."""

import errno
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import IO

from cerco.api import file_worker
from cerco.core.host.files import Draft, write_all

_NOT_IN_A_NAME = frozenset("\0\\:" if sys.platform == "win32" else "\0")


def save_tree(source: IO[bytes], top: str, most: int) -> list[str]:
    """Returns the names that were left out. `most` bounds the bytes of all files, unless -1."""
    folders: set[str] = set()
    links: list[tuple[str, str]] = []
    left_out: list[str] = []
    room = most

    def counted(chunks: Iterable[bytes]) -> Iterator[bytes]:
        nonlocal room
        for chunk in chunks:
            room -= len(chunk)
            if most >= 0 and room < 0:
                raise OSError(errno.EFBIG, f"Over max_size, which is {most} bytes", top)
            yield chunk

    for name, mode, _, _, target in file_worker.records(source):
        folder, _, last = name.rpartition("/")
        if name and (folder not in folders or name[0] == "/" or not _is_plain(last)):
            raise OSError(errno.EINVAL, "The sandbox sent a name that cannot be saved", name)
        path = os.path.join(top, name) if name else top
        if not name:
            os.makedirs(os.path.dirname(top) or ".", exist_ok=True)
        if stat.S_ISDIR(mode):
            if name and os.path.islink(path):
                os.unlink(path)
            os.makedirs(path, mode & 0o755 | 0o700, exist_ok=True)
            folders.add(name)
        elif stat.S_ISREG(mode):
            _save_file(path, counted(file_worker.unframed(source)), mode & 0o755 | 0o600)
        elif stat.S_ISLNK(mode) and name and _stays_within(name, target):
            links.append((path, target))
        else:
            left_out.append(name)
    # Links come last, so that nothing is written through one.
    for path, target in links:
        if os.path.lexists(path):
            os.unlink(path)
        os.symlink(target, path)
    return left_out


def _is_plain(name: str) -> bool:
    # Windows drops the dots and spaces that end a name.
    bare = name.rstrip(". ") if sys.platform == "win32" else name
    return bare not in ("", ".", "..") and _NOT_IN_A_NAME.isdisjoint(name)


def _stays_within(name: str, target: str) -> bool:
    """It may climb only at its start: a later `..` would count from wherever another link led."""
    if not target or target.startswith("/") or sys.platform == "win32":
        return False
    parts = [part for part in target.split("/") if part not in ("", ".")]
    climbs = next((at for at, part in enumerate(parts) if part != ".."), len(parts))
    return climbs <= name.count("/") and all(map(_is_plain, parts[climbs:]))


def _save_file(path: str, content: Iterable[bytes], mode: int) -> None:
    with Draft(path, mode=mode) as fd:
        for chunk in content:
            write_all(fd, chunk)
