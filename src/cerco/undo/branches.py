"""Keeps an apply or undo from putting one branch's index under another branch's HEAD.

An index makes sense only with the HEAD that it was written for. If a run did not move HEAD, its
edits do not say which that was, so its record notes it. If the person has switched branches since,
the next commit would otherwise put the work of one branch on the other.
"""

import os
import re
from collections.abc import Iterable

from cerco.core.host import fs
from cerco.undo.entries import Edit, folder_of
from cerco.undo.outside_refs import checked_out_in
from cerco.undo.remakeable import is_in_git
from cerco.undo.runs import RunRecord

_SWITCH = re.compile(rb"[^\t]*\tcheckout: moving from (\S+) to (\S+)")


def heads_of(workspace: str, edits: Iterable[Edit], until: int) -> tuple[str, ...]:
    """Returns `RunRecord.heads`. A HEAD that was written after `until` is not the run's."""
    paths = {e.path for e in edits if e.path.endswith((b"/index", b"/HEAD")) and is_in_git(e.path)}
    heads = []
    for index in sorted(path for path in paths if path.endswith(b"/index")):
        folder = os.fsdecode(folder_of(index))
        head = checked_out_in(f"{workspace}/{folder}")
        if not head or folder_of(index) + b"/HEAD" in paths:
            continue
        try:
            if fs.lstat(f"{workspace}/{folder}/HEAD").st_mtime_ns <= until:
                heads.append(f"{folder}\0{head}")
        except OSError:
            continue
    return tuple(heads)


def switched_since(workspace: str, run: RunRecord) -> dict[bytes, str]:
    """Returns each git folder whose HEAD is no longer the run's, with what that was."""
    switched = {}
    for each in run.heads:
        folder, _, head = each.partition("\0")
        if checked_out_in(f"{workspace}/{folder}") not in (head, ""):
            switched[os.fsencode(folder)] = head
    return switched


def is_round_trip(old_log: bytes, new_log: bytes) -> bool:
    """Whether HEAD's reflog has only gained switches of branch, which end where they began."""
    if not new_log.startswith(old_log):
        return False
    switches = [_SWITCH.fullmatch(line) for line in new_log[len(old_log) :].splitlines()]
    if not switches or not all(switches):
        return False
    first, last = switches[0], switches[-1]
    return first is not None and last is not None and first[1] == last[2]
