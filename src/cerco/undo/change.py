"""Describes edits to a person or a program, and warns of those that the host may later execute.

The warning is a guide for a reviewer. The protection is in `protected`.
"""

import functools
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Literal, NamedTuple

from cerco.core.judge.editors import STARTUP_FILES
from cerco.undo.boundary import Boundary
from cerco.undo.edits import Edits
from cerco.undo.entries import Edit, Entry, is_file, is_folder, is_link
from cerco.undo.objects import Objects
from cerco.undo.protected import EditOrigin, held_back
from cerco.undo.runs import RunRecord

Status = Literal["added", "modified", "deleted"]
Kind = Literal["file", "folder", "link", "fifo", "socket", "device"]
_STATUSES: tuple[Status, ...] = ("added", "modified", "deleted")
_KINDS: dict[int, Kind] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "folder",
    stat.S_IFLNK: "link",
    stat.S_IFIFO: "fifo",
    stat.S_IFSOCK: "socket",
    stat.S_IFCHR: "device",
}
_GIT_DATA = re.compile(
    r"(^|/)\.git(/(modules|worktrees)/[^/]+)?"
    r"(/(objects|refs|logs|branches|info|rr-cache)(/.*)?|/hooks(/[^/]*\.sample)?"
    r"|/([A-Z_]+|index|packed-refs|description|shallow))?\Z"
)

# Their programs ask first, or wait for a key, so the judge leaves these alone.
_AFTER_ASKING = r"""\.envrc | \.nvimrc | \.nvim\.lua | \.dir-locals\.el | \.vscode/launch\.json
    | \.zed/tasks\.json | \.devcontainer/.*"""
# Matched against the end of a path, from the start of a name. The first match counts.
_BY_NAME = {
    "git configuration, which can run programs": r"""
        \.git | \.git/(.*/)?(config|config\.worktree|commondir|info/attributes)
        | \.gitmodules | \.gitattributes | \.gitconfig | \.lfsconfig""",
    "a git hook": r"""
        \.git/(.*/)?hooks/.*(?<!\.sample) | \.(githooks|husky)/.* | \.pre-commit-config\.ya?ml
        | \.?lefthook(-local)?\.(ya?ml|toml|json)""",
    "a CI script": r"""
        \.(github|gitea|forgejo)/(workflows|actions)/.* | \.(circleci|buildkite|woodpecker|ci)/.*
        | (\.gitlab-ci|\.travis|\.drone|\.woodpecker|\.?appveyor|azure-pipelines|cloudbuild
            |bitbucket-pipelines|buildspec|action)\.ya?ml | Jenkinsfile""",
    "run by an editor, a shell or an agent": "|".join(
        [*(re.escape(name) + "(/.*)?" for name in STARTUP_FILES.split()), _AFTER_ASKING]
    ),
    "a build script": r"""
        (GNU)?makefile(\.[a-z]+)? | [^/]*\.(mk|cmake|gradle|gradle\.kts|gemspec|bzl|nix|ninja)
        | [^/]*\.((cs|fs|vb|vcx)proj|targets|props|gyp|tf) | CMakeLists\.txt | meson\.build
        | configure(\.ac)? | (BUILD|WORKSPACE|MODULE)\.bazel | (?-i:BUILD|WORKSPACE) | \.bazelrc
        | \.?justfile | Taskfile\.ya?ml | (Rake|Gem|Pod|Vagrant|Brew|Proc)file | SConstruct
        | (Docker|Container)file(\.[^/]*)? | (docker-)?compose(\.[^/]*)?\.ya?ml
        | setup\.(py|cfg) | pyproject\.toml | tox\.ini | (noxfile|conftest)\.py | Pipfile
        | requirements[^/]*\.txt | package\.json | \.(npmrc|yarnrc|yarnrc\.yml|pnpmfile\.cjs)
        | [^/]*\.config\.[cm]?[jt]s | (gulp|grunt)file\.[cm]?[jt]s | composer\.json | mix\.exs
        | Cargo\.toml | build\.(rs|zig|sbt|xml) | \.cargo/config(\.toml)? | go\.mod | pom\.xml
        | gradlew | mvnw | gradle-wrapper\.(jar|properties) | \.mvn/.* | Package\.swift""",
    "run when Python starts": r"site-packages/[^/]*\.pth | (site|user)customize\.py",
    "a shell script": r"[^/]*\.(sh|bash|zsh|fish|ps1|bat|cmd)",
}


class Change(NamedTuple):
    """One changed path, relative to the workspace."""

    path: str
    status: Status
    kind: Kind  # what it is now, or was until deleted
    warning: str | None  # why the host may later execute it
    protected: bool  # `apply` and `undo` do not make this change


def kind_of(entry: Entry) -> Kind:
    return _KINDS[stat.S_IFMT(entry.mode)]


def describe(
    edits: Sequence[Edit], boundary: Boundary, objects: Objects, run: RunRecord
) -> list[Change]:
    return list(describe_each(edits, boundary, objects, run))


def describe_each(
    edits: Sequence[Edit], boundary: Boundary, objects: Objects, run: RunRecord
) -> Iterator[Change]:
    next_edits = edits if run.kind == "review" else Edits.of(edits).backward()
    origin = EditOrigin(
        run.is_original,
        run.vouched,
        notes_judged=run.notes_judged,
        is_only_listed=run.kind != "review",
    )
    protected = held_back(next_edits, boundary, objects, origin)
    del next_edits
    for edit in edits:
        yield change_of(edit, objects.get, protected=edit.path in protected)


def change_of(edit: Edit, content: Callable[[bytes], bytes], *, protected: bool) -> Change:
    """`content` looks up a digest, and is asked only for the target of a link."""
    path, before, after, _ = edit
    entry = after or before
    assert entry is not None
    status: Status = "deleted" if after is None else "added" if before is None else "modified"
    risk = _risk_of(edit, content(entry.digest) if is_link(after) else b"")
    return Change(os.fsdecode(path) or ".", status, kind_of(entry), risk, protected)


def tally(changes: Iterable[Change], words: Sequence[str] = _STATUSES) -> str:
    """For example "2 added, 1 deleted, 9 in .git"."""
    counts = Counter("git" if is_git_data(each) else each.status for each in unimplied(changes))
    named = zip(_STATUSES, words, strict=True)
    parts = [f"{counts[status]:,} {word}" for status, word in named if counts[status]]
    if in_git := counts["git"]:
        parts.append(f"{in_git:,} in .git")
    return ", ".join(parts)


def unimplied(changes: Iterable[Change]) -> Iterator[Change]:
    """Drops the `implied_folders`, each of which comes right before something that it holds."""
    for change, following in pairwise(chain(changes, [None])):
        is_parent = change and following and following.path.rpartition("/")[0] == change.path
        if change and (change.status == "modified" or not is_parent):
            yield change


def implied_folders(changes: Sequence[Change]) -> set[str]:
    """Returns the folders that only come or go with what they hold."""
    parents = {each.path.rpartition("/")[0] for each in changes}
    return {each.path for each in changes if each.status != "modified" and each.path in parents}


def is_git_data(change: Change) -> bool:
    """Tells whether it is git's own bookkeeping, which would bury the other changes."""
    return bool(_GIT_DATA.search(change.path)) and not change.warning and not change.protected


@functools.cache
def _risky_names() -> re.Pattern[bytes]:
    choices = "|".join(f"(?P<n{n}>{each})" for n, each in enumerate(_BY_NAME.values()))
    return re.compile(f"(?:^|/)(?:{choices})\\Z".encode(), re.VERBOSE | re.IGNORECASE | re.DOTALL)


def _risk_of(edit: Edit, target: bytes) -> str | None:
    """`target` is where the path now leads, if it is a link."""
    path, before, after, _ = edit
    if after is None or is_folder(after):
        return None
    if is_file(after) and after.mode & (stat.S_ISUID | stat.S_ISGID):
        return "runs as its owner or group (setuid or setgid)"
    if match := _risky_names().search(path[-1024:]):
        return list(_BY_NAME)[int((match.lastgroup or "n0")[1:])]
    if is_link(after):
        return "a link that leads out of the workspace" if _leads_out(path, target) else None
    is_sample = path.endswith(b".sample") and b".git/" in path
    if is_file(after) and after.mode & 0o111 and not is_sample:
        was_executable = before is not None and is_file(before) and before.mode & 0o111
        return "an executable" if was_executable else "a new executable"
    return None


def _leads_out(path: bytes, target: bytes) -> bool:
    depth = path.count(b"/")
    for part in target.split(b"/"):
        if part == b"..":
            depth -= 1
        elif part not in (b"", b"."):
            depth += 1
        if depth < 0:
            return True
    return target.startswith(b"/")
