"""The half of the `wsl` backend that runs in the distribution, outside the sandbox.

It obeys the messages on its standard input, and ends the sandbox when that closes.
"""

import contextlib
import itertools
import os
import select
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from typing import Any

from cerco.api.options import Options
from cerco.api.session import Session
from cerco.backends import registry
from cerco.backends.remote.frames import FIRST_OF_GUEST, FULL_PIPE, PIECE
from cerco.backends.remote.messages import Message, error_message, event_message, spawn_in
from cerco.backends.wsl.distribution import GREETING
from cerco.backends.wsl.drives import Drives, from_mounts, is_windows_path
from cerco.backends.wsl.link import SANDBOX, PipeLink
from cerco.core.backend import Command, Event, SpawnRequest
from cerco.core.host.files import write_all
from cerco.core.host.text import printable
from cerco.core.policy.settings import Settings, Source
from cerco.errors import BackendError, CercoError
from cerco.windows_host import winpaths

assert sys.platform == "linux"

_NAME_SERVERS = "/mnt/wsl/resolv.conf"  # where /etc/resolv.conf leads


def _reached(path: str, drives: Drives) -> str:
    if (inside := drives.translate(path)) is None:
        raise BackendError(
            f"the distribution cannot reach {printable(winpaths.native(path))}. "
            "Mount its drive there, or use another folder."
        )
    return inside


def settings_for(order: Mapping[str, Any], drives: Drives) -> Settings:
    paths: dict[str, list[str]] = {"write": [], "read": [], "deny": []}
    for path, level in order["rules"]:
        if level != "deny" or drives.translate(path):
            paths[level].append(_reached(path, drives))
    paths["read"] += ["/"] if order["reads_all"] else []
    granted = {*paths["write"], *paths["read"]}
    hidden = [path for path in drives.hidden() if path not in granted and os.path.lexists(path)]
    return Settings(
        extends=order["presets"],
        write=paths["write"],
        read=[*paths["read"], *filter(os.path.exists, [_NAME_SERVERS])],
        deny=[*paths["deny"], *hidden],
        limits=order["limits"],
        deny_exec=order["deny_exec"],
    )


class _Output:
    """Sends one stream of a command to Windows, which hears of the end only after the output."""

    def __init__(self, link: PipeLink, stream: int, ended: threading.Event) -> None:
        self._fd, self.inside = os.pipe()
        self._ended, self._owed, self.delivered = ended, FULL_PIPE, threading.Event()
        link.send_stream(stream, self._read, self._close)

    def _read(self) -> bytes:
        poll = select.poll()
        poll.register(self._fd, select.POLLIN)
        while True:
            has_ended = self._ended.is_set()
            is_ready = poll.poll(None if self.delivered.is_set() else 50)
            # A process left in the background may keep the pipe open, and keep writing.
            if has_ended and (not is_ready or self._owed <= 0):
                self.delivered.set()
            if is_ready:
                data = os.read(self._fd, PIECE)
                self._owed -= len(data) if has_ended else 0
                return data

    def _close(self) -> None:
        os.close(self._fd)
        self.delivered.set()


class _Guest:
    def __init__(
        self, link: PipeLink, order: Mapping[str, Any], drives: Drives, held: contextlib.ExitStack
    ) -> None:
        self._link, self._drives = link, drives
        self._commands: dict[int, tuple[Command, threading.Event]] = {}
        self._proxy: tuple[str, str] | None = None  # its address on Windows, and in here
        self.files = held.enter_context(tempfile.TemporaryDirectory(prefix="cerco-"))
        for name, content in order["files"].items():
            with open(f"{self.files}/{name}", "xb") as file:
                file.write(bytes.fromhex(content))
        settings = settings_for(order, drives)
        settings = settings._replace(read=[*settings.read, self.files])
        workspace = _reached(order["workspace"], drives)
        policy = Source("Windows", settings, has_its_keys=True)
        # An approval given here would go past the policy and the ceiling on Windows.
        options = Options(workspace, policy, backend="bubblewrap", on_request=lambda _: False)
        self.session = Session(options._replace(keeps_running=True, checkpoint=False))
        held.callback(lambda: link.send({"late": self.session.close()}))
        if order["proxy_port"]:
            fd = self.session.instance.make_socket(socket.AF_INET, socket.SOCK_STREAM)
            listener = held.enter_context(socket.socket(fileno=fd))
            listener.setblocking(True)
            listener.bind(("127.0.0.1", 0))
            listener.listen()
            port = listener.getsockname()[1]
            self._proxy = (f"127.0.0.1:{order['proxy_port']}", f"127.0.0.1:{port}")
            threading.Thread(target=self._relay, args=(listener,), daemon=True).start()

    def obey(self, number: int, message: Message) -> None:
        try:
            if number == SANDBOX:
                self._link.send({"answer": self._answer(message["question"])})
            elif "argv" in message:
                self._spawn(number, message)
            elif running := self._commands.get(number):
                command, is_unwanted = running
                if message["order"] in ("kill", "leave"):
                    is_unwanted.set()
                    command.kill()
                elif message["order"] != "foreground":  # there is no terminal to share
                    command.order(message["order"], message["number"])
        except CercoError as error:
            self._link.send(error_message(error), number)

    def _answer(self, question: str) -> object:
        instance = self.session.instance
        answers: dict[str, Callable[[], object]] = {
            "usage": instance.usage,
            "terminate": instance.terminate,
            "is_empty": instance.is_empty,
            "pause": instance.pause,
            "resume": instance.resume,
        }
        return answers[question]()

    def _spawn(self, number: int, message: Message) -> None:
        ended = threading.Event()
        stdin, feed = os.pipe()
        self._link.receive_stream(
            4 * number, lambda data: write_all(feed, data), lambda _: os.close(feed)
        )
        outputs = [_Output(self._link, 4 * number + fd, ended) for fd in (1, 2)]
        stdio = [stdin, *(each.inside for each in outputs)]
        try:
            asked = spawn_in(message, stdio)
            words = map(os.fsdecode, asked.argv)
            argv = [os.fsencode(self._drives.translate_word(word) or word) for word in words]
            cwd = os.fsencode(_reached(os.fsdecode(asked.cwd), self._drives))
            env = self._variables(asked.env)
            command = self.session.spawn(SpawnRequest(argv, env, cwd, stdio))
        finally:
            for fd in stdio:
                os.close(fd)
        self._commands[number] = (command, threading.Event())
        threading.Thread(target=self._watch, args=(number, ended, outputs), daemon=True).start()

    def _variables(self, given: Mapping[bytes, bytes | None]) -> dict[bytes, bytes | None]:
        env: dict[bytes, bytes | None] = {}
        for name, value in ((os.fsdecode(k), os.fsdecode(v or b"")) for k, v in given.items()):
            if is_windows_path(value):
                inside = self._drives.translate_word(value)
                if not inside or not self.session.perimeter.rules.governing(inside).is_readable:
                    continue
                value = inside
            elif self._proxy and name.lower().endswith("_proxy"):
                value = value.replace(*self._proxy)
            if name != "PWD":
                env[os.fsencode(name)] = os.fsencode(value)
        return env

    def _watch(self, number: int, ended: threading.Event, outputs: list[_Output]) -> None:
        command, is_unwanted = self._commands[number]
        try:
            self._link.send(event_message(Event("started")), number)
            while (event := command.next_event()).kind != "exited":
                pass
            ended.set()
            for output in outputs:
                while not output.delivered.wait(0.5) and not is_unwanted.is_set():
                    pass
            self._link.send(event_message(event), number)
        except CercoError as error:
            self._link.send(error_message(error), number)
        finally:
            del self._commands[number]
            command.close()

    def _relay(self, listener: socket.socket) -> None:
        def announce() -> None:
            self._link.send({"connection": stream})

        with contextlib.suppress(OSError):  # it has been closed
            for stream in itertools.count(FIRST_OF_GUEST):
                self._link.join(stream, listener.accept()[0], announce)


def serve(drives: Drives) -> None:
    print(GREETING, flush=True)
    link = PipeLink(sys.stdin.fileno(), sys.stdout.buffer)
    messages = link.messages()
    with contextlib.ExitStack() as held:
        if not (order := next(messages, (SANDBOX, Message()))[1]):
            return
        try:
            guest = _Guest(link, order, drives, held)
        except CercoError as error:
            link.send(error_message(error))
            return
        link.send({"files": guest.files, "coverage": guest.session.coverage})
        for number, message in messages:
            guest.obey(number, message)


def main() -> None:
    kernel, distribution = os.uname().release, os.environ.get("WSL_DISTRO_NAME", "")
    if kernel.endswith("-Microsoft"):
        sys.exit(f"it is WSL1; convert it with: wsl --set-version {distribution} 2")
    if sys.argv[1:] == ["examine"]:
        try:
            found = registry.backend_named("bubblewrap").examine()
        except CercoError as error:
            sys.exit(str(error))
        print(f"{GREETING}\n{distribution}, Linux {kernel}, {found}")
        return
    with open("/proc/mounts", errors="surrogateescape", newline="\n") as table:
        serve(from_mounts(table.read(), distribution))
    os._exit(0)  # a stream's thread may still hold the lock of stdout


if __name__ == "__main__":
    main()
