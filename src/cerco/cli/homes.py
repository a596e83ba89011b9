"""List the private homes that Cerco keeps, one for each workspace, with their sizes.

A home holds what tools have kept there, what they added to their stores, and the workspace's
cache. It is freed by itself once its workspace is gone."""

import argparse
import contextlib
import os
import sys

from cerco.cli import printing
from cerco.cli.parser import Parser
from cerco.core.host import homes
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.paths import abbreviate
from cerco.core.host.text import printable, say
from cerco.core.policy.limits import shown_size
from cerco.core.policy.loader.workspace import absolute
from cerco.core.posix import home_lock
from cerco.errors import UsageError


def configure(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--remove", metavar="WORKSPACE", help="free this workspace's home now")


def execute(arguments: argparse.Namespace) -> int:
    host = Host.current()
    if arguments.remove is not None:
        _remove(host, Disk().resolve(absolute(arguments.remove)).path)
        return 0
    homes.free_abandoned(host)
    sizes = {home: _size_of(home.folder) for home in homes.kept_homes(host)}
    found = sorted(sizes, key=lambda home: (-sizes[home], home.workspace))
    if arguments.json:
        printing.as_json(
            [{"workspace": h.workspace, "folder": h.folder, "size": sizes[h]} for h in found]
        )
    elif found:
        rows = [
            (shown_size(sizes[home]), abbreviate(home.workspace, "\0", host.folders.home))
            for home in found
        ]
        printing.table([("SIZE", "WORKSPACE"), *rows], indent="")
    else:
        say("there is no private home yet. A workspace gets one at its first run.")
    return 0


def _remove(host: Host, workspace: str) -> None:
    home = next((each for each in homes.kept_homes(host) if each.workspace == workspace), None)
    if home is None:
        raise UsageError(f"{printable(workspace)} has no private home. `cerco homes` lists them.")
    if not homes.free(home):
        raise UsageError(f"a sandbox is running in {printable(workspace)}. End it first.")
    printing.line(f"Removed the private home of {workspace}.")


def _size_of(kept_folder: str) -> int:
    if sys.platform != "win32":
        home_lock.secure(kept_folder)  # a run may have been killed before it had a journal
    with contextlib.ExitStack() as stack:
        return _size([kept_folder, *home_lock.closed_part(kept_folder, stack)])


def _size(pending: list[str]) -> int:
    """What these folders take on the disk. A file with several names counts once."""
    blocks: dict[int, int] = {}
    while pending:
        with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                blocks[status.st_ino] = getattr(status, "st_blocks", 0)
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
    return 512 * sum(blocks.values())
