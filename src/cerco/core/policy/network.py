"""Network rules, and what they mean for one connection. No name is looked up here."""

import re
from collections.abc import Mapping
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network
from typing import NamedTuple

from cerco.core.host.text import shell_word
from cerco.core.policy.addresses import (
    Address,
    Endpoint,
    HostName,
    bracketed,
    class_of,
    embedded,
    may_hold_a_mirror,
    parse_host,
    split_port,
)
from cerco.core.policy.requests import RequestRule
from cerco.core.policy.rules import BUILT_IN, CEILING, Decision

WEB_PORTS = (80, 443)
LOCALHOST: tuple[Address, ...] = (IPv4Address("127.0.0.1"), IPv6Address("::1"))
ANY = "*"

Block = IPv4Network | IPv6Network


class HostRule(NamedTuple):
    pattern: str | Block  # a name, ".suffix" for its subdomains, ANY, or addresses
    port: int | None
    name: str  # the policy key
    source: str
    written: str

    @property
    def ports(self) -> tuple[int, ...]:
        return (self.port,) if self.port else WEB_PORTS

    def covers(self, host: HostName) -> bool:
        pattern = self.pattern
        if not isinstance(pattern, str):
            return not isinstance(host, str) and host in pattern
        if pattern == ANY:
            return True
        if not isinstance(host, str):
            return pattern == "localhost" and host in LOCALHOST
        return host.endswith(pattern) if pattern.startswith(".") else host == pattern

    def decision(self, *, allowed: bool) -> Decision:
        key = self.name.removeprefix("network.")
        removal = None if allowed else f'remove "{self.written}" from {key} in {self.source}'
        reason = f'{key} = "{self.written}" in {self.source}'
        return Decision(allowed, self.name, self.source, reason, removal)


class Credential(NamedTuple):
    env: str
    host: HostRule
    requests: tuple[RequestRule, ...] | None  # None for any
    header: str | None
    username: str | None
    preset: str = ""  # the agent's preset that brought it, if one did
    placeholder: str = ""  # by default, a new one in each run
    problem: str = ""  # why it cannot be used; that stops only the agent, and its requests
    login: str = ""  # its kind in `logins.LOGINS`, if the secret is in a file and not in `env`
    login_file: str = ""


class Network(NamedTuple):
    allow: tuple[HostRule, ...] = ()
    deny: tuple[HostRule, ...] = ()
    hosts: Mapping[str, Address] = {}
    publish: tuple[int, ...] = ()
    credentials: tuple[Credential, ...] = ()
    ceiling: "Network | None" = None  # judged first and apart, so no rule here can pass it
    source: str = ""  # of a ceiling, its file
    # If set, the JVM inside trusts these certificates, as PEM, and those that the host does.
    java_roots: tuple[bytes, ...] | None = None
    # Go's module proxies. Go speaks plain HTTP for these, and the proxy adds the TLS, so that it
    # can follow their redirects itself: see `egress.redirects`.
    relayed: tuple[Endpoint, ...] = ()

    def fixed_addresses(self, host: HostName) -> tuple[Address, ...]:
        """Where a host leads without a look-up; nothing if it needs one."""
        if not isinstance(host, str):
            return (host,)
        if host in self.hosts:
            return (self.hosts[host],)
        return LOCALHOST if host == "localhost" or host.endswith(".localhost") else ()

    def credentials_for(self, endpoint: Endpoint) -> list[Credential]:
        host, port = endpoint
        return [
            each for each in self.credentials if each.host.covers(host) and port in each.host.ports
        ]

    def loopback_ports(self) -> list[int]:
        return sorted({port for address in LOCALHOST for port in self.open_ports(address)})

    def open_ports(self, name: HostName) -> list[int]:
        ports = {port for rule in self.allow if rule.covers(name) for port in rule.ports}
        return sorted(port for port in ports if decide_connect(self, Endpoint(name, port)).allowed)


def parse_host_rule(written: str, name: str = "", source: str = "") -> HostRule:
    if "://" in written:
        raise ValueError("write the host alone, or HOST:PORT, not a URL")
    if "@" in written:
        raise ValueError("write the host without a login")
    if re.search(r"[\s,;]", written):
        raise ValueError("write each host on its own, without spaces or commas")
    # As an address, 3000 would be 0.0.11.184.
    if re.fullmatch(r":?[0-9]{1,5}", written):
        raise ValueError(f"a port needs its host, as in localhost:{written.lstrip(':')}")
    host, port = split_port(written.removesuffix("/"))
    return HostRule(_pattern(host), port, name, source, written)


def _pattern(text: str) -> str | Block:
    if text == ANY:
        return ANY
    if "/" in text:
        return _block(text)
    if text.startswith("."):
        raise ValueError("for subdomains, start with a wildcard, as in *.example.com")
    if "*" in text.removeprefix("*."):
        raise ValueError("a wildcard stands alone or first, as in *.example.com")
    host = parse_host(text.removeprefix("*."))
    if not text.startswith("*."):
        return host if isinstance(host, str) else ip_network(host)
    if not isinstance(host, str):
        raise ValueError("for addresses, write a range such as 192.0.2.0/24")
    return "." + host


def _block(text: str) -> Block:
    """Only the standard spelling: by inet_aton's rules, 10/8 would be 0.0.0.0/8."""
    try:
        block = ip_network(text.replace("[", "").replace("]", ""), strict=False)
        if "%" in text:
            raise ValueError
    except ValueError:
        raise ValueError(
            "write the host without a path, or a range in full, such as 192.0.2.0/24"
        ) from None
    if isinstance(block, IPv6Network) and (mapped := block.network_address.ipv4_mapped):
        return IPv4Network((mapped, block.prefixlen - 96))
    return block


def decide_connect(network: Network, endpoint: Endpoint) -> Decision:
    """Decides before the name is looked up. `decide_address` judges what the look-up gives."""
    host, port = endpoint
    if network.ceiling and (refusal := refuse_connect(network, network.ceiling, endpoint)):
        return refusal
    if refusal := denial_of(network, host, port):
        return refusal
    fixed = network.fixed_addresses(host)
    # "localhost" is also granted by its address.
    spellings = [host, *fixed] if host == "localhost" else [host]
    rules = [r for r in network.allow if port in r.ports and any(map(r.covers, spellings))]
    if not rules:
        return Decision(False, "network", BUILT_IN, "no rule allows it", _allow_flag(endpoint))
    decisions = [decide_address(network, endpoint, address) for address in fixed]
    if decisions and not any(decision.allowed for decision in decisions):
        return decisions[0]
    return min(rules, key=lambda rule: rule.pattern == ANY).decision(allowed=True)


def decide_address(network: Network, endpoint: Endpoint, address: Address) -> Decision:
    """Whether an endpoint that a rule allows may lead to this address."""
    host, port = endpoint
    ceiling = network.ceiling
    if ceiling and (refusal := _refuse_address(network, ceiling, endpoint, address)):
        return refusal
    if refusal := denial_of(network, address, port) or denial_of(network, embedded(address), port):
        return refusal
    kind = class_of(address)
    if kind == "public" or (isinstance(host, str) and network.hosts.get(host) == address):
        return Decision(True, "network.allow", BUILT_IN, f"it leads to {address}")
    for rule in network.allow:
        if port in rule.ports and rule.pattern != ANY:
            # The user's own tools already fetch from a registry, wherever its name leads.
            is_registry = rule.name == "network.registries" and rule.covers(host)
            # A wide range is not meant to take in the cloud's credentials.
            is_range = not isinstance(rule.pattern, str) and rule.pattern.num_addresses > 1
            if (rule.covers(address) and not (is_range and kind == "metadata")) or (
                is_registry and may_hold_a_mirror(address)
            ):
                return rule.decision(allowed=True)
    reason = f"{address} is a {kind} address, which only a rule for that address allows"
    return Decision(
        False, "network.addresses", BUILT_IN, reason, _allow_flag(Endpoint(address, port))
    )


def denial_of(network: Network, host: HostName, port: int) -> Decision | None:
    """A deny rule without a port holds for every port."""
    if network.ceiling is not None and (refusal := denial_of(network.ceiling, host, port)):
        return _as_refusal(refusal, network.ceiling)
    for rule in network.deny:
        if rule.port in (None, port) and rule.covers(host):
            return rule.decision(allowed=False)
    return None


def _allow_flag(endpoint: Endpoint) -> str:
    written = bracketed(endpoint.host) if endpoint.port in WEB_PORTS else str(endpoint)
    return f"--allow-host {shell_word(written)}"


def refuse_connect(network: Network, ceiling: Network, endpoint: Endpoint) -> Decision | None:
    """Judges by the ceiling's own network rules, apart from the policy's."""
    if not (decision := decide_connect(ceiling, endpoint)).allowed:
        return _as_refusal(decision, ceiling)
    fixed = network.fixed_addresses(endpoint.host)
    refusals = [_refuse_address(network, ceiling, endpoint, address) for address in fixed]
    return refusals[0] if refusals and all(refusals) else None


def _refuse_address(
    network: Network, ceiling: Network, endpoint: Endpoint, address: Address
) -> Decision | None:
    host, port = endpoint
    decisions = [decide_connect(ceiling, endpoint), decide_address(ceiling, endpoint, address)]
    # The policy's `hosts` could aim an allowed name anywhere, so that address is judged alone.
    if host in network.hosts and address not in ceiling.fixed_addresses(host):
        decisions.append(decide_connect(ceiling, Endpoint(address, port)))
    return next((_as_refusal(each, ceiling) for each in decisions if not each.allowed), None)


def _as_refusal(decision: Decision, ceiling: Network) -> Decision:
    reason = f"the ceiling, {ceiling.source}, does not allow it"
    if decision.rule == "network.deny":
        reason = f"{decision.reason.removesuffix(ceiling.source)}the ceiling, {ceiling.source}"
    elif decision.rule == "network.addresses":
        reason += f": {decision.reason}"
    return Decision(False, CEILING, ceiling.source, reason)
