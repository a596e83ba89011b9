"""The report of one run: writing it as JSON or as a page, and reading it back.

A report may lie in the workspace, so an agent may have written it.
"""

import errno
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cerco.core.denials import MOST_TARGETS, Denial
from cerco.core.host import fs
from cerco.core.host.files import read_small, replace_file
from cerco.core.host.folders import Host
from cerco.core.host.paths import parent_of
from cerco.core.host.text import printable
from cerco.errors import UsageError
from cerco.learn.origin import PolicyOrigin, sealed, unsealed

REPORT_VERSION = 1
_LARGEST = 32 << 20
_MOST_DENIALS = 5 * MOST_TARGETS  # a run has a few tallies
_LONGEST_TEXT = 1 << 15
_AGAIN = "Make one with `cerco run --mode learn --report report.json -- COMMAND`."
_PROBLEMS = {
    errno.ENOENT: "does not exist",
    errno.EFBIG: "is larger than any report",
    errno.EINVAL: "is not a regular file",
}


def check_report_path(path: str) -> None:
    """Fails before the run, not after it. `path` has its folder resolved."""
    is_special = fs.path.exists(path) and not fs.path.isfile(path)
    if is_special or not fs.access(parent_of(path), os.W_OK | os.X_OK):
        raise UsageError(
            f"cannot write the report to {printable(path)}. "
            "Name a file in a folder that exists and that you can write."
        )


def write_report(
    path: str,
    *,
    run: str,
    backend: str,
    mode: str,
    exit_code: int,
    limit_hit: str | None,
    coverage: Mapping[str, Mapping[str, object]],
    observed: Sequence[str],
    denials: Sequence[Denial],
    origin: PolicyOrigin,
    host: Host,
    cpu_time: float = 0,
    peak_memory: int = 0,
) -> None:
    report: dict[str, object] = {
        "version": REPORT_VERSION,
        "run": run,
        "backend": backend,
        "mode": mode,
        "exit_code": exit_code,
        "limit_hit": limit_hit,
        "cpu_time": round(cpu_time, 3),
        "peak_memory": peak_memory,
        "coverage": coverage,
        "observed": observed,
        "denials": [denial._asdict() for denial in denials],
    }
    if path.lower().endswith((".html", ".htm")):
        from cerco.learn.page import render

        content = render(report, coverage, observed, denials, origin, host.folders.home).encode()
    else:
        report["policy"] = sealed(origin, host)
        content = (json.dumps(report, indent=2) + "\n").encode()
    try:
        # The report may lie in the workspace, where the agent may have left links.
        replace_file(path, content, mode=0o644)
    except OSError as error:
        raise UsageError(
            f"cannot write the report to {printable(path)} ({error.strerror})."
        ) from None


class Report(NamedTuple):
    mode: str
    denials: list[Denial]
    origin: PolicyOrigin | None  # None unless its seal holds


def read_report(path: str, host: Host) -> Report:
    def refusal(problem: str, fix: str = _AGAIN) -> UsageError:
        return UsageError(f"the report {printable(path)} {problem}. {fix}")

    try:
        content = read_small(path, _LARGEST)
    except OSError as error:
        problem = _PROBLEMS.get(error.errno or 0, f"cannot be read ({error.strerror})")
        raise refusal(problem) from None
    if content.lstrip().startswith(b"<"):
        raise refusal("is an HTML page, and only JSON can be read back")
    try:
        data = json.loads(content)
        version, entries = data["version"], data.get("denials")
        if type(version) is int and version > REPORT_VERSION:
            raise refusal("was written by a newer Cerco", "Upgrade Cerco.")
        if type(version) is not int or version < 1 or not isinstance(entries, list):
            raise ValueError
        if len(entries) > _MOST_DENIALS:
            raise refusal("has more denials than Cerco ever records")
        denials = [_denial(entry) for entry in entries]
        return Report(_text(data.get("mode", "")), denials, unsealed(data.get("policy"), host))
    except UsageError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError):
        raise refusal("is damaged, or is not a report of Cerco's") from None


def _denial(entry: Any) -> Denial:
    """Leaves out the report's own advice, which is worked out afresh."""
    kind, operation, target = (_text(entry[key]) for key in ("kind", "operation", "target"))
    program = entry.get("program")
    program = None if program is None else _text(program)
    return Denial(kind, operation, target, _text(entry.get("rule", "")), True, 1, program, None)


def _text(value: object) -> str:
    if not isinstance(value, str) or len(value) > _LONGEST_TEXT:
        raise ValueError
    return value
