"""Where a sandbox's additions to the toolchains' stores go.

A store is an overlay on the host's folder, and two overlays must never share an upper folder. So
the uppers are kept in numbered slots, and a sandbox locks one. Nearly always that is slot 0. A
sandbox that finds it taken uses another, and sees slot 0 as a further layer. The next to take slot
0 moves into it what the others have gathered, so that nothing which was installed disappears.
"""

import contextlib
import os
import stat
import sys

from cerco.core.host.files import Descriptor, list_folder, open_folder, remove_tree, unlock
from cerco.core.host.folders import BEHIND_PRIVATE, digest, make_own_folder
from cerco.core.host.locks import try_lock
from cerco.core.posix.home_lock import reachable

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


class StoreSlot:
    def __init__(self, kept_folder: str, after: "StoreSlot | None" = None) -> None:
        """Slots are merged in their order, so one that is stacked on another comes `after` it."""
        self._kept, self._slots = kept_folder, f"{kept_folder}/{BEHIND_PRIVATE}/stores"
        self._number: int = after._number + 1 if after else 0
        with reachable(kept_folder, self._slots) as slots:
            while (lock := _take(f"{slots}/{self._number}")) is None:
                self._number += 1
            self._lock = lock
            names = os.listdir(slots) if self._number == 0 else ()
            for number in sorted(int(name) for name in names if name.isdecimal() and name != "0"):
                if (other := _take(f"{slots}/{number}")) is not None:
                    with Descriptor(other), contextlib.suppress(OSError):
                        _take_over(f"{slots}/{number}", f"{slots}/0")

    def layers(self, store: str, covered: str) -> list[str]:
        """The work folder, and the layers above the host's from the top down.

        `covered` is the folder of the private home that the store is mounted on. It holds whatever
        was installed before the host had such a store.
        """
        own, first = (f"{number}/{digest(store)}" for number in (self._number, 0))
        names = [f"{own}/work", f"{own}/upper"]
        with reachable(self._kept, self._slots) as slots:
            for name in names:
                make_own_folder(f"{slots}/{name}", "XDG_STATE_HOME")
            remove_tree(f"{slots}/{own}/work/work")  # or a volatile overlay mounts only once
            if own != first and os.path.isdir(f"{slots}/{first}/upper"):
                names.append(f"{first}/upper")
        layers = [f"{self._slots}/{name}" for name in names]
        with reachable(self._kept, covered) as folder:
            return [*layers, covered] if covered and _has_entries(folder) else layers

    def above(self, store: str, earlier: list[str]) -> list[str]:
        """Like `layers`, for an overlay that is to cover one with these `earlier` layers."""
        return [*self.layers(store, "")[:2], *earlier[1:]]

    def close(self) -> None:
        os.close(self._lock)


def _take(slot: str) -> int | None:
    """The slot's lock, unless another sandbox has it."""
    make_own_folder(slot, "XDG_STATE_HOME")
    lock = os.open(f"{slot}/lock", os.O_RDWR | os.O_CREAT, 0o600)
    if try_lock(lock):
        return lock
    os.close(lock)
    return None


def _take_over(slot: str, first: str) -> None:
    for name in os.listdir(slot):
        if name != "lock":
            target = f"{first}/{name}/upper"
            make_own_folder(target, "XDG_STATE_HOME")
            _merge(f"{slot}/{name}/upper", target)
            remove_tree(f"{slot}/{name}")


def _merge(source: str, target: str) -> None:
    """Move the entries of one upper folder onto another, with the result that stacking gives."""
    pending = [""]
    while pending:
        relative = pending.pop()
        with open_folder(source + relative) as above, open_folder(target + relative) as below:
            unlock(above)
            unlock(below)
            for name in list_folder(above):
                if _is_folder(name, above):
                    if _is_folder(name, below) and not _is_opaque(f"{source}{relative}/{name}"):
                        pending.append(f"{relative}/{name}")
                        continue
                    with open_folder(name, root=above) as moving:
                        unlock(moving)  # moving a folder rewrites its ".."
                remove_tree(name, dir_fd=below)
                os.rename(name, name, src_dir_fd=above, dst_dir_fd=below)


def _has_entries(path: str) -> bool:
    try:
        with open_folder(path) as folder:
            return bool(list_folder(folder))
    except OSError:
        return False


def _is_folder(name: str, folder: int) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode)
    except FileNotFoundError:
        return False


def _is_opaque(folder: str) -> bool:
    try:
        return os.getxattr(folder, "user.overlay.opaque") == b"y"
    except OSError:
        return False
