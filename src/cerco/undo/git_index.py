"""Git's index as an apply or undo sees it: what it stages, apart from the `stat` data in it.

Every `git status` may rewrite the index with fresh `stat` data, so two indexes are compared by what
they stage. An apply refreshes that data itself, for the files that it has written.
"""

import contextlib
import os
import stat
from collections.abc import Callable, Iterable
from functools import cache, partial

from cerco.core.git import index_marks
from cerco.core.git.index import HASH_LENGTHS, extensions_in, index_entries
from cerco.core.git.index_marks import IndexEntry
from cerco.core.git.objects import object_name
from cerco.core.host import fs
from cerco.core.host.disk import Disk
from cerco.core.host.files import open_folder, open_regular
from cerco.core.host.paths import is_within, name_of, parent_of
from cerco.undo.blocks import digest_of
from cerco.undo.edits import Edits
from cerco.undo.entries import Edit, Entry, folder_of, is_file
from cerco.undo.objects import Objects
from cerco.undo.store import CheckpointStore

LARGEST_INDEX = 64 << 20

_LARGEST_FILE = 64 << 20  # whose entry is refreshed
_HEADERS = (b"DIRC\0\0\0\2", b"DIRC\0\0\0\3", b"DIRC\0\0\0\4")
_FIRST_ENTRY = 12
_CACHES = (b"TREE", b"UNTR", b"FSMN", b"EOIE", b"IEOT")  # extensions that only make git quicker


def staged_by(
    entry: Entry | None, objects: Objects, git_folders: Iterable[str] = ()
) -> bytes | None:
    """The shared part of a split index is looked for in the `git_folders`."""
    if entry is None or not is_file(entry) or entry.size > LARGEST_INDEX:
        return None
    return staged_in(b"".join(objects.chunks(entry)), git_folders)


def restaged_by(edit: Edit, store: CheckpointStore) -> set[bytes]:
    """Returns the names whose content or mode an edit of an index changes, as far as is legible."""
    sides = [side for side in edit.sides if is_file(side) and side.size <= LARGEST_INDEX]
    contents = [b"".join(store.objects.chunks(side)) for side in sides]
    if len(contents) < 2:
        return set(paths_in(contents[0]) or ()) if contents and not edit.before else set()
    folder = f"{store.workspace}/{os.fsdecode(folder_of(edit.path))}"
    return {
        name
        for name, old, new in index_marks.differences(folder, *contents)
        if not (old and new and (old.blob, old.mode) == (new.blob, new.mode))
    }


def is_only_marked(git_folder: str, old: Entry | None, new: Entry | None, objects: Objects) -> bool:
    """Tells whether two indexes differ only by Cerco's marks."""
    if old is None or new is None or max(old.size, new.size) > LARGEST_INDEX:
        return False
    contents = (b"".join(objects.chunks(each)) for each in (old, new))
    found = list(index_marks.differences(git_folder, *contents))
    return bool(found) and all(
        earlier and later and later.is_marked and earlier.blob == later.blob
        for _, earlier, later in found
    )


def staged_in(data: bytes, git_folders: Iterable[str] = ()) -> bytes | None:
    """Returns a digest of what this index stages, or None if it cannot be read."""
    for hash_length in _possible_hash_lengths(data):
        with contextlib.suppress(ValueError, IndexError):
            staged, end = bytearray(), _FIRST_ENTRY
            for name, start, end in index_entries(data, hash_length):
                staged += index_marks.staged_part(data[start:end], hash_length) + name + b"\0"
            extensions = _extensions(data, end, hash_length)
            # A refresh moves entries between the two parts of a split index, so they are joined.
            if b"link" in extensions and (joined := _staged_by_both_parts(data, git_folders)):
                staged = bytearray(joined)
                del extensions[b"link"]
            for signature, content in extensions.items():
                if signature not in _CACHES:
                    staged += signature + digest_of(content)
            return digest_of(bytes(staged))
    return None


def _staged_by_both_parts(data: bytes, git_folders: Iterable[str]) -> bytes | None:
    for folder in git_folders:
        if entries := index_marks.entries_of(folder, data):
            return b"".join(
                index_marks.staged_part(bytes(entry), len(entry.blob)) + entry.name + b"\0"
                for entry in sorted(entries, key=lambda entry: entry.name)
            )
    return None


def paths_in(data: bytes) -> list[bytes] | None:
    """Returns the paths that this index lists, or None if it cannot be read."""
    for hash_length in _possible_hash_lengths(data):
        with contextlib.suppress(ValueError, IndexError):
            paths, end = [], _FIRST_ENTRY
            for name, _, following in index_entries(data, hash_length):
                paths.append(name)
                end = following
            _extensions(data, end, hash_length)
            return paths
    return None


def _possible_hash_lengths(data: bytes) -> tuple[int, ...]:
    """An index does not name its hash function, so each is tried until the whole makes sense."""
    return HASH_LENGTHS if data.startswith(_HEADERS) else ()


def _extensions(data: bytes, start: int, hash_length: int) -> dict[bytes, bytes]:
    """Raises ValueError unless extensions fill all the room from `start` to the checksum."""
    checksum = len(data) - hash_length
    found = extensions_in(data[start:checksum])
    if start > checksum or not all(signature.isalpha() for signature in found):
        raise ValueError("something else follows the entries")
    return found


def refresh_indexes(store: CheckpointStore, edits: Edits) -> None:
    """Does what `git update-index --refresh` would, for the files that these edits concern.

    A review's index describes the files in the overlay. Their copies have other inodes and change
    times, so to git they may be modified. Most of its commands then compare the content, but
    `sparse-checkout`, `read-tree` and `diff-index` do not, and refuse or misreport.
    """
    # An index is edited twice: to see whether it changes, and then under git's lock.
    refresh = partial(_refresh, cache(_status_if_same))
    for (folder, top), names in _names_by_index(store, edits).items():
        # The shared part of a split index would get a new name, which an undo takes for a conflict.
        if not any(name.startswith("sharedindex.") for name in Disk().names(folder)):
            changes = {name: partial(refresh, f"{top}/{os.fsdecode(name)}") for name in names}
            index_marks.edit(folder, changes.get)


def _names_by_index(store: CheckpointStore, edits: Edits) -> dict[tuple[str, str], set[bytes]]:
    """Returns the names to refresh, by git folder and work tree."""
    workspace, disk = store.workspace, Disk()

    @cache
    def index_for(place: str) -> tuple[str, str] | None:
        for folder, name in index_marks.indexes_of(f"{place}/x", disk):
            top = f"{place}/x".removesuffix(f"/{os.fsdecode(name)}")
            return (folder, top) if is_within(folder, workspace) else None
        return None

    found: dict[tuple[str, str], set[bytes]] = {}
    if own := index_for(workspace):
        found[own] = set()
    for edit in edits:
        path = f"{workspace}/{os.fsdecode(edit.path)}"
        is_written = edit.after and edit.after.has_content and b"/.git/" not in b"/" + edit.path
        if is_written and (index := index_for(parent_of(path))):
            found.setdefault(index, set()).add(os.fsencode(path[len(index[1]) + 1 :]))
    for (folder, _), names in found.items():
        if edit_of_index := edits.at(os.fsencode(f"{folder}/index"[len(workspace) + 1 :])):
            names.update(_rewritten(store, folder, edit_of_index))
    return {index: names for index, names in found.items() if names}


def _rewritten(store: CheckpointStore, folder: str, edit: Edit) -> Iterable[bytes]:
    """A file that git wrote anew with the same content, as a rebase does, has no edit."""
    sides = [side for side in edit.sides if is_file(side) and side.size <= LARGEST_INDEX]
    if len(sides) < 2:
        return ()
    old, new = (b"".join(store.objects.chunks(side)) for side in sides)
    names = (name for name, _, entry in index_marks.differences(folder, old, new) if entry)
    return (name for name in names if b".." not in name.split(b"/"))


def _refresh(
    status_if_same: Callable[[str, bytes], os.stat_result | None], path: str, entry: IndexEntry
) -> None:
    if entry.is_marked or entry.is_skipped or entry.is_submodule or not entry.is_merged:
        return
    if status := status_if_same(path, entry.blob):
        entry.refresh(status)


def _status_if_same(path: str, blob: bytes) -> os.stat_result | None:
    """The status is taken before the content is read, so that git notices a write in between."""
    with contextlib.suppress(OSError), open_folder(parent_of(path)) as folder:
        status = fs.lstat(name_of(path), dir_fd=folder)
        if stat.S_ISLNK(status.st_mode):
            content = fs.readlink(os.fsencode(name_of(path)), dir_fd=folder)
        elif status.st_size <= _LARGEST_FILE:
            with open_regular(name_of(path), dir_fd=folder) as fd:
                content = os.read(fd, status.st_size + 1)
        else:
            return None
        return status if object_name(b"blob", content, len(blob)) == blob else None
    return None
