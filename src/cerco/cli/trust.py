"""Show what the workspace's policy grants, and record that you accept it.

Until then, a policy inside the workspace may only take access away: an agent could have
written it. Any later change to the file, or to where its paths lead, needs trust again."""

import argparse
import os
import sys

from cerco.api.session import finish_crashed_runs
from cerco.cli import printing
from cerco.cli.parser import Parser, add_workspace
from cerco.core.host.disk import Disk
from cerco.core.host.folders import PROJECT_FILE, Host
from cerco.core.host.paths import as_written, is_within
from cerco.core.policy.limits import shown_limit, shown_size
from cerco.core.policy.loader import displaced
from cerco.core.policy.loader.agents import possible_credentials
from cerco.core.policy.loader.desktop import HOST_EXPOSURE
from cerco.core.policy.loader.network import written_network
from cerco.core.policy.loader.policy_file import read_policy_file
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.loader.sources import gather_sources, nearest_project
from cerco.core.policy.loader.trust import TrustStore, trust_command
from cerco.core.policy.loader.workspace import absolute, resolve_workspace
from cerco.core.policy.loader.written_rules import WrittenRules, resolve_written
from cerco.core.policy.model import parse
from cerco.core.policy.network import ANY, LOCALHOST, HostRule
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.presets import PRESETS
from cerco.core.policy.rules import Rule, RuleTable
from cerco.core.policy.settings import TERMINAL_GRANTS, Source
from cerco.errors import TrustError, UsageError


def configure(parser: Parser) -> None:
    parser.add_argument("file", nargs="?", help="default: the workspace's cerco.toml")
    parser.add_argument("--policy", metavar="FILE", help="the same as the argument")
    add_workspace(parser)
    parser.add_argument("--revoke", action="store_true", help="forget that it was trusted")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask on a terminal")


def execute(arguments: argparse.Namespace) -> int:
    host = outside_host()
    workspace = resolve_workspace(arguments.workspace, host, Disk())
    if arguments.policy and arguments.file:
        raise UsageError("name the policy once, with or without --policy.")
    named = arguments.policy or arguments.file
    if not named and arguments.workspace == ".":
        workspace = nearest_project(workspace, host, Disk())
    file, label = absolute(named or f"{workspace}/{PROJECT_FILE}"), named or PROJECT_FILE
    if arguments.revoke:
        displaced.forget(host.state_folder, file)
        had_record = TrustStore(workspace, host, Disk()).revoke(file)
        printing.line(f"{label} {'is no longer' if had_record else 'was not'} trusted")
        return 0
    asks = not arguments.yes and os.isatty(0) and os.isatty(1)
    return 0 if trust_file(file, label, workspace, host, asks=asks) else 1


def outside_host() -> Host:
    host = Host.current()
    if host.is_sandboxed:
        raise TrustError("trust cannot be given from inside a sandbox. Ask a person to run this.")
    finish_crashed_runs(host)
    return host


def trust_file(file: str, label: str, workspace: str, host: Host, *, asks: bool) -> bool:
    """What is recorded is what was shown, whatever happens to the file in between."""
    disk = Disk()
    store = TrustStore(workspace, host, disk)
    source = parse(read_policy_file(file, label))
    if not store.is_in_workspace(file):
        printing.line(f"{label} lies outside the workspace, so it needs no trust")
        return True
    perimeter = load_perimeter(workspace, source, None, host, disk, as_if_trusted=True)
    written = resolve_written(source, workspace, perimeter.home, disk)
    bare = source._replace(
        settings=source.settings._replace(write=(), read=(), deny=(), sockets=(), registries=())
    )
    usual = load_perimeter(workspace, bare, None, host, disk, as_if_trusted=True).rules
    in_force = gather_sources(workspace, source, host, disk, store, as_given=True)
    printing.line(f"In {as_written(workspace)}, {label} says:")
    printing.table(
        _rows(written, perimeter, usual, in_force, disk) or [("nothing beyond the default policy",)]
    )
    if asks:
        print("Trust it? [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            printing.line("Nothing was recorded.")
            return False
    store.record(source, written.rules)
    displaced.forget(host.state_folder, disk.resolve(file).path)
    printing.line(f"Trusted. To take that back: {trust_command(source, workspace)} --revoke")
    return True


def _rows(
    written: WrittenRules,
    perimeter: Perimeter,
    usual: RuleTable,
    in_force: list[Source],
    disk: Disk,
) -> list[tuple[str, ...]]:
    def remark(rule: Rule) -> str:
        notes = [f'written as "{rule.written}"'] if rule.links else []
        before = usual.governing(rule.path).name
        if rule.is_readable and before in ("credentials", "sockets"):
            notes.append(f"OPENS {before.upper()}")
        elif rule.level == "write" and before in ("protected", "policy", "code"):
            notes.append("LIFTS A PROTECTION")
        elif rule.level == "write" and not is_within(rule.path, perimeter.workspace):
            notes.append("outside the workspace")
        return "; ".join(filter(None, [*notes, printing.note_if_missing(rule.path, disk)]))

    settings = written.source.settings
    rows: list[tuple[str, ...]] = [
        ("extends", name, PRESETS[name].summary) for name in settings.extends
    ]
    rows += [(rule.name.rpartition(".")[2], rule.path, remark(rule)) for rule in written.rules]
    rows += dict.fromkeys(("deny", glob.written, "") for glob in written.globs)
    rows += dict.fromkeys(("read", glob.written, "read-only") for glob in written.read_globs)
    rows += _network_rows(written.source, perimeter, in_force)
    rows += [("service", name, "A WAY PAST THE PROXY, on macOS") for name in settings.services]
    rows += [("pass", name, "from your environment") for name in settings.env_pass]
    rows += [("set", f"{name}={value}", "") for name, value in settings.env_set.items()]
    if settings.timeout:
        rows.append(("timeout", f"{settings.timeout:g} s", ""))
    rows += [(name, shown_limit(name, value), "") for name, value in settings.limits.items()]
    rows += [("deny_exec", name, "") for name in settings.deny_exec]
    rows += [("device", name, "ITS DRIVER IS EXPOSED") for name in settings.devices]
    if settings.display:
        exposure = f"OPENS YOUR DESKTOP: {HOST_EXPOSURE}" if settings.display == "host" else ""
        rows.append(("display", settings.display, exposure))
    rows += [("screen", settings.screen, "")] if settings.screen else []
    rows += [("terminal", name, f"may {TERMINAL_GRANTS[name]}") for name in settings.terminal]
    rows += [("checkpoint", "off", "NO RUN CAN BE UNDONE")] if settings.checkpoint is False else []
    rows += [("exclude", path, "changes there cannot be undone") for path in settings.exclude]
    rows += [("keep", f"{settings.keep} runs", "")] if settings.keep else []
    rows += [("max_size", shown_size(settings.max_size), "")] if settings.max_size else []
    rows += [(name, str(value), "") for name, value in settings.plain.items()]
    return rows


def _network_rows(
    source: Source, perimeter: Perimeter, in_force: list[Source]
) -> list[tuple[str, ...]]:
    """What this source says, even where it has no effect until another one allows a host."""
    of_presets = possible_credentials(source, beside=in_force)
    network = written_network([source], of_presets)
    found = [
        rule
        for rule in (perimeter.network.allow if perimeter.network else ())
        if (rule.name, rule.source) == ("network.registries", source.label)
    ]
    return [
        *(
            ("registries", name, "wherever it is set to fetch")
            for name in source.settings.registries
        ),
        *printing.network_rows(network._replace(allow=(*found, *network.allow)), _reach_of),
    ]


def _reach_of(rule: HostRule) -> str:
    if rule.name == "network.deny":
        return ""
    if rule.name == "network.registries":
        return "a registry, by your settings now"
    if rule.pattern == ANY:
        return "ANY PUBLIC ADDRESS"
    if any(map(rule.covers, LOCALHOST)):
        return "REACHES THIS MACHINE"
    # A look-alike letter, or an address in octal, is not what it seems.
    meant = str(rule.pattern).removesuffix("/32").removesuffix("/128")
    return "" if meant in rule.written.lower() else f"that is {meant}"
