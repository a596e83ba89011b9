"""Answering `cerco why`: what was refused, in words for the agent, and how to ask for it.

A denial is recorded only if the host has the file, so the list of denials would tell the agent
what lies in hidden folders. About a hidden path this therefore says only what the policy does, by
the name that the agent gave, and never looks at the disk.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from cerco.core.denials import NAMING, OTHERS, Denial
from cerco.core.host.disk import Disk
from cerco.core.host.paths import as_written, is_within, parent_of
from cerco.core.host.text import printable, shell_word
from cerco.core.policy.agents import is_unneeded
from cerco.core.policy.decide import Access, decide
from cerco.core.policy.perimeter import Perimeter
from cerco.learn.summary import gathered
from cerco.requests.assessment import LONGEST_TARGET, assess, request_for
from cerco.requests.grant import Operation
from cerco.requests.replies import Replies
from cerco.requests.wire import Reply

PREFIX = b"why "
MOST_SHOWN = 10
_MOST_TOLD = 4096

_OPENING = "This command runs in a Cerco sandbox, which refused:"
_CLOSING = (
    "A person answers each request, and you can then try again. Ask only for what the task needs, "
    "and do not try to work around a refusal."
)
_NOTHING = """\
This command runs in a Cerco sandbox, which has refused no write or connection so far.
A file that seems to be missing may be hidden: `cerco why PATH` says what the policy allows.
To ask a person for more: cerco request read|write|connect TARGET --why "YOUR REASON\""""
_FINAL = "No request can grant this. Carry on without it, or tell the user."
_NO_NETWORK = "No request can give this sandbox a network. Tell the user."


class Question(NamedTuple):
    token: str
    only_new: bool
    named: list[str]  # paths to explain, in the place of the latest refusals
    failed: list[tuple[Operation, str]]  # paths from a failed command's output, to add to them


class _Entry(NamedTuple):
    key: tuple[str, str]
    what: str
    advice: str


def encode(question: Question) -> bytes:
    """The first newline ends whatever another writer left unfinished."""
    return b"\n" + PREFIX + json.dumps(question).encode() + b"\n"


def _decode(line: bytes) -> Question | None:
    try:
        token, only_new, named, failed = json.loads(line.removeprefix(PREFIX))
        question = Question(token, bool(only_new), [*named], [(a, b) for a, b in failed])
        paths = [*question.named, *(path for _, path in question.failed)]
        is_sound = (
            re.fullmatch("[0-9a-f]{32}", token)
            and all(operation in ("read", "write") for operation, _ in question.failed)
            and all(path.startswith("/") and b"\0" not in os.fsencode(path) for path in paths)
        )
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None
    return question if is_sound else None


class Explainer:
    """Answers `cerco why` for one sandbox, and remembers which denials it has already reported."""

    def __init__(self, shared_folder: Callable[[], str]) -> None:
        self._replies = Replies(shared_folder)
        self._told: dict[tuple[str, str], None] = {}

    def receive(
        self,
        line: bytes,
        denials: Sequence[Denial],
        hidden_writes: Sequence[str],
        perimeter: Perimeter,
        *,
        has_proxy: bool,
    ) -> None:
        """Take one untrusted line. Both lists have the latest first."""
        if (question := _decode(line)) is None:
            return
        if question.named:
            lines = [line for path in question.named for line in _about(path, perimeter)]
        else:
            entries = [_by_policy(Access(*each), perimeter) for each in question.failed]
            entries += _by_denials(denials, perimeter, has_proxy)
            entries += [_by_policy(Access("write", path), perimeter) for path in hidden_writes]
            lines = self._listed(filter(None, entries), only_new=question.only_new)
        self._replies.send(question.token, Reply("yes", "\n".join(lines)))

    def _listed(self, entries: Iterable[_Entry], *, only_new: bool) -> list[str]:
        wanted = {each.key: each for each in entries if not (only_new and each.key in self._told)}
        if not wanted:
            return [] if only_new else [_NOTHING]
        self._told = dict.fromkeys([*self._told, *wanted][-_MOST_TOLD:])
        lines = [_OPENING]
        for entry in list(wanted.values())[:MOST_SHOWN]:
            lines += _lines_of(entry)
        if len(wanted) > MOST_SHOWN:
            lines.append(f"- and {len(wanted) - MOST_SHOWN} more")
        return [*lines, _CLOSING]


def _lines_of(entry: _Entry) -> list[str]:
    longest = 2 * LONGEST_TARGET
    return [f"- {printable(entry.what)[:longest]}", f"  {printable(entry.advice)[:longest]}"]


def _about(path: str, perimeter: Perimeter) -> list[str]:
    for operation in ("read", "write"):
        if entry := _by_policy(Access(operation, path), perimeter):
            return _lines_of(entry)
    return [f"- {printable(as_written(path))} can be read and written."]


def _by_denials(
    denials: Sequence[Denial], perimeter: Perimeter, has_proxy: bool
) -> list[_Entry | None]:
    disk, told = Disk(), [each for each in denials if _may_tell(each, perimeter)]
    groups = gathered(told, as_written)
    groups.sort(key=lambda group: told.index(group[1][0]))
    return [_by_denial(denial, members, perimeter, disk, has_proxy) for denial, members in groups]


def _may_tell(denial: Denial, perimeter: Perimeter) -> bool:
    if not denial.blocked or denial.target == OTHERS or is_unneeded(denial.program, denial.target):
        return False
    return denial.kind == "network" or (
        denial.target.startswith("/") and perimeter.rules.governing(denial.target).is_readable
    )


def _by_policy(access: Access, perimeter: Perimeter) -> _Entry | None:
    """Explains what the policy says of an access, or returns None if it allows it."""
    path = perimeter.in_real_home(os.path.normpath(access.target).replace(os.sep, "/"))
    decision = decide(perimeter, Access(access.operation, path, on_host=True))
    if decision.allowed:
        return None
    what = f"{'reading' if access.operation == 'read' else 'writing'} {as_written(path)}"
    is_shown = perimeter.rules.governing(path).is_readable
    if not is_shown:
        what += ", which is hidden here if the host has it"
    # A name belongs to its folder, and a grant creates nothing.
    is_folders = access.operation == "write" and perimeter.rules.at(path) is None
    is_folders = is_folders and not (is_shown and Disk().entry(path).exists)
    is_too_wide = is_within(perimeter.home, parent_of(path))
    # Beside the workspace lie other projects. `mkdir -p` fails on one that is merely hidden.
    is_neighbour = not is_shown and is_within(perimeter.workspace, parent_of(path))
    target = parent_of(path) if is_folders and not (is_too_wide or is_neighbour) else path
    is_askable = (decision.suggestion or "").startswith("--")
    advice = _how_to_ask(access.operation, target) if is_askable else _FINAL
    if is_askable and is_folders and is_neighbour and not is_too_wide:
        advice = f"If it is new, it needs the folder above instead. {advice}"
    if decision.rule == "tmp" and target in ("/tmp", "/var/tmp"):
        advice = "Use the folder in $TMPDIR instead."
    return _Entry((access.operation, path), f"{what} ({decision.rule}: {decision.reason}).", advice)


def _by_denial(
    denial: Denial, members: list[Denial], perimeter: Perimeter, disk: Disk, has_proxy: bool
) -> _Entry | None:
    """Explains a denial, or returns None if the access has been granted since."""
    advice = _FINAL
    if request := request_for(denial, members, perimeter, disk):
        outcome = assess(perimeter, *request).outcome
        if outcome == "allowed" and not denial.is_from_guard and denial.kind != "socket":
            return None
        advice = _how_to_ask(*request) if outcome == "askable" else _FINAL
    if denial.kind == "network" and not has_proxy:
        advice = _NO_NETWORK
    target = as_written(denial.target) if denial.kind == "file" else denial.target
    target = f"{len(members)} paths in {target}" if len(members) > 1 else target
    what = denial.act if denial.operation == "socket" else f"{denial.act} {target}"
    reason = denial.reason or "the file is protected, so the change was undone or held"
    kind = "write" if denial.operation in NAMING else denial.operation
    return _Entry((kind, target), f"{what} ({denial.rule}: {reason}).", advice)


def _how_to_ask(operation: Operation | str, target: str) -> str:
    shown = shell_word(as_written(target) if target.startswith("/") else target)
    return f'To ask for it: cerco request {operation} {shown} --why "YOUR REASON"'
