"""Whether a version of a file in the inventory may stay. It goes by content, not by author."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial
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
    places_of,
    pointed_at,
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
# Not `resolve` or `octopus`, which are scripts that hand any option on.
_STRATEGIES = ("ort", "recursive", "ours", "subtree")
_APPLY_OPTIONS = (
    b"--whitespace",
    b"--ignore-",
    b"--directory",
    b"--exclude",
    b"--include",
    b"--reject",
    b"-C",
    b"-p",
)
_MOST_STEPS_UP = 40  # the `..` in one path


class Version(NamedTuple):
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
        """Whether their commits hold it, or another of their repositories does."""

    def configs_like(self, item: Item) -> Iterable[Version]:
        """Those that have passed, or were the person's, under this name in any repository."""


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
    """`before` is the last version that passed, if there was one."""
    if before and before[:2] == after[:2] and not after.mode & ~before.mode & 0o111:
        return PASSES
    found = _by_content(item, before, after, tree, scope)
    if not found.reason or after.kind == "other":
        return found
    # In another place, the same pointer or relative address would lead somewhere else.
    is_portable = item.role != "pointer" and not _leads_astray(item, after, tree, scope)
    if scope.was_there(item.path, after) or (is_portable and scope.is_persons(item, after)):
        return PASSES
    is_new = before is None or not before.content  # a copy begins as an empty file
    if is_new and item.role == "config" and is_portable and found.instead:
        return _as_moved(item, after, found, tree, scope)
    return found


def _as_moved(item: Item, after: Version, found: Verdict, tree: Tree, scope: Scope) -> Verdict:
    """A repository may have been moved or copied, and its config changed, before anyone looked.

    So a config with no earlier version is also compared with those of the other repositories. One
    counts only if this config has all of its risky settings, so nothing is ever added from it.
    """

    def settings_in(version: Version | None) -> set[Setting]:
        return set(gitconfig.parse_leniently(version.content if version else b""))

    wanted = settings_in(after)
    keys = [os.fsencode(each.key) for each in wanted - settings_in(found.instead)]
    for other in scope.configs_like(item):
        if any(key in other.content.lower() for key in keys):
            theirs = _by_content(item, other, after, tree, scope)
            if not theirs.reason:
                return PASSES
            if settings_in(found.instead) < settings_in(theirs.instead) <= wanted:
                found = theirs
    return found


def _by_content(
    item: Item, before: Version | None, after: Version, tree: Tree, scope: Scope
) -> Verdict:
    refused = Verdict(_REASONS[item.role], before)
    if after.kind != "file":
        return refused
    old = before.content if before and before.kind == "file" else b""
    if item.role in ("config", "include"):
        return _config(item, old, after, tree, scope) or refused
    if item.role == "todo":
        return _todo(item, old, after, tree, scope) or refused
    if item.role == "index":
        config = tree.read(tree.resolve(f"{item.data}/config").path) or b""
        return PASSES if stays_in_work_tree(after.content, config) else refused
    if item.role == "pointer":
        return PASSES if _leads_to_judged(item, before, after, tree, scope) else refused
    is_inert = item.role == "startup" and changes_only_inert_keys(item.path, old, after.content)
    return PASSES if is_inert else refused


def target_of(item: Item, pointer: Version, tree: Tree) -> str | None:
    written = _written_in(item, pointer)
    return written and tree.resolve(written).path


def _written_in(item: Item, pointer: Version) -> str | None:
    named = pointed_at(pointer.content, "" if name_of(item.path) == "commondir" else "gitdir: ")
    return named and join(parent_of(item.path), named)


def _stays_in_sight(path: str, tree: Tree, scope: Scope) -> bool:
    """Whether the agent cannot change where a path leads, or what is there, without a verdict.

    It could if the path went through a private folder, which may become a link at any time.
    """
    names = path.split("/")
    turns = [at for at, name in enumerate(names) if name == ".."]
    if len(turns) > _MOST_STEPS_UP:
        return False
    end, links = tree.resolve(path)
    steps = (end, *links, *(tree.resolve("/".join(names[:at]) or "/").path for at in turns))
    return all(scope.is_judged(step) or scope.is_out_of_reach(step) for step in steps)


def _places_from_any_top(address: str, top: str, scope: Scope) -> list[str] | None:
    """Every work tree of a repository obeys its config, and a new one may lie at any depth."""
    names = [name for name in address.split("/") if name not in ("", ".")]
    if join(top, address) == address or ".." not in names:
        return places_of(address, top)
    steps_up = names.count("..")
    if ".." in (rest := names[steps_up:]):
        return None
    tops = (top, *filter(scope.is_judged, ancestors(top)))
    starts = {start for each in tops for start in islice(ancestors(each), steps_up)}
    return [place for start in starts for place in places_of("/".join(rest) or ".", start)]


def _leads_to_judged(
    item: Item, before: Version | None, after: Version, tree: Tree, scope: Scope
) -> bool:
    written = _written_in(item, after)
    if written is None:
        # Git refuses a `.git` file without a path, and looks no further. Caches make use of that.
        return before is None and name_of(item.path) != "commondir"
    name, target = name_of(item.path), tree.resolve(written).path
    is_worktree = name == "commondir" and parent_of(parent_of(item.path)) == f"{target}/worktrees"
    return (
        (name.lower() == ".git" or is_worktree)
        and tree.kind(f"{target}/HEAD") == "file"
        and scope.is_judged(target)
        and _stays_in_sight(written, tree, scope)
    )


def _may_lead(item: Item, tree: Tree, scope: Scope, setting: Setting, named: str) -> bool:
    if setting.key in ("bare", "mirror"):
        # In a work tree, the first makes relative paths start from any folder, and the second makes
        # a plain push delete branches.
        return item.role == "config" and "/.git/" not in item.path.lower()
    if setting.key == "worktree":  # the host's next checkout writes there
        folder = parent_of(item.path)
        path = tree.resolve(written := join(folder, named)).path
        is_own = item.role == "config" and "/.git/" not in f"{path}/".lower()
        # Git finds a `.git` from below its folder too, and would start relative hooks from there.
        is_own = is_own and (name_of(folder).lower() != ".git" or path == parent_of(folder))
        if not is_own or not _stays_in_sight(written, tree, scope):
            return False
        # A submodule of another worktree, which points back from where no agent can write.
        is_twin = "/worktrees/" in folder and _points_back(path, folder, tree)
        return scope.is_judged(path) or is_twin
    places = _places_from_any_top(named, item.top, scope)
    return places is not None and all(
        _stays_in_sight(place, tree, scope) and not _leads_out(place, tree, scope)
        for place in places
    )


def _leads_out(place: str, tree: Tree, scope: Scope) -> bool:
    """Whether a link that the agent can reach leads from there to where nothing is judged."""
    path, links = tree.resolve(place)
    return not scope.is_judged(path) and any(map(scope.is_judged, links))


def _leads_astray(item: Item, after: Version, tree: Tree, scope: Scope) -> bool:
    is_config = item.role in ("config", "include")
    for each in gitconfig.parse_leniently(after.content) if is_config else ():
        is_set = each.pattern in ("core.bare", "remote.*.mirror") and each.value != "false"
        if is_set and not _may_lead(item, tree, scope, each, "."):
            return True
        folder = folder_named_by(each.value or "")
        leads = each.pattern in ("core.worktree", "submodule.*.gitdir", *ADDRESSES, *REMOTE_NAMES)
        if leads and folder and not _may_lead(item, tree, scope, each, folder):
            return True
    return False


def _config(item: Item, old: bytes, after: Version, tree: Tree, scope: Scope) -> Verdict | None:
    """None if git may read it otherwise than Cerco does."""
    may_lead = partial(_may_lead, item, tree, scope)
    text = os.fsdecode(after.content)
    try:
        earlier = gitconfig.parse_leniently(old)
        safe = without_active_changes(earlier, text, may_lead)
        changed = set(gitconfig.parse(text)).symmetric_difference(gitconfig.parse(safe))
    except ValueError:
        return None
    if safe == text:
        return PASSES
    return Verdict(reason_against(changed), after._replace(content=os.fsencode(safe)))


def reason_against(settings: Iterable[Setting]) -> str:
    names = sorted({each.name[:80] for each in settings})
    listed = ", ".join(names[:3]) + (" and others" if len(names) > 3 else "")
    return f"{listed} could make git run a program or use another file"


def _todo(item: Item, old: bytes, after: Version, tree: Tree, scope: Scope) -> Verdict | None:
    """None if it does not pass, and no part of it may stay."""
    match name_of(item.path):
        case "strategy":  # any other is the name of a program
            passes = os.fsdecode(after.content).strip() in _STRATEGIES
        case "opts":
            passes = _has_own_strategy(after.content)
        case "apply-opt":
            options = filter(bytes.strip, after.content.split(b"'"))
            passes = all(each.startswith(_APPLY_OPTIONS) for each in options)
        case "MERGE_RR":
            return _with_only_work_files(item, after, tree, scope)
        case "gitdir":
            passes = _names_own_worktree(item, after.content, tree, scope)
        case _:
            return _without_new_commands(old, after)
    return PASSES if passes else None


def _has_own_strategy(options: bytes) -> bool:
    try:
        settings = gitconfig.parse(os.fsdecode(options))
    except ValueError:
        return False
    return all(each.value in _STRATEGIES for each in settings if each.key == "strategy")


def _with_only_work_files(item: Item, merge_rr: Version, tree: Tree, scope: Scope) -> Verdict:
    """The next commit copies each file into `.git`, or overwrites it if it has a conflict."""
    conflicts = conflicts_in(merge_rr.content)
    kept = [
        f"{number}\t{path}\0"
        for number, path in conflicts[:MOST_CONFLICTS]
        if number.replace(".", "", 1).isalnum()
        and tree.resolve(file := f"{item.top}/{path}") == (file, ())
        and "/.git/" not in f"/{path}/".lower()
        and scope.is_judged(file)
        and not scope.is_denied(file)
        and not (tree.read(file) or b"").startswith(HELD_CONFLICT)
    ]
    if len(kept) == len(conflicts):
        return PASSES
    return Verdict(_REASONS["todo"], merge_rr._replace(content=os.fsencode("".join(kept))))


def _names_own_worktree(item: Item, gitdir: bytes, tree: Tree, scope: Scope) -> bool:
    """`git worktree repair` would write to any other folder, and `remove` then delete it."""
    folder = parent_of(item.path)
    written = join(folder, os.fsdecode(gitdir).partition("\0")[0].rstrip().removesuffix("/.git"))
    top = tree.resolve(written).path
    if "\n" in written + top:  # git copies the path into a rebase's list
        return False
    is_elsewhere = scope.is_out_of_reach(top) and bool(tree.names(top))
    return not is_elsewhere or _points_back(top, folder, tree)


def _points_back(top: str, git_folder: str, tree: Tree) -> bool:
    back = pointed_at(tree.read(f"{top}/.git"), "gitdir: ")
    return back is not None and tree.resolve(join(top, back)).path == git_folder


def _without_new_commands(old: bytes, after: Version) -> Verdict:
    known = set(old.split(b"\n"))
    lines = after.content.split(b"\n")
    kept = [line for line in lines if line in known or line.split()[:1] not in ([b"x"], [b"exec"])]
    if kept == lines:
        return PASSES
    return Verdict(_REASONS["todo"], after._replace(content=b"\n".join(kept)))
