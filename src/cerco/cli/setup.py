"""Prepare what a backend needs. Running it again repairs it.

linux: show the commands that give this machine the bubblewrap backend, run them as root if you
agree, and prove the result. The exit status is 1 if they were not run.

windows: make the dedicated account that runs commands, and its firewall filters. Run it once, in
a terminal opened with "Run as administrator".

microvm: prepare the guest's kernel and initramfs, from the host's own kernel or from an unpacked
kernel package. It installs nothing, and needs no privileges."""

import argparse
import sys

from cerco.cli import printing
from cerco.cli.parser import Parser
from cerco.errors import UsageError


def configure(parser: Parser) -> None:
    parser.add_argument(
        "target",
        nargs="?",
        choices=["linux", "windows", "microvm"],
        help="what to set up; by default, this system",
    )
    parser.add_argument(
        "--remove",
        action="store_true",
        help="undo it; on Windows, also every change that any run has made to an ACL",
    )
    parser.add_argument("--yes", action="store_true", help="for linux: run them without asking")
    parser.add_argument(
        "--kernel", metavar="DIR", help="for microvm: a folder with an unpacked kernel package"
    )
    parser.add_argument(
        "--accept-weaker",
        metavar="RULE,...",
        action="append",
        default=[],
        help="for windows: accept these gaps for every run: network.dns, files.shared; or none",
    )


def execute(arguments: argparse.Namespace) -> int:
    if arguments.kernel is not None and (arguments.target != "microvm" or arguments.remove):
        raise UsageError("--kernel goes only with `cerco setup microvm`, and not with --remove.")
    own = {"linux": "linux", "win32": "windows"}.get(sys.platform)
    target = arguments.target or own
    if arguments.yes and target != "linux":
        raise UsageError("--yes goes only with `cerco setup` on Linux. Leave it out.")
    if target == "microvm":
        from cerco.cli import setup_microvm

        return setup_microvm.execute(arguments)
    if own is None:
        raise UsageError("this system needs no set-up. Run `cerco doctor` to check it.")
    if target != own:
        raise UsageError(
            f"`cerco setup {target}` is for {str(target).title()}. Here, run `cerco setup`."
        )
    if sys.platform == "win32":
        from cerco.backends.windows import setup

        if not arguments.remove:
            setup.set_up(printing.line, arguments.accept_weaker)
        elif arguments.accept_weaker:
            raise UsageError("--remove takes every acceptance back. Leave out --accept-weaker.")
        else:
            setup.remove(printing.line)
        return 0
    from cerco.cli import setup_linux

    return setup_linux.execute(arguments)
