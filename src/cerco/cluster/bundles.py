"""A repository or an image that many jobs share: packed once, and unpacked once on each node.

A bundle is a tar file with one entry at its top, the folder or file itself. Its name is a digest of
the content, so a job's definition changes when that does.
"""

import contextlib
import hashlib
import os
import tarfile
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import IO

from cerco.cluster.errors import ClusterError
from cerco.cluster.wire import Part
from cerco.core.host import locks
from cerco.core.host.files import Descriptor, remove_tree
from cerco.core.host.text import quoted
from cerco.images.layers import ImageTree, LayerError

_TOP = "content"
_PART_BYTES = 32 << 20
_LARGEST = 16 << 30
_UNUSED_SECONDS = 3600  # after which a node may drop one


class Bundles:
    """Packs the bundles of one run, in the caller's process."""

    def __init__(self, withheld: Collection[str]) -> None:
        self._withheld = withheld
        self._names: dict[str, str] = {}  # by path
        self._unsent: dict[str, str] = {}  # the reverse

    def name_of(self, path: str) -> str:
        """Gives the name of the bundle at this real path. Every mistake is a ValueError."""
        if path not in self._names:
            with open(os.devnull, "wb") as nowhere:
                name = self._pack(path, nowhere)
            if name not in self._names.values():
                self._unsent[name] = path
            self._names[path] = name
        return self._names[path]

    def parts(self, name: str) -> Iterator[Part]:
        """Yields the bundle's bytes the first time that it is asked for, and later nothing."""
        if (path := self._unsent.pop(name, None)) is None:
            return
        with tempfile.TemporaryFile() as file, contextlib.suppress(ValueError):
            if self._pack(path, file) == name:
                file.seek(0)
                yield from (Part(name, each) for each in iter(lambda: file.read(_PART_BYTES), b""))
                return
        raise ClusterError(f"{quoted(path)} changed while the run was under way. Run it again.")

    def _pack(self, top: str, file: IO[bytes]) -> str:
        state = hashlib.blake2b(digest_size=20)
        try:
            with tarfile.open(fileobj=file, mode="w|") as archive:
                for path in self._walk(top):
                    _add(archive, path, _TOP + path[len(top) :], state.update)
                    if archive.offset > _LARGEST:
                        raise ValueError(f"{quoted(top)} holds more than 16 GiB. Use a registry")
        except OSError as error:
            name = quoted(os.fsdecode(error.filename or top))
            raise ValueError(f"cannot read {name} ({error.strerror or error})") from None
        return state.hexdigest()

    def _walk(self, top: str) -> Iterator[str]:
        pending = [top]
        while pending:
            path = pending.pop()
            yield path
            if os.path.isdir(path) and not os.path.islink(path):
                inner = (f"{path}/{name}" for name in sorted(os.listdir(path), reverse=True))
                pending += (each for each in inner if each not in self._withheld)


def _add(archive: tarfile.TarFile, path: str, name: str, note: Callable[[bytes], None]) -> None:
    if (member := archive.gettarinfo(path, name)) is None:
        return  # a socket
    note(repr((name, member.type, member.mode, member.linkname)).encode())
    if not member.isreg():
        archive.addfile(member)
        return
    with open(path, "rb") as file:
        if not name.endswith("/.git/index"):  # which even `git status` writes anew
            note(hashlib.file_digest(file, "blake2b").digest())
            file.seek(0)
        archive.addfile(member, file)


@contextlib.contextmanager
def on_this_node(folder: str, name: str, fetch: Callable[[], Iterable[bytes]]) -> Iterator[str]:
    """Yields the bundle's path. It is fetched only if no worker of this node has done so."""
    os.makedirs(folder, 0o700, exist_ok=True)
    place = f"{folder}/{name}"
    with contextlib.ExitStack() as in_use:
        with Descriptor(os.open(folder, os.O_RDONLY)) as turn:
            locks.flock(turn, locks.LOCK_EX)
            if not os.path.isdir(place):
                _drop_unused(folder)
                _unpack(fetch(), place)
            bundle = in_use.enter_context(Descriptor(os.open(place, os.O_RDONLY)))
            locks.flock(bundle, locks.LOCK_SH)
            os.utime(place)
        yield f"{place}/{_TOP}"


def _unpack(parts: Iterable[bytes], place: str) -> None:
    from cerco.images.unpacking import unpack

    draft, tree = f"{place}.draft", ImageTree()
    try:
        remove_tree(draft)
        with tempfile.TemporaryFile(dir=os.path.dirname(place)) as file:
            file.writelines(parts)
            file.seek(0)
            with tarfile.open(fileobj=file, mode="r:") as archive:
                tree.add(archive, has_whiteouts=False)
                unpack(tree.top, draft)
        os.rename(draft, place)
    except (LayerError, tarfile.TarError) as error:
        raise ClusterError(f"the job's repository or image cannot be unpacked: {error}") from None
    finally:
        remove_tree(draft)


def _drop_unused(folder: str) -> None:
    for place in (f"{folder}/{name}" for name in os.listdir(folder)):
        with Descriptor(os.open(place, os.O_RDONLY)) as fd:
            if time.time() - os.fstat(fd).st_mtime > _UNUSED_SECONDS and locks.try_lock(fd):
                os.rename(place, f"{place}.gone")  # so that no worker finds half of it
                remove_tree(f"{place}.gone")
