"""One line on stderr that is drawn over itself, to show progress."""

import contextlib
import os

from cerco.core.host.files import write_all


def can_draw() -> bool:
    return os.isatty(2) and os.environ.get("TERM") != "dumb"


def draw(text: str) -> None:
    """Cut to the terminal's width, since a line that wraps cannot be drawn over."""
    with contextlib.suppress(OSError):
        columns = os.get_terminal_size(2).columns or 80
        write_all(2, f"\r{text[: columns - 1]}\x1b[K".encode(errors="replace"))
