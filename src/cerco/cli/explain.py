"""Say whether the policy allows an access, and by which rule.

`cerco explain env` with no name lists the variables of yours that a command does not get.
The exit status is 0 if it is allowed, and 1 if it is denied."""

import argparse
import os
import re
import sys

from cerco.cli import printing
from cerco.cli.parser import Parser, add_policy_flags, path_meanings, perimeter_of
from cerco.core.host.paths import as_written, is_within
from cerco.core.host.text import native, shell_word
from cerco.core.policy.loader.access import explain, names_a_path, path_from
from cerco.core.policy.loader.workspace import current_folder
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import BUILT_IN, Decision
from cerco.errors import UsageError


def configure(parser: Parser) -> None:
    parser.usage = "cerco explain read|write|connect|exec|env TARGET [OPTIONS]"
    parser.add_argument(
        "operation", choices=("read", "write", "connect", "exec", "env"), help="the kind of access"
    )
    parser.add_argument(
        "target", nargs="?", help="a path, a program, HOST[:PORT], a URL or a variable's name"
    )
    parser.add_argument("--json", action="store_true", help="print the decision as JSON")
    add_policy_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    operation, target = arguments.operation, arguments.target
    if operation == "env":
        return _list_withheld(arguments) if target is None else _explain_variable(arguments)
    if target is None:
        raise UsageError(f"name what to {operation}, as in: cerco explain read ~/.ssh")
    perimeter, disk = perimeter_of(arguments)
    if target and names_a_path(operation, target):
        target = path_from(path_meanings(target, perimeter.workspace)[0], perimeter)
    # The suggested flag is typed in the current folder, which may lie deeper.
    if is_within(here := current_folder(), perimeter.workspace):
        perimeter = perimeter._replace(workspace=here)
    access, decision = explain(operation, target, perimeter, disk)
    return _show(access.operation, as_written(access.target), decision, arguments.json)


def _explain_variable(arguments: argparse.Namespace) -> int:
    name = native(arguments.target)
    if not re.fullmatch(r"[^\s=$*\0]+", name):
        # The text is not repeated, since `$TOKEN` would put a secret in it.
        raise UsageError("name one variable without a $, as in: cerco explain env GITHUB_TOKEN")
    name = name.upper() if sys.platform == "win32" else name
    is_set = name in os.environ
    os.environ.setdefault(name, "")  # to learn whether it would be passed
    decision = _decide_variable(perimeter_of(arguments)[0], name)
    if not is_set and decision.rule == "env":
        decision = decision._replace(reason=f"{decision.reason}; it is not set here")
    return _show("env", name, decision, arguments.json)


def _list_withheld(arguments: argparse.Namespace) -> int:
    perimeter = perimeter_of(arguments)[0]
    names = sorted(os.environ.keys() - {"_", "OLDPWD", "SHLVL"})  # each shell sets its own
    names = [name for name in names if not _decide_variable(perimeter, name).allowed]
    if arguments.json:
        printing.as_json({"withheld": names})
    else:
        printing.line(f"withheld: {' '.join(names) or 'nothing'}")
        printing.line("  to pass one in: --env NAME, or pass under [env]")
    return 0


def _decide_variable(perimeter: Perimeter, name: str) -> Decision:
    credentials = perimeter.network.credentials if perimeter.network else ()
    if hosts := [each.host.written for each in credentials if each.env == name]:
        reason = f"a placeholder stands in for it, and the proxy sends it to {', '.join(hosts)}"
        return Decision(False, "credentials", BUILT_IN, reason)
    if name in perimeter.set_variables and name in perimeter.env:
        return Decision(True, "env.set", BUILT_IN, "the policy gives it a value")
    if name in perimeter.env:
        return Decision(True, "env", BUILT_IN, "the policy or a preset lets it in")
    if name in (*perimeter.cache_variables, "TMPDIR", "PWD"):
        return Decision(True, "env", BUILT_IN, "the sandbox chooses its own value")
    fix = f"--env {shell_word(name)}"
    fix += ", if the ceiling allows it" if perimeter.ceiling else ""
    return Decision(False, "env", BUILT_IN, "a variable is withheld unless it is listed", fix)


def _show(operation: str, target: str, decision: Decision, as_json: bool) -> int:
    if as_json:
        printing.as_json({"operation": operation, "target": target, **decision._asdict()})
    else:
        printing.line(f"{'allowed' if decision.allowed else 'denied'}: {operation} {target}")
        printing.line(f"  rule: {decision.rule} ({decision.reason})")
        if decision.suggestion:
            printing.line(f"  to allow it: {decision.suggestion}")
    return 0 if decision.allowed else 1
