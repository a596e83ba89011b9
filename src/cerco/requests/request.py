"""A request for more access: as it is stored, as a callback sees it, and as a person does."""

import datetime
from collections.abc import Callable
from typing import Literal, NamedTuple

from cerco.core.host.paths import as_written
from cerco.requests.grant import Grant, Operation, Scope

# A person or a callback rejects; Cerco refuses what no approval could grant.
Status = Literal["pending", "approved", "rejected", "refused", "expired"]
# When an approval takes effect. None until its sandbox has acted on it.
Effect = Literal["connection", "now", "next command", "next run", "used", "never"]


class Request(NamedTuple):
    id: str
    operation: Operation
    target: str  # as the host resolved it
    why: str  # the agent's words, made printable; empty if it was blocked and did not ask
    asked_as: str  # the target as the agent wrote it
    warnings: tuple[str, ...]
    workspace: str
    run: str
    agent: str
    policy: str  # the digest
    policy_file: str | None
    keeps_running: bool  # whether its sandbox can run another command
    created: float
    expires: float
    times: int = 1
    status: Status = "pending"
    scope: Scope | None = None
    decided_by: str | None = None
    note: str = ""  # the reason for a no, or for a yes that could not apply at once
    effect: Effect | None = None

    @property
    def grant(self) -> Grant:
        return Grant(self.operation, self.target, self.scope or "once")

    @property
    def is_automatic(self) -> bool:
        """Whether it stands for a blocked connection, about which the agent has said nothing."""
        return not self.why


def with_written_paths(request: Request) -> Request:
    """Spells the paths for a person or a callback. That changes them only on Windows."""
    return request._replace(
        target=as_written(request.target),
        asked_as=as_written(request.asked_as),
        workspace=as_written(request.workspace),
        policy_file=request.policy_file and as_written(request.policy_file),
    )


Verdict = bool | Scope | None
Callback = Callable[[Request], Verdict]


def subject_of(request: Request) -> str:
    """Exactly what an approval would grant."""
    is_bare_host = request.grant.is_network and not request.target.rpartition(":")[2].isdigit()
    ports = " (ports 80 and 443)" if is_bare_host and request.status != "refused" else ""
    return f"{request.operation} {as_written(request.target)}{ports}"


def details_of(request: Request, *, is_running: bool) -> list[tuple[str, str]]:
    """Returns labels and values, which the caller must still make printable.

    The agent's own words come last and in quotes, so that they cannot pose as Cerco's.
    """
    rows = [("warning", warning) for warning in request.warnings]
    if request.asked_as != request.target:
        rows.append(("asked as", request.asked_as))
    life = "running" if is_running else "ended"
    rows += [("workspace", request.workspace), ("run", f"{request.run} ({life})")]
    if request.agent:
        rows.append(("agent", request.agent))
    repeats = f", {request.times} times" if request.times > 1 else ""
    rows.append(("asked", moment(request.created) + repeats))
    if request.status != "pending":
        details = (request.scope, request.decided_by and f"by {request.decided_by}", request.note)
        rows.append(("status", ", ".join(filter(None, (request.status, *details)))))
    if request.is_automatic:
        return [*rows, ("cause", "a program tried this host, and was blocked")]
    return [*rows, ("it says", f'"{" ".join(request.why.split())}"')]


def moment(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")
