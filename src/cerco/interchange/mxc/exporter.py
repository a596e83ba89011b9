"""A perimeter as an MXC 1.0 configuration."""

import math
from collections.abc import Sequence
from ipaddress import ip_network

from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.paths import system_path
from cerco.core.policy.addresses import METADATA, Endpoint
from cerco.core.policy.environment import environment
from cerco.core.policy.network import ANY, Block, HostRule, Network, decide_connect
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.presets import AGENT_PRESETS
from cerco.core.policy.settings import Settings
from cerco.interchange.blocks import THIS_MACHINE, overlap, without
from cerco.interchange.findings import Findings
from cerco.interchange.keys import Table
from cerco.interchange.mxc.export_files import NOT_UNICODE, FileLists

VERSION = "1.0.0"
NO_COMMAND = "echo Put the command in process.commandLine"
_LONGEST_TIMEOUT = (1 << 32) - 1  # in milliseconds
# MXC refuses a range that holds these, as they would be IPv4 on the wire.
_MAPPED = ip_network("::ffff:0:0/96")


def export_policy(
    perimeter: Perimeter, written: Sequence[Settings], command: str | None, host: Host, disk: Disk
) -> tuple[Table, Findings]:
    """`written` is what the perimeter's sources say."""
    findings = Findings()
    if command is None:
        findings.note("process.commandLine", "MXC needs one. Edit it, or export with --command")
    process = {
        "commandLine": command or NO_COMMAND,
        "cwd": system_path(perimeter.workspace),
        "env": _variables(perimeter, written, host, findings),
        "timeout": _timeout(perimeter.timeout, findings),
    }
    filesystem = FileLists(perimeter, disk, findings).export(host)
    allowed = _egress(perimeter.network or Network(), perimeter.network_ceiling, findings)
    _list_the_rest(perimeter, findings)
    config = {
        "version": VERSION,
        "containment": "process",
        "process": process,
        "filesystem": filesystem,
        "network": {
            "egress": {"default": "deny", **({"allow": allowed} if allowed else {})},
            "ingress": {"default": "deny", "hostLoopback": "deny"},
        },
    }
    if losses := findings.losses.lines():
        config["_comment"] = {"not kept": losses}
    return config, findings


def _variables(
    perimeter: Perimeter, written: Sequence[Settings], host: Host, findings: Findings
) -> list[str]:
    for name in (name for each in written for name in each.env_pass):
        reason = "MXC inherits no variables, and a value could be a secret, so it is left out"
        findings.lose("env.pass", reason, name)
    plain = [each._replace(env_pass=()) for each in written]
    env = environment(perimeter.presets, plain, host.environ, host.folders.home)
    findings.note("env", "the variables that presets pass have the values that they have now")
    entries = []
    for name, value in sorted(env.items()):
        if NOT_UNICODE.search(name + value):
            findings.lose("env", "JSON cannot spell its value, so it is left out", name)
        elif name in perimeter.env:  # not a credential, nor cut by the ceiling
            entries.append(f"{name}={value}")
    return entries


def _timeout(seconds: float | None, findings: Findings) -> int:
    milliseconds = math.ceil(round((seconds or 0) * 1000, 6))
    if milliseconds > _LONGEST_TIMEOUT:
        findings.lose("process.timeout", "MXC's longest is 49 days, so it is that")
    return min(max(milliseconds, bool(seconds)), _LONGEST_TIMEOUT)


def _egress(network: Network, ceiling: Network | None, findings: Findings) -> list[Table]:
    network = network._replace(ceiling=ceiling or network.ceiling)
    rules = []
    for rule in network.allow:
        block = rule.pattern
        if rule.name == "credentials":
            findings.lose(rule.name, "MXC cannot add a secret to requests", rule.written)
        elif _is_only_loopback(block):
            reason = "MXC opens all of the host's loopback or none, so it is left out"
            findings.lose(rule.name, reason, rule.written)
        elif isinstance(block, str):
            findings.lose(rule.name, "MXC allows only addresses, so it is left out", rule.written)
        elif network.ceiling and block.num_addresses > 1:
            reason = "the ceiling judges each address of a range, so it is left out"
            findings.lose(rule.name, reason, rule.written)
        else:
            rules += _allow_block(block, rule, network, findings)
    for rule in network.deny if rules else ():
        if isinstance(rule.pattern, str) and rule.pattern not in (ANY, "localhost"):
            reason = "MXC cannot refuse a name at an allowed address, so no address is allowed"
            findings.lose(rule.name, reason, rule.written)
            rules = []
    for port in network.publish:
        findings.lose("network.publish", "MXC cannot open a single port inward", str(port))
    return rules


def _is_only_loopback(pattern: Block | str) -> bool:
    return pattern == "localhost" or not (
        isinstance(pattern, str) or without(pattern, THIS_MACHINE)
    )


def _allow_block(block: Block, rule: HostRule, network: Network, findings: Findings) -> list[Table]:
    if any(overlap(block, own) for own in THIS_MACHINE):
        findings.lose(rule.name, "MXC keeps the host's loopback closed", rule.written)
    ports_by_ranges: dict[tuple[Block, ...], list[int]] = {}
    for port in rule.ports:
        denied = [each.pattern for each in network.deny if each.port in (None, port)]
        holes = [_MAPPED, *THIS_MACHINE, *(each for each in denied if not isinstance(each, str))]
        if block.num_addresses > 1:
            holes += METADATA  # which a range of Cerco's never covers
        elif not decide_connect(network, Endpoint(block.network_address, port)).allowed:
            continue
        if ANY not in denied and (ranges := without(block, holes)):
            ports_by_ranges.setdefault(tuple(ranges), []).append(port)
    return [
        {
            "to": [{"cidr": str(each)} for each in ranges],
            "ports": [{"protocol": "tcp", "port": port} for port in ports],
        }
        for ranges, ports in ports_by_ranges.items()
    ]


def _list_the_rest(perimeter: Perimeter, findings: Findings) -> None:
    for name in (name for name in perimeter.presets if name in AGENT_PRESETS):
        reason = (
            "MXC has no private cache, so the agent gets no state folder and no first settings. "
            "Your own stay hidden"
        )
        findings.lose("extends", reason, name)
    for name in perimeter.limits:
        findings.lose(f"process.{name}", "MXC has no such limit, so there is none")
    findings.note("process", "MXC has none of Cerco's default limits")
    for rule in perimeter.devices:
        findings.lose("process.devices", "MXC cannot grant a device", rule.path)
    for name in perimeter.services:
        findings.lose("network.services", "left out; MXC has seatbelt.extraMachLookups", name)
    if perimeter.display != "none":
        findings.lose("ui.display", "MXC has no such desktop, so there is none", perimeter.display)
    for name in perimeter.plain:
        findings.lose(name, "MXC has no such setting, so left out")
    if perimeter.terminal:
        findings.note("ui.terminal", "MXC has no such setting, so left out")
    if any(perimeter.changes) or perimeter.changes.checkpoint is False:
        findings.note("changes", "not rules, so left out")
    for warning in perimeter.warnings:
        findings.note("policy", warning)
