"""Joining the person's terminal to the sandbox's private one."""

import contextlib
import fcntl
import os
import re
import select
import termios
from collections.abc import Iterator

from cerco.host.files import write_all

_IFLAG, _OFLAG, _CFLAG, _LFLAG, _CC = 0, 1, 2, 3, 6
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

    def __init__(self, master: int, is_terminal: list[bool], *, is_wanted: bool) -> None:
        self.master, self.is_wanted = master, is_wanted
        self.is_hung_up = self.saw_suspend_key = False
        self._output = next(fd for fd in (1, 2, 0) if is_terminal[fd])
        self._input = 0 if is_terminal[0] else None
        self._saved: list[object] | None = None
        self._typed = b""
        self._modes: dict[bytes, bytes] = {}
        self._suspend_key = termios.tcgetattr(self._output)[_CC][termios.VSUSP]
        os.set_blocking(master, False)
        self._copy_settings()
        self.resize()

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
                self._input = os.open(os.ttyname(self._output), os.O_RDONLY | os.O_NOCTTY)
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
            self._saved = saved
            self.resize()

    def _take_typed_lines(self) -> None:
        """Raw mode would turn a Ctrl-D that was typed ahead into a NUL."""
        assert self._input is not None
        settings = termios.tcgetattr(self._input)
        for _ in range(64 if settings[_LFLAG] & termios.ICANON else 0):
            if not select.select([self._input], [], [], 0)[0]:
                return
            line = os.read(self._input, 4096)
            self._typed += line if line.endswith(b"\n") else line + settings[_CC][termios.VEOF]

    def give_back(self) -> None:
        saved, self._saved = self._saved, None
        if saved is not None and self._input is not None:
            with self._noticing_hangup():
                termios.tcsetattr(self._input, termios.TCSADRAIN, saved)  # type: ignore[arg-type]

    def reset_modes(self) -> None:
        changed = [mode for mode, state in self._modes.items() if state != _USUAL[mode]]
        with self._noticing_hangup():
            write_all(self._output, b"".join(b"\x1b[?" + mode + _USUAL[mode] for mode in changed))

    def interests(self) -> dict[int, int]:
        """What to poll for."""
        wanted = {self.master: select.POLLIN | (select.POLLOUT if self._typed else 0)}
        if self._input is not None and not self._typed and self._may_read():
            wanted[self._input] = select.POLLIN
        return wanted

    def _may_read(self) -> bool:
        if self.is_hung_up or not self.is_foreground():
            return False
        with self._noticing_hangup():
            # Nobody else has put it in raw mode, so a line typed there is for the command.
            return self.is_taken or bool(termios.tcgetattr(self._output)[_LFLAG] & termios.ICANON)
        return False

    def pump(self, ready: dict[int, int]) -> None:
        if self.master in ready:
            self.show_output()
        if self._input in ready and self._may_read():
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

    def show_output(self) -> bool:
        """Whether there was any."""
        try:
            data = os.read(self.master, 1 << 16)
        except OSError:
            return False
        for modes, state in _MODE.findall(data):
            self._modes |= {mode: state for mode in modes.split(b";") if mode in _USUAL}
        with self._noticing_hangup():
            outer = termios.tcgetattr(self._output)[_OFLAG]
            adds_returns = outer & termios.OPOST and outer & termios.ONLCR
            write_all(self._output, data.replace(b"\r\n", b"\n") if adds_returns else data)
        return bool(data)

    @contextlib.contextmanager
    def _noticing_hangup(self) -> Iterator[None]:
        try:
            yield
        except (OSError, termios.error):
            self.is_hung_up = True
