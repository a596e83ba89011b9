"""The answer to "may the agent do this?", with its explanation."""

from typing import NamedTuple


class Decision(NamedTuple):
    allowed: bool
    rule: str
    source: str
    reason: str
    suggestion: str | None = None  # the smallest change that would allow it
