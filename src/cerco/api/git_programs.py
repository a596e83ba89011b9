"""Running the programs that git's settings name, on the host and at a sandbox's request.

The sandbox chooses the moment, so it is not enough that the guard puts a changed script back soon
after. Nothing is run from a place that the sandbox can write at all.
"""

import contextlib
import os
import re
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence

from cerco.core.git.gitconfig import Setting
from cerco.core.host.disk import Disk
from cerco.core.host.files import write_all
from cerco.core.host.folders import Host
from cerco.core.host.paths import ancestors, search_path
from cerco.core.host.text import printable
from cerco.core.judge.inventory import expand
from cerco.core.judge.settings import scripts_named_by
from cerco.core.policy.rules import RuleTable
from cerco.errors import PolicyError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

# A command may redirect to these. They are writable, but hold no program.
_STREAMS = ("/dev/null", "/dev/stdin", "/dev/stdout", "/dev/stderr", "/dev/tty")


class HostPrograms:
    def __init__(self, rules: RuleTable, host: Host) -> None:
        self._rules, self._host = rules, host
        self._processes: set[subprocess.Popen[bytes]] = set()

    def find(self, name: str) -> str:
        if "/" in name:
            name = expand(name, "/", self._host.folders.home)
            self._check_path(name)
        found = shutil.which(name, path=self._environ()["PATH"])
        if not found or not found.startswith("/"):
            raise PolicyError(f"{printable(name)} is not installed outside the sandbox.")
        self._check_path(found)  # it may be a link into the workspace
        return found

    def check_command(self, command: str) -> None:
        """Refuses a command line that names a file which the sandbox can change."""
        for word in scripts_named_by(Setting("core", None, "sshcommand", command)):
            self._check_path(expand(word, "/", self._host.folders.home))
        path = self._environ()["PATH"]
        for word in re.findall(r"[\w.+-]+", command):  # the shell looks any of these up
            if found := shutil.which(word, path=path):
                self._check_path(found)

    def run(self, argv: Sequence[str], output: int, log: int, feed: bytes | int) -> int:
        """`feed` is the program's input, or the pipe that it comes from."""
        process = self._start(argv, output, log)
        try:
            if isinstance(feed, bytes):
                process.communicate(feed)
            else:
                _relay(feed, process)
            return min(abs(process.wait()), 255)
        finally:
            self._processes.discard(process)

    def output(self, argv: Sequence[str], feed: bytes = b"", **variables: str) -> bytes:
        """Returns stdout, or nothing on failure. Stderr is dropped, as it might hold a secret."""
        process = self._start(argv, subprocess.PIPE, subprocess.DEVNULL, **variables)
        try:
            printed, _ = process.communicate(feed)
            return b"" if process.returncode else printed
        finally:
            self._processes.discard(process)

    def close(self) -> None:
        for process in self._processes.copy():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)

    def _start(
        self, argv: Sequence[str], output: int, log: int, **variables: str
    ) -> "subprocess.Popen[bytes]":
        try:
            process = subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=log,
                cwd="/",  # so that no relative path leads into the workspace
                env=self._environ() | variables,
                start_new_session=True,
            )
        except OSError as error:
            raise PolicyError(f"cannot run {printable(argv[0])}: {error.strerror}.") from None
        self._processes.add(process)
        return process

    def _check_path(self, path: str) -> None:
        if path not in _STREAMS and self._can_be_changed(path):
            raise PolicyError(
                f"git's settings would have the host use {printable(path)}, which is in a "
                "folder that the sandbox can write. Move it out of there."
            )

    def _can_be_changed(self, path: str) -> bool:
        real, links = Disk().resolve(path)
        shown = (step for step in (real, *links) if self._rules.governing(step).is_readable)
        return any(self._rules.is_writable(at) for step in shown for at in (step, *ancestors(step)))

    def _environ(self) -> dict[str, str]:
        """Returns the host's variables, with a PATH on which the agent can put nothing."""
        safe = (each for each in search_path(self._host.environ) if not self._can_be_changed(each))
        return {**self._host.environ, "PATH": ":".join(safe)}


def _relay(source: int, process: "subprocess.Popen[bytes]") -> None:
    """A named pipe that no writer has opened yet reads as ended, but does not poll as that."""
    assert process.stdin is not None
    poll = select.poll()
    poll.register(source, select.POLLIN)
    with contextlib.suppress(BrokenPipeError), process.stdin:
        while process.poll() is None:
            if poll.poll(20):
                if not (chunk := os.read(source, 1 << 16)):
                    return
                write_all(process.stdin.fileno(), chunk)
