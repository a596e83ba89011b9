"""The administrator's ceiling with its paths resolved, and the words for what it refuses."""

from __future__ import annotations

from collections.abc import Mapping

from cerco.core.host.light_typing import NamedTuple
from cerco.core.policy.rules import CEILING, Decision, Rule, RuleTable

FORBIDDABLE = ("permissive", "accept-weaker")


class Ceiling(NamedTuple):
    """The most that any policy may grant. A field that is None sets no limit."""

    file: str
    files: RuleTable | None
    sockets: frozenset[str] | None
    timeout: float | None
    limits: Mapping[str, float] = {}

    def file_limit(self, path: str) -> Rule | None:
        """The rule that bounds a grant of this path."""
        if self.files is None:
            return None
        rule = self.files.governing(path)
        # A private folder cannot be swapped for the host's, but a path in it may be granted.
        while rule.level == "private" and rule.path != path and rule.name != "system":
            rule = self.files.above(rule.path)
        return rule

    def socket_limit(self, path: str) -> Rule | None:
        """The rule that keeps a socket of the host's out of reach, if one does."""
        if self.sockets is not None and path not in self.sockets:
            return Rule(path, "deny", CEILING, self.file)
        rule = self.file_limit(path)
        if rule and rule.level == "deny" and rule.name not in ("sockets", "strict"):
            return self.rule_at(path, rule)
        return None

    def rule_at(self, path: str, limit: Rule) -> Rule:
        """The rule by which a perimeter enforces this limit at `path`."""
        written = limit.written if limit.name in ("files.read", "files.deny") else ""
        links = limit.links if limit.path == path else ()
        return Rule(path, limit.level, CEILING, self.file, written, links)


def reason_for_limit(rule: Rule) -> str:
    if rule.written:
        return f'{rule.level} = "{rule.written}" in the ceiling, {rule.source}'
    what = "writing here" if rule.level == "read" else "it"
    return f"the ceiling, {rule.source}, does not allow {what}"


def refusal_by(rule: Rule) -> Decision:
    """The refusal suggests nothing, since nothing that the user can change would help."""
    return Decision(False, CEILING, rule.source, reason_for_limit(rule))


def cut_warning(grant: str, file: str, outcome: str) -> str:
    return f"{grant} goes beyond the ceiling, {file}, so {outcome}"
