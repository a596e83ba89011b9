"""Resolving the file rules that a person wrote."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cerco.core.host import fs
from cerco.core.host.disk import Disk, Resolved
from cerco.core.host.light_typing import NamedTuple
from cerco.core.host.paths import typed
from cerco.core.host.text import native, quoted
from cerco.core.policy import globs
from cerco.core.policy.globs import Glob
from cerco.core.policy.rules import SOCKETS, Level, Rule
from cerco.core.policy.settings import Source
from cerco.errors import PolicyError

_SEPARATORS = frozenset(" ,;:|\uff0c\u3001\n\t")


class WrittenRules(NamedTuple):
    source: Source
    rules: list[Rule]
    globs: list[Glob]
    # Of `rules`, those written as `folder/**`: they need no walk, yet beat every grant.
    whole_folders: list[Rule]
    read_globs: list[Glob]


def resolve_written(source: Source, workspace: str, home: str, disk: Disk) -> WrittenRules:
    found, workspace = WrittenRules(source, [], [], [], []), source.folder or workspace

    def locate(path: str) -> list[Resolved]:
        try:
            path = typed(native(path))
        except ValueError as error:
            raise PolicyError(f"{source.label}: cannot use {quoted(path)}: {error}.") from None
        if path.startswith("/") and path != "/":
            path = fs.path.join(workspace, path)  # on Windows, it may lack a drive
        if path == "~" or path.startswith("~/"):
            return _spellings(home, path[2:], disk)
        return _spellings("" if path.startswith("/") else workspace, path, disk)

    def add(level: Level, written: str, place: Resolved) -> None:
        rule = Rule(place.path, level, f"files.{level}", source.label, written, place.links)
        found.rules.append(rule)

    def exists(path: str) -> bool:
        return any(disk.entry(place.path).exists for place in locate(path))

    for key in ("write", "read", "deny"):
        refuse_lists(source, f"files.{key}", getattr(source.settings, key), exists)
    refuse_lists(source, SOCKETS, source.settings.sockets, exists)
    for written in source.settings.write:
        add("write", written, locate(written)[0])
    for written in source.settings.read:
        is_glob = "*" in written or "?" in written.removeprefix("\\\\?")
        # A flag or an approval may name a file that has a wildcard in its name.
        if not is_glob or (source.file is None and exists(written)):
            add("read", written, locate(written)[0])
        if is_glob:
            for base, parts in _patterns(source, written):
                found.read_globs.extend(
                    Glob(place.path, parts, source.label, written, "files.read")
                    for place in locate(base)
                )
    for written in source.settings.sockets:
        path, links = locate(written)[0]
        if disk.entry(path).kind in ("folder", "file"):
            raise PolicyError(
                f"{source.label}: network.sockets has {quoted(written)}, which is not a socket. "
                "Name the socket itself."
            )
        found.rules.append(Rule(path, "read", SOCKETS, source.label, written, links))
    for written in source.settings.deny:
        try:
            patterns = [
                (each, *globs.split(each)) for each in map(typed, globs.alternatives(written))
            ]
        except ValueError as error:
            raise PolicyError(f"{source.label}: cannot deny {quoted(written)}: {error}.") from None
        for pattern, base, parts in patterns:
            for place in locate(base):
                if parts:
                    found.globs.append(Glob(place.path, parts, source.label, written))
                else:
                    add("deny", written, place)
                    if globs.names_contents(pattern):
                        found.whole_folders.append(found.rules[-1])
        # Brackets and braces also occur in real names, such as app/[id].
        if any(char in written for char in "[{"):
            for place in locate(written):
                if disk.entry(place.path).exists:
                    add("deny", written, place)
    return found


def _patterns(source: Source, written: str) -> list[tuple[str, tuple[str, ...]]]:
    try:
        return [globs.split(typed(each)) for each in globs.alternatives(written)]
    except ValueError as error:
        raise PolicyError(f"{source.label}: cannot use {quoted(written)}: {error}.") from None


def refuse_lists(
    source: Source, key: str, paths: Sequence[str], exists: Callable[[str], bool]
) -> None:
    """Several paths typed as one would name no file, and so protect none."""
    for path in (each for each in paths if not _SEPARATORS.isdisjoint(each)):
        from cerco.core.policy import lists

        try:
            lists.check_path(path, exists, hides=key in ("files.deny", "changes.exclude"))
        except ValueError as error:
            # A flag's path may stand here twice: from the workspace, and from the current folder.
            twins = (p for p in paths if p.endswith(f"/{path}") or path.endswith(f"/{p}"))
            if not any(map(exists, twins)):
                raise PolicyError(f"{source.label}: {key} has {quoted(path)}: {error}.") from None


def _spellings(folder: str, relative: str, disk: Disk) -> list[Resolved]:
    """Every existing file that differs from this one only in how its accents are encoded."""
    if relative.isascii():
        return [disk.resolve(f"{folder}/{relative}")]
    paths = [folder]
    for name in relative.split("/"):
        paths = [
            f"{path}/{spelling}"
            for path in paths
            for spelling in _same_names(disk.resolve(path + "/").path, name, disk)
        ]
    return [disk.resolve(path) for path in paths]


def _same_names(folder: str, name: str, disk: Disk) -> list[str]:
    if name.isascii():
        return [name]
    wanted = globs.composed(name)
    same = [other for other in disk.names(folder) if globs.composed(other) == wanted]
    return sorted(same, key=lambda other: other != name) or [name]
