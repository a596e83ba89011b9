"""srt's settings as a policy."""

import re

from cerco.core.policy.addresses import bracketed, parse_host
from cerco.core.policy.keys import KEYS
from cerco.core.policy.network import parse_host_rule
from cerco.errors import PolicyError
from cerco.interchange.blocks import spelled
from cerco.interchange.draft import ImportedPolicy
from cerco.interchange.hosts import HostRules
from cerco.interchange.keys import Table, each_of, has_unknown_keys
from cerco.interchange.places import ForeignPaths
from cerco.interchange.srt.files import SrtFiles
from cerco.interchange.srt.network import convert_network

_AWS_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def convert(settings: Table, places: ForeignPaths, draft: ImportedPolicy) -> None:
    network, credentials = settings.get("network", {}), settings.get("credentials", {})
    SrtFiles(places, draft).convert(settings)
    hosts = convert_network(network, places, draft)
    if settings.get("enableWeakerNetworkIsolation"):
        draft.add("network.services", "trustd")
    draft.add("env.pass", "*")
    draft.note("env.pass", "like srt, this passes every variable, secrets too. Better name them")
    signing = {*_AWS_VARIABLES}
    for key, pair in each_of("credentials.awsPairs", credentials.get("awsPairs", [])):
        draft.lose(key, "Cerco does not sign AWS requests")
        signing |= set(pair.values())
    entries = list(each_of("credentials.envVars", credentials.get("envVars", [])))
    denied = {entry["name"] for _, entry in entries if entry["mode"] == "deny"}
    for key, entry in entries:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name := entry["name"]):
            raise PolicyError(f"{key}.name must be the name of a variable.")
        if name in denied:
            draft.note("credentials.envVars", "inside, it is empty instead of unset", name)
            draft.variables[name] = ""
            continue
        try:
            if name in signing:
                raise ValueError("Cerco does not sign AWS requests")
            KEYS["credentials", "env"].check(name)
            receivers = _receivers(entry, network, hosts)
        except ValueError as error:
            draft.lose(key, f"the variable is left empty ({error})")
            draft.variables[name] = ""
        else:
            draft.credentials += ({"env": name, "host": host} for host in receivers)
            reason = "Cerco adds it to every request to its hosts, by default as a Bearer token"
            draft.note("credentials.envVars", reason, name)


def _receivers(entry: Table, network: Table, hosts: HostRules) -> list[str]:
    """The allowed endpoints at which srt fills a masked variable in. ValueError if unsure."""
    if entry.keys() & {"extract", "decode", "maskClaims"} or has_unknown_keys(entry):
        raise ValueError("Cerco can mask only a whole value")
    if "tlsTerminate" not in network or hosts.is_closed:
        raise ValueError("it needs network.tlsTerminate and an allowed host")
    allowed = [parse_host_rule(each) for each in hosts.allowed]
    excluded = [parse_host_rule(each) for each in network["tlsTerminate"].get("excludeDomains", ())]
    receivers: list[str] = []
    # srt fills a placeholder in where the client sends it. Cerco would send it to them all.
    if "injectHosts" not in entry and len({rule.pattern for rule in allowed}) > 1:
        raise ValueError("every allowed host would be sent it; list its own in injectHosts")
    for text in entry.get("injectHosts", [spelled(rule.pattern) for rule in allowed]):
        if text.startswith(("*", ".")):
            raise ValueError(
                "a credential of Cerco's is for single hosts; list them in injectHosts"
            )
        host = parse_host(text)
        if not any(rule.covers(host) for rule in excluded):
            receivers += (
                spelled(bracketed(host), rule.port) for rule in allowed if rule.covers(host)
            )
    if not receivers:
        raise ValueError("no allowed host receives it")
    return list(dict.fromkeys(receivers))
