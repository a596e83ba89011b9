"""Reading commits and trees from a repository that the agent can write. Git is never run.

An object is returned only if its content has the hash that was asked for, so nothing rests on the
files being honest. The formats are those of gitformat-pack(5) and gitformat-loose(5).
"""

import hashlib
import os
import zlib

from cerco.core.git.index import read_offset
from cerco.core.host import fs
from cerco.core.host.files import open_regular, read_small
from cerco.core.host.light_typing import NamedTuple

_LARGEST_OBJECT = 16 << 20
_MOST_CACHED = 64 << 20
_LONGEST_CHAIN = 4096  # git's own limit
_MOST_PACKS = 256
_KINDS = {1: b"commit", 2: b"tree", 3: b"blob", 4: b"tag"}
_OFS_DELTA, _REF_DELTA = 6, 7
# Where these two tables begin in a pack's index.
_FAN_OUT = 8
_NAMES = _FAN_OUT + 256 * 4

Object = tuple[bytes, bytes]  # its kind and content


class Commit(NamedTuple):
    tree: bytes
    parents: list[bytes]


def object_name(kind: bytes, content: bytes, length: int) -> bytes:
    algorithm = hashlib.sha1 if length == 20 else hashlib.sha256
    return algorithm(b"%b %d\0%b" % (kind, len(content), content)).digest()


class GitObjects:
    def __init__(self, git_folder: str) -> None:
        self._stores = [f"{git_folder}/objects"]
        try:
            borrowed = os.fsdecode(read_small(f"{git_folder}/objects/info/alternates", 1 << 16))
        except OSError:
            borrowed = ""
        lines = [line for line in borrowed.split("\n")[:8] if line and "\0" not in line]
        self._stores += [fs.path.join(self._stores[0], line) for line in lines]
        self._packs = [pack for store in self._stores for pack in _packs_in(store)][:_MOST_PACKS]
        self._unpacked: dict[tuple[str, int], Object] = {}
        self._cached = 0
        self._entries: dict[tuple[bytes, bytes], tuple[int, bytes] | None] = {}

    def read(self, name: bytes) -> Object | None:
        try:
            found = self._loose(name) or self._packed(name)
        except (OSError, ValueError, IndexError, KeyError, OverflowError, zlib.error):
            return None
        return found if found and object_name(*found, len(name)) == name else None

    def commit(self, name: bytes) -> Commit | None:
        """The commit with this name, or the one that a tag with this name leads to."""
        for _ in range(8):
            kind, content = self.read(name) or (b"", b"")
            lines = [line.partition(b" ") for line in content.partition(b"\n\n")[0].split(b"\n")]
            try:
                named = [
                    bytes.fromhex(value.decode())
                    for key, _, value in lines
                    if key in (b"object", b"tree", b"parent")
                ]
            except ValueError:
                return None
            if kind not in (b"commit", b"tag") or not named:
                return None
            if kind == b"commit":
                return Commit(named[0], named[1:])
            name = named[0]
        return None

    def entry(self, tree: bytes, path: bytes) -> tuple[int, bytes] | None:
        """The mode and name of what is at `path`. Raises LookupError if a tree cannot be read."""
        if (tree, path) not in self._entries:
            first, _, rest = path.partition(b"/")
            found = _find_in_tree(self._tree(tree), first, len(tree))
            if found and rest:
                found = self.entry(found[1], rest) if found[0] == 0o40000 else None
            self._entries[tree, path] = found
        return self._entries[tree, path]

    def _tree(self, name: bytes) -> bytes:
        kind, content = self.read(name) or (b"", b"")
        if kind != b"tree":
            raise LookupError
        return content

    def _loose(self, name: bytes) -> Object | None:
        for store in self._stores:
            try:
                with open_regular(f"{store}/{name[:1].hex()}/{name[1:].hex()}") as fd:
                    header, _, content = _inflate(fd, 0).partition(b"\0")
            except FileNotFoundError:
                continue
            return header.partition(b" ")[0], content
        return None

    def _packed(self, name: bytes) -> Object | None:
        for pack in self._packs:
            if (offset := _offset_in(pack, name)) is not None:
                with open_regular(f"{pack}.pack") as fd:
                    return self._unpack(pack, fd, offset, len(name))
        return None

    def _unpack(self, pack: str, fd: int, offset: int, length: int) -> Object:
        deltas: list[tuple[int, bytes]] = []
        size_of_deltas = 0
        while (found := self._unpacked.get((pack, offset))) is None:
            header = _read_at(fd, offset, 64)
            kind, at = header[0] >> 4 & 7, _skip_number(header, 0)
            if kind == _OFS_DELTA:
                distance, at = read_offset(header, at)
                base: int | None = offset - distance
            elif kind == _REF_DELTA:
                base, at = _offset_in(pack, header[at : at + length]), at + length
            else:
                found = self._remember(pack, offset, (_KINDS[kind], _inflate(fd, offset + at)))
                break
            deltas.append((offset, _inflate(fd, offset + at)))
            size_of_deltas += len(deltas[-1][1])
            if base is None or len(deltas) > _LONGEST_CHAIN or size_of_deltas > _MOST_CACHED:
                raise ValueError("a delta without a base")
            offset = base
        for offset, delta in reversed(deltas):
            found = self._remember(pack, offset, (found[0], _apply_delta(found[1], delta)))
        return found

    def _remember(self, pack: str, offset: int, found: Object) -> Object:
        if self._cached > _MOST_CACHED:
            self._unpacked, self._cached = {}, 0
        self._unpacked[pack, offset] = found
        self._cached += len(found[1])
        return found


def _packs_in(store: str) -> list[str]:
    try:
        names = fs.listdir(f"{store}/pack")
    except OSError:
        return []
    return [f"{store}/pack/{name[:-4]}" for name in sorted(names) if name.endswith(".idx")]


def _read_at(fd: int, offset: int, size: int) -> bytes:
    os.lseek(fd, offset, os.SEEK_SET)  # Windows has no `pread`
    return os.read(fd, size)


def _offset_in(pack: str, name: bytes) -> int | None:
    """Where a pack holds an object, by a binary search of the pack's index."""
    with open_regular(f"{pack}.idx") as fd:

        def number(offset: int, size: int = 4) -> int:
            return int.from_bytes(_read_at(fd, offset, size))

        low = number(_FAN_OUT + 4 * (name[0] - 1)) if name[0] else 0
        high, count = number(_FAN_OUT + 4 * name[0]), number(_NAMES - 4)
        while low < high:
            middle = (low + high) // 2
            found = _read_at(fd, _NAMES + middle * len(name), len(name))
            if found == name:
                offsets = _NAMES + count * (len(name) + 4)
                offset = number(offsets + 4 * middle)
                if offset >> 31:  # then the rest is a position in the table of large offsets
                    return number(offsets + 4 * count + 8 * (offset & 0x7FFFFFFF), 8)
                return offset
            if found < name:
                low = middle + 1
            else:
                high = middle
    return None


def _inflate(fd: int, offset: int) -> bytes:
    stream, content = zlib.decompressobj(), bytearray()
    for at in range(offset, offset + _LARGEST_OBJECT, 8192):
        chunk = _read_at(fd, at, 8192)
        content += stream.decompress(chunk)
        if stream.eof:
            return bytes(content)
        if not chunk or len(content) > _LARGEST_OBJECT:
            break
    raise ValueError("an object that is cut short or too large")


def _skip_number(data: bytes, at: int) -> int:
    while data[at] & 0x80:
        at += 1
    return at + 1


def _apply_delta(base: bytes, delta: bytes) -> bytes:
    result = bytearray()
    at = _skip_number(delta, _skip_number(delta, 0))  # past the two sizes
    while at < len(delta):
        command = delta[at]
        at += 1
        if command & 0x80:  # a copy, whose low bits say which bytes of its start and size follow
            fields = 0
            for bit in range(7):
                if command >> bit & 1:
                    fields |= delta[at] << 8 * bit
                    at += 1
            start, size = fields & 0xFFFFFFFF, fields >> 32 or 0x10000
            result += base[start : start + size]
        else:
            result += delta[at : at + command]
            at += command
        if len(result) > _LARGEST_OBJECT:
            raise ValueError("an object that is too large")
    return bytes(result)


def _find_in_tree(tree: bytes, wanted: bytes, length: int) -> tuple[int, bytes] | None:
    at = 0
    while (end := tree.find(b"\0", at)) >= 0:
        mode, _, name = tree[at:end].partition(b" ")
        at = end + 1 + length
        if name == wanted and mode.isdigit() and max(mode) < ord("8"):
            return int(mode, 8), tree[end + 1 : at]
    return None
