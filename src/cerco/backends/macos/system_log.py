"""Seatbelt's denials in the system log, and what the policy has to say about each.

The agent chooses the names of programs and files, so it can falsify its own report, and no more.
"""

import json
import re
from typing import NamedTuple

from cerco.core.denials import NAMING, Denial
from cerco.core.host.paths import is_within, parent_of
from cerco.core.policy.decide import Access, Operation, decide
from cerco.core.policy.perimeter import Perimeter

_MESSAGE = re.compile(
    r"(?:(?P<repeats>[0-9]{1,9}) duplicate reports? for )?Sandbox: (?P<program>.*?)\([0-9]+\) "
    r"deny(?:\([0-9]+\))? (?P<operation>[a-z*-]+)(?: (?P<target>.*))?",
    re.DOTALL,
)
_FILE_OPERATIONS = (
    ("file-read", "read"),
    ("file-map-executable", "read"),
    ("process-exec", "exec"),
    ("file-write-create", "create"),
    ("file-write-unlink", "delete"),
    ("file-write", "write"),
    ("file-link", "write"),
)
# The C library tries these in every process, and does without them.
_ROUTINE = ("/dev/dtracehelper", "/dev/autofs_nowait", "/private/var/run/syslog")
_RESOLVER = "/private/var/run/mDNSResponder"


class LoggedDenial(NamedTuple):
    program: str
    operation: str
    target: str
    times: int


def parse(line: bytes, tag: str) -> LoggedDenial | None:
    """Reads a line of `log stream --style ndjson`. The tag is the message's last line."""
    try:
        text, _, last = json.loads(line)["eventMessage"].rpartition("\n")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    if last != tag or not (found := _MESSAGE.fullmatch(text)):
        return None
    times = int(found["repeats"] or 1)
    return LoggedDenial(found["program"], found["operation"], found["target"] or "", times)


def judge(report: LoggedDenial, policy: Perimeter) -> Denial | None:
    """Returns None for what no policy could grant, such as a service of the system's."""
    if report.target in _ROUTINE:
        return None
    if report.operation.startswith("network"):
        denial = _connection(report, policy)
    else:
        names = (name for start, name in _FILE_OPERATIONS if report.operation.startswith(start))
        operation = next(names, None)
        is_path = report.target.startswith("/")
        denial = _file(operation, report.target, policy) if operation and is_path else None
    return denial and denial._replace(count=report.times, program=report.program)


def _file(operation: str, path: str, policy: Perimeter) -> Denial:
    wanted: Operation = "read" if operation in ("read", "exec") else "write"
    # A name belongs to its folder, so that is what a grant must cover.
    is_folders = operation in NAMING and policy.rules.governing(path).path != path
    decision = decide(policy, Access(wanted, path, on_host=True))
    rule, reason, fix = decision.rule, decision.reason, decision.suggestion
    if decision.allowed:
        rule, reason, fix = "protected", "a protected file is, or could be, beneath it", None
        if operation not in NAMING or not policy.rules.is_writable(path):
            rule, reason = "files.grants", "the seatbelt backend does not offer it"
    elif is_folders and fix and fix.startswith("--write"):
        folder = parent_of(path)
        fix = decide(policy, Access(wanted, folder, on_host=True)).suggestion
        if is_within(policy.home, folder):
            fix = "do it on the host, as no narrow grant covers it"
    return Denial("file", operation, path, rule, True, 1, None, fix, reason)


def _connection(report: LoggedDenial, policy: Perimeter) -> Denial | None:
    target, is_outbound = report.target, report.operation == "network-outbound"
    if target.startswith("/") and target != _RESOLVER:
        if not is_outbound:
            return None
        decision = decide(policy, Access("connect", target))
        fix, reason = decision.suggestion, decision.reason
        return Denial("socket", "connect", target, decision.rule, True, 1, None, fix, reason)
    # The log gives the port, but never the address or the name.
    port = target.rpartition(":")[2]
    where = f"port {port}" if port.isdecimal() else "a name server"
    if is_outbound:
        reason = f"it went to {where} directly, and the proxy is the only way out"
        fix = "make the program obey HTTPS_PROXY; for a server on this Mac, allow localhost:PORT"
    else:
        reason, fix = "loopback is the host's", "add the port to publish under [network]"
    return Denial("network", "socket", where, "network", True, 1, None, fix, reason)
