"""A fork of the supervisor that leads one command's session, as a shell would.

The command is a job of that session and not its leader, since Ctrl-Z does nothing to a leader.
"""

import contextlib
import fcntl
import os
import resource
import select
import signal
import subprocess
import sys
import termios

from cerco.backends.macos.supervisor import wire
from cerco.backends.macos.supervisor.process_set import HasMark, ProcessSet, signal_each
from cerco.backends.remote.messages import Message, event_message, spawn_in
from cerco.core.backend import Event
from cerco.core.host.text import printable

if sys.platform == "win32":
    raise ImportError("the seatbelt launcher needs a POSIX system")

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def wake_on(*numbers: int) -> int:
    """Returns a descriptor that these signals make readable. Unlike SIG_IGN, `exec` resets it."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    return readable


class Leader:
    def __init__(self, line: wire.StreamLine, fds: list[int], has_mark: HasMark) -> None:
        self._line, self._streams = line, fds[:3]
        self._terminal = fds[3] if len(fds) > 3 else None
        message = line.receive()
        self._start = spawn_in(message, self._streams)
        self._process_set = ProcessSet(message["mark"], [os.getpid()], has_mark)
        self._paused: set[int] = set()
        self._is_killed = False

    def lead(self, lifeline: int, file_size: float | None) -> None:
        """`lifeline` becomes readable if the supervisor dies."""
        os.setsid()
        wakeups = wake_on(signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTTOU, signal.SIGTTIN, signal.SIGTSTP))
        try:
            self._process = self._spawn(file_size)
        except OSError as error:
            self._line.send({"error": self._why_not_started(error)})
            return
        for fd in self._streams:
            os.close(fd)
        self._line.send({"pid": self._process.pid})
        if self._start.wants_pid:  # the host then waits for this event
            self._line.send(event_message(Event("started")))
        orders = self._line.fileno()
        try:
            while not self._has_ended():
                ready = select.select([wakeups, lifeline, orders], [], [])[0]
                if wakeups in ready:
                    os.read(wakeups, 4096)
                message = self._line.receive() if orders in ready else {"order": "wait"}
                order = message.get("order", "leave")
                if lifeline in ready or order == "leave":
                    self._kill()
                    return
                self._obey(order, message)
        finally:
            signal_each(self._paused, signal.SIGCONT)

    def _why_not_started(self, error: OSError) -> str:
        if error.filename != (folder := os.fsdecode(self._start.cwd)):
            return f"cannot start {printable(os.fsdecode(self._start.argv[0]))}: {error.strerror}."
        return (
            f"cannot start a command in {printable(folder)} ({error.strerror}). "
            "Choose a folder that the policy shows."
        )

    def _spawn(self, file_size: float | None) -> "subprocess.Popen[bytes]":
        start, terminal = self._start, self._terminal
        if terminal is not None:
            fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)

        def prepare() -> None:
            if terminal is not None and start.foreground:
                os.tcsetpgrp(terminal, os.getpid())
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            if file_size:
                soft = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
                most = int(file_size if soft == resource.RLIM_INFINITY else min(soft, file_size))
                resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))

        stdin, stdout, stderr = self._streams
        return subprocess.Popen(
            start.argv,
            env=start.variables(),
            cwd=os.fsdecode(start.cwd),
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            process_group=0,
            preexec_fn=prepare,
        )

    def _has_ended(self) -> bool:
        pid, status, usage = os.wait4(self._process.pid, os.WNOHANG | os.WUNTRACED)
        if pid and os.WIFSTOPPED(status):
            if self._terminal is not None and pid not in self._paused and not self._is_killed:
                self._line.send(event_message(Event("stopped", os.WSTOPSIG(status))))
        elif pid:
            self._process.returncode = code = os.waitstatus_to_exitcode(status)
            self._leave_terminal()
            seconds, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * _RSS_UNIT
            self._line.send(event_message(Event("exited", code, (), seconds, peak)))
        return self._process.returncode is not None

    def _leave_terminal(self) -> None:
        """When a leader goes, its foreground job is hung up on, and macOS drops unread output."""
        if self._terminal is not None:
            with contextlib.suppress(OSError):
                os.tcsetpgrp(self._terminal, os.getpid())
                # Not `tcdrain`: a terminal that nobody reads must not hold up a timeout.
                while any(fcntl.ioctl(self._terminal, termios.TIOCOUTQ, bytes(4))):
                    if self._is_killed or select.select([self._line], [], [], 0.005)[0]:
                        return

    def _obey(self, verb: str, message: Message) -> None:
        pid = self._process.pid
        if verb == "kill":
            self._kill()
        elif verb == "pause":
            self._paused |= self._process_set.stop()
        elif verb == "resume":
            signal_each(self._paused, signal.SIGCONT)
            self._paused = set()
        elif verb in ("signal", "group"):
            signal_each([pid if verb == "signal" else -pid], message["number"])
        elif verb == "foreground" and self._terminal is not None:
            with contextlib.suppress(OSError):
                os.tcsetpgrp(self._terminal, pid)

    def _kill(self) -> None:
        self._is_killed = True
        self._paused = set()
        try:
            self._process_set.end()
        except OSError:  # no listing can be had, perhaps for want of processes
            signal_each([-self._process.pid, self._process.pid], signal.SIGKILL)
