"""What a git index stages, without the file statuses that every `git status` refreshes."""

import contextlib

from cerco.core.git.index import HASH_LENGTHS, extensions_in, index_entries
from cerco.core.git.index_marks import IndexEntry, differences
from cerco.undo.blocks import digest_of
from cerco.undo.entries import Entry, is_file
from cerco.undo.objects import Objects

LARGEST_INDEX = 64 << 20

_HEADERS = (b"DIRC\0\0\0\2", b"DIRC\0\0\0\3", b"DIRC\0\0\0\4")
_CACHES = (b"TREE", b"UNTR", b"FSMN", b"EOIE", b"IEOT")  # extensions that only make git quicker


def staged_by(entry: Entry | None, objects: Objects) -> bytes | None:
    if entry is None or not is_file(entry) or entry.size > LARGEST_INDEX:
        return None
    return staged_in(b"".join(objects.chunks(entry)))


def is_only_marked(git_folder: str, old: Entry | None, new: Entry | None, objects: Objects) -> bool:
    """Marking a split index renames its shared part, which `staged_by` takes for a change."""
    if old is None or new is None or max(old.size, new.size) > LARGEST_INDEX:
        return False
    contents = (b"".join(objects.chunks(each)) for each in (old, new))
    found = list(differences(git_folder, *contents))
    return bool(found) and all(
        earlier and later and later.is_marked and earlier.blob == later.blob
        for _, earlier, later in found
    )


def staged_in(data: bytes) -> bytes | None:
    """A digest of the entries. None if this is not an index that can be read."""
    if (parsed := _parse(data)) is None:
        return None
    hash_length, places, extensions = parsed
    entries = (IndexEntry(name, data[start:end], hash_length, True) for name, start, end in places)
    kept = (name + digest_of(each) for name, each in extensions.items() if name not in _CACHES)
    return digest_of(b"".join((*(entry.staged for entry in entries), *kept)))


def paths_in(data: bytes) -> list[bytes] | None:
    """None if this is not an index that can be read."""
    parsed = _parse(data)
    return None if parsed is None else [name for name, _, _ in parsed[1]]


def _parse(data: bytes) -> tuple[int, list[tuple[bytes, int, int]], dict[bytes, bytes]] | None:
    """The hash length with which the whole index makes sense, its entries and its extensions."""
    for hash_length in HASH_LENGTHS if data.startswith(_HEADERS) else ():
        with contextlib.suppress(ValueError, IndexError):
            places = list(index_entries(data, hash_length))
            start, end = places[-1][2] if places else 12, len(data) - hash_length
            extensions = extensions_in(data[start:end])
            if start <= end and all(name.isalpha() for name in extensions):
                return hash_length, places, extensions
    return None
