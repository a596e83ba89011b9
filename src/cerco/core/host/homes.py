"""The folders in which each workspace's private home is kept, and freeing them.

One holds `private/in`, with the homes that are mounted, `cache` and `stores`; the homes of
sandboxes without mounts; `record.json`, which says what Cerco put in them; `lock`, which every
sandbox that uses it holds; and `workspace`, which has the paths of its workspace and of that one's
mount point, and the machine's ID, with NUL between them. `posix/home_lock.py` renames and closes
the first two.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from cerco.core.host import locks
from cerco.core.host.disk import look_at
from cerco.core.host.files import Descriptor, open_folder, read_small, remove_tree, replace_file
from cerco.core.host.folders import Host, digest, make_own_folder
from cerco.core.host.light_typing import NamedTuple
from cerco.core.host.paths import ancestors, name_of, parent_of
from cerco.core.host.text import printable
from cerco.errors import SandboxError


class KeptHome(NamedTuple):
    workspace: str
    folder: str
    mount_point: str  # of the workspace's disk
    machine: str


def lock_kept_folder(folder: str, workspace: str) -> tuple[int, bool]:
    """Makes it if need be. Returns its lock, and whether that is exclusive or shared."""
    while True:
        make_own_folder(folder, "XDG_STATE_HOME")
        with contextlib.suppress(FileNotFoundError):
            lock = os.open(f"{folder}/lock", os.O_RDWR | os.O_CREAT, 0o600)
            is_alone = locks.try_lock(lock)
            if not is_alone:
                locks.flock(lock, locks.LOCK_SH)
            if os.fstat(lock).st_nlink:
                break
            os.close(lock)  # it was freed just now
    if not os.path.exists(f"{folder}/workspace"):
        disk = next(path for path in (workspace, *ancestors(workspace)) if os.path.ismount(path))
        replace_file(f"{folder}/workspace", os.fsencode(f"{workspace}\0{disk}\0{_machine()}"))
    return lock, is_alone


def make_cache(host: Host, workspace: str, cache: str) -> None:
    """One that the workspace has in the earlier place is moved, with the agents' state in it."""
    earlier = host.plain_cache(workspace)
    if cache != earlier and not os.path.isdir(cache) and os.path.isdir(earlier):
        make_own_folder(parent_of(cache), "XDG_STATE_HOME")
        _move_cache(earlier, cache)
    make_own_folder(cache, "XDG_CACHE_HOME" if cache == earlier else "XDG_STATE_HOME")
    # Where the real home is shown, the private cache needs a folder there to be mounted on.
    with contextlib.suppress(OSError):
        os.mkdir(host.folders.cache, 0o700)


def _move_cache(earlier: str, cache: str) -> None:
    with contextlib.suppress(OSError):
        os.rename(earlier, cache)
        return
    import shutil

    # It is on another disk. The name comes last, so a copy that is cut short is never used.
    copy = f"{cache}.{os.getpid()}"
    try:
        os.rename(shutil.copytree(earlier, copy, symlinks=True, ignore=_special_files), cache)
    except OSError as error:
        remove_tree(copy)
        if os.path.isdir(cache):
            return  # another sandbox was quicker
        reason = str(error.args[0][0][2] if isinstance(error, shutil.Error) else error.strerror)
        raise SandboxError(
            "cannot move this workspace's private cache to Cerco's state folder: "
            f"{printable(reason)}. Mend that, or delete {printable(earlier)} to start afresh."
        ) from None
    with contextlib.suppress(OSError):
        remove_tree(earlier)


def _special_files(folder: str, names: list[str]) -> list[str]:
    """Sockets and pipes hold nothing, and cannot be copied."""
    return [name for name in names if look_at(f"{folder}/{name}").kind == "special"]


def _machine() -> str:
    """Empty where the system keeps none. The host's name would not do, since it can change."""
    try:
        return digest(os.fsdecode(read_small("/etc/machine-id", 1 << 10)))
    except OSError:
        return ""


def kept_homes(host: Host) -> Iterator[KeptHome]:
    try:
        names = os.listdir(f"{host.state_folder}/homes")
    except OSError:
        return
    for name in names:
        folder = f"{host.state_folder}/homes/{name}"
        with contextlib.suppress(OSError, ValueError):
            named = os.fsdecode(read_small(f"{folder}/workspace", 1 << 16))
            workspace, disk, machine = named.split("\0")
            yield KeptHome(workspace, folder, disk, machine)


def free_abandoned(host: Host) -> None:
    """A workspace has not gone if its disk is not mounted just now, or if it is on another of the
    machines that share this state folder."""
    for home in kept_homes(host):
        try:
            os.stat(home.workspace)
        except (FileNotFoundError, NotADirectoryError):
            with contextlib.suppress(OSError):
                if os.path.ismount(home.mount_point) and home.machine == _machine():
                    free(home)
        except OSError:
            continue


def free(home: KeptHome) -> bool:
    """False if a sandbox is using it."""
    with Descriptor(os.open(f"{home.folder}/lock", os.O_RDWR | os.O_CREAT, 0o600)) as lock:
        if not locks.try_lock(lock):
            return False
        # What names it goes last, so that a removal that is cut short is taken up again.
        for name in sorted(os.listdir(home.folder), key=("workspace", "lock").__contains__):
            remove_tree(f"{home.folder}/{name}")
        with contextlib.suppress(OSError):
            os.rmdir(home.folder)
    return True


def clear_way(cache: str, relative: str, *, is_folder: bool) -> None:
    """Remove whatever an earlier run left where a file or folder is to go: a link, above all."""
    for step in [*reversed(list(ancestors(relative))[:-1]), relative]:
        kind = look_at(cache + step).kind
        if kind != "missing" and kind != ("folder" if is_folder or step != relative else "file"):
            with open_folder(parent_of(cache + step)) as folder:
                remove_tree(name_of(step), dir_fd=folder)
