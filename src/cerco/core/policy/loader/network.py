"""Adding the network's rules to a perimeter."""

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.text import native, quoted
from cerco.core.policy.addresses import HostName, parse_host
from cerco.core.policy.network import LOCALHOST, Credential, HostRule, Network, parse_host_rule
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.requests import parse_request_rule
from cerco.core.policy.settings import Source
from cerco.errors import PolicyError

if TYPE_CHECKING:
    from cerco.core.policy.loader.registries.registry import Registry


def with_network(
    perimeter: Perimeter,
    sources: Sequence[Source],
    host: Host,
    disk: Disk,
    of_presets: Sequence[Credential] = (),
) -> Perimeter:
    network = written_network(sources, of_presets)
    by_hand = {native(name) for source in sources for name in source.settings.env_set}
    registries = {name: source for source in sources for name in source.settings.registries}
    for name, source in registries.items():
        from cerco.core.policy.loader.registries import find_registry

        registry = find_registry(name, perimeter, sources, host, disk)
        found = (_rule(text, "network.registries", source) for text in registry.hosts)
        relayed = (*network.relayed, *registry.relayed)
        network = network._replace(allow=(*network.allow, *found), relayed=relayed)
        if registry.java_roots is not None:
            network = network._replace(java_roots=registry.java_roots)
        perimeter = _with_settings(perimeter, registry, by_hand)
        perimeter = perimeter._replace(registries=(*perimeter.registries, name))
    _check_no_loop(network)
    secrets = {each.env for each in network.credentials}
    env = {name: value for name, value in perimeter.env.items() if name not in secrets}
    return perimeter._replace(network=network, env=env)


def _with_settings(perimeter: Perimeter, registry: "Registry", by_hand: set[str]) -> Perimeter:
    """A tool keeps to its usual folders if it can write them, and else gets some in the cache."""
    moved, given, usual = registry.cache_variables, perimeter.env, perimeter.home_variables
    env = {name: value for name, value in given.items() if name not in moved}
    at_home = {name: value for name, value in usual.items() if name not in moved}
    if all(_takes_new_entries(path, perimeter) for path in registry.folders):
        at_home |= {name: given.get(name, usual.get(name, "")) for name in moved}
    return perimeter._replace(
        env={**env, **registry.env, **{name: given[name] for name in by_hand}},
        home_variables=at_home,
        cache_variables={**perimeter.cache_variables, **moved},
        cache_files={**perimeter.cache_files, **registry.cache_files},
    )


def _takes_new_entries(folder: str, perimeter: Perimeter) -> bool:
    """An overlay cannot add to another user's folders, such as root's in a container image."""
    rule = perimeter.rules.governing(folder)
    if rule.name == "store" and sys.platform == "linux":
        with contextlib.suppress(OSError):
            status = os.stat(folder)
            return (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid())
    return rule.takes_writes


def written_network(sources: Sequence[Source], of_presets: Sequence[Credential] = ()) -> Network:
    """The rules that the sources spell out, which is all but the registries' hosts."""
    allow, deny, credentials = [], [], [*of_presets]
    hosts: dict[str, HostName] = {}
    for source in sources:
        settings = source.settings
        allow += [_rule(text, "network.allow", source) for text in settings.allow_hosts]
        deny += [_rule(text, "network.deny", source) for text in settings.deny_hosts]
        credentials += [_credential(entry, source) for entry in settings.credentials]
        hosts |= {str(parse_host(name)): parse_host(to) for name, to in settings.hosts.items()}
    return Network(
        allow=(*allow, *(each.host for each in credentials)),
        deny=tuple(deny),
        hosts={name: address for name, address in hosts.items() if not isinstance(address, str)},
        publish=tuple(dict.fromkeys(port for each in sources for port in each.settings.publish)),
        credentials=tuple(credentials),
    )


def _rule(text: str, name: str, source: Source) -> HostRule:
    try:
        return parse_host_rule(text, name, source.label)
    except ValueError as error:
        from cerco.core.policy.network_checks import with_login_hidden

        shown = quoted(with_login_hidden(text))
        raise PolicyError(f"{source.label}: cannot allow the host {shown}: {error}.") from None


def _credential(entry: Mapping[str, Any], source: Source) -> Credential:
    requests = None if entry["allow"] is None else tuple(map(parse_request_rule, entry["allow"]))
    host = _rule(entry["host"], "credentials", source)
    return Credential(entry["env"], host, requests, entry["header"], entry["username"])


def _check_no_loop(network: Network) -> None:
    for rule in network.allow:
        # The proxy meets "*" and ranges by listening on that port at every address inside.
        is_range = not isinstance(rule.pattern, str) and rule.pattern.num_addresses > 1
        if is_range or any(map(rule.covers, LOCALHOST)):
            port = next((each for each in rule.ports if each in network.publish), None)
            if port:
                raise PolicyError(
                    f"port {port} is published, and {quoted(rule.written)} in {rule.source} also "
                    "takes it inside the sandbox. Keep one of the two."
                )
