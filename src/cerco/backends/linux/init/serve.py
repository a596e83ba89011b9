"""The init's loop. Each request brings a socket of its own, on which the answers go back."""

import _socket
import marshal
import posix
import select

from cerco.backends.linux.init import kernel, spawn, tree, wire

SIGCHLD = 17


class Job:
    def __init__(self, pid: int, tag: int, channel: _socket.socket) -> None:
        self.pid, self.tag, self.channel = pid, tag, channel


class Server:
    def __init__(self, control: _socket.socket, host: int | None, terminal: int | None) -> None:
        self._control, self._host, self._terminal = control, host, terminal
        self._child_signals = kernel.signalfd(SIGCHLD)
        self._by_pid: dict[int, Job] = {}
        self._by_fd: dict[int, Job] = {}
        self._next_tag = tree.FIRST_TAG
        tree.set_tag(self._next_tag)
        self._paused: list[int] = []
        self._pauses = 0
        self._poll = select.poll()
        for fd in (control.fileno(), self._child_signals, host):
            if fd is not None:
                self._poll.register(fd, select.POLLIN)

    def serve(self) -> None:
        """Returns when the host closes the socket, or dies."""
        while True:
            ready = [fd for fd, _ in self._poll.poll()]
            if self._host in ready:
                return
            # Requests come last: they open descriptors, which could reuse a number in `ready`.
            for fd in ready:
                if fd in self._by_fd:
                    self._obey(self._by_fd[fd])
            if self._child_signals in ready:
                posix.read(self._child_signals, 4096)
                self._reap()
            if self._control.fileno() in ready and not self._take_request():
                return

    def _take_request(self) -> bool:
        verb, fds = wire.receive(self._control)
        if not verb:
            return False
        channel = wire.adopt(fds[0])
        if verb.startswith(b"spawn"):
            inline = verb.removeprefix(b"spawn")
            self._spawn(
                channel, marshal.loads(inline) if inline else wire.unpack(fds.pop()), fds[1:]
            )
            for fd in fds[1:]:
                posix.close(fd)
            tree.set_tag(self._next_tag)  # now, while nobody is waiting for it
            return True
        try:
            made = self._perform(*verb.split())
        except OSError as error:
            wire.send(channel, b"%d" % (error.errno or 0))
        else:
            wire.send(channel, b"done", made)
            for fd in made:
                posix.close(fd)
        channel.close()
        return True

    def _perform(self, verb: bytes, *arguments: bytes) -> list[int]:
        """Returns descriptors for the host."""
        if verb == b"socket":
            return [_socket.socket(*map(int, arguments)).detach()]
        if verb == b"children":
            posix.waitid(posix.P_ALL, 0, posix.WEXITED | posix.WNOHANG | posix.WNOWAIT)
        elif verb == b"pause":
            self._pauses += 1
            self._paused += tree.pause()
        else:
            self._pauses -= 1
            if not self._pauses:
                tree.resume(self._paused)
                self._paused = []
        return []

    def _spawn(self, channel: _socket.socket, request: object, fds: list[int]) -> None:
        argv: list[bytes]
        env: dict[bytes, bytes]
        cwd: bytes
        on_terminal: list[bool]
        foreground: bool
        wants_pid: bool
        argv, env, cwd, on_terminal, foreground, wants_pid = request  # type: ignore[misc]
        given = iter(fds)
        stdio = [
            (self._terminal or 0) if is_terminal else next(given) for is_terminal in on_terminal
        ]
        tag, self._next_tag = self._next_tag, self._next_tag + 1
        try:
            posix.chdir(cwd)
            if self._terminal is None:
                pid = spawn.spawn(argv, env, stdio)
            else:
                owned = self._terminal if foreground else None
                pid = spawn.spawn_on_terminal(argv, env, stdio, owned)
        except spawn.NotStartedError as error:
            _write_if_open(stdio[2], error.message)
            wire.send(channel, b"exited %d 1" % error.status)
        except OSError as error:
            wire.send(channel, b"failed %d" % (error.errno or 0))
        else:
            self._by_pid[pid] = self._by_fd[channel.fileno()] = Job(pid, tag, channel)
            self._poll.register(channel.fileno(), select.POLLIN)
            if wants_pid:
                send_with_pidfd(channel, b"started", pid, [])
            return
        channel.close()

    def _obey(self, job: Job) -> None:
        verb, _, number = wire.receive(job.channel)[0].partition(b" ")
        if verb == b"signal":
            tree.signal_each([job.pid], int(number))
        elif verb == b"group":
            tree.signal_each([self._group_of(job)], int(number))
        elif verb == b"foreground":
            try:
                posix.tcsetpgrp(self._terminal or 0, posix.getpgid(job.pid))
            except OSError:
                return
        else:
            leaders = {pid: each.tag for pid, each in self._by_pid.items()}
            tree.end_command(job.tag, range(tree.FIRST_TAG, self._next_tag), leaders)
            if not verb:
                self._stop_listening(job)

    @staticmethod
    def _group_of(job: Job) -> int:
        """Its process group, as `kill` names one; or just the process, if it leads none."""
        return -job.pid if posix.getpgid(job.pid) == job.pid else job.pid

    def _stop_listening(self, job: Job) -> None:
        if self._by_fd.pop(job.channel.fileno(), None):
            self._poll.unregister(job.channel.fileno())

    def _reap(self) -> None:
        ended, others_remain = [], True
        options = posix.WNOHANG | (0 if self._terminal is None else posix.WUNTRACED)
        try:
            while (found := posix.waitpid(-1, options))[0]:
                pid, status = found
                if pid not in self._by_pid:
                    continue
                if not posix.WIFSTOPPED(status):
                    ended.append((self._by_pid.pop(pid), status))
                elif pid not in self._paused:
                    wire.send(self._by_pid[pid].channel, b"stopped %d" % posix.WSTOPSIG(status))
        except ChildProcessError:
            others_remain = False
        for job, status in ended:
            code = posix.waitstatus_to_exitcode(status)
            wire.send(job.channel, b"exited %d %d" % (code, others_remain))
            self._stop_listening(job)
            job.channel.close()


def send_with_pidfd(channel: _socket.socket, message: bytes, pid: int, fds: list[int]) -> None:
    """A PID means something else on the host; a pidfd does not."""
    try:
        own = [posix.pidfd_open(pid)]
    except (OSError, AttributeError):
        own = []
    wire.send(channel, message, fds + own)
    for fd in own:
        posix.close(fd)


def _write_if_open(fd: int, data: bytes) -> None:
    try:
        posix.write(fd, data)
    except OSError:
        return
