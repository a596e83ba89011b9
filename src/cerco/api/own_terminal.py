"""A terminal for one command of the library, joined to the same pipes as any other command has.

The master side of a terminal is no pipe: it has no end of input, fails with EIO in place of an end
of output, and hangs up on what is still running when it is closed. So a thread stands between.
"""

import contextlib
import fcntl
import os
import signal
import struct
import sys
import termios
import threading

from cerco.core.backend import OwnTerminal
from cerco.core.host import waiting
from cerco.core.host.files import write_all
from cerco.core.host.waiting import POLLIN, POLLOUT

if sys.platform == "win32":
    raise ImportError("this module needs a POSIX system")

_TIOCSIG = 0x40045436 if sys.platform == "linux" else 0x2000745F  # asm/ioctls.h, sys/ttycom.h
_CHUNK = 1 << 16
_MOST_HELD = 1 << 18  # more than any terminal holds, so what exceeds it came after the end
_CTRL_D = b"\4"
# Each Ctrl-D ends only one read, and is lost if the program changes the terminal's mode first.
_CTRL_D_MILLISECONDS = 100


class TerminalRelay:
    def __init__(self, terminal: OwnTerminal, source: int, sink: int) -> None:
        """It copies `source` to the terminal, and the terminal to `sink`, once started."""
        self._master, self._release = terminal.master, terminal.release
        self._is_open, self._using = True, threading.Lock()
        self._delivered = threading.Event()
        with contextlib.ExitStack() as undo:
            undo.callback(terminal.release)
            self._source = os.dup(source)
            undo.callback(os.close, self._source)
            self._sink = os.dup(sink)
            undo.callback(os.close, self._sink)
            self._ending, self._ender = os.pipe()
            undo.pop_all()
        for fd in (self._master, self._sink):
            os.set_blocking(fd, False)

    def start(self) -> None:
        threading.Thread(target=self._relay, name="cerco-terminal", daemon=True).start()

    def resize(self, rows: int, columns: int) -> None:
        self._control(termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def interrupt(self) -> None:
        """Sends SIGINT to the foreground job, whatever mode it has put the terminal in."""
        self._control(_TIOCSIG, signal.SIGINT)

    def _control(self, request: int, argument: int | bytes) -> None:
        with self._using:
            if self._is_open:
                fcntl.ioctl(self._master, request, argument)

    def end(self) -> None:
        """The command has ended. The output ends too, after what the terminal holds now."""
        with self._using:
            if self._is_open:
                os.write(self._ender, b".")

    def wait(self, seconds: float | None) -> None:
        """Waits until all output has been delivered."""
        self._delivered.wait(seconds)

    def _relay(self) -> None:
        try:
            try:
                self._deliver(self._converse())
                room = _MOST_HELD
                while room > 0 and (chunk := self._read()):
                    room -= len(chunk)
                    self._deliver(chunk)
            finally:
                os.close(self._source)
                os.close(self._sink)
                self._delivered.set()
            # What the command left running would stall, or be hung up on, if nobody read.
            while waiting.is_ready(self._master, None) and self._read() is not None:
                pass
        finally:
            with self._using:
                self._is_open = False
                os.close(self._ending)
                os.close(self._ender)
            self._release()

    def _converse(self) -> bytes:
        """Copies both ways until the command ends. Returns the output not yet delivered."""
        typed, shown, has_input = b"", b"", True
        while True:
            poll = waiting.poll()
            poll.register(self._ending, POLLIN)
            if events := (POLLOUT if typed else 0) | (0 if shown else POLLIN):
                poll.register(self._master, events)
            if shown:
                poll.register(self._sink, POLLOUT)
            if has_input and not typed:
                poll.register(self._source, POLLIN)
            ready = dict(poll.poll(None if has_input or typed else _CTRL_D_MILLISECONDS))
            if self._ending in ready:
                return shown
            if self._source in ready:
                typed = os.read(self._source, _CHUNK)
                has_input = bool(typed)
            elif not ready:
                typed = _CTRL_D
            typed, shown = _unwritten(self._master, typed), _unwritten(self._sink, shown)
            if self._master in ready and not shown:
                if (chunk := self._read()) is None:
                    return b""
                shown = chunk

    def _read(self) -> bytes | None:
        """Returns None once nothing has the terminal open."""
        try:
            return os.read(self._master, _CHUNK) or None
        except BlockingIOError:
            return b""
        except OSError:
            return None

    def _deliver(self, data: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):
            write_all(self._sink, data)


def _unwritten(fd: int, data: bytes) -> bytes:
    try:
        return data[os.write(fd, data) :] if data else data
    except BlockingIOError:
        return data
    except OSError:
        return b""  # its reader has gone
