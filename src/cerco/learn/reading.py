"""Reading a JSON report back. It may lie in the workspace, so an agent may have written it."""

import errno
import json
from typing import Any, NamedTuple

from cerco.core.denials import MOST_TARGETS, Denial
from cerco.core.host.files import read_small
from cerco.core.host.folders import Host
from cerco.core.host.text import printable
from cerco.errors import UsageError
from cerco.learn.origin import Origin, unsealed
from cerco.learn.report import REPORT_VERSION

_LARGEST = 32 << 20
_MOST_DENIALS = 5 * MOST_TARGETS  # a run has a few tallies
_LONGEST_TEXT = 1 << 15
_AGAIN = "Make one with `cerco run --mode learn --report report.json -- COMMAND`."
_PROBLEMS = {
    errno.ENOENT: "does not exist",
    errno.EFBIG: "is larger than any report",
    errno.EINVAL: "is not a regular file",
}


class Report(NamedTuple):
    mode: str
    denials: list[Denial]
    origin: Origin | None  # None unless its seal holds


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
