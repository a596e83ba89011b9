"""The program on the terminal: it keeps the picture current, and acts on keys.

The cursor and the message belong to the event loop's thread. Whatever may wait for a lock or a
disk is done on other threads, so that keys and redrawing never lag behind a sandbox.
"""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import Callable
from typing import Literal

from prompt_toolkit import Application
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout import FormattedTextControl, Layout, Window

from cerco.core.host import fs
from cerco.core.host.disk import real_path
from cerco.core.host.folders import Host
from cerco.errors import CercoError
from cerco.requests import answering, places
from cerco.requests.grant import Scope
from cerco.requests.places import is_present
from cerco.requests.request import Request, subject_of
from cerco.requests.store import RequestStore
from cerco.watch.cursor import RequestCursor, WaitingRequest
from cerco.watch.drawing import ALARM, BOLD, CAUTION, StyledLine, ViewState, draw
from cerco.watch.progress import ChangeFollower
from cerco.watch.sandboxes import WatchedSandbox, WatchedSandboxes

Answer = Scope | Literal["reject"]

_ANSWERS: dict[str, Answer] = {"o": "once", "s": "sandbox", "g": "policy", "n": "reject"}
_MOVES = {"up": -1, "k": -1, "down": 1, "j": 1}
_POLL_SECONDS = 0.25
_BELL_SECONDS_APART = 10
_OUTCOME_SECONDS = 60  # left for longer, it would seem to be about a later request
_NOTHING = StyledLine("", "")


class WatchView:
    def __init__(self, host: Host) -> None:
        self._host, self._home = host, real_path(host.folders.home)
        self._state = real_path(host.state_folder)
        self._cursor, self._message = RequestCursor(), _NOTHING
        self._sandboxes: list[WatchedSandbox] = []
        self._follower = ChangeFollower(self._state)
        self._to_confirm: tuple[Request, Answer] | None = None
        # of the last answer, and when it goes
        self._outcome: tuple[StyledLine, float] | None = None
        self._answered: set[str] = set()  # so that a look from before the answer cannot show it
        self._heard_of: set[str] | None = None
        self._next_bell = 0.0
        window = Window(FormattedTextControl(self._draw), always_hide_cursor=True)
        self._app: Application[None] = Application(
            Layout(window), key_bindings=self._bindings(), full_screen=True
        )

    def run(self) -> None:
        self._app.run(pre_run=self._start_looking, set_exception_handler=False)

    def _start_looking(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._in_background(self._keep_looking)
        self._in_background(self._keep_following)

    def _in_background(self, work: Callable[[], None]) -> None:
        """A failure ends the program, since a view that has silently stopped would mislead."""

        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._on_loop(functools.partial(self._app.exit, exception=error))

        threading.Thread(target=guarded, name="cerco-watch", daemon=True).start()

    def _on_loop(self, work: Callable[[], None]) -> None:
        def then_redraw() -> None:
            if self._app.is_running and not self._app.is_done:
                work()
                self._app.invalidate()

        with contextlib.suppress(RuntimeError):  # the person has quit
            self._loop.call_soon_threadsafe(then_redraw)

    def _keep_looking(self) -> None:
        sandboxes = WatchedSandboxes(self._state)
        while True:
            waiting = self._waiting()
            running = sandboxes.running({each.request.run for each in waiting if each.is_running})
            self._on_loop(functools.partial(self._take_in, waiting, running))
            time.sleep(_POLL_SECONDS)

    def _waiting(self) -> list[WaitingRequest]:
        if not fs.path.exists(places.database(self._host)):
            return []
        with RequestStore(self._host) as store:
            pending = store.pending()
        is_running = {run: is_present(self._host, run) for run in {each.run for each in pending}}
        return [WaitingRequest(each, is_running[each.run]) for each in pending]

    def _keep_following(self) -> None:
        while True:
            self._follower.follow(self._sandboxes)
            time.sleep(_POLL_SECONDS)

    def _take_in(self, waiting: list[WaitingRequest], running: list[WatchedSandbox]) -> None:
        self._sandboxes = running
        if self._outcome and time.monotonic() >= self._outcome[1]:
            self._message = _NOTHING if self._message is self._outcome[0] else self._message
            self._outcome = None
        self._cursor.update([each for each in waiting if each.request.id not in self._answered])
        heard_of = {each.request.id for each in waiting}
        is_news = self._heard_of is not None and not heard_of <= self._heard_of
        if is_news and time.monotonic() >= self._next_bell:
            self._next_bell = time.monotonic() + _BELL_SECONDS_APART
            self._app.output.bell()
        self._heard_of = heard_of

    def _draw(self) -> StyleAndTextTuples:
        cursor, now, size = self._cursor, time.monotonic(), self._app.output.get_size()
        if self._to_confirm and not cursor.is_ready(now):
            self._to_confirm, self._message = None, _NOTHING
        scene = ViewState(
            self._home,
            cursor.waiting,
            cursor.selected,
            self._sandboxes,
            self._follower.found,
            self._message,
            cursor.is_ready(now),
        )
        picture = draw(scene, size.columns, size.rows)
        cursor.note_drawn(now, is_whole=picture.is_whole)
        pieces: StyleAndTextTuples = []
        for style, text in picture.lines:
            pieces += [(style, text), ("", "\n")]
        return pieces[:-1]

    def _bindings(self) -> KeyBindings:
        bindings = KeyBindings()
        # The library has bindings of its own for these, which a catch-all would not override.
        for key in (Keys.Any, Keys.BracketedPaste, *_MOVES, "c-c", "c-d"):
            bindings.add(key, eager=True)(self._on_key)
        return bindings

    def _on_key(self, event: KeyPressEvent) -> None:
        key, cursor, now = event.key_sequence[-1].key, self._cursor, time.monotonic()
        to_confirm, self._to_confirm, self._message = self._to_confirm, None, _NOTHING
        if key in ("q", "c-c", "c-d"):
            self._app.exit()
        elif key in _MOVES:
            cursor.move(_MOVES[key])
        elif key == "y" and to_confirm and cursor.is_ready(now):
            self._answer(*to_confirm)
        elif key not in _ANSWERS or cursor.selected is None:
            cursor.start_again(now)  # somebody may be typing into the wrong window
        else:
            self._on_answer_key(cursor.selected.request, _ANSWERS[key], now)

    def _on_answer_key(self, request: Request, answer: Answer, now: float) -> None:
        if not self._cursor.is_ready(now, to_reject=answer == "reject"):
            self._cursor.start_again(now)
            self._message = StyledLine(
                CAUTION, "That key did nothing. Read the request, then answer."
            )
        elif request.warnings and answer != "reject":
            self._to_confirm = (request, answer)
            self._message = StyledLine(
                ALARM, "This request carries a warning. Press y to approve it."
            )
        else:
            self._answer(request, answer)

    def _answer(self, request: Request, answer: Answer) -> None:
        self._answered.add(request.id)
        self._cursor.update([e for e in self._cursor.waiting if e.request.id != request.id])
        self._message = StyledLine("", f"Answering {request.id}...")

        def conclude(message: StyledLine) -> None:
            self._message, self._to_confirm = message, None
            self._outcome = (message, time.monotonic() + _OUTCOME_SECONDS)
            if message.style == ALARM:
                self._answered.discard(request.id)

        def give() -> None:
            message = _give(self._host, request, answer)
            self._on_loop(lambda: conclude(message))

        self._in_background(give)


def _give(host: Host, request: Request, answer: Answer) -> StyledLine:
    try:
        with RequestStore(host) as store:
            if answer == "reject":
                answering.reject(store, request.id)
                return StyledLine(BOLD, f"Rejected {request.id}: {subject_of(request)}")
            request = answering.approve(store, request.id, answer)
    except (CercoError, OSError) as error:
        return StyledLine(ALARM, f"{request.id} was not answered: {error}")
    outcome = " ".join(reversed(answering.outcome_of(request, host)))
    return StyledLine(ALARM if request.effect == "never" else BOLD, f"{request.id}: {outcome}")
