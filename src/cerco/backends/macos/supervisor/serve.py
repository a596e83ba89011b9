"""The supervisor's loop. Each request brings a socket of its own, on which the answers go back."""

import contextlib
import os
import select
import signal
import socket
import sys
import time

from cerco.backends.macos.supervisor import wire
from cerco.backends.macos.supervisor.leader import Leader, wake_on
from cerco.backends.macos.supervisor.limits import MacosLimitMonitor
from cerco.backends.macos.supervisor.process_set import HasMark, ProcessSet, signal_each
from cerco.core.host.files import remove_tree
from cerco.core.host.text import printable

if sys.platform == "win32":
    raise ImportError("the seatbelt launcher needs a POSIX system")

_LOOK_SECONDS, _IDLE_SECONDS = 0.1, 0.5
_ENDING = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def main(has_mark: HasMark) -> None:
    """The control socket is standard input."""
    for number in signal.valid_signals():
        with contextlib.suppress(OSError, ValueError):
            if number not in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)  # what the host ignores, commands must not
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    control = socket.socket(fileno=0)
    if first := wire.StreamLine(control).receive():
        supervisor = MacosSupervisor(control, wire.Orders(**first), has_mark)
        try:
            supervisor.serve()
        finally:
            supervisor.clear_up()


class MacosSupervisor:
    def __init__(self, control: socket.socket, orders: wire.Orders, has_mark: HasMark) -> None:
        self._control, self._orders = control, orders
        self._leaders: set[int] = set()
        self._assistants: set[int] = set()  # the leaders of Cerco's own, unconfined programs
        self._processes = ProcessSet(orders.mark, self._leaders, has_mark)
        self._limits = MacosLimitMonitor(orders.limits, orders.tmpdir)
        self._next_look: float | None = None
        self._paused: set[int] = set()
        self._pauses = 0
        self._lifeline, self._lifeline_end = os.pipe()
        self._wakeups = wake_on(signal.SIGCHLD, *_ENDING)

    def serve(self) -> None:
        """Returns when the host closes the socket, or dies while a fork of it holds the socket."""
        requests = self._control.fileno()
        while os.getppid() == self._orders.host:
            wait = _IDLE_SECONDS if self._next_look is None else self._next_look - time.monotonic()
            ready = select.select([requests, self._wakeups], [], [], max(0, wait))[0]
            if self._wakeups in ready and not set(_ENDING).isdisjoint(os.read(self._wakeups, 4096)):
                return
            self._reap()
            if requests in ready and not self._take_request():
                return
            if self._next_look is not None and self._next_look <= time.monotonic():
                goes_on = self._limits.look(self._processes)
                self._next_look = time.monotonic() + _LOOK_SECONDS if goes_on else None

    def clear_up(self) -> None:
        os.close(self._lifeline_end)
        self._processes.end()
        deadline = time.monotonic() + 2
        while (self._leaders or self._assistants) and time.monotonic() < deadline:
            time.sleep(0.002)
            self._reap()
        signal_each(self._leaders | self._assistants, signal.SIGKILL)
        self._processes.end()  # a command that was only just starting
        for folder in self._orders.folders:
            with contextlib.suppress(OSError):
                remove_tree(folder)

    def _reap(self) -> None:
        for group in (self._leaders, self._assistants):
            group -= {pid for pid in group if os.waitpid(pid, os.WNOHANG)[0]}

    def _take_request(self) -> bool:
        try:
            verb, fds, _, _ = socket.recv_fds(self._control, 1, wire.MOST_DESCRIPTORS)
        except ConnectionError:
            return False
        if not fds:
            return bool(verb)
        with socket.socket(fileno=fds[0]) as channel:
            line = wire.StreamLine(channel)
            try:
                channel.setblocking(True)
                channel.sendall(verb)  # a receipt
                if verb == wire.ASK:
                    line.send({"answer": self._answer(line.receive().get("question"))})
                else:
                    self._fork_leader(line, fds[1:], is_command=verb == wire.SPAWN)
            except OSError as error:
                job = "list the sandbox's processes" if verb == wire.ASK else "start the command"
                line.send({"error": f"cannot {job}: {printable(error.strerror or str(error))}."})
        for fd in fds[1:]:
            os.close(fd)
        return True

    def _fork_leader(self, line: wire.StreamLine, fds: list[int], *, is_command: bool) -> None:
        if pid := os.fork():
            (self._leaders if is_command else self._assistants).add(pid)
            self._next_look = self._next_look or time.monotonic() + _LOOK_SECONDS
            return
        try:
            signal.set_wakeup_fd(-1)
            os.close(self._lifeline_end)
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), self._control.fileno())
            file_size = self._orders.limits.get("file_size") if is_command else None
            Leader(line, fds, self._processes.has_mark).lead(self._lifeline, file_size)
        finally:
            os._exit(0)

    def _answer(self, question: str | None) -> object:
        if question == "hits":
            return self._limits.hits
        if question == "is_empty":
            return not self._processes.members()
        if question == "usage":
            members = self._processes.members()
            return len(members), sum(each.memory for each in members)
        if question == "terminate":
            pids = [each.pid for each in self._processes.members()]
            for number in (signal.SIGTERM, signal.SIGCONT):
                signal_each(pids, number)
        elif question == "pause":
            self._pauses += 1
            self._paused |= self._processes.stop()
        elif question == "resume":
            self._pauses = max(0, self._pauses - 1)
            if not self._pauses:
                signal_each(self._paused, signal.SIGCONT)
                self._paused = set()
        elif question == "stopped":
            stopped = {each.pid for each in self._processes.members() if each.is_stopped}
            return sorted(stopped - self._paused)
        return None
