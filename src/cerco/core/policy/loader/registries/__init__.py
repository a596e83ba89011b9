"""The hosts that the user's own package managers are set to use: a module for each tool.

They come from user-level settings and, for the defaults, from the tools themselves. Nothing that
an agent could have written is read or run, and logins in URLs are not passed on.
"""

from collections.abc import Sequence

from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.policy.loader.registries import cargo, go, maven, npm, pip
from cerco.core.policy.loader.registries.registry import Registry
from cerco.core.policy.loader.registries.user import User
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.settings import Source
from cerco.errors import PolicyError

_FINDERS = {
    "pip": pip.find,
    "npm": npm.find,
    "cargo": cargo.find,
    "go": go.find,
    "maven": maven.find,
}


def find_registry(
    name: str, perimeter: Perimeter, sources: Sequence[Source], host: Host, disk: Disk
) -> Registry:
    registry = _FINDERS[name](User(perimeter, sources, host, disk))
    if not registry.hosts:
        first_use = " and fetch with it once" if name == "cargo" else ""
        raise PolicyError(
            f'network.registries has "{name}", but no HTTP registry of {name} was found. Install '
            f'{name} outside the workspace{first_use}, or remove "{name}" and list the hosts '
            "under network.allow."
        )
    return registry
