"""Finding what Everyone may write, which a write-restricted token does not close."""

import os
from collections.abc import Iterator

from cerco.backends.windows import acl
from cerco.backends.windows.entries import CHANGE, SEAL, Entry
from cerco.backends.windows.win32 import constants as c
from cerco.backends.windows.win32 import permissions
from cerco.backends.windows.win32.calls import known_folder
from cerco.errors import BackendError
from cerco.host import winpaths
from cerco.host.disk import look_at

_SYSTEM_DEPTH = 5


def seal_for(path: str) -> Entry:
    return Entry(path, SEAL, "deny", CHANGE, True)


def open_drives_and_top_folders() -> list[str]:
    """Quick enough for every start."""
    try:
        drives = permissions.local_drives()
    except OSError as error:
        raise BackendError(
            f"cannot list the drives: {error.strerror}. Try again, or choose another --backend."
        ) from None
    return [
        path
        for root, keeps_acls in drives.items()
        for path in (_open_folders(root, 1) if keeps_acls else [root])
    ]


def open_system_folders() -> list[str]:
    tops = map(known_folder, (c.CSIDL_COMMON_APPDATA, c.CSIDL_WINDOWS))
    return [path for top in tops for path in _open_folders(winpaths.internal(top), _SYSTEM_DEPTH)]


def _open_folders(folder: str, depth: int) -> Iterator[str]:
    try:
        current = permissions.read(folder)
        if current and acl.ace_for(seal_for(folder)) in acl.split(current):
            return
        if current is None or acl.lets_everyone_write(current):
            yield folder
            return
        children = list(os.scandir(winpaths.literal(folder))) if depth else []
    except OSError:
        return
    for child in children:
        # The component store is vast, and only the installer writes it.
        if child.is_dir(follow_symlinks=False) and child.name.lower() != "winsxs":
            path = f"{folder}/{child.name}"
            if look_at(path).kind == "folder":  # and not a junction
                yield from _open_folders(path, depth - 1)
