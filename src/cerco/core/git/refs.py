"""The commits that a repository's references name, in either of git's two formats."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from itertools import islice

from cerco.core.git.index import read_offset
from cerco.core.host import fs
from cerco.core.host.files import read_small

LARGEST_TABLE = 64 << 20
_MOST_FILES = 100_000
_HEX = b"0123456789abcdef"


def tips_of(data: str, beneath: str = "") -> set[bytes]:
    """The objects that references name, in hexadecimal, with the HEADs of linked worktrees.

    `beneath` keeps to one reference, or one folder of them. It has no effect on a reftable.
    """
    packed = _read(f"{data}/packed-refs").split(b"\n")
    if beneath:
        name = b" " + os.fsencode(beneath)
        packed = [line for line in packed if line.endswith(name) or name + b"/" in line]
        pending = [f"{data}/{beneath}"]
    else:
        pending = [f"{data}/refs", *(f"{folder}/HEAD" for folder in git_folders_of(data))]
    tips = set(map(_first_word, packed))
    for _ in range(_MOST_FILES):
        if not pending:
            break
        path = pending.pop()
        if content := _read(path):
            tips.add(_first_word(content))
        else:
            pending += _entries_of(path)
    for table in _read(f"{data}/reftable/tables.list").decode("ascii", "ignore").split():
        tips |= objects_named_in(_read(f"{data}/reftable/{table}"))
    return set(filter(is_object_name, tips))


def last_fetched(data: str) -> Iterator[tuple[bytes, str]]:
    """Each commit of each work tree's last fetch, with the address that it came from."""
    for folder in git_folders_of(data):
        for line in _read(f"{folder}/FETCH_HEAD").split(b"\n"):
            source = line.rpartition(b"\t")[2]  # "branch 'main' of ADDRESS", or only the address
            yield _first_word(line), os.fsdecode(source.partition(b"' of ")[2] or source)


def objects_named_in(content: bytes) -> set[bytes]:
    """The object names in a reference, `packed-refs`, a reftable or a reflog."""
    if not content.startswith(b"REFT"):
        return set(filter(is_object_name, content.replace(b"\0", b" ").lower().split()))
    found: set[bytes] = set()
    with contextlib.suppress(ValueError, IndexError):
        found.update(_in_reftable(content))
    return found


def _first_word(text: bytes) -> bytes:
    """Git reads an object's name in either case, and ignores what follows it."""
    return b"".join(text[:65].replace(b"\0", b" ").lower().split()[:1])


def head_of(git_folder: str, data: str) -> bytes | None:
    """The commit that is checked out, unless a reftable holds it."""
    head = _read(f"{git_folder}/HEAD").strip()
    if head.startswith(b"ref: refs/"):
        name = head.removeprefix(b"ref: ")
        lines = (line.partition(b" ") for line in _read(f"{data}/packed-refs").split(b"\n"))
        packed = next((tip for tip, _, each in lines if each == name), b"")
        head = _read(f"{data}/{os.fsdecode(name)}").strip() or packed
    return bytes.fromhex(head.decode()) if is_object_name(head) else None


def moves_in(log: str) -> list[tuple[bytes, bytes]]:
    """The old and the new value in each line of a reflog, oldest first. Reftables are not read."""
    lines = (line.split(b" ", 2) for line in _read(log).split(b"\n"))
    return [(words[0], words[1]) for words in lines if len(words) == 3 and is_object_name(words[1])]


def pushed_to(data: str, beneath: str) -> set[bytes]:
    """The commits to which these references have moved by a push, and never by a fetch."""
    pushed: set[bytes] = set()
    others: set[bytes] = set()
    pending = [f"{data}/logs/{beneath}"]
    for path in islice(pending, _MOST_FILES):
        pending += _entries_of(path)
        for line in _read(path).split(b"\n"):
            is_push = line.partition(b"\t")[2] == b"update by push"
            (pushed if is_push else others).update(line.split(b" ")[1:2])
    return set(filter(is_object_name, pushed - others))


def git_folders_of(data: str) -> list[str]:
    """A repository's own git folder, and those of its linked worktrees."""
    return [data, *(f"{data}/worktrees/{name}" for name in _names(f"{data}/worktrees"))]


def is_object_name(word: bytes) -> bool:
    return len(word) in (40, 64) and not word.strip(_HEX)


def _in_reftable(table: bytes) -> Iterator[bytes]:
    """The layout is that of git's Documentation/technical/reftable."""
    at = 24 if table[4] == 1 else 28
    length = 32 if table[24:at] == b"s256" else 20
    start = 0  # the first block includes the file's header
    while table[at : at + 1] == b"r":
        end = start + int.from_bytes(table[at + 1 : at + 4])
        restarts = end - 2 - 3 * int.from_bytes(table[end - 2 : end])
        if restarts <= at:
            raise ValueError("an empty block")
        at += 4
        while at < restarts:
            _, at = read_offset(table, at)  # how much of the name the previous record has
            packed, at = read_offset(table, at)
            suffix_length, value_type = divmod(packed, 8)
            _, at = read_offset(table, at + suffix_length)  # the number of the update
            if value_type in (1, 2):  # an object's name, and with 2 also what that tag names
                yield table[at : at + length].hex().encode()
                at += length * value_type
            elif value_type == 3:  # a symbolic reference
                size, at = read_offset(table, at)
                at += size
        while table[end] == 0:
            end += 1
        start = at = end


def _read(path: str) -> bytes:
    try:
        return read_small(path, LARGEST_TABLE)
    except (OSError, ValueError):
        return b""


def _entries_of(folder: str) -> list[str]:
    return [] if fs.path.islink(folder) else [f"{folder}/{name}" for name in _names(folder)]


def _names(folder: str) -> list[str]:
    try:
        return fs.listdir(folder)
    except OSError:
        return []
