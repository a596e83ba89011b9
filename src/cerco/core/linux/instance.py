"""The host's side of one running Linux sandbox, under either backend."""

from __future__ import annotations

import _socket
import contextlib
import errno
import fcntl
import marshal
import os
import stat
import sys
from _thread import allocate_lock
from collections.abc import Callable, Sequence

from cerco.core.backend import Instance, LaunchOptions, OwnTerminal, ResourceUsage, SpawnRequest
from cerco.core.denials import Denial
from cerco.core.git.gitconfig import as_variables
from cerco.core.host.disk import Disk
from cerco.core.host.files import Descriptor
from cerco.core.host.light_typing import TYPE_CHECKING, NamedTuple
from cerco.core.host.text import printable
from cerco.core.host.waiting import is_ready
from cerco.core.linux import bundle, mounter, request_pipe, run_files, seccomp
from cerco.core.linux.command import LinuxCommand, pid_of
from cerco.core.linux.grants import LandlockGrant
from cerco.core.linux.init import kernel, wire
from cerco.core.linux.ruleset import PortRules, build_ruleset, rights_for
from cerco.core.policy.perimeter import Perimeter
from cerco.core.posix import run_setup
from cerco.core.posix.environment import environment
from cerco.errors import BackendError, SandboxError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


if TYPE_CHECKING:
    from cerco.core.linux.disposable.storage import Storage
    from cerco.core.linux.emulation.plan import Emulation
    from cerco.core.linux.guard.guard import Guard
    from cerco.core.linux.guard.mounted import MountView
    from cerco.core.linux.limiter import Limiter
    from cerco.core.linux.listener import SeccompListener
    from cerco.core.linux.overlay_calls import OverlayCalls
    from cerco.core.linux.replaced import ReplacedSources
    from cerco.core.linux.store_removal import StoreRemoval
    from cerco.core.linux.supervisor import Supervisor
    from cerco.core.linux.terminals import SpareTerminals

_START_SECONDS = 60
_ANSWER_SECONDS = 5
_SIGKILL = 9
_QUICK_MARSHAL = 2  # the last version that does not look for shared objects
_NULL_DEVICE = os.makedev(1, 3)
_SIOCGSKNS = 0x894C  # linux/sockios.h


class Setup(NamedTuple):
    abi: int  # 0 for no Landlock
    grants: Sequence[LandlockGrant]
    private_grants: Sequence[LandlockGrant]
    refusals: tuple[seccomp.SyscallRule, ...]
    terminal: bool
    extras: LaunchOptions
    is_writable: Callable[[str], bool]  # as the kernel sees it
    ports: PortRules | None = None  # the only TCP ports, where the network is the host's
    decoys: tuple[int, ...] = ()  # the socket families that only the observer answers for
    opens_abstract: bool = False  # the host's abstract sockets
    guard: Storage | None = None  # what a disposable sandbox has in the place of one
    capabilities: tuple[int, ...] = ()  # those that the init keeps, and so may commands
    limiter: Limiter | None = None  # if the policy sets a limit
    guarded: Perimeter | None = None  # if the guard is to watch less than the whole perimeter
    spare_terminals: SpareTerminals | None = None  # where the init can open none
    mounts: Sequence[mounter.Step] = ()
    overlay_calls: OverlayCalls | None = None  # for a workspace under review
    replaced: ReplacedSources | None = None  # for the mounts whose files the host may replace
    store_removal: StoreRemoval | None = None
    emulation: Emulation | None = None  # the calls that the host performs, for want of namespaces


class LinuxInstance(Instance):
    """Its init has just been started, and waits for `set_up`.

    Without a `tmpdir`, which becomes its TMPDIR, that init runs under bubblewrap.
    """

    def __init__(
        self, perimeter: Perimeter, run: str, init: bundle.Helper, *, tmpdir: str = ""
    ) -> None:
        self.files_on_host: str = run_setup.host_folder(perimeter, run)
        self.files_folder = self.files_on_host if tmpdir else run_files.INSIDE
        self.env = environment(perimeter, run, tmpdir, self.files_folder)
        self.stores_left_out: list[str] = []  # the stores that the kernel gave no overlay
        self.at_close: list[Callable[[], None]] = []  # to call once every process has ended
        self._view: MountView | None = None
        self._stores: list[int] = []  # the contexts of their overlays, until the view has them
        self._listener: SeccompListener | None = None
        self._supervisor: Supervisor | None = None
        self._spare_terminals: SpareTerminals | None = None
        self._inbox: request_pipe.RequestPipe | None = None
        self._perimeter, self._run, self._tmpdir = perimeter, run, tmpdir
        self._guard: Guard | Storage | None = None
        self._init_pidfd: int | None = None
        self._null: int | None = None
        self._idle_channels: list[_socket.socket] = []  # left by commands, for the next ones
        self._end_reason: str | None = None
        self._closing = allocate_lock()
        self._is_closed = self._leaves_only_journal = False
        self._pid, self._control, self._log = init.pid, init.channel, init.log

    def set_up(self, make_setup: Callable[[], Setup], disk: Disk) -> None:
        """Returns once the init is confined."""
        try:
            # Worked out and imported only now, while the init starts on another core.
            setup = make_setup()
            if setup.mounts:
                with Descriptor(wire.pack(list(setup.mounts))) as steps:
                    wire.send(self._control, b"mount", [steps])
            self._spare_terminals = setup.spare_terminals
            from cerco.core.linux.guard.guard import Guard
            from cerco.core.linux.guard.mounted import MountView

            self._guard = guard = setup.guard or Guard(
                setup.guarded or self._perimeter,
                disk,
                self._run,
                self._tmpdir,
                setup.is_writable,
            )
            wanted = (guard.replacer, setup.overlay_calls, setup.store_removal)
            if performers := [each for each in wanted if each]:
                from cerco.core.linux.supervisor import Supervisor

                self._supervisor = Supervisor(performers, self._kill)
            self._send_setup(setup, disk, guard.alive_fd)
            if isinstance(guard, Guard):
                from cerco.core.linux import hard_links

                guard.replaced = setup.replaced
                guard.take_first_look(disk)
                hard_links.copy_linked_packages(self._perimeter, guard.folders)
                hard_links.copy_linked_objects(self._perimeter, guard.git_folders)
            self._inbox = request_pipe.RequestPipe(
                self.files_on_host, lambda line: self._hear(setup, line)
            )
            from cerco.core.linux.limiter import Limiter

            limiter = setup.limiter or Limiter(self._perimeter, has_mounts=not self._tmpdir)
            limiting = limiter.ready_request(self._tmpdir)
            if setup.mounts:
                self._await_mounts(setup.mounts)
            message, fds = self._receive(self._control, _START_SECONDS)
            has_listener = bool(self._listener or self._supervisor)
            expected = (2 if setup.mounts else 0) + setup.terminal + has_listener
            if message != b"ready" or len(fds) < expected:
                words = printable(bundle.last_error_line(self._log))
                if self._listener and os.strerror(errno.EBUSY) in words:
                    raise BackendError(
                        "something is already watching this process's system calls, and the kernel "
                        "allows one observer. Use the enforce mode here, without --ask."
                    )
                raise SandboxError(f"the sandbox could not start: {words}. Run `cerco doctor`.")
            self._init_pidfd = fds.pop() if len(fds) > expected else None
            # An init that could get no listener sends a pipe in its place.
            is_listening = has_listener and not stat.S_ISFIFO(os.fstat(fds[-1]).st_mode)
            if self._listener:
                self._listener.start(fds.pop(), fds[0] if setup.mounts else None)
                self.is_observed = is_listening
            elif self._supervisor:
                self._supervisor.start(fds.pop())
            self.terminal = fds.pop() if setup.terminal else None
            self._view = MountView(fds[0], fds[1], self._stores) if setup.mounts else None
            if self._view and os.geteuid() == 0:
                self._null = os.open("dev/null", os.O_RDWR, dir_fd=self._view.root)
            if setup.overlay_calls and self._view:
                setup.overlay_calls.start(self._view.root, [self._perimeter.workspace])
            if setup.store_removal and self._view:
                setup.store_removal.root = self._view.root
            guard.start(self, self._view, setup.extras.on_held)
            if self._supervisor and self.is_observed:
                pid = None if self._init_pidfd is None else pid_of(self._init_pidfd)
                guard.follow_calls(self._supervisor.calls, pid)
            elif guard.replacer and not is_listening and isinstance(guard, Guard):
                config = guard.open_gate(self.files_on_host, self.files_folder)
                self.env |= as_variables(self.env, {"include.path": config})
            if limiting:
                self._request(limiting, []).close()
                self._leaves_only_journal = bool(self._view)
            else:
                guard.remove_at_end(limiter.folders(self._run))
                init = None if self._init_pidfd is None else pid_of(self._init_pidfd)
                limiter.apply(init, self._run, self._tmpdir, self.ask)
                self.coverage = limiter.coverage()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise SandboxError(
                    f"the sandbox could not start: {printable(str(error))}"
                ) from None
            raise

    def _await_mounts(self, steps: Sequence[mounter.Step]) -> None:
        """No command has run yet, so the init's words can be trusted."""
        message, fds = self._receive(self._control, _START_SECONDS)
        if message == b"mount":
            with Descriptor(fds[0]) as namespace:
                self.stores_left_out = mounter.perform(steps, namespace, self._stores)
            wire.send(self._control, b"mounted")
        elif message:
            self._stores += fds
            self.stores_left_out = mounter.read_outcome(message)
        else:
            self._control.shutdown(_socket.SHUT_RDWR)  # it has ended, or must not go on

    def _send_setup(self, setup: Setup, disk: Disk, alive: int) -> None:
        abi = setup.abi
        program = seccomp.compile_filter(setup.refusals, os.uname().machine)
        private = [(path, rights_for(right, abi)) for path, right in setup.private_grants]
        terminal = rights_for("device", abi) if setup.terminal else None
        listened = self._prepare_observer(setup)
        unlistened = self._listener.compile_fallback() if self._listener else b""
        fds = {"alive": os.dup(alive)}
        try:
            if abi:
                fds["ruleset"] = build_ruleset(
                    setup.grants, abi, disk, setup.ports, opens_abstract=setup.opens_abstract
                )
            # A forked copy of this process would keep the socket open after its death.
            if (pidfd := _own_pidfd()) is not None:
                fds["host"] = pidfd
            details = (
                list(fds),
                (private, program, listened, unlistened, terminal, setup.capabilities),
                self._tmpdir,
            )
            with Descriptor(wire.pack(details)) as packed:
                wire.send(self._control, b"setup", [packed, *fds.values()])
        finally:
            for fd in fds.values():
                os.close(fd)

    def _prepare_observer(self, setup: Setup) -> bytes:
        """Returns the filter for it and the supervisor, which must share the one listener."""
        if setup.extras.observation is None:
            rules = self._supervisor.rules if self._supervisor else ()
            return seccomp.compile_filter(rules, os.uname().machine, notify=True) if rules else b""
        from cerco.core.linux.listener import SeccompListener

        perimeter = self._perimeter
        home = perimeter.private_home(has_mounts=False)
        own = filter(None, (self._tmpdir, perimeter.private_cache, home)) if self._tmpdir else ()
        self._listener = SeccompListener(
            setup.extras.observation,
            self._perimeter,
            has_mounts=not self._tmpdir,
            decoys=setup.decoys,
            own_folders=(self.files_folder, *own),
            is_writable=setup.is_writable,
            on_failure=self._kill,
            supervisor=self._supervisor,
            emulation=setup.emulation,
        )
        return self._listener.compile_filter()

    def remount(
        self,
        steps: Sequence[mounter.Step],
        disk: Disk,
        *,
        policy: Perimeter,
        enforced: Perimeter,
        guarded: Perimeter,
        is_writable: Callable[[str], bool],
    ) -> None:
        """Give a paused sandbox other files. One that is left between two plans is ended."""
        from cerco.core.linux.guard.guard import Guard

        assert isinstance(self._guard, Guard) and self._view is not None
        with self._guard.changing_to(guarded, disk, is_writable):
            try:
                if steps:
                    self._view.change(steps)
            except BaseException as error:
                reason = mounter.as_clause(error)
                self._kill(f"the sandbox was stopped, because its files could not change: {reason}")
                raise
        from cerco.core.linux.limiter import request_for_grants

        self.ask(request_for_grants(enforced))
        if self._listener:
            self._listener.follow(policy, enforced, is_writable)

    def _hear(self, setup: Setup, line: bytes) -> None:
        """The line may be from `cerco why`, which asks about what has only just failed."""
        if self._listener:
            self._listener.settle()
        setup.extras.on_request(line)

    def spawn(self, request: SpawnRequest) -> LinuxCommand:
        assert self._guard is not None
        guard, listener = self._guard, self._listener
        if listener:
            listener.note_command(request.argv[0], request.env.get(b"PATH", b""), request.cwd)
        ticket = guard.command_begins()
        try:
            channel = self._request_spawn(request)
        except BaseException:
            guard.command_ends(ticket, others_remain=True)
            raise

        def at_end(others_remain: bool) -> Sequence[Denial]:
            if listener:
                listener.settle()
            return guard.command_ends(ticket, others_remain=others_remain)

        return LinuxCommand(channel, request.cwd, at_end, self._gone, self._keep_channel)

    def spawn_unguarded(self, request: SpawnRequest) -> LinuxCommand:
        """The caller must keep whatever untrusted work it does within a `guarded_period`."""
        return LinuxCommand(self._request_spawn(request), request.cwd, lambda _: (), self._gone)

    def guarded_period(self) -> Callable[[], Sequence[Denial]]:
        """Changes count as the sandbox's until the function that this returns is called."""
        assert self._guard is not None
        guard, ticket = self._guard, self._guard.command_begins()
        return lambda: guard.command_ends(ticket, others_remain=False)

    def _request_spawn(self, request: SpawnRequest) -> _socket.socket:
        argv, env, cwd, stdio, foreground, wants_pid, terminal, account = request
        details = (argv, env, cwd, [fd is None for fd in stdio], foreground, wants_pid, account)
        fds = [fd for fd in (*stdio, terminal) if fd is not None]
        if self._null is not None:  # the host's would lead back to its file; see `devices`
            fds = [self._null if os.fstat(fd).st_rdev == _NULL_DEVICE else fd for fd in fds]
        packet = b"spawn" + marshal.dumps(details, _QUICK_MARSHAL)  # type: ignore[arg-type, unused-ignore]
        if len(packet) <= wire.LONGEST_PACKET:
            return self._on_idle_channel(packet, fds) or self._request(packet, fds)
        with Descriptor(wire.pack(details)) as packed:
            return self._request(b"spawn", [*fds, packed])

    def _on_idle_channel(self, packet: bytes, fds: list[int]) -> _socket.socket | None:
        """A new channel for each command would add a twentieth to a short one."""
        try:
            channel = self._idle_channels.pop()
        except IndexError:
            return None
        is_sent = False
        try:
            is_sent = not self._end_reason and wire.send(channel, packet, fds)
        finally:
            if not is_sent:
                channel.close()
        return channel if is_sent else None

    def _keep_channel(self, channel: _socket.socket) -> None:
        self._idle_channels.append(channel)
        if self._is_closed or len(self._idle_channels) > 1:
            self._close_idle_channels(but=0 if self._is_closed else 1)

    def _close_idle_channels(self, *, but: int) -> None:
        with contextlib.suppress(IndexError):  # another thread was quicker
            while len(self._idle_channels) > but:
                self._idle_channels.pop().close()

    def pause(self) -> None:
        """Stop every process, and put right what they have done so far."""
        self.ask(b"pause")
        if self._guard:
            self._guard.settle()

    def resume(self) -> None:
        if self._guard:
            self._guard.settle()
        self.ask(b"resume")

    def why_ended(self) -> str | None:
        # The init sends nothing here after "ready", so only its end makes this readable.
        is_over = self._is_closed or is_ready(self._control.fileno(), 0)
        return self._end_reason or ("the sandbox was killed" if is_over else None)

    def is_empty(self) -> bool:
        """Whether no process but the init is left."""
        try:
            self.ask(b"children")
        except ChildProcessError:
            return True
        return False

    def make_socket(self, family: int, kind: int) -> int:
        fds = self.ask(b"socket %d %d" % (family, kind))
        if len(fds) != 1:
            raise self._gone()
        if not _is_in_other_network(fds[0]):
            os.close(fds[0])
            raise SandboxError("the sandbox shares the host's network. Run `cerco doctor`.")
        return fds[0]

    def open_terminal(self) -> OwnTerminal:
        if self._spare_terminals:
            return self._spare_terminals.take()
        fds = self.ask(b"terminal")
        if len(fds) != 2:
            raise self._gone()
        return OwnTerminal(fds[0], fds[1], lambda: os.close(fds[0]))

    def usage(self) -> ResourceUsage:
        folders = [] if self._tmpdir else run_files.memory_folders(self._perimeter)
        numbers = self._exchange(b"usage " + marshal.dumps(folders), [])[0]
        if len(numbers) != 2 or not all(map(bytes.isdigit, numbers)):
            raise self._gone()
        return ResourceUsage(*map(int, numbers))

    def terminate(self) -> None:
        self.ask(b"terminate")

    def ask(self, verb: bytes, fds: Sequence[int] = ()) -> list[int]:
        """The descriptors that come with the answer."""
        return self._exchange(verb, fds)[1]

    def _exchange(self, verb: bytes, given: Sequence[int]) -> tuple[list[bytes], list[int]]:
        channel = self._request(verb, given)
        try:
            answer, fds = self._receive(channel, _ANSWER_SECONDS)
        finally:
            channel.close()
        if answer.isdigit() and len(answer) < 4:
            raise OSError(int(answer), os.strerror(int(answer)))
        if (words := answer.split())[:1] != [b"done"]:
            raise self._gone()
        return words[1:], fds

    def end(self, reason: str) -> None:
        """End every process, without waiting. Commands then fail with `reason`."""
        self._end_reason = self._end_reason or reason
        try:
            self._control.shutdown(_socket.SHUT_RDWR)
        except OSError:
            return

    def _kill(self, reason: str) -> None:
        """The init may be waiting for an observer that has failed, and so never hear of the end."""
        self.end(reason)
        if self._init_pidfd is not None and (init := pid_of(self._init_pidfd)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(init, _SIGKILL)

    def close(self) -> Sequence[Denial]:
        with self._closing:
            if self._is_closed:
                return ()
            self._is_closed = True
            if self._guard:
                self._guard.stop_watching()
            self.end("the sandbox was closed")
            # The kernel takes a millisecond over the init's exit. If nothing else is alive, and no
            # folder or cgroup has to be vacated, the guard can finish meanwhile.
            is_vacant = self._leaves_only_journal and self._guard and not self._guard.is_busy
            if not is_vacant:
                self._await_exit()
            while self._stores and not self._view:
                os.close(self._stores.pop())
            self._control.close()
            self._close_idle_channels(but=0)
            if self._listener:
                self._listener.stop()
            if self._supervisor:
                self._supervisor.stop()
            if self._inbox:
                self._inbox.close()
            if self._spare_terminals:
                self._spare_terminals.close()
            try:
                return self._guard.finish() if self._guard else ()
            finally:
                if is_vacant:
                    self._await_exit()
                for fd in (self._log, self._init_pidfd, self.terminal, self._null):
                    if fd is not None:
                        os.close(fd)
                for release in self.at_close:
                    release()

    def _await_exit(self) -> None:
        if self._init_pidfd is not None and not is_ready(self._init_pidfd, _ANSWER_SECONDS):
            os.kill(pid_of(self._init_pidfd) or self._pid, _SIGKILL)
        bundle.reap(self._pid)

    def _request(self, verb: bytes, fds: Sequence[int]) -> _socket.socket:
        ours, theirs = wire.pair()
        try:
            if self._end_reason or not wire.send(self._control, verb, [theirs.fileno(), *fds]):
                raise self._gone()
        except BaseException:
            ours.close()
            raise
        finally:
            theirs.close()
        return ours

    @staticmethod
    def _receive(channel: _socket.socket, seconds: float) -> tuple[bytes, list[int]]:
        return wire.receive(channel) if is_ready(channel.fileno(), seconds) else (b"", [])

    def _gone(self) -> SandboxError:
        return SandboxError(f"{self._end_reason or 'the sandbox was killed'}. Start a new one.")


def _is_in_other_network(fd: int) -> bool:
    """The host binds this socket and sets routes through it, which must not change its own."""
    try:
        with Descriptor(fcntl.ioctl(fd, _SIOCGSKNS)) as namespace:
            return not os.path.samestat(os.fstat(namespace), os.stat("/proc/self/ns/net"))
    except OSError:
        return False


def _own_pidfd() -> int | None:
    try:
        return kernel.pidfd_open(os.getpid())
    except OSError:
        return None
