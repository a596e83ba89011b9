"""Telling a program's code from whatever else a person keeps beside it.

An installation holds nothing but software, and is shown by whole folders. A project or a folder of
scripts also holds data and secrets, so of those only the code is shown.
"""

import os
import re
from collections.abc import Iterator

from cerco.core.host.disk import Disk
from cerco.core.host.paths import child_of, parent_of

_CODE = re.compile(
    r"""[^.]+ | [^.].*\.(
        sh|bash|zsh|fish|awk|py|pyc|pyi|rb|rake|pl|pm|php|lua|tcl|[cm]?js|ts|jar|class|wasm|node
        | so(\.[\d.]+)? | dylib|a|o|h|hpp
    ) | package\.json""",
    re.VERBOSE,
)
_PRIVATE = re.compile(r"(?i)secret|credential|passw|^tokens?(\.sh)?$|^id_|^(env|keys?)(\.sh)?$")
_IMPORT = re.compile(r"^[ \t]*(?:from|import)[ \t]+(\w+)", re.MULTILINE)
_STARTS = re.compile(r"""^[ \t]*(?:exec[ \t]+)?["']?(~|\$HOME|\$\{HOME\}|)(/[^\s"'$;|&]+)""", re.M)
_MOST_ENTRIES = 5000


def code_in(top: str, disk: Disk) -> list[str]:
    """The files and whole folders that hold its code. Past a limit of size, only the upper folders
    are looked into, since so large a tree is a build's output."""
    folders, mixed = [top], set()
    kept: dict[str, str] = {}  # each with its folder
    for folder in folders:
        if len(kept) > _MOST_ENTRIES:
            break
        for name in disk.names(folder):
            path = child_of(folder, name)
            is_folder = disk.entry(path).kind == "folder"
            is_code = name[0] != "." if is_folder else _CODE.fullmatch(name) or _is_program(path)
            if is_code and not _PRIVATE.search(name):
                kept[path] = folder
                folders += [path] if is_folder else []
            else:
                mixed.add(folder)
    for folder in reversed(folders[1:]):
        if folder in mixed:
            mixed.add(parent_of(folder))
    if top not in mixed:
        return [top]
    return [path for path, folder in kept.items() if folder in mixed and path not in mixed]


def _is_program(path: str) -> bool:
    """Some disks mark every file as executable, and as writable by all."""
    try:
        return os.lstat(path).st_mode & 0o102 == 0o100
    except OSError:
        return False


def imported_by(script: str, folder: str) -> Iterator[str]:
    """Where the modules that a Python script imports would be, if they lay beside it."""
    for name in dict.fromkeys(_IMPORT.findall(script)):
        yield from (f"{folder}/{name}.py", f"{folder}/{name}/__init__.py")


def started_by(script: str, home: str) -> Iterator[str]:
    """The programs that a shell script names by their path, at the start of a line."""
    for start, path in _STARTS.findall(script):
        yield home + path if start else path
