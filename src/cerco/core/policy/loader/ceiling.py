"""Reading the administrator's ceiling. Only a machine that has one imports this."""

import os
import stat
import sys
from typing import NamedTuple

from cerco.core.host import fs
from cerco.core.host.disk import Disk
from cerco.core.host.files import read_small
from cerco.core.host.paths import ancestors
from cerco.core.host.text import did_you_mean, printable, quoted, shell_word
from cerco.core.policy.ceiling import FORBIDDABLE
from cerco.core.policy.document import parse_document
from cerco.core.policy.loader.policy_file import LARGEST_POLICY
from cerco.core.policy.model import from_document
from cerco.core.policy.settings import Settings, Source
from cerco.errors import PolicyError

if sys.platform == "win32":
    from cerco.windows_host.ownership import flaw_of

ADMINISTRATOR = 0


class CeilingFile(NamedTuple):
    source: Source
    # The sections that it has, and the keys under [files]. Each sets a limit even if it is empty.
    named: frozenset[str]
    forbidden: tuple[str, ...]


def read_ceiling(path: str, disk: Disk) -> CeilingFile:
    label = printable(path)
    try:
        real, links = disk.resolve(path)
        on_the_way = (step for each in (*links, real) for step in (*ancestors(each), each))
        for step in dict.fromkeys(on_the_way):
            _check_guarded(step, label)
        content = read_small(real, LARGEST_POLICY)
    except OSError as error:
        raise PolicyError(
            f"the ceiling, {label}, cannot be read ({error.strerror}), so nothing may run. Ask "
            "your administrator to make it a regular file that everyone can read."
        ) from None
    try:
        return _parse(Source(label, Settings(), path, content))
    except PolicyError as error:
        raise PolicyError(
            f"the ceiling is not valid, so nothing may run until your administrator corrects it: "
            f"{error}"
        ) from None


def is_guarded(path: str) -> bool:
    """Whether only an administrator can change it."""
    if sys.platform == "win32":
        return flaw_of(path) is None
    return _is_administrators(fs.lstat(path))


def _is_administrators(status: os.stat_result) -> bool:
    """On Linux, an ACL that lets others write shows in the group bits."""
    is_shared = bool(status.st_mode & 0o022) and not stat.S_ISLNK(status.st_mode)
    is_sticky = stat.S_ISDIR(status.st_mode) and bool(status.st_mode & stat.S_ISVTX)
    return status.st_uid in (0, ADMINISTRATOR) and (is_sticky or not is_shared)


def _check_guarded(path: str, label: str) -> None:
    if sys.platform == "win32":
        if flaw := flaw_of(path):
            raise PolicyError(
                f"the ceiling, {label}, cannot be relied on, because {printable(path)} {flaw}. "
                "Ask your administrator to check it, and to correct that with `icacls`."
            )
    elif not _is_administrators(status := fs.lstat(path)):
        problem, fix = "can be written by others than root", "chmod go-w"
        if status.st_uid not in (0, ADMINISTRATOR):
            problem, fix = "is not owned by root", "chown -h root"
        raise PolicyError(
            f"the ceiling, {label}, cannot be relied on, because {printable(path)} {problem}. "
            f"Ask your administrator to check it, then run `{fix} {shell_word(path)}`."
        )


def _parse(source: Source) -> CeilingFile:
    data, locate = parse_document(source.label, source.content)
    forbidden = data.pop("forbid", []) if isinstance(data, dict) else []
    if not isinstance(forbidden, list):
        raise PolicyError(f'{locate(("forbid",))}: "forbid" must be a list: ["permissive"].')
    for name in forbidden:
        if name not in FORBIDDABLE:
            hint = did_you_mean(str(name), list(FORBIDDABLE))
            raise PolicyError(f"{locate(('forbid',))}: cannot forbid {quoted(str(name))}. {hint}")
    for section in data.values() if isinstance(data, dict) else ():
        if isinstance(section, dict) and "forbid" in section:
            raise PolicyError(f'{locate(("forbid",))}: move "forbid" above the first [section].')
    source = from_document(data, source, locate)
    if any("*" in path or "?" in path for path in source.settings.read):
        raise PolicyError(
            f"{locate(('files', 'read'))}: a ceiling's read takes no globs. Name each."
        )
    named = {*data, *(f"files.{key}" for key in data.get("files", ()))}
    if "strict" in source.settings.extends:
        named.add("files")
    return CeilingFile(source, frozenset(named), tuple(dict.fromkeys(forbidden)))
