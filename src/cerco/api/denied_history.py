"""Tells the person that git's history still holds a file which the policy denies.

Git needs its objects, and a pack cannot be hidden in part. So `git show` prints every committed
version of such a file.
"""

import contextlib
import os
from bisect import bisect_left

from cerco.core.git.checkouts import data_of, git_folder_of, nearest_top
from cerco.core.git.index import LARGEST_INDEX
from cerco.core.host.disk import Disk
from cerco.core.host.files import read_small, replace_file
from cerco.core.host.text import printable, shell_word
from cerco.core.policy.loader.git import denied_in_work_tree
from cerco.core.policy.perimeter import Perimeter

_MOST_NAMED = 3
_MOST_SOUGHT = 50  # beyond so many names, parsing an index is quicker than searching it
_LARGEST_RECORD = 16 << 20


def warn_once(perimeter: Perimeter) -> list[str]:
    """Returns a warning for the tracked, denied paths that no earlier run here has named."""
    disk = Disk()
    top = nearest_top(perimeter.workspace, disk)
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
    names = {os.fsencode(path.removeprefix(f"{top}/")): path for path in paths}
    is_split = b"link\0" in index
    # Most denied files are untracked. Only version 4 and a split index lack some of the names.
    is_plain = index[7:8] != b"\4" and not is_split and len(names) <= _MOST_SOUGHT
    if is_plain and not any(name in index for name in names):
        return []
    listed = sorted(_names_in(index, git_folder if is_split else ""))

    def is_listed(name: bytes) -> bool:
        itself, within = bisect_left(listed, name), bisect_left(listed, name + b"/")
        is_folder = any(each.startswith(name + b"/") for each in listed[within : within + 1])
        return is_folder or listed[itself : itself + 1] == [name]

    return [path for name, path in names.items() if is_listed(name)]


def _names_in(index: bytes, folder_of_shared_part: str) -> list[bytes]:
    from cerco.core.git.index_marks import entries_of
    from cerco.undo.git_index import paths_in

    if folder_of_shared_part:
        return [entry.name for entry in entries_of(folder_of_shared_part, index) or ()]
    return paths_in(index) or []
