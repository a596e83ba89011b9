"""How a run is going: a bar on a terminal, and elsewhere a line now and then. Never in colour."""

import time

from cerco import terminal
from cerco.cluster.result import JobResult
from cerco.core.host.text import quoted, say

_WIDTH = 20
_FRAME_SECONDS, _LINE_SECONDS = 0.1, 10
_MOST_TOLD = 10


class BatchProgress:
    def __init__(self, total: int) -> None:
        self.total = total
        self.succeeded = self.failed = self.not_run = self.resumed = self.with_denials = 0
        self._has_bar = terminal.can_draw()
        self._interval = _FRAME_SECONDS if self._has_bar else _LINE_SECONDS
        self._started = time.monotonic()
        self._due = self._started + (0 if self._has_bar else _LINE_SECONDS)
        self._told: set[str] = set()

    @property
    def done(self) -> int:
        return self.succeeded + self.failed + self.not_run

    def add(self, result: JobResult) -> None:
        self.succeeded += result.returncode == 0
        self.failed += bool(result.returncode)
        self.not_run += result.returncode is None
        self.resumed += result.resumed
        self.with_denials += bool(result.denials)
        for message in (*result.warnings, *([result.error.message] if result.error else ())):
            if not result.resumed and message not in self._told and len(self._told) < _MOST_TOLD:
                self._told.add(message)
                self.clear()
                say(f"job {quoted(result.id)}: {message}")
        self.tick()

    def tick(self) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + self._interval
        state = f"{self.done:,}/{self.total:,} jobs"
        state += f", {self.failed:,} failed" if self.failed else ""
        state += f", {self.not_run:,} not run" if self.not_run else ""
        if ran := self.done - self.resumed:
            rate = ran / (now - self._started)
            minutes, seconds = divmod(round((self.total - self.done) / rate), 60)
            state += f", {rate:.1f}/s, {minutes}:{seconds:02} left"
        if self._has_bar:
            terminal.draw(f"cerco: [{'#' * (_WIDTH * self.done // self.total):{_WIDTH}}] {state}")
        else:
            say(state)

    def summary(self) -> str:
        notes = [
            f"{count:,} {words}"
            for count, words in (
                (self.not_run, "not run"),
                (self.with_denials, "with denials"),
                (self.resumed, "from an earlier run"),
            )
            if count
        ]
        counts = ", ".join([f"{self.succeeded:,} succeeded", f"{self.failed:,} failed", *notes])
        seconds = time.monotonic() - self._started
        return f"{self.done:,} of {self.total:,} jobs in {seconds:.1f} s: {counts}"

    def clear(self) -> None:
        if self._has_bar:
            terminal.draw("")
