"""Tables and JSON on stdout. Every cell is made printable here."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence

from cerco.backends.coverage import RULES, Coverage
from cerco.host.text import printable

_WIDEST_COLUMN = 44


def line(text: str = "") -> None:
    encoding = sys.stdout.encoding
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def table(rows: Iterable[Sequence[str]], indent: str = "  ") -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(_WIDEST_COLUMN, max(map(len, column))) for column in zip(*cells, strict=True)]
    for row in cells:
        line(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def coverage_table(coverage: Mapping[str, Coverage]) -> None:
    table((level, name, gap or RULES[name]) for name, (level, gap) in coverage.items())


def as_json(value: object) -> None:
    print(json.dumps(value, indent=2))
