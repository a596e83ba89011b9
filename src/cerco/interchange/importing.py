"""From the bytes of another sandbox's settings to a policy."""

import json
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from cerco.core.host.text import quoted
from cerco.core.policy.document import decode
from cerco.errors import PolicyError
from cerco.interchange import claude_code
from cerco.interchange.draft import ImportedPolicy
from cerco.interchange.findings import Findings
from cerco.interchange.keys import ForeignKeys, Table
from cerco.interchange.mxc import importer as mxc
from cerco.interchange.mxc.keys import MXC_KEYS
from cerco.interchange.places import ForeignPaths, is_windows_path
from cerco.interchange.srt import importer as srt
from cerco.interchange.srt.keys import SRT_KEYS
from cerco.windows_host import winpaths

_MOST_PATHS = 2000  # each is a mount, and is compared with each glob


class Format(NamedTuple):
    title: str
    keys: ForeignKeys
    convert: Callable[[Table, ForeignPaths, ImportedPolicy], None]
    last_key_wins: bool  # otherwise the tool refuses a repeated key


FORMATS = {
    "mxc": Format("MXC configuration", MXC_KEYS, mxc.convert, False),
    "srt": Format("srt settings", SRT_KEYS, srt.convert, True),
    "claude-code": Format("Claude Code settings", SRT_KEYS, srt.convert, True),
}


def import_policy(
    label: str, content: bytes, places: ForeignPaths, named: str | None = None
) -> tuple[str, Findings]:
    """The policy's text, which has less access wherever the findings list a loss."""
    data, repeated = _parse(label, decode(label, content))
    draft = ImportedPolicy()
    try:
        source = FORMATS[named] if named else _detect(data)
        for key in repeated:
            if not source.last_key_wins:
                raise PolicyError(f"the key {quoted(key)} appears twice. Merge them.")
            draft.note("repeated keys", "only the last counts, as in the source's own tool", key)
        if source is FORMATS["claude-code"]:
            folder = places.at(os.path.dirname(os.path.abspath(label))).path
            data = claude_code.as_srt(data, folder == places.at("~/.claude").path, draft)
        data = source.keys.check(data, draft)
        lists = [each for each in data.get("filesystem", {}).values() if isinstance(each, list)]
        if sum(map(len, lists)) > _MOST_PATHS:
            raise PolicyError(
                f"it has more than {_MOST_PATHS:,} paths. Name their folders instead."
            )
        places.for_windows |= any(
            is_windows_path(path) for each in lists for path in each if type(path) is str
        )
        source.convert(data, places, draft)
        draft.note(
            "built in",
            "Cerco's protections also hold: credential stores and /run are hidden, /tmp and "
            "~/.cache are private, and git's hooks and editors' start-up files are read-only",
        )
        workspace = quoted(winpaths.written(places.workspace_on_disk))
        heading = f"From the {source.title} {quoted(label)}, for the workspace {workspace}."
        return draft.text(heading), draft
    except PolicyError as error:
        raise PolicyError(f"{label}: {error}") from None


def _parse(label: str, text: str) -> tuple[Table, list[str]]:
    repeated: list[str] = []

    def table(pairs: list[tuple[str, Any]]) -> Table:
        found = Table()
        for key, value in pairs:
            if key in found:
                repeated.append(key)
            found[key] = value
        return found

    if not text.strip():
        raise PolicyError(f"{label} is empty. Name an MXC configuration or srt's settings.")
    try:
        data = json.loads(text, object_pairs_hook=table, parse_float=_number)
    except json.JSONDecodeError as error:
        raise PolicyError(
            f"{label}, line {error.lineno}: not valid JSON ({error.msg}). {_hint(error)}"
        ) from None
    except (ValueError, RecursionError):
        raise PolicyError(f"{label} is nested too deeply, or holds too long a number.") from None
    if not isinstance(data, dict):
        raise PolicyError(f"{label} is not a JSON object, as MXC's and srt's files are.")
    return data, repeated


def _number(text: str) -> float | int:
    """JSON has one kind of number, and some writers spell 30000 as 30000.0."""
    return int(value) if (value := float(text)).is_integer() else value


def _hint(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos :]
    if rest.startswith(("//", "/*", "#")):
        return "Remove the comment: neither MXC nor srt accepts one."
    if rest.startswith("```"):
        return "Remove the ``` lines."
    if "escape" in error.msg:
        return "Write each backslash twice."
    if re.match("[\u2018\u2019\u201c\u201d']", rest):
        return "Use straight double quotes."
    return "Check the quotes, commas and brackets; no comma may follow the last entry."


def _detect(data: Table) -> Format:
    if claude_code.recognises(data):
        return FORMATS["claude-code"]
    counts = {name: FORMATS[name].keys.recognises(data) for name in ("mxc", "srt")}
    best, *others = sorted(counts, key=lambda name: -counts[name])
    if any(counts[best] == counts[other] for other in others):
        raise PolicyError(
            "cannot tell whether this is an MXC configuration or srt's settings. Check that it is "
            "one, and name it: --from mxc or --from srt, or --from claude-code."
        )
    return FORMATS[best]
