"""The process that owns a named sandbox, from its start until it is stopped or has been idle."""

import _socket
import contextlib
import io
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cerco.api.named import admission, registry
from cerco.api.named.exec_server import ExecServer, discard_output
from cerco.api.named.keeper_socket import PROTOCOL, KeeperSocket
from cerco.api.session import Session
from cerco.api.status import GRACE_SECONDS
from cerco.backends.remote.messages import Message, as_bytes, error_message
from cerco.core.denials import Denial, DenialCounts
from cerco.core.host.files import Descriptor
from cerco.core.linux.init.kernel import memfd_create
from cerco.errors import CercoError, SandboxClosedError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_CHECK_SECONDS = 0.5
_GREETING_SECONDS = 10
_FAREWELL_SECONDS = 1


class Keeper:
    """Accepts clients on the sandbox's socket, and serves each on a thread of its own."""

    def __init__(
        self, name: str, folder: str, lock: int, session: Session, idle: float | None
    ) -> None:
        self._name, self._folder, self._lock, self._idle = name, folder, lock, idle
        self._session = session
        self._started, self._last_used = time.time(), time.monotonic()
        self._active: set[KeeperSocket] = set()
        self._stderr = _StderrToClients()
        self._stoppers: list[KeeperSocket] = []
        self._state = threading.Condition()
        self._is_ending = False
        self.denials = DenialCounts()
        self._woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._server = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        with Descriptor(os.open(folder, os.O_PATH)) as fd:
            self._server.bind(registry.socket_path(fd))
        self._server.listen(1024)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

    def keep(self, farewell: Callable[[Sequence[Denial]], None]) -> None:
        """Returns once the sandbox has ended. What `farewell` says goes to whoever stopped it."""
        sys.stderr = self._stderr
        reason = "its keeper failed"
        try:
            reason = self._serve()
        finally:
            self._is_ending = True
            self._server.close()
            self._session.let_processes_end(GRACE_SECONDS)
            late = self._session.close()
            with self._state:
                self._state.wait_for(lambda: not self._active, _FAREWELL_SECONDS)
            self._stderr.clients = set(self._stoppers)
            if registry.is_claimed_by(self._folder, self._lock):
                farewell(late)
                self._session.audit("stop", name=self._name, reason=reason)

    def _serve(self) -> str:
        """Returns why the sandbox is to end."""
        poll = select.poll()
        for fd in (self._woken, self._server.fileno()):
            poll.register(fd, select.POLLIN)
        while True:
            ready = dict(poll.poll(_CHECK_SECONDS * 1000))
            if self._woken in ready:
                return "stopped" if self._stoppers else "its keeper was signalled"
            if problem := self._session.instance.why_ended():
                return problem
            if not registry.is_claimed_by(self._folder, self._lock):
                return "its folder was removed"
            if ready:
                self._accept_client()
            with self._state:
                if self._idle is not None and self._idle_seconds() >= self._idle:
                    self._is_ending = True
                    return f"idle for {self._idle:g} s"

    def _accept_client(self) -> None:
        try:
            fd = self._server._accept()[0]  # type: ignore[attr-defined, unused-ignore]
            client = KeeperSocket(_socket.socket(fileno=fd))
            threading.Thread(target=self._serve_client, args=(client,), daemon=True).start()
        except (OSError, RuntimeError):
            time.sleep(0.05)  # out of descriptors or threads; the running commands go on

    def _serve_client(self, client: KeeperSocket) -> None:
        try:
            if request := self._admit(client):
                self._answer(client, request)
        except CercoError as error:
            client.send(error_message(error))
        except OSError as error:
            client.send({"error": f"the keeper of {self._name} failed: {error.strerror}."})
        finally:
            if client not in self._stoppers:
                client.close()

    def _admit(self, client: KeeperSocket) -> Message | None:
        if not client.is_ready(select.POLLIN, _GREETING_SECONDS):
            return None
        request, proof = client.receive(may_be_long=False)
        try:
            problem = admission.refusal(client, proof, self._lock)
        finally:
            for fd in proof:
                os.close(fd)
        # Any release can stop a sandbox that another started.
        if not problem and request.get("protocol") != PROTOCOL and request.get("verb") != "stop":
            problem = "another release of Cerco started it. Stop it, and start it again"
        if problem:
            client.send({"error": f"cannot use the sandbox {self._name}: {problem}."})
        return None if problem else request

    def _answer(self, client: KeeperSocket, request: Message) -> None:
        if request.get("run") not in (None, self._session.run_id):
            raise SandboxClosedError(f"the sandbox {self._name} was started anew. Connect again.")
        if request["verb"] == "status":
            client.send(self._status())
        elif request["verb"] == "ask":
            with self._in_use(client):
                if asked := client.receive()[0]:
                    client.send(self._reply(asked["question"], *asked["arguments"]))
        elif request["verb"] == "adopt":
            discard_output(client.receive()[1])
        elif request["verb"] == "stop":
            self._stoppers.append(client)
            client.send({"stopping": True})
            os.write(self._wake, b"!")
        elif request["verb"] == "screenshot":
            with self._in_use(client), Descriptor(memfd_create(b"screenshot")) as picture:
                os.write(picture, self._session.screenshot())
                client.send({"picture": True}, [picture])
        else:
            with contextlib.closing(ExecServer(client, self._session, self.denials)) as server:
                with self._in_use(client):
                    server.run(request, self._stderr.clients)
                client.close()

    def _reply(self, question: str, *arguments: Any) -> Message:
        """Answers a question from a `RemoteSession`."""
        session = self._session
        if question == "explain":
            found = session.explain_failure([*map(as_bytes, arguments[0])], arguments[1])
            self.denials.add(found)
            return {"denials": found}
        if question == "publish":
            return {"port": session.publish(*arguments)}
        if question == "why_ended":
            return {"reason": session.why_ended()}
        if question == "set_network":
            session.set_network(*arguments)
        elif question == "note_exit":
            session.note_exit(*arguments)
        return {"facts": session.facts()._asdict()}

    @contextlib.contextmanager
    def _in_use(self, client: KeeperSocket) -> Iterator[None]:
        with self._state:
            if self._is_ending:
                raise SandboxClosedError(f"the sandbox {self._name} is stopping.")
            self._active.add(client)
        try:
            yield
        finally:
            with self._state:
                self._active.discard(client)
                self._last_used = time.monotonic()
                self._state.notify_all()

    def _idle_seconds(self) -> float:
        return 0 if self._active else time.monotonic() - self._last_used

    def _status(self) -> Message:
        perimeter, usage = self._session.perimeter, self._session.usage()
        facts = self._session.facts()
        return {
            "pid": os.getpid(),
            "run": facts.run,
            "uptime": round(time.time() - self._started, 1),
            "idle": round(self._idle_seconds(), 1),
            "idle_limit": self._idle,
            "memory": usage.memory,
            "processes": usage.processes,
            "limits": perimeter.limits,
            "policy": list(perimeter.sources),
            "presets": list(perimeter.presets),
            "display": perimeter.display,
            "mode": facts.mode,
            "backend": facts.backend,
            "workspace": perimeter.workspace,
        }


class _StderrToClients(io.TextIOBase):
    """Stands in for stderr: what Cerco says goes to every client who is running a command."""

    def __init__(self) -> None:
        self.clients: set[KeeperSocket] = set()

    def write(self, text: str) -> int:
        for client in self.clients.copy():
            with contextlib.suppress(OSError, ValueError):
                if client.is_ready(select.POLLOUT, 0):  # a suspended client must hold nobody up
                    client.send({"said": text})
        return len(text)
