"""Whether a version of a file in the inventory may stay. It goes by content, not by author."""

from __future__ import annotations

import os
from collections.abc import Iterable
from itertools import islice

from cerco.core.git import gitconfig
from cerco.core.git.gitconfig import Setting
from cerco.core.git.index import stays_in_work_tree
from cerco.core.host.light_typing import NamedTuple, Protocol
from cerco.core.host.paths import ancestors, name_of, parent_of
from cerco.core.judge.editors import changes_only_inert_keys
from cerco.core.judge.inventory import (
    MOST_CONFLICTS,
    Item,
    conflicts_in,
    join,
    path_in_pointer,
    places_of,
)
from cerco.core.judge.places import Tree
from cerco.core.judge.settings import (
    ADDRESSES,
    REMOTE_NAMES,
    folder_named_by,
    without_active_changes,
)

LARGEST_JUDGED = gitconfig.LARGEST_CONFIG
# The stand-in for a file with a conflict. No format can be read past its first line.
HELD_CONFLICT = b"""<<<<<<< This file has a conflict, which Cerco holds. See cerco diff --held.
=======
>>>>>>> Take one side with git checkout --ours or --theirs, or resolve it outside.
"""
# `resolve` and `octopus` are left out, since they are scripts that hand any option on.
_STRATEGIES = ("ort", "recursive", "ours", "subtree")
_APPLY_OPTIONS = tuple(
    b"--whitespace --ignore- --directory --exclude --include --reject -C -p".split()
)
_MOST_STEPS_UP = 40  # the `..` in one path


class Version(NamedTuple):
    """What is at a path at one moment."""

    kind: str  # "file", "link", or "other": a pipe, or a file that is unreadable or too large
    content: bytes = b""  # a link's target; for "other", whatever tells it from the next one
    mode: int = 0o644


class Verdict(NamedTuple):
    reason: str = ""  # why it does not pass; empty if it does
    instead: Version | None = None  # what may be there; None for nothing


class Scope(Protocol):
    """What the judge must know of the run and of the person."""

    def is_judged(self, path: str) -> bool:
        """Whether the agent's changes there come before the judge."""

    def is_out_of_reach(self, path: str) -> bool:
        """Whether the agent cannot have written there."""

    def is_denied(self, path: str) -> bool:
        """Whether it is in a work tree, but hidden from the agent."""

    def was_there(self, path: str, version: Version) -> bool:
        """Whether the person has had this version at this very path, or has let it in."""

    def is_persons(self, item: Item, version: Version) -> bool:
        """Whether one of the person's commits holds it, or another of their repositories does."""

    def configs_like(self, item: Item) -> Iterable[Version]:
        """The accepted versions of the configs with this role and name, in any repository."""


PASSES = Verdict()
_REASONS = {
    "hook": "git would run it as a hook",
    "program": "git's settings make it run this file",
    "include": "git reads it as part of its config",
    "startup": "an editor, a shell or an agent would run it on opening the folder",
    "policy": "it would be the policy of later runs",
    "remote": "git would take it for a remote's address",
    "link": "git or an editor would follow this link or reference to what it runs or writes",
    "pointer": "it sends git to a repository that Cerco cannot check",
    "config": "git could run a program that it names",
    "todo": "a later git would run a program, or change a file, that it names",
    "deep": "it lies too deep for Cerco to check the repository or the links in it",
    "index": "it sends `git status` to a folder outside the work tree",
}


def verdict(
    item: Item, before: Version | None, after: Version, tree: Tree, scope: Scope
) -> Verdict:
    """Judge `after`. `before` is the last version that passed, if there was one."""
    if before and (before.kind, before.content) == (after.kind, after.content):
        became_executable = after.mode & ~before.mode & 0o111
        if not became_executable:
            return PASSES
    case = _Case(item, after, tree, scope)
    found = case.judge_content(before)
    if not found.reason or after.kind == "other":
        return found
    # In another place, the same pointer or relative address would lead somewhere else.
    is_portable = item.role != "pointer" and not case.leads_astray()
    if scope.was_there(item.path, after) or (is_portable and scope.is_persons(item, after)):
        return PASSES
    is_new = before is None or not before.content  # a copy begins as an empty file
    if is_new and item.role == "config" and is_portable and found.instead:
        return case.judge_as_moved(found)
    return found


def target_of(item: Item, pointer: Version, tree: Tree) -> str | None:
    """The resolved path to which a `.git` or `commondir` file leads."""
    written = _written_in(item, pointer)
    return written and tree.resolve(written).path


def reason_against(settings: Iterable[Setting]) -> str:
    names = sorted({each.name[:80] for each in settings})
    listed = ", ".join(names[:3]) + (" and others" if len(names) > 3 else "")
    return f"{listed} could make git run a program or use another file"


class _Case:
    """One new version of one item, and the rules for each role."""

    def __init__(self, item: Item, after: Version, tree: Tree, scope: Scope) -> None:
        self._item, self._after = item, after
        self._tree, self._scope = tree, scope

    def judge_content(self, before: Version | None) -> Verdict:
        item, after, tree = self._item, self._after, self._tree
        refused = Verdict(_REASONS[item.role], before)
        if after.kind != "file":
            return refused
        old = before.content if before and before.kind == "file" else b""
        match item.role:
            case "config" | "include":
                return self._judge_config(old) or refused
            case "todo":
                return self._judge_todo(old) or refused
            case "index":
                config = tree.read(tree.resolve(f"{item.data}/config").path) or b""
                passes = stays_in_work_tree(after.content, config)
            case "pointer":
                passes = self._is_safe_pointer(is_new=before is None)
            case "startup":
                passes = changes_only_inert_keys(item.path, old, after.content)
            case _:
                passes = False
        return PASSES if passes else refused

    def judge_as_moved(self, found: Verdict) -> Verdict:
        """Improve on `found`, the verdict on a config that has no earlier version.

        Its repository may have been moved or copied before anyone looked, so it is compared with
        the other repositories' configs. One counts only if this config has all of its risky
        settings, so nothing is ever added from it.
        """
        wanted = _settings_in(self._after)
        keys = [os.fsencode(each.key) for each in wanted - _settings_in(found.instead)]
        for other in self._scope.configs_like(self._item):
            if any(key in other.content.lower() for key in keys):
                theirs = self.judge_content(other)
                if not theirs.reason:
                    return PASSES
                if _settings_in(found.instead) < _settings_in(theirs.instead) <= wanted:
                    found = theirs
        return found

    def leads_astray(self) -> bool:
        """Whether this is a config that, where it lies now, sends git to a forbidden folder."""
        if self._item.role not in ("config", "include"):
            return False
        for each in gitconfig.parse_leniently(self._after.content):
            if each.pattern in ("core.bare", "remote.*.mirror"):
                if each.value != "false" and not self._may_lead(each, "."):
                    return True
            elif each.pattern in ("core.worktree", "submodule.*.gitdir", *ADDRESSES, *REMOTE_NAMES):
                folder = folder_named_by(each.value or "")
                if folder and not self._may_lead(each, folder):
                    return True
        return False

    def _judge_config(self, old: bytes) -> Verdict | None:
        """Returns None if git may read the config otherwise than Cerco does."""
        text = os.fsdecode(self._after.content)
        try:
            safe = without_active_changes(gitconfig.parse_leniently(old), text, self._may_lead)
            changed = set(gitconfig.parse(text)).symmetric_difference(gitconfig.parse(safe))
        except ValueError:
            return None
        if safe == text:
            return PASSES
        return Verdict(reason_against(changed), self._after._replace(content=os.fsencode(safe)))

    def _may_lead(self, setting: Setting, named: str) -> bool:
        """Whether this setting may send git to the folder that it has `named`."""
        item = self._item
        if setting.key in ("bare", "mirror"):
            # In a work tree, the first makes relative paths start from any folder, and the second
            # makes a plain push delete branches.
            return item.role == "config" and "/.git/" not in item.path.lower()
        if setting.key == "worktree":
            return item.role == "config" and self._may_be_work_tree(named)
        places = self._places_from_any_top(named)
        return places is not None and all(
            self._stays_in_sight(place) and not self._is_linked_out(place) for place in places
        )

    def _may_be_work_tree(self, named: str) -> bool:
        """Whether the host's next checkout may write to the folder in `core.worktree`."""
        git_folder = parent_of(self._item.path)
        written = join(git_folder, named)
        top = self._tree.resolve(written).path
        if "/.git/" in f"{top}/".lower():
            return False
        # Git finds a `.git` from below its folder too, and would start relative hooks from there.
        if name_of(git_folder).lower() == ".git" and top != parent_of(git_folder):
            return False
        if not self._stays_in_sight(written):
            return False
        # It may be a submodule of another worktree, and point back from where no agent can write.
        is_submodule = "/worktrees/" in git_folder and self._points_back(top, git_folder)
        return self._scope.is_judged(top) or is_submodule

    def _places_from_any_top(self, address: str) -> list[str] | None:
        """Everywhere that a local address may lead, or None if that cannot be told.

        Every work tree of a repository obeys its config, and a new one may lie at any depth.
        """
        top = self._item.top
        names = [name for name in address.split("/") if name not in ("", ".")]
        if join(top, address) == address or ".." not in names:
            return places_of(address, top)
        steps_up = names.count("..")
        rest = names[steps_up:]
        if ".." in rest:
            return None
        tops = (top, *filter(self._scope.is_judged, ancestors(top)))
        starts = {start for each in tops for start in islice(ancestors(each), steps_up)}
        return [place for start in starts for place in places_of("/".join(rest) or ".", start)]

    def _stays_in_sight(self, path: str) -> bool:
        """Whether the agent cannot change where a path leads, or what is there, without a verdict.

        It could if the path went through a private folder, which may become a link at any time.
        """
        tree, scope = self._tree, self._scope
        names = path.split("/")
        turns = [at for at, name in enumerate(names) if name == ".."]
        if len(turns) > _MOST_STEPS_UP:
            return False
        end, links = tree.resolve(path)
        steps = (end, *links, *(tree.resolve("/".join(names[:at]) or "/").path for at in turns))
        return all(scope.is_judged(step) or scope.is_out_of_reach(step) for step in steps)

    def _is_linked_out(self, place: str) -> bool:
        """Whether a link that the agent can reach leads from there to where nothing is judged."""
        path, links = self._tree.resolve(place)
        return not self._scope.is_judged(path) and any(map(self._scope.is_judged, links))

    def _is_safe_pointer(self, *, is_new: bool) -> bool:
        """Whether this `.git` or `commondir` file leads to a repository that is judged too."""
        path, name = self._item.path, name_of(self._item.path)
        written = _written_in(self._item, self._after)
        if written is None:
            # Git refuses a `.git` file without a path, and looks no further. Caches rely on that.
            return is_new and name != "commondir"
        target = self._tree.resolve(written).path
        is_worktree = name == "commondir" and parent_of(parent_of(path)) == f"{target}/worktrees"
        return (
            (name.lower() == ".git" or is_worktree)
            and self._tree.kind(f"{target}/HEAD") == "file"
            and self._scope.is_judged(target)
            and self._stays_in_sight(written)
        )

    def _judge_todo(self, old: bytes) -> Verdict | None:
        """Returns None if no part of the file may stay."""
        content = self._after.content
        match name_of(self._item.path):
            case "strategy":  # any other is the name of a program
                passes = os.fsdecode(content).strip() in _STRATEGIES
            case "opts":
                passes = _has_own_strategy(content)
            case "apply-opt":
                options = filter(bytes.strip, content.split(b"'"))
                passes = all(each.startswith(_APPLY_OPTIONS) for each in options)
            case "MERGE_RR":
                return self._judge_conflicts()
            case "gitdir":
                passes = self._names_own_worktree()
            case _:
                return _without_new_commands(old, self._after)
        return PASSES if passes else None

    def _judge_conflicts(self) -> Verdict:
        """MERGE_RR may list only the agent's own files in the work tree.

        The next commit copies each of them into `.git`, or overwrites it if it has a conflict.
        """
        conflicts = conflicts_in(self._after.content)
        kept = [
            f"{number}\t{path}\0"
            for number, path in conflicts[:MOST_CONFLICTS]
            if number.replace(".", "", 1).isalnum() and self._is_work_file(path)
        ]
        if len(kept) == len(conflicts):
            return PASSES
        return Verdict(_REASONS["todo"], self._after._replace(content=os.fsencode("".join(kept))))

    def _is_work_file(self, relative: str) -> bool:
        path = f"{self._item.top}/{relative}"
        return (
            self._tree.resolve(path) == (path, ())
            and "/.git/" not in f"/{relative}/".lower()
            and self._scope.is_judged(path)
            and not self._scope.is_denied(path)
            and not (self._tree.read(path) or b"").startswith(HELD_CONFLICT)
        )

    def _names_own_worktree(self) -> bool:
        """`git worktree repair` would write to any other folder, and `remove` then delete it."""
        git_folder = parent_of(self._item.path)
        named = os.fsdecode(self._after.content).partition("\0")[0].rstrip()
        written = join(git_folder, named.removesuffix("/.git"))
        top = self._tree.resolve(written).path
        if "\n" in written + top:  # git copies the path into a rebase's list
            return False
        is_elsewhere = self._scope.is_out_of_reach(top) and bool(self._tree.names(top))
        return not is_elsewhere or self._points_back(top, git_folder)

    def _points_back(self, top: str, git_folder: str) -> bool:
        back = path_in_pointer(self._tree.read(f"{top}/.git"), "gitdir: ")
        return back is not None and self._tree.resolve(join(top, back)).path == git_folder


def _settings_in(config: Version | None) -> set[Setting]:
    return set(gitconfig.parse_leniently(config.content if config else b""))


def _written_in(item: Item, pointer: Version) -> str | None:
    prefix = "" if name_of(item.path) == "commondir" else "gitdir: "
    named = path_in_pointer(pointer.content, prefix)
    return named and join(parent_of(item.path), named)


def _has_own_strategy(options: bytes) -> bool:
    try:
        settings = gitconfig.parse(os.fsdecode(options))
    except ValueError:
        return False
    return all(each.value in _STRATEGIES for each in settings if each.key == "strategy")


def _without_new_commands(old: bytes, after: Version) -> Verdict:
    """A rebase's list keeps only those `exec` lines that it had before."""
    known = set(old.split(b"\n"))
    lines = after.content.split(b"\n")
    kept = [line for line in lines if line in known or line.split()[:1] not in ([b"x"], [b"exec"])]
    if kept == lines:
        return PASSES
    return Verdict(_REASONS["todo"], after._replace(content=b"\n".join(kept)))
