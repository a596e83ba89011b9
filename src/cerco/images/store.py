"""The images that have been unpacked, under `images` in the state folder.

    roots/ID/root          the image, where ID is the digest of its configuration
    roots/ID/record.json   its variables, working folder and layers
    names/KEY              a link to roots/ID, for each reference or file that has meant it
    blobs/                 what registries have sent, so that a shared layer is downloaded once
    drafts/                work under way

A root appears by one rename, and never changes. Whoever unpacks an image shares the lock on the
store, and holds that of its name alone, so a hundred sandboxes that start at once fetch it once.
Clearing up takes the store's lock alone. A sandbox shares the lock on its root.
"""

import contextlib
import os
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec import Struct

from cerco.core.host import locks
from cerco.core.host.files import Descriptor, remove_tree
from cerco.core.host.folders import digest, make_own_folder
from cerco.core.host.text import printable
from cerco.core.policy.disposable import Image
from cerco.errors import SandboxError
from cerco.images.sources import ImageError, ImageSource

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

_VERSION = 1


class Record(Struct, frozen=True):
    version: int
    name: str
    size: int
    env: dict[str, str]
    working_folder: str
    layers: list[str]
    blobs: list[str]


class StoredImage(NamedTuple):
    identifier: str
    record: Record


class ImageStore:
    def __init__(self, state_folder: str) -> None:
        self._folder = f"{os.path.realpath(state_folder)}/images"

    def image(self, source: ImageSource) -> Image:
        """It is fetched and unpacked only the first time."""
        key = digest(*source)
        try:
            stored = self._named(key) or self._add(source, key)
        except OSError as error:
            raise ImageError(
                source.name,
                f"{error.strerror}, while it was unpacked into {printable(self._folder)}. Free "
                "some space, as with `cerco images`, or set XDG_STATE_HOME to another folder.",
            ) from None
        return Image(self._root(stored), stored.record.env, stored.record.working_folder, True)

    def all(self) -> list[StoredImage]:
        return [*filter(None, map(self._read, self._names_in("roots")))]

    def remove(self, stored: StoredImage) -> None:
        with _locked(self._folder, locks.LOCK_EX):
            with Descriptor(os.open(self._root(stored), os.O_RDONLY)) as root:
                if not locks.try_lock(root):
                    name = printable(stored.record.name)
                    raise SandboxError(f"a sandbox is running on {name}. End it first.")
                identifier = stored.identifier
                os.rename(f"{self._folder}/roots/{identifier}", self._new_draft())
            self._clear_up()

    def _root(self, stored: StoredImage) -> str:
        return f"{self._folder}/roots/{stored.identifier}/root"

    def _named(self, key: str) -> StoredImage | None:
        try:
            return self._read(os.path.basename(os.readlink(f"{self._folder}/names/{key}")))
        except FileNotFoundError:
            return None

    def _read(self, identifier: str) -> StoredImage | None:
        try:
            with open(f"{self._folder}/roots/{identifier}/record.json", "rb") as file:
                record = msgspec.json.decode(file.read(), type=Record)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        return StoredImage(identifier, record) if record.version == _VERSION else None

    def _names_in(self, part: str) -> list[str]:
        try:
            return sorted(os.listdir(f"{self._folder}/{part}"))
        except FileNotFoundError:
            return []

    def _new_draft(self) -> str:
        return tempfile.mkdtemp(dir=f"{self._folder}/drafts")

    def _add(self, source: ImageSource, key: str) -> StoredImage:
        for part in ("roots", "names", "blobs", "drafts"):
            make_own_folder(f"{self._folder}/{part}", "XDG_STATE_HOME")
        try:
            with _locked(self._folder, locks.LOCK_SH):
                turn = f"{self._folder}/drafts/{key}"
                os.makedirs(turn, exist_ok=True)
                with _locked(turn, locks.LOCK_EX):
                    return self._named(key) or self._fetch(source, key)
        finally:
            with contextlib.suppress(OSError), _locked(self._folder, locks.LOCK_EX | locks.LOCK_NB):
                self._clear_up()

    def _fetch(self, source: ImageSource, key: str) -> StoredImage:
        from cerco.images.skopeo import fetch

        draft = self._new_draft()
        try:
            fetched = fetch(source, draft, f"{self._folder}/blobs")
            if (stored := self._read(fetched.identifier)) is None:
                os.mkdir(made := f"{draft}/image")
                layers = [f"{fetched.folder}/{name}" for name in fetched.layers]
                size = _unpack(source, layers, f"{made}/root", self._most_similar(fetched.layers))
                details = (fetched.env, fetched.working_folder, fetched.layers, fetched.blobs)
                stored = StoredImage(
                    fetched.identifier, Record(_VERSION, source.name, size, *details)
                )
                self._install(made, stored)
            os.symlink(f"../roots/{stored.identifier}", f"{draft}/name")
            os.rename(f"{draft}/name", f"{self._folder}/names/{key}")
            return stored
        finally:
            remove_tree(draft)

    def _install(self, made: str, stored: StoredImage) -> None:
        with open(f"{made}/record.json", "xb") as file:
            file.write(msgspec.json.encode(stored.record))
        with _locked(f"{self._folder}/roots", locks.LOCK_EX):
            if not self._read(stored.identifier):  # or it has just come under another name
                remove_tree(place := f"{self._folder}/roots/{stored.identifier}")
                os.rename(made, place)

    def _most_similar(self, layers: list[str]) -> str | None:
        """The root that has the most of these layers."""
        counts = [(len({*layers} & {*each.record.layers}), self._root(each)) for each in self.all()]
        count, root = max(counts, default=(0, ""))
        return root if count else None

    def _clear_up(self) -> None:
        """Of failures, kills and removals. Call it with the store's lock held alone."""
        needed = {blob for each in self.all() for blob in each.record.blobs}
        for name in self._names_in("drafts"):
            remove_tree(f"{self._folder}/drafts/{name}")
        for name in set(self._names_in("blobs/sha256")) - needed:
            os.unlink(f"{self._folder}/blobs/sha256/{name}")
        for key in self._names_in("names"):
            if not os.path.exists(f"{self._folder}/names/{key}"):
                os.unlink(f"{self._folder}/names/{key}")


@contextlib.contextmanager
def _locked(folder: str, kind: int) -> Iterator[None]:
    with Descriptor(os.open(folder, os.O_RDONLY)) as fd:
        locks.flock(fd, kind)
        yield


def _unpack(source: ImageSource, layers: list[str], root: str, similar: str | None) -> int:
    from cerco.images.layers import ImageTree, LayerError
    from cerco.images.unpacking import unpack

    tree = ImageTree()
    try:
        with contextlib.ExitStack() as opened:
            for path in filter(os.path.getsize, layers):
                tree.add(opened.enter_context(tarfile.open(path, "r:")))
            return unpack(tree.top, root, similar)
    except LayerError as error:
        raise ImageError(source.name, str(error)) from None
    except (tarfile.TarError, ValueError, RecursionError) as error:
        problem = f"a layer is damaged ({printable(str(error)[:200])}). Build or save it again."
        raise ImageError(source.name, problem) from None
