"""What a person is shown of a request before they answer it."""

import datetime

from cerco.core.host.paths import as_written
from cerco.requests.request import Request


def subject_of(request: Request) -> str:
    """Exactly what an approval would grant."""
    is_bare_host = request.grant.is_network and not request.target.rpartition(":")[2].isdigit()
    ports = " (ports 80 and 443)" if is_bare_host and request.status != "refused" else ""
    return f"{request.operation} {as_written(request.target)}{ports}"


def details_of(request: Request, *, is_running: bool) -> list[tuple[str, str]]:
    """Labels and values, which are not printable yet.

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
