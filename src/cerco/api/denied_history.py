"""Tells the person that git's history still holds a file which the policy denies.

Git needs its objects, and a pack cannot be hidden in part. So `git show` prints every committed
version of such a file.
"""

import contextlib
import os

from cerco.core.git.checkouts import git_folder_of
from cerco.core.git.index import LARGEST_INDEX
from cerco.core.host.disk import Disk
from cerco.core.host.files import read_small, replace_file
from cerco.core.host.paths import ancestors
from cerco.core.host.text import printable
from cerco.core.policy.loader.git import denied_in_work_tree
from cerco.core.policy.perimeter import Perimeter

_MOST_NAMED = 3
_LARGEST_RECORD = 16 << 20


def warn_once(perimeter: Perimeter) -> list[str]:
    """Returns a warning for the tracked ones among the paths that the last run did not deny."""
    record, disk = f"{perimeter.kept_folder}/denied", Disk()
    checked: set[str] = set()
    with contextlib.suppress(OSError):
        checked.update(os.fsdecode(read_small(record, _LARGEST_RECORD)).split("\0"))
    denied = denied_in_work_tree(perimeter, disk)
    if checked.issuperset(denied):
        return []
    with contextlib.suppress(OSError):  # the next run would only say it again
        replace_file(record, os.fsencode("\0".join(denied)))
    tracked = _tracked([path for path in denied if path not in checked], perimeter, disk)
    if not tracked:
        return []
    names = ", ".join(printable(perimeter.short(path)) for path in tracked[:_MOST_NAMED])
    others = " and others" if len(tracked) > _MOST_NAMED else ""
    return [
        f"git tracks {names}{others}, so `git show` can read the committed versions although the "
        "policy denies the files. To hide those too, deny .git, or take them out of the history"
    ]


def _tracked(paths: list[str], perimeter: Perimeter, disk: Disk) -> list[str]:
    workspace = perimeter.workspace
    tops = (top for top in (workspace, *ancestors(workspace)) if disk.entry(f"{top}/.git").exists)
    top = next(tops, "")
    git_folder = git_folder_of(top, disk) if top else None
    if not git_folder or not perimeter.rules.governing(git_folder).is_readable:
        return []
    try:
        index = read_small(f"{git_folder}/index", LARGEST_INDEX)
    except OSError:
        return []
    from cerco.core.git.index_marks import entries_of

    listed = {os.fsdecode(each.name) for each in entries_of(git_folder, index) or ()}
    listed |= {folder[1:] for name in listed for folder in ancestors(f"/{name}")}
    return [path for path in paths if path.removeprefix(f"{top}/") in listed]
