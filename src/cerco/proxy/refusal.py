"""Why a connection or a request does not go through."""

from cerco.core.denials import Denial
from cerco.core.policy.rules import Decision


class RefusedError(Exception):
    """`status` is HTTP's. There is a `denial` when the policy is the cause."""

    def __init__(self, status: int, message: str, denial: Denial | None = None) -> None:
        super().__init__(message)
        self.status, self.denial = status, denial


def blocked(target: object, decision: Decision, operation: str = "connect") -> RefusedError:
    denial = Denial(
        kind="network",
        operation=operation,
        target=str(target),
        rule=decision.rule,
        blocked=True,
        count=1,
        program=None,
        suggestion=decision.suggestion,
        reason=decision.reason,
    )
    return RefusedError(403, denial.describe(denial.target), denial)
