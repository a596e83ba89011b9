"""Writing a record so that a crash leaves the old one or the new."""

import contextlib
import os


def write_durably(file: str, content: bytes) -> None:
    """Unlike `replace_file`, it syncs, and names its draft so that an undo can find it."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{file}.new")  # it may be a link, which an administrator must not write through
    with open(f"{file}.new", "xb") as scratch:
        scratch.write(content)
        scratch.flush()
        os.fsync(scratch.fileno())
    os.replace(f"{file}.new", file)
