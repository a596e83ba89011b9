"""Show the audit log, oldest entry first, or verify that it is intact.

The exit status of `verify` is 0 if it is, and 1 if it is not."""

import argparse
import json
import time
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from cerco.audit.entry_format import OWN_FIELDS
from cerco.audit.reader import LogSnapshot, take_snapshot, verify
from cerco.cli import printing
from cerco.cli.parser import Parser
from cerco.core.host import fs
from cerco.core.host.disk import real_path
from cerco.core.host.folders import Host
from cerco.core.host.text import did_you_mean, quoted, say, shell_word
from cerco.core.policy.settings import parse_duration
from cerco.errors import UsageError

Entry = dict[str, Any]

_EVENTS = (
    *("run", "exit", "refusal", "denial", "request", "decision", "start", "stop"),
    *("publish", "network", "apply", "undo", "discard", "head-lost"),
)
_FILTERS = ("run", "workspace", "event", "agent", "since", "limit")
_MOST_PROBLEMS = 50
_UNLISTED = (OWN_FIELDS - {"cut"}) | {"run", "agent", "policy", "argv"}


def configure(parser: Parser) -> None:
    parser.usage = "cerco log [OPTIONS] | cerco log verify [--anchor HASH] [--json]"
    parser.add_argument("action", nargs="?", choices=("verify",), help="check the hash chain")
    parser.add_argument("--run", metavar="ID", help="only this run; its start or end is enough")
    parser.add_argument("--workspace", metavar="DIR", help="only this workspace")
    parser.add_argument("--event", metavar="NAME,...", action="append", help=", ".join(_EVENTS))
    parser.add_argument("--agent", metavar="LABEL", help="only this agent")
    parser.add_argument("--since", metavar="WHEN", help="such as 2h, or 2030-01-31T09:00")
    parser.add_argument("--limit", metavar="N", type=int, help="only the newest N that match")
    parser.add_argument("--json", action="store_true", help="print JSON Lines")
    parser.add_argument("--anchor", metavar="HASH", help="verify: this hash must be in the chain")


def execute(arguments: argparse.Namespace) -> int:
    host = Host.current()
    if host.is_sandboxed:
        raise UsageError("the audit log is out of a sandbox's reach. Run `cerco log` outside.")
    if arguments.action == "verify":
        if given := [name for name in _FILTERS if getattr(arguments, name) is not None]:
            raise UsageError(f"`cerco log verify` checks the whole log. Remove --{given[0]}.")
        return _verify(take_snapshot(host.state_folder), arguments)
    if arguments.anchor is not None:
        raise UsageError("--anchor belongs to `cerco log verify`. Add `verify`, or remove it.")
    _list(take_snapshot(host.state_folder), arguments)
    return 0


def _verify(snapshot: LogSnapshot, arguments: argparse.Namespace) -> int:
    problems, first, last, has_anchor = verify(snapshot, arguments.anchor)
    if arguments.anchor is not None and not has_anchor:
        or_expired = ", or retention has removed that entry" if first > 1 else ""
        problems.append(
            f"no entry has the hash {quoted(arguments.anchor)}: the log was rewritten{or_expired}"
        )
    if arguments.json:
        ends = {"first": first, "last": last.seq, "hash": last.hash}
        print(json.dumps({"intact": not problems, **ends, "problems": problems}))
    elif problems:
        printing.line("The audit log is not intact:")
        printing.table([problem] for problem in problems[:_MOST_PROBLEMS])
        if len(problems) > _MOST_PROBLEMS:
            printing.line(f"  and {len(problems) - _MOST_PROBLEMS} more; --json lists them")
    elif last.seq < first:
        printing.line("The audit log is empty.")
    else:
        expired = "; retention removed the earlier ones" if first > 1 else ""
        printing.line(f"The audit log is intact: entries {first} to {last.seq}{expired}.")
        printing.line(f"Last hash: {last.hash}")
    return 1 if problems else 0


def _list(snapshot: LogSnapshot, arguments: argparse.Namespace) -> None:
    if arguments.limit is not None and not 0 < arguments.limit < 1 << 31:
        raise UsageError("--limit is out of range. Give a count, such as --limit 20.")
    tests = _tests(arguments)
    chosen: deque[bytes] = deque(maxlen=arguments.limit)
    unreadable = 0
    for line in snapshot.lines():
        if (entry := line.entry()) is None:
            unreadable += 1
        elif all(test(entry) for test in tests):
            chosen.append(line.raw)
    for entry in map(json.loads, chosen):
        # For an intact entry these are the stored bytes, so the export can be checked too.
        printing.line(json.dumps(entry, separators=(",", ":")) if arguments.json else _row(entry))
    if unreadable:
        say(f"{unreadable} of the log's lines could not be read. Run `cerco log verify`.")
    elif not chosen and not arguments.json:
        say("no entry matches." if tests else "the audit log is empty.")


def _tests(arguments: argparse.Namespace) -> list[Callable[[Entry], bool]]:
    tests: list[Callable[[Entry], bool]] = []
    if (run := arguments.run) is not None:
        tests.append(lambda e: (its := str(e.get("run", ""))).startswith(run) or its.endswith(run))
    if arguments.workspace is not None:
        workspace = real_path(fs.path.expanduser(arguments.workspace))
        tests.append(lambda entry: entry.get("workspace") == workspace)
    if arguments.event:
        events = ",".join(arguments.event).split(",")
        if unknown := [name for name in events if name not in _EVENTS]:
            hint = did_you_mean(unknown[0], list(_EVENTS))
            raise UsageError(f"--event: there is no event {quoted(unknown[0])}. {hint}")
        tests.append(lambda entry: entry.get("event") in events)
    if arguments.agent is not None:
        tests.append(lambda entry: entry.get("agent") == arguments.agent)
    if arguments.since is not None:
        since = _moment(arguments.since)
        tests.append(lambda entry: str(entry.get("time")) >= since)
    return tests


def _moment(text: str) -> str:
    """As entries spell it, which sorts in order of time."""
    try:
        try:
            moment = datetime.fromtimestamp(time.time() - parse_duration(text), UTC)
        except ValueError:
            moment = datetime.fromisoformat(text)
        moment = moment.astimezone(UTC) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        raise UsageError(
            f"--since {quoted(text)} is not a time. Write an age such as 2h, or a date in UTC "
            "such as 2030-01-31 or 2030-01-31T09:00."
        ) from None
    return moment.replace(tzinfo=None).isoformat(timespec="milliseconds") + "Z"


def _row(entry: Entry) -> str:
    who = "/".join(str(entry[name]) for name in ("user", "agent") if entry.get(name))
    details = [
        f"{name}={shell_word(value) if isinstance(value, str) else json.dumps(value)}"
        for name, value in entry.items()
        if name not in _UNLISTED
        and value not in (None, "")
        and (name != "workspace" or entry.get("event") in ("run", "start"))
    ]
    if isinstance(argv := entry.get("argv"), list):
        details += ["--", *(shell_word(str(word)) for word in argv)]
    start = f"{str(entry.get('time'))[:19]}Z  {entry.get('run') or '-'}  {shell_word(who)}"
    return f"{start}  {entry.get('event')!s:8}  {' '.join(details)}".rstrip()
