"""Letting a command remove a store, as `npm cache clean` does.

Its entries go by themselves. But the store is a mount point, which the kernel will not remove, nor
the folders of the private home around it. Once they hold nothing else, the supervisor says that
they have been removed. It changes nothing, so it does not matter what the caller swaps meanwhile.
"""

from __future__ import annotations

import errno
from collections.abc import Collection

from cerco.core.host.files import list_folder, open_folder
from cerco.core.host.paths import name_of
from cerco.core.linux.supervisor import CallHandler


class StoreRemoval(CallHandler):
    calls = ("rmdir", "unlinkat")

    def __init__(self, folders: Collection[str]) -> None:
        self._folders, self._names = folders, set(map(name_of, folders))
        self._root: int | None = None

    def use_root(self, root: int) -> None:
        self._root = root

    def may_concern(self, folder: str, name: str) -> bool:
        return name in self._names

    def remove(self, path: str, pid: int, *, is_folder: bool) -> bool | None:
        if not is_folder or path not in self._folders:
            return None
        if not self._is_emptied(path):  # Node tries this first, and gives up if it is "busy"
            raise OSError(errno.ENOTEMPTY, "it has entries")
        return True

    def _is_emptied(self, path: str) -> bool:
        if path not in self._folders or self._root is None:
            return False
        try:
            with open_folder(path, root=self._root) as folder:
                names = list_folder(folder)
        except OSError:
            return False
        return all(self._is_emptied(f"{path}/{name}") for name in names)
