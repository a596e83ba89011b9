"""Denials as a model needs them: what was refused, by which rule, and how to ask for it."""

import json
import re
from collections.abc import Sequence

from cerco.activity.denials import NAMING, Denial
from cerco.activity.suggest import is_caching_bytecode
from cerco.activity.summary import gathered
from cerco.approvals.judge import judge
from cerco.host.disk import Disk
from cerco.host.paths import ancestors, parent_of
from cerco.host.text import printable
from cerco.mcp.shapes import Ask, Denied
from cerco.policy.decide import Operation
from cerco.policy.decision import Decision
from cerco.policy.loader.access import explain, path_from
from cerco.policy.perimeter import Perimeter
from cerco.policy.rules import DENY_EXEC

MOST_SHOWN = 10
_LONGEST_TARGET = 1000
_MOST_GUESSES = 50
_COMPLAINT = re.compile(
    # A hidden folder seems not to exist, also to a program that would make something in it.
    r"(?P<write>read-only file system|cannot (create|touch)\b.*(no such file|nonexistent))"
    "|(?P<either>permission denied)|no such file",
    re.IGNORECASE,
)
_PATH = re.compile(
    r"""['"`\u2018]([^'"`\u2019\0]*/[^'"`\u2019\0]*)['"\u2019]|(?<!\S)([^\s:'"\0]*/[^\s:'"\0]*)"""
)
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
) -> tuple[list[Denied], int]:
    """The gravest, and how many are left out."""
    disk = Disk()
    entries = gathered(
        [each for each in denials if not is_caching_bytecode(each, disk)], perimeter.short
    )
    shown = []
    for denial, members in entries[:MOST_SHOWN]:
        ask, advice = _remedy(_to_ask_about(denial, members), perimeter, disk)
        if denial.kind == "network" and not has_proxy:
            ask, advice = None, _NO_PROXY
        shown.append(
            Denied(
                kind=denial.kind,
                operation=denial.operation,
                target=printable(denial.target[:_LONGEST_TARGET]),
                rule=denial.rule,
                reason=printable(denial.reason or _what_the_guard_did(denial)),
                count=sum(each.count for each in members),
                program=denial.program and printable(denial.program[:_LONGEST_TARGET]),
                inferred=inferred,
                request_access=ask,
                advice=advice,
            )
        )
    return shown, len(entries[MOST_SHOWN:])


def in_words(denied: Denied) -> str:
    who = f" by {denied.program}" if denied.program else ""
    times = f", {denied.count} times" if denied.count > 1 else ""
    return (
        f"{'Probably denied' if denied.inferred else 'Denied'}: {denied.operation} "
        f"{denied.target}{who}{times} (rule {denied.rule}: {denied.reason}). {denied.advice}"
    )


def infer(output: str, folder: str, perimeter: Perimeter) -> list[Denial]:
    """Where files are not watched: the paths that error messages name, and the policy denies."""
    disk, found = Disk(), {}
    complaints = [
        (match, quoted or bare)
        for line in dict.fromkeys(output.splitlines())
        if (match := _COMPLAINT.search(line[:_LONGEST_TARGET]))
        for quoted, bare in _PATH.findall(line[:_LONGEST_TARGET])
        if not line.startswith(f"{bare}:")  # the program's own name
    ]
    for complaint, written in complaints[:_MOST_GUESSES]:
        path = path_from(written if written[0] in "/~" else f"{folder}/{written}", perimeter)
        path = name_for(perimeter.meant_by(path), perimeter, disk)
        operations: list[Operation] = []
        if not complaint["write"] and disk.entry(path).exists:
            operations.append("read")
        if (complaint["write"] or complaint["either"]) and disk.entry(parent_of(path)).exists:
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


def _to_ask_about(denial: Denial, members: list[Denial]) -> Denial:
    """A group's folder, unless that is too wide or would not help: then its first member."""
    flag = (denial.suggestion or "").partition(" ")[0]
    if len(members) > 1 and flag in ("--read", "--write"):
        return denial._replace(operation=flag.removeprefix("--"))
    return members[0]


def _remedy(denial: Denial, perimeter: Perimeter, disk: Disk) -> tuple[Ask | None, str]:
    if ask := _ask_for(denial, perimeter, disk):
        judgement = judge(perimeter, ask.operation, ask.target)
        if judgement.outcome == "refused":
            return None, f"No approval can grant this. {_FINAL}"
        if judgement.outcome == "askable":
            call = {"operation": ask.operation, "target": ask.target, "why": "<your reason>"}
            words = json.dumps(call, ensure_ascii=False)
            return ask, f"If the task needs it, call request_access with {words}."
    if denial.suggestion == "--write /tmp":
        return None, "Use the folder in $TMPDIR instead."
    fix = (
        f"Only the user can allow it: {printable(denial.suggestion)}. " if denial.suggestion else ""
    )
    return None, fix[: 2 * _LONGEST_TARGET] + _FINAL


def _ask_for(denial: Denial, perimeter: Perimeter, disk: Disk) -> Ask | None:
    target = denial.target
    if not target.isprintable() or len(target) > _LONGEST_TARGET:
        return None
    if denial.kind != "file":
        is_reachable = denial.operation in ("connect", "resolve") and not target.startswith("@")
        return Ask("connect", target) if is_reachable else None
    if denial.operation not in ("write", *NAMING):
        return Ask("read", target) if denial.rule != DENY_EXEC else None
    is_name = denial.operation in NAMING or not disk.entry(target).exists
    if is_name and not denial.is_from_guard and perimeter.rules.at(target) is None:
        # A name belongs to its folder, and a grant creates nothing.
        folder = next((each for each in ancestors(target) if disk.entry(each).exists), target)
        if perimeter.rules.governing(folder).level != "write":
            target = folder
    return Ask("write", target)
