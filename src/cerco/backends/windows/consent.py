"""Accepting, once for all runs, the two gaps that the dedicated account cannot close."""

import sys
from collections.abc import Callable, Sequence

from cerco.backends import ceiling
from cerco.backends.windows.gaps import ACCOUNT_SIDE_DOORS
from cerco.core.backend import RuledOutError
from cerco.core.host.disk import Disk
from cerco.core.host.text import did_you_mean, quoted
from cerco.core.policy.loader.ceiling import read_ceiling
from cerco.core.policy.loader.sources import find_ceiling
from cerco.errors import UsageError

_NOTHING = "none"


def named(flags: Sequence[str]) -> tuple[str, ...] | None:
    """Returns the gaps that `--accept-weaker` asks to have on record, or None without the flag."""
    names = [name.strip() for each in flags for name in each.split(",")]
    if not names:
        return None
    if names == [_NOTHING]:
        return ()
    for name in names:
        if name not in ACCOUNT_SIDE_DOORS:
            hint = did_you_mean(name, list(ACCOUNT_SIDE_DOORS))
            raise UsageError(f"--accept-weaker: {quoted(name)} cannot be accepted once. {hint}")
    if refusal := ruled_out():
        raise refusal
    return tuple(name for name in ACCOUNT_SIDE_DOORS if name in names)


def settle(accepted: Sequence[str], tell: Callable[[str], None], *, asks: bool) -> tuple[str, ...]:
    """Shows the gaps. Returns what is accepted once the person has had their say."""
    tell("The account leaves two gaps in Cerco's core promises:")
    for name, gap in ACCOUNT_SIDE_DOORS.items():
        tell(f"  {name}: {gap}.")
    if refusal := ruled_out():
        tell(f"Every run is refused: {refusal}")
        return tuple(accepted)
    lacking = ",".join(name for name in ACCOUNT_SIDE_DOORS if name not in accepted)
    if lacking and asks:
        print("Accept both for every run? [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() in ("y", "yes"):
            accepted, lacking = list(ACCOUNT_SIDE_DOORS), ""
    if accepted:
        tell(
            f"Accepted for every run: {', '.join(accepted)}. To take that back: "
            f"cerco setup --accept-weaker {_NOTHING}"
        )
    if lacking:
        tell(
            f"Each run needs --accept-weaker {lacking}. To accept both once: "
            f"cerco setup --accept-weaker {','.join(ACCOUNT_SIDE_DOORS)}"
        )
    return tuple(accepted)


def ruled_out() -> RuledOutError | None:
    """Why the ceiling lets the account run nothing, whatever is accepted."""
    disk = Disk()
    if (file := find_ceiling(disk)) is None:
        return None
    found = read_ceiling(file, disk)
    gaps, label = ACCOUNT_SIDE_DOORS, found.source.label
    if "network" in found.named:
        gaps = {"network.dns": ACCOUNT_SIDE_DOORS["network.dns"]}
        return ceiling.refusal("windows-account", label, gaps, "limits the network")
    if "accept-weaker" in found.forbidden:
        return ceiling.refusal("windows-account", label, gaps, "forbids accept-weaker")
    return None
