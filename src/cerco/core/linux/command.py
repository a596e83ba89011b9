"""The host's handle on one command. What the init says about it is checked before it is used."""

from __future__ import annotations

import _socket
import os
from _thread import allocate_lock
from collections.abc import Callable, Sequence

from cerco.core.backend import Command, Event, Order, SpawnRequest
from cerco.core.denials import Denial
from cerco.core.host.light_typing import TYPE_CHECKING
from cerco.core.host.text import printable
from cerco.core.linux.init import wire
from cerco.core.policy.limits import LIMITS
from cerco.errors import SandboxError

if TYPE_CHECKING:
    from cerco.core.linux.init.jobs import Request


def for_init(request: SpawnRequest) -> Request:
    """The request as plain values, which `marshal` can carry. Its descriptors travel beside it."""
    return (
        list(request.argv),
        request.variables(),
        request.cwd,
        [fd is None for fd in request.stdio],
        request.foreground,
        request.wants_pid,
        os.fsencode(request.account),
    )


class LinuxCommand(Command):
    def __init__(
        self,
        channel: _socket.socket,
        cwd: bytes,
        on_end: Callable[[bool], Sequence[Denial]],
        gone: Callable[[], SandboxError],
        reuse: Callable[[_socket.socket], None] = _socket.socket.close,
    ) -> None:
        """`on_end` is told whether other processes remain in the sandbox. `reuse` takes over the
        channel of a command that has ended, and is closed."""
        self._channel, self._cwd, self._gone, self._reuse = channel, cwd, gone, reuse
        self._has_exited = self._is_closed = False
        self._on_end: Callable[[bool], Sequence[Denial]] | None = on_end
        self._sending = allocate_lock()
        self._owner = os.getpid()  # a fork cannot tell whether the channel is another's by now

    def fileno(self) -> int:
        return self._channel.fileno()

    def next_event(self) -> Event:
        message, fds = wire.receive(self._channel)
        for fd in fds:
            self.pid = pid_of(fd)
            os.close(fd)
        verb, *words = message.split() or [b""]
        try:
            numbers = [int(word) for word in words if len(word) < 20]
        except ValueError:
            raise self._gone() from None
        match verb, numbers:
            case b"started", []:
                return Event("started")
            case b"stopped", [number] if 0 < number < 256:
                return Event("stopped", number)
            case b"exited", [status, others_remain, microseconds, peak, limit] if abs(status) < 256:
                self._has_exited = True
                denials = tuple(self._ended(bool(others_remain)))
                hit = LIMITS[limit - 1] if 0 < limit <= len(LIMITS) else None
                return Event(
                    "exited", status, denials, microseconds / 1e6, peak, hit, bool(others_remain)
                )
            case b"failed", [error] if 0 <= error < 256:
                raise SandboxError(
                    f"cannot start a command in {printable(os.fsdecode(self._cwd))} "
                    f"({os.strerror(error)}). Choose a folder that the policy shows."
                )
        raise self._gone()

    def order(self, order: Order, number: int = 0) -> None:
        message = f"{order} {number}" if order in ("signal", "group") else order
        with self._sending:
            if not self._is_closed and os.getpid() == self._owner:
                wire.send(self._channel, message.encode())

    def close(self) -> None:
        with self._sending:
            was_closed, self._is_closed = self._is_closed, True
        if was_closed:
            return
        if os.getpid() != self._owner:
            self._channel.close()
        elif self._has_exited:
            self._reuse(self._channel)
        else:
            wire.hang_up(self._channel)
        self._ended(True)

    def _ended(self, others_remain: bool) -> Sequence[Denial]:
        on_end, self._on_end = self._on_end, None
        return on_end(others_remain) if on_end else ()


def pid_of(pidfd: int) -> int | None:
    """The host's number for a process, or None once it has ended."""
    with open(f"/proc/self/fdinfo/{pidfd}") as info:
        pid = next((int(line.split()[1]) for line in info if line.startswith("Pid:")), 0)
    return pid if pid > 0 else None
