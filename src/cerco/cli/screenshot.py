"""Save a picture of a named sandbox's private desktop."""

import argparse
import os
import sys

from cerco.api.named import client, registry
from cerco.cli import printing
from cerco.cli.parser import Parser
from cerco.core.host.files import open_folder, replace_file
from cerco.core.host.text import printable
from cerco.errors import UsageError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


def configure(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME", help='a sandbox with display = "private"')
    parser.add_argument("file", metavar="FILE.png", help="where to save it; - for stdout")


def execute(arguments: argparse.Namespace) -> int:
    host, file = registry.outside_host(), arguments.file
    if file == "-" and os.isatty(1):
        raise UsageError("a picture cannot be shown on a terminal. Name a file, or use a pipe.")
    if file != "-" and not file.lower().endswith(".png"):
        raise UsageError(f"the picture is a PNG, so name a .png file instead of {printable(file)}.")
    _, (fd,) = client.answer(client.call(host, arguments.name, "screenshot"), arguments.name)
    picture = os.pread(fd, os.fstat(fd).st_size, 0)
    if file == "-":
        sys.stdout.buffer.write(picture)
        return 0
    folder, name = os.path.split(file)
    try:
        # The file may lie in the workspace, where the agent may have left a link of that name.
        with open_folder(os.path.realpath(folder)) as parent:
            replace_file(name, picture, dir_fd=parent, mode=0o644)
    except OSError as error:
        raise UsageError(
            f"cannot write {printable(file)} ({error.strerror}). Name a file in a folder that "
            "exists and that you can write."
        ) from None
    printing.line(f"saved {file}")
    return 0
