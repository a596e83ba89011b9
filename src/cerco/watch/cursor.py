"""Which request a key would answer, and whether it may yet.

A sandbox chooses when its requests appear, so it could time one for a key that was meant for
another, or for another window. The cursor therefore holds on to a request and not to a row, and a
key counts only once that very request has been on the screen, under the cursor, for a second. A key
that comes too early starts that second again, so one that is held down approves nothing more.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cerco.requests.request import Request

READING_SECONDS = 1.0


class WaitingRequest(NamedTuple):
    request: Request
    is_running: bool  # whether its sandbox is


def in_order(waiting: Sequence[WaitingRequest]) -> list[WaitingRequest]:
    """Those that somebody is waiting for come first, and otherwise the oldest."""
    return sorted(
        waiting,
        key=lambda each: (not each.is_running, each.request.is_automatic, each.request.created),
    )


class RequestCursor:
    def __init__(self) -> None:
        self.waiting: list[WaitingRequest] = []
        self.selected: WaitingRequest | None = None
        self._is_chosen = False  # by the person, or because it was the most urgent there can be
        self._shown: tuple[object, ...] | None = None
        self._is_whole = False
        self._since = 0.0

    def update(self, waiting: Sequence[WaitingRequest]) -> None:
        """Resting on something that nobody waits for, the cursor moves to what is more urgent."""
        self.waiting = in_order(waiting)
        identifier = self.selected.request.id if self.selected and self._is_chosen else None
        self.selected = next((e for e in self.waiting if e.request.id == identifier), None)
        if self.selected is None and self.waiting:
            self.selected = first = self.waiting[0]
            self._is_chosen = first.is_running and not first.request.is_automatic

    def move(self, rows: int) -> None:
        if self.selected:
            place = self.waiting.index(self.selected) + rows
            self.selected = self.waiting[max(0, min(place, len(self.waiting) - 1))]
            self._is_chosen = True

    def note_drawn(self, now: float, *, is_whole: bool) -> None:
        """`is_whole` says whether all that an approval would grant fitted on the screen."""
        if (self._essence(), is_whole) != (self._shown, self._is_whole):
            self._shown, self._is_whole, self._since = self._essence(), is_whole, now

    def is_ready(self, now: float, *, to_reject: bool = False) -> bool:
        is_shown = self._shown is not None and self._shown == self._essence()
        return is_shown and (self._is_whole or to_reject) and now - self._since >= READING_SECONDS

    def start_again(self, now: float) -> None:
        self._since = now

    def _essence(self) -> tuple[object, ...] | None:
        if self.selected is None:
            return None
        request = self.selected.request
        return request.id, request.run, request.target, request.warnings, request.why
