"""`cerco watch` on a real terminal, read as a person would see it."""

import re

import pyte

from desk import wait_until
from screen import Screen

KEYS = "n reject"  # they are offered once a key would count


class Watching(Screen):
    def __init__(self, desk):
        self._picture = pyte.Screen(80, 24)
        self._stream, self._fed = pyte.Stream(self._picture), 0
        super().__init__(desk, desk.command("watch"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def resize(self, rows, columns):
        self._picture.resize(rows, columns)
        super().resize(rows, columns)

    @property
    def text(self):
        self._stream.feed(self._read()[self._fed :])
        self._fed = len(self.unread)
        return "\n".join(self._picture.display)

    def see(self, *patterns, seconds=None):
        """Waits until all are on the screen at once, and returns the screen."""
        seen = [""]

        def is_there():
            seen[0] = self.text
            return all(re.search(pattern, seen[0], re.MULTILINE) for pattern in patterns)

        assert wait_until(is_there, seconds), f"no {patterns} in\n{seen[0]}"
        return seen[0]

    def answer(self, subject, key, *patterns, seconds=None):
        """Presses the key once that request is under the cursor and has been offered."""
        screen = self.see(rf"^>.*{subject}", KEYS, *patterns, seconds=seconds)
        self.type(key)
        if key != "n" and re.search(r"^  warning ", screen, re.MULTILINE):
            self.see("Press y")
            self.type("y")
        self.see(rf"{re.search(r'^> (.{8})', screen, re.MULTILINE)[1]}: ")
