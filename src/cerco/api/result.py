"""What a finished command leaves."""

import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from cerco.core.coverage import Coverage
from cerco.core.denials import Denial
from cerco.errors import CercoError

if TYPE_CHECKING:
    from cerco.undo.handles import Changes

Output = TypeVar("Output", str, bytes)


@dataclass(frozen=True, slots=True)
class Result(Generic[Output]):
    args: Any
    #: The command's own; 128+N for signal N; 124 on timeout; 126 and 127 as in `env`.
    returncode: int
    #: Empty for a stream that was sent elsewhere.
    stdout: Output
    stderr: Output
    #: Whether a stream was cut at `max_output` bytes.
    truncated: bool
    #: The key under [process] whose limit it ran into, such as "timeout" or "memory"; or None.
    limit_hit: str | None
    denials: Sequence[Denial]
    backend: str
    coverage: Mapping[str, Coverage] = field(repr=False)
    #: Seconds, of the command and of all it started that ended before it.
    cpu_time: float = 0
    #: Bytes, of those processes together.
    peak_memory: int = 0
    #: From `cerco.run` with a checkpoint, a review or a disposable sandbox. If they could not
    #: be read, using them raises the error.
    changes: "Changes | None" = None
    #: With a `limit_hit` other than "timeout": what was reached, and how to allow more.
    limit_advice: str | None = None
    #: How many bytes were left out of each stream.
    stdout_cut: int = 0
    stderr_cut: int = 0

    def check_returncode(self) -> None:
        if self.returncode:
            raise CommandError(self)


class CommandError(CercoError, subprocess.CalledProcessError):
    """A command run with `check=True` failed, or ran out of time."""

    def __init__(self, result: Result[Any]) -> None:
        subprocess.CalledProcessError.__init__(
            self, result.returncode, result.args, result.stdout, result.stderr
        )
        self.args = (result,)
        self.result = result

    def __str__(self) -> str:
        limit = f" ({self.result.limit_hit})" if self.result.limit_hit else ""
        limit += f": {self.result.limit_advice}" if self.result.limit_advice else ""
        return f"the command {self.cmd!r} ended with status {self.returncode}{limit}"


class TimeoutExpired(CercoError, subprocess.TimeoutExpired):
    """`wait` or `communicate` gave up. The process is still running."""

    def __init__(self, cmd: Any, timeout: float) -> None:
        subprocess.TimeoutExpired.__init__(self, cmd, timeout)
        self.args = (cmd, timeout)
