"""The process that starts a sandbox's commands, each with a restricted copy of its own token.

It exists for two reasons. Only an administrator may start a process with another account's token,
so the dedicated account needs a process of its own. And a restricted process cannot make a console,
while on the person's it could type into their shell; so commands share the runner's hidden one.

The host and the runner talk in lines of JSON over unnamed pipes, which no other process can open.
The runner ends when they close.
"""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from cerco.backends.windows.starters import RestrictedStarter
from cerco.backends.windows.win32 import desktops, processes, tokens
from cerco.backends.windows.win32.calls import THIS_PROCESS, Win32Error, call, close, duplicate
from cerco.backends.windows.win32.processes import ProcessSpec, StartedProcess

if sys.platform == "win32":
    import msvcrt
else:
    msvcrt: Any = None


class RunnerClient:
    """The host's handle on the runner process."""

    def __init__(
        self,
        begin: Callable[[Sequence[int]], StartedProcess],
        sids: Sequence[str],
        owners: Sequence[str],
        *,
        is_account: bool,
        own_desktop: bool,
    ) -> None:
        """`begin` starts `serve` on three handles."""
        (its_input, requests), (answers, its_output) = os.pipe(), os.pipe()
        self._requests, self._answers = os.fdopen(requests, "wb"), os.fdopen(answers, "rb")
        self.process = 0
        try:
            with contextlib.ExitStack() as theirs:
                stdio = [its_input, its_output, os.dup(its_output)]
                for fd in stdio:
                    theirs.callback(os.close, fd)
                    os.set_inheritable(fd, True)
                self.process = begin([msvcrt.get_osfhandle(fd) for fd in stdio]).handle
            self._ask(
                {"sids": sids, "owners": owners, "account": is_account, "desktop": own_desktop}
            )
        except BaseException:
            self.close()
            raise

    def start(self, spec: ProcessSpec) -> StartedProcess:
        pid, handle = self._ask(spec._asdict() | {"environment": spec.environment.hex()})
        return StartedProcess(pid, duplicate(handle, self.process, THIS_PROCESS, move=True))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._requests.close()
        if self.process:
            with contextlib.suppress(OSError):  # it has ended already
                call("TerminateProcess", self.process, 0)
            processes.wait_for(self.process)
            close(self.process)
        self._answers.close()

    def _ask(self, request: dict[str, Any]) -> Any:
        with contextlib.suppress(OSError):  # its last words say more
            self._requests.write(json.dumps(request).encode() + b"\n")
            self._requests.flush()
        line = self._answers.readline(1 << 16)
        if not line.startswith(b"{"):
            words = (line + self._answers.read(1 << 16)).decode(errors="replace").strip()
            raise OSError(0, f"the account's runner ended: {words.splitlines()[-1:] or 'silently'}")
        answer = json.loads(line)
        if "error" in answer:
            raise Win32Error(*answer["error"])
        return answer["result"]


def serve() -> None:
    if sys.platform == "win32":  # a command may send these to all who share its console
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGBREAK, signal.SIG_IGN)
    starter = None
    for line in sys.stdin.buffer:
        request = json.loads(line)
        answer: dict[str, object] = {"result": None}
        try:
            if starter is None:
                starter = _starter_for(request)
            else:
                request["environment"] = bytes.fromhex(request["environment"])
                answer = {"result": starter.start(ProcessSpec(**request))}
        except Win32Error as error:
            answer = {"error": [error.function, error.code]}
        sys.stdout.buffer.write(json.dumps(answer).encode() + b"\n")
        sys.stdout.buffer.flush()


def _starter_for(request: dict[str, Any]) -> RestrictedStarter:
    owners = list(dict.fromkeys([tokens.user_sid(), *request["owners"]]))
    if request["account"]:
        desktops.enter_new_station(owners)
    return RestrictedStarter(
        request["sids"], owners, own_desktop=request["desktop"], keeps_logon=not request["account"]
    )
