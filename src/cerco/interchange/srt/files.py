"""srt's file rules. Reading and writing have separate lists, each with its own precedence."""

import re
import sys
from collections.abc import Iterator

from cerco.core.host.paths import ancestors, child_of, is_within
from cerco.core.policy.rules import Level
from cerco.errors import PolicyError
from cerco.interchange.draft import ImportedPolicy
from cerco.interchange.files import FileRules, deepest, with_plain_braces
from cerco.interchange.keys import Table, each_of
from cerco.interchange.places import ForeignPath, ForeignPaths

# Never writable in srt, in the working folder and a few levels beneath it.
_ALWAYS_READ_ONLY = """
    .bashrc .bash_profile .zshrc .zprofile .profile .gitconfig .gitmodules .ripgreprc .mcp.json
    .vscode .idea .claude/commands .claude/agents .git/hooks .git/config
"""
# Cerco guards these by itself, in a way that lets `git init` work.
_BUILT_IN = (".mcp.json", ".git/hooks", ".git/config")
_SEARCH_DEPTH = 3
_LISTS = ("denyRead", "allowRead", "allowWrite", "denyWrite")
_MASKED = "denyAlways"  # srt never shows such a file as it is, whatever the lists say


class SrtFiles:
    def __init__(self, places: ForeignPaths, draft: ImportedPolicy) -> None:
        self._places, self._draft = places, draft
        self._rules = FileRules(draft, places)
        self._grants: list[tuple[str, ForeignPath]] = []
        self._frozen: list[
            tuple[str, str, str]
        ] = []  # denyWrite's globs, until the grants are known
        self._paths: dict[str, set[str]] = {name: set() for name in (*_LISTS, _MASKED)}

    def convert(self, settings: Table) -> None:
        section = settings.get("filesystem", {})
        if is_disabled := section.get("disabled"):
            self._draft.note("filesystem.disabled", "everything is writable; the lists are unused")
            section = {"allowWrite": ["/"]}
        elif is_disabled := section.get("default", settings.get("default")) == "allow":
            self._draft.note("filesystem.default", "whatever no list names is writable")
            section = {**section, "allowWrite": ["/", *section.get("allowWrite", ())]}
        for name in _LISTS:
            for entry in section.get(name, ()):
                self._add(name, f"filesystem.{name}", *_path_in(entry, name))
        files = settings.get("credentials", {}).get("files", [])
        for key, entry in each_of("credentials.files", files):
            if entry["mode"] == "mask":
                self._draft.lose(key, "Cerco cannot mask a file, so it is hidden", entry["path"])
            self._add(_MASKED if entry["mode"] == "mask" else "denyRead", key, entry["path"])
        if section.get("allowGitConfig"):
            self._draft.add("extends", "git-config")
            reason = "Cerco removes the keys that could run a program"
            self._draft.note("filesystem.allowGitConfig", reason)
        if not is_disabled:
            depth = settings.get("mandatoryDenySearchDepth", _SEARCH_DEPTH)
            self._protect(depth, section.get("allowGitConfig", False))
        for frozen in self._frozen:
            self._rules.freeze(*frozen, self._holds_writable)
        self._check_grants()
        if self._level_at("/") == "read":
            self._draft.add("files.read", "/", "As in srt. Without it, other projects are hidden:")
        self._rules.write(self._level_at)

    def _add(self, name: str, key: str, text: str, is_literal: bool = False) -> None:
        path = re.sub(r"(?<=.)[/\\]\*\*$", "", text) if text != "/**" else "/"
        wildcards = "[*?]" if self._places.is_windows(path) else r"[][*?]"
        if is_literal:
            path = text
        elif re.search(wildcards, path.removeprefix("\\\\?\\")):
            self._add_glob(name, key, text, path)
            return
        if path.startswith("$"):
            self._draft.note(
                key, "srt expands no variables, so this is a name like any other", text
            )
        if name.startswith("deny"):
            place = self._rules.limit(key, path)
        elif self._is_linked(path):
            self._draft.lose(key, "srt does not follow this link and Cerco would: left out", text)
            return
        elif place := self._rules.grant(key, path):
            self._grants.append((name, place))
        if place:
            self._paths[name].add(place.path)

    def _is_linked(self, text: str) -> bool:
        try:
            return self._places.at(self._places.spelled(text)).is_linked
        except ValueError:
            return False

    def _add_glob(self, name: str, key: str, text: str, pattern: str) -> None:
        if name.startswith("allow"):
            self._draft.lose(key, "Cerco grants no globs, so it is left out", text)
            return
        self._draft.note(key, "Cerco's search for matches does not enter links to folders", text)
        try:
            pattern = _in_cercos_syntax(self._places.spelled(pattern))
        except ValueError as error:
            self._draft.lose(key, f"a policy cannot name it ({error})", text)
            return
        if name == "denyWrite":
            self._frozen.append((key, text, pattern))
        else:
            self._rules.hide(key, text, pattern)

    def _holds_writable(self, folder: str) -> bool:
        within = [path for path in self._paths["allowWrite"] if is_within(path, folder)]
        return any(self._level_at(path) == "write" for path in (folder, *within))

    def _protect(self, depth: int, allows_git_config: bool) -> None:
        names = [
            n for n in _ALWAYS_READ_ONLY.split() if n != ".git/config" or not allows_git_config
        ]
        places, remark = self._places, "srt keeps these read-only:"
        if not self._paths["allowWrite"]:
            return
        for name in (*names, *self._nested(places.workspace_on_disk, "", names, depth - 1)):
            path = places.at(name).path
            if self._level_at(path) == "write" and name not in _BUILT_IN:
                self._rules.limit("filesystem", name, remark)
            self._paths["denyWrite"].add(path)
        self._draft.note(
            "filesystem",
            "srt's read-only names are listed for the workspace's top and the folders that have "
            "them now. Its own writable folders, such as /tmp/claude, are left out",
        )

    def _nested(self, folder: str, prefix: str, names: list[str], depth: int) -> Iterator[str]:
        disk = self._places.disk
        for entry in sorted(disk.names(folder)) if depth else ():
            child = child_of(folder, entry)
            if entry not in (".git", "node_modules") and disk.entry(child).kind == "folder":
                present = [name for name in names if name.split("/")[0] in disk.names(child)]
                for name in present:
                    if disk.entry(disk.resolve(f"{child}/{name}").path).exists:
                        yield f"./{prefix}{entry}/{name}"
                yield from self._nested(child, f"{prefix}{entry}/", names, depth - 1)

    def _level_at(self, path: str) -> Level:
        hidden = deepest(path, self._paths["denyRead"])
        # A grant counts only from the deepest denyRead down, and wins on that very path.
        within = [each for each in (path, *ancestors(path)) if len(each) >= hidden]
        shown, writable = (
            [len(each) for each in within if each in self._paths[name]]
            for name in ("allowRead", "allowWrite")
        )
        # On Linux it mounts the writable grants back, and then the read-only ones over them.
        if hidden and sys.platform == "linux" and writable:
            shown, writable = writable, [] if shown and min(shown) < min(writable) else writable
        if deepest(path, self._paths[_MASKED]) or (hidden and not shown):
            return "deny"
        return "write" if writable and not deepest(path, self._paths["denyWrite"]) else "read"

    def _check_grants(self) -> None:
        for name, place in self._grants:
            key, level = f"filesystem.{name}", self._level_at(place.path)
            if name == "allowWrite" and deepest(place.path, self._paths["denyWrite"]):
                self._draft.note(key, "a denyWrite at or above it wins", place.written)
            elif name == "allowWrite" and level == "read":
                reason = "as in srt on Linux, an allowRead above it makes it read-only"
                self._draft.note(key, reason, place.written)
            elif level == "deny" and not deepest(place.path, self._paths[_MASKED]):
                reason = "Cerco cannot grant writing without reading, so it stays hidden"
                self._draft.lose(key, reason, place.written)


def _path_in(entry: object, name: str) -> tuple[str, bool]:
    """An entry's path, and whether it is marked as no glob."""
    match entry:
        case str():
            return entry, False
        case {"path": str(path), "literal": True, **rest} if not rest:
            return path, True
    raise PolicyError(
        f'filesystem.{name} must be a list, with text in quotes or {{"path": "...", "literal": '
        "true} for each entry."
    )


def _in_cercos_syntax(pattern: str) -> str:
    """In srt, braces and [! are plain text, and ** crosses folders even beside other text."""
    pattern = re.sub(r"\[!([^]]*)\]", lambda found: f"[{found[1]}!]" if found[1] else "!", pattern)
    pattern = with_plain_braces(pattern)
    pattern = re.sub(r"(?<=[^/*])\*\*/", "{,*/*\0/}", pattern)
    pattern = re.sub(r"(?<=[^/*])\*\*|\*\*(?=[^/*])", "{*,*/*\0/*}", pattern)
    return pattern.replace("\0", "*")
