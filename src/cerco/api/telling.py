"""Telling the person something while a command runs, without writing over its screen."""

import os
import sys

from cerco.core.host.text import say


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
