"""`cerco policy import` and `export`: policies from and to other sandboxes."""

import argparse
import errno
import json
import sys
from typing import TYPE_CHECKING

from cerco.cli.parser import AddAction, add_policy_flags, add_workspace, perimeter_of
from cerco.core.host.disk import Disk
from cerco.core.host.files import read_small
from cerco.core.host.folders import Host
from cerco.core.host.text import printable, quoted, say
from cerco.core.policy.loader.policy_file import LARGEST_POLICY
from cerco.core.policy.loader.sources import gather_sources
from cerco.core.policy.loader.trust import TrustStore
from cerco.core.policy.loader.workspace import absolute, resolve_workspace
from cerco.errors import PolicyError, UsageError
from cerco.windows_host import winpaths

if TYPE_CHECKING:
    from cerco.interchange.findings import Findings

_LOSSY = "go on when a rule cannot be kept: list it, and grant less"
_UNREADABLE = {
    errno.ENOENT: "does not exist. Check the path.",
    errno.EFBIG: "is larger than 1 MiB, which no settings need.",
    errno.EINVAL: "is not a regular file. Name a JSON file, or - for standard input.",
}


def add_to(add_action: AddAction) -> None:
    parser = add_action("import", "print the policy for another sandbox's file")
    parser.add_argument("file", help="settings of MXC, srt or Claude Code; - for stdin")
    parser.add_argument(
        "--from", dest="format", choices=("mxc", "srt", "claude-code"), help="default: detected"
    )
    parser.add_argument("--lossy", action="store_true", help=_LOSSY)
    add_workspace(parser)
    parser.set_defaults(action=_import)
    parser = add_action("export", "print the rules in force in MXC's format")
    parser.add_argument("--to", required=True, choices=("mxc",), help="the format")
    parser.add_argument("--command", metavar="LINE", help="the command line that MXC is to run")
    parser.add_argument("--lossy", action="store_true", help=_LOSSY)
    add_policy_flags(parser)
    parser.set_defaults(action=_export)


def _import(arguments: argparse.Namespace) -> None:
    from cerco.interchange.importing import import_policy
    from cerco.interchange.places import ForeignPaths

    host, disk = Host.current(), Disk()
    label = "standard input" if arguments.file == "-" else printable(arguments.file)
    content = _read(arguments.file, label)
    places = ForeignPaths(_workspace(arguments.workspace, host, disk), host, disk)
    text, findings = import_policy(label, content, places, arguments.format)
    _deliver(text, findings, f"{label} has rules that Cerco cannot keep", arguments.lossy)


def _read(named: str, label: str) -> bytes:
    try:
        if named != "-":
            return read_small(absolute(named), LARGEST_POLICY)
        content = sys.stdin.buffer.read(LARGEST_POLICY + 1) if sys.stdin else b""
        if len(content) > LARGEST_POLICY:
            raise OSError(errno.EFBIG, "")
    except OSError as error:
        problem = _UNREADABLE.get(error.errno or 0, f"cannot be read ({error.strerror}).")
        raise PolicyError(f"{label} {problem}") from None
    return content


def _workspace(named: str, host: Host, disk: Disk) -> str:
    from cerco.interchange.places import is_windows_path

    if sys.platform != "win32" and is_windows_path(named):
        try:
            if winpaths.is_internal(path := winpaths.internal(named)):
                return path
        except ValueError as error:
            raise UsageError(f"cannot use the workspace {quoted(named)}: {error}.") from None
    return resolve_workspace(named, host, disk)


def _export(arguments: argparse.Namespace) -> None:
    from cerco.interchange.mxc.exporter import export_policy

    if arguments.command is not None and not arguments.command.strip():
        raise UsageError("--command is empty. Give the line that MXC is to run, or leave it out.")
    (perimeter, disk), host = perimeter_of(arguments), Host.current()
    trust = TrustStore(perimeter.workspace, host, disk)
    sources = gather_sources(perimeter.workspace, arguments.policy, host, disk, trust)
    written = [source.settings for source in sources]
    config, findings = export_policy(perimeter, written, arguments.command, host, disk)
    text = json.dumps(config, indent=2) + "\n"
    _deliver(text, findings, "the policy has rules that MXC cannot keep", arguments.lossy)


def _deliver(text: str, findings: "Findings", problem: str, lossy: bool) -> None:
    losses = "".join(f"\n  {line}" for line in findings.losses.lines())
    if losses and not lossy:
        raise PolicyError(f"{problem}:{losses}\nChange them, or accept this with --lossy.")
    if notes := findings.notes.lines(whole=False):
        say("notes:" + "".join(f"\n  {line}" for line in notes))
    if losses:
        say(f"not kept:{losses}")
    if sys.stdout:
        sys.stdout.buffer.write(text.encode())  # both formats are UTF-8 in every locale
