"""Reading the audit log as it was at one moment, and checking its chain."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from cerco.audit import entry_format
from cerco.audit.chain import Link, Walk
from cerco.audit.entry_format import Head, segment_name
from cerco.core.host import fs, locks
from cerco.core.host.files import open_regular
from cerco.core.host.text import printable
from cerco.errors import SandboxError


class LogLine(NamedTuple):
    file: str
    number: int
    raw: bytes

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.number}"

    def link(self) -> Link | None:
        fields = entry_format.unseal(self.raw)
        return Link(*fields) if fields else None

    def entry(self) -> dict[str, Any] | None:
        try:
            entry = json.loads(self.raw)
        except (ValueError, RecursionError):
            return None
        return entry if isinstance(entry, dict) else None


class LogSnapshot(NamedTuple):
    folder: str
    head: Head | None  # None if it is missing or damaged
    segments: dict[int, bytes]

    def lines(self) -> Iterator[LogLine]:
        for first, content in self.segments.items():
            file = f"{self.folder}/{segment_name(first)}"
            *whole, rest = content.split(b"\n")
            for number, raw in enumerate(whole, 1):
                yield LogLine(file, number, raw + b"\n")
            head = self.head
            is_torn = head and head.segment == first and len(content) - len(rest) >= head.size
            if rest and not is_torn:
                yield LogLine(file, len(whole) + 1, rest)


class LogVerification(NamedTuple):
    problems: list[str]
    first: int  # retention removed the entries before this one
    last: Link
    has_anchor: bool


def take_snapshot(state_folder: str) -> LogSnapshot:
    folder = entry_format.log_folder(state_folder)
    head, segments = None, {}
    try:
        with contextlib.ExitStack() as held:
            with contextlib.suppress(FileNotFoundError):
                fd = held.enter_context(open_regular(f"{folder}/{entry_format.HEAD_FILE}"))
                locks.flock(fd, locks.LOCK_SH)
                head = entry_format.parse_head(fs.pread(fd, entry_format.HEAD_BYTES, 0))
            for first in entry_format.segments_in(folder) if fs.path.lexists(folder) else ():
                if head is None or first >= head.first:
                    with open_regular(f"{folder}/{segment_name(first)}") as fd:
                        segments[first] = fs.pread(fd, fs.fstat(fd).st_size, 0)
    except OSError as error:
        raise SandboxError(
            f"cannot read the audit log at {printable(str(error.filename or folder))} "
            f"({error.strerror}). Check its owner and mode."
        ) from None
    return LogSnapshot(folder, head if head or segments else Head(), segments)


def verify(snapshot: LogSnapshot, anchor: str | None = None) -> LogVerification:
    """`anchor` is an entry's hash that was kept elsewhere."""
    head, problems = snapshot.head, []
    head_file = f"{snapshot.folder}/{entry_format.HEAD_FILE}"
    if head is None:
        problems.append(f"{head_file} is missing or altered, so the log's ends cannot be checked")
    first = head.first if head else min(snapshot.segments)
    links = [(line, line.link()) for line in snapshot.lines()]
    start = Link(first - 1, "", entry_format.NO_HASH if first == 1 else "")
    walk = Walk(start, present={link.seq for _, link in links if link})
    for line, link in links:
        if problem := walk.step(link):
            problems.append(f"{line.place}: {problem}")
        elif head and link and link.seq == head.seq and link.hash != head.hash:
            problems.append(f"{line.place}: entry {link.seq} is not the one that was written")
        elif head and link and link.seq == head.seq + 2:  # a killed writer can leave one
            problems.append(f"{line.place}: entries were added without {head_file}")
        elif _is_head_lost(line):
            problems.append(f"{line.place}: the head was lost, so entries before this may be too")
    if head and (problem := walk.finish(head.hash, head.seq)):
        problems.append(f"{links[-1][0].place if links else snapshot.folder}: {problem}")
    has_anchor = any(anchor in (link.hash, link.prev) for _, link in links if link)
    return LogVerification(problems, first, walk.last, has_anchor)


def _is_head_lost(line: LogLine) -> bool:
    event = entry_format.HEAD_LOST
    return event.encode() in line.raw and (line.entry() or {}).get("event") == event
