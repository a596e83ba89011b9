"""Finding and closing what Everyone may write, which a write-restricted token leaves open."""

import contextlib
from collections.abc import Callable

from cerco.backends.windows import acl, sharing
from cerco.backends.windows.entries import seal_for
from cerco.backends.windows.journal import SetupJournal
from cerco.backends.windows.state import WindowsState
from cerco.backends.windows.walk import DriveWalk, children, shown
from cerco.backends.windows.win32 import permissions
from cerco.errors import BackendError
from cerco.windows_host import winpaths


def local_drives() -> dict[str, bool]:
    try:
        return permissions.local_drives()
    except OSError as error:
        raise BackendError(
            f"cannot list the drives: {error.strerror}. Try again, or choose another --backend."
        ) from None


def open_drives_and_top_folders() -> list[str]:
    """Looks only at each drive's root and the folders in it, since this runs at every start."""
    found = []
    for root, keeps_acls in local_drives().items():
        if not keeps_acls or _is_open(root):
            found.append(root)
            continue
        with contextlib.suppress(OSError):
            found += [path for path, is_folder in children(root) if is_folder and _is_open(path)]
    return found


def left_open(places: list[str], state: WindowsState) -> list[str]:
    """Drops the places whose seal was lifted for an earlier sandbox and returns at this launch."""
    if not places:
        return places
    with state.journal() as journal:
        lifted = [each for each in sharing.seals_in(journal.changes) if not journal.changes[each]]
        in_use = sharing.in_the_way(lifted, [each for each in state.live_runs().values() if each])
    closing = {each.path for each in lifted if each not in in_use}
    return [path for path in places if not (path in closing and permissions.can_edit(path))]


def seal_drive(root: str, journal: SetupJournal, tell: Callable[[str], None]) -> None:
    """It goes on beneath a sealed folder: one there may have a grant of its own, which wins."""
    drive = winpaths.native(root)
    tell(f"Looking for folders on {drive} that Everyone may write. This can take minutes.")
    walk = DriveWalk(root, lambda count, _: tell(f"  {count:,} folders so far"), with_files=False)
    left = []
    for path in filter(_is_open, walk):
        # Asked first, or the journal would fill with all that lies beneath such a folder.
        if permissions.can_edit(path) and not journal.make([seal_for(path)]):
            tell(f"  closed: {winpaths.native(path)}")
        else:
            left.append(path)
    if left:
        tell(f"  still open, as Cerco cannot add to its ACL: {shown(left)}")
    unseen = f" Could not look into {shown(walk.unlisted)}." if walk.unlisted else ""
    tell(f"Looked at {walk.count:,} folders on {drive}.{unseen}")


def _is_open(folder: str) -> bool:
    try:
        current = permissions.read(folder)
    except OSError:
        return False  # Everyone's right to write would hardly come without the right to look
    return current is None or acl.lets_everyone_write(current)
