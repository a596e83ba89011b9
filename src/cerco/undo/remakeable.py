"""Which folders a tool can make again, so that a checkpoint need not hold them.

They are virtual environments, tagged caches, and the usual dependency and build folders if git
ignores them. A folder in which git tracks anything is never one of them. Git itself is not asked,
since the agent may have written its configuration. Whatever cannot be read counts against leaving
a folder out.
"""

import contextlib
import os
from collections.abc import Sequence

from cerco.core.host import fs
from cerco.core.host.files import read_small
from cerco.undo.entries import basename, folder_of, folders_above, joined

_IF_IGNORED = b"""
    node_modules bower_components jspm_packages vendor deps Pods .gradle .tox .nox .eggs .pixi
    .dart_tool .stack-work target build _build .build dist dist-newstyle obj DerivedData zig-out
    .zig-cache .next .nuxt .svelte-kit .turbo .parcel-cache .angular htmlcov
"""
_PYTHONS_CACHE = b"__pycache__"
_NAMES = frozenset((*_IF_IGNORED.split(), _PYTHONS_CACHE))

_TAG, _VENV, _CONDA = b"CACHEDIR.TAG", b"pyvenv.cfg", b"conda-meta"
_SIGNS = frozenset((_TAG, _VENV, _CONDA))
_TAG_SIGNATURE = b"Signature: 8a477f597d28d172789f06886806bc55"
# `python -m venv project` makes an environment of a folder that people then work in.
_OF_A_VENV = frozenset(
    b"""pyvenv.cfg bin lib lib64 include share etc man Scripts Lib Include .gitignore .lock
    CACHEDIR.TAG""".split()
)
_LARGEST_TEXT = 1 << 20
_LARGEST_INDEX = 256 << 20
_WILDCARDS = b"*?[]"


def is_in_git(path: bytes) -> bool:
    """Bare repositories count too, if they are named as usual."""
    return b".git/" in path + b"/"


def is_only_a_cache(path: bytes) -> bool:
    """Tells whether a remakeable folder comes back unasked, so that nobody need be told of it."""
    return b"cache" in basename(path)


def may_be_remakeable(path: bytes, names: Sequence[bytes]) -> bool:
    """Rules out most folders by their name and the `names` in them, without reading anything."""
    return basename(path) in _NAMES or not _SIGNS.isdisjoint(names)


class Remakeable:
    def __init__(self, workspace: str) -> None:
        self._workspace = workspace
        self._patterns: dict[bytes, list[bytes]] = {}
        self._gits: dict[bytes, str | None] = {}
        self._indexes: dict[str, _Index] = {}

    def covers(self, path: bytes, names: Sequence[bytes]) -> bool:
        """Tells whether this folder, which holds these names, can be made again."""
        if not path or not may_be_remakeable(path, names) or is_in_git(path) or b".git" in names:
            return False
        if _VENV in names:
            is_made = _OF_A_VENV.issuperset(names)
        else:
            is_made = (
                basename(path) == _PYTHONS_CACHE
                or (_TAG in names and self._text(joined(path, _TAG)).startswith(_TAG_SIGNATURE))
                or ((_CONDA in names or may_be_remakeable(path, ())) and self.is_ignored(path))
            )
        return is_made and not self.is_tracked(path)

    def is_ignored(self, folder: bytes) -> bool:
        """Goes by the workspace's own ignore files, and not by the person's global one."""
        homes: list[bytes] = []
        for above in folders_above(folder):
            homes.append(above)
            if self._git_of(above):
                break
        inner = [folder, *homes[:-1]]
        return any(self._is_listed(each, homes[depth:]) for depth, each in enumerate(inner))

    def is_tracked(self, folder: bytes) -> bool:
        for above in folders_above(folder):
            if git := self._git_of(above):
                if git not in self._indexes:
                    self._indexes[git] = _Index(git)
                return self._indexes[git].has_files_in(folder[len(above) :].lstrip(b"/"))
        return False

    def _is_listed(self, folder: bytes, homes: list[bytes]) -> bool:
        """The nearest file decides, and in that the last pattern that matches."""
        for home in homes:
            parts = folder[len(home) :].lstrip(b"/").split(b"/")
            for pattern in reversed(self._patterns_in(home)):
                if _matches(pattern.removeprefix(b"!"), parts):
                    return not pattern.startswith(b"!")
        return False

    def _patterns_in(self, folder: bytes) -> list[bytes]:
        if folder not in self._patterns:
            texts = (self._text(joined(folder, n)) for n in (b".git/info/exclude", b".gitignore"))
            lines = (line.rstrip(b" /") for text in texts for line in text.splitlines())
            self._patterns[folder] = [line for line in lines if line and line[:1] != b"#"]
        return self._patterns[folder]

    def _git_of(self, folder: bytes) -> str | None:
        """Where git keeps the index, if this is the top of a checkout."""
        if folder not in self._gits:
            place = self._absolute(joined(folder, b".git"))
            if pointer := self._text(joined(folder, b".git")).removeprefix(b"gitdir: ").strip():
                target = os.fsdecode(pointer.replace(b"\0", b""))
                self._gits[folder] = fs.path.join(fs.path.dirname(place), target)
            else:
                self._gits[folder] = place if fs.path.isdir(place) else None
        return self._gits[folder]

    def _text(self, path: bytes) -> bytes:
        with contextlib.suppress(OSError):
            return read_small(self._absolute(path), _LARGEST_TEXT).removeprefix(b"\xef\xbb\xbf")
        return b""

    def _absolute(self, path: bytes) -> str:
        return f"{self._workspace}/{os.fsdecode(path)}"


def _matches(pattern: bytes, parts: list[bytes]) -> bool:
    if b"/" not in pattern:
        return _name_matches(pattern, parts[-1])
    matched = {0}  # how many of the parts the steps so far can account for
    steps = pattern.removeprefix(b"/").split(b"/")
    for step in steps:
        if step == b"**":
            matched = set(range(min(matched), len(parts) + 1))
        else:
            matched = {n + 1 for n in matched if n < len(parts) and _name_matches(step, parts[n])}
        if not matched:
            return False
    return len(parts) in matched


def _name_matches(pattern: bytes, name: bytes) -> bool:
    """Compiling a pattern takes long, so its plain ends are compared first."""
    ends = pattern.translate(bytes.maketrans(_WILDCARDS, b"\0" * len(_WILDCARDS))).split(b"\0")
    if len(ends) == 1:
        return pattern == name
    if not name.startswith(ends[0]) or not name.endswith(ends[-1]):
        return False
    from fnmatch import fnmatchcase

    return fnmatchcase(name, pattern.replace(b"[^", b"[!"))


class _Index:
    def __init__(self, git: str) -> None:
        self._data: list[bytes] | None
        try:
            names = (n for n in fs.listdir(git) if n == "index" or n.startswith("sharedindex."))
            self._data = [read_small(f"{git}/{name}", _LARGEST_INDEX) for name in names]
        except OSError:
            self._data = None
        self._mentions: dict[bytes, bool] = {}
        self._folders: set[bytes] | None = None

    def has_files_in(self, folder: bytes) -> bool:
        if self._data is None:
            return True
        # Parsing takes long, and is needless unless the name is there. Version 4 abbreviates names.
        name = basename(folder) + b"/"
        if name not in self._mentions:
            self._mentions[name] = any(name in data or data[7:8] == b"\4" for data in self._data)
        if self._mentions[name] and self._folders is None:
            from cerco.undo.git_index import paths_in

            lists = [paths_in(data) for data in self._data]
            if None in lists:
                self._data = None
                return True
            parents = {folder_of(path) for paths in lists for path in paths or ()}
            self._folders = parents.union(*map(folders_above, parents))
        return folder in (self._folders or ())
