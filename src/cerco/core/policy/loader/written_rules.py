"""Resolving the file rules that a person wrote."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

from cerco.core.host import fs
from cerco.core.host.disk import Disk, Resolved
from cerco.core.host.light_typing import NamedTuple
from cerco.core.host.paths import ancestors, is_within, typed
from cerco.core.host.text import native, quoted
from cerco.core.policy import globs
from cerco.core.policy.globs import Glob
from cerco.core.policy.rules import SOCKETS, Level, Rule
from cerco.core.policy.settings import Source
from cerco.errors import PolicyError

_SEPARATORS = frozenset(" ,;:|\uff0c\u3001\n\t")


class WrittenRules(NamedTuple):
    """One source's file rules and sockets, with their paths resolved."""

    source: Source
    rules: list[Rule]
    globs: list[Glob]  # under `deny`
    # Of `rules`, those written as `folder/**`: they need no walk, yet beat every grant.
    whole_folders: list[Rule]
    read_globs: list[Glob]
    warnings: list[str]


def resolve_written(
    source: Source, workspace: str, home: str, disk: Disk, top: str | None = None
) -> WrittenRules:
    """`top` is for a policy that serves every project, and is the work tree around the workspace.

    That is shown too, so such a policy's denies also start from each folder up to there.
    """
    settings = source.settings
    resolver = _Resolver(source, source.folder or workspace, home, disk)
    for key in ("write", "read", "deny"):
        refuse_lists(source, f"files.{key}", getattr(settings, key), resolver.exists)
    refuse_lists(source, SOCKETS, settings.sockets, resolver.exists)
    for written in settings.write:
        resolver.add_write(written)
    for written in settings.read:
        resolver.add_read(written)
    for written in settings.sockets:
        resolver.add_socket(written)
    above = [each for each in ancestors(workspace) if top and is_within(each, top)]
    for written in settings.deny:
        resolver.add_deny(written)
    for written in (each for each in settings.deny if each.startswith("/")):
        resolver.add_deny_as_in_gitignore(written)
    for folder in above:
        for written in (each for each in settings.deny if not each.startswith("~")):
            resolver.add_deny_from_above(written, folder, workspace)
    return resolver.found


class _Resolver:
    """Collects one source's rules in `found`. A relative path starts at `folder`."""

    def __init__(self, source: Source, folder: str, home: str, disk: Disk) -> None:
        self.found = WrittenRules(
            source, rules=[], globs=[], whole_folders=[], read_globs=[], warnings=[]
        )
        self._label, self._folder, self._home, self._disk = source.label, folder, home, disk

    def add_write(self, written: str) -> None:
        self._add("write", written, self._locate(written)[0])

    def add_read(self, written: str) -> None:
        is_glob = "*" in written or "?" in written.removeprefix("\\\\?")
        # A flag or an approval may name a file that has a wildcard in its name.
        if not is_glob or (self.found.source.file is None and self.exists(written)):
            self._add("read", written, self._locate(written)[0])
        if not is_glob:
            return
        for _, base, parts in self._patterns(written, "use"):
            for place in self._locate(base):
                glob = Glob(place.path, parts, self._label, written, "files.read")
                self.found.read_globs.append(glob)

    def add_socket(self, written: str) -> None:
        path, links = self._locate(written)[0]
        if self._disk.entry(path).kind in ("folder", "file"):
            raise PolicyError(
                f"{self._label}: network.sockets has {quoted(written)}, which is not a socket. "
                "Name the socket itself."
            )
        self.found.rules.append(Rule(path, "read", SOCKETS, self._label, written, links))

    def add_deny(self, written: str) -> None:
        for pattern, base, parts in self._patterns(written, "deny"):
            for place in self._locate(base):
                if parts:
                    self.found.globs.append(Glob(place.path, parts, self._label, written))
                    continue
                self._add("deny", written, place)
                if globs.names_contents(pattern):
                    self.found.whole_folders.append(self.found.rules[-1])
        # Brackets and braces also occur in real names, such as app/[id].
        if "[" in written or "{" in written:
            for place in self._locate(written):
                if self._disk.entry(place.path).exists:
                    self._add("deny", written, place)

    def add_deny_as_in_gitignore(self, written: str) -> None:
        """There "/.env" is the project's own. If only the project has that path, it is meant."""
        relative = written[1:]
        if sys.platform == "win32" or relative.partition("/")[0] in ("", ".", "..", "~"):
            return
        if self._may_match(written) or not self._may_match(relative):
            return
        self.add_deny(relative)
        self._warn(
            f"{self._label}: files.deny has {quoted(written)}, which only the project has, so that "
            f"is hidden. If you mean it, write {quoted(relative)}; if not, {quoted('/.' + written)}"
        )

    def add_deny_from_above(self, written: str, folder: str, workspace: str) -> None:
        """It is left out where it would hide the workspace, which the person has chosen."""
        outer = _Resolver(self.found.source, folder, self._home, self._disk)
        if written.startswith("/"):
            outer.add_deny_as_in_gitignore(written)
        else:
            outer.add_deny(written)
        found = outer.found
        hides = [is_within(workspace, rule.path) for rule in found.rules]
        if any(hides) or any(glob.covers(workspace) for glob in found.globs):
            self._warn(
                f"{self._label}: files.deny has {quoted(written)}, which matches the way to this "
                "workspace, so it does not hide the rest of the repository"
            )
            return
        self.found.rules.extend(found.rules)
        self.found.globs.extend(found.globs)
        self.found.whole_folders.extend(found.whole_folders)
        for warning in found.warnings:
            self._warn(warning)

    def _warn(self, warning: str) -> None:
        if warning not in self.found.warnings:
            self.found.warnings.append(warning)

    def _may_match(self, written: str) -> bool:
        """Whether the path is there or, for a glob, something that its first wildcard matches."""
        for _, base, parts in self._patterns(written, "deny"):
            for path, _ in self._locate(base):
                if not parts and self._disk.entry(path).kind != "missing":
                    return True
                if parts and any(map(_matcher_of(parts[0]), self._disk.names(path))):
                    return True
        return False

    def exists(self, path: str) -> bool:
        return any(self._disk.entry(place.path).exists for place in self._locate(path))

    def _add(self, level: Level, written: str, place: Resolved) -> None:
        rule = Rule(place.path, level, f"files.{level}", self._label, written, place.links)
        self.found.rules.append(rule)

    def _patterns(self, written: str, verb: str) -> list[tuple[str, str, tuple[str, ...]]]:
        """Each alternative in a glob, with the folder that it starts in and its other parts."""
        try:
            return [(each, *globs.split(each)) for each in map(typed, globs.alternatives(written))]
        except ValueError as error:
            raise PolicyError(f"{self._label}: cannot {verb} {quoted(written)}: {error}.") from None

    def _locate(self, path: str) -> list[Resolved]:
        try:
            path = typed(native(path))
        except ValueError as error:
            raise PolicyError(f"{self._label}: cannot use {quoted(path)}: {error}.") from None
        if path.startswith("/") and path != "/":
            path = fs.path.join(self._folder, path)  # on Windows, it may lack a drive
        if path == "~" or path.startswith("~/"):
            return _spellings(self._home, path[2:], self._disk)
        return _spellings("" if path.startswith("/") else self._folder, path, self._disk)


def _matcher_of(part: str) -> Callable[[str], object]:
    return globs.quick_matcher(globs.start(("*" if part == "**" else part,)))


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
