"""A progress bar on stderr, which appears only on a terminal and only once work takes long."""

import time

from cerco import terminal
from cerco.core.policy.limits import shown_size

_DELAY = 0.5
_INTERVAL = 0.1
_WIDTH = 20


class ProgressBar:
    def __init__(self, title: str, total: int = 0) -> None:
        """Without a total, the bar only shows that work goes on. Without a title there is none."""
        self._title, self._total = title, total
        self._paths = self._bytes = self._frames = 0
        self._due = time.monotonic() + _DELAY if title and terminal.can_draw() else None

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *_: object) -> None:
        if self._frames:
            terminal.draw("")

    def advance(self, paths: int = 1, size: int = 0) -> None:
        self._paths += paths
        self._bytes += size
        if self._due is not None and (now := time.monotonic()) >= self._due:
            self._due = now + _INTERVAL
            self._frames += 1
            terminal.draw(f"cerco: {self._title} [{self._bar():{_WIDTH}}] {self._amount()}")

    def add_bytes(self, size: int) -> None:
        self.advance(0, size)

    def _bar(self) -> str:
        if self._paths <= self._total:
            return "#" * (_WIDTH * self._paths // max(self._total, 1))
        return " " * (self._frames % (_WIDTH - 2)) + "###"

    def _amount(self) -> str:
        size = f", {shown_size(self._bytes)}" if self._bytes else ""
        if self._paths <= self._total:
            return f"{100 * self._paths // max(self._total, 1)}%{size}"
        return f"{self._paths:,} paths{size}"
