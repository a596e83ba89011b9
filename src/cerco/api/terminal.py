"""Joining the person's terminal to the sandbox's private one."""

import contextlib
import fcntl
import os
import re
import select
import sys
import termios
import time
from collections.abc import Callable, Iterator

from cerco import terminal
from cerco.api.relay import with_latest
from cerco.core.host.light_typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cerco.api.escapes import EscapeFilter

if sys.platform == "win32":
    raise ImportError("this module needs a POSIX system")

_IFLAG, _OFLAG, _CFLAG, _LFLAG, _CC = 0, 1, 2, 3, 6
_MOST_BUFFERED = 1 << 18  # more than the kernel holds for a terminal
# Modes that a full-screen program sets, and leaves set if it is killed: cursor keys, the hidden
# cursor, mouse reports, focus reports, the alternate screen and bracketed paste.
_MODE = re.compile(rb"\x1b\[\?([0-9;]+)([hl])")
_USUAL = dict.fromkeys(b"1 47 1000 1002 1003 1004 1006 1047 1049 2004".split(), b"l") | {
    b"25": b"h"
}


class Terminal:
    """The person's terminal is taken over, in raw mode, only while `is_wanted`.

    In a pipeline it is left alone until the command needs it, because a pager may be using it.
    """

    def __init__(
        self,
        master: int,
        is_terminal: list[bool],
        filter_for: "Callable[[int], EscapeFilter]",
        *,
        is_wanted: bool,
    ) -> None:
        self.master, self.is_wanted = master, is_wanted
        self.is_hung_up = self.saw_suspend_key = self.saw_interrupt_key = False
        self._output = _reopen(next(fd for fd in (1, 2, 0) if is_terminal[fd]))
        self._input = 0 if is_terminal[0] else None
        self._saved: list[object] | None = None
        self._typed = self._unshown = self.last_words = b""
        self._read = 0
        self._filter_for = filter_for
        self._escapes: EscapeFilter | None = None  # made at the first output
        self._interjections: list[bytes] = []
        self._wakeups, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        self._modes: dict[bytes, bytes] = {}
        keys = termios.tcgetattr(self._output)[_CC]
        self._suspend_key, self._interrupt_key = keys[termios.VSUSP], keys[termios.VINTR]
        self._raw: list[object] | None = None
        os.set_blocking(master, False)
        self._copy_settings()
        self.resize()
        terminal.route_to(self._interject)

    def _copy_settings(self) -> None:
        settings = termios.tcgetattr(self._output)
        if not self.is_wanted or not self.is_foreground():
            # These may be a pager's or a line editor's raw settings, not the person's usual ones.
            settings[_IFLAG] |= termios.ICRNL
            settings[_LFLAG] |= termios.ICANON | termios.ECHO | termios.ISIG
        settings[_LFLAG] &= ~termios.TOSTOP
        termios.tcsetattr(self.master, termios.TCSANOW, settings)

    def resize(self) -> None:
        with contextlib.suppress(OSError):
            size = fcntl.ioctl(self._output, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self.master, termios.TIOCSWINSZ, size)

    @property
    def is_taken(self) -> bool:
        return self._saved is not None

    def is_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self._output) == os.getpgrp()
        except OSError:
            return True  # it is not the controlling terminal, so no shell shares it out

    def take_if_wanted(self) -> None:
        if not self.is_wanted or self.is_taken or self.is_hung_up or not self.is_foreground():
            return
        with self._noticing_hangup():
            if self._input is None:
                self._input = self._output
            saved, raw = termios.tcgetattr(self._input), termios.tcgetattr(self._input)
            raw[_IFLAG] &= ~(termios.BRKINT | termios.ICRNL | termios.INLCR | termios.IGNCR)
            raw[_IFLAG] &= ~(termios.ISTRIP | termios.IXON)
            raw[_LFLAG] &= ~(termios.ECHO | termios.ICANON | termios.IEXTEN | termios.ISIG)
            # The rest of a pipeline still writes plain newlines to it.
            if os.isatty(1):
                raw[_OFLAG] &= ~termios.OPOST
            raw[_CC][termios.VMIN], raw[_CC][termios.VTIME] = 1, 0
            self._take_typed_lines()
            termios.tcsetattr(self._input, termios.TCSADRAIN, raw)
            self._saved, self._raw = saved, termios.tcgetattr(self._input)
            self.resize()

    def take_again(self) -> None:
        """After a SIGSTOP, the shell has put its own settings on the terminal."""
        with self._noticing_hangup():
            if not self.is_foreground() or termios.tcgetattr(self._output) != self._raw:
                self._saved = None
        self.take_if_wanted()

    def _take_typed_lines(self) -> None:
        """Raw mode would turn a Ctrl-D that was typed ahead into a NUL."""
        assert self._input is not None
        settings = termios.tcgetattr(self._input)
        end = settings[_CC][termios.VEOF]
        for _ in range(64 if settings[_LFLAG] & termios.ICANON else 0):
            if not select.select([self._input], [], [], 0)[0]:
                return
            line = os.read(self._input, 4096)
            # Keys that a line editor left unread also come without a newline, so only an empty
            # read is surely a Ctrl-D. After part of a line, it takes two to end the input.
            is_mid_line = self._typed[-1:] not in (b"", b"\n", b"\r", end)
            self._typed += line or end * (1 + is_mid_line)

    def give_back(self) -> None:
        saved, self._saved = self._saved, None
        # If it was raw already, another Cerco may have it, and will be the one to restore it.
        is_ours = saved != self._raw and self.is_foreground()
        if saved is not None and self._input is not None and is_ours:
            with self._noticing_hangup():
                termios.tcsetattr(self._input, termios.TCSADRAIN, saved)  # type: ignore[arg-type, unused-ignore]

    def _interject(self, sequence: bytes) -> None:
        """Show a sequence of Cerco's own, after what is being written now. For any thread."""
        self._interjections.append(sequence)
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b".")

    def finish(self, seconds: float | None, *, resets_modes: bool) -> None:
        terminal.route_to(None)
        self.drain(seconds)
        last = self._escapes.finish() if self._escapes else b""
        for mode, state in self._modes.items():
            if resets_modes and state != _USUAL[mode]:
                last += b"\x1b[?" + mode + _USUAL[mode]
        if last:
            self._unshown += last
            self.drain(seconds)

    def interests(self) -> dict[int, int]:
        """What to poll for."""
        wanted = {self.master: select.POLLOUT if self._typed else 0, self._wakeups: select.POLLIN}
        if self._unshown:
            wanted[self._output] = select.POLLOUT
        else:
            wanted[self.master] |= select.POLLIN
        if self._input is not None and not self._typed and self._may_read():
            wanted[self._input] = wanted.get(self._input, 0) | select.POLLIN
        return wanted

    def _may_read(self) -> bool:
        if self.is_hung_up or not self.is_foreground():
            return False
        with self._noticing_hangup():
            # Nobody else has put it in raw mode, so a line typed there is for the command.
            return self.is_taken or bool(termios.tcgetattr(self._output)[_LFLAG] & termios.ICANON)
        return False

    def pump(self, ready: dict[int, int]) -> None:
        if self._wakeups in ready:
            os.read(self._wakeups, 4096)
        if self.master in ready or self._output in ready or self._interjections:
            self._show_output()
        has_keys = self._input is not None and ready.get(self._input, 0) & ~select.POLLOUT
        if has_keys and not self._typed and self._may_read():
            if self.is_taken:
                self._read_keys()
            else:
                self.is_wanted = True
        if self._typed:
            with contextlib.suppress(OSError):
                self._typed = self._typed[os.write(self.master, self._typed) :]

    def _read_keys(self) -> None:
        assert self._input is not None
        with self._noticing_hangup(), contextlib.suppress(BlockingIOError):
            self._typed = os.read(self._input, 4096)
            self.is_hung_up = not self._typed
            self.saw_suspend_key |= self._suspend_key in self._typed
            self.saw_interrupt_key |= self._interrupt_key in self._typed

    def drain(self, seconds: float | None) -> None:
        """Show all that has been written so far. A background process may go on writing."""
        deadline = None if seconds is None else time.monotonic() + seconds
        enough = self._read + _MOST_BUFFERED
        while self._show_output() and (deadline is None or time.monotonic() < deadline):
            if self._unshown:
                select.select([], [self._output], [], 0.1)
            elif self._read > enough:
                return

    def _show_output(self) -> bool:
        """Returns whether there was output. It never waits, or a stall would delay a timeout."""
        read_before = self._read
        data, self._unshown = self._unshown or self._read_output(), b""
        while self._interjections:
            data += self._interjections.pop(0)
        if data:
            with self._noticing_hangup():
                # Decided as it is written: the terminal may have been given back since it was read.
                outer = termios.tcgetattr(self._output)[_OFLAG]
                if outer & termios.OPOST and outer & termios.ONLCR:
                    data = data.replace(b"\r\n", b"\n")
                try:
                    self._unshown = data[os.write(self._output, data) :]
                except BlockingIOError:
                    self._unshown = data
        return bool(data) or self._read > read_before

    def _read_output(self) -> bytes:
        try:
            data = os.read(self.master, 1 << 16)
        except OSError:
            return b""
        self._read += len(data)
        self.last_words = with_latest(self.last_words, data)
        self._escapes = self._escapes or self._filter_for(self._output)
        data = self._escapes.feed(data)
        for modes, state in _MODE.findall(data):
            self._modes |= {mode: state for mode in modes.split(b";") if mode in _USUAL}
        return data

    @contextlib.contextmanager
    def _noticing_hangup(self) -> Iterator[None]:
        try:
            yield
        except (OSError, termios.error):
            self.is_hung_up = True


def _reopen(fd: int) -> int:
    """A descriptor that can be non-blocking without making the shell's so."""
    try:
        return os.open(os.ttyname(fd), os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
    except OSError:
        return fd  # after `su`, the terminal is still another user's
