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
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from cerco.backends.event_queue import EventQueue
from cerco.backends.wsl import distribution
from cerco.backends.wsl.link import PIECE, PipeLink
from cerco.core.backend import (
    Command,
    Event,
    Instance,
    Order,
    SpawnRequest,
    Usage,
)
from cerco.core.coverage import ENFORCED, Coverage
from cerco.core.denials import Denial
from cerco.core.host import winpaths
from cerco.core.host.files import write_all
from cerco.errors import BackendError, SandboxError

_PATIENCE_SECONDS = 10
_GONE = "the sandbox in WSL has ended. Start a new one."
_STRENGTH = {"none": 0, "partial": 1, "enforced": 2}


class WslCommand(Command):
    """Windows has no number for its process."""

    def __init__(self, tell: Callable[[Order, int], None]) -> None:
        self.events, self._tell = EventQueue(), tell

    def fileno(self) -> int:
        return self.events.fileno()

    def next_event(self) -> Event:
        return self.events.take()

    def order(self, order: Order, number: int = 0) -> None:
        if order != "foreground":  # there is no terminal to share
            self._tell(order, number)

    def close(self) -> None:
        self.kill()
        self.events.close()


class WslInstance(Instance):
    def __init__(
        self,
        guest: Sequence[str],
        order: Mapping[str, Any],
        env: dict[str, str],
        planned: Mapping[str, Coverage],
    ) -> None:
        self.env, self._proxy_port = env, order["proxy_port"]
        self._commands: dict[int, WslCommand] = {}
        self._numbers, self._asking = itertools.count(1), threading.Lock()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._late: list[Denial] = []
        self._has_ended = False
        with contextlib.ExitStack() as held:
            complaints = held.enter_context(tempfile.TemporaryFile())
            # Nothing inside can ask the host, so no reply is ever left here.
            empty = held.enter_context(tempfile.TemporaryDirectory(prefix="cerco-"))
            self.files_on_host = winpaths.internal(empty)
            self._process = process = _start(guest, complaints.fileno())
            assert process.stdin and process.stdout
            self._link = PipeLink(process.stdout, process.stdin)
            held.callback(self._end_process)
            if (
                greeting := process.stdout.readline(1000)
            ).strip() != distribution.GREETING.encode():
                self._end_process()
                complaints.seek(0)
                raise distribution.failure(greeting, complaints.read())
            self._link.send(**order)
            messages = self._link.messages()
            ready: dict[str, Any] = next(messages, {"error": "it ended while starting"})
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

    def spawn(self, request: SpawnRequest) -> WslCommand:
        if None in request.stdio:
            self.open_terminal()
        number, link = next(self._numbers), self._link
        command = WslCommand(lambda do, signal: link.send(do=do, command=number, signal=signal))
        self._commands[number] = command
        if self._has_ended:
            command.events.close()
            raise SandboxError(_GONE)
        stdin, *outputs = (os.dup(fd or 0) for fd in request.stdio)
        for stream, fd in enumerate(outputs, 4 * number + 1):
            self._deliver(stream, fd)
        env = {os.fsdecode(name): os.fsdecode(value) for name, value in request.env.items()}
        argv = _for_linux([os.fsdecode(word) for word in request.argv])
        link.send(do="spawn", command=number, argv=argv, env=env, cwd=os.fsdecode(request.cwd))
        link.pour(4 * number, lambda: os.read(stdin, PIECE), lambda: os.close(stdin))
        return command

    def usage(self) -> Usage:
        return Usage(*self._ask("usage"))

    def terminate(self) -> None:
        self._ask("terminate")

    def why_ended(self) -> str | None:
        return "its process in WSL has ended" if self._has_ended else None

    def is_empty(self) -> bool:
        return bool(self._ask("is_empty"))

    def pause(self) -> None:
        self._ask("pause")

    def resume(self) -> None:
        self._ask("resume")

    def close(self) -> Sequence[Denial]:
        self._link.hang_up()
        self._listener.join(_PATIENCE_SECONDS)
        self._held.close()
        late, self._late = self._late, []
        return late

    def _deliver(self, stream: int, fd: int) -> None:
        self._link.catch(stream, lambda data: write_all(fd, data), lambda: os.close(fd))

    def _ask(self, question: str) -> Any:
        with self._asking:
            self._link.send(ask=question)
            answer = SandboxError(_GONE) if self._has_ended else self._answers.get()
        if isinstance(answer, SandboxError):
            raise answer
        return answer

    def _listen(self, messages: Iterator[dict[str, Any]]) -> None:
        try:
            for message in messages:
                self._receive(message)
        finally:
            self._has_ended = True
            self._answers.put(SandboxError(_GONE))
            for command in self._commands.copy().values():
                command.events.put(SandboxError(_GONE))

    def _receive(self, message: dict[str, Any]) -> None:
        match message:
            case {"command": number, "event": fields}:
                event, commands = Event.from_json(fields), self._commands
                command = commands.pop(number) if event.kind == "exited" else commands[number]
                command.events.put(event)
            case {"command": number, "error": words}:
                self._commands.pop(number).events.put(SandboxError(words))
            case {"answer": answer}:
                self._answers.put(answer)
            case {"error": words}:
                self._answers.put(SandboxError(words))
            case {"late": denials}:
                self._late += [Denial(*each) for each in denials]
            case {"connection": stream}:
                try:
                    proxy = socket.create_connection(("127.0.0.1", self._proxy_port))
                except OSError:
                    proxy = socket.socket()  # unconnected, so both directions end at once
                self._link.join(stream, proxy, lambda: None)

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


def _for_linux(argv: list[str]) -> list[str]:
    """`shell=True` arrives as a call of cmd.exe."""
    is_shell = ntpath.basename(argv[0]).lower() == "cmd.exe" and argv[1:-1] == ["/d", "/s", "/c"]
    return ["/bin/sh", "-c", argv[-1]] if is_shell else argv
