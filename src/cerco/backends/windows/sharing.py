"""Keeps the dedicated account's ACL entries consistent with each policy that uses the account.

Reads are checked against the account alone, and all of a user's sandboxes share it. So an entry
from an earlier run is taken back when a policy disagrees with it, and two sandboxes that disagree
cannot run together. What only the default hides is no disagreement, or no two projects could be
worked on at once; the coverage of `view` admits this.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from cerco.backends.windows.entries import LOOK, AccessEntry, seal_for
from cerco.core.host.paths import is_within
from cerco.core.host.text import printable
from cerco.core.policy.rules import RuleTable
from cerco.errors import BackendError


class Claim(NamedTuple):
    """One sandbox's use of the account."""

    workspace: str
    rules: RuleTable
    entries: Collection[AccessEntry]

    def is_widened_by(self, entry: AccessEntry) -> bool:
        if entry.effect == "deny" or entry.mask == LOOK or entry in self.entries:
            return False
        return not self.rules.governing(entry.path).is_readable or self._covers_a_store(entry)

    def forbids(self, entry: AccessEntry) -> bool:
        return self.is_widened_by(entry) and (
            self.rules.governing(entry.path).name != "default" or self._covers_a_store(entry)
        )

    def is_narrowed_by(self, entry: AccessEntry) -> bool:
        return entry.effect == "deny" and self.rules.governing(entry.path).is_readable

    def _covers_a_store(self, entry: AccessEntry) -> bool:
        """A credential store that does not exist yet has no denial, and would inherit the grant."""
        return entry.inherits and any(
            rule.is_built_in and not rule.is_readable and is_within(rule.path, entry.path)
            for rule in self.rules
        )


def to_take_back(
    standing: Iterable[AccessEntry], new: Claim, running: Collection[Claim]
) -> list[AccessEntry]:
    """Raises BackendError if `new` cannot run beside the others."""
    for other in running:
        for holder, victim in ((other, new), (new, other)):
            if entry := next(filter(victim.forbids, holder.entries), None):
                raise BackendError(
                    f"a sandbox is running in {printable(other.workspace)}, and only one of the "
                    f"two policies lets {printable(entry.path)} be read. They would share an "
                    "account, so wait for it to end, or give both the same rule."
                )
    held = {entry for other in running for entry in other.entries}
    return [
        entry
        for entry in standing
        if entry not in held and (new.is_widened_by(entry) or new.is_narrowed_by(entry))
    ]


def seals_in(changes: Iterable[object]) -> list[AccessEntry]:
    return [
        each for each in changes if isinstance(each, AccessEntry) and each == seal_for(each.path)
    ]


def in_the_way(seals: Iterable[AccessEntry], claims: Collection[Claim]) -> list[AccessEntry]:
    """A seal beats a grant on its own folder or above, so it is lifted while one is in use."""
    return [each for each in seals if any(claim.rules.is_writable(each.path) for claim in claims)]
