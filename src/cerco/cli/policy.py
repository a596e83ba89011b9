"""Check, show, suggest, import or export a policy, or print the schema of the format."""

import argparse
import os

from cerco.backends import ceiling
from cerco.backends.registry import ALL_NAMES, backend_named
from cerco.cli import policy_convert, policy_suggest, printing
from cerco.cli.parser import Parser, add_policy_flags, perimeter_of
from cerco.core import coverage
from cerco.core.backend import RuledOutError
from cerco.core.host.disk import Disk
from cerco.core.host.paths import as_written
from cerco.core.policy.limits import limits_in_force, shown_limit
from cerco.core.policy.perimeter import Perimeter


def configure(parser: Parser) -> None:
    add_action = parser.add_actions("check|show|schema|suggest|import|export")
    check = add_action("check", "validate a file, without running or trusting it")
    check.add_argument("file", nargs="?", default="cerco.toml", help="default: cerco.toml")
    check.set_defaults(action=_check)
    show = add_action("show", "print the rules in force, or a backend's plan")
    show.add_argument("--backend", metavar="NAME", help=f"compile for {', '.join(ALL_NAMES)}")
    show.add_argument("--json", action="store_true", help="print JSON")
    add_policy_flags(show)
    show.set_defaults(action=_show)
    add_action("schema", "print the JSON Schema").set_defaults(action=_schema)
    policy_suggest.add_to(add_action)
    policy_convert.add_to(add_action)


def execute(arguments: argparse.Namespace) -> int:
    arguments.action(arguments)
    return 0


def _check(arguments: argparse.Namespace) -> None:
    from cerco.core.policy.loader.written_rules import refuse_lists
    from cerco.core.policy.model import Policy, source_of

    source, folder = source_of(Policy.load(arguments.file)), os.path.dirname(arguments.file)

    def exists(path: str) -> bool:
        return os.path.lexists(os.path.join(folder, os.path.expanduser(path)))

    refuse_lists(source, "files.deny", source.settings.deny, exists)
    printing.line(f"{arguments.file} is a valid policy")


def _schema(_: argparse.Namespace) -> None:
    from cerco.interchange.schema import json_schema

    printing.as_json(json_schema())


def _show(arguments: argparse.Namespace) -> None:
    backend = backend_named(arguments.backend) if arguments.backend else None
    perimeter, disk = perimeter_of(arguments)
    if backend is None:
        perimeter = perimeter._replace(network=perimeter.network or perimeter.closed_network)
        if arguments.json:
            printing.as_json(_as_data(perimeter))
        else:
            _show_rules(perimeter, disk)
        return
    plan = backend.compile_plan(perimeter, disk)
    if arguments.json:
        steps = [{"action": action, "target": target} for action, target in plan.describe()]
        levels = {name: each._asdict() for name, each in plan.coverage.items()}
        printing.as_json({"backend": arguments.backend, "plan": steps, "coverage": levels})
        return
    printing.line(f"Plan for {arguments.backend}")
    printing.table(plan.describe())
    printing.line()
    printing.line("Coverage")
    printing.coverage_table(plan.coverage)
    try:
        ceiling.require(arguments.backend, plan.coverage, perimeter)
    except RuledOutError as error:
        printing.line()
        printing.line(f"A run is refused: {error}")
        return
    accepted = backend.accepted_once() or ()
    if refused := coverage.refused(plan.coverage, accepted):
        printing.line()
        printing.line(f"A run needs --accept-weaker {','.join(refused)}")


def _as_data(perimeter: Perimeter) -> dict[str, object]:
    return {
        "workspace": as_written(perimeter.workspace),
        "presets": perimeter.presets,
        "sources": perimeter.sources,
        "files": [
            {
                "path": as_written(rule.path),
                "access": rule.level,
                "rule": rule.name,
                "source": rule.source,
            }
            for rule in perimeter.rules
        ],
        "globs": [glob.written for glob in perimeter.globs],
        "network": [
            {"key": key, "value": value, "detail": detail}
            for key, value, detail in _network_rows(perimeter)
        ],
        "env": sorted(perimeter.env),
        "timeout": perimeter.timeout,
        "limits": perimeter.limits,
        "limits_in_force": limits_in_force(perimeter),
        "deny_exec": list(perimeter.deny_exec),
        "devices": [rule.path for rule in perimeter.devices],
        "display": perimeter.display,
        "terminal": list(perimeter.terminal),
        "changes": perimeter.changes._asdict(),
        **perimeter.plain,
    }


def _network_rows(perimeter: Perimeter) -> list[tuple[str, ...]]:
    sockets = [("socket", rule.path, f"{rule.name} in {rule.source}") for rule in perimeter.sockets]
    services = [("service", name, "on macOS") for name in perimeter.services]
    return [*printing.network_rows(perimeter.network), *sockets, *services]


def _show_rules(perimeter: Perimeter, disk: Disk) -> None:
    _show_settings(perimeter)
    _show_ceiling(perimeter)
    printing.line()
    printing.line("Network (deny beats allow)")
    printing.table(_network_rows(perimeter) or [("none",)])
    _show_files(perimeter, disk)


def _show_settings(perimeter: Perimeter) -> None:
    timeout = f"{perimeter.timeout:g} s" if perimeter.timeout else "none"
    limits = (
        f"{name} {shown_limit(name, value)}{'' if name in perimeter.limits else ' (default)'}"
        for name, value in limits_in_force(perimeter).items()
    )
    optional = [
        ("Limits", ", ".join(limits)),
        ("May not run", ", ".join(perimeter.deny_exec)),
        ("Devices", ", ".join(rule.path for rule in perimeter.devices)),
        ("Terminal", ", ".join(perimeter.terminal)),
        ("Undo", "off" if perimeter.changes.checkpoint is False else ""),
        ("Not recorded", ", ".join(perimeter.changes.exclude)),
        *((name, str(value)) for name, value in perimeter.plain.items()),
        *(("Warning", warning) for warning in (() if perimeter.ceiling else perimeter.warnings)),
    ]
    printing.table(
        [
            ("Workspace", perimeter.workspace),
            ("Presets", ", ".join(perimeter.presets)),
            ("Sources", ", ".join(perimeter.sources) or "none"),
            ("Timeout", timeout),
            ("Display", perimeter.display),
            *(row for row in optional if row[1]),
            ("Variables", " ".join(sorted(perimeter.env))),
        ],
        indent="",
    )


def _show_ceiling(perimeter: Perimeter) -> None:
    if perimeter.ceiling:
        printing.line()
        printing.line(f"Ceiling ({perimeter.ceiling.file})")
        hosts = perimeter.network_ceiling.allow if perimeter.network_ceiling else ()
        printing.table(
            [
                *(("forbids", name) for name in perimeter.forbidden),
                *(("at most", rule.written) for rule in hosts),
                *(("cut", warning) for warning in perimeter.warnings),
            ]
        )


def _show_files(perimeter: Perimeter, disk: Disk) -> None:
    rules = list(perimeter.rules)
    rows = [
        (r.level, perimeter.short(r.path), r.name, r.source, printing.note_if_missing(r.path, disk))
        for r in rules
        if not r.is_built_in or disk.entry(r.path).exists
    ]
    unlisted = len(rules) - len(rows)
    rows += dict.fromkeys(
        ("deny", glob.written, "files.globs", glob.source, "") for glob in perimeter.globs
    )
    printing.line()
    printing.line("Files (the deepest rule wins)")
    printing.table(rows)
    printing.line(
        f"  and {unlisted} built-in protections for paths that do not exist; --json lists them"
    )
