"""Sends the start of a command's input to the guest, before it is taken from its pipe.

So a command that reads one line, or nothing, leaves the rest for the next, as it would on the host.
Once it has read the whole preview, the rest is an ordinary stream.
"""

import contextlib
import os
import sys

from cerco.backends.microvm.guest.link import PAGE, LinkStream
from cerco.backends.microvm.host_link import HostLink
from cerco.backends.remote.frames import END
from cerco.core.linux.init.kernel import libc

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


class StdinPreview:
    """One command's previewed input. It owns `pipe`, and is for the thread of `HostLink`."""

    def __init__(self, host_link: HostLink, number: int, pipe: int) -> None:
        self._host_link, self._number, self._pipe = host_link, number, pipe
        self._size = 0
        os.set_blocking(pipe, False)
        host_link.answers[number] = self._hear
        host_link.link.watched[pipe] = self._show

    def withdraw(self) -> None:
        self._settle(goes_on=False)

    def _show(self) -> None:
        del self._host_link.link.watched[self._pipe]
        if data := _peek(self._pipe):
            self._size = len(data)
            self._host_link.order(self._number, "offer", data)
        else:
            self._settle(goes_on=True)

    def _hear(self, answer: bytes) -> None:
        """The guest says how many bytes the command has read, and only those leave the pipe."""
        taken = min(int(answer), self._size) if answer.isdigit() else 0
        with contextlib.suppress(OSError):
            os.read(self._pipe, taken)
        self._settle(goes_on=0 < taken == self._size)

    def _settle(self, *, goes_on: bool) -> None:
        if self._host_link.answers.pop(self._number, None) is None:
            return
        link = self._host_link.link
        link.watched.pop(self._pipe, None)
        if goes_on:
            LinkStream(link, self._number, self._pipe, "source")
        else:
            os.close(self._pipe)
            link.send(END, self._number)


def _peek(pipe: int) -> bytes:
    """Copies a page of waiting input. It is empty at the end, and for what is not a pipe."""
    copy, feed = os.pipe()
    try:
        count = libc("tee", pipe, feed, PAGE, os.SPLICE_F_NONBLOCK)
        return os.read(copy, count)
    except OSError:
        return b""
    finally:
        os.close(copy)
        os.close(feed)
