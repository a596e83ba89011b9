"""Cerco's own writing on a terminal: progress, and whatever must fit between a command's output."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable

from cerco.core.host.files import write_all
from cerco.core.host.text import say

_relay: Callable[[bytes], None] | None = None


def can_draw() -> bool:
    return os.isatty(2) and os.environ.get("TERM") != "dumb"


def draw(text: str) -> None:
    """Cut to the terminal's width, since a line that wraps cannot be drawn over."""
    with contextlib.suppress(OSError):
        columns = os.get_terminal_size(2).columns or 80
        write_all(2, f"\r{text[: columns - 1]}\x1b[K".encode(errors="replace"))


def send_sequence(sequence: bytes) -> bool:
    """Sends it between the command's own sequences, unfiltered. Any thread may call this.

    Returns False if this process has no terminal.
    """
    if relay := _relay:
        relay(sequence)
        return True
    # Other relays write only whole sequences, and the system keeps each such write together.
    for fd in filter(os.isatty, (2, 1)):
        with contextlib.suppress(OSError):
            write_all(fd, sequence)
            return True
    return False


def route_to(relay: Callable[[bytes], None] | None) -> None:
    """For a relay that never waits for the terminal, and so may stop in mid-sequence."""
    global _relay
    _relay = relay


def say_meanwhile(message: str, terminal: int | None) -> None:
    """`terminal` is the master side of the command's.

    Nothing is said while the command reads single keys: it is then drawing a screen or an input box
    of its own, in which the words would land. `cerco watch` shows the same things.
    """
    if terminal is None or not os.isatty(2):
        say(message)
    elif _reads_lines(terminal):
        say(message)
        os.write(2, b"\r")  # the person's terminal is in raw mode


def _reads_lines(terminal: int) -> bool:
    if sys.platform == "win32":
        return True
    import termios

    try:
        return bool(termios.tcgetattr(terminal)[3] & termios.ICANON)
    except termios.error:
        return True  # the sandbox has closed
