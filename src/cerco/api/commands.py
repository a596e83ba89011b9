"""What can be done in a sandbox, whether this process started it or connected to it."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from cerco.api import call
from cerco.api.call import Arguments, PopenOptions, RunOptions, Spawner, TextEncoding
from cerco.api.exchange import MAX_OUTPUT
from cerco.api.execution import Execution
from cerco.api.result import Result
from cerco.core.coverage import Coverage
from cerco.core.host.paths import system_path
from cerco.errors import UsageError

if TYPE_CHECKING:
    from cerco.api.files import Files
    from cerco.api.interpreter import Interpreter
    from cerco.api.process import Process


class Commands:
    _session: Spawner

    @property
    def workspace(self) -> str:
        return system_path(self._session.folder)

    @property
    def run_id(self) -> str:
        """Its name in the audit log, in requests and in `$CERCO_SANDBOX`."""
        return self._session.run_id

    @property
    def backend(self) -> str:
        return self._session.backend

    @property
    def coverage(self) -> Mapping[str, Coverage]:
        """For each rule, how much of it this backend enforces on this machine."""
        return MappingProxyType(self._session.coverage)

    @property
    def files(self) -> "Files":
        """Its files, as its commands see them."""
        from cerco.api.files import Files

        return Files(self, self._session)

    @overload
    def run(
        self, args: Arguments, *, text: Literal[True], **options: Unpack[RunOptions]
    ) -> Result[str]: ...
    @overload
    def run(
        self, args: Arguments, *, text: bool = False, **options: Unpack[RunOptions]
    ) -> Result[Any]: ...
    def run(
        self, args: Arguments, *, text: bool = False, **options: Unpack[RunOptions]
    ) -> Result[Any]:
        """Run a command to its end, and capture up to `max_output` bytes (64 MiB) of each stream.

        A timeout ends the command and all it started, and does not raise. `env` is laid over the
        policy's variables, and `cwd` is relative to the workspace.
        """
        return checked(Execution(self._session, args, text, options).finish(), options)

    def popen(self, args: Arguments, **options: Unpack[PopenOptions]) -> "Process":
        """Start a command. Unless told otherwise it has no input, and writes to your streams."""
        from cerco.api.process import Process

        call.check_known(options, PopenOptions.__optional_keys__)
        coding = TextEncoding.of(
            options.get("text", False), options.get("encoding"), options.get("errors")
        )
        bufsize = options.get("bufsize", -1)
        if not isinstance(bufsize, int) or bufsize > MAX_OUTPUT:
            raise UsageError("bufsize must be a number of bytes, up to 64 MiB.")
        streams = call.popen_streams(options)
        started = call.start(self._session, args, options, streams, wants_pid=True)
        return Process(self, self._session, args, started, coding, bufsize)

    def python(
        self, name: str = "", *, executable: str | os.PathLike[str] | None = None
    ) -> "Interpreter":
        """An interpreter that keeps its variables. The same arguments give the same one."""
        from cerco.api.interpreter import Interpreter

        program = None if executable is None else call.path_of(executable, "executable")
        if not isinstance(name, str):
            raise UsageError(f"an interpreter's name must be text, not {name!r}.")
        fresh = Interpreter(self, self._session, program)  # which starts nothing yet
        return self._interpreters.setdefault((name, program), fresh)

    @cached_property
    def _interpreters(self) -> "dict[tuple[str, str | None], Interpreter]":
        return {}

    def publish(self, port: int) -> int:
        """Let the host reach a server on this port inside. Returns a free port on its loopback."""
        return self._session.publish(port)

    def set_network(self, allow: Sequence[str] | None = None, *, deny: Sequence[str] = ()) -> None:
        """Replace the allowed hosts: `[]` goes offline, and None returns to the policy's.

        Taking anything away cuts every open connection. The policy's denies and the ceiling hold.
        """
        self._session.set_network(allow, deny)


def checked(result: Result[Any], options: RunOptions) -> Result[Any]:
    if options.get("check"):
        result.check_returncode()
    return result
