"""The record of one run, or of one apply or undo."""

import json
import os
import time
from typing import Any, Literal, NamedTuple

from cerco.changes.entries import ENTRY, Entry

DEFAULT_KEEP = 20
DEFAULT_MAX_SIZE = 10 << 30
_SHORT = 60


class Run(NamedTuple):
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
    tree: str = ""  # the checkpoint, until the run ends
    is_original: bool = False  # whether each `before` predates every command of the run
    edits: str = ""
    paths: int = 0  # how many edits there are; for a review, how many still wait
    applied: str = ""
    discarded: str = ""
    source: str = ""  # the run that this applied or undid
    review: str = ""  # the review whose edits this installed or took back
    installs: bool = False  # which of the two
    vouched: tuple[str, ...] = ()  # protected versions that were the person's until overwritten
    # What a program that uses the library may still hold.
    held_trees: tuple[str, ...] = ()
    held_edits: tuple[str, ...] = ()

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
        return json.dumps(self._asdict()).encode()

    @classmethod
    def from_json(cls, data: bytes) -> "Run":
        run = cls(**json.loads(data))
        return run._replace(
            vouched=tuple(run.vouched),
            held_trees=tuple(run.held_trees),
            held_edits=tuple(run.held_edits),
        )


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"


def name_of_tree(root: Entry) -> str:
    return ENTRY.pack(*root).hex()


def tree_named(name: str) -> Entry:
    return Entry._make(ENTRY.unpack(bytes.fromhex(name)))
