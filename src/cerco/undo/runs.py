"""The record of one run, or of one apply or undo."""

from __future__ import annotations

import contextlib
import os
import time

from cerco.core.host import light_json
from cerco.core.host.light_typing import Any, Literal, NamedTuple

DEFAULT_KEEP = 20
DEFAULT_MAX_SIZE = 10 << 30
# How long after its last sign of life a change may still be a killed run's, in nanoseconds.
GRACE = 1_000_000_000
_SHORT = 60


class RunRecord(NamedTuple):
    """Lists of edits and trees are named by text: see `Objects.edits` and `tree_named`."""

    id: str
    kind: Literal["checkpoint", "review", "apply", "undo"]
    started: int  # in nanoseconds
    boundary: dict[str, Any]
    keep: int
    max_size: int
    command: str = ""
    ended: int = 0
    state: Literal["running", "finished", "interrupted"] = "finished"
    tree: str = ""  # the checkpoint; it outlasts the run only if that has points
    is_original: bool = False  # whether each `before` predates every command of the run
    edits: str = ""
    paths: int = 0  # how many edits there are; for a review, how many still wait
    applied: str = ""
    discarded: str = ""
    source: str = ""  # the run that this applied or undid
    review: str = ""  # the review whose edits this installed or took back
    installs: bool = False  # which of the two
    vouched: tuple[str, ...] = ()  # protected versions that were the person's until overwritten
    last_tree: str = ""  # the workspace as the run left it, if that has points
    is_default: bool = False  # nobody asked for its checkpoint
    is_by_hand: bool = False  # it is only a point, from `cerco checkpoint`
    has_budget: bool = False
    # A few of the paths that the budget left out: those that are gone, and those that are new.
    lost: tuple[str, ...] = ()
    to_remake: tuple[str, ...] = ()
    unrecorded: tuple[str, ...] = ()
    # Whether the versions that the host would run as it began were noted. Not in earlier formats.
    notes_judged: bool = False
    # For each index that it changed without its HEAD: the git folder, a NUL, and what HEAD named.
    heads: tuple[str, ...] = ()
    # If git's data lies outside the workspace: the work tree's git folder and the shared one, and
    # the fields of each `outside_refs.Move`, joined by NULs.
    outside_git: tuple[str, ...] = ()
    moved_refs: tuple[str, ...] = ()

    @property
    def has_changed_nothing(self) -> bool:
        """This means something only once the run has ended."""
        return not (self.edits or self.applied or self.discarded or self.moved_refs)

    @property
    def is_empty(self) -> bool:
        """Whether it has changed nothing, and has no points either."""
        return self.has_changed_nothing and not self.last_tree

    @property
    def is_waiting(self) -> bool:
        """Whether it holds work that exists nowhere else."""
        return self.state == "running" or (self.kind == "review" and self.paths > 0)

    @property
    def known_until(self) -> int:
        """Its edits take account of nothing that was done to the workspace after this."""
        return self.started if self.kind == "review" else self.ended or self.started

    @property
    def short_command(self) -> str:
        return self.command if len(self.command) <= _SHORT else self.command[: _SHORT - 3] + "..."

    def as_json(self) -> bytes:
        return light_json.dumps(self._asdict())

    @classmethod
    def from_json(cls, data: bytes) -> RunRecord:
        """A second line, if there is one, names the command."""
        first, _, command = data.partition(b"\n")
        fields = dict(light_json.loads(first))
        with contextlib.suppress(ValueError):
            if command:
                fields["command"] = light_json.loads(command)
        # Format 1 has further fields, which only the process that wrote them had a use for.
        known = ((name, fields[name]) for name in cls._fields if name in fields)
        values: dict[str, Any] = {n: tuple(v) if isinstance(v, list) else v for n, v in known}
        return cls(**values)


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
