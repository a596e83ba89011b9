"""Runs a recursive walk of a tree that may be deeper than Python's recursion limit allows."""

from collections.abc import Generator


def run_nested(pending: list[Generator[None, None, None]]) -> None:
    """Each generator appends another to `pending` and yields, in the place of calling it."""
    try:
        while pending:
            if next(pending[-1], True):
                pending.pop()
    finally:
        for each in reversed(pending):
            each.close()
