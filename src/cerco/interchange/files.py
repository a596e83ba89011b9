"""File rules that give, by Cerco's precedence, what a source gives by its own.

Every path that the source names gets the access that the source gives it. Between those paths
nothing changes, so the deepest rule then has the source's answer everywhere.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from cerco.core.git.checkouts import shared_data, tops_above
from cerco.core.host import runtime
from cerco.core.host.paths import ancestors, as_written, caseless, child_of, is_within
from cerco.core.policy import globs
from cerco.core.policy.globs import Glob
from cerco.core.policy.keys import KEYS
from cerco.core.policy.loader import git
from cerco.core.policy.loader.table import TableBuilder
from cerco.core.policy.rules import Level
from cerco.interchange.draft import ImportedPolicy
from cerco.interchange.places import ForeignPath, ForeignPaths
from cerco.windows_host import winpaths

_UNSPELLABLE = re.compile(r"[\\\x00-\x1f\ud800-\udfff]|^\s|\s$")
_ALTERNATIVES = re.compile(r"\{.*,.*\}")
_HARMLESS_DEVICES = re.compile(r"/dev/(null|zero|full|u?random|tty|ptmx|std(in|out|err)|fd/[012])")
_NOT_GRANTED = "The source does not let the workspace be read. Remove this to read it:"


class _Named(NamedTuple):
    key: str
    place: ForeignPath
    is_grant: bool
    remark: str


def deepest(path: str, folders: set[str]) -> int:
    """The length of the deepest of these folders that holds the path, or 0."""
    return next((len(each) for each in (path, *ancestors(path)) if each in folders), 0)


def literally(path: str) -> str:
    """A pattern that matches only this path."""
    return with_plain_braces(re.sub(r"[*?\[]", r"[\g<0>]", path))


def with_plain_braces(pattern: str) -> str:
    """Globs have no escape, but braces with another brace between them are no alternatives."""
    if not _ALTERNATIVES.search(pattern):
        return pattern
    return re.sub(
        r"\[[^]]+\]|\}",
        lambda found: "[{}]" if found[0] == "}" else found[0].replace("}", "{}"),
        pattern,
    )


class FileRules:
    def __init__(self, draft: ImportedPolicy, places: ForeignPaths) -> None:
        self._draft, self._places = draft, places
        self._named: list[_Named] = []
        self._globs: list[Glob] = []
        self._hidden_whole: set[str] = set()

    def grant(self, key: str, text: str) -> ForeignPath | None:
        """Takes note of a path that gains access. None if a policy cannot grant it."""
        if _HARMLESS_DEVICES.fullmatch(text):
            self._draft.note(key, "always available", text)
            return None
        try:
            place = self._locate(KEYS["files", "write"].check(self._places.spelled(text)))
        except ValueError as error:
            self._draft.lose(key, f"a policy cannot grant it ({error}), so it is left out", text)
            return None
        self._named.append(_Named(key, place, True, ""))
        return place

    def limit(self, key: str, text: str, remark: str = "") -> ForeignPath | None:
        """The same for a path that loses access. One with no plain spelling is hidden here."""
        try:
            written = self._places.spelled(text)
            if "*" in written or "?" in written or _UNSPELLABLE.search(written):
                self.hide(key, text, literally(written))
                return None
            place = self._locate(KEYS["files", "read"].check(written))
        except ValueError as error:
            self._draft.lose(key, f"a policy cannot name it ({error})", text)
            return None
        self._named.append(_Named(key, place, False, remark))
        return place

    def hide(self, key: str, text: str, pattern: str) -> None:
        """Denies a pattern in Cerco's syntax, which the source wrote as `text`."""
        if _UNSPELLABLE.search(pattern):
            self._draft.lose(key, "a policy cannot spell it, so a pattern hides it instead", text)
            # A backslash may be meant as a separator.
            pattern = _UNSPELLABLE.sub("?", pattern.replace("\\", "{?,/}"))
        try:
            KEYS["files", "deny"].check(pattern)
            bases = [globs.split(each) for each in globs.alternatives(pattern)]
            found = [(self._locate(base), parts) for base, parts in bases]
        except ValueError as error:
            self._draft.lose(key, f"a policy cannot name it ({error})", text)
            return
        matchers = [_matcher(place, parts, key, text) for place, parts in found]
        if not any(each.covers(self._places.workspace) for each in matchers):
            self._globs += matchers
            self._draft.add("files.deny", pattern)
            return
        self._draft.lose(key, "a glob may not match the workspace, so its folder is hidden", text)
        for place, _ in found:
            self._hidden_whole.add(place.path)
            self._named.append(_Named(key, place, False, ""))

    def freeze(self, key: str, text: str, pattern: str, is_writable: Callable[[str], bool]) -> None:
        """Takes write away from a pattern's matches. `is_writable` asks about a whole tree."""
        try:
            if _UNSPELLABLE.search(pattern) or not ("*" in pattern or "?" in pattern):
                raise ValueError("it has no spelling as a read-only glob")
            KEYS["files", "read"].check(pattern)
            bases = [self._locate(globs.split(each)[0]) for each in globs.alternatives(pattern)]
        except ValueError as error:
            self._draft.lose(key, f"its matches are hidden, as {error}", text)
            self.hide(key, text, pattern)
            return
        if any(is_writable(base.path) for base in bases):
            self._draft.add("files.read", pattern)

    def _locate(self, written: str) -> ForeignPath:
        place = self._places.at(written)
        is_system = is_within(place.path, "/dev") or is_within(place.path, "/proc")
        if is_system and place.path != "/dev/pts" and not is_within(place.path, "/dev/shm"):
            raise ValueError("Cerco has a /dev and a /proc of its own; see process.devices")
        if winpaths.is_internal(place.path) and not self._places.on_windows:
            self._draft.note("files", "these paths are Windows', so use this policy only there")
        return place

    def write(self, level_in_source: Callable[[str], Level]) -> None:
        def level_at(path: str) -> Level:
            return "deny" if deepest(path, self._hidden_whole) else level_in_source(path)

        places, draft = self._places, self._draft
        layout = git.discover(places.workspace_on_disk, places.host, places.disk)
        self._limit_repository(layout, level_at)
        builder = TableBuilder(places.workspace_on_disk, (), (), layout, places.host, places.disk)
        stores = {places.at(each).path for each in builder.credential_stores()}
        granted = {each.place.path for each in self._named if each.is_grant}
        for key, place, is_grant, _ in list(self._named):
            is_denied = level_at(place.path) == "deny" and not is_grant
            if is_denied and not _is_plain(place):
                self.hide(key, place.written, literally(place.written))
        for _, place, is_grant, remark in self._named:
            level = level_at(place.path)
            if level == "read" and not is_grant and not self._needs_read(place, level_at):
                continue
            # A read rule would lift the protection of a store that the source only meant to limit.
            if level == "read" and deepest(place.path, stores) > deepest(place.path, granted):
                draft.add("files.deny", literally(place.written), remark)
            elif level != "deny":
                self._check_not_matched(place)
                draft.add(f"files.{level}", place.written, remark)
            elif not is_grant and place.path != places.workspace and _is_plain(place):
                draft.add("files.deny", place.written, remark)
        self._write_workspace(level_at)
        self._check_what_stays_shown(level_at)

    def _limit_repository(self, layout: git.GitLayout, level_at: Callable[[str], Level]) -> None:
        """Whether a subfolder gets its repository depends on each run, so assume that it does."""
        places, data = self._places, layout.shared
        workspace = places.workspace_on_disk
        top = next(iter(tops_above(workspace, places.host, places.disk)), workspace)
        if top != workspace:
            data = data or shared_data(top, places.disk) or f"{top}/.git"
            if level_at((tree := places.at(top)).path) == "deny":
                tree = tree._replace(written=as_written(top))
                self._named.append(_Named("files", tree, False, "Cerco would show the repository:"))
        if data and (level := level_at((shared := places.at(data)).path)) != "write":
            shared = shared._replace(written=as_written(data))
            remark = "Cerco would make the repository's git data writable:"
            self._named.append(_Named("files", shared, level == "read", remark))

    def _check_what_stays_shown(self, level_at: Callable[[str], Level]) -> None:
        """No rule hides all of the workspace, or any of what the sandbox's init needs."""
        places = self._places
        own = [places.at(path).path for path in runtime.interpreter_paths()]
        own.append(places.at(runtime.PACKAGE_FOLDER).path)
        for key, place, is_grant, remark in self._named:
            if is_grant or remark or level_at(place.path) != "deny":
                continue
            if is_within(places.workspace, place.path) and level_at(places.workspace) == "deny":
                reason = (
                    "the workspace is within it, and Cerco can hide only the workspace's entries. "
                    "Grant the workspace, or choose another with --workspace"
                )
                self._draft.lose(key, reason, place.written)
            if any(is_within(path, place.path) and level_at(path) == "deny" for path in own):
                reason = "Cerco's own code and Python are within it, and stay readable"
                self._draft.note(key, reason, place.written)

    def _needs_read(self, place: ForeignPath, level_at: Callable[[str], Level]) -> bool:
        """Where nothing is writable anyway, the rule could only lift a built-in protection."""
        above = next(ancestors(place.path), "/")
        return level_at(above) != "read" or is_within(place.path, self._places.workspace)

    def _check_not_matched(self, place: ForeignPath) -> None:
        for glob in self._globs:
            if glob.covers(place.path):
                reason = f'in Cerco a glob beats every grant, so "{place.written}" is hidden too'
                self._draft.lose(glob.source, reason, glob.written)

    def _write_workspace(self, level_at: Callable[[str], Level]) -> None:
        """Cerco makes the workspace writable unless a rule says otherwise, and cannot hide it."""
        draft, workspace = self._draft, self._places.workspace
        level = level_at(workspace)
        if level == "write":
            if "." not in draft.lists.get("files.write", ()):
                draft.note(
                    "files", "any workspace is writable, so use this policy only in this one"
                )
            return
        draft.add("files.read", ".", "The source does not make the workspace writable:")
        if level == "read":
            return
        within = [
            each.place.path
            for each in self._named
            if is_within(each.place.path, workspace) and level_at(each.place.path) != "deny"
        ]
        disk, folder = self._places.disk, self._places.workspace_on_disk
        names = sorted(disk.names(folder))
        own = [name for name in names if disk.entry(child_of(folder, name)).kind != "link"]
        # A glob would beat the grants, and hide what a link leads to.
        by_name = bool(within) or own != names
        hidden = [f"./{name}" for name in own if self._places.at(f"./{name}").path not in within]
        for pattern in map(literally, hidden) if by_name else ["?*"]:
            draft.add("files.deny", _UNSPELLABLE.sub("?", pattern), _NOT_GRANTED)
        draft.note(
            "files",
            "the workspace is not granted, but Cerco needs one. Its names can be listed, and "
            f"entries made after {'this import' if by_name else 'a sandbox starts'} can be read",
        )


def _is_plain(place: ForeignPath) -> bool:
    return literally(place.written) == place.written


def _matcher(base: ForeignPath, parts: tuple[str, ...], key: str, text: str) -> Glob:
    if winpaths.is_internal(base.path):
        parts = tuple(map(caseless, parts))
    return Glob(base.path, parts, key, text)
