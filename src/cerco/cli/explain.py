"""Say whether the policy allows an access, and by which rule.

The exit status is 0 if it is allowed, and 1 if it is denied."""

import argparse
import os
from urllib.parse import urlsplit

from cerco.cli import printing
from cerco.cli.parser import add_policy_flags, inspect, meanings
from cerco.errors import UsageError
from cerco.host import fs
from cerco.host.disk import Disk
from cerco.host.paths import as_written, is_within, parent_of, program_files
from cerco.host.text import quoted
from cerco.policy.addresses import SCHEME_PORTS, split_port
from cerco.policy.decide import STREAMS, Access, Operation, decide
from cerco.policy.loader.workspace import current_folder, given
from cerco.policy.perimeter import Perimeter


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "cerco explain read|write|connect|exec TARGET [OPTIONS]"
    parser.add_argument(
        "operation", choices=("read", "write", "connect", "exec"), help="the kind of access"
    )
    parser.add_argument("target", help="a path, a program, HOST[:PORT] or a URL")
    parser.add_argument("--json", action="store_true", help="print the decision as JSON")
    add_policy_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    perimeter, disk = inspect(arguments)
    access = _access(arguments.operation, arguments.target, perimeter, disk)
    # The suggested flag is typed in the current folder, which may lie deeper.
    if is_within(here := current_folder(), perimeter.workspace):
        perimeter = perimeter._replace(workspace=here)
    try:
        decision = decide(perimeter, access)
    except ValueError as error:
        raise UsageError(f"cannot connect to {quoted(access.target)}: {error}.") from None
    if arguments.json:
        printing.as_json(
            {
                "operation": access.operation,
                "target": as_written(access.target),
                **decision._asdict(),
            }
        )
    else:
        verdict = "allowed" if decision.allowed else "denied"
        printing.line(f"{verdict}: {access.operation} {as_written(access.target)}")
        printing.line(f"  rule: {decision.rule} ({decision.reason})")
        if decision.suggestion:
            printing.line(f"  to allow it: {decision.suggestion}")
    return 0 if decision.allowed else 1


def _access(operation: Operation, target: str, perimeter: Perimeter, disk: Disk) -> Access:
    if not target:
        raise UsageError("the target is empty. Name a path, a program or a host.")
    if operation == "connect" and "://" in target:
        return Access(operation, _endpoint_of(target))
    if target in STREAMS or (operation == "connect" and not target.startswith(("/", ".", "~"))):
        return Access(operation, target)
    if operation == "exec" and "/" not in target and os.sep not in target:
        target = _find_program(target, perimeter)
    written = given(meanings(target, perimeter.workspace)[0])
    if written == "~" or written.startswith("~/"):
        written = perimeter.home + written[1:]
    path = disk.resolve(fs.path.join(perimeter.workspace, written)).path
    folder = parent_of(path)
    is_in_host_folder = perimeter.rules.at(folder) is None and disk.entry(folder).exists
    is_hosts = perimeter.rules.at(path) is None and (disk.entry(path).exists or is_in_host_folder)
    return Access(operation, path, is_hosts)


def _endpoint_of(url: str) -> str:
    try:
        parts = urlsplit(url)
        host, port = split_port(parts.netloc.rpartition("@")[2])
        return f"{host}:{port or SCHEME_PORTS[parts.scheme]}"
    except (ValueError, KeyError):
        raise UsageError("cannot tell the host and port of that URL. Write HOST:PORT.") from None


def _find_program(name: str, perimeter: Perimeter) -> str:
    for folder in perimeter.env["PATH"].split(os.pathsep):
        for file in program_files(name, perimeter.env):
            path = fs.path.join(perimeter.workspace, folder, file)
            if fs.path.isfile(path) and fs.access(path, os.X_OK):
                return path
    raise UsageError(f"there is no program {quoted(name)} on PATH. Give its path instead.")
