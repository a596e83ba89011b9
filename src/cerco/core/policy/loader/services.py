"""Resolving network.services: the named services of macOS that a sandbox may reach."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cerco.core.host.text import quoted
from cerco.core.policy.ceiling import cut_warning
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.settings import Source

if TYPE_CHECKING:
    from cerco.core.policy.loader.ceiling import CeilingFile


def with_services(
    perimeter: Perimeter, sources: Sequence[Source], ceiling: "CeilingFile | None"
) -> Perimeter:
    wanted = {name: source.label for source in sources for name in source.settings.services}
    kept, warnings = [], list(perimeter.warnings)
    for name, label in wanted.items():
        if ceiling and "network" in ceiling.named and name not in ceiling.source.settings.services:
            grant = f"network.services {quoted(name)} ({label})"
            warnings.append(cut_warning(grant, ceiling.source.label, "it is left out"))
        else:
            kept.append(name)
    return perimeter._replace(services=tuple(kept), warnings=tuple(warnings))
