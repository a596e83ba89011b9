"""Tells the person that git's history still holds a file which the policy denies.

Git needs its objects, and a pack cannot be hidden in part. So `git show` prints every committed
version of such a file.
"""

import contextlib
import os

from cerco.core.git.checkouts import data_of, git_folder_of
from cerco.core.git.index import LARGEST_INDEX
from cerco.core.host.disk import Disk
from cerco.core.host.files import read_small, replace_file
from cerco.core.host.paths import ancestors, name_of
from cerco.core.host.text import printable, shell_word
from cerco.core.policy.loader.git import denied_in_work_tree
from cerco.core.policy.perimeter import Perimeter

_MOST_NAMED = 3
_MOST_SOUGHT = 50  # beyond so many names, parsing an index is quicker than searching it
_LARGEST_RECORD = 16 << 20


def warn_once(perimeter: Perimeter) -> list[str]:
    """Returns a warning for the tracked, denied paths that no earlier run here has named."""
    workspace, disk = perimeter.workspace, Disk()
    tops = (top for top in (workspace, *ancestors(workspace)) if disk.entry(f"{top}/.git").exists)
    top = next(tops, "")
    if not top or not (git_folder := git_folder_of(top, disk)):
        return []
    data = disk.resolve(data_of(git_folder)).path
    if not perimeter.rules.governing(data).is_readable:
        return []
    record = f"{perimeter.kept_folder}/denied-in-history"
    told: set[str] = set()
    with contextlib.suppress(OSError):
        told.update(os.fsdecode(read_small(record, _LARGEST_RECORD)).split("\0"))
    denied = denied_in_work_tree(perimeter, disk)
    if not (tracked := _tracked([path for path in denied if path not in told], top, git_folder)):
        return []
    with contextlib.suppress(OSError):  # the next run would only say it again
        replace_file(record, os.fsencode("\0".join((*told, *tracked))))
    names = ", ".join(printable(perimeter.short(path)) for path in tracked[:_MOST_NAMED])
    others = " and others" if len(tracked) > _MOST_NAMED else ""
    return [
        f"git tracks {names}{others}, so `git show` can read the committed versions although the "
        "policy denies the files. To hide those too, take them out of the history, or do without "
        f"git: --deny {shell_word(perimeter.short(data))}"
    ]


def _tracked(paths: list[str], top: str, git_folder: str) -> list[str]:
    try:
        index = read_small(f"{git_folder}/index", LARGEST_INDEX) if paths else b""
    except OSError:
        return []
    # Most denied files are untracked. Only version 4 and a split index lack some of the names.
    has_every_name = index[7:8] != b"\4" and b"link\0" not in index
    names = (os.fsencode(name_of(path)) + end for path in paths for end in (b"\0", b"/"))
    if has_every_name and len(paths) <= _MOST_SOUGHT and not any(name in index for name in names):
        return []
    from cerco.core.git.index_marks import entries_of

    listed = {os.fsdecode(each.name) for each in entries_of(git_folder, index) or ()}
    listed |= {folder[1:] for name in listed for folder in ancestors(f"/{name}")}
    return [path for path in paths if path.removeprefix(f"{top}/") in listed]
