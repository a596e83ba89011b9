"""Taking Cerco's entries off every file of a drive, wherever a file has been moved."""

import functools
from collections.abc import Callable

from cerco.backends.windows import acl
from cerco.backends.windows.leftover_sids import LeftoverSids
from cerco.backends.windows.walk import DriveWalk, shown
from cerco.backends.windows.win32 import permissions
from cerco.core.host.text import printable
from cerco.errors import BackendError
from cerco.windows_host import winpaths


def sweep_drive(
    root: str,
    leftovers: LeftoverSids,
    is_unwanted: Callable[[str], bool],
    tell: Callable[[str], None],
) -> None:
    """The drive stays on record until a sweep has left no entry that it saw."""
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
