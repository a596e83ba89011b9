"""Restore points: whole trees from within a run, to which the workspace can go back.

A run's points are lines in a file of their own, so that adding one takes the same time however many
there are. The file also names each list of edits that a program may still hold.
"""

import contextlib
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from cerco.core.host import fs
from cerco.core.host.files import Descriptor, write_all
from cerco.undo.store import CheckpointStore

# What kind of line it is. Only the first two are ever thinned.
TIMED, AFTER_A_LOSS, BY_HAND, HELD_EDITS = "timed", "after-a-loss", "by-hand", "edits"

# A point goes only if the gap that this leaves is within this share of its age. So one stays for
# long if the workspace stayed like that for long, and at most about 70 are left of a day.
_SPACING = 0.2
_LEAST_AGE = 300_000_000_000  # in nanoseconds; somebody may just have read its ID
_MOST_LOSSES = 20


class Point(NamedTuple):
    id: str
    time: int  # in nanoseconds
    kind: str
    name: str  # of the tree, or of the edits

    def as_line(self) -> bytes:
        # It starts with the line break, so that a line which a kill cut short spoils no other.
        return f"\n{self.id} {self.time} {self.kind} {self.name} .".encode()


def add(store: CheckpointStore, run_id: str, kind: str, name: str) -> Point:
    store.objects.seal()
    point = Point(os.urandom(4).hex(), time.time_ns(), kind, name)
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    with Descriptor(fs.open(store.log(run_id, "points"), flags, 0o600)) as fd:
        write_all(fd, point.as_line())
    return point


def every_line(store: CheckpointStore, run_id: str) -> list[Point]:
    found = []
    with contextlib.suppress(FileNotFoundError):
        for line in store.read(f"logs/{run_id}.points").splitlines():
            with contextlib.suppress(ValueError):
                point_id, moment, kind, name, _ = line.decode().split()
                found.append(Point(point_id, int(moment), kind, name))
    return found


def points_of(store: CheckpointStore, run_id: str) -> list[Point]:
    """Returns the run's restore points, oldest first."""
    return [point for point in every_line(store, run_id) if point.kind != HELD_EDITS]


def thin(store: CheckpointStore, run_id: str, *, is_tight: bool = False) -> None:
    lines = every_line(store, run_id)
    kept = worth_keeping(lines, time.time_ns(), 1 if is_tight else _SPACING)
    if len(kept) < len(lines):
        store.write(f"logs/{run_id}.points", b"".join(point.as_line() for point in kept))


def worth_keeping(lines: Sequence[Point], now: int, spacing: float = _SPACING) -> list[Point]:
    """The last point before a loss stays, since it is the one that somebody will want."""
    points = [point for point in lines if point.kind != HELD_EDITS]
    losses = [n for n, point in enumerate(points) if n and point.kind == AFTER_A_LOSS]
    # The point after it stays too, or the next thinning would not know.
    spared = {n + side for n in losses[-_MOST_LOSSES:] for side in (-1, 0)}
    dropped: set[Point] = set()
    previous: Point | None = None
    for number, point in enumerate(points[:-1]):
        age = now - point.time
        is_close = previous and points[number + 1].time - previous.time < spacing * age
        if is_close and age > _LEAST_AGE and point.kind != BY_HAND and number not in spared:
            dropped.add(point)
        else:
            previous = point
    return [line for line in lines if line not in dropped]
