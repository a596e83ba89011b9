"""Going through a whole drive, in an order that can be resumed, without following any link."""

import os
import stat
import time
from collections.abc import Callable, Iterator

from cerco.windows_host import reparse, winpaths

SECONDS_BETWEEN_WORDS = 5.0


def children(folder: str) -> list[tuple[str, bool]]:
    """Lists the paths in a folder, sorted, each with whether it is a folder and not a link."""
    with os.scandir(winpaths.literal(folder)) as found:
        return sorted((f"{folder}/{each.name}", _is_plain_folder(each)) for each in found)


def _is_plain_folder(entry: os.DirEntry[str]) -> bool:
    status = entry.stat(follow_symlinks=False)  # from the listing, with no further call
    tag = getattr(status, "st_reparse_tag", 0)
    is_marked = getattr(status, "st_file_attributes", 0) & stat.FILE_ATTRIBUTE_REPARSE_POINT
    is_link = is_marked and (not tag or reparse.is_link(tag))
    return stat.S_ISDIR(status.st_mode) and not is_link


class DriveWalk:
    """Yields a folder before it lists it. `report` gets a count and the last path dealt with."""

    def __init__(
        self, top: str, report: Callable[[int, str], None], *, with_files: bool, after: str = ""
    ) -> None:
        self._top, self._report, self._with_files = top, report, with_files
        self._after = after.split("/")
        self.count = 0
        self.unlisted: list[str] = []

    def __iter__(self) -> Iterator[str]:
        pending, last_word = [(self._top, True)], time.monotonic()
        while pending:
            path, is_folder = pending.pop()
            names = path.split("/")
            if names <= self._after:
                is_folder = is_folder and names == self._after[: len(names)]
            elif is_folder or self._with_files:
                yield path
                self.count += 1
                if time.monotonic() - last_word >= SECONDS_BETWEEN_WORDS:
                    self._report(self.count, path)
                    last_word = time.monotonic()
            try:
                pending += reversed(children(path)) if is_folder else ()
            except FileNotFoundError:
                continue
            except OSError:
                self.unlisted.append(path)


def shown(paths: list[str]) -> str:
    more = f" (and {len(paths) - 1:,} more)" if len(paths) > 1 else ""
    return winpaths.native(paths[0]) + more
