"""srt's network rules: domains, each on one port or on all, and deny beats allow."""

import re
import sys

from cerco.core.policy.keys import KEYS
from cerco.core.policy.network import parse_host_rule
from cerco.core.policy.network_checks import with_login_hidden
from cerco.errors import PolicyError
from cerco.interchange.blocks import overlap, parse_block, spelled
from cerco.interchange.draft import ImportedPolicy
from cerco.interchange.hosts import HostRules, convert_services
from cerco.interchange.keys import Table
from cerco.interchange.places import ForeignPaths

# srt refuses "*", "*.com", ranges and names without a dot, which Cerco would grant.
_DOMAIN = re.compile(r"(localhost|\[[^]/]+\]|(\*\.)?[^*/:.]+(\.[^*/:.]+)+)(:[0-9]+)?")
_IS_MACOS = sys.platform == "darwin"
_ONLY_ON_MACOS = "srt heeds it only on macOS, so it is left out"
_OTHER_PROXY = "that proxy has rules of its own, which Cerco cannot know"


def convert_network(network: Table, places: ForeignPaths, draft: ImportedPolicy) -> HostRules:
    hosts = HostRules(draft)
    for text in network.get("allowedDomains", ()):
        if _DOMAIN.fullmatch(text):
            hosts.allow_as_written("network.allowedDomains", text)
        else:
            reason = "srt refuses it, so it is left out"
            draft.lose("network.allowedDomains", reason, with_login_hidden(text))
    for text in network.get("deniedDomains", ()):
        hosts.deny_as_written("network.deniedDomains", text)
    _request_rules(network, hosts, draft)
    _loopback(network, hosts, draft)
    for name in ("stripResponseHeaders", "refuseOpaqueTunnels"):
        if network.get(name):
            hosts.close(f"network.{name}", "Cerco does not look into a host's traffic")
    _resolved_addresses(network.get("deniedResolvedAddresses", []), hosts, draft)
    for name in ("httpProxyPort", "socksProxyPort"):
        if name in network:
            hosts.close(f"network.{name}", _OTHER_PROXY)
    if "filterRequest" in network:
        hosts.close("network.filterRequest", "Cerco cannot call a filter")
    if network.get("parentProxy", {}).keys() & {"http", "https"}:
        reason = "Cerco takes its proxy from the host's HTTPS_PROXY. Move it there"
        hosts.close("network.parentProxy", f"{reason}; until then it would be bypassed")
    if "mitmProxy" in network:
        draft.lose("network.mitmProxy", f"{_OTHER_PROXY}, so its domains are denied")
        for text in network["mitmProxy"].get("domains", ()):
            hosts.deny_as_written("network.mitmProxy.domains", text)
    hosts.write()
    for text in network.get("allowUnixSockets", ()):
        _socket(text, places, draft)
    convert_services("network.allowMachLookup", network.get("allowMachLookup", ()), draft)
    return hosts


def _request_rules(network: Table, hosts: HostRules, draft: ImportedPolicy) -> None:
    """srt can judge a request's method and path. A policy allows or denies a whole host."""
    for name in ("allowRead", "allowWrite", "askRead", "askWrite", "denyRead", "denyWrite"):
        key = f"network.{name}"
        for entry in network.get(name, ()):
            paths = entry.get("path") if type(entry) is dict else entry
            paths = paths if type(paths) is list else [paths]
            if not all(type(each) is str for each in paths):
                raise PolicyError(f'each entry of {key} must be text, or an object with a "path".')
            is_plain = type(entry) is str or entry.keys() <= {"path", "reason"}
            for text in paths:
                host, _, path = text.partition("/")
                is_whole = is_plain and (path == "**" or text == host)
                if name == "allowWrite" and is_whole and _DOMAIN.fullmatch(host):
                    hosts.allow_as_written(key, host)
                elif name.startswith("allow"):
                    reason = "Cerco allows only whole hosts, so it is left out"
                    draft.lose(key, reason, with_login_hidden(text))
                else:
                    hosts.deny_as_written(key, host)
                    if name != "denyRead" or not is_whole:
                        draft.lose(key, "the whole host is denied", with_login_hidden(text))


def _loopback(network: Table, hosts: HostRules, draft: ImportedPolicy) -> None:
    if _IS_MACOS:
        for port in network.get("allowLocalPorts", ()):
            hosts.allow_as_written("network.allowLocalPorts", f"localhost:{port}")
    elif network.get("allowLocalPorts"):
        draft.note("network.allowLocalPorts", _ONLY_ON_MACOS)
    if network.get("allowLocalBinding") and sys.platform == "linux":
        draft.note("network.allowLocalBinding", "as in srt, the sandbox has a loopback of its own")
    elif network.get("allowLocalBinding"):
        reason = "Cerco opens loopback port by port: allow localhost:PORT, or publish it"
        draft.lose("network.allowLocalBinding", reason)


def _resolved_addresses(texts: list[str], hosts: HostRules, draft: ImportedPolicy) -> None:
    key = "network.deniedResolvedAddresses"
    patterns = [parse_host_rule(each).pattern for each in hosts.allowed]
    for text in texts:
        try:
            block = parse_block(text)
        except ValueError:
            hosts.close(key, "it is not an address or a range", text)
            continue
        hosts.deny(spelled(block))
        if any(not isinstance(each, str) and overlap(each, block) for each in patterns):
            draft.lose(key, "in Cerco it also denies the allowed addresses within it", text)


def _socket(text: str, places: ForeignPaths, draft: ImportedPolicy) -> None:
    key = "network.allowUnixSockets"
    if not _IS_MACOS:
        draft.note(key, f"{_ONLY_ON_MACOS}. To open it here, use network.sockets", text)
        return
    try:
        written = KEYS["network", "sockets"].check(places.spelled(text))
        if places.disk.entry(places.at(written).path).kind in ("folder", "file"):
            raise ValueError("Cerco opens single sockets; name each")
        draft.add("network.sockets", written)
    except ValueError as error:
        draft.lose(key, f"left out ({error})", text)
