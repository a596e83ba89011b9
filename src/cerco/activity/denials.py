"""Something that the sandbox refused, or undid."""

from typing import NamedTuple


class Denial(NamedTuple):
    kind: str  # "file"
    operation: str  # "write"
    target: str
    rule: str
    blocked: bool  # it has no lasting effect
    count: int  # type: ignore[assignment]  # the report's name for it hides tuple.count
    program: str | None  # when it is known
    suggestion: str | None  # the smallest change that would allow it

    def describe(self, shown_target: str) -> str:
        if not self.blocked:
            return f"WARNING: {shown_target} is protected, but {self.suggestion}"
        return (
            f"undid a change to {shown_target} (rule: {self.rule}). To allow it: {self.suggestion}"
        )
