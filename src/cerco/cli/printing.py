"""Tables and JSON on stdout. Every cell is made printable here."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from cerco.core.coverage import RULES, Coverage
from cerco.core.host.disk import Disk
from cerco.core.host.paths import name_of, parent_of
from cerco.core.host.text import printable

if TYPE_CHECKING:
    from cerco.core.policy.network import Credential, HostRule, Network

_WIDEST_COLUMN = 44
_MOST_NAMES = 500


def line(text: str = "") -> None:
    encoding = sys.stdout.encoding if sys.stdout else "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def table(rows: Iterable[Sequence[str]], indent: str = "  ") -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(_WIDEST_COLUMN, max(map(len, column))) for column in zip(*cells, strict=True)]
    for row in cells:
        line(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def note_if_missing(path: str, disk: Disk) -> str:
    """A remark on a rule's path if nothing is there, since a misspelt deny hides nothing."""
    if disk.entry(path).kind != "missing":
        return ""
    import difflib

    names = {name.lower(): name for name in disk.names(parent_of(path))[:_MOST_NAMES]}
    near = difflib.get_close_matches(name_of(path).lower(), names, 1, cutoff=0.8)
    return f'does not exist, but "{names[near[0]]}" does' if near else "does not exist"


def coverage_table(coverage: Mapping[str, Coverage]) -> None:
    table(
        (level, name, gap or RULES.get(name, "as the policy sets it"))
        for name, (level, gap) in coverage.items()
    )


def network_rows(
    network: "Network | None",
    remark: "Callable[[HostRule], str]" = lambda rule: f"{rule.name} in {rule.source}",
) -> list[tuple[str, ...]]:
    if network is None:
        return []
    allowed = [rule for rule in network.allow if rule.name != "credentials"]
    return [
        *(("allow host", rule.written, remark(rule)) for rule in allowed),
        *(("deny host", rule.written, remark(rule)) for rule in network.deny),
        *(("credential", _source_of(each), _use_of(each)) for each in network.credentials),
        *(("resolve", name, f"as {address}") for name, address in network.hosts.items()),
        *(("publish", str(port), "on the host's loopback") for port in network.publish),
    ]


def _source_of(credential: "Credential") -> str:
    from cerco.core.policy.logins import LOGINS

    return LOGINS[credential.login].label if credential.login else f"${credential.env}"


def _use_of(credential: "Credential") -> str:
    form = f" in {credential.header}" if credential.header else ""
    if credential.username is not None:
        form = f' as the password of "{credential.username}"'
    requests = ", ".join(map(str, credential.requests or ())) or "any request"
    return f"sent to {credential.host.written}{form} for {requests}"


def as_json(value: object) -> None:
    # Outside a UTF-8 locale, a UTF-8 name is held as its separate bytes.
    raw = json.dumps(value, ensure_ascii=False).encode("utf-8", "surrogateescape")
    print(json.dumps(json.loads(raw.decode("utf-8", "surrogateescape")), indent=2))
