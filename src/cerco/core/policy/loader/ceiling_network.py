"""Limits the network's rules to what the ceiling allows.

Each connection is checked against the ceiling again, so for hosts this only tells the user what
will not work.
"""

import contextlib
from collections.abc import Sequence

from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.text import quoted
from cerco.core.policy.addresses import Endpoint
from cerco.core.policy.ceiling import cut_warning
from cerco.core.policy.globs import is_pattern
from cerco.core.policy.loader.agents import possible_credentials
from cerco.core.policy.loader.ceiling import CeilingFile
from cerco.core.policy.loader.network import written_network
from cerco.core.policy.network import (
    ANY,
    Credential,
    HostRule,
    Network,
    parse_host_rule,
    refuse_connect,
)
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.requests import RequestRule
from cerco.core.policy.settings import Source
from cerco.errors import PolicyError

Cuts = list[tuple[str, str]]  # each grant, with what became of it


def cut_network(
    perimeter: Perimeter,
    file: CeilingFile,
    sources: Sequence[Source],
    as_written: Perimeter,
    host: Host,
    disk: Disk,
) -> Perimeter:
    label = file.source.label
    ceiling = written_network([file.source], possible_credentials(file.source))
    ceiling = ceiling._replace(source=label)
    for name in file.source.settings.registries:
        from cerco.core.policy.loader.registries import find_registry

        with contextlib.suppress(PolicyError):  # this user does not have that tool
            hosts = find_registry(name, as_written, sources, host, disk).hosts
            found = (parse_host_rule(text, "network.registries", label) for text in hosts)
            ceiling = ceiling._replace(allow=(*ceiling.allow, *found))
    limits_hosts = "network" in file.named
    cuts: Cuts = []
    network = perimeter.network
    if network is not None:
        network = _cut_credentials(network, ceiling, cuts)
        if limits_hosts:
            network = _cut_hosts(network, ceiling, cuts)
    warnings = (cut_warning(grant, label, outcome) for grant, outcome in cuts)
    return perimeter._replace(
        network=network,
        network_ceiling=ceiling if limits_hosts else None,
        warnings=(*perimeter.warnings, *warnings),
    )


def _cut_hosts(network: Network, ceiling: Network, cuts: Cuts) -> Network:
    allow = []
    for rule in network.allow:
        grant = f"{rule.name} {quoted(rule.written)} ({rule.source})"
        fits = [_fits(rule, port, network, ceiling) for port in rule.ports]
        if all(fits):
            allow.append(rule)
        elif all(each is False for each in fits):
            cuts.append((grant, "it is blocked"))
        else:
            allow.append(rule._replace(source=f"{rule.source}, as far as the ceiling allows"))
            cuts.append((grant, "only what both allow can be reached"))
    publish = tuple(port for port in network.publish if port in ceiling.publish)
    closed = (port for port in network.publish if port not in publish)
    cuts += [(f"network.publish {port}", "it is not published") for port in closed]
    return network._replace(allow=tuple(allow), publish=publish, ceiling=ceiling)


def _fits(rule: HostRule, port: int, network: Network, ceiling: Network) -> bool | None:
    """Whether the ceiling allows the rule's hosts on this port. None if it may allow only some."""
    pattern = rule.pattern
    if isinstance(pattern, str) and pattern[0] not in (ANY, "."):
        return refuse_connect(network, ceiling, Endpoint(pattern, port)) is None
    if not isinstance(pattern, str) and pattern.num_addresses == 1:
        return refuse_connect(network, ceiling, Endpoint(pattern[0], port)) is None
    return any(port in each.ports and _includes(each, rule) for each in ceiling.allow) or None


def _includes(wide: HostRule, narrow: HostRule) -> bool:
    pattern = narrow.pattern
    if not isinstance(pattern, str):
        is_by_address = wide.pattern != ANY or pattern.is_global
        return is_by_address and wide.covers(pattern[0]) and wide.covers(pattern[-1])
    return wide.pattern == pattern or (pattern != ANY and wide.covers(pattern))


def _cut_credentials(network: Network, ceiling: Network, cuts: Cuts) -> Network:
    kept, allow = [], list(network.allow)
    for asked in network.credentials:
        grant = f"the credential {quoted(asked.env)} for {asked.host.written}"
        requests = _requests(asked, [each for each in ceiling.credentials if _admits(each, asked)])
        if requests == ():
            cuts.append((grant, "it is not sent"))
            allow.remove(asked.host)
            continue
        if requests != asked.requests:
            cuts.append((grant, f"it is sent only for {', '.join(map(str, requests or ()))}"))
        kept.append(asked._replace(requests=requests))
    return network._replace(allow=tuple(allow), credentials=tuple(kept))


def _admits(limit: Credential, asked: Credential) -> bool:
    form = (limit.header, limit.username)
    return (
        limit.env == asked.env
        and _includes(limit.host, asked.host)
        and set(asked.host.ports) <= set(limit.host.ports)
        and form in ((None, None), (asked.header, asked.username))
    )


def _requests(asked: Credential, limits: list[Credential]) -> tuple[RequestRule, ...] | None:
    """The rules of either side that lie wholly within one of the other's."""
    if any(each.requests is None for each in limits):
        return asked.requests
    most = [rule for each in limits for rule in each.requests or ()]
    if asked.requests is None:
        return tuple(most)
    kept: list[RequestRule] = []
    for rule in asked.requests:
        is_within = any(_spans(limit, rule) for limit in most)
        kept += [rule] if is_within else [limit for limit in most if _spans(rule, limit)]
    return tuple(kept)


def _spans(wide: RequestRule, narrow: RequestRule) -> bool:
    if wide.method not in ("*", narrow.method):
        return False
    if not is_pattern(narrow.path):
        return wide.covers(narrow.method, narrow.path)
    is_beneath = wide.path.endswith("/**") and narrow.path.startswith(wide.path[:-2])
    return is_beneath or wide.path == narrow.path
