"""The init's loop. Each request brings a socket of its own, on which the answers go back.

A command's socket stays open when it has ended, and the host may ask for its next command there.
"""

import _socket
import errno
import marshal
import posix
import select
import sys

from cerco.core.linux.init import kernel, meter, tree, wire
from cerco.core.linux.init.jobs import RunningCommands
from cerco.core.linux.init.limits import LimitMonitor

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


class InitServer:
    def __init__(
        self,
        control: _socket.socket,
        host: int | None,
        terminal: int | None,
        oom_score: int | None,
        has_accounts: bool,
    ) -> None:
        self._control, self._host, self._oom_score = control, host, oom_score
        self._child_signals = kernel.signalfd(tree.SIGCHLD)
        self._hosts_pauses = 0
        self._spare = wire.spare()
        self._poll = select.poll()
        self._jobs = RunningCommands(self._poll, terminal, has_accounts)
        for fd in (control.fileno(), self._child_signals, self._jobs.timer, host):
            if fd is not None:
                self._poll.register(fd, select.POLLIN)

    def serve(self) -> None:
        """Returns when the host closes the socket, or dies."""
        jobs = self._jobs
        while True:
            ready = dict(self._poll.poll())
            if self._host in ready:
                return
            idle = ready.keys() & jobs.idle_channels.keys()
            # Requests come last: they open descriptors, which could reuse a number in `ready`.
            for fd in ready:
                if fd in jobs.by_fd:
                    jobs.obey(jobs.by_fd[fd])
            if self._child_signals in ready:
                posix.read(self._child_signals, 4096)
                jobs.reap()
            if jobs.timer in ready:
                posix.read(jobs.timer, 8)
                jobs.sample()
            for fd in idle:
                self._take_next_command(fd)
            if self._control.fileno() in ready and not self._take_request():
                return

    def _take_next_command(self, fd: int) -> None:
        """Anything else that comes is an order for the last command, which has ended since."""
        message, fds = wire.receive(self._jobs.idle_channels[fd])
        if message.startswith(b"spawn"):
            self._spawn(self._jobs.idle_channels.pop(fd), message, fds)
        elif not message:
            self._poll.unregister(fd)
            self._jobs.idle_channels.pop(fd).close()

    def _take_request(self) -> bool:
        verb, fds = wire.receive(self._control)
        if not verb:
            return False
        channel = wire.adopt_into(self._spare, fds[0])
        if verb.startswith(b"spawn"):
            self._poll.register(channel.fileno(), select.POLLIN)
            self._spawn(channel, verb, fds[1:])
        else:
            self._answer(channel, verb, fds[1:])
        self._spare = wire.spare()  # now, while nobody is waiting for it
        return True

    def _spawn(self, channel: _socket.socket, packet: bytes, fds: list[int]) -> None:
        inline = packet.removeprefix(b"spawn")
        request = marshal.loads(inline) if inline else wire.unpack(fds.pop())
        self._jobs.start(channel, request, fds)  # type: ignore[arg-type, unused-ignore]
        for fd in fds:
            posix.close(fd)
        self._jobs.prepare_tag()

    def _answer(self, channel: _socket.socket, verb: bytes, fds: list[int]) -> None:
        try:
            answer, made = self._perform(verb, fds)
        except OSError as error:
            wire.send(channel, b"%d" % (error.errno or 0))
        else:
            wire.send(channel, b"done" + answer, made)
            for fd in made:
                posix.close(fd)
        channel.close()

    def _perform(self, request: bytes, fds: list[int]) -> tuple[bytes, list[int]]:
        """Returns words and descriptors for the host."""
        verb, _, rest = request.partition(b" ")
        pauses = self._jobs.pauses
        if verb == b"socket":
            return b"", [_socket.socket(*map(int, rest.split())).detach()]
        if verb == b"terminal":
            return b"", list(posix.openpty())
        if verb == b"usage":
            readings = [each for each in meter.take() if each.threads]
            files = sum(meter.mounted_use(folder)[0] for folder in marshal.loads(rest))
            memory = meter.memory_in([each.shares() for each in readings], files)
            return b" %d %d" % (len(readings), memory), []
        if verb == b"children":
            posix.waitid(posix.P_ALL, 0, posix.WEXITED | posix.WNOHANG | posix.WNOWAIT)
        elif verb == b"limit":
            self._jobs.limits = LimitMonitor(marshal.loads(rest), fds, self._oom_score, pauses)
        elif verb == b"disks":
            if self._jobs.limits:
                self._jobs.limits.reserve.add(marshal.loads(rest))
        elif verb == b"terminate":
            everyone = [pid for pid, _ in tree.descendants()]
            for number in (tree.SIGTERM, tree.SIGCONT):
                tree.signal_each(everyone, number)
        elif verb == b"pause":
            self._hosts_pauses += 1
            pauses.hold(self)
        elif verb == b"resume":
            self._hosts_pauses -= 1
            if not self._hosts_pauses:
                pauses.release(self)
        else:
            raise OSError(errno.ENOSYS, "no such request")
        return b"", []
