"""One running sandbox on Windows."""

import contextlib
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any

from cerco.backends.windows import cmdline
from cerco.backends.windows.command import DYING_SECONDS, KILL, WindowsCommand
from cerco.backends.windows.job_set import JobSet
from cerco.backends.windows.layout import WindowsLayout
from cerco.backends.windows.new_protected_files import NewProtectedFiles
from cerco.backends.windows.starters import ProcessStarter
from cerco.backends.windows.win32 import constants as c
from cerco.backends.windows.win32.calls import THIS_PROCESS, Win32Error, duplicate, known_folder
from cerco.backends.windows.win32.processes import ProcessSpec, StartedProcess
from cerco.core.backend import Instance, ResourceUsage, SpawnRequest
from cerco.core.denials import Denial
from cerco.core.host.disk import Disk
from cerco.core.host.text import printable
from cerco.core.policy.rules import DENY_EXEC
from cerco.errors import SandboxError
from cerco.windows_host import winpaths

if sys.platform == "win32":
    import msvcrt
else:
    msvcrt: Any = None

_CANNOT_RUN, _NOT_FOUND = 126, 127
_TERMINATE = 15


class WindowsInstance(Instance):
    def __init__(
        self,
        plan: WindowsLayout,
        run: str,
        starter: ProcessStarter,
        env: dict[str, str],
        shared: str,
        held: contextlib.ExitStack,
    ) -> None:
        """`held` is released once every process has ended."""
        self.env, self.files_folder, self.files_on_host = env, shared, shared
        self._plan, self._starter = plan, starter
        self._new_protected_files = NewProtectedFiles(plan.perimeter, run)
        self._cmd = known_folder(c.CSIDL_SYSTEM) + "\\cmd.exe"
        self._lock = threading.RLock()
        self._commands: list[WindowsCommand] = []
        self._is_closed = self._may_have_written = False
        self._jobs = JobSet(plan.perimeter.limits, plan.ui_limits)
        held.callback(self._jobs.close)
        self._held = held.pop_all()

    def spawn(self, request: SpawnRequest) -> WindowsCommand:
        with self._lock:
            if self._is_closed:
                raise SandboxError("this sandbox is closed. Start a new one.")
            if not self._may_have_written:
                self._new_protected_files.accept_present()
            try:
                with contextlib.ExitStack() as on_failure:
                    job, chain = self._jobs.add()
                    on_failure.callback(job.close)
                    started = self._start(request, chain)
                    on_failure.pop_all()
            except OSError as error:
                raise SandboxError(
                    f"the {self._plan.kind} backend could not start a command: "
                    f"{printable(error.strerror or str(error))}. Run `cerco doctor`."
                ) from None
            self._may_have_written = True
            command = WindowsCommand(job, started, self._on_end)
            self._commands = [*(each for each in self._commands if each.is_running), command]
            return command

    def usage(self) -> ResourceUsage:
        with self._lock:
            return ResourceUsage(
                self._jobs.count(), sum(job.memory() for job in self._jobs.outermost)
            )

    def terminate(self) -> None:
        self._end_all(_TERMINATE)

    def why_ended(self) -> str | None:
        return "it was closed" if self._is_closed else None

    def is_empty(self) -> bool:
        with self._lock:
            return not self._jobs.count()

    def pause(self) -> None:
        with self._lock:
            for job in self._jobs.outermost:
                job.pause()

    def resume(self) -> None:
        with self._lock:
            for job in self._jobs.outermost:
                job.resume()

    def close(self) -> Sequence[Denial]:
        with self._lock:
            if self._is_closed:
                return ()
            with self._held:
                try:
                    self._end_all(KILL)
                    for job in self._jobs.outermost:
                        job.wait_until_empty(DYING_SECONDS)
                    return self._new_protected_files.sweep() if self._may_have_written else ()
                finally:
                    self._is_closed = True

    def _end_all(self, number: int) -> None:
        with self._lock:
            if not self._is_closed:
                for command in self._commands:
                    command.send_signal(number)
                for job in self._jobs.outermost:
                    job.kill(128 + number)

    def _on_end(self) -> tuple[Sequence[Denial], str | None]:
        with self._lock:
            if self._is_closed:
                return (), None
            self._may_have_written = bool(self._jobs.count())
            return self._new_protected_files.sweep(), self._jobs.limit_hit()

    def _start(self, request: SpawnRequest, chain: Sequence[int]) -> StartedProcess | int:
        name, *arguments = map(os.fsdecode, request.argv)
        folder = winpaths.native(winpaths.internal(os.fsdecode(request.cwd)))
        if not os.path.isdir(folder):
            raise SandboxError(
                f"cannot start a command in {printable(folder)}. Choose a folder that exists."
            )
        given = {os.fsdecode(key): os.fsdecode(value) for key, value in request.variables().items()}
        env = cmdline.merged(given)
        if self._plan.kind == "windows-account":
            env.pop("NO_PROXY", None)  # the firewall closes loopback too, but the proxy serves it
        block = cmdline.environment_block(env)
        if (found := cmdline.find_program(name, folder, env, os.path.isfile)) is None:
            return _complain(request, _NOT_FOUND, f"{name}: command not found")
        real = Disk().resolve(winpaths.internal(found)).path
        if self._plan.perimeter.rules.governing(real).name == DENY_EXEC:
            fix = "To allow it: remove it from deny_exec"
            return _complain(request, _CANNOT_RUN, f"blocked running {name} ({DENY_EXEC}). {fix}")
        program, line = cmdline.command_line(found, arguments, self._cmd)
        if None in request.stdio:
            self.open_terminal()  # it raises the error that this backend has no terminals
        target, own = self._starter.process, (msvcrt.get_osfhandle(fd or 0) for fd in request.stdio)
        stdio = [duplicate(each, THIS_PROCESS, target, inherit=True) for each in own]
        jobs = [duplicate(each, THIS_PROCESS, target) for each in chain]
        try:
            return self._starter.start(ProcessSpec(program, line, block, folder, stdio, jobs))
        except Win32Error as error:
            if not error.function.startswith("CreateProcess") or error.code == c.ERROR_DIRECTORY:
                raise
            if error.code == c.ERROR_NOT_SUPPORTED and self._plan.ui_limits:
                raise SandboxError(
                    f"cannot run {printable(name)}: {error.strerror}. Cerco may be in a job that "
                    "rules out UI limits. Start it from another terminal, or use windows-account."
                ) from None
            is_full = error.code == c.ERROR_NOT_ENOUGH_QUOTA
            why = "the sandbox is at a limit under [process]" if is_full else error.strerror
            return _complain(request, _CANNOT_RUN, f"cannot run {name}: {why}")


def _complain(request: SpawnRequest, status: int, words: str) -> int:
    if (stderr := request.stdio[2]) is not None:
        with contextlib.suppress(OSError):
            # Short, because nothing reads the pipe yet.
            os.write(stderr, f"cerco: {printable(words)[-600:]}\n".encode(errors="replace"))
    return status
