"""The commands that the init has started: signalling, measuring and reaping them."""

import _socket
import errno
import posix
import resource  # noqa: F401 (`wait4` would import it later, from the sandbox's own root)
import select
import sys
import time

from cerco.core.linux.init import kernel, leader, limits, meter, spawn, tree, wire

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_PEEK = posix.WEXITED | posix.WNOHANG | posix.WNOWAIT
_FIRST_SAMPLE = 0.05
# Of the time, sampling may take this part: more where a limit depends on it.
_SAMPLING_SHARE, _POLLING_SHARE = 0.005, 0.1

# Its arguments, variables and folder; for each stream, whether it is the terminal; whether it runs
# in the foreground; whether the host wants its PID; and its account.
Request = tuple[list[bytes], dict[bytes, bytes], bytes, list[bool], bool, bool, bytes]


class RunningCommand:
    def __init__(self, tag: int, channel: _socket.socket, hits: dict[int, int]) -> None:
        self.tag, self.channel, self.hits_before = tag, channel, hits
        self.pid = self.peak = 0
        self.seconds = 0.0
        self.is_alone = True
        self.link: _socket.socket | None = None  # to its leader, if it has its own terminal


class RunningCommands:
    def __init__(self, poll: select.poll, terminal: int | None, has_accounts: bool) -> None:  # type: ignore[name-defined, unused-ignore]
        self._poll, self._terminal, self._has_accounts = poll, terminal, has_accounts
        self._by_pid: dict[int, RunningCommand] = {}
        self.by_fd: dict[int, RunningCommand] = {}
        self.idle_channels: dict[int, _socket.socket] = {}  # by descriptor; they are polled too
        self.pauses = tree.PausedProcesses()
        self.limits: limits.LimitMonitor | None = None
        # Not a timeout on `poll`, which would arm a timer twice for each command.
        self.timer, self._is_sampling = kernel.timerfd(), False
        self._next_tag = tree.FIRST_TAG
        self.prepare_tag()

    def prepare_tag(self) -> None:
        tree.set_tag(self._next_tag)

    def start(self, channel: _socket.socket, request: Request, fds: list[int]) -> None:
        """A descriptor beyond those for its streams is the command's own terminal."""
        argv, env, cwd, on_terminal, foreground, wants_pid, account = request
        own = fds[-1] if len(fds) > on_terminal.count(False) else None
        given, terminal = iter(fds), own or self._terminal or 0
        stdio = [terminal if is_terminal else next(given) for is_terminal in on_terminal]
        job = RunningCommand(self._next_tag, channel, self.limits.hits() if self.limits else {})
        self._next_tag += 1
        try:
            kernel.chdir_unwatched(cwd)
            command = (argv, env, stdio, account if self._has_accounts else None)
            self._spawn(job, command, own, foreground)
        except spawn.NotStartedError as error:
            _write_if_open(stdio[2], error.message)
            hit = limits.PROCESSES if self.limits and error.error == errno.EAGAIN else 0
            wire.send(channel, b"exited %d 1 0 0 %d" % (error.status, hit))
        except OSError as error:
            wire.send(channel, b"failed %d" % (error.errno or 0))
        else:
            self._adopt(job, wants_pid)
            return
        self.idle_channels[channel.fileno()] = channel

    def _spawn(
        self, job: RunningCommand, command: spawn.Command, own: int | None, foreground: bool
    ) -> None:
        argv = command[0]
        try:
            if self.limits:
                self.limits.offer_next_child(True)
            if argv[0] == spawn.SCRIPT:
                job.pid = spawn.run_script(command)
            elif own is not None:
                job.pid, job.link = leader.start(command, own, foreground, job.channel)
            elif self._terminal is None:
                job.pid = spawn.spawn(command)
            else:
                job.pid = spawn.spawn_by_fork(command, self._terminal if foreground else None)
        except OSError as error:
            raise spawn.NotStartedError(argv, error.errno or 0) from None
        finally:
            if self.limits:
                self.limits.offer_next_child(False)

    def _adopt(self, job: RunningCommand, wants_pid: bool) -> None:
        for other in self._by_pid.values():
            job.is_alone = other.is_alone = False
        self._by_pid[job.pid] = self.by_fd[job.channel.fileno()] = job
        if not self._is_sampling:
            self._is_sampling = True
            kernel.set_timer(self.timer, self.limits.first_wait if self.limits else _FIRST_SAMPLE)
        if wants_pid:
            send_with_pidfd(job.channel, b"started", job.pid, [])

    def obey(self, job: RunningCommand) -> None:
        message = wire.receive(job.channel)[0]
        if message == b"resume":
            self.pauses.release(job)
        elif message in (b"", b"kill", b"pause"):
            leaders = {pid: each.tag for pid, each in self._by_pid.items()}
            whose = (job.tag, range(tree.FIRST_TAG, self._next_tag), leaders)
            if message == b"pause":
                self.pauses.hold(job, *whose)
            else:
                tree.end_command(*whose)
            if not message:
                del self.by_fd[job.channel.fileno()]
                self._poll.unregister(job.channel.fileno())
        elif job.link is None:
            tree.carry_out_order(message, job.pid, self._terminal)
        else:
            _send_if_room(job.link, message)

    def sample(self) -> None:
        """The kernel keeps only each process's peak, so a command's sum has to be sampled."""
        began, readings = time.process_time(), meter.take()
        sums = dict.fromkeys([each.top for each in readings], 0)
        for each in readings:
            sums[each.top] += each.private
        totals: dict[RunningCommand | None, int] = {}
        for top, size in sums.items():
            owner = self._owner_of(top)
            totals[owner] = totals.get(owner, 0) + size
        for job in self._by_pid.values():
            job.peak = max(job.peak, totals.get(job, 0))
        due = []  # the least wait for the next sample, and the part of the time that it may take
        if self._by_pid:
            due.append((_FIRST_SAMPLE, _SAMPLING_SHARE))
        if self.limits and self.limits.needs_looking:
            wait = self.limits.look(readings)
            due += [(wait, _POLLING_SHARE)] if readings else []
        self._is_sampling, cost = bool(self._by_pid), time.process_time() - began
        if due:
            wait = min(max(least, min(1, cost / share)) for least, share in due)
            kernel.set_timer(self.timer, wait)

    def _owner_of(self, child: int) -> RunningCommand | None:
        if child in self._by_pid:
            return self._by_pid[child]
        tag = tree.tag_of(child)
        return next((job for job in self._by_pid.values() if job.tag == tag), None)

    def reap(self) -> None:
        ended: list[tuple[RunningCommand, int]] = []
        others_remain = True
        options = _PEEK if self._terminal is None else _PEEK | posix.WSTOPPED
        try:
            if len(self._by_pid) == 1 and self._terminal is None:  # then it is probably that one
                ((pid, job),) = self._by_pid.items()
                ended += self._collect(pid, job, posix.WNOHANG)
            # A look first: once an orphan is reaped, nothing says whose it was.
            while found := posix.waitid(posix.P_ALL, 0, options):
                owner = self._owner_of(found.si_pid)
                ended += self._collect(found.si_pid, owner, posix.WNOHANG | posix.WUNTRACED)
        except ChildProcessError:
            others_remain = False
        for job, status in ended:
            self._report(job, posix.waitstatus_to_exitcode(status), others_remain)

    def _collect(
        self, child: int, job: RunningCommand | None, options: int
    ) -> list[tuple[RunningCommand, int]]:
        """Count a child's use toward its job. Returns the job and its status if that has ended."""
        pid, status, usage = posix.wait4(child, options)
        if job is None or not pid:
            return []
        if posix.WIFSTOPPED(status):
            if pid == job.pid and pid not in self.pauses:
                wire.send(job.channel, b"stopped %d" % posix.WSTOPSIG(status))
            return []
        job.seconds += usage.ru_utime + usage.ru_stime
        job.peak = max(job.peak, usage.ru_maxrss << 10)
        return [(job, status)] if pid == job.pid else []

    def _report(self, job: RunningCommand, status: int, others_remain: bool) -> None:
        status = status if job.link is None else leader.status_from(job.link, status)
        hit = 0
        if self.limits:
            hit = self.limits.blame(job.hits_before, status, job.is_alone)
        numbers = (status, others_remain, job.seconds * 1e6, job.peak, hit)
        wire.send(job.channel, b"exited %d %d %d %d %d" % numbers)
        del self._by_pid[job.pid]
        self.pauses.release(job)
        if self.by_fd.pop(fd := job.channel.fileno(), None):
            self.idle_channels[fd] = job.channel
        else:
            job.channel.close()  # as the host has


def send_with_pidfd(channel: _socket.socket, message: bytes, pid: int, fds: list[int]) -> None:
    """A PID means something else on the host; a pidfd does not."""
    try:
        own = [kernel.pidfd_open(pid)]
    except OSError:
        own = []
    wire.send(channel, message, fds + own)
    for fd in own:
        posix.close(fd)


def _send_if_room(link: _socket.socket, message: bytes) -> None:
    try:
        wire.send(link, message)
    except BlockingIOError:
        return  # a command has stopped its leader


def _write_if_open(fd: int, data: bytes) -> None:
    try:
        posix.write(fd, data)
    except OSError:
        return
