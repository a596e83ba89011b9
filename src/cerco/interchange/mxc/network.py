"""MXC's network rules: host lists up to 0.8, and ranges by direction from 0.8."""

from collections.abc import Iterator
from ipaddress import ip_network

from cerco.core.host.text import quoted
from cerco.core.policy.network import ANY, WEB_PORTS, Block, HostRule, parse_host_rule
from cerco.core.policy.network_checks import with_login_hidden
from cerco.errors import PolicyError
from cerco.interchange.blocks import THIS_MACHINE, overlap, parse_block, spelled, without
from cerco.interchange.draft import ImportedPolicy
from cerco.interchange.hosts import MOST_RULES, WEB_PORTS_ONLY, HostRules
from cerco.interchange.keys import Table, each_of, has_unknown_keys

_LONGEST_RANGE = 64  # each port is a rule, and a listener in the sandbox
_LONGEST_DENY = 1024  # in rules, one for each port of each range
_MOST_EXCEPTIONS = 256
_EVERYWHERE: list[Block | str] = [ANY, ip_network("0.0.0.0/0"), ip_network("::/0")]
_ANY_HOST = "Cerco's widest rule is any public address, over TCP, on 80 and 443"
_PROXY = (
    "the proxy's own rules are unknown. List the hosts under network.allow, and name the proxy "
    "in the host's HTTPS_PROXY. Until then it is not used"
)


def convert_network(config: Table, draft: ImportedPolicy) -> None:
    network, hosts = config.get("network", {}), HostRules(draft)
    egress = network.get("egress", {})
    if egress and network.keys() & {"defaultPolicy", "allowedHosts", "blockedHosts"}:
        hosts.close("network.egress", "MXC refuses it beside the older keys")
    if network.get("proxy"):
        hosts.close("network.proxy", _PROXY)
    if config.get("runtimeConfig", {}).get("networkProxy"):
        hosts.close("runtimeConfig.networkProxy", _PROXY)
    _host_lists(network, hosts, draft)
    if egress.get("default") == "allow":
        draft.lose("network.egress.default", _ANY_HOST)
        hosts.allow(ANY)
    for key, rule in each_of("network.egress.allow", egress.get("allow", [])):
        _allow(key, rule, hosts, draft)
    allowed = [parse_host_rule(each) for each in hosts.allowed]
    for key, rule in each_of("network.egress.deny", egress.get("deny", [])):
        _deny(key, rule, allowed, hosts, draft)
    if network.get("ingress", {}).get("hostLoopback") != "allow":
        blocks = [rule.pattern for rule in allowed if not isinstance(rule.pattern, str)]
        for own in THIS_MACHINE:
            if any(overlap(own, block) for block in blocks):
                hosts.deny(spelled(own), "MXC keeps the host's loopback closed:")
    hosts.write()


def _host_lists(network: Table, hosts: HostRules, draft: ImportedPolicy) -> None:
    allowed = network.get("allowedHosts", [])
    if network.get("defaultPolicy") == "allow" and allowed:
        reason = "MXC's backends differ on this beside allowedHosts, so only those are allowed"
        draft.lose("network.defaultPolicy", reason)
    elif network.get("defaultPolicy") == "allow":
        draft.lose("network.defaultPolicy", _ANY_HOST)
        hosts.allow(ANY)
    for text in allowed:
        if "*" in text or _name_in(text).split(".")[-1] == "localhost":
            reason = "MXC has no wildcards here, nor the host's loopback, so it is left out"
            draft.lose("network.allowedHosts", reason, with_login_hidden(text))
        else:
            hosts.allow_as_written("network.allowedHosts", text)
    for text in network.get("blockedHosts", []):
        hosts.deny_as_written("network.blockedHosts", text)
    # MXC's firewall blocks the addresses that a name has. Cerco's deny is for the name alone.
    names = [text for text in network.get("blockedHosts", []) if _name_in(text) not in ("", ANY)]
    by_name = [text for text in hosts.allowed if _name_in(text) not in ("", ANY)]
    for text in names if by_name != hosts.allowed else ():
        reason = "Cerco denies a name but not its addresses, so only named hosts stay allowed"
        draft.lose("network.blockedHosts", reason, text)
        hosts.allowed = by_name


def _name_in(text: str) -> str:
    """Empty for addresses, and for what is no host at all."""
    try:
        pattern = parse_host_rule(text).pattern
    except ValueError:
        return ""
    return pattern if isinstance(pattern, str) else ""


def _allow(key: str, rule: Table, hosts: HostRules, draft: ImportedPolicy) -> None:
    targets, ports = _targets(key, rule), list[int | None]()
    if has_unknown_keys(rule):
        draft.lose(key, "an unknown key may narrow this rule, so it is left out")
        return
    for at, protocol, span in _spans(key, rule):
        if protocol not in ("tcp", "any"):
            draft.lose(at, "Cerco carries no UDP or ICMP, so it is left out")
            continue
        if protocol == "any":
            draft.note(at, "narrowed from every protocol to TCP")
        if span is None:
            # A rule with neither hosts nor ports is a default of "allow" by another name.
            (draft.note if "to" in rule else draft.lose)(at, WEB_PORTS_ONLY)
            ports.append(None)
        elif len(span) > _LONGEST_RANGE:
            reason = f"over {_LONGEST_RANGE} ports are too many to list; only 80 and 443 can stay"
            draft.lose(at, reason)
            ports += (port for port in WEB_PORTS if port in span)
        else:
            ports += span
    for port in dict.fromkeys(ports):
        for target in targets:
            hosts.allow(spelled(target, port))


def _deny(
    key: str, rule: Table, allowed: list[HostRule], hosts: HostRules, draft: ImportedPolicy
) -> None:
    targets = _targets(key, rule) if "to" in rule else [ANY]
    if has_unknown_keys(rule):
        hosts.close(key, "an unknown key may widen this rule")
    for at, protocol, span in _spans(key, rule):
        if protocol not in ("tcp", "any"):
            continue
        if span and len(span) > 1 and len(span) * len(targets) > _LONGEST_DENY:
            reason = "it has too many ports to list, so it denies every port"
            if any(_is_open_beside(span, target, allowed) for target in targets):
                draft.lose(at, f"{reason}, allowed ones too. Deny only the ports that rules allow")
            else:
                draft.note(at, reason)
            span = None
        for port in span or [None]:
            for target in targets:
                hosts.deny(spelled(target, port))


def _is_open_beside(span: range, target: Block | str, allowed: list[HostRule]) -> bool:
    return any(
        isinstance(target, str) or isinstance(rule.pattern, str) or overlap(target, rule.pattern)
        for rule in allowed
        if any(port not in span for port in rule.ports)
    )


def _targets(key: str, rule: Table) -> list[Block | str]:
    if "to" not in rule:
        return _EVERYWHERE
    targets: list[Block | str] = []
    for at, peer in _entries(f"{key}.to", rule["to"]):
        holes = [_block(f"{at}.except", text) for text in peer.get("except", [])]
        if len(holes) > _MOST_EXCEPTIONS or len(targets) > MOST_RULES:
            raise PolicyError(f"{key} comes to too many ranges. Use fewer, wider exceptions.")
        targets += without(_block(f"{at}.cidr", peer["cidr"]), holes)
    return targets


def _block(key: str, text: str) -> Block:
    try:
        return parse_block(text)
    except ValueError:
        shown = quoted(with_login_hidden(text))
        raise PolicyError(f"{key} has {shown}. Write a range, such as 192.0.2.0/24.") from None


def _spans(key: str, rule: Table) -> Iterator[tuple[str, str, range | None]]:
    """Each selector's key, protocol and ports. None stands for every port."""
    if "ports" not in rule:
        yield key, "any", None
        return
    for at, selector in _entries(f"{key}.ports", rule["ports"]):
        first = selector.get("port")
        last = int(selector.get("endPort") or first or 0)
        if last and (first is None or last < first):
            raise PolicyError(f'{at} needs a "port" that is no higher than its "endPort".')
        yield at, selector.get("protocol", "any"), range(first, last + 1) if first else None


def _entries(key: str, entries: list[Table]) -> Iterator[tuple[str, Table]]:
    if not entries:
        raise PolicyError(f"{key} is empty, which MXC refuses. Add an entry, or remove the key.")
    return each_of(key, entries)
