"""Refusing a backend that the administrator's ceiling rules out. No flag changes these answers."""

from collections.abc import Collection, Mapping
from typing import Literal

from cerco.core import coverage
from cerco.core.backend import RuledOutError
from cerco.core.coverage import ENFORCED, Coverage
from cerco.core.host.text import printable
from cerco.core.policy.perimeter import Perimeter

Cause = Literal["limits the network", "forbids accept-weaker"]

_REMEDIES: dict[Cause, str] = {
    "limits the network": "take [network] out of the ceiling",
    "forbids accept-weaker": "allow accept-weaker",
}
_USUAL_WAY = "Leave out the rules that cause it, get a stronger backend (see `cerco doctor`)"
_WAYS = {
    **dict.fromkeys(("windows-account", "windows-token", "appcontainer"), "Use --backend wsl"),
    "wsl": r"Work under \\wsl.localhost, leave out the rules that cause it",
}


def require(
    backend: str, found: Mapping[str, Coverage], perimeter: Perimeter, waived: Collection[str] = ()
) -> None:
    if (ceiling := perimeter.ceiling) is None:
        return
    limited = ["network", "network.dns"] if perimeter.network_ceiling else []
    limited += ["network.sockets"] if ceiling.sockets is not None else []
    if names := [name for name in limited if found.get(name, ENFORCED).level != "enforced"]:
        raise refusal(backend, ceiling.file, {n: found[n].gap for n in names}, "limits the network")
    if "accept-weaker" in perimeter.forbidden and (names := coverage.refused(found, waived)):
        raise refusal(
            backend, ceiling.file, {n: found[n].gap for n in names}, "forbids accept-weaker"
        )


def refusal(backend: str, file: str, gaps: Mapping[str, str], cause: Cause) -> RuledOutError:
    listed = "; ".join(f"{name}: {gap}" for name, gap in gaps.items())
    return RuledOutError(
        f"the ceiling, {printable(file)}, {cause}, and the {backend} backend cannot enforce "
        f"{listed}. No flag overrides this. {_WAYS.get(backend, _USUAL_WAY)}, or ask your "
        f"administrator to {_REMEDIES[cause]}."
    )
