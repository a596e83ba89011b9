"""Recognises a stand-in at its new path, when its work tree was moved while a sandbox was busy.

At its new path it would be a new file that does not pass, and would be held in place of the version
that it stands for.
"""

import os
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from cerco.core.held import Held, HeldChanges
from cerco.core.host.paths import is_within
from cerco.core.judge.inventory import Item
from cerco.core.judge.verdict import Version

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_ARRIVAL_SECONDS = 2

# By path, each new version with an item for every site that leads to it.
Changed = Mapping[str, tuple[Sequence[Item], Version]]


class Arrival(NamedTuple):
    """A stand-in on its way to a new path. `held` and `item` still have the old one."""

    held: Held
    item: Item
    stand_in: Version
    since: float


class Moves:
    def __init__(self, changes: HeldChanges) -> None:
        self._changes = changes
        self._expected: dict[str, Arrival] = {}  # by the new path

    def expect(
        self, source: str, target: str, stand_ins: Mapping[str, tuple[Item, Version]]
    ) -> None:
        """Remember the stand-ins in a folder that a command is about to rename."""
        for held in self._changes.all():
            if held.path in stand_ins and is_within(held.path, source):
                path = target + held.path[len(source) :]
                self._expected[path] = Arrival(held, *stand_ins[held.path], time.monotonic())

    def arrived(self, changed: Changed) -> list[Held]:
        """The records of the expected stand-ins that are among these, at their new paths."""
        found = []
        for path, (held, was, stand_in, since) in list(self._expected.items()):
            items, version = changed.get(path, ((), None))
            is_same = version == stand_in and all(_use_of(each) == _use_of(was) for each in items)
            if is_same and not os.path.lexists(held.path):
                del self._expected[path]
                found.append(held._replace(path=path))
                self._changes.add(found[-1])
                self._changes.drop(held.path)
            elif path not in changed and time.monotonic() - since > _ARRIVAL_SECONDS:
                del self._expected[path]
        return found

    def moved_outside(
        self, new: Changed, known: Mapping[str, Version], tops: Collection[str]
    ) -> list[Held]:
        """The records of the stand-ins that the host has moved, which nothing announces.

        A new file counts only if it is the known version at that place in another work tree.
        """
        self._changes.follow_moves(tops, may_drop=False)
        found = []
        for held in self._changes.all():
            if held.path in new and held.role not in ("config", "include", "pointer"):
                items, version = new[held.path]
                place = held.path.removeprefix(items[0].top)
                is_alike = all(_use_of(each) == (held.role, place) for each in items)
                is_known = any(each == version for p, each in known.items() if p.endswith(place))
                if is_known and is_alike and os.fsdecode(version.content) == held.left:
                    found.append(held)
        return found


def _use_of(item: Item) -> tuple[str, str]:
    """Text that is harmless as an editor's settings may be a script under the name of a hook."""
    return item.role, item.path.removeprefix(item.top)
