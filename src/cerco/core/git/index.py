"""Reading git's index, by gitformat-index(5), and whether its paths stay in the work tree.

Git checks a path when it adds one, not when it reads an index that was made by hand. `git status`
enters each submodule that the index lists, and obeys the config there.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

from cerco.core.git import gitconfig

LARGEST_INDEX = 1 << 30
HASH_LENGTHS = (20, 32)  # SHA-1 and SHA-256. Only the repository's config says which it has.
HEADER_SIZE = 12
STAT_SIZE = 40  # an entry begins with ten numbers from `stat`, and its blob's name follows
# Version 4 leaves out what a name shares with the last one, so a small index that was made by hand
# could spell terabytes of names. An honest one reaches this only if its paths average 1 kB.
_MOST_EXPANSION = 16
_WAYS_OUT = (b"/../", b"/.git/", b"\0//")

EntrySpan = tuple[bytes, int, int]  # an entry's name, and its start and end in the index


def stays_in_work_tree(index: bytes, config: bytes) -> bool:
    """Whether no path leaves the work tree or enters a `.git`, however git reads the index."""
    if not index.startswith(b"DIRC"):
        return True  # git refuses it
    try:
        hash_length = _hash_length(config)
        entries = list(index_entries(index, hash_length))
        _check_shortcuts(index, entries, hash_length)
    except (ValueError, IndexError, struct.error):
        return False
    names = [name for name, _, _ in entries if name]
    joined = b"\0/" + b"/\0/".join(names).lower() + b"/"
    return not names or not any(way in joined for way in _WAYS_OUT)


def _hash_length(config: bytes) -> int:
    settings = gitconfig.parse_leniently(config)
    formats = {each.value for each in settings if each.name == "extensions.objectformat"}
    versions = {each.value for each in settings if each.name == "core.repositoryformatversion"}
    if formats <= {"sha1"}:
        return 20
    if (formats, versions) != ({"sha256"}, {"1"}):
        raise ValueError("an unclear hash function")
    return 32


def _check_shortcuts(index: bytes, entries: list[EntrySpan], hash_length: int) -> None:
    """Raise ValueError if the extensions EOIE and IEOT disagree with the entries.

    With several threads, git finds the entries by the offsets in those.
    """
    at = end_of(entries)
    end = len(index) - hash_length
    for place in {end - 32, end - 12 - hash_length}:
        if index[place : place + 4] == b"EOIE" and index[place + 8 : place + 12] != at.to_bytes(4):
            raise ValueError("the entries are said to end elsewhere")
    is_compressed = index[4:8] == (4).to_bytes(4)
    while at + 8 <= end:
        signature, size = struct.unpack_from(">4sI", index, at)
        blocks = index[at + 12 : at + 8 + size] if signature == b"IEOT" else b""
        first = 0
        for offset, count in struct.iter_unpack(">II", blocks):
            name, start, following = entries[first]
            # A thread has no earlier name to take the beginning from, so this one must be whole.
            is_whole = True
            if is_compressed:
                is_whole = following - _suffix_at(index, start, hash_length) > len(name)
            first += count
            if offset != start or not is_whole or first > len(entries):
                raise ValueError("a block that is not among the entries")
        at += 8 + size


def _suffix_at(index: bytes, entry: int, hash_length: int) -> int:
    """Where an entry of version 4 spells the part of its name that the previous one lacks."""
    flags = entry + STAT_SIZE + hash_length
    return read_offset(index, flags + (4 if index[flags] & 0x40 else 2))[1]


def index_entries(index: bytes, hash_length: int) -> Iterator[EntrySpan]:
    """Each entry's name, start and end. A split index has empty names.

    Raises ValueError or IndexError if the index is damaged, or has another hash length.
    """
    version, count = int.from_bytes(index[4:8]), int.from_bytes(index[8:12])
    room = min(_MOST_EXPANSION * len(index) + (1 << 20), LARGEST_INDEX)
    at, name = HEADER_SIZE, b""
    for _ in range(count):
        flags = at + STAT_SIZE + hash_length
        start = flags + (4 if index[flags] & 0x40 else 2)
        length = int.from_bytes(index[flags : flags + 2]) & 0xFFF
        kept = b""
        if version == 4:
            dropped, start = read_offset(index, start)
            kept = name[: max(len(name) - dropped, 0)]
        end = index.index(b"\0", start) if length == 0xFFF else start + length - len(kept)
        name = kept + index[start:end]
        if b"\0" in name or index[end] or length < len(kept):
            raise ValueError("a name whose length is wrong")
        room -= len(name)
        if room < 0:
            raise ValueError("names that are far longer than the index")
        following = end + 1 if version == 4 else end + 1 + (at - end - 1) % 8
        yield name, at, following
        at = following


def end_of(entries: list[EntrySpan]) -> int:
    return entries[-1][2] if entries else HEADER_SIZE


def mode_of_entry(index: bytes, start: int) -> int:
    return int.from_bytes(index[start + 24 : start + 28])


def extensions_in(data: bytes) -> dict[bytes, bytes]:
    """Each extension by its signature. `data` lies between an index's entries and its checksum."""
    found, at = {}, 0
    while at < len(data):
        end = at + 8 + int.from_bytes(data[at + 4 : at + 8])
        if end > len(data):
            raise ValueError("an extension that is cut short")
        found[data[at : at + 4]] = data[at + 8 : end]
        at = end
    return found


def read_offset(data: bytes, at: int) -> tuple[int, int]:
    """A number in the form of gitformat-pack(5)'s offsets, and the position after it."""
    number = data[at] & 0x7F
    for end in range(at, at + 10):
        if not data[end] & 0x80:
            return number, end + 1
        number = (number + 1) << 7 | data[end + 1] & 0x7F
    raise ValueError("an endless number")
