"""Tells a program's own files, which a sandbox may see, from whatever a person keeps beside them.

An installation holds nothing but software, and is shown by whole folders. A project or a folder of
scripts also holds data and secrets, which are left out.
"""

import os
import re
import sys
from collections.abc import Iterator

from cerco.core.host.disk import Disk
from cerco.core.host.paths import child_of, name_of, parent_of

_CODE = re.compile(r"\.(sh|bash|zsh|fish|awk|py[ci]?|rb|p[lm]|php|lua|tcl|[cm]?js|ts|jar|so|h)$")
_PRIVATE_WORD = re.compile(
    r"(?i)secret|credential|passw|token|(api|[_.-]|^)keys?(\.|$)|^id_|^env\b"
)
_DATA = re.compile(r"(?i)\.(env|p12|kdbx|sql|db|sqlite3?|csv|xlsx?|docx?|bak)$|^(db|database)\.")
_SETTINGS = re.compile(r"(?i)config|settings|local")
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)
_WRAPPED = re.compile(
    r"""^[ \t]* (?:exec[ \t]+)? (?P<runner> (?:python[\d.]*|node|ruby|perl|bash|sh) [ \t]+ )?
    (?P<home> ~ | \$HOME | \$\{HOME\} )? (?P<path> /[^\s$;|&]+ ) [ \t] [^\n]{0,200} \$@""",
    re.MULTILINE | re.VERBOSE,
)
_MOST_ENTRIES = 5000


def software_in(top: str, disk: Disk) -> list[str]:
    """The files and whole folders of this part of a project that its programs may need.

    Past a limit of size, only the upper folders are looked into: such a tree is a build's output.
    """
    folders = [top]
    mixed = set()  # the folders that also hold something else, and so cannot be shown whole
    kept: dict[str, str] = {}  # each with its folder
    for folder in folders:
        if len(kept) > _MOST_ENTRIES:
            break
        for name in disk.names(folder):
            path = child_of(folder, name)
            is_folder = disk.entry(path).kind == "folder"
            is_among_programs = folder == top and name_of(top) in ("bin", "sbin")
            if name[0] != "." and (is_folder or _is_software(path, is_among_programs)):
                kept[path] = folder
                if is_folder:
                    folders.append(path)
            else:
                mixed.add(folder)
    for folder in reversed(folders[1:]):
        if folder in mixed:
            mixed.add(parent_of(folder))
    if top not in mixed:
        return [top]
    return [path for path, folder in kept.items() if folder in mixed and path not in mixed]


def _is_software(path: str, is_among_programs: bool) -> bool:
    name = name_of(path)
    is_code, has_private_name = bool(_CODE.search(name)), bool(_PRIVATE_WORD.search(name))
    if is_among_programs:
        is_code = is_code or (os.access(path, os.X_OK) and not _DATA.search(name))
        return is_code and not has_private_name and not _is_for_owner_only(path)
    return is_code or not (has_private_name or _DATA.search(name) or _is_for_owner_only(path))


def _is_for_owner_only(path: str) -> bool:
    """Where the folder is closed to others too, that is only the person's umask."""
    if sys.platform == "win32":
        return False
    try:
        return not os.lstat(path).st_mode & 0o044 and bool(os.stat(parent_of(path)).st_mode & 0o044)
    except OSError:
        return True


def imported_by(script: str, folder: str) -> Iterator[str]:
    """Where the modules that a Python script imports would be, if they lay beside it. Those in
    which people keep their settings and log-ins are left out."""
    lists = (source or names for source, names in _IMPORT.findall(script))
    words = (each.replace(".", " ").split()[:1] for names in lists for each in names.split(","))
    for name in dict.fromkeys(word for each in words for word in each):
        if not _PRIVATE_WORD.search(name) and not _SETTINGS.search(name):
            paths = (f"{folder}/{name}.py", f"{folder}/{name}/__init__.py")
            yield from (path for path in paths if not _is_for_owner_only(path))


def wrapped_by(script: str, home: str) -> Iterator[tuple[str, str]]:
    """The programs to which a shell script hands on its arguments, each with the name of the
    interpreter that it gives them, if any."""
    for runner, start, path in _WRAPPED.findall(script.replace('"', "").replace("'", "")):
        yield home + path if start else path, runner
