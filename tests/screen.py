"""A real terminal, with a program on it and a test at the keyboard."""

import fcntl
import os
import select
import struct
import termios

from desk import PATIENCE, wait_until

PROMPT = "outer> "


class Screen:
    def __init__(self, desk, argv):
        self.master, self.slave = os.openpty()
        self.unread = ""
        self.resize(24, 80)
        self.first_settings = self.settings()
        os.fchown(self.slave, desk.account.uid, -1)
        self.process = desk.start(
            ["setsid", "--ctty", *argv],
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave),
            env=desk.env | {"TERM": "xterm", "SHELL": "/bin/bash", "PS1": PROMPT},
            start_new_session=False,
        )

    def close(self):
        if self.master is not None:
            os.close(self.master)
            os.close(self.slave)
            self.master = None

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, text):
        """Wait for `text`, and return what came before it."""
        assert wait_until(lambda: text in self._read()), f"no {text!r} in {self.unread!r}"
        before, _, self.unread = self.unread.partition(text)
        return before

    def _read(self):
        while len(self.unread) < 1 << 22 and select.select([self.master], [], [], 0)[0]:
            self.unread += os.read(self.master, 1 << 16).decode(errors="replace")
        return self.unread

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def settings(self):
        return termios.tcgetattr(self.slave)

    def await_raw(self):
        """Cerco's raw mode; a line editor's leaves the signal keys on."""
        assert wait_until(lambda: not self.settings()[3] & termios.ISIG), self._read()

    def status(self):
        wait_until(lambda: self._read() is None or self.process.poll() is not None)
        return self.process.wait(PATIENCE)
