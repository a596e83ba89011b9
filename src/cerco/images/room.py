"""The limits on an image's size, and the check that the disk has room for it."""

import errno
import os
import shutil

LARGEST_IMAGE = 64 << 30
MOST_ENTRIES = 2_000_000
_RESERVE = 1 << 30  # of the disk, or a twentieth if that is less

TOO_LARGE = "it holds more than 64 GiB or 2,000,000 files. Use a smaller one."


def check_free_space(folder: str, wanted: int = 0) -> None:
    """Raises OSError before the disk is full, since other programs need it too."""
    usage = shutil.disk_usage(folder)
    if usage.free - wanted < min(_RESERVE, usage.total // 20):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
