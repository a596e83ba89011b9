"""A foreign file's paths: how a policy spells each, and where it leads from the workspace."""

import posixpath
import re
import sys
from typing import NamedTuple

from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.paths import caseless
from cerco.core.host.text import native
from cerco.core.policy.value_checks import LONGEST_PATH
from cerco.windows_host import winpaths

# A policy would take these for a variable, a user's home or a negation; the peers, for a name.
_MISREAD_START = re.compile(r"\$[A-Za-z_{]|%\w+%|~[^/]|!")


def is_windows_path(text: str) -> bool:
    return bool(re.match(r"[A-Za-z]:([\\/]|$)|\\\\|[~.]\\", text))


class ForeignPath(NamedTuple):
    written: str
    path: str  # for comparing: absolute, past links, and in one case if it is Windows'
    is_linked: bool = False


class ForeignPaths:
    def __init__(self, workspace: str, host: Host, disk: Disk) -> None:
        """`workspace` is resolved, or a Windows path in Cerco's form."""
        self.host, self.disk, self.workspace_on_disk = host, disk, workspace
        self.on_windows = sys.platform == "win32"
        # Whether the source is Windows', so that a path with no drive is read its way too.
        self.for_windows = winpaths.is_internal(workspace)
        self._home = disk.resolve(host.folders.home).path
        self.workspace = self.at(".").path

    def is_windows(self, text: str) -> bool:
        could_be = "\\" in text or text.startswith("//")
        return self.on_windows or is_windows_path(text) or (self.for_windows and could_be)

    def spelled(self, text: str) -> str:
        """The path with slashes, as a policy would have it. ValueError if it names no file."""
        if not 0 < len(text) <= LONGEST_PATH or "\0" in text:
            raise ValueError("no file has this name")
        if self.is_windows(text):
            text = winpaths.written(winpaths.internal(text))
        else:
            text = re.sub("/+", "/", text).rstrip("/") or "/"
        return f"./{text}" if _MISREAD_START.match(text) else text

    def at(self, written: str) -> ForeignPath:
        if is_windows_path(written) or written.startswith("//"):
            path = winpaths.internal(written)
        elif written == "~" or written.startswith("~/"):
            path = self._home + written[1:]
        else:
            path = posixpath.join(self.workspace_on_disk, written)
        plain = posixpath.normpath(path)
        # Not looked at: it may be another machine's, and Windows logs in to a share's server.
        if winpaths.is_internal(plain):
            return ForeignPath(written, caseless(plain))
        real = self.disk.resolve(native(path)).path
        return ForeignPath(written, real, real not in (native(plain), "/private" + native(plain)))
