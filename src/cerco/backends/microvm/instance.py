"""The host's side of one running machine."""

import marshal
import os
import queue
import socket
import sys
import threading
from collections.abc import Callable, Mapping, Sequence

from cerco.backends.microvm.command import GuestCommand
from cerco.backends.microvm.guest.link import FILES_SIZE, LinkStream
from cerco.backends.microvm.guest.relay import REQUESTS_STREAM
from cerco.backends.microvm.host_link import HostLink
from cerco.backends.microvm.machine import VirtualMachine
from cerco.backends.microvm.network import Bridge
from cerco.core.backend import Instance, OwnTerminal, ResourceUsage, SpawnRequest
from cerco.core.coverage import Coverage
from cerco.core.denials import Denial
from cerco.core.linux.command import LinuxCommand
from cerco.core.posix.run_setup import PIPE_NAME
from cerco.errors import SandboxError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_ANSWER_SECONDS = 60
_NO_CHILDREN = b"10"  # ECHILD, from the init


class MicrovmInstance(Instance):
    def __init__(
        self, machine: VirtualMachine, env: dict[str, str], private: list[str], *, terminal: bool
    ) -> None:
        self._machine, self._outer, self._private = machine, machine.outer, private
        self.env = env
        self.files_folder, self.files_on_host = self._outer.files_folder, self._outer.files_on_host
        self.coverage: Mapping[str, Coverage] = {
            name: row for name, row in self._outer.coverage.items() if name == "stores"
        }
        self._slave: int | None = None
        if terminal:
            self.terminal, self._slave = os.openpty()
        self._end_reason: str | None = None
        self._closing = threading.Lock()
        self._is_closed = self._is_asking = False
        self._host_link = host_link = HostLink(
            machine.link.fileno(), lambda: machine.is_running, self._on_end
        )
        self._bridge = Bridge(host_link, self._outer.make_socket, lambda: machine.is_asleep)
        requests = os.open(f"{self.files_on_host}/{PIPE_NAME}", os.O_WRONLY | os.O_NONBLOCK)
        LinkStream(host_link.link, REQUESTS_STREAM, requests, "sink")
        host_link.link.watched[machine.console.fileno()] = self._read_console
        self._files_size = 0
        host_link.handlers[FILES_SIZE] = self._note_files_size
        host_link.each_tick.append(self._look_at_leftovers)
        host_link.start()

    def await_boot(self) -> None:
        self._host_link.settled.wait()
        if self._end_reason:
            raise SandboxError(f"the machine could not start: {self._end_reason}")
        self._machine.booted()

    def spawn(self, request: SpawnRequest) -> LinuxCommand:
        if self._end_reason:
            raise self._gone()
        terminal = self._slave if request.terminal is None else request.terminal
        guest_command = GuestCommand(self._host_link, request, terminal)
        try:
            on_end = self._machine.command_begins()
        except BaseException:
            guest_command.abandon()
            raise
        if not self._host_link.soon(guest_command.begin):
            guest_command.abandon()
            on_end(True)
            raise self._gone()
        return LinuxCommand(guest_command.channel, request.cwd, on_end, self._gone)

    def make_socket(self, family: int, kind: int) -> int:
        return self._outer.make_socket(family, kind)

    def adopt_socket(self, fd: int) -> socket.socket:
        """Wraps a socket from `make_socket`, so that listening and connecting reach the guest."""
        return self._bridge.mirrored(fd)

    def open_terminal(self) -> OwnTerminal:
        master, slave = os.openpty()
        return OwnTerminal(master, slave, lambda: os.close(master))

    def usage(self) -> ResourceUsage:
        when_empty = b"done 0 %d" % self._files_size
        words = self._ask(b"usage " + marshal.dumps(self._private), when_empty).split()
        if len(words) != 3 or not all(map(bytes.isdigit, words[1:])):
            raise self._gone()
        return ResourceUsage(*map(int, words[1:]))

    def terminate(self) -> None:
        self._ask(b"terminate", b"done")

    def why_ended(self) -> str | None:
        return self._end_reason

    def is_empty(self) -> bool:
        begun = self._machine.commands_begun
        if self._ask(b"children", _NO_CHILDREN) != _NO_CHILDREN:
            return False
        self._machine.sleep_if_empty(begun)
        return True

    def pause(self) -> None:
        self._machine.pause()

    def resume(self) -> None:
        self._machine.resume()

    def close(self) -> Sequence[Denial]:
        with self._closing:
            if self._is_closed:
                return ()
            self._is_closed = True
            self._end_reason = self._end_reason or "the sandbox was closed. Start a new one."
            self._host_link.close()
            self._bridge.close()
            for fd in (self.terminal, self._slave):
                if fd is not None:
                    os.close(fd)
            return self._machine.close()

    def _ask(self, request: bytes, when_empty: bytes) -> bytes:
        """Returns the init's answer. A sleeping machine is not woken, and gives `when_empty`."""
        answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        is_sent = False
        for _ in range(_ANSWER_SECONDS * 10):
            if self._end_reason:
                break
            if self._machine.is_asleep:
                return when_empty
            is_sent = is_sent or self._host_link.soon(lambda: self._request(request, answers.put))
            try:
                if answer := answers.get(timeout=0.1):
                    return answer
            except queue.Empty:
                continue
        raise self._gone()

    def _request(self, request: bytes, on_answer: Callable[[bytes], None]) -> None:
        def hear(answer: bytes) -> None:
            del self._host_link.answers[number]
            on_answer(answer)

        number = self._host_link.next_number()
        self._host_link.answers[number] = hear
        self._host_link.order(number, "request", request, [], None)

    def _look_at_leftovers(self) -> None:
        def hear(answer: bytes) -> None:
            self._is_asking = False
            if answer == _NO_CHILDREN:
                self._machine.sleep_if_empty(begun)

        begun = self._machine.commands_begun
        if self._machine.has_only_leftovers and not self._is_asking:
            self._is_asking = True
            self._request(b"children", hear)

    def _note_files_size(self, _: int, size: bytes) -> None:
        self._files_size = int.from_bytes(size[:8], "little")

    def _read_console(self) -> None:
        if not self._machine.read_console():
            del self._host_link.link.watched[self._machine.console.fileno()]

    def _on_end(self, cause: str) -> None:
        if self._end_reason is None:
            stopped = self._outer.why_ended()
            self._end_reason = (
                f"{stopped}. Start a new one." if stopped else self._machine.explain(cause)
            )
        self._machine.kill()

    def _gone(self) -> SandboxError:
        return SandboxError(self._end_reason or "the guest gave no proper answer. Start a new one.")
