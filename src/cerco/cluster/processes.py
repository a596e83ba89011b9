"""This machine's processes, as /proc lists them."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple


class ProcessStat(NamedTuple):
    pid: int
    name: bytes
    parent: int
    group: int


def living() -> Iterator[ProcessStat]:
    """Leaves out zombies, which hold no file or socket any more."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
            # The name is in parentheses, and may hold some of its own.
            name, _, rest = file.read().partition(b"(")[2].rpartition(b")")
            state, parent, group = rest.split()[:3]
            if state != b"Z":
                yield ProcessStat(int(pid), name, int(parent), int(group))


def descendants(pid: int) -> list[int]:
    parents = {each.pid: each.parent for each in living()}
    found = [pid]
    for ancestor in found:
        found += [child for child, parent in parents.items() if parent == ancestor]
    return found[1:]
