"""Which sandboxes are running, and what they have been refused.

It is all read from what a run leaves in the state folder anyway, so being watched costs a sandbox
nothing, and needs no flag.
"""

import contextlib
import datetime
import json
import os
import re
import sys
import time
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from cerco.audit import entry_format
from cerco.core.denials import Denial
from cerco.core.host import fs
from cerco.core.host.files import open_regular, read_small
from cerco.core.host.text import shell_word
from cerco.requests import wire

MOST_REFUSALS = 50  # of one sandbox; older ones are only counted

# A sandbox that had to be replaced within a run has a number after this.
_RUN = re.compile(r"\d{8}-\d{6}-[0-9a-f]{8}")
_RUN_IN_ENTRY = re.compile(rb'"run":"(%s)"' % _RUN.pattern.encode())
# While it is being replaced it seems to have ended, so what is known of it is kept this long.
_REMEMBER_SECONDS = 60


class TimedDenial(NamedTuple):
    time: float
    denial: Denial


class WatchedSandbox(NamedTuple):
    run: str
    workspace: str = ""
    agent: str = ""
    command: str = ""  # the latest
    refusals: tuple[TimedDenial, ...] = ()  # oldest first
    refused: int = 0

    @property
    def started(self) -> float:
        return time.mktime(time.strptime(self.run.rpartition("-")[0], "%Y%m%d-%H%M%S"))


class WatchedSandboxes:
    def __init__(self, state_folder: str) -> None:
        self._state = state_folder
        self._known: dict[str, WatchedSandbox] = {}
        self._last_seen: dict[str, float] = {}
        self._segment = self._offset = 0  # how far the audit log has been read

    def running(self, listening: Collection[str]) -> list[WatchedSandbox]:
        """Oldest first. `listening` are runs that are known to wait for an answer."""
        for lines in self._new_lines():
            # After reading, so that a sandbox which has only just started loses no entry.
            self._look(listening)
            for line in lines:
                if (named := _RUN_IN_ENTRY.search(line)) and named[1].decode() in self._known:
                    with contextlib.suppress(ValueError, KeyError, TypeError):  # it is damaged
                        self._take(json.loads(line))
        return [self._known[run] for run in sorted(self._look(listening))]

    def _look(self, listening: Collection[str]) -> set[str]:
        now, folders = time.monotonic(), dict(_live_folders(self._state))
        running = {*folders, *filter(_RUN.fullmatch, listening)}
        for run in running:
            self._last_seen[run] = now
            if run not in self._known:
                self._known[run] = WatchedSandbox(run, _workspace_in(folders.get(run)))
        for run, seen in list(self._last_seen.items()):
            if now - seen > _REMEMBER_SECONDS:
                del self._last_seen[run], self._known[run]
        return running

    def _take(self, entry: dict[str, Any]) -> None:
        sandbox = self._known[entry["run"]]
        sandbox = sandbox._replace(workspace=str(entry["workspace"]), agent=str(entry["agent"]))
        if entry["event"] == "run":
            sandbox = sandbox._replace(command=" ".join(map(shell_word, entry["argv"])))
        elif entry["event"] == "denial":
            denial = Denial(**{name: entry[name] for name in Denial._fields if name in entry})
            refusal = TimedDenial(
                datetime.datetime.fromisoformat(entry["time"]).timestamp(), denial
            )
            refusals = (*sandbox.refusals, refusal)[-MOST_REFUSALS:]
            sandbox = sandbox._replace(refusals=refusals, refused=sandbox.refused + 1)
        self._known[sandbox.run] = sandbox

    def _new_lines(self) -> Iterator[list[bytes]]:
        """One segment's at a time. A line that is still being written is left for the next call."""
        folder = entry_format.log_folder(self._state)
        segments = entry_format.segments_in(folder) if fs.path.isdir(folder) else []
        if self._segment > max(segments, default=0):
            self._segment = self._offset = 0  # the log has been deleted
        for segment in (each for each in segments if each >= self._segment):
            start = self._offset if segment == self._segment else 0
            try:
                with open_regular(f"{folder}/{entry_format.segment_name(segment)}") as fd:
                    size = fs.fstat(fd).st_size
                    start = start if start <= size else 0
                    content = fs.pread(fd, size - start, start)
            except FileNotFoundError:
                continue
            *lines, unfinished = content.split(b"\n")
            self._segment, self._offset = segment, start + len(content) - len(unfinished)
            if lines:
                yield lines


def _live_folders(state_folder: str) -> Iterator[tuple[str, str]]:
    """Each run with its folder. The pipe for its requests has a reader for as long as it lives.

    Trying the run's lock instead could make a starting run take a crashed one for alive.
    """
    if sys.platform == "win32" or not os.path.isdir(f"{state_folder}/runs"):
        return
    for name in os.listdir(f"{state_folder}/runs"):
        folder = f"{state_folder}/runs/{name}"
        try:
            os.close(os.open(f"{folder}/shared/{wire.FIFO}", os.O_WRONLY | fs.O_NONBLOCK))
        except OSError:
            continue
        if run := _RUN.match(name):
            yield run[0], folder


def _workspace_in(folder: str | None) -> str:
    """A sandbox that has run no command yet is not in the audit log, but may have a journal."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        if folder:
            return str(json.loads(read_small(f"{folder}/journal.json", 1 << 24))["workspace"])
    return ""
