"""Marking entries of git's index, so that git takes no notice of a file that Cerco has changed.

Git decides whether a tracked file is modified by the `stat` data in its entry, and does not look at
all if the entry is flagged. A mark changes only the `stat` data and the flags. Cerco knows a mark
by a signature in the device number, which git stores but does not compare. See gitformat-index(5).
"""

import contextlib
import hashlib
import os
import stat
import struct
from collections.abc import Callable, Iterator
from itertools import groupby, islice
from operator import itemgetter

from cerco.core.git.checkouts import git_folder_of
from cerco.core.git.index import (
    HASH_LENGTHS,
    HEADER_SIZE,
    LARGEST_INDEX,
    end_of,
    extensions_in,
    index_entries,
)
from cerco.core.host import fs
from cerco.core.host.disk import Disk
from cerco.core.host.files import Descriptor, open_folder, open_regular, replace_file, write_all
from cerco.core.host.paths import ancestors

CE_VALID, CE_EXTENDED, CE_STAGEMASK = 0x8000, 0x4000, 0x3000
CE_SKIP_WORKTREE = 0x4000  # in the second word of flags

_SIGNATURE = 0xCE5C0001
_SIGNATURE_BYTES = _SIGNATURE.to_bytes(4)
_STAT = struct.Struct(">10I")
_DEVICE, _MODE = 4, 6  # their positions among those ten numbers
_GITLINK = 0o160000
_SECOND = 1_000_000_000


class IndexEntry:
    def __init__(self, name: bytes, data: bytes, hash_length: int, is_padded: bool) -> None:
        """A split index leaves the `name` empty in an entry that replaces a shared one."""
        self.name, self._is_padded = name, is_padded
        self._stat: list[int] = list(_STAT.unpack_from(data))
        at = _STAT.size + hash_length
        self.blob, self._flags = data[_STAT.size : at], int.from_bytes(data[at : at + 2])
        end = at + (4 if self._flags & CE_EXTENDED else 2)
        self._more_flags = int.from_bytes(data[at + 2 : end])
        self.written_name = name + b"\0" if is_padded else data[end:]

    @property
    def is_merged(self) -> bool:
        return not self._flags & CE_STAGEMASK

    @property
    def is_marked(self) -> bool:
        return self._stat[_DEVICE] == _SIGNATURE

    @property
    def is_skipped(self) -> bool:
        return bool(self._more_flags & CE_SKIP_WORKTREE)

    @property
    def is_submodule(self) -> bool:
        return self._stat[_MODE] == _GITLINK

    @property
    def mode(self) -> int:
        return self._stat[_MODE]

    @property
    def size(self) -> int:
        """The file's size as git last saw it. It is 0 if git has not, or must look again."""
        return self._stat[-1]

    @property
    def has_status(self) -> bool:
        return any(self._stat[:_DEVICE])

    def refresh(self, status: os.stat_result) -> None:
        """Make git take the file with this `status` for unchanged."""
        times = (*divmod(status.st_ctime_ns, _SECOND), *divmod(status.st_mtime_ns, _SECOND))
        identity = (status.st_dev, status.st_ino, self.mode, status.st_uid, status.st_gid)
        self._stat = [each & 0xFFFFFFFF for each in (*times, *identity, status.st_size)]

    def take_for_clean(self, status: os.stat_result | None, *, whatever_is_there: bool) -> None:
        """Mark the entry, so that git sees no change in the file with this `status`.

        The status is better than the flag CE_VALID alone, under which git will not replace a file.
        """
        if status:
            self.refresh(status)
        self._stat[_DEVICE] = _SIGNATURE
        # Git does not believe the times of an empty file, or of one with another mode.
        is_believed = status and status.st_size and _git_mode(status) == self.mode
        if whatever_is_there or not is_believed:
            self._flags |= CE_VALID
        else:
            self._flags &= ~CE_VALID

    def resolve(self) -> None:
        """Make this side of a conflict the only one, as `git add` does."""
        self._flags &= ~CE_STAGEMASK

    def compare_again(self) -> None:
        """Clear the `stat` data, so that git compares the file's content."""
        self._stat = [self._stat[_MODE] if at == _MODE else 0 for at in range(len(self._stat))]
        self._flags &= ~CE_VALID

    def skip(self) -> None:
        self._stat[_DEVICE] = _SIGNATURE
        self._more_flags |= CE_SKIP_WORKTREE

    def stop_skipping(self) -> None:
        self._stat[_DEVICE] = 0
        self._more_flags &= ~CE_SKIP_WORKTREE

    def __bytes__(self) -> bytes:
        flags = (self._flags & ~CE_EXTENDED).to_bytes(2)
        if self._more_flags:
            flags = (self._flags | CE_EXTENDED).to_bytes(2) + self._more_flags.to_bytes(2)
        data = _STAT.pack(*self._stat) + self.blob + flags + self.written_name
        return data + bytes(-len(data) % 8 if self._is_padded else 0)


# By an entry's name, what to do with it, if anything.
Editor = Callable[[bytes], Callable[[IndexEntry], None] | None]


def staged_part(entry: bytes, hash_length: int) -> bytes:
    """An entry's mode, blob and flags. A mark's flags are left out, as they come and go.

    It does without an `IndexEntry`, which would triple the time for a whole index.
    """
    at = _STAT.size + hash_length
    flags = entry[at] << 8
    more_flags = entry[at + 2 : at + 4] if flags & CE_EXTENDED else b"\0\0"
    if entry.startswith(_SIGNATURE_BYTES, 4 * _DEVICE):
        flags, more_flags = flags & ~CE_VALID, b"\0\0"
    kept = (flags & (CE_VALID | CE_STAGEMASK)).to_bytes(2)
    return entry[4 * _MODE : 4 * _MODE + 4] + entry[_STAT.size : at] + kept + more_flags


def indexes_of(path: str, disk: Disk) -> Iterator[tuple[str, bytes]]:
    """Each git folder whose index may list this file, with the name that it would have there."""
    for top in ancestors(path):
        if disk.entry(f"{top}/.git").exists and (folder := git_folder_of(top, disk)):
            yield folder, os.fsencode(path[len(top) :].lstrip("/"))


def clear_mark(entry: IndexEntry) -> None:
    if entry.is_marked and not entry.is_skipped:
        entry.compare_again()


def unmark(path: str) -> None:
    """Let git see a file that is no longer held as it is."""
    for folder, name in indexes_of(path, Disk()):
        unmark_entry(folder, name)


def unmark_entry(git_folder: str, name: bytes) -> None:
    edit(git_folder, {name: clear_mark, b"": clear_mark}.get)


def stop_skipping_in(git_folder: str) -> None:
    """Clear Cerco's skip-worktree flags from an index that was saved during a run."""

    def stop_skipping(entry: IndexEntry) -> None:
        if entry.is_marked and entry.is_skipped:
            entry.stop_skipping()

    with contextlib.suppress(OSError), open_folder(git_folder) as folder:
        if _SIGNATURE_BYTES in _read("index", folder)[0]:
            edit(git_folder, lambda _: stop_skipping)


def differences(
    git_folder: str, old: bytes, new: bytes
) -> Iterator[tuple[bytes, IndexEntry | None, IndexEntry | None]]:
    """Each name whose entry differs between two indexes. A damaged index yields nothing."""
    for hash_length in HASH_LENGTHS:
        with contextlib.suppress(ValueError, IndexError, OSError):
            before, after = (
                dict(_raw_entries(git_folder, each, hash_length)) for each in (old, new)
            )
            break
    else:
        return
    for name in sorted({name for name, _ in before.items() ^ after.items()}):
        earlier, later = (
            IndexEntry(name, each[name], hash_length, False) if name in each else None
            for each in (before, after)
        )
        yield name, earlier, later


def entries_of(git_folder: str, index: bytes) -> list[IndexEntry] | None:
    """The entries of an index, or None if it is damaged."""
    for hash_length in HASH_LENGTHS:
        with contextlib.suppress(ValueError, IndexError, OSError):
            listed = _raw_entries(git_folder, index, hash_length)
            return [IndexEntry(name, data, hash_length, False) for name, data in listed]
    return None


def whole_index(git_folder: str, name: str) -> bytes:
    """Bytes in which to look for a blob's name: the index, or the entries of a split one."""
    try:
        with open_folder(git_folder) as folder:
            index = _read(name, folder)[0]
    except OSError:
        return b""
    is_split = any(each.startswith("sharedindex.") for each in Disk().names(git_folder))
    entries = entries_of(git_folder, index) if is_split else None
    return index if entries is None else b"".join(each.blob for each in entries)


def _raw_entries(git_folder: str, index: bytes, hash_length: int) -> list[tuple[bytes, bytes]]:
    """Each entry's name and bytes. A split index is joined with its shared part."""
    spans = list(index_entries(index, hash_length))
    own = [(name, index[start:end]) for name, start, end in spans]
    link = extensions_in(index[end_of(spans) : -hash_length]).get(b"link", b"")
    if not any(link[:hash_length]):
        return own
    with open_folder(git_folder) as folder:
        shared = _read(f"sharedindex.{link[:hash_length].hex()}", folder)[0]
    joined = [(name, shared[start:end]) for name, start, end in index_entries(shared, hash_length)]
    deleted, rest = _bitmap(link[hash_length:], len(joined))
    replaced = sorted(_bitmap(rest, len(joined))[0])
    for position, (_, data) in zip(replaced, own, strict=False):
        joined[position] = (joined[position][0], data)
    return [each for at, each in enumerate(joined) if at not in deleted] + own[len(replaced) :]


def _bitmap(data: bytes, most: int) -> tuple[set[int], bytes]:
    """The positions of the ones in an EWAH bitmap, below `most`, and the data after it.

    Each run of equal words is one word, which also counts the literal words that follow it.
    """
    end = 8 + 8 * int.from_bytes(data[4:8])
    words = (int.from_bytes(data[at : at + 8]) for at in range(8, min(end, len(data)), 8))
    ones: set[int] = set()
    position = 0
    for word in words:
        run = 64 * (word >> 1 & 0xFFFFFFFF)
        if word & 1:
            ones.update(range(position, min(position + run, most)))
        position += run
        for literal in islice(words, word >> 33):
            bits = range(min(64, most - position))
            ones.update(position + bit for bit in bits if literal >> bit & 1)
            position += 64
    return ones, data[end + 4 :]


def edit(git_folder: str, editor: Editor) -> bool:
    """Edit the index, under git's lock if anything changes. Returns False if that failed."""
    if fs.path.lexists(f"{git_folder}/index.lock"):
        return False  # git is changing the work tree, so the index says nothing of it
    try:
        with open_folder(git_folder) as folder:
            content, _ = _read("index", folder)
            if _edited(content, editor, folder) == content:
                return True
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            lock = Descriptor(fs.open("index.lock", flags, 0o600, dir_fd=folder))
            try:
                with lock as fd:
                    content, status = _read("index", folder)
                    _write(fd, _edited(content, editor, folder), status)
                fs.rename("index.lock", "index", src_dir_fd=folder, dst_dir_fd=folder)
            except OSError:
                fs.unlink("index.lock", dir_fd=folder)
                raise
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def edit_next(git_folder: str, editor: Editor, name: str = "index.lock") -> None:
    """Edit an index that git has written and not yet renamed into place. It needs no lock."""
    with contextlib.suppress(FileNotFoundError), open_folder(git_folder) as folder:
        content, status = _read(name, folder)
        if (edited := _edited(content, editor, folder)) != content:
            _replace(name, edited, status, folder)


def _read(name: str, folder: int) -> tuple[bytes, os.stat_result]:
    with open_regular(name, dir_fd=folder) as fd:
        status = os.fstat(fd)
        return os.read(fd, status.st_size if status.st_size <= LARGEST_INDEX else 0), status


def _write(fd: int, content: bytes, like: os.stat_result) -> None:
    """The file gets the old one's times, as git distrusts an entry that is as new as its index."""
    write_all(fd, content)
    fs.fchmod(fd, stat.S_IMODE(like.st_mode))
    os.utime(fd, ns=(like.st_atime_ns, like.st_mtime_ns))
    with contextlib.suppress(PermissionError):
        os.chown(fd, like.st_uid, like.st_gid)  # type: ignore[attr-defined, unused-ignore]


def _replace(name: str, content: bytes, like: os.stat_result, folder: int) -> None:
    replace_file(name, content, dir_fd=folder, mode=stat.S_IMODE(like.st_mode))
    times = (like.st_atime_ns, like.st_mtime_ns)
    os.utime(name, ns=times, dir_fd=folder, follow_symlinks=False)


def _edited(index: bytes, editor: Editor, folder: int | None) -> bytes:
    """An index that cannot be understood is returned as it is, for git to refuse."""
    if index.startswith(b"DIRC"):
        for hash_length in HASH_LENGTHS:
            with contextlib.suppress(ValueError, IndexError, struct.error):
                return _edited_as(index, hash_length, editor, folder)
    return index


def _edited_as(index: bytes, hash_length: int, editor: Editor, folder: int | None) -> bytes:
    version = int.from_bytes(index[4:8])
    spans = list(index_entries(index, hash_length))
    count, end = len(spans), end_of(spans)
    extensions = extensions_in(index[end:-hash_length])

    parts = []
    at = HEADER_SIZE
    for name, group in groupby(spans, itemgetter(0)):
        if change := editor(name):
            sides = [(start, stop) for _, start, stop in group]
            entries = [IndexEntry(name, index[a:b], hash_length, version < 4) for a, b in sides]
            entries = _changed(entries, change)
            parts += [index[at : sides[0][0]], *map(bytes, entries)]
            at = sides[-1][1]
            count += len(entries) - len(sides)
            if any(each.is_skipped for each in entries):
                version = max(version, 3)  # version 2 has no second word of flags
    body = b"".join((*parts, index[at:end]))

    link = extensions.get(b"link", b"")
    if any(link[:hash_length]) and folder is not None:
        shared = _edit_shared(link[:hash_length], editor, folder)
        extensions[b"link"] = shared + link[hash_length:]
    if body == index[HEADER_SIZE:end] and extensions.get(b"link", b"") == link:
        return index

    # These two hold positions in the file, and only make reading it quicker.
    kept = (each for each in extensions.items() if each[0] not in (b"EOIE", b"IEOT"))
    header = b"DIRC" + max(version, 2).to_bytes(4) + count.to_bytes(4)
    content = header + body + b"".join(name + len(data).to_bytes(4) + data for name, data in kept)
    return content + (hashlib.sha1 if hash_length == 20 else hashlib.sha256)(content).digest()


def _changed(entries: list[IndexEntry], change: Callable[[IndexEntry], None]) -> list[IndexEntry]:
    """Change a file's entry, or the sides of its conflict. A resolved side replaces them all."""
    for entry in entries:
        change(entry)
        if entry.is_merged and entry.name:
            entry.written_name = entries[0].written_name  # version 4 shortens the others'
            return [entry]
    return entries


def _edit_shared(name: bytes, editor: Editor, folder: int) -> bytes:
    """The shared part of a split index is named by its hash. Returns the new one."""
    content, status = _read(f"sharedindex.{name.hex()}", folder)
    if (edited := _edited(content, editor, None)) != content:
        name = edited[-len(name) :]
        _replace(f"sharedindex.{name.hex()}", edited, status, folder)
    return name


def _git_mode(status: os.stat_result) -> int:
    if stat.S_ISREG(status.st_mode):
        return stat.S_IFREG | (0o755 if status.st_mode & stat.S_IXUSR else 0o644)
    return stat.S_IFMT(status.st_mode)
