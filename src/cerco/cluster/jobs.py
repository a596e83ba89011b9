"""A run's jobs, from a file or an iterable. What must be remembered of them is kept on disk."""

import contextlib
import io
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

from cerco import UsageError
from cerco.cluster.inputs import LARGEST_INPUT
from cerco.cluster.job import JobParser
from cerco.cluster.wire import Job
from cerco.core.host.text import printable, quoted

_MOST_MISTAKES = 10


def spill_table(columns: str) -> sqlite3.Connection:
    """A table named `rows`, in a database that moves to a nameless file once it is large."""
    database = sqlite3.connect("", check_same_thread=False)
    database.execute(f"CREATE TABLE rows ({columns})")
    return database


def is_stream(path: str) -> bool:
    """Whether it is /dev/stdin, a shell's <(...) or the like, which lie in no user's folder."""
    return os.path.abspath(path).startswith(("/dev/stdin", "/dev/fd/", "/proc/"))


class JobsFile:
    """Checks the whole file first, and runs from a copy, so it may be a pipe or be edited."""

    def __init__(self, path: str, parser: JobParser) -> None:
        self._label, self._parser, self.count = printable(path), parser, 0
        self._copy = spill_table("line INTEGER PRIMARY KEY, id TEXT UNIQUE, text TEXT")
        try:
            with open(path, "rb") as file:
                self._check(file)
        except OSError as error:
            raise UsageError(f"cannot read the jobs in {self._label} ({error.strerror}).") from None
        if not self.count:
            raise UsageError(
                f"{self._label} holds no job. Write one to a line, such as "
                '{"id": "a", "command": ["ls"]}'
            )

    def __iter__(self) -> Iterator[Job]:
        with contextlib.closing(self._copy):
            for number, text in self._copy.execute("SELECT line, text FROM rows ORDER BY line"):
                try:
                    yield self._parser.parse(_decoded(text))
                except ValueError as error:
                    raise UsageError(_sentence(f"{self._label}, line {number}", error)) from None

    def _check(self, file: io.BufferedReader) -> None:
        # The file is read as a stream, because it may be larger than memory.
        lines = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape")
        mistakes: list[str] = []
        number = 0
        try:
            for number, line in enumerate(iter(lambda: lines.readline(2 * LARGEST_INPUT), ""), 1):
                try:
                    # Files that were joined with `cat` each bring their own byte-order mark.
                    self._add(number, line.lstrip("\ufeff").rstrip())
                except ValueError as error:
                    mistakes.append(_sentence(f"{self._label}, line {number}", error))
                    if len(mistakes) == _MOST_MISTAKES:
                        break
        except UnicodeError:
            mistakes.append(f"{self._label} is not a text file. Save it as UTF-8.")
        if mistakes:
            raise UsageError("\n".join([*mistakes, "No job was run."]))

    def _add(self, number: int, text: str) -> None:
        if not text:
            return
        try:
            text.encode()
        except UnicodeError:
            raise ValueError("this is not UTF-8. Save the file as UTF-8") from None
        name = self._parser.parse(_decoded(text), reads=False).id
        if first := self._copy.execute("SELECT line FROM rows WHERE id = ?", (name,)).fetchone():
            raise ValueError(f"the id {quoted(name)} is on line {first[0]} too. Each needs its own")
        self._copy.execute("INSERT INTO rows VALUES (?, ?, ?)", (number, name, text))
        self.count += 1


def from_iterable(jobs: Iterable[Any], parser: JobParser) -> Iterator[Job]:
    """Each is checked as it is taken, since there may be no end to them."""
    with contextlib.closing(spill_table("id TEXT PRIMARY KEY")) as seen:
        for number, written in enumerate(jobs, 1):
            try:
                job = parser.parse(written)
                if not seen.execute("INSERT OR IGNORE INTO rows VALUES (?)", (job.id,)).rowcount:
                    raise ValueError(f"an earlier job has the id {quoted(job.id)}")
            except ValueError as error:
                raise UsageError(_sentence(f"job number {number}", error)) from None
            yield job


def _decoded(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"this is not JSON ({error.msg.removesuffix(' at')}, column {error.colno}). Write "
            "each job as one object on one line, with no comma after it and no comments"
        ) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {quoted(key)} appears twice")
        table[key] = value
    return table


def _sentence(place: str, error: ValueError) -> str:
    text = str(error)
    return f"{place}: {text}{'' if text.endswith(('.', '?')) else '.'}"
