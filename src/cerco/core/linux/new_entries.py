"""Finding what the host has added to a folder that is shown entry by entry.

A readable folder that holds something hidden is an empty one inside, with a mount for each of its
other entries. A file or folder that the host makes there later needs a mount too.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

from cerco.core.host.disk import Disk
from cerco.core.host.paths import child_of, is_within, name_of, parent_of
from cerco.core.linux.mounts import Mount
from cerco.core.policy.rules import RuleTable

# A younger file may be the draft of a hidden one, and about to be renamed over that.
_SETTLED_NS = 250_000_000


class NewEntries:
    def __init__(self, rules: RuleTable) -> None:
        self._rules = rules
        self._listed_at: dict[str, int] = {}  # each folder's change time then

    def mounts_in(
        self, folder: str, is_known: Callable[[str], bool]
    ) -> Iterator[tuple[Mount, bool]]:
        """Yields a mount for each new entry, and whether that entry is a folder."""
        if not (changed := _change_time(folder)) or changed == self._listed_at.get(folder):
            return
        disk, settled = Disk(), time.time_ns() - _SETTLED_NS
        is_complete = changed < settled
        paths = (child_of(folder, name) for name in disk.names(folder))
        for path in (each for each in paths if not is_known(each) and self._may_show(each)):
            entry = disk.entry(path)
            if entry.kind == "file" and _change_time(path) >= settled:
                is_complete = False
            elif entry.kind == "link":
                yield Mount("link", path, entry.target), False
            elif entry.kind in ("folder", "file"):
                yield Mount("read", path), entry.kind == "folder"
        if is_complete:
            self._listed_at[folder] = changed

    def _may_show(self, path: str) -> bool:
        """An entry is left out if it would need other mounts in it, or is named like the backup of
        one that is hidden or holds something hidden."""
        folder, name = child_of(parent_of(path), ""), name_of(path)
        for rule in self._rules:
            if is_within(rule.path, path):
                return False
            if rule.level == "deny" and rule.path.startswith(folder):
                beside, is_deeper, _ = rule.path.removeprefix(folder).partition("/")
                if beside and (name.startswith(beside) if is_deeper else beside in name):
                    return False
        return True


def _change_time(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.lstat(path).st_ctime_ns
    return 0
