"""Writing an escape sequence of Cerco's own to the terminal that a command is drawing on."""

import contextlib
import os
from collections.abc import Callable

from cerco.core.host.files import write_all

_relay: Callable[[bytes], None] | None = None


def interject(sequence: bytes) -> bool:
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
