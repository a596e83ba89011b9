"""Statements in Seatbelt's profile language, and the arguments that hand them to sandbox-exec.

The profile's text holds only constants. Whatever a person or an agent chose is a parameter, which
the compiler takes as a string and never parses.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple


class SbplFilter(NamedTuple):
    form: str  # with {} in the place of `value`
    value: str | None = None


class Statement(NamedTuple):
    """It applies if any of its filters matches, or if it has none."""

    verdict: Literal["allow", "deny"]
    operations: str
    filters: tuple[SbplFilter, ...] = ()


def tree(path: str) -> SbplFilter:
    return SbplFilter("(subpath {})", path)


def exactly(path: str) -> SbplFilter:
    return SbplFilter("(literal {})", path)


def constants(kind: str, names: str) -> list[SbplFilter]:
    return [SbplFilter(f'({kind} "{name}")') for name in names.split()]


def allow(operations: str, filters: Iterable[SbplFilter]) -> list[Statement]:
    """With no filters it returns no statement, since one without any would allow everything."""
    found = tuple(dict.fromkeys(filters))
    return [Statement("allow", operations, found)] if found else []


def deny(operations: str, filters: Iterable[SbplFilter]) -> list[Statement]:
    return [each._replace(verdict="deny") for each in allow(operations, filters)]


def arguments(statements: Sequence[Statement], tag: str) -> list[str]:
    """Returns the arguments for sandbox-exec. The system log ends each denial with `tag`."""
    names: dict[str, str] = {}

    def spelled(each: SbplFilter) -> str:
        if each.value is None:
            return each.form
        name = names.setdefault(each.value, f"P{len(names)}")
        return each.form.format(f'(param "{name}")')

    lines = ["(version 1)"]
    for verdict, operations, filters in statements:
        message = [f'(with message "{tag}")'] if verdict == "deny" else []
        lines.append(f"({' '.join([verdict, operations, *map(spelled, filters), *message])})")
    definitions = [word for value, name in names.items() for word in ("-D", f"{name}={value}")]
    return ["-p", "\n".join(lines), *definitions]


def describe(statements: Sequence[Statement]) -> list[tuple[str, str]]:
    return [
        (
            f"{verdict} {operations}",
            each.form if each.value is None else each.form.format(each.value),
        )
        for verdict, operations, filters in statements
        for each in filters or [SbplFilter("(anything)")]
    ]
