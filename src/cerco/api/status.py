"""How a command ends: its exit status, the time it gets to stop, and what is known afterwards."""

from __future__ import annotations

from collections.abc import Sequence

from cerco.core.denials import Denial
from cerco.core.host.light_typing import NamedTuple
from cerco.errors import SandboxError

TIMEOUT_STATUS = 124
FAILED_STATUS = 125  # Cerco itself failed, not the command
KILLED_STATUS = 137
# How long a command gets to tidy up after SIGTERM or SIGHUP, before it is killed.
GRACE_SECONDS = 3
# How long a killed command gets to be reported dead, before the whole sandbox is ended.
KILL_SECONDS = 5


class Outcome(NamedTuple):
    """The result of a command of the command line, or of a whole sandbox that it served."""

    status: int
    denials: Sequence[Denial]
    limit_hit: str | None = None
    error: SandboxError | None = None
    #: The PID, or 0 for this process group, that must still get the Ctrl-C which ended the command.
    interrupt: int | None = None
    cpu_time: float = 0
    peak_memory: int = 0


def exit_status(number: int) -> int:
    """Converts the number of an "exited" event to the status that a shell would give."""
    return number if number >= 0 else 128 - number
