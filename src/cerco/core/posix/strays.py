"""Files that went to the private home, but were probably meant for the person's.

The home must take writes, so `~/report.pdf` cannot be refused. Nor can `../notes` in a workspace
such as `~/.config/nvim`. Tools keep their state in folders, and in dotfiles.
"""

from __future__ import annotations

import contextlib
import os

from cerco.core.host.disk import Disk
from cerco.core.host.paths import ancestors, is_within
from cerco.core.host.text import printable
from cerco.core.policy.perimeter import Perimeter
from cerco.core.posix.home import own_paths
from cerco.core.posix.home_names import present_path

# An agent that adds a line to one of these means to set up the person's shell.
_OF_SHELLS = (".bashrc", ".bash_profile", ".profile", ".zshrc", ".zprofile", ".zshenv")


class Strays:
    """Make it before the first command runs."""

    def __init__(self, perimeter: Perimeter, *, has_mounts: bool) -> None:
        self._perimeter, self._home = perimeter, perimeter.private_home(has_mounts=has_mounts)
        self._expected = self._candidates(self._home)

    def describe(self) -> str | None:
        """Call once the sandbox has ended, and its home has the name that it will keep."""
        home = present_path(self._home)
        if not (paths := {path for path, _ in self._candidates(home) - self._expected} - {"/go"}):
            return None
        if not (strays := sorted(paths - own_paths(self._perimeter, self._home))):
            return None
        more = f" (and {len(strays) - 1} more)" if len(strays) > 1 else ""
        return (
            f"~{printable(strays[0])}{more} went to the sandbox's private home, not to yours. "
            f"Until the next run here, it is in {home}"
        )

    def _candidates(self, private: str) -> set[tuple[str, int]]:
        """A file comes with the time of its last write, so that each one is told."""
        home, found = self._perimeter.home, set()
        above = (each for each in ancestors(self._perimeter.workspace) if is_within(each, home))
        for folder in {"", *(each[len(home) :] for each in above)} if private else ():
            if folder and Disk().resolve(f"{private}{folder}").links:
                continue  # without mounts, a link leads to the repository around the workspace
            with contextlib.suppress(OSError), os.scandir(private + folder) as entries:
                for entry in entries:
                    is_folder = entry.is_dir(follow_symlinks=False)
                    is_state = entry.name.startswith(".") and entry.name not in _OF_SHELLS
                    if not is_state and not (folder and entry.is_dir()):
                        written = 0 if is_folder else entry.stat(follow_symlinks=False).st_mtime_ns
                        found.add((f"{folder}/{entry.name}", written))
        return found
