"""Keeping a private home at a path that no sandbox knows, while none is using it.

Nothing judges the repositories in a private home, and an agent can learn its path on the host. A
commit that it makes by hand can name that path as a submodule's, and git then enters it on a plain
`git fetch`, and obeys its config. So when the workspace's last sandbox ends, each folder that
commands can write gets a random ending. The next to start takes the ending off again.
"""

from __future__ import annotations

import contextlib
import errno
import os

from cerco.core.host import locks
from cerco.core.host.files import Descriptor
from cerco.core.host.folders import make_own_folder
from cerco.core.host.text import printable, say

_WRITTEN_BY_COMMANDS = ("home", "strict", "cache", "stores")  # each may go on after a dash
_LOCK = "in-use"  # every open sandbox shares it
_ENDING_BYTES = 8


class UsualNames:
    """From now until `release`, the folders in `kept_folder` have their usual names."""

    def __init__(self, kept_folder: str) -> None:
        make_own_folder(kept_folder, "XDG_STATE_HOME")
        self._folder = kept_folder
        self._locks = [_open_lock(kept_folder)]
        locks.flock(self._locks[0], locks.LOCK_SH)
        for name in os.listdir(kept_folder):
            usual, _, ending = name.partition(".")
            if _is_written_by_commands(usual) and len(ending) == 2 * _ENDING_BYTES:
                with contextlib.suppress(FileNotFoundError):  # another sandbox was quicker
                    _bring_back(f"{kept_folder}/{name}", f"{kept_folder}/{usual}")

    def release(self) -> None:
        """Call once every process has ended. Any thread may, and more than once."""
        with contextlib.suppress(IndexError), Descriptor(self._locks.pop()) as lock:
            locks.flock(lock, locks.LOCK_UN)  # a fork of this process may have the descriptor too
            hide_unless_in_use(self._folder)


def _bring_back(hidden: str, usual: str) -> None:
    """If something has made another under the usual name, they must not take turns from now on."""
    try:
        os.rename(hidden, usual)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        os.rename(hidden, aside := f"{hidden}-earlier")
        say(f"this workspace had two of {printable(usual)}. The earlier is now {printable(aside)}")


def hide_unless_in_use(kept_folder: str) -> None:
    with contextlib.suppress(OSError), Descriptor(_open_lock(kept_folder)) as lock:
        if not locks.try_lock(lock):
            return
        try:
            ending = os.urandom(_ENDING_BYTES).hex()
            for name in os.listdir(kept_folder):
                if _is_written_by_commands(name) and "." not in name:
                    os.rename(f"{kept_folder}/{name}", f"{kept_folder}/{name}.{ending}")
        finally:
            locks.flock(lock, locks.LOCK_UN)


def present_path(usual: str) -> str:
    """Where the folder with this usual path is now."""
    kept_folder, _, name = usual.rpartition("/")
    with contextlib.suppress(OSError):
        for each in os.listdir(kept_folder):
            if each.partition(".")[0] == name and not each.endswith("-earlier"):
                return f"{kept_folder}/{each}"
    return usual


def _open_lock(kept_folder: str) -> int:
    return os.open(f"{kept_folder}/{_LOCK}", os.O_RDWR | os.O_CREAT, 0o600)


def _is_written_by_commands(name: str) -> bool:
    return name.partition("-")[0] in _WRITTEN_BY_COMMANDS
