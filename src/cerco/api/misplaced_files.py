"""Finds files that a command wrote to the private home, but probably meant for the person's.

The home must take writes, so `~/report.pdf` cannot be refused. Nor can `../notes` in a workspace
such as `~/.config/nvim`. Tools keep their state in folders, and in dotfiles.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from cerco.core.host.files import Descriptor, open_folder
from cerco.core.host.paths import ancestors, is_within
from cerco.core.host.text import printable
from cerco.core.policy.perimeter import Perimeter
from cerco.core.posix.home import own_paths
from cerco.core.posix.home_lock import present_path, reachable

# An agent that adds a line to one of these means to set up the person's shell.
_OF_SHELLS = (".bashrc", ".bash_profile", ".profile", ".zshrc", ".zprofile", ".zshenv")


class MisplacedFiles:
    """Describes the files that are new in the private home. Create it before any command runs."""

    def __init__(self, perimeter: Perimeter, *, has_mounts: bool) -> None:
        self._perimeter, self._home = perimeter, perimeter.private_home(has_mounts=has_mounts)
        self._expected = self._candidates()

    def describe(self) -> str | None:
        """Call once the sandbox has ended, and its home has the name that it will keep."""
        paths = {path for path, _ in self._candidates() - self._expected} - {"/go"}
        misplaced = sorted(paths - own_paths(self._perimeter, self._home)) if paths else []
        if not misplaced:
            return None
        more = f" (and {len(misplaced) - 1} more)" if len(misplaced) > 1 else ""
        home = present_path(self._perimeter.kept_folder, self._home)
        way = f"Until the next run here, it is in {home}"
        if home == self._home:  # another sandbox is using it, so the path is closed or will change
            way = "To get it, have a command in the sandbox copy it to the workspace."
        what = f"~{printable(misplaced[0])}{more}"
        return f"{what} went to the sandbox's private home, not to yours. {way}"

    def _candidates(self) -> set[tuple[str, int]]:
        home, kept = self._perimeter.home, self._perimeter.kept_folder
        found: set[tuple[str, int]] = set()
        if not self._home:
            return found
        above = (each for each in ancestors(self._perimeter.workspace) if is_within(each, home))
        with (
            contextlib.suppress(OSError),
            reachable(kept, present_path(kept, self._home)) as private,
        ):
            for folder in {"", *(each[len(home) :] for each in above)}:
                with contextlib.suppress(OSError):
                    found.update(_entries(private, folder))
        return found


def _entries(private: str, folder: str) -> Iterator[tuple[str, int]]:
    """Yields each path with the time of its last write, so that a rewritten file counts as new.

    No link is followed: without mounts, one leads to the repository around the workspace.
    """
    with (
        open_folder(private + folder) as held,
        Descriptor(os.open(".", os.O_RDONLY, dir_fd=held)) as readable,
        os.scandir(readable) as entries,
    ):
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            is_state = entry.name.startswith(".") and entry.name not in _OF_SHELLS
            if not is_state and not (folder and entry.is_dir()):
                written = 0 if is_folder else entry.stat(follow_symlinks=False).st_mtime_ns
                yield f"{folder}/{entry.name}", written
