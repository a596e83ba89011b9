"""A job's input files: from how they are written to what is shipped."""

import base64
import os
import re
import stat
from collections.abc import Iterator, Mapping
from typing import Any

from cerco.cluster import scratch
from cerco.cluster.wire import Input
from cerco.core.host.files import list_folder, open_folder, open_regular, read_small
from cerco.core.host.folders import Host
from cerco.core.host.paths import ancestors
from cerco.core.host.text import did_you_mean, native, quoted
from cerco.core.policy.limits import shown_size
from cerco.core.policy.loader.table import hidden_secrets

LARGEST_INPUT = 256 << 20  # of one job
MOST_INPUTS = 100_000
LONGEST_PATH = 2048
_FORMS = ("text", "base64", "path")
_MOST_CHECKED = 8

Checked = dict[tuple[bytes, bytes], tuple[list[Input], int]]  # by name and path, with the size


def is_beneath(name: bytes) -> bool:
    """Whether this names something inside a folder, in its one normal spelling."""
    parts = name.split(b"/")
    is_plain = all(part not in (b"", b".", b"..") and len(part) <= 255 for part in parts)
    return is_plain and b"\0" not in name and len(name) <= LONGEST_PATH


def secret_places() -> list[str]:
    """What the default policy keeps from every sandbox on this machine, as real paths."""
    return [*hidden_secrets(scratch.root(), Host.current()), "/proc", scratch.root()]


class Inputs:
    """Gathers one job's input files. Every mistake is a ValueError."""

    def __init__(self, folder: str, withheld: frozenset[str], checked: Checked | None) -> None:
        """Paths are relative to `folder`. What is `withheld` must be named by its real path.

        With `checked`, files are not read, and a folder that many jobs share is walked once.
        """
        self._folder, self._withheld, self._checked = folder, withheld, checked
        self._reads = checked is None
        self._size = self._count = 0

    def files(self, written: Any) -> list[Input]:
        if not isinstance(written, Mapping):
            raise ValueError('"files" must map names to contents, as in {"a.txt": "text"}')
        found: dict[bytes, Input] = {}
        for name, source in written.items():
            try:
                for each in self._entries(_normal(name), source):
                    earlier = found.setdefault(each.name, each)
                    if earlier is not each and {earlier.type, each.type} != {"folder"}:
                        raise ValueError(f"{quoted(os.fsdecode(each.name))} is given twice")
            except ValueError as error:
                raise ValueError(f"the file {quoted(str(name))}: {error}") from None
        for name in found:
            while name := name.rpartition(b"/")[0]:
                if name in found and found[name].type != "folder":
                    raise ValueError(f"{quoted(os.fsdecode(name))} is both a file and a folder")
        return [found[name] for name in sorted(found)]

    def stdin(self, written: Any) -> bytes:
        try:
            form, value, mode = _source(written)
            if mode is not None or (form == "path" and os.path.isdir(self._path(value))):
                raise ValueError("it takes no mode, and cannot be a folder")
            return next(self._entries(b"stdin", written)).content
        except ValueError as error:
            raise ValueError(f'"stdin": {error}') from None

    def real_path(self, written: Any, key: str) -> str:
        if not isinstance(written, str | os.PathLike) or "\0" in (path := os.fsdecode(written)):
            raise ValueError(f'"{key}" must be text in quotes')
        if not path:
            raise ValueError(f'"{key}" is empty. Name one, or leave it out')
        return os.fsdecode(self._real(os.fsencode(native(path))))

    def _entries(self, name: bytes, written: Any) -> Iterator[Input]:
        form, value, mode = _source(written)
        if form == "path" and os.path.isdir(self._path(value)):
            if mode is not None:
                raise ValueError('a folder takes no "mode". Its files keep their own')
        elif not name:
            raise ValueError('only a folder can be the whole workspace. Write {"path": FOLDER}')
        if form != "path":
            self._charge(len(value))
            yield Input(name, "file", 0o644 if mode is None else mode, value)
            return
        path, checked = self._real(value), self._checked
        if checked is None or not os.path.isdir(path):
            yield from self._tree(name, path, mode)
            return
        if known := checked.pop((name, path), None):
            self._charge(known[1], len(known[0]))
        else:
            before = self._size
            known = list(self._tree(name, path, mode)), self._size - before
        checked[name, path] = known
        if len(checked) > _MOST_CHECKED:
            del checked[next(iter(checked))]
        yield from known[0]

    def _tree(self, name: bytes, path: bytes, mode: int | None) -> Iterator[Input]:
        pending = [(name, path)]
        while pending:
            name, path = pending.pop()
            try:
                entry, children = self._entry(name, path, mode)
            except OSError as error:
                raise ValueError(
                    f"cannot read {quoted(os.fsdecode(path))} ({error.strerror})"
                ) from None
            if name:
                yield entry
            for child in children:
                if os.fsdecode(inner := os.path.join(path, child)) not in self._withheld:
                    pending.append((os.path.join(name, child), inner))

    def _real(self, written: bytes) -> bytes:
        """Inputs are often an agent's work, so a link among them must not bring a secret."""
        named = os.fsdecode(self._path(written))
        real = os.path.realpath(named)
        is_withheld = not self._withheld.isdisjoint((real, *ancestors(real)))
        if is_withheld and real != os.path.abspath(named):
            raise ValueError(
                f"a link leads from {quoted(named)} to {quoted(real)}, which is kept from jobs. "
                "If you mean to ship it, write that path"
            )
        return os.fsencode(real)

    def _entry(self, name: bytes, path: bytes, mode: int | None) -> tuple[Input, list[bytes]]:
        """Gives the entry and a folder's names. It follows no link, not even a new one."""
        if len(name) > LONGEST_PATH:
            raise ValueError(f"{quoted(os.fsdecode(path))} lies too deep")
        above, leaf = os.path.split(os.fsdecode(path))
        with open_folder(above) as folder:
            status = os.lstat(leaf or ".", dir_fd=folder)
            self._charge(status.st_size if stat.S_ISREG(status.st_mode) else 0)
            if stat.S_ISLNK(status.st_mode):
                return Input(name, "link", 0o777, os.fsencode(os.readlink(leaf, dir_fd=folder))), []
            if stat.S_ISDIR(status.st_mode):
                with open_folder(leaf, root=folder) as inner:
                    children = [*map(os.fsencode, list_folder(inner))]
                return Input(name, "folder", 0o755, b""), children
            if not stat.S_ISREG(status.st_mode):
                raise ValueError(f"{quoted(os.fsdecode(path))} is not a file, a folder or a link")
            with open_regular(leaf, dir_fd=folder):
                content = read_small(leaf, LARGEST_INPUT, dir_fd=folder) if self._reads else b""
        return Input(name, "file", status.st_mode & 0o777 if mode is None else mode, content), []

    def _path(self, written: bytes) -> bytes:
        return os.path.join(os.fsencode(self._folder), os.path.expanduser(written))

    def _charge(self, size: int, count: int = 1) -> None:
        self._size, self._count = self._size + size, self._count + count
        if self._size > LARGEST_INPUT or self._count > MOST_INPUTS:
            raise ValueError(
                f"a job's input may be {shown_size(LARGEST_INPUT)} and {MOST_INPUTS:,} files at "
                "most. Put large data on the nodes, and grant it with read in the job's policy"
            )


def _normal(name: Any) -> bytes:
    if not isinstance(name, str):
        raise ValueError("its name must be text")
    parts = [part for part in name.encode().split(b"/") if part not in (b"", b".")]
    normal = b"/".join(parts)
    if not name or name.startswith("/") or "\\" in name or (parts and not is_beneath(normal)):
        raise ValueError('write a name inside the workspace, with "/" between folders and no ".."')
    return normal


def _source(written: Any) -> tuple[str, bytes, int | None]:
    """Gives a file's form, its content or else its path, and its mode if it has one."""
    if isinstance(written, bytes):
        return "text", written, None
    if isinstance(written, str | os.PathLike):
        written = {"text" if isinstance(written, str) else "path": written}
    if not isinstance(written, Mapping):
        raise ValueError('write its text, or {"path": ...}, or {"base64": ...}')
    for key in written:
        if key not in (*_FORMS, "mode"):
            hint = did_you_mean(str(key), [*_FORMS, "mode"])
            raise ValueError(f"unknown key {quoted(str(key))}. {hint}")
    forms = [form for form in _FORMS if form in written]
    if len(forms) != 1:
        raise ValueError('give exactly one of "text", "base64" and "path"')
    form, value, mode = forms[0], written[forms[0]], _mode(written.get("mode"))
    if form == "path" and isinstance(value, str | os.PathLike):
        if not (path := os.fsencode(native(os.fsdecode(value)))) or b"\0" in path:
            raise ValueError('"path" must name a file or a folder')
        return form, path, mode
    if not isinstance(value, str | bytes):
        raise ValueError(f'"{form}" must be text')
    data = value.encode() if isinstance(value, str) else value
    try:
        if form == "base64":
            data = base64.b64decode(b"".join(data.split()), validate=True)
    except ValueError:
        raise ValueError('"base64" is not valid base64') from None
    return form, data, mode


def _mode(written: Any) -> int | None:
    if written is None:
        return None
    # As a number, 644 could be meant as octal or not.
    if not isinstance(written, str) or not re.fullmatch("0?[0-7]{3}", written):
        raise ValueError('write "mode" as three octal digits in quotes, such as "755"')
    return int(written, 8)
