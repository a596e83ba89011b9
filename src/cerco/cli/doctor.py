"""Prove what each backend enforces on this machine, and say how to fix what is missing.

The probes use canary files and servers of their own. The exit status is 0 if a backend works
and no probe contradicts what it claims, and 1 otherwise."""

import argparse
import platform
import sys
from collections.abc import Iterator

from cerco.backends.registry import EXPERIMENTAL, NAMES, native_to
from cerco.cli import printing
from cerco.cli.parser import Parser, add_workspace
from cerco.core.coverage import RULES
from cerco.doctor.checkup import BackendHealth, examine_backends, workspace_warnings
from cerco.version import __version__


def configure(parser: Parser) -> None:
    parser.add_argument("--all", action="store_true", help="list every rule of every backend")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument("--policy", metavar="FILE", help="judge writable paths by this policy")
    add_workspace(parser)


def execute(arguments: argparse.Namespace) -> int:
    warnings = workspace_warnings(arguments.workspace, arguments.policy)
    backends = list(examine_backends())
    # A backend that fails its proof is refused, and no weaker one is tried in its place.
    present = (each for each in backends if each.findings or each.is_broken)
    first = next((each for each in present if each.name in NAMES), None)
    chosen = first.name if first and first.will_run else None
    is_ok = chosen is not None and all(each.is_sound for each in backends)
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    if arguments.json:
        printing.as_json(
            {
                "version": 1,
                "cerco": __version__,
                "system": system,
                "ok": is_ok,
                "backend": chosen,
                "backends": {each.name: _as_data(each) for each in backends},
                "warnings": warnings,
            }
        )
        return 0 if is_ok else 1
    for line in _verdict(backends, first if chosen else None):
        printing.line(line)
    for warning in warnings:
        printing.line(f"Warning: {warning}")
    printing.line()
    printing.line(f"Cerco {__version__} on {system}")
    for each in backends:
        _show(each, _worth_showing(each, is_chosen=each is first, shows_all=arguments.all))
    printing.line()
    if arguments.all:
        elsewhere = [name for name in EXPERIMENTAL if name not in native_to(sys.platform)]
        printing.line(f"For other systems, and experimental: {', '.join(elsewhere)}.")
    else:
        printing.line("To see every rule and its probe: cerco doctor --all")
    return 0 if is_ok else 1


def _verdict(backends: list[BackendHealth], chosen: BackendHealth | None) -> Iterator[str]:
    for each in backends:
        if not each.is_sound:
            yield f"Do not rely on {each.name}: it FAILED the probe of {', '.join(each.failures)}."
    if chosen is None:
        if named := [each.name for each in backends if each.will_run]:
            yield f"`cerco run` works only with --backend {' or '.join(named)}; see below."
        else:
            yield "No backend works; nothing will run. The reasons and fixes are below."
        return
    if not chosen.is_sound:
        yield f"`cerco run` uses {chosen.name}."
        return
    yield f"Cerco works here. `cerco run` uses {chosen.name}."
    for better in backends[: backends.index(chosen)]:
        yield f"The stronger {better.name} backend is not available; see below."
    levels = [each.claimed.level for each in chosen.findings.values()]
    rest = f"{levels.count('partial')} in part"
    rest += f", {levels.count('none')} not at all" if "none" in levels else ""
    yield f"It enforces {levels.count('enforced')} of {len(levels)} rules in full, {rest}."


def _worth_showing(health: BackendHealth, *, is_chosen: bool, shows_all: bool) -> list[str]:
    """By default, what failed, and the gaps of the backend that is used."""
    return [
        name
        for name, each in health.findings.items()
        if shows_all or name in health.failures or (is_chosen and each.claimed.level != "enforced")
    ]


def _as_data(health: BackendHealth) -> dict[str, object]:
    return {
        "available": bool(health.findings),
        "experimental": health.is_experimental,
        "failed": health.failures,
        "detail": health.detail,
        "fix": health.fix,
        "coverage": {
            name: {**finding.claimed._asdict(), "probe": finding.seen}
            for name, finding in health.findings.items()
        },
        "needs": {
            name: {"probe": need.seen, "gap": need.known_gap, "error": need.complaint}
            for name, need in health.needs.items()
        },
    }


def _show(health: BackendHealth, rules: list[str]) -> None:
    printing.line()
    title = f"{health.name} (experimental)" if health.is_experimental else health.name
    printing.line(f"{title}: {'' if health.findings else 'not available: '}{health.detail}")
    for number, text in enumerate(health.fix.split("\n") if health.fix else ()):
        printing.line(f"    {text}" if number else f"  {text}")
    if rules:
        rows = [
            (
                name,
                "FAILED" if name in health.failures else each.claimed.level,
                each.seen,
                each.claimed.gap or RULES[name],
            )
            for name, each in health.findings.items()
            if name in rules
        ]
        printing.table([("rule", "coverage", "probe", ""), *rows])
        if not health.will_run:
            printing.line("  It has not passed its probes, so it refuses to run any command.")
    if health.needs:
        needs = [
            (name, need.seen, (need.known_gap if need.seen == "missing" else "") or need.complaint)
            for name, need in health.needs.items()
        ]
        printing.line()
        printing.table([("programs need", "probe", ""), *needs])
