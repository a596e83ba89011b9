"""The network rules of an import: hosts, and the Mach services that both peers grant by name."""

from collections.abc import Iterable

from cerco.core.policy.network import parse_host_rule
from cerco.core.policy.network_checks import with_login_hidden
from cerco.errors import PolicyError
from cerco.interchange.draft import ImportedPolicy

WEB_PORTS_ONLY = "narrowed from every port to 80 and 443. For another, add a rule with its :PORT"
_NARROWED = "The source allows every port. These mean 80 and 443; for another, add its :PORT:"
MOST_RULES = 10_000
TRUSTD = "com.apple.trustd.agent"


class HostRules:
    def __init__(self, draft: ImportedPolicy) -> None:
        self._draft = draft
        self.allowed: list[str] = []
        self._denied: list[tuple[str, str]] = []
        self.is_closed = False

    def allow(self, rule: str) -> None:
        self.allowed.append(rule)
        self._check_count()

    def deny(self, rule: str, remark: str = "") -> None:
        self._denied.append((rule, remark))
        self._check_count()

    def _check_count(self) -> None:
        if len(self.allowed) + len(self._denied) > MOST_RULES:
            raise PolicyError(
                f"it comes to more than {MOST_RULES:,} network rules. Use fewer, wider ones."
            )

    def allow_as_written(self, key: str, text: str) -> None:
        try:
            rule = parse_host_rule(text)
        except ValueError as error:
            self._draft.lose(key, f"left out ({error})", with_login_hidden(text))
            return
        if rule.port is None:
            self._draft.note(key, WEB_PORTS_ONLY, text)
        self.allow(text)

    def deny_as_written(self, key: str, text: str) -> None:
        try:
            parse_host_rule(text)
        except ValueError as error:
            self.close(key, f"a policy cannot deny it ({error})", with_login_hidden(text))
        else:
            self.deny(text)

    def close(self, key: str, reason: str, value: str | None = None) -> None:
        """For a limit that cannot be kept: without it, any grant could be too wide."""
        self._draft.lose(key, f"{reason}, so no host is allowed", value)
        self.is_closed = True

    def write(self) -> None:
        for rule in () if self.is_closed else self.allowed:
            self._draft.add("network.allow", rule, "" if parse_host_rule(rule).port else _NARROWED)
        for rule, remark in self._denied:
            self._draft.add("network.deny", rule, remark)
        if self.allowed and not self.is_closed:
            self._draft.note(
                "network",
                "in Cerco a name leads to a private address only if a rule allows that address, "
                "and a range allows its addresses but not their names",
            )


def convert_services(key: str, names: Iterable[str], draft: ImportedPolicy) -> None:
    for name in names:
        if name == TRUSTD:
            draft.add("network.services", "trustd")
        else:
            draft.lose(key, f"Cerco can open no service of macOS but {TRUSTD}", name)
