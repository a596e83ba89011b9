"""Contents by their SHA-256: small ones together in packs, large ones each in a file.

A pack is its objects, then an index of them, then their number. It never changes once it has a
name, so readers need no lock. A file for each object would cost as much as `cp` does.
"""

import contextlib
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence

from cerco.core.host import fs
from cerco.core.host.files import Descriptor, write_all
from cerco.core.host.text import printable
from cerco.errors import ChangesError
from cerco.undo import system
from cerco.undo.blocks import BLOCK, digest_blocks, digest_of
from cerco.undo.edits import Edits
from cerco.undo.entries import Edit, Entry, unpack_listing

_ROW = struct.Struct("<32sQQ")  # in a pack's index: a digest, an offset and a length
_BUCKETED = struct.Struct("<32sQQI")  # the same, and the pack's number
_NUMBER = struct.Struct("<I")
_COUNT = struct.Struct("<Q")
_BUFFER = 1 << 20
_MOST_WAITING = 4096
_MOST_OPEN = 16
_MOST_PLAIN_SEARCHES = 50

Place = tuple[str, int, int]  # a pack's name, an offset and a length
# Contents that there was no room to store. Each is given whole, or as a way to open its file.
Elsewhere = dict[bytes, bytes | Callable[[], int]]


class Objects:
    def __init__(self, folder: str, elsewhere: Elsewhere) -> None:
        self.elsewhere = elsewhere
        self.packs, self.large = f"{folder}/packs", f"{folder}/large"
        self._folder = folder
        self.state_folder = folder.rsplit("/", 2)[0]  # a store is STATE/changes/WORKSPACE
        self.written = 0  # bytes, since this was opened
        self._places: PackIndex | None = None
        self._new_large: list[str] = []
        self._open: dict[str, int] = {}
        self._draft: _Draft | None = None

    def close(self) -> None:
        """Drops whatever was not sealed. The object can still be used afterwards."""
        if self._draft:
            self._draft.close()
            with contextlib.suppress(OSError):
                fs.unlink(self._draft.path)
        while self._open:
            os.close(self._open.popitem()[1])
        while self._new_large:
            with contextlib.suppress(OSError):
                fs.unlink(self._new_large.pop())
        self._draft = self._places = None

    @property
    def places(self) -> "PackIndex":
        if self._places is None:
            self._places = PackIndex((name, self._rows_of(name)) for name in fs.listdir(self.packs))
        return self._places

    def index_of(self, pack: str) -> Iterator[tuple[bytes, int, int]]:
        return _ROW.iter_unpack(self._rows_of(pack))

    def _rows_of(self, pack: str) -> bytes:
        """Returns the pack's index, which is empty if the pack is gone or cut short."""
        try:
            fd = self._opened(pack)
        except FileNotFoundError:
            return b""
        end = fs.fstat(fd).st_size - _COUNT.size
        length = _COUNT.unpack(fs.pread(fd, _COUNT.size, end))[0] * _ROW.size if end >= 0 else 0
        return fs.pread(fd, length, end - length) if 0 < length <= end else b""

    def put(self, data: bytes) -> bytes:
        digest = digest_of(data)
        if not self.places.get(digest):
            self.append(digest, data)
        return digest

    def append(self, digest: bytes, data: bytes) -> None:
        if self._draft is None:
            self._draft = _Draft(self._draft_path())
        self.places.add(digest, self._draft.add(digest, data))
        self.written += len(data)

    def seal(self, *, durably: bool = False) -> None:
        """Make what was put visible to others."""
        if draft := self._draft:
            draft.finish()
            if durably:
                os.fsync(draft.fd)
            fs.rename(draft.path, f"{self.packs}/{draft.name}")
            draft.close()
            self._draft = None
        self._new_large.clear()

    def get(self, digest: bytes) -> bytes:
        data = self.read(self.places.get(digest))
        if data is None and self._draft is None:
            self._places = None  # another process may have repacked it
            data = self.read(self.places.get(digest))
        if data is None and digest in self.elsewhere:
            data = self._from_elsewhere(digest)
        if data is None or digest_of(data) != digest:
            raise self._damaged()
        return data

    def _from_elsewhere(self, digest: bytes) -> bytes:
        if isinstance(source := self.elsewhere[digest], bytes):
            return source
        with Descriptor(source()) as fd:
            return fs.pread(fd, BLOCK, 0)

    def adopt(self, entry: Entry) -> None:
        """Store its content, if that is only elsewhere."""
        if not entry.has_content or entry.digest not in self.elsewhere:
            return
        if entry.size < BLOCK:
            self.put(self.get(entry.digest))
            return
        with self._large_file(entry) as source:
            if self.put_large(source, entry.size, lambda size: None) != entry.digest:
                raise self._damaged()

    def read(self, place: Place | None) -> bytes | None:
        if place is None:
            return None
        pack, offset, length = place
        if self._draft and self._draft.name == pack:
            self._draft.flush()
            return fs.pread(self._draft.fd, length, offset)
        try:
            return fs.pread(self._opened(pack), length, offset)
        except FileNotFoundError:
            return None

    def listing(self, folder: Entry) -> dict[bytes, Entry]:
        return unpack_listing(self.get(folder.digest))

    def put_edits(self, edits: Sequence[Edit]) -> str:
        return self.put(Edits.of(edits).as_bytes()).hex() if edits else ""

    def edits(self, name: str) -> Edits:
        return Edits.from_bytes(self.get(bytes.fromhex(name))) if name else Edits()

    def put_large(self, source: int, size: int, tick: Callable[[int], None]) -> bytes:
        def count(length: int) -> None:
            self.written += length
            tick(length)

        draft, written = self._draft_path(), self.written
        try:
            with Descriptor(fs.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)) as copy:
                if system.clone(source, copy):
                    os.ftruncate(copy, size)
                    digest = digest_blocks(copy, size, None, tick)
                else:
                    digest = digest_blocks(source, size, copy, count)
            if fs.path.exists(path := f"{self.large}/{digest.hex()}"):
                self.written = written
            else:
                fs.rename(draft, path)
                self._new_large.append(path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                fs.unlink(draft)
        return digest

    def copy_to(self, entry: Entry, destination: int, tick: Callable[[int], None]) -> None:
        if entry.size < BLOCK:
            write_all(destination, self.get(entry.digest))
            tick(entry.size)
            return
        with self._large_file(entry) as source:
            copy = None if system.clone(source, destination) else destination
            if digest_blocks(source, entry.size, copy, tick) != entry.digest:
                raise self._damaged()

    def chunks(self, entry: Entry) -> Iterator[bytes]:
        if entry.size < BLOCK:
            yield self.get(entry.digest)
            return
        with self._large_file(entry) as source:
            while chunk := os.read(source, BLOCK):
                yield chunk

    def _large_file(self, entry: Entry) -> Descriptor:
        path = f"{self.large}/{entry.digest.hex()}"
        with contextlib.suppress(FileNotFoundError):
            if fs.stat(path).st_size == entry.size:
                return Descriptor(fs.open(path, os.O_RDONLY))
        if callable(source := self.elsewhere.get(entry.digest)):
            return Descriptor(source())
        raise self._damaged()

    def _opened(self, pack: str) -> int:
        if pack not in self._open:
            if len(self._open) >= _MOST_OPEN:
                os.close(self._open.pop(next(iter(self._open))))
            self._open[pack] = fs.open(f"{self.packs}/{pack}", os.O_RDONLY)
        return self._open[pack]

    def _draft_path(self) -> str:
        return f"{self._folder}/scratch/{os.urandom(8).hex()}"

    def _damaged(self) -> ChangesError:
        return ChangesError(
            f"some recorded content is missing or damaged in {printable(self._folder)}. "
            "Name other paths or another run, or start afresh by deleting that folder."
        )


class _Draft:
    """A pack that is being written."""

    def __init__(self, path: str) -> None:
        self.path, self.name = path, fs.path.basename(path)
        self.fd = fs.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self._rows = bytearray()
        self._waiting: list[bytes] = []
        self._end = self._flushed = 0

    def add(self, digest: bytes, data: bytes) -> Place:
        offset, length = self._end, len(data)
        self._rows += _ROW.pack(digest, offset, length)
        if length > _BUFFER:
            self.flush()  # joining it to others would copy it
        self._waiting.append(data)
        self._end += length
        if self._end - self._flushed > _BUFFER or len(self._waiting) > _MOST_WAITING:
            self.flush()
        return self.name, offset, length

    def flush(self) -> None:
        write_all(self.fd, b"".join(self._waiting))
        self._waiting, self._flushed = [], self._end

    def finish(self) -> None:
        self.flush()
        write_all(self.fd, bytes(self._rows + _COUNT.pack(len(self._rows) // _ROW.size)))

    def close(self) -> None:
        os.close(self.fd)


class PackIndex:
    """Finds where an object lies in the packs.

    A dictionary would take 200 bytes for an object, and time to build that a run which looks up
    three objects cannot spare. So the packs' own indexes are searched as they are, and only when
    there are many lookups are their rows sorted into buckets.
    """

    def __init__(self, indexes: Iterable[tuple[str, bytes]]) -> None:
        """`indexes` has each pack's name, with its rows."""
        self._unsorted = dict(indexes)
        self._packs: list[str] = []
        self._buckets: dict[int, bytearray] = {}
        self._searches = 0

    def add(self, digest: bytes, place: Place) -> None:
        self._add_row(place[0], _ROW.pack(digest, *place[1:]))

    def get(self, digest: bytes) -> Place | None:
        self._searches += 1
        if self._searches > _MOST_PLAIN_SEARCHES:
            self._sort()
        bucket = self._buckets.get(_bucket_of(digest), b"")
        if (at := _find(bucket, digest, _BUCKETED.size)) >= 0:
            _, offset, length, number = _BUCKETED.unpack_from(bucket, at)
            return self._packs[number], offset, length
        for pack, rows in self._unsorted.items():
            if (at := _find(rows, digest, _ROW.size)) >= 0:
                _, offset, length = _ROW.unpack_from(rows, at)
                return pack, offset, length
        return None

    def _sort(self) -> None:
        while self._unsorted:
            pack, rows = self._unsorted.popitem()
            for at in range(0, len(rows), _ROW.size):
                self._add_row(pack, rows[at : at + _ROW.size])

    def _add_row(self, pack: str, row: bytes) -> None:
        if not self._packs or self._packs[-1] != pack:
            self._packs.append(pack)
        bucket = self._buckets.setdefault(_bucket_of(row), bytearray())
        bucket += row + _NUMBER.pack(len(self._packs) - 1)


def _bucket_of(digest: bytes) -> int:
    return digest[0] << 4 | digest[1] >> 4


def _find(rows: bytes | bytearray, digest: bytes, width: int) -> int:
    at = rows.rfind(digest)
    while at > 0 and at % width:
        at = rows.rfind(digest, 0, at + len(digest) - 1)
    return at
