"""Records the SIDs that a drive may still name after the journal drops them, and sweeps them off.

A file keeps its entries when it is moved within its drive, where undoing a folder's entry does not
reach it. Each SID is an empty file, so that a launch can add one without reading the others.
"""

import contextlib
import functools
import os
import string
from collections.abc import Callable, Iterable

from cerco.backends.windows import acl
from cerco.backends.windows.durable import write_durably
from cerco.backends.windows.entries import OWN_SID, AccessEntry
from cerco.backends.windows.walk import DriveWalk, shown
from cerco.backends.windows.win32 import permissions
from cerco.core.host.text import printable
from cerco.errors import BackendError
from cerco.windows_host import winpaths

_SWEPT_TO = "swept"


class LeftoverSids:
    def __init__(self, state_folder: str) -> None:
        self._folder = os.path.join(state_folder, "traces-v1")

    def add(self, entries: Iterable[AccessEntry]) -> None:
        for root, sid in {(winpaths.root_of(each.path), each.sid) for each in entries}:
            if winpaths.is_internal(root) and not winpaths.is_share(root):
                os.makedirs(self._file(root, ""), exist_ok=True)
                self.note_swept_to(root, "")
                with contextlib.suppress(FileExistsError):
                    open(self._file(root, sid), "xb").close()

    def drives(self) -> list[str]:
        roots = (f"/{letter}:" for letter in string.ascii_uppercase)
        return [root for root in roots if os.path.isdir(self._file(root, ""))]

    def sids(self, root: str) -> set[str]:
        return set(filter(OWN_SID.fullmatch, os.listdir(self._file(root, ""))))

    def swept_to(self, root: str) -> str:
        """Returns the path up to which an interrupted sweep had cleared everything, or ""."""
        try:
            with open(self._file(root, _SWEPT_TO), "rb") as file:
                path = file.read().decode("utf-8", "surrogatepass")
        except (FileNotFoundError, ValueError):
            return ""
        return path if winpaths.root_of(path) == root else ""

    def note_swept_to(self, root: str, path: str) -> None:
        if path:
            write_durably(self._file(root, _SWEPT_TO), path.encode("utf-8", "surrogatepass"))
        else:
            self._remove(root, _SWEPT_TO)

    def forget(self, root: str) -> None:
        for name in (*self.sids(root), _SWEPT_TO, f"{_SWEPT_TO}.new"):
            self._remove(root, name)
        with contextlib.suppress(OSError):  # it holds something that is not Cerco's
            os.rmdir(self._file(root, ""))

    def _remove(self, root: str, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._file(root, name))

    def _file(self, root: str, name: str) -> str:
        return os.path.join(self._folder, root[1].upper(), name)


def sweep_drive(
    root: str,
    leftovers: LeftoverSids,
    is_unwanted: Callable[[str], bool],
    tell: Callable[[str], None],
) -> None:
    """Takes Cerco's entries off every file. The drive stays on record if one cannot be removed."""
    drive, after = winpaths.native(root), leftovers.swept_to(root)
    judge = functools.cache(lambda sid: is_unwanted(acl.sid_text(sid)))
    stuck: dict[str, OSError] = {}
    unread, cleared = [], 0

    def report(count: int, path: str) -> None:
        if not stuck:
            leftovers.note_swept_to(root, path)
        tell(f"  {count:,} files so far")

    def strip(old: bytes | None) -> bytes | None:
        return old and acl.without_sids(old, judge)

    onwards = f", from {winpaths.native(after)} on" if after else ""
    tell(f"Looking for Cerco's entries on {drive}{onwards}. This can take minutes.")
    walk = DriveWalk(root, report, with_files=True, after=after)
    for path in walk:
        is_marked = False
        try:
            current = permissions.read(path)
            is_marked = strip(current) != current
            if is_marked:
                permissions.edit(path, strip, spreads=False)
                cleared += 1
        except FileNotFoundError:
            continue
        except OSError as error:
            if is_marked:
                stuck[path] = error
            else:
                unread.append(path)
    unread = list(dict.fromkeys([*walk.unlisted, *unread]))
    unseen = f" Could not look at {shown(unread)}." if unread else ""
    tell(f"Looked at {walk.count:,} files on {drive}, and cleared {cleared:,}.{unseen}")
    if stuck:
        raise BackendError(
            f"cannot take Cerco's entries off {printable(shown([*stuck]))}: "
            f"{next(iter(stuck.values())).strerror}. Run this again as an administrator, or clear "
            "it with `icacls PATH /reset`."
        )
    leftovers.forget(root)
