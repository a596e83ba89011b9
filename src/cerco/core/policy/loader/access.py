"""Turns a path, host or program, as somebody typed it, into the `Access` that `decide` takes."""

import os

from cerco.core.host import fs
from cerco.core.host.disk import Disk
from cerco.core.host.paths import parent_of, program_files
from cerco.core.host.text import quoted
from cerco.core.policy.addresses import split_url
from cerco.core.policy.decide import STREAMS, Access, Operation, decide
from cerco.core.policy.loader.workspace import checked_path
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import Decision
from cerco.errors import UsageError


def names_a_path(operation: Operation, target: str) -> bool:
    """A target may also be a host, a stream, or a program to look for on PATH."""
    if operation == "connect":
        return target.startswith(("/", ".", "~")) and "://" not in target
    is_program = operation == "exec" and "/" not in target and os.sep not in target
    return target not in STREAMS and not is_program


def path_from(written: str, perimeter: Perimeter) -> str:
    """The absolute path, with its links unresolved. A relative one starts at the workspace."""
    written = checked_path(written)
    if written == "~" or written.startswith("~/"):
        written = perimeter.home + written[1:]
    return fs.path.join(perimeter.workspace, written)


def is_on_host(path: str, perimeter: Perimeter, disk: Disk) -> bool:
    """In a folder that the sandbox has its own of, such as /tmp, a path may mean the host's."""
    if path == perimeter.home:
        return True
    folder = parent_of(path)
    is_in_host_folder = perimeter.rules.at(folder) is None and disk.entry(folder).exists
    return perimeter.rules.at(path) is None and (disk.entry(path).exists or is_in_host_folder)


def explain(
    operation: Operation, target: str, perimeter: Perimeter, disk: Disk
) -> tuple[Access, Decision]:
    if not target:
        raise UsageError("the target is empty. Name a path, a program or a host.")
    if operation == "exec" and target not in STREAMS and not names_a_path(operation, target):
        target = _find_program(target, perimeter)
    if names_a_path(operation, target):
        path = disk.resolve(path_from(target, perimeter)).path
        access = Access(operation, path, is_on_host(path, perimeter, disk))
    else:
        is_url = operation == "connect" and "://" in target
        access = Access(operation, _endpoint_of(target) if is_url else target)
    try:
        return access, decide(perimeter, access)
    except ValueError as error:
        raise UsageError(f"cannot connect to {quoted(access.target)}: {error}.") from None


def _endpoint_of(url: str) -> str:
    try:
        host, port = split_url(url)
    except ValueError:
        raise UsageError("cannot tell the host and port of that URL. Write HOST:PORT.") from None
    return f"{host}:{port}"


def _find_program(name: str, perimeter: Perimeter) -> str:
    for folder in perimeter.env["PATH"].split(os.pathsep):
        for file in program_files(name, perimeter.env):
            path = fs.path.join(perimeter.workspace, folder, file)
            if fs.path.isfile(path) and fs.access(path, os.X_OK):
                return path
    raise UsageError(f"there is no program {quoted(name)} on PATH. Give its path instead.")
