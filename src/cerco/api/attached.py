"""Running one command in this process's place, with its stdio, signals and job control."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Sequence

from cerco.api.relay import Stdio
from cerco.api.status import (
    FAILED_STATUS,
    GRACE_SECONDS,
    KILL_SECONDS,
    TIMEOUT_STATUS,
    Outcome,
    exit_status,
)
from cerco.core.backend import Command, Event
from cerco.core.denials import Denial, without_duplicates
from cerco.core.host import waiting
from cerco.core.host.light_typing import TYPE_CHECKING, Protocol
from cerco.errors import SandboxError

if sys.platform == "win32":
    raise ImportError("this module needs a POSIX system")

if TYPE_CHECKING:
    import signal

    from cerco.api.terminal import Terminal
else:
    import _signal as signal  # the same, without the enumerations that take a millisecond to make

# A shell's `fg` sends no signal to a job that is running, so look now and then.
_FOREGROUND_CHECK_SECONDS = 0.2

_ENDING = (signal.SIGTERM, signal.SIGHUP)
_TO_GROUP = (*_ENDING, signal.SIGINT, signal.SIGQUIT)
_TO_COMMAND = (signal.SIGUSR1, signal.SIGUSR2)
_HANDLED = (*_TO_GROUP, *_TO_COMMAND, signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH)


class AttachTarget(Protocol):
    """Where the command runs: a sandbox made for it, or one that was running already."""

    timeout: float | None
    terminal: int | None  # the master side of the command's terminal, if it has one
    terminal_grants: Sequence[str]

    def spawn(self, stdio: Sequence[int | None], *, foreground: bool) -> Command: ...

    def pause(self) -> None:
        """Is called just before this process stops, as for Ctrl-Z."""

    def resume(self) -> None: ...

    def leave(self, stdio: Stdio) -> Sequence[Denial]:
        """Ends the command if it still runs. Returns the denials that it did not report."""

    def explain(self, outputs: Sequence[bytes]) -> Sequence[Denial]:
        """Returns a denial for each hidden path that the end of the output complains of."""

    def note_exit(self, status: int, limit_hit: str | None) -> None: ...


def run_attached(target: AttachTarget) -> Outcome:
    """Runs the target's command to its end. It takes over the signals, so needs the main thread."""
    stdio = Stdio(target.terminal_grants)
    terminal = attached = error = interrupt = None
    denials: list[Denial] = []
    status, event = FAILED_STATUS, Event("exited")
    try:
        wakeups = _catch_signals()
        terminal = _connect_streams(stdio, target.terminal)
        attached = _AttachedCommand(target, stdio, terminal)
        event = attached.wait(wakeups)
        status = TIMEOUT_STATUS if attached.timed_out else exit_status(event.number)
        denials += event.denials
        interrupt = attached.whom_to_interrupt() if event.number == -signal.SIGINT else None
    except SandboxError as failure:
        error = failure
    finally:
        denials += target.leave(stdio)
        patience = 1 if attached is None or attached.is_cut_short else None
        if terminal:
            terminal.give_back()
        for number in _TO_GROUP:
            signal.signal(number, signal.SIG_DFL)  # a reader that has stalled must not hold us
        if terminal:
            terminal.finish(patience, resets_modes=status >= TIMEOUT_STATUS)
        if lost := stdio.finish(patience):
            error = error or SandboxError(f"the command's output was lost: {lost.strerror}.")
    limit_hit = "timeout" if attached and attached.timed_out else event.limit_hit
    status = FAILED_STATUS if error else status
    stdio.tell_what_was_dropped()
    if status and not (error or limit_hit):
        outputs = [*stdio.last_words(), terminal.last_words if terminal else b""]
        denials += without_duplicates(target.explain(outputs), denials)
    target.note_exit(status, limit_hit)
    return Outcome(status, denials, limit_hit, error, interrupt, event.cpu_time, event.peak_memory)


def _connect_streams(stdio: Stdio, master: int | None) -> Terminal | None:
    """Gives the command its own terminal for each stream that is one here, and relays the rest."""
    is_terminal = [master is not None and os.isatty(fd) for fd in range(3)]
    for fd in range(3):
        if is_terminal[fd]:
            stdio.add_terminal()
        else:
            stdio.add_relayed(fd)
    if master is None:
        return None
    from cerco.api.terminal import Terminal

    is_wanted = is_terminal[0] and is_terminal[1]
    return Terminal(os.dup(master), is_terminal, stdio.filter_for, is_wanted=is_wanted)


def _catch_signals() -> int:
    """Returns a descriptor from which the number of each caught signal can be read."""
    read, write = os.pipe()
    os.set_blocking(read, False)
    os.set_blocking(write, False)
    signal.set_wakeup_fd(write, warn_on_full_buffer=False)
    for number in _HANDLED:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    return read


class _AttachedCommand:
    """Starts the command, and passes signals, keys and job control on to it until it ends."""

    def __init__(self, target: AttachTarget, stdio: Stdio, terminal: Terminal | None) -> None:
        self._target, self._terminal = target, terminal
        self.timed_out = self.is_cut_short = self._is_killed = self._got_interrupt = False
        self._owns_terminal = (
            terminal is not None and terminal.is_wanted and terminal.is_foreground()
        )
        if terminal:
            terminal.take_if_wanted()
        self._command = target.spawn(stdio.fds, foreground=self._owns_terminal)
        stdio.release()
        self._deadline = None if target.timeout is None else time.monotonic() + target.timeout

    def wait(self, wakeups: int) -> Event:
        while True:
            ready = self._poll(wakeups)
            if self._terminal:
                self._terminal.pump(ready)
                self._share_terminal(self._terminal)
            if wakeups in ready:
                for number in os.read(wakeups, 64):
                    self._on_signal(number)
            if self._command.fileno() in ready:
                event = self._command.next_event()
                if event.kind == "exited":
                    return event
                if event.kind == "stopped" and self._terminal and not self.is_cut_short:
                    self._on_stop(event.number, self._terminal)
            if self._deadline is not None and time.monotonic() >= self._deadline:
                self._on_deadline()

    def whom_to_interrupt(self) -> int | None:
        if not self._terminal or os.getsid(0) == os.getpid():
            return None  # no shell shares the terminal
        if self._terminal.saw_interrupt_key:
            return 0  # raw mode kept it from the rest of the job
        return os.getpid() if self._got_interrupt else None

    def _poll(self, wakeups: int) -> dict[int, int]:
        poll = waiting.poll()
        wanted = {wakeups: waiting.POLLIN, self._command.fileno(): waiting.POLLIN}
        waits = [3600.0] if self._deadline is None else [3600, self._deadline - time.monotonic()]
        if self._terminal:
            wanted |= self._terminal.interests()
            if not self._terminal.is_taken:
                waits.append(_FOREGROUND_CHECK_SECONDS)
        for fd, events in wanted.items():
            poll.register(fd, events)
        return dict(poll.poll(max(0, min(waits)) * 1000))

    def _share_terminal(self, terminal: Terminal) -> None:
        terminal.take_if_wanted()
        if terminal.is_taken and not self._owns_terminal:
            self._owns_terminal = True
            self._command.bring_to_foreground()
        if terminal.is_hung_up and not self.is_cut_short:
            self._on_signal(signal.SIGHUP)

    def _on_stop(self, number: int, terminal: Terminal) -> None:
        if number not in (signal.SIGTTIN, signal.SIGTTOU):
            self._suspend(whole_job=terminal.saw_suspend_key)
        elif terminal.is_foreground():
            terminal.is_wanted, self._owns_terminal = True, False
        else:
            terminal.is_wanted = True
            self._suspend(whole_job=False)
            time.sleep(0.05)  # with no shell to stop for, this would spin
        terminal.saw_suspend_key = False
        self._share_terminal(terminal)
        self._command.send_signal(signal.SIGCONT, group=True)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGWINCH and self._terminal:
            self._terminal.resize()
            if not self._owns_terminal:
                self._command.send_signal(number, group=True)
        elif number == signal.SIGCONT and self._terminal:
            self._terminal.take_again()
        elif number == signal.SIGTSTP:
            self._suspend(whole_job=False)
        elif number in (*_TO_GROUP, *_TO_COMMAND):
            self._command.send_signal(number, group=number in _TO_GROUP)
            self._got_interrupt |= number == signal.SIGINT
            if number in _ENDING and not self.is_cut_short:
                self._command.send_signal(signal.SIGCONT, group=True)
                self.is_cut_short = True
                self._deadline = time.monotonic() + GRACE_SECONDS

    def _on_deadline(self) -> None:
        if self._is_killed:
            raise SandboxError("the sandbox stopped answering, and was ended.")
        self.timed_out = not self.is_cut_short
        self._is_killed = self.is_cut_short = True
        self._command.kill()
        self._deadline = time.monotonic() + KILL_SECONDS

    def _suspend(self, *, whole_job: bool) -> None:
        """Only the person's own Ctrl-Z stops the rest of the job; a command cannot."""
        self._target.pause()
        if self._terminal:
            self._terminal.drain(1)
            self._terminal.give_back()
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.kill(0 if whole_job else os.getpid(), signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, handler)
        if self._terminal:
            self._terminal.take_if_wanted()
        self._target.resume()
