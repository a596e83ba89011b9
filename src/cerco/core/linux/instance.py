"""The host's side of one running Linux sandbox, under either backend.

`LinuxInstance.set_up` is the host's half of confinement, and `init/confine.py` is the init's.
"""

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
from collections.abc import Callable, Iterator, Sequence

from cerco.core.backend import Instance, LaunchOptions, OwnTerminal, ResourceUsage, SpawnRequest
from cerco.core.denials import Denial
from cerco.core.git.gitconfig import as_variables
from cerco.core.host.disk import Disk
from cerco.core.host.files import Descriptor
from cerco.core.host.light_typing import TYPE_CHECKING, NamedTuple
from cerco.core.host.text import printable
from cerco.core.host.waiting import is_ready
from cerco.core.linux import bundle, mount_steps, request_pipe, run_files, seccomp
from cerco.core.linux.command import LinuxCommand, for_init, pid_of
from cerco.core.linux.init import kernel, wire
from cerco.core.linux.ruleset import LandlockRules, build_ruleset, rights_for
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
    from cerco.core.linux.init.confine import Confinement
    from cerco.core.linux.limiter import Limiter
    from cerco.core.linux.listener import SeccompListener
    from cerco.core.linux.replaced import ReplacedSources
    from cerco.core.linux.supervisor import CallHandler, Supervisor
    from cerco.core.linux.terminals import SpareTerminals

_START_SECONDS = 60
_ANSWER_SECONDS = 5
_SIGKILL = 9
_QUICK_MARSHAL = 2  # the last version that does not look for shared objects
_NULL_DEVICE = os.makedev(1, 3)
_SIOCGSKNS = 0x894C  # linux/sockios.h


class Restrictions(NamedTuple):
    """What the init applies to itself, and the kernel then enforces on every command."""

    landlock: LandlockRules
    refusals: tuple[seccomp.SyscallRule, ...]
    is_writable: Callable[[str], bool]  # whether these restrictions let a command write a path
    mounts: Sequence[mount_steps.Step] = ()
    capabilities: tuple[int, ...] = ()  # those that the init keeps, and so may commands


class HostServices(NamedTuple):
    """What the host does for a running sandbox, beyond what the kernel enforces."""

    guard: Perimeter | Storage  # what the guard watches, or a disposable sandbox's stand-in for it
    limiter: Limiter | None  # None if the policy sets no limit
    replaced: ReplacedSources | None = None  # for the mounts whose files the host may replace
    handlers: Sequence[CallHandler] = ()  # for the supervisor, besides the guard's own
    decoys: tuple[int, ...] = ()  # the socket families for which the observer hands out decoys
    emulation: Emulation | None = None  # the calls that the host performs, for want of namespaces


class LinuxInstance(Instance):
    """A sandbox whose init has just been started, and waits for `set_up`.

    Under the landlock backend it has a `tmpdir`, which becomes its TMPDIR. Without one, the init
    runs under bubblewrap.
    """

    def __init__(
        self,
        perimeter: Perimeter,
        run: str,
        init: bundle.Helper,
        options: LaunchOptions,
        *,
        terminal: bool,
        tmpdir: str = "",
    ) -> None:
        self.files_on_host: str = run_setup.host_folder(perimeter, run)
        self.files_folder = self.files_on_host if tmpdir else run_files.INSIDE
        self.env = environment(perimeter, run, tmpdir, self.files_folder)
        self.stores_left_out: list[str] = []  # the stores that the kernel gave no overlay
        self.at_close: list[Callable[[], None]] = []  # to call once every process has ended
        self.spare_terminals: SpareTerminals | None = None  # where the init can open none
        self._view: MountView | None = None
        self._stores: list[int] = []  # the contexts of their overlays, until the view has them
        self._listener: SeccompListener | None = None
        self._supervisor: Supervisor | None = None
        self._inbox: request_pipe.RequestPipe | None = None
        self._perimeter, self._run, self._tmpdir = perimeter, run, tmpdir
        self._options, self._wants_terminal = options, terminal
        self._guard: Guard | Storage | None = None
        self._init_pidfd: int | None = None
        self._null: int | None = None  # the sandbox's own /dev/null, if root has started it
        self._idle_channels: list[_socket.socket] = []  # left by commands, for the next ones
        self._end_reason: str | None = None
        self._closing = allocate_lock()
        self._is_closed = self._leaves_only_journal = False
        self._pid, self._control, self._log = init.pid, init.channel, init.log

    def set_up(self, restrictions: Restrictions, services: HostServices, disk: Disk) -> None:
        """The host's half of confinement, in order. Returns once the init is confined.

        The init works on another core, so each of its tasks is sent as early as it can be. Modules
        are imported only where they are needed for the same reason.
        """
        with self.closing_on_failure():
            # 1. The mounts take the init longest, so they go first.
            if restrictions.mounts:
                with Descriptor(wire.pack(list(restrictions.mounts))) as steps:
                    wire.send(self._control, b"mount", [steps])

            # 2. Make the guard, and whatever answers the calls that seccomp sends to the host.
            self._guard = guard = self._new_guard(services, restrictions.is_writable, disk)
            self._supervisor = self._new_supervisor(guard.replacer, *services.handlers)
            self._listener = self._new_listener(services, restrictions.is_writable)

            # 3. Send the Landlock ruleset and the seccomp filters, which the init applies.
            self._send_restrictions(restrictions, disk, guard.alive_fd)

            # 4. Meanwhile, record the protected files, listen for requests, and plan the limits.
            self._prepare_workspace(services.replaced, disk)
            self._inbox = request_pipe.RequestPipe(self.files_on_host, self._pass_on_request)
            limiter = services.limiter or self._default_limiter()
            limit_request = limiter.ready_request(self._tmpdir)

            # 5. Wait until the init is confined, and take the descriptors that it then sends.
            if restrictions.mounts:
                self._await_mounts(restrictions.mounts)
            has_listener = self._await_ready(has_mounts=bool(restrictions.mounts))

            # 6. Start watching the protected files.
            if self._view:
                for handler in services.handlers:
                    handler.use_root(self._view.root)
            self._start_guard(guard, has_listener=has_listener)

            # 7. Apply the limits. Only a cgroup makes the start wait for the init's answer.
            if limit_request:
                self._request(limit_request, []).close()
                self._leaves_only_journal = bool(self._view)
            else:
                guard.remove_at_end(limiter.folders(self._run))
                limiter.apply(self._init_pid(), self._run, self._tmpdir, self.ask)
                self.coverage = limiter.coverage()

    @contextlib.contextmanager
    def closing_on_failure(self) -> Iterator[None]:
        """For each part of a start, so that an error leaves neither the init nor files behind."""
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                reason = printable(str(error))
                raise SandboxError(f"the sandbox could not start: {reason}") from None
            raise

    def _new_guard(
        self, services: HostServices, is_writable: Callable[[str], bool], disk: Disk
    ) -> Guard | Storage:
        from cerco.core.linux.guard.guard import Guard

        if isinstance(services.guard, Perimeter):
            return Guard(services.guard, disk, self._run, self._tmpdir, is_writable)
        return services.guard

    def _new_supervisor(self, *handlers: CallHandler | None) -> Supervisor | None:
        if not any(handlers):
            return None
        from cerco.core.linux.supervisor import Supervisor

        return Supervisor([each for each in handlers if each], self._kill)

    def _new_listener(
        self, services: HostServices, is_writable: Callable[[str], bool]
    ) -> SeccompListener | None:
        if self._options.observation is None:
            return None
        from cerco.core.linux.listener import SeccompListener

        own_folders = [self.files_folder]
        if self._tmpdir:
            own_folders += run_files.private_folders_on_host(self._perimeter, self._tmpdir)
        return SeccompListener(
            self._options.observation,
            self._perimeter,
            has_mounts=not self._tmpdir,
            decoys=services.decoys,
            own_folders=own_folders,
            is_writable=is_writable,
            on_failure=self._kill,
            supervisor=self._supervisor,
            emulation=services.emulation,
        )

    def _send_restrictions(self, restrictions: Restrictions, disk: Disk, alive: int) -> None:
        landlock = restrictions.landlock
        confinement: Confinement = (
            [(path, rights_for(right, landlock.abi)) for path, right in landlock.grants_inside],
            seccomp.compile_filter(restrictions.refusals),
            self._filter_for_listener(),
            self._listener.compile_fallback() if self._listener else b"",
            rights_for("device", landlock.abi) if self._wants_terminal else None,
            restrictions.capabilities,
        )
        fds = {"alive": os.dup(alive)}
        try:
            if landlock.abi:
                fds["ruleset"] = build_ruleset(landlock, disk)
            # A forked copy of this process would keep the socket open after its death.
            with contextlib.suppress(OSError):
                fds["host"] = kernel.pidfd_open(os.getpid())
            with Descriptor(wire.pack((list(fds), confinement, self._tmpdir))) as packed:
                wire.send(self._control, b"setup", [packed, *fds.values()])
        finally:
            for fd in fds.values():
                os.close(fd)

    def _filter_for_listener(self) -> bytes:
        if self._listener:
            return self._listener.compile_filter()
        rules = self._supervisor.rules if self._supervisor else ()
        return seccomp.compile_filter(rules, notify=True) if rules else b""

    def _prepare_workspace(self, replaced: ReplacedSources | None, disk: Disk) -> None:
        """A disposable sandbox needs none of this, since it changes no file of the host's."""
        from cerco.core.linux.guard.guard import Guard

        if isinstance(self._guard, Guard):
            from cerco.core.linux import hard_links

            self._guard.replaced = replaced
            self._guard.take_first_look(disk)
            hard_links.copy_linked_packages(self._perimeter, self._guard.folders)
            hard_links.copy_linked_objects(self._perimeter, self._guard.git_folders)

    def _default_limiter(self) -> Limiter:
        from cerco.core.linux.limiter import Limiter

        return Limiter(self._perimeter, has_mounts=not self._tmpdir)

    def _await_mounts(self, steps: Sequence[mount_steps.Step]) -> None:
        """No command has run yet, so the init's words can be trusted."""
        message, fds = self._receive(self._control, _START_SECONDS)
        if message == b"mount":  # the init lacks the capability, and leaves the mounts to the host
            with Descriptor(fds[0]) as namespace:
                self.stores_left_out = mount_steps.perform(steps, namespace, self._stores)
            wire.send(self._control, b"mounted")
        elif message:
            self._stores += fds
            self.stores_left_out = mount_steps.read_outcome(message)
        else:
            self._control.shutdown(_socket.SHUT_RDWR)  # it has ended, or must not go on

    def _await_ready(self, *, has_mounts: bool) -> bool:
        """Returns whether the init has got a seccomp listener.

        It sends those of these that it has: its root, its mount namespace, its terminal's master,
        its listener and its pidfd.
        """
        from cerco.core.linux.guard.mounted import MountView

        message, fds = self._receive(self._control, _START_SECONDS)
        wants_listener = bool(self._listener or self._supervisor)
        expected = (2 if has_mounts else 0) + self._wants_terminal + wants_listener
        if message != b"ready" or len(fds) < expected:
            raise self._not_started()
        self._init_pidfd = fds.pop() if len(fds) > expected else None
        # An init that could get no listener sends a pipe in its place.
        has_listener = wants_listener and not stat.S_ISFIFO(os.fstat(fds[-1]).st_mode)
        if self._listener:
            self._listener.start(fds.pop(), fds[0] if has_mounts else None)
            self.is_observed = has_listener
        elif self._supervisor:
            self._supervisor.start(fds.pop())
        self.terminal = fds.pop() if self._wants_terminal else None
        if has_mounts:
            self._view = MountView(fds[0], fds[1], self._stores)
            if os.geteuid() == 0:
                self._null = os.open("dev/null", os.O_RDWR, dir_fd=self._view.root)
        return has_listener

    def _not_started(self) -> BackendError | SandboxError:
        words = printable(bundle.last_error_line(self._log))
        if self._listener and os.strerror(errno.EBUSY) in words:
            return BackendError(
                "something is already watching this process's system calls, and the kernel "
                "allows one observer. Use the enforce mode here, without --ask."
            )
        return SandboxError(f"the sandbox could not start: {words}. Run `cerco doctor`.")

    def _start_guard(self, guard: Guard | Storage, *, has_listener: bool) -> None:
        from cerco.core.linux.guard.guard import Guard

        guard.start(self, self._view, self._options.on_held)
        if self._supervisor and self.is_observed:
            guard.follow_calls(self._supervisor.calls, self._init_pid())
        elif guard.replacer and not has_listener and isinstance(guard, Guard):
            # With no listener, each git command waits for the guard at a pipe in its config.
            config = guard.open_gate(self.files_on_host, self.files_folder)
            self.env |= as_variables(self.env, {"include.path": config})

    def _init_pid(self) -> int | None:
        return None if self._init_pidfd is None else pid_of(self._init_pidfd)

    def remount(
        self,
        steps: Sequence[mount_steps.Step],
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
                reason = mount_steps.as_clause(error)
                self._kill(f"the sandbox was stopped, because its files could not change: {reason}")
                raise
        from cerco.core.linux.limiter import request_for_grants

        self.ask(request_for_grants(enforced))
        if self._listener:
            self._listener.follow(policy, enforced, is_writable)

    def _pass_on_request(self, line: bytes) -> None:
        """The line may be from `cerco why`, which asks about what has only just failed."""
        if self._listener:
            self._listener.settle()
        self._options.on_request(line)

    def spawn(self, request: SpawnRequest) -> LinuxCommand:
        assert self._guard is not None
        guard, listener = self._guard, self._listener
        if listener:
            listener.note_command(request.argv[0], request.env.get(b"PATH") or b"", request.cwd)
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
        details = for_init(request)
        fds = [fd for fd in (*request.stdio, request.terminal) if fd is not None]
        if self._null is not None:  # through the host's /dev/null, root could change that file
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
        if self.spare_terminals:
            return self.spare_terminals.take()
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
        """Make a request of the init. Returns the descriptors that come with the answer."""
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
        if init := self._init_pid():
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
            if self.spare_terminals:
                self.spare_terminals.close()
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
            os.kill(self._init_pid() or self._pid, _SIGKILL)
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
