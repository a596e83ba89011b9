"""The host's window on a bubblewrap sandbox's mounts."""

import os
import sys
from collections.abc import Mapping, Sequence

from cerco.core.host.files import Descriptor, open_folder
from cerco.core.host.paths import name_of, parent_of
from cerco.core.linux import mounter

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


class MountView:
    def __init__(self, root: int, namespace: int) -> None:
        self.root, self._namespace = root, namespace

    def is_exposed(self, path: str) -> bool:
        """Whether something is there that the sandbox could write."""
        try:
            with open_folder(parent_of(path), root=self.root) as folder:
                fd = os.open(name_of(path), os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        except OSError:
            return False
        with Descriptor(fd):
            return not os.fstatvfs(fd).f_flag & os.ST_RDONLY

    def protect(self, levels: Mapping[str, str]) -> None:
        """Mount each path again, as "read" or "deny"."""
        self.change(mounter.protecting(levels))

    def cover(self, path: str, file: str, *, is_writable: bool) -> None:
        """Show a file of the host's in this path's place."""
        self.change([("write" if is_writable else "cover", path, (file,), False, None, "")])

    def change(self, steps: Sequence[mounter.Step]) -> None:
        mounter.perform(steps, self._namespace)

    def close(self) -> None:
        os.close(self.root)
        os.close(self._namespace)
