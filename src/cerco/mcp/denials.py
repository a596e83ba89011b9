"""Denials as a model needs them: what was refused, by which rule, and how to ask for it."""

import json
from collections.abc import Sequence

from cerco import Denial
from cerco.core.host.disk import Disk
from cerco.core.host.paths import parent_of
from cerco.core.host.text import printable
from cerco.core.policy.decide import Operation
from cerco.core.policy.loader.access import explain, path_from
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import Decision
from cerco.learn.complaints import complaints_in
from cerco.learn.suggest import is_caching_bytecode
from cerco.learn.summary import gathered
from cerco.mcp.shapes import Ask, ShownDenial
from cerco.requests.assessment import LONGEST_TARGET, assess, request_for

MOST_SHOWN = 10
_FINAL = "Carry on without it, or tell the user. Do not try to work around it."
_NO_PROXY = (
    "No approval can give this sandbox a network. If the task needs one, tell the user to install "
    "bubblewrap, or to start this server with --accept-weaker network."
)


def name_for(path: str, perimeter: Perimeter, disk: Disk) -> str:
    """The real path, unless that would tell where a hidden link leads."""
    real, links = disk.resolve(path)
    return real if all(perimeter.rules.governing(each).is_readable for each in links) else path


def denial_from(operation: Operation, target: str, decision: Decision) -> Denial:
    kind = "file" if operation != "connect" else "socket" if target[0] == "/" else "network"
    fix, reason = decision.suggestion, decision.reason
    return Denial(kind, operation, target, decision.rule, True, 1, None, fix, reason)


def present(
    denials: Sequence[Denial],
    perimeter: Perimeter,
    *,
    inferred: bool = False,
    has_proxy: bool = True,
) -> tuple[list[ShownDenial], int]:
    """Gives the gravest denials in the form that a model sees, and how many are left out."""
    disk = Disk()
    entries = gathered(
        [each for each in denials if not is_caching_bytecode(each, disk)], perimeter.short
    )
    shown = []
    for denial, members in entries[:MOST_SHOWN]:
        ask, advice = _remedy(denial, members, perimeter, disk)
        if denial.kind == "network" and not has_proxy:
            ask, advice = None, _NO_PROXY
        shown.append(
            ShownDenial(
                kind=denial.kind,
                operation=denial.operation,
                target=printable(denial.target[:LONGEST_TARGET]),
                rule=denial.rule,
                reason=printable(denial.reason or _what_the_guard_did(denial)),
                count=sum(each.count for each in members),
                program=denial.program and printable(denial.program[:LONGEST_TARGET]),
                inferred=inferred,
                request_access=ask,
                advice=advice,
            )
        )
    return shown, len(entries[MOST_SHOWN:])


def in_words(denied: ShownDenial) -> str:
    who = f" by {denied.program}" if denied.program else ""
    times = f", {denied.count} times" if denied.count > 1 else ""
    return (
        f"{'Probably denied' if denied.inferred else 'Denied'}: {denied.operation} "
        f"{denied.target}{who}{times} (rule {denied.rule}: {denied.reason}). {denied.advice}"
    )


def infer(output: str, folder: str, perimeter: Perimeter) -> list[Denial]:
    """Finds denied paths in error messages, for a sandbox where not even writes are watched."""
    disk, found = Disk(), {}
    for error, written in complaints_in(output):
        path = path_from(written if written[0] in "/~" else f"{folder}/{written}", perimeter)
        path = name_for(perimeter.in_real_home(path), perimeter, disk)
        exists = disk.entry(path).exists
        operations: list[Operation] = ["read"] if exists and error != "unwritable" else []
        is_a_path = exists or ("/" in written and disk.entry(parent_of(path)).exists)
        if is_a_path and error in ("unwritable", "denied"):
            operations.append("write")
        for operation in operations:
            if not (decision := explain(operation, path, perimeter, disk)[1]).allowed:
                found[path] = denial_from(operation, path, decision)
                break
    return list(found.values())


def _what_the_guard_did(denial: Denial) -> str:
    return (
        "the change was undone" if denial.blocked else f"it is protected, but {denial.suggestion}"
    )


def _remedy(
    denial: Denial, members: list[Denial], perimeter: Perimeter, disk: Disk
) -> tuple[Ask | None, str]:
    if request := request_for(denial, members, perimeter, disk):
        ask = Ask(*request)
        assessment = assess(perimeter, ask.operation, ask.target)
        if assessment.outcome == "refused":
            return None, f"No approval can grant this. {_FINAL}"
        if assessment.outcome == "askable":
            call = {"operation": ask.operation, "target": ask.target, "why": "<your reason>"}
            words = json.dumps(call, ensure_ascii=False)
            return ask, f"If the task needs it, call request_access with {words}."
    if denial.suggestion == "--write /tmp":
        return None, "Use the folder in $TMPDIR instead."
    fix = (
        f"Only the user can allow it: {printable(denial.suggestion)}. " if denial.suggestion else ""
    )
    return None, fix[: 2 * LONGEST_TARGET] + _FINAL
