"""Writing a record so that a crash leaves the old one or the new."""

import contextlib
import os

from cerco.core.host.files import Draft, write_all


def write_durably(file: str, content: bytes) -> None:
    """The draft has a fixed name, so that an undo can find one that a crash has left."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{file}.new")  # it may be a link, which an administrator must not write through
    with Draft(file, at=f"{file}.new", syncs=True) as fd:
        write_all(fd, content)
