"""Knowing a stand-in again after its work tree has been moved while a sandbox was busy.

At its new path it would be a new file that does not pass, and would be held in place of the version
that it stands for.
"""

import os
import sys
import time
from collections.abc import Collection, Mapping

from cerco.core.held import Held, HeldChanges
from cerco.core.host.paths import is_within
from cerco.core.policy.judge.inventory import Item
from cerco.core.policy.judge.verdict import Version

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_ARRIVAL_SECONDS = 2


class Moves:
    def __init__(self, changes: HeldChanges) -> None:
        self._changes = changes
        self._expected: dict[str, tuple[Held, Version, float]] = {}  # by the new path

    def expect(self, source: str, target: str, stand_ins: Mapping[str, Version]) -> None:
        """A command is about to rename this folder, which takes the records of mounted files."""
        for held in self._changes.all():
            if held.path in stand_ins and is_within(held.path, source):
                path = target + held.path[len(source) :]
                self._expected[path] = (held, stand_ins[held.path], time.monotonic())

    def arrived(self, changed: Mapping[str, Version]) -> list[Held]:
        """The records of the expected stand-ins that are among these, at their new paths."""
        found = []
        for path, (held, stand_in, since) in list(self._expected.items()):
            if changed.get(path) == stand_in and not os.path.lexists(held.path):
                del self._expected[path]
                found.append(held._replace(path=path))
                self._changes.add(found[-1])
                self._changes.drop(held.path)
            elif path not in changed and time.monotonic() - since > _ARRIVAL_SECONDS:
                del self._expected[path]
        return found

    def moved_outside(
        self,
        new: Mapping[str, tuple[Item, Version]],
        known: Mapping[str, Version],
        tops: Collection[str],
    ) -> list[Held]:
        """The same for a move on the host, of which nothing tells beforehand.

        A new file counts only if it is the known version at that place in another work tree.
        """
        self._changes.follow_moves(tops, may_drop=False)
        found = []
        for held in self._changes.all():
            if held.path in new and held.role not in ("config", "include", "pointer"):
                item, version = new[held.path]
                place = held.path.removeprefix(item.top)
                is_known = any(each == version for p, each in known.items() if p.endswith(place))
                if is_known and (item.role, os.fsdecode(version.content)) == (held.role, held.left):
                    found.append(held)
        return found
