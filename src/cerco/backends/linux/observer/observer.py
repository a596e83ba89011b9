"""The thread that takes each notice, judges it, and lets the call go on."""

import contextlib
import errno
import os
import queue
import select
import socket
import sys
import threading
from collections.abc import Callable, Mapping, Sequence

from cerco.activity.denials import Denial
from cerco.backends.linux.guard.supervisor import Supervisor
from cerco.backends.linux.observer import sockets
from cerco.backends.linux.observer.calls import AT_REMOVEDIR, AT_SYMLINK_NOFOLLOW, Call
from cerco.backends.linux.observer.files import FileJudge
from cerco.backends.linux.observer.notices import (
    AT_FDCWD,
    Memory,
    Notices,
    absolute,
    is_init,
    program_of,
)
from cerco.backends.protocol import Attempt, Observation
from cerco.host.files import Descriptor
from cerco.policy.perimeter import Perimeter

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_SOCKET_KIND = 0xF
_NO_DATAGRAMS = Denial(
    *("network", "socket", "an unknown host", "network", True, 1, None),
    suggestion="--accept-weaker network, with which learn mode can name the host",
    reason="without network rules, landlock allows no datagram socket and so no DNS",
)
_NO_UNIX_SERVER = Denial(
    *("file", "create", "", "sockets", True, 1, None),
    suggestion="install bubblewrap",
    reason="before ABI 9, landlock allows no Unix socket to be made",
)
_MOST_DECOYS = 4096


class Observer:
    def __init__(
        self,
        observation: Observation,
        calls: Mapping[int, Call],
        files: FileJudge,
        *,
        has_own_network: bool,
        on_failure: Callable[[str], None],
        supervisor: Supervisor | None,
    ) -> None:
        self._supervisor = supervisor
        self._observation, self._calls, self._files = observation, calls, files
        self._has_own_network, self._on_failure = has_own_network, on_failure
        self._memory, self._ports = Memory(), sockets.ListeningPorts()
        self._decoys: dict[int, None] = {}
        self._threads: list[threading.Thread] = []
        # Meeting a connection may need the init, which may itself be waiting for the observer.
        self._connecting: queue.SimpleQueue[tuple[int, Attempt] | None] = queue.SimpleQueue()

    def start(self, listener: int) -> None:
        self._notices, self._stop = Notices(listener), os.eventfd(0, os.EFD_CLOEXEC)
        for work in (self._take_notices, self._meet_connections):
            thread = threading.Thread(target=self._run, args=(work,), name="cerco-observer")
            thread.daemon = True
            thread.start()
            self._threads.append(thread)

    def follow(
        self, policy: Perimeter, enforced: Perimeter, is_writable: Callable[[str], bool]
    ) -> None:
        """Judge by these from now on."""
        self._observation = self._observation._replace(policy=policy)
        self._files = self._files.following(policy, enforced, is_writable)

    def stop(self) -> None:
        """Call once every process has ended: without an observer, watched calls fail."""
        if self._threads:
            os.eventfd_write(self._stop, 1)
            self._connecting.put(None)
            for thread in self._threads:
                thread.join()
            os.close(self._stop)
            os.close(self._notices.fd)

    def note_command(self, name: str, search: Sequence[str], cwd: str) -> None:
        """The init looks a command up and starts it, and cannot be read while it does."""
        if not self._observation.watches_files:
            return
        paths = [name] if "/" in name else [os.path.join(folder, name) for folder in search]
        for path in (os.path.join(cwd, each) for each in paths):
            if os.path.isfile(path) and os.access(path, os.X_OK):
                with contextlib.suppress(OSError):
                    if denial := self._files.executed(os.getpid(), path):
                        self._observation.record(denial)
                return

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._on_failure(f"the sandbox was stopped, because its observer failed ({error!r})")

    def _take_notices(self) -> None:
        notices, poll = self._notices, select.poll()
        poll.register(notices.fd, select.POLLIN)
        poll.register(self._stop, select.POLLIN)
        is_pending = [(notices.fd, select.POLLIN)]
        while poll.poll() == is_pending:
            try:
                notice, pid, number, *arguments = notices.receive()
            except (FileNotFoundError, InterruptedError):
                continue
            if self._supervisor and self._supervisor.answer(
                notices, notice, pid, number, arguments
            ):
                continue
            if (call := self._calls.get(number)) is None:
                notices.let_continue(notice)
                continue
            if call.kind == "socket":
                self._give_decoy(notice, pid, *arguments[:2])
                continue
            try:
                outcome = self._look(call, pid, arguments)
            except (OSError, ValueError):
                outcome = 0  # the host would refuse it too, or the caller has gone
            if isinstance(outcome, Attempt):
                self._connecting.put((notice, outcome))
            else:
                notices.fail(notice, outcome) if outcome else notices.let_continue(notice)

    def _meet_connections(self) -> None:
        for notice, attempt in iter(self._connecting.get, None):
            with contextlib.suppress(OSError, ValueError):
                self._observation.on_connect(attempt)
            if attempt.inode in self._decoys:
                self._notices.fail(notice, errno.EPERM)
            else:
                self._notices.let_continue(notice)

    def _look(self, call: Call, pid: int, arguments: list[int]) -> Attempt | int:
        """Returns a TCP connection, or the error with which to answer a call on a decoy, or 0."""
        kind, files = call.kind, self._files
        if kind in ("connect", "sendto", "bind"):
            return self._look_at_address(call, pid, arguments)
        path = self._path(pid, arguments, call.path, call.folder)
        flags = 0 if call.flags is None else arguments[call.flags]
        if kind == "open":
            denial = files.opened(pid, path, flags)
        elif kind in ("stat", "attributes", "write"):
            follows = call.follows and not flags & AT_SYMLINK_NOFOLLOW
            denial = files.existing(pid, kind, path, follows=follows)
        elif kind == "open_how":
            denial = files.opened(
                pid, path, int.from_bytes(self._memory.read(pid, flags, 8), "little")
            )
        elif kind == "creat":
            denial = files.opened(pid, path, os.O_CREAT | os.O_WRONLY)
        elif kind == "exec":
            denial = files.executed(pid, path)
        elif kind in ("delete", "rmdir"):
            denial = files.removed(
                pid, path, as_folder=kind == "rmdir" or bool(flags & AT_REMOVEDIR)
            )
        elif kind == "link" and call.second:
            # A second name for a file outside is refused, as it could be written through.
            denial = (
                files.existing(pid, "write", path, follows=False) if os.path.lexists(path) else None
            )
            self._record(pid, files.named(pid, "create", self._path(pid, arguments, *call.second)))
        elif call.second:
            if os.path.lexists(path) or os.path.lexists(f"/proc/{pid}/root{path}"):
                self._record(pid, files.named(pid, kind, self._path(pid, arguments, *call.second)))
            denial = files.named(pid, kind, path, must_exist=True)
        else:
            denial = files.named(pid, kind, path)
        self._record(pid, denial)
        return 0

    def _path(self, pid: int, arguments: list[int], path: int, folder: int | None) -> str:
        if not (text := self._memory.text(pid, arguments[path])):
            raise FileNotFoundError
        return absolute(pid, text, AT_FDCWD if folder is None else arguments[folder])

    def _record(self, pid: int, denial: Denial | None) -> None:
        if denial and not is_init(pid):
            self._observation.record(denial._replace(program=program_of(pid)))

    def _look_at_address(self, call: Call, pid: int, arguments: list[int]) -> Attempt | int:
        fd, size = arguments[0] & 0xFFFFFFFF, arguments[call.path + 1] & 0xFFFFFFFF
        raw = self._memory.read(pid, arguments[call.path], min(size, sockets.LONGEST_ADDRESS))
        address = sockets.parse_address(raw)
        if address is None:
            return 0
        inode = os.stat(f"/proc/{pid}/fd/{fd}").st_ino
        is_decoy = inode in self._decoys
        if isinstance(address, str):
            if self._observation.watches_files:
                with contextlib.suppress(OSError):  # the host has no such socket
                    self._record(pid, self._unix_denial(call, pid, address, is_decoy))
            return errno.EPERM if is_decoy else 0
        if call.kind == "connect" and (is_decoy or sockets.protocol_of(pid, fd).startswith(b"TCP")):
            inside = pid if self._has_own_network else None
            only_host_has = lambda: self._ports.only_host_has(address[1], inside)  # noqa: E731
            return Attempt(*address, pid, inode, program_of(pid), only_host_has)
        return errno.EPERM if is_decoy else 0

    def _unix_denial(self, call: Call, pid: int, address: str, is_decoy: bool) -> Denial | None:
        path = address if address.startswith("\0") else absolute(pid, address)
        if call.kind == "bind" and is_decoy:
            return _NO_UNIX_SERVER._replace(target=path.replace("\0", "@"))
        if call.kind == "bind":
            return None if address.startswith("\0") else self._files.named(pid, "create", path)
        policy = self._observation.policy
        return sockets.unix_denial(policy, pid, path, has_own_network=self._has_own_network)

    def _give_decoy(self, notice: int, pid: int, family: int, kind: int) -> None:
        """Where no such socket may exist, a dead Unix socket takes its place until `connect` tells
        where the program was heading. This call never continues, so nothing rests on a race."""
        try:
            if kind & _SOCKET_KIND != socket.SOCK_STREAM:
                self._record(pid, None if family == socket.AF_UNIX else _NO_DATAGRAMS)
                raise PermissionError
            ends = [end.detach() for end in socket.socketpair()]
            with Descriptor(ends[0]) as decoy, Descriptor(ends[1]):
                self._decoys[os.fstat(decoy).st_ino] = None
                if len(self._decoys) > _MOST_DECOYS:
                    del self._decoys[next(iter(self._decoys))]
                self._notices.return_descriptor(notice, decoy, kind & os.O_CLOEXEC)
        except OSError:
            self._notices.fail(notice, errno.EPERM)
