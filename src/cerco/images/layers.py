"""Laying tar files over one another, in memory, by the rules of the OCI image specification.

Nothing is written until the whole tree is known. So no name or link in a layer ever meets the
host's file system, and a file that a later layer removes costs nothing.
"""

import tarfile
from dataclasses import dataclass, field
from typing import NamedTuple

from cerco.core.host.text import quoted
from cerco.images import room

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_MOST_LINKS = 40  # the kernel's MAXSYMLINKS
_LONGEST_PATH = 3000  # which leaves room for the store's own, within PATH_MAX


class LayerError(Exception):
    """Its text says what is wrong, and what to do."""


class ImageFile(NamedTuple):
    """A file, a link or a named pipe. Hard links share one."""

    archive: tarfile.TarFile
    member: tarfile.TarInfo


@dataclass
class ImageFolder:
    mode: int = 0o755
    modified: float = 0
    entries: dict[str, "ImageFolder | ImageFile"] = field(default_factory=dict)


class ImageTree:
    def __init__(self) -> None:
        self.top = ImageFolder()
        self._size = self._count = 0

    def add(self, archive: tarfile.TarFile, *, has_whiteouts: bool = True) -> None:
        """Raises LayerError, or an error of `tarfile`."""
        members = []
        for member in archive:
            self._charge(member.size)
            names = _names_in(member.name)
            if has_whiteouts and names and names[-1].startswith(_WHITEOUT):
                self._remove(names)  # first, since a whiteout concerns only the layers below
            elif names:
                members.append((names, member))
        for names, member in members:
            self._put(names, ImageFile(archive, member))

    def _charge(self, size: int) -> None:
        self._size, self._count = self._size + size, self._count + 1
        if size < 0 or self._size > room.LARGEST_IMAGE or self._count > room.MOST_ENTRIES:
            raise LayerError(room.TOO_LARGE)

    def _remove(self, names: list[str]) -> None:
        """No link is followed: a folder of this layer's takes the place of one below."""
        folder: ImageFolder | ImageFile | None = self.top
        for name in names[:-1]:
            folder = folder.entries.get(name) if isinstance(folder, ImageFolder) else None
        if isinstance(folder, ImageFolder) and names[-1] == _OPAQUE:
            folder.entries.clear()
        elif isinstance(folder, ImageFolder):
            folder.entries.pop(names[-1].removeprefix(_WHITEOUT), None)

    def _put(self, names: list[str], leaf: ImageFile) -> None:
        member, name = leaf.member, names[-1]
        entries = self._folder_at(names[:-1], member.name).entries
        if member.isdir():
            old = entries.get(name)
            inner = old.entries if isinstance(old, ImageFolder) else {}
            entries[name] = ImageFolder(member.mode, member.mtime, inner)
        elif member.islnk():
            *above, last = _names_in(member.linkname) or [""]
            original = self._folder_at(above, member.name).entries.get(last)
            if not isinstance(original, ImageFile):
                raise _escapes(member.name)
            entries[name] = original
        elif member.isreg() or member.issym() or member.isfifo():
            entries[name] = leaf
        else:
            entries.pop(name, None)  # a device; the sandbox has a /dev of its own

    def _folder_at(self, names: list[str], whose: str) -> ImageFolder:
        """Makes what is missing. A link is followed only to a folder that the image has."""
        trail, pending, links = [self.top], [(name, False) for name in reversed(names)], 0
        while pending:
            name, is_from_link = pending.pop()
            entry = trail[-1].entries.get(name)
            if name == ".." and len(trail) > 1:
                trail.pop()
            elif isinstance(entry, ImageFolder):
                trail.append(entry)
            elif entry is None and not is_from_link:
                self._charge(0)
                trail.append(trail[-1].entries.setdefault(name, ImageFolder()))  # type: ignore[arg-type]
            elif entry is not None and entry.member.issym() and links < _MOST_LINKS:
                target, links = entry.member.linkname, links + 1
                trail = trail[:1] if target.startswith("/") else trail
                pending += [(each, True) for each in reversed(_steps(target))]
            else:
                raise _escapes(whose)
        return trail[-1]


def _steps(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]


def _names_in(path: str) -> list[str]:
    if ".." in (names := _steps(path)) or "\0" in path:
        raise _escapes(path)
    if len(path) > _LONGEST_PATH:
        raise LayerError(f"the path {quoted(path)} in it is too long. Build it again without.")
    return names


def _escapes(name: str) -> LayerError:
    return LayerError(
        f"{quoted(name)} in one of its layers leads out of the image, or to nothing. Do not trust "
        "this image."
    )
