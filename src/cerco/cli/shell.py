"""Open your shell inside the perimeter. Leave it with `exit`."""

import argparse
import os

from cerco.cli.run import add_run_flags, run_command
from cerco.host.text import say


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "cerco shell [OPTIONS]"
    add_run_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    if os.isatty(0) and os.isatty(2):
        say("starting a confined shell, in which $CERCO_SANDBOX is set; `exit` leaves it")
    variable, usual = ("COMSPEC", "cmd.exe") if os.name == "nt" else ("SHELL", "/bin/sh")
    return run_command([os.environ.get(variable) or usual], arguments)
