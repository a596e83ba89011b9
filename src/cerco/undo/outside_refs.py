"""Git's references that moved during a run, where git's data lies outside the workspace.

In a subfolder or a linked worktree a run can commit, reset and delete branches, and no checkpoint
holds that. Cerco writes nothing outside the workspace and never runs git on the repository, so it
only notes what moved, and gives the person the commands that put it back.

The references at the start are kept beside the run's record until it ends. A reftable is not read.
"""

from __future__ import annotations

import contextlib
import os

from cerco.core.git.checkouts import data_of, git_folder_of
from cerco.core.git.refs import LARGEST_TABLE, git_folders_of, is_object_name, moves_in
from cerco.core.host import fs, light_json
from cerco.core.host.disk import Disk
from cerco.core.host.files import read_small
from cerco.core.host.light_typing import NamedTuple
from cerco.core.host.paths import ancestors, is_within
from cerco.core.host.text import printable, shell_word
from cerco.undo.runs import RunRecord
from cerco.undo.store import CheckpointStore

_FOLDERS = ("refs/heads", "refs/tags")
# Each entry of the stash counts as a reference of its own, with its commit after this.
_STASH = "refs/stash@"
_MOST_FILES = 100_000
_MOST_NAMED = 50
_LARGEST_LOOSE = 4096  # bytes in a reference's own file


class Move(NamedTuple):
    """A value is a commit, or for HEAD also a branch. It is empty if there was no such name."""

    name: str
    old: str
    new: str


def note_start(store: CheckpointStore, run: RunRecord) -> None:
    disk = Disk()
    folders = (git_folder_of(top, disk) for top in (store.workspace, *ancestors(store.workspace)))
    git_folder = next(filter(None, folders), None)
    if git_folder is None or is_within(git_folder, store.workspace):
        return
    # The pointers may be an agent's work, so only a folder that the policy grants is read.
    data = disk.resolve(data_of(git_folder)).path
    if any(is_within(data, path) for path in run.boundary["writable"]):
        start = {"git_folder": git_folder, "data": data, "refs": _read_refs(git_folder, data)}
        others = (folder for folder in git_folders_of(data) if folder != git_folder)
        start["others"] = {folder: len(moves_in(f"{folder}/logs/HEAD")) for folder in others}
        store.write(f"logs/{run.id}.refs", light_json.dumps(start))


def with_moves(store: CheckpointStore, run: RunRecord) -> RunRecord:
    """Returns the record of a live run with what has moved since it began."""
    try:
        start = light_json.loads(store.read(f"logs/{run.id}.refs"))
    except (FileNotFoundError, ValueError):
        return run
    git_folder, data, before = start["git_folder"], start["data"], start["refs"]
    after = _read_refs(git_folder, data)
    names = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
    if not names:
        return run
    from cerco.undo.idle import idle_periods

    idle, elsewhere = idle_periods(store, run.id), _reached_in(start.get("others", {}))
    moves = []
    for name in names:
        file = f"{git_folder}/HEAD" if name == "HEAD" else f"{data}/{name}"
        is_the_persons = _was_written_in(file, idle)
        if not is_the_persons and (name == "HEAD" or after.get(name) not in elsewhere):
            moves.append(Move(name, before.get(name, ""), after.get(name, "")))
    # A run can make any number of names, and each command reads the record. No lost name is cut.
    moves = [m for m in moves if m.old] + [m for m in moves if not m.old][:_MOST_NAMED]
    return run._replace(outside_git=(git_folder, data), moved_refs=tuple(map("\0".join, moves)))


def still_moved(store: CheckpointStore, run: RunRecord) -> list[Move]:
    """Returns the run's moves, without those that the person has put back."""
    if run.state == "running":
        run = with_moves(store, run)
    if not run.moved_refs:
        return []
    now = _read_refs(*run.outside_git)
    moves = (Move(*each.split("\0")) for each in run.moved_refs)
    return [move for move in moves if now.get(move.name, "") != move.old]


def ways_back(store: CheckpointStore, run: RunRecord, *, is_here: bool) -> list[str]:
    """Names each move with the command for it, for a person in the workspace if `is_here`."""
    if run.state == "running":
        run = with_moves(store, run)
    moves = still_moved(store, run)
    if not moves:
        return []
    git = "git" if is_here else f"git -C {shell_word(store.workspace)}"
    now = _read_refs(*run.outside_git)
    # HEAD can return only to a branch that is back, and must leave a branch before that goes.
    moves.sort(key=lambda move: (not move.old, move.name == "HEAD"))
    lines = []
    for move in moves[:_MOST_NAMED]:
        lines.append(_way_back(move, git, now.get("HEAD", "")))
        if now.get(move.name, "") != move.new:
            lines.append("  but it has moved again since the run, and that would be lost too")
    if len(moves) > _MOST_NAMED:
        record = f"{store.folder}/runs/{run.id}.json"
        lines.append(f"and {len(moves) - _MOST_NAMED:,} more, in {printable(record)}")
    heading = (
        "git's data lies outside the workspace, so Cerco cannot put back what moved there "
        "during the run. To do that yourself, in this order:"
    )
    return ["\n  ".join([heading, *lines])]


def _way_back(move: Move, git: str, head: str) -> str:
    name, old = shell_word(move.name), shell_word(move.old)
    if move.name.startswith(_STASH):
        if move.old:
            return f"the stash lost {old[:12]}: {git} stash store -m restored {old}"
        return f"the stash gained {move.new[:12]}, which you may drop. See: {git} stash list"
    if not move.old:
        return f"{printable(move.name)} is new: {git} update-ref --no-deref -d {name}"
    # The index is outside too, and `reset` makes it match without touching a file.
    if move.old.startswith("refs/"):
        return f"HEAD was on {printable(move.old)}: {git} symbolic-ref HEAD {old} && {git} reset"
    command = f"{git} update-ref --no-deref {name} {old}"
    if move.name in ("HEAD", head):
        command += f" && {git} reset"
    return f"{printable(move.name)} was at {old[:12]}: {command}"


def _read_refs(git_folder: str, data: str) -> dict[str, str]:
    """Returns the value of each branch, tag and entry of the stash, and of HEAD."""
    refs = {}
    for line in _text_of(f"{data}/packed-refs", LARGEST_TABLE).split("\n"):
        value, _, name = line.partition(" ")
        if name.startswith(_FOLDERS) and "\0" not in name and _is_commit(value):
            refs[name] = value
    pending = list(reversed(_FOLDERS))  # so that a flood of tags cannot crowd out the branches
    for _ in range(_MOST_FILES):
        if not pending:
            break
        name = pending.pop()
        path = f"{data}/{name}"
        if _is_commit(value := _text_of(path)) and not name.endswith(".lock"):
            refs[name] = value
        elif value:  # it has become a symbolic reference, or is damaged
            refs.pop(name, None)
        elif not fs.path.islink(path):
            with contextlib.suppress(OSError):
                pending += [f"{name}/{each}" for each in fs.listdir(path)]
    for _, commit in moves_in(f"{data}/logs/refs/stash"):
        refs[_STASH + commit.decode()] = commit.decode()
    if head := checked_out_in(git_folder):
        refs["HEAD"] = head
    return refs


def checked_out_in(git_folder: str) -> str:
    """Returns the branch's full name, the commit of a detached HEAD, or else nothing."""
    head = _text_of(f"{git_folder}/HEAD")
    if head.startswith("ref: refs/") and "\0" not in head:
        return head.removeprefix("ref: ")
    return head if _is_commit(head) else ""


def _reached_in(others: dict[str, int]) -> set[str]:
    """Work goes on in the other work trees meanwhile. Returns the commits that it has led to.

    `others` has the git folder of each that was there at the start, with the length of its reflog.
    """
    logs = (moves_in(f"{folder}/logs/HEAD")[length:] for folder, length in others.items())
    return {commit.decode() for moves in logs for _, commit in moves}


def _was_written_in(file: str, periods: list[tuple[int, int]]) -> bool:
    try:
        written = fs.lstat(file).st_ctime_ns
    except OSError:
        return False
    return any(start < written < end for start, end in periods)


def _is_commit(value: str) -> bool:
    return is_object_name(os.fsencode(value))


def _text_of(path: str, limit: int = _LARGEST_LOOSE) -> str:
    try:
        return read_small(path, limit).decode("utf-8", "surrogateescape").strip()
    except (OSError, ValueError):
        return ""
