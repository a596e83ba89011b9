"""A data folder as one archive, and back.

Agents write their sessions' folders, also during a backup. So those are walked by descriptor, and a
link in them is stored as a link and never followed, in either direction.
"""

import contextlib
import io
import json
import os
import shutil
import stat
import tarfile
import tempfile
import time
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cerco.core.host.files import list_folder, open_folder, open_regular
from cerco.core.host.text import printable
from cerco.gateway.audit_chain import KEY_FILE
from cerco.gateway.config.settings import SETTINGS_FILE, load_settings
from cerco.gateway.database import DATABASE_FILE, StateError, copy_database

_MANIFEST = "cerco-backup.json"
_PARTS = (SETTINGS_FILE, "agents", "secrets", "state")
_DEEPEST = 64


class Manifest(NamedTuple):
    tenant: str
    time: float


def back_up(folder: Path, file: Path) -> list[str]:
    """Writes a backup, even while a gateway serves. Gives the paths that could not be read."""
    manifest = {"version": 1, "tenant": load_settings(folder).tenant, "time": time.time()}
    folder, state = folder.resolve(), folder.resolve() / "state"
    if file.is_dir() or any(file.resolve().is_relative_to(folder / part) for part in _PARTS):
        raise StateError(f"{printable(str(file))} is a folder, or part of the data. Name another.")
    if not (state / DATABASE_FILE).exists():
        raise StateError(f"{printable(str(folder))} has no state yet, so there is nothing to keep.")
    skipped: list[str] = []
    try:
        # The file gets its name once it is whole, so that a failure spoils no earlier backup.
        with tempfile.TemporaryDirectory(prefix=".cerco-backup-", dir=file.parent) as scratch:
            copy, draft = Path(scratch, DATABASE_FILE), Path(scratch, "draft")
            copy_database(state / DATABASE_FILE, copy)
            draft.touch(0o600)
            with tarfile.open(draft, "w:gz", compresslevel=3) as archive:
                _add_bytes(archive, _MANIFEST, json.dumps(manifest).encode())
                archive.add(copy, f"state/{DATABASE_FILE}")
                _add_configuration(archive, folder, skipped)
                with open_folder(str(state)) as inside:
                    for name in (KEY_FILE, "sessions"):
                        _add_tree(archive, inside, name, f"state/{name}", skipped)
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            draft.replace(file)
    except OSError as error:
        raise StateError(
            f"cannot write the backup {printable(str(file))} ({error.strerror or error})."
        ) from None
    return skipped


def unpack(file: Path, folder: Path) -> Manifest:
    """Unpacks into an empty folder, so that damage is found before anything is replaced."""
    try:
        with tarfile.open(file, "r:gz") as archive, open_folder(str(folder.resolve())) as root:
            members = iter(archive)
            manifest = _read_manifest(archive, next(members))
            for member in members:
                _extract(archive, member, root)
            while archive.fileobj and archive.fileobj.read(1 << 20):
                pass  # gzip checks its sum only at the very end
    except (
        OSError,
        EOFError,
        ValueError,
        KeyError,
        StopIteration,
        tarfile.TarError,
        zlib.error,
    ) as error:
        cause = printable(str(getattr(error, "strerror", None) or error or "it is empty"))
        raise StateError(
            f"cannot restore from {printable(str(file))} ({cause}). It must be a whole file "
            "from `cerco gateway backup`. Nothing was changed."
        ) from None
    return manifest


def _add_configuration(archive: tarfile.TarFile, folder: Path, skipped: list[str]) -> None:
    """The operator's own links, such as to a secret that is mounted elsewhere, are followed."""
    _add_bytes(archive, SETTINGS_FILE, (folder / SETTINGS_FILE).read_bytes())
    for secret in sorted((folder / "secrets").glob("*")):
        try:
            _add_bytes(archive, f"secrets/{secret.name}", secret.read_bytes())
        except OSError:
            skipped.append(f"secrets/{secret.name}")
    with open_folder(str(folder)) as root:
        _add_tree(archive, root, "agents", "agents", skipped)


def _add_bytes(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode, entry.mtime = len(content), 0o600, time.time()
    archive.addfile(entry, io.BytesIO(content))


def _add_tree(
    archive: tarfile.TarFile, parent: int, name: str, path: str, skipped: list[str]
) -> None:
    with contextlib.ExitStack() as stack:
        entry, content, children = tarfile.TarInfo(path), None, []
        try:
            found = os.lstat(name, dir_fd=parent)
            entry.mode, entry.mtime = found.st_mode & 0o777, found.st_mtime
            if stat.S_ISLNK(found.st_mode):
                entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(name, dir_fd=parent)
            elif stat.S_ISDIR(found.st_mode) and path.count("/") < _DEEPEST:
                inner = stack.enter_context(open_folder(name, root=parent))
                entry.type, children = tarfile.DIRTYPE, sorted(list_folder(inner))
            elif stat.S_ISREG(found.st_mode) and not _is_mostly_holes(found):
                fd = stack.enter_context(open_regular(name, dir_fd=parent))
                entry.size, content = found.st_size, _Padded(fd)
            elif stat.S_ISDIR(found.st_mode) or stat.S_ISREG(found.st_mode):
                raise OSError("too deep or too sparse")
            else:
                return  # a socket or a pipe holds nothing
        except FileNotFoundError:
            return
        except OSError:
            skipped.append(path)
            return
        archive.addfile(entry, content)
        for child in children:
            _add_tree(archive, inner, child, f"{path}/{child}", skipped)


def _is_mostly_holes(found: os.stat_result) -> bool:
    """A sparse file costs its session nothing, and could make the backup take days."""
    return found.st_size > (64 << 20) + 100 * 512 * getattr(found, "st_blocks", 0)


@dataclass(frozen=True)
class _Padded:
    """A file that may shrink while it is read, which would otherwise break the archive."""

    fd: int

    def read(self, size: int = 0, /) -> bytes:
        return os.read(self.fd, size).ljust(size, b"\0")


def _read_manifest(archive: tarfile.TarFile, member: tarfile.TarInfo) -> Manifest:
    content = archive.extractfile(member) if member.name == _MANIFEST else None
    if content is None:
        raise ValueError("it is another kind of archive")
    manifest = json.loads(content.read(4096))
    if manifest["version"] != 1:
        raise ValueError("a newer Cerco wrote it")
    return Manifest(manifest["tenant"], manifest["time"])


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, root: int) -> None:
    above, _, name = member.name.rpartition("/")
    parts = member.name.split("/")
    # Where a link among the agents would do harm, the configuration's own check refuses it.
    may_be_link = len(parts) > (1 if parts[0] == "agents" else 3)
    if (
        parts[0] not in _PARTS
        or {"", ".", ".."} & set(parts)
        or (member.issym() and not may_be_link)
    ):
        raise ValueError(f"{member.name} does not belong in a data folder")
    with open_folder(above, create=True, root=root) as parent:
        if member.isdir():
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=parent)
        elif member.issym():
            os.symlink(member.linkname, name, dir_fd=parent)
        elif member.isfile() and (content := archive.extractfile(member)):
            flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, member.mode & 0o700 | 0o600
            with open(os.open(name, flags, mode, dir_fd=parent), "wb") as target:
                shutil.copyfileobj(content, target)
