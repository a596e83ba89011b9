"""The start of a command's input, which is shown to the guest before it is taken from its pipe.

So a command that reads one line, or nothing, leaves the rest for the next, as it would on the host.
Once it has read the whole offer, the rest is an ordinary stream.
"""

import contextlib
import os
import sys

from cerco.backends.microvm.guest.link import PAGE, Stream
from cerco.backends.microvm.switchboard import Switchboard
from cerco.backends.remote.frames import END
from cerco.core.linux.init.kernel import libc

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


class Offer:
    """It owns `pipe`. It is for the switchboard's thread."""

    def __init__(self, board: Switchboard, number: int, pipe: int) -> None:
        self._board, self._number, self._pipe, self._size = board, number, pipe, 0
        os.set_blocking(pipe, False)
        board.answers[number] = self._hear
        board.link.watched[pipe] = self._show

    def withdraw(self) -> None:
        self._settle(goes_on=False)

    def _show(self) -> None:
        del self._board.link.watched[self._pipe]
        if data := _peek(self._pipe):
            self._size = len(data)
            self._board.order(self._number, "offer", data)
        else:
            self._settle(goes_on=True)

    def _hear(self, answer: bytes) -> None:
        """How much of it was read."""
        taken = min(int(answer), self._size) if answer.isdigit() else 0
        with contextlib.suppress(OSError):
            os.read(self._pipe, taken)
        self._settle(goes_on=0 < taken == self._size)

    def _settle(self, *, goes_on: bool) -> None:
        if self._board.answers.pop(self._number, None) is None:
            return
        link = self._board.link
        link.watched.pop(self._pipe, None)
        if goes_on:
            Stream(link, self._number, self._pipe, "source")
        else:
            os.close(self._pipe)
            link.send(END, self._number)


def _peek(pipe: int) -> bytes:
    """Empty at the end of the input, and for what is not a pipe."""
    copy, feed = os.pipe()
    try:
        count = libc("tee", pipe, feed, PAGE, os.SPLICE_F_NONBLOCK)
        return os.read(copy, count)
    except OSError:
        return b""
    finally:
        os.close(copy)
        os.close(feed)
