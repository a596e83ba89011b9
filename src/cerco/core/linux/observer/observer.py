"""Checks each call that did not pass the fast path against the policy, and answers it."""

import contextlib
import errno
import os
import queue
import socket
import stat
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from cerco.core.backend import DECOY_PROXY, DNS_ADDRESS, ConnectAttempt, Observation
from cerco.core.denials import Denial
from cerco.core.host.files import Descriptor
from cerco.core.linux.init.kernel import AT_FDCWD, AT_REMOVEDIR, AT_SYMLINK_NOFOLLOW, open_inside
from cerco.core.linux.notices import Notices, ProcessMemory, absolute, is_init, program_of
from cerco.core.linux.observer import sockets
from cerco.core.linux.observer.calls import CallLayout
from cerco.core.linux.observer.fast_path import WRITING, Notice
from cerco.core.linux.observer.files import FileJudge
from cerco.core.linux.observer.writes import FailedWrites
from cerco.core.linux.seccomp import number_of
from cerco.core.linux.supervisor import Supervisor

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_SOCKET_KIND = 0xF
_NO_DATAGRAMS = Denial(
    "network", "socket", "an unknown host", "network", blocked=True, count=1, program=None,
    suggestion="--allow-host HOST, with a client that obeys https_proxy",
    reason="landlock allows no datagram socket and so no DNS",
)  # fmt: skip
_NO_UNIX_SERVER = Denial(
    "file", "create", "", "sockets", blocked=True, count=1, program=None,
    suggestion="install bubblewrap",
    reason="before ABI 9, landlock allows no Unix socket to be made",
)  # fmt: skip
_MOST_DECOYS = 4096


class Observer:
    def __init__(
        self,
        observation: Observation,
        calls: Mapping[int, CallLayout],
        files: FileJudge,
        listener: int,
        root: int | None,
        on_failure: Callable[[str], None],
        supervisor: Supervisor | None,
    ) -> None:
        """`root` is the sandbox's root folder, if it has mounts and a network of its own."""
        self._supervisor = supervisor
        self._chmods = {number_of("chmod"), number_of("fchmodat")}
        self._observation, self._calls, self._files = observation, calls, files
        self._notices, self._on_failure = Notices(listener), on_failure
        self._has_own_network, self._writes = root is not None, FailedWrites(root)
        self._memory, self._ports = ProcessMemory(), sockets.ListeningPorts()
        self._decoys: dict[int, None] = {}  # their inodes, the oldest first
        # Reporting a connection may need the init, which may itself be waiting for the observer.
        self._connecting: queue.SimpleQueue[tuple[int, ConnectAttempt] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="cerco-observer", daemon=True)
        self._thread.start()

    def follow(self, observation: Observation, files: FileJudge) -> None:
        self._observation, self._files = observation, files

    def settle(self) -> None:
        self._writes.settle()

    def stop(self) -> None:
        self._connecting.put(None)
        self._thread.join()
        self.settle()

    def note_command(self, name: str, search: Sequence[str], cwd: str) -> None:
        paths = [name] if "/" in name else [os.path.join(folder, name) for folder in search]
        for path in (os.path.join(cwd, each) for each in paths):
            if os.path.isfile(path) and os.access(path, os.X_OK):
                with contextlib.suppress(OSError):
                    if denial := self._files.executed(os.getpid(), path):
                        self._observation.record(denial)
                return

    def overhear(self, passed: Notice) -> bool:
        """Note a call that passed the fast path. Returns whether the next may matter too."""
        _, pid, number, *arguments = passed
        if self._writes.are_in_doubt and (call := self._calls[number]).kind == "create":
            with contextlib.suppress(OSError, ValueError):
                self._note_new_folder(pid, self._path(pid, arguments, call.path, call.folder))
        return self._writes.are_in_doubt

    def take(self, taken: Notice) -> None:
        """Judge the call, and answer it. Only one thread may call this."""
        notices = self._notices
        notice, pid, number, *arguments = taken
        if (call := self._calls.get(number)) is None:
            notices.let_continue(notice)
            return
        if call.kind == "socket":
            self._give_decoy(notice, pid, *arguments[:2])
            return
        try:
            if self._is_answered_by_supervisor(call, taken):
                return
            outcome = self._look(call, pid, arguments)
        except (OSError, ValueError):
            outcome = 0  # the host would refuse it too, or the caller has gone
        if isinstance(outcome, ConnectAttempt):
            self._connecting.put((notice, outcome))
        elif outcome:
            notices.fail(notice, outcome)
        else:
            notices.let_continue(notice)

    def _is_answered_by_supervisor(self, call: CallLayout, taken: Notice) -> bool:
        notice, pid, number, *arguments = taken
        flags = arguments[call.flags] if call.kind == "open" and call.flags else 0
        is_rewrite = flags & os.O_ACCMODE and not flags & os.O_EXCL
        if self._supervisor is None or not (is_rewrite or number in self._chmods):
            return False
        path = self._path(pid, arguments, call.path, call.folder)
        if is_rewrite:
            return self._supervisor.answer_open(self._notices, notice, path, flags)
        mode = stat.S_IMODE(arguments[call.path + 1] & 0xFFFF)
        return self._supervisor.answer_chmod(self._notices, notice, path, mode)

    def _run(self) -> None:
        try:
            self._meet_connections()
        except Exception as error:
            self._on_failure(f"the sandbox was stopped, because its observer failed ({error!r})")

    def _meet_connections(self) -> None:
        for notice, attempt in iter(self._connecting.get, None):
            with contextlib.suppress(OSError, ValueError):
                if attempt.inode in self._decoys and attempt[:2] == DECOY_PROXY:
                    self._connect_to_decoy_proxy(notice, attempt)
                    continue
                self._observation.on_connect(attempt)
            if attempt.inode in self._decoys:
                self._notices.fail(notice, errno.EPERM)
            else:
                self._notices.let_continue(notice)

    def _connect_to_decoy_proxy(self, notice: int, attempt: ConnectAttempt) -> None:
        """The dead socket is exchanged for a live one, whose other end is the host's."""
        if (serve := self._observation.on_decoy_client) is None:
            raise PermissionError
        flags = sockets.flags_of(attempt.pid, attempt.fd)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            theirs.setblocking(not flags & os.O_NONBLOCK)
            self._notices.replace_descriptor(
                notice, theirs.fileno(), attempt.fd, flags & os.O_CLOEXEC
            )
            self._notices.succeed(notice)
            serve(ours.detach(), attempt)

    def _look(self, call: CallLayout, pid: int, arguments: list[int]) -> ConnectAttempt | int:
        """Returns a TCP connection, or the error with which to answer the call, or 0."""
        kind = call.kind
        if kind in ("connect", "sendto", "bind"):
            return self._look_at_address(call, pid, arguments)
        path = self._path(pid, arguments, call.path, call.folder)
        flags = 0 if call.flags is None else arguments[call.flags]
        if kind == "open_how":
            kind, flags = "open", int.from_bytes(self._memory.read(pid, flags, 8), "little")
        elif kind == "creat":
            kind, flags = "open", os.O_CREAT | os.O_WRONLY
        if kind not in ("stat", "chdir", "exec") and (kind != "open" or flags & WRITING):
            second = self._path(pid, arguments, *call.second) if call.second else None
            self._note_if_hidden(pid, kind, second or path)
        elif not self._observation.watches_files:
            return 0
        denial = self._judge(call._replace(kind=kind), pid, arguments, path, flags)
        if denial and denial.operation == "stat" and not self._observation.watches_files:
            # It tried to make what the host has already. Only to show that would not be enough.
            denial = self._files.refused_write(pid, denial.target)
        self._record(pid, denial)
        # A read-only mount does not keep a named pipe from being written. A caller can get past
        # this by changing the path meanwhile, so the coverage still has that gap.
        is_refused = kind == "open" and denial and denial.operation == "write" and denial.blocked
        return errno.EROFS if is_refused and self._is_read_only_pipe(pid, path) else 0

    def _judge(
        self, call: CallLayout, pid: int, arguments: list[int], path: str, flags: int
    ) -> Denial | None:
        """Returns the denial for the call's first path, and records any for its second."""
        kind, files = call.kind, self._files
        if kind == "open":
            return files.opened(pid, path, flags)
        if kind in ("stat", "chdir", "attributes", "write"):
            follows = call.follows and not flags & AT_SYMLINK_NOFOLLOW
            return files.existing(pid, "stat" if kind == "chdir" else kind, path, follows=follows)
        if kind == "exec":
            return files.executed(pid, path)
        if kind in ("delete", "rmdir"):
            return files.removed(pid, path, as_folder=kind == "rmdir" or bool(flags & AT_REMOVEDIR))
        if not call.second:
            return files.named(pid, "create", path)
        if kind == "link":
            # A second name for a file outside is refused, as it could be written through. Git and
            # the package managers then make a copy, so by default that is not worth a word.
            is_told = self._observation.watches_files and os.path.lexists(path)
            denial = files.existing(pid, "write", path, follows=False) if is_told else None
            self._record(pid, files.named(pid, "create", self._path(pid, arguments, *call.second)))
            return denial
        if os.path.lexists(path) or os.path.lexists(f"/proc/{pid}/root{path}"):
            self._record(pid, files.named(pid, kind, self._path(pid, arguments, *call.second)))
        return files.named(pid, kind, path, must_exist=True)

    @staticmethod
    def _is_read_only_pipe(pid: int, path: str) -> bool:
        root = os.open(f"/proc/{pid}/root", os.O_PATH)
        with Descriptor(root), Descriptor(open_inside(root, os.fsencode(path))) as fd:
            is_read_only = os.fstatvfs(fd).f_flag & os.ST_RDONLY
            return bool(is_read_only) and stat.S_ISFIFO(os.fstat(fd).st_mode)

    def _path(self, pid: int, arguments: list[int], path: int, folder: int | None) -> str:
        if not (text := self._memory.text(pid, arguments[path])):
            raise FileNotFoundError
        return absolute(pid, text, AT_FDCWD if folder is None else arguments[folder])

    def _record(self, pid: int, denial: Denial | None) -> None:
        if not denial or is_init(pid):
            return
        if self._supervisor and denial.kind == "file" and denial.blocked:
            self._supervisor.note_refused(pid)
        denial, record = denial._replace(program=program_of(pid)), self._observation.record
        if denial.kind == "file" and not self._observation.watches_files:
            # By default only a write that really fails is reported, whatever the policy says.
            failed = denial._replace(blocked=denial.blocked or self._has_own_network)
            self._writes.report(denial.target, partial(record, failed))
        else:
            record(denial)

    def _note_if_hidden(self, pid: int, kind: str, path: str) -> None:
        """Report a write to a hidden path as it was named, even if the host has nothing there."""
        path = os.path.normpath(path)
        # `mkdir -p` tries to make every folder on the way.
        if kind == "create" and not self._note_new_folder(pid, path):
            return
        if not self._files.is_hidden(path):
            return
        # Programs clear away their own files without looking whether they ever made them.
        if kind in ("delete", "rmdir") and self._writes.could_be_made(path):
            return
        self._writes.report(path, partial(self._observation.on_hidden_write, path))

    def _note_new_folder(self, pid: int, path: str) -> bool:
        """Returns whether it is new."""
        if is_new := not os.path.lexists(f"/proc/{pid}/root{path}"):
            self._writes.excuse(os.path.normpath(path))
        return is_new

    def _look_at_address(
        self, call: CallLayout, pid: int, arguments: list[int]
    ) -> ConnectAttempt | int:
        fd, size = arguments[0] & 0xFFFFFFFF, arguments[call.path + 1] & 0xFFFFFFFF
        raw = self._memory.read(pid, arguments[call.path], min(size, sockets.LONGEST_ADDRESS))
        address = sockets.parse_address(raw)
        if address is None:
            return 0
        inode = os.stat(f"/proc/{pid}/fd/{fd}").st_ino
        is_decoy = inode in self._decoys
        if isinstance(address, str):
            with contextlib.suppress(OSError):  # the host has no such socket
                self._record(pid, self._unix_denial(call, pid, address, is_decoy))
            return errno.EPERM if is_decoy else 0
        is_met = is_decoy or address == DNS_ADDRESS or sockets.protocol_of(pid, fd)[:3] == b"TCP"
        if call.kind == "connect" and is_met:
            inside = pid if self._has_own_network else None
            only_host_has = partial(self._ports.only_host_has, address[1], inside)
            return ConnectAttempt(*address, pid, inode, program_of(pid), only_host_has, fd)
        return errno.EPERM if is_decoy else 0

    def _unix_denial(
        self, call: CallLayout, pid: int, address: str, is_decoy: bool
    ) -> Denial | None:
        path = address if address.startswith("\0") else absolute(pid, address)
        if call.kind == "bind" and is_decoy:
            return _NO_UNIX_SERVER._replace(target=path.replace("\0", "@"))
        if call.kind == "bind":
            return None if address.startswith("\0") else self._files.named(pid, "create", path)
        policy = self._observation.policy
        return sockets.unix_denial(policy, pid, path, has_own_network=self._has_own_network)

    def _give_decoy(self, notice: int, pid: int, family: int, kind: int) -> None:
        """Answer `socket` with a decoy. This call never continues, so nothing rests on a race."""
        try:
            if kind & _SOCKET_KIND != socket.SOCK_STREAM:
                # The C library also makes one to sort addresses, but its resolver's never blocks.
                matters = self._observation.watches_files or kind & os.O_NONBLOCK
                self._record(pid, _NO_DATAGRAMS if matters and family != socket.AF_UNIX else None)
                raise PermissionError
            ends = [end.detach() for end in socket.socketpair()]
            with Descriptor(ends[0]) as decoy, Descriptor(ends[1]):
                os.set_blocking(decoy, not kind & os.O_NONBLOCK)
                self._decoys[os.fstat(decoy).st_ino] = None
                if len(self._decoys) > _MOST_DECOYS:
                    del self._decoys[next(iter(self._decoys))]
                self._notices.return_descriptor(notice, decoy, kind & os.O_CLOEXEC)
        except OSError:
            self._notices.fail(notice, errno.EPERM)
