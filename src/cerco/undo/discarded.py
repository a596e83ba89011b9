"""Tells the person that a file which they discarded from a review lives on in its git data.

A discard drops a path's edit. The commits and the index that the run made are other paths, and
Cerco does not rewrite them.
"""

import os
from collections.abc import Iterable, Sequence

from cerco.core.host.text import shell_word
from cerco.undo.entries import Edit
from cerco.undo.errors import listed
from cerco.undo.git_index import restaged_by
from cerco.undo.remakeable import is_in_git
from cerco.undo.store import CheckpointStore


def left_in_git(
    store: CheckpointStore, discarded: Iterable[Edit], kept: Sequence[Edit], command: str
) -> list[str]:
    """`kept` are the review's other edits, and `command` gets rid of those at a path."""
    files = [e.path for e in discarded if not is_in_git(e.path) and not _is_of_a_folder(e)]
    lines = []
    for top, edits in _by_work_tree(kept if files else ()).items():
        inside = [path for path in files if path.startswith(top)]
        git_folder = os.fsdecode(top) + ".git"
        index = next((edit for edit in edits if edit.path == top + b".git/index"), None)
        staged = restaged_by(index, store) if index else set()
        certain = [path for path in inside if path[len(top) :] in staged]
        # Another branch, the stash or an earlier commit may hold what the index does not.
        has_objects = any(e.after and e.path.startswith(top + b".git/objects/") for e in edits)
        possible = [path for path in inside if has_objects and path[len(top) :] not in staged]
        if certain:
            lines.append(
                f"discarded, but still in what the run committed or staged: {_few(certain)}"
            )
        if possible:
            lines.append(f"discarded, but the run's commits may still hold it: {_few(possible)}")
        if certain or possible:
            lines.append(
                f"to be rid of all that the run did in git, and keep its other files: {command} "
                + shell_word(f"{store.workspace}/{git_folder}")
            )
    return lines


def _is_of_a_folder(edit: Edit) -> bool:
    return not any(side.has_content for side in edit.sides)


def _by_work_tree(edits: Iterable[Edit]) -> dict[bytes, list[Edit]]:
    """Returns the edits in each `.git`, by the part of their path that comes before it."""
    found: dict[bytes, list[Edit]] = {}
    for edit in edits:
        if (at := (b"/" + edit.path).find(b"/.git/")) >= 0:
            found.setdefault(edit.path[:at], []).append(edit)
    return found


def _few(paths: list[bytes]) -> str:
    return listed([os.fsdecode(path) for path in paths])
