"""The host's side of one running sandbox. Nothing here confines: that is the command's prefix."""

import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cerco.backends.macos.client import MacosCommand, SupervisorClient
from cerco.backends.macos.lines import LineReader
from cerco.backends.macos.profile import ProfileParameters
from cerco.backends.macos.supervisor import wire
from cerco.backends.remote.client import RemoteInstance
from cerco.backends.remote.messages import spawn_message
from cerco.core.backend import Command, LaunchOptions, OwnTerminal, SpawnRequest
from cerco.core.denials import Denial
from cerco.core.host.files import Descriptor, open_folder, replace_file
from cerco.core.host.folders import make_own_folder
from cerco.core.host.paths import parent_of
from cerco.core.host.text import printable
from cerco.core.policy.perimeter import Perimeter
from cerco.core.posix import run_setup
from cerco.core.posix.environment import environment
from cerco.core.posix.home import PrivateHome
from cerco.errors import BackendError, SandboxError
from cerco.requests.wire import FIFO, LONGEST_LINE

if sys.platform == "win32":
    raise ImportError("the seatbelt launcher needs a POSIX system")

# It returns the words that confine a command, given the tag for that sandbox's denials.
Prefix = Callable[[ProfileParameters, str], list[str]]


class SupervisedInstance(RemoteInstance):
    def __init__(
        self,
        perimeter: Perimeter,
        run: str,
        prefix: Prefix,
        terminal: bool,
        launch_options: LaunchOptions,
    ) -> None:
        self.tag = f"cerco.{os.urandom(12).hex()}"
        self.files_folder = self.files_on_host = run_setup.host_folder(perimeter, run)
        # Not in the user's own temporary folder: a socket's whole path must fit in 104 bytes.
        tmpdir = f"{os.path.realpath('/tmp')}/cerco-{os.urandom(6).hex()}"
        self.env = _tool_settings(perimeter, tmpdir)
        self.env |= environment(perimeter, run, tmpdir, self.files_folder)
        # The JVM would reach 127.0.0.1 as ::ffff:127.0.0.1, which is not Seatbelt's "localhost".
        self.env["JAVA_TOOL_OPTIONS"] += " -Djava.net.preferIPv4Stack=true"
        self.on_command_end: Callable[[], object] = lambda: None
        self.closing = contextlib.ExitStack()  # unwound once every process has ended
        self._parameters = ProfileParameters(tmpdir, self.files_folder, launch_options.proxy_port)
        self._prefix, self._limits = prefix, perimeter.limits
        self._numbers = itertools.count(1)
        self._terminal_path: str | None = None
        self._first_close = threading.Lock()
        self._is_closed = False
        folders = [tmpdir, parent_of(self.files_on_host)]
        orders = wire.Orders(os.getpid(), self.tag, folders, tmpdir, dict(self._limits))
        self._supervisor = SupervisorClient(orders)
        try:
            self._set_up(perimeter, terminal, launch_options)
        except BaseException as error:
            complaint = self._supervisor.close()
            self.closing.close()
            if isinstance(error, OSError) or (complaint and isinstance(error, SandboxError)):
                cause = complaint or printable(str(error))
                raise SandboxError(f"the sandbox could not start: {cause}") from None
            raise

    def _set_up(self, perimeter: Perimeter, terminal: bool, launch_options: LaunchOptions) -> None:
        os.mkdir(self._parameters.tmpdir, 0o700)
        run_setup.prepare_cache(perimeter)
        home = PrivateHome(perimeter, has_mounts=False)
        self.closing.callback(home.close)
        home.prepare()
        _share(
            self.files_on_host,
            {**launch_options.files, run_setup.LAUNCHER_NAME: run_setup.launcher()},
        )
        pipe = os.open(f"{self.files_on_host}/{FIFO}", os.O_RDWR)
        self.closing.callback(LineReader(pipe, LONGEST_LINE, launch_options.on_request).close)
        if terminal:
            self.terminal, slave = os.openpty()
            self._terminal_path = os.ttyname(slave)
            for fd in (self.terminal, slave):
                self.closing.callback(os.close, fd)
        # Or a profile that the system rejects would look like the command's own failure.
        if (complaint := self.run_own("/usr/bin/true")).startswith("sandbox-exec:"):
            raise BackendError(
                f"macOS refused the profile: {printable(complaint.splitlines()[0])}. If the policy "
                "hides very many files, deny their folders instead; otherwise run `cerco doctor`."
            )

    def spawn(self, request: SpawnRequest) -> Command:
        with contextlib.ExitStack() as stack:
            terminal = request.terminal
            if terminal is None and self._terminal_path:
                # Anew each time, as macOS revokes a terminal's descriptors when its session ends.
                opened = os.open(self._terminal_path, os.O_RDWR | os.O_NOCTTY)
                terminal = stack.enter_context(Descriptor(opened))
            return self._spawn(request._replace(terminal=terminal), self.on_command_end)

    def run_own(self, *argv: str) -> str:
        """Runs a program of the system's, confined, to its end. Returns what it complained of."""
        complaints, complain = os.pipe()
        with open(complaints, errors="replace") as said:
            with Descriptor(complain), open(os.devnull, "r+b") as nothing:
                stdio = (nothing.fileno(), nothing.fileno(), complain)
                request = SpawnRequest([*map(os.fsencode, argv)], {}, b"/", stdio)
                command = self._spawn(request, lambda: None)
            with contextlib.closing(command):
                text = said.read()
                while command.next_event().kind != "exited":
                    continue
        return text

    def assist(self, argv: Sequence[str], output: int) -> None:
        """Starts a program of the system's outside the sandbox, for as long as that lasts."""
        with open(os.devnull, "rb") as nothing:
            fds = [nothing.fileno(), output, output]
            request = SpawnRequest([*map(os.fsencode, argv)], {}, b"/", fds)
            start = spawn_message(request) | {"mark": f"{self.tag}.assistant"}
            line, _ = self._supervisor.request(wire.ASSIST, start, fds)
        self.closing.callback(line.close)

    def _spawn(self, request: SpawnRequest, on_end: Callable[[], object]) -> MacosCommand:
        terminal, mark = request.terminal, f"{self.tag}.{next(self._numbers)}"
        path = None if terminal is None else os.ttyname(terminal)
        parameters = self._parameters._replace(terminal=path, marks=[self.tag, mark])
        prefix = map(os.fsencode, self._prefix(parameters, self.tag))
        argv, env = _through_env(request.argv, request.variables())
        streams = [terminal if fd is None else fd for fd in request.stdio]
        request = request._replace(argv=[*prefix, *argv], env=env, stdio=streams)
        fds = [fd for fd in (*streams, terminal) if fd is not None]
        hits = self._supervisor.ask("hits") if self._limits else {}
        message = spawn_message(request) | {"mark": mark}
        line, answer = self._supervisor.request(wire.SPAWN, message, fds)
        return MacosCommand(line, answer["pid"], self._supervisor, self._limits, hits, on_end)

    def open_terminal(self) -> OwnTerminal:
        master, slave = os.openpty()
        return OwnTerminal(master, slave, lambda: os.close(master))

    def ask(self, question: str) -> Any:
        return self._supervisor.ask(question)

    def why_ended(self) -> str | None:
        return self._supervisor.why_ended()

    def close(self) -> Sequence[Denial]:
        with self._first_close:
            if not self._is_closed:
                self._is_closed = True
                with self.closing:
                    self._supervisor.close()
        return ()


def _share(folder: str, files: Mapping[str, bytes]) -> None:
    make_own_folder(folder, "XDG_STATE_HOME")
    # By its path: only a Python built for macOS 13 or later has `mkfifoat`.
    os.mkfifo(f"{folder}/{FIFO}", 0o600)
    with open_folder(folder) as fd:
        for name, content in files.items():
            replace_file(name, content, dir_fd=fd, mode=0o500 if content[:2] == b"#!" else 0o400)


def _through_env(
    argv: Sequence[bytes], env: Mapping[bytes, bytes]
) -> tuple[list[bytes], dict[bytes, bytes]]:
    """env(1) searches PATH inside the sandbox, and has the exit statuses that Cerco promises.

    It also sets the loader's variables, which must not reach a program that is not yet confined.
    """
    loaders = {name: value for name, value in env.items() if name.startswith((b"DYLD_", b"LD_"))}
    # It would take a program with "=" in its path for one more variable.
    shell = [b"/bin/sh", b"-c", b'exec "$0" "$@"'] if b"=" in argv[0] else []
    words = [b"/usr/bin/env", b"--", *map(b"=".join, loaders.items()), *shell, *argv]
    return words, {name: value for name, value in env.items() if name not in loaders}


def _tool_settings(perimeter: Perimeter, tmpdir: str) -> dict[str, str]:
    """Apple's tools and zsh choose their folders themselves, whatever TMPDIR and HOME say."""
    home = perimeter.private_home(has_mounts=False)
    return {
        **({"CFFIXED_USER_HOME": home} if home else {}),
        "xcrun_db": f"{tmpdir}/xcrun_db",
        "TMPPREFIX": f"{tmpdir}/zsh",
        "CLANG_MODULE_CACHE_PATH": f"{perimeter.private_cache}/clang-modules",
    }
