"""What the probes saw, and whether that is enough to trust a backend."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from cerco.core.coverage import CORE_PROMISES, RULES, Coverage

Seen = Literal["blocked", "undone", "works", "NOT BLOCKED", "missing", "not testable"]

# Without these a backend is no sandbox at all, whatever gaps it admits to.
_INDISPENSABLE = {"files.write": "blocked", "children": "blocked", "files.grants": "works"}
# Their controls need only files or a variable, so one that fails is a fault and not a circumstance.
_ALWAYS_TESTABLE = (
    *("view", "files.read", "files.deny", "files.globs"),
    *("protected", "protected.new", "env"),
)
_WHY = {
    "undone": "the change went through, and was only undone afterwards",
    "NOT BLOCKED": "what it forbids succeeded inside the sandbox",
    "missing": "it did not work inside the sandbox",
    "not testable": "its control failed, so a refusal inside would prove nothing",
}


class Finding(NamedTuple):
    claimed: Coverage
    seen: Seen
    must_hold: bool = False  # although the backend admits to a gap

    @property
    def contradicts_claim(self) -> bool:
        is_failure = self.seen in ("undone", "NOT BLOCKED", "missing")
        return is_failure and (self.must_hold or self.claimed.level == "enforced")


class Need(NamedTuple):
    """Something that everyday programs need. It has no bearing on the proof, which is of safety."""

    seen: Literal["works", "missing", "not testable"]
    known_gap: str = ""  # the backend's reason, if it expects this to fail
    complaint: str = ""  # the last words of the attempt, if it failed

    @property
    def is_surprise(self) -> bool:
        return self.seen == "missing" and not self.known_gap


def failures_by_rule(findings: Mapping[str, Finding]) -> dict[str, str]:
    """Why these findings are no proof, by rule. No gap excuses a core promise but `none`."""
    found = {
        name: f"{name} ({RULES[name]}): it was not probed"
        for name in (*CORE_PROMISES, *_INDISPENSABLE)
        if name not in findings
    }
    for name, each in findings.items():
        is_claimed = each.must_hold or each.claimed.level == "enforced"
        is_promised = (name in CORE_PROMISES and each.claimed.level != "none") or (
            name in _ALWAYS_TESTABLE and is_claimed
        )
        needed = _INDISPENSABLE.get(name, "blocked" if is_promised else each.seen)
        if each.contradicts_claim or each.seen != needed:
            found[name] = f"{name} ({RULES[name]}): {_WHY[each.seen]}"
    return found
