"""The Windows side of a sandbox that runs in a distribution."""

import contextlib
import itertools
import ntpath
import os
import queue
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cerco.backends.remote.client import RemoteCommand, RemoteInstance
from cerco.backends.remote.frames import PIECE
from cerco.backends.remote.messages import Message, checked, event_in, spawn_message
from cerco.backends.remote.selectable_queue import SelectableQueue
from cerco.backends.wsl import distribution
from cerco.backends.wsl.link import SANDBOX, PipeLink
from cerco.core.backend import SpawnRequest
from cerco.core.coverage import ENFORCED, Coverage
from cerco.core.denials import Denial
from cerco.core.host.files import write_all
from cerco.errors import BackendError, SandboxError
from cerco.windows_host import winpaths

_PATIENCE_SECONDS = 10
_STRENGTH = {"none": 0, "partial": 1, "enforced": 2}


class _CommandMessages(SelectableQueue[Message]):
    """The messages about one command, which share the link with all the others."""

    def __init__(self, link: PipeLink, number: int) -> None:
        super().__init__()
        self._link, self._number = link, number

    def send(self, message: Message) -> None:
        self._link.send(message, self._number)


class WslInstance(RemoteInstance):
    def __init__(
        self,
        guest: Sequence[str],
        order: Mapping[str, Any],
        env: dict[str, str],
        planned: Mapping[str, Coverage],
    ) -> None:
        self.env, self._proxy_port = env, order["proxy_port"]
        self._commands: dict[int, _CommandMessages] = {}
        self._numbers, self._asking = itertools.count(1), threading.Lock()
        self._answers: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._late: list[Denial] = []
        self._has_ended = False
        with contextlib.ExitStack() as held:
            complaints = held.enter_context(tempfile.TemporaryFile())
            # Nothing inside can ask the host, so no reply is ever left here.
            empty = held.enter_context(tempfile.TemporaryDirectory(prefix="cerco-"))
            self.files_on_host = winpaths.internal(empty)
            self._process = process = _start(guest, complaints.fileno())
            assert process.stdin and process.stdout
            self._link = PipeLink(process.stdout.fileno(), process.stdin)
            held.callback(self._end_process)
            greeting = process.stdout.readline(1000)
            if greeting.strip() != distribution.GREETING.encode():
                self._end_process()
                complaints.seek(0)
                raise distribution.failure(greeting, complaints.read())
            self._link.send(dict(order))
            messages = self._link.messages()
            _, ready = next(messages, (SANDBOX, Message(error="it ended while starting")))
            if "error" in ready:
                raise BackendError(f"in WSL: {ready['error']}")
            self._held = held.pop_all()
        self.files_folder: str = ready["files"]
        planned = {"stores": ENFORCED, **planned}
        self.coverage: Mapping[str, Coverage] = {
            name: Coverage(level, gap)
            for name, (level, gap) in ready["coverage"].items()
            if name in planned and _STRENGTH[level] < _STRENGTH[planned[name].level]
        }
        self._listener = threading.Thread(target=self._listen, args=(messages,), daemon=True)
        self._listener.start()

    def spawn(self, request: SpawnRequest) -> RemoteCommand:
        if None in request.stdio:
            self.open_terminal()  # it raises the error that this backend has no terminals
        number, link, variables = next(self._numbers), self._link, request.variables()
        self._commands[number] = line = _CommandMessages(link, number)
        if self._has_ended:
            line.close()
            raise _gone()
        stdin, *outputs = (os.dup(fd or 0) for fd in request.stdio)
        # A command's stream has the number 4 * command + descriptor, at both ends.
        for stream, fd in enumerate(outputs, 4 * number + 1):
            self._deliver(stream, fd)
        line.send(spawn_message(request._replace(argv=_for_linux(request.argv), env=variables)))
        link.send_stream(4 * number, lambda: os.read(stdin, PIECE), lambda: os.close(stdin))
        return RemoteCommand(line, lambda: checked(line.take(), _gone))

    def ask(self, question: str) -> Any:
        with self._asking:
            self._link.send({"question": question})
            return checked({} if self._has_ended else self._answers.get(), _gone)["answer"]

    def why_ended(self) -> str | None:
        return "its process in WSL has ended" if self._has_ended else None

    def close(self) -> Sequence[Denial]:
        self._link.hang_up()
        self._listener.join(_PATIENCE_SECONDS)
        self._held.close()
        late, self._late = self._late, []
        return late

    def _deliver(self, stream: int, fd: int) -> None:
        self._link.receive_stream(stream, lambda data: write_all(fd, data), lambda _: os.close(fd))

    def _listen(self, messages: Iterator[tuple[int, Message]]) -> None:
        try:
            for number, message in messages:
                if number == SANDBOX:
                    self._receive(message)
                    continue
                is_last = "error" in message or event_in(message).kind == "exited"
                (self._commands.pop(number) if is_last else self._commands[number]).put(message)
        finally:
            self._has_ended = True
            self._answers.put({})
            for line in self._commands.copy().values():
                line.put({})

    def _receive(self, message: Message) -> None:
        match message:
            case {"late": denials}:
                self._late += [Denial(*each) for each in denials]
            case {"connection": stream}:
                try:
                    proxy = socket.create_connection(("127.0.0.1", self._proxy_port))
                except OSError:
                    proxy = socket.socket()  # unconnected, so both directions end at once
                self._link.join(stream, proxy, lambda: None)
            case _:
                self._answers.put(message)

    def _end_process(self) -> None:
        self._link.hang_up()
        try:
            self._process.wait(_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        if self._process.stdout:
            self._process.stdout.close()


def _start(guest: Sequence[str], stderr: int) -> "subprocess.Popen[bytes]":
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NO_WINDOW  # or Ctrl-C would end wsl.exe itself
    pipe = subprocess.PIPE
    try:
        return subprocess.Popen(guest, stdin=pipe, stdout=pipe, stderr=stderr, creationflags=flags)
    except OSError as error:
        raise distribution.failure(b"", str(error.strerror).encode()) from None


def _gone() -> SandboxError:
    return SandboxError("the sandbox in WSL has ended. Start a new one.")


def _for_linux(argv: Sequence[bytes]) -> Sequence[bytes]:
    """`shell=True` arrives as a call of cmd.exe."""
    is_cmd = ntpath.basename(argv[0]).lower() == b"cmd.exe"
    is_shell = is_cmd and list(argv[1:-1]) == [b"/d", b"/s", b"/c"]
    return [b"/bin/sh", b"-c", argv[-1]] if is_shell else argv
