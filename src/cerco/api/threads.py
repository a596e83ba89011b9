"""Threads for an event loop's blocking work, as many as there is work.

The loop's own executor has so few that commands would wait for one another, and a larger one would
keep the interpreter from exiting while a command runs. A thread stays for a moment after its work,
because starting one makes the loop wait until the kernel has scheduled it.
"""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_IDLE_SECONDS = 1

Value = TypeVar("Value")
_Inbox = queue.SimpleQueue[Callable[[], None]]

# Of the threads that wait for work. Whoever takes an inbox out decides what its thread does next.
_idle: list[_Inbox] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def in_thread(work: Callable[[], Value]) -> Future[Value]:
    future: Future[Value] = Future()
    future.set_running_or_notify_cancel()

    def settle() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], name="cerco-async", daemon=True).start()
    inbox.put(settle)
    return future


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS)()
            _idle.append(inbox)
        except queue.Empty:
            with contextlib.suppress(ValueError):  # it has just been taken, so work is coming
                _idle.remove(inbox)
                return
