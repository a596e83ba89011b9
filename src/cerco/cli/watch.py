"""Show the running sandboxes live, with their refusals, changes and requests.

One key answers the request under the cursor: o approves it once, s for its sandbox, g for good,
and n rejects it. The arrows choose another, and q quits."""

import argparse
import contextlib
import os
from collections.abc import Iterator

from cerco.cli.parser import Parser
from cerco.cli.requests import outside_host
from cerco.core.host.files import Descriptor
from cerco.errors import UsageError


def configure(parser: Parser) -> None:
    parser.usage = "cerco watch"


def execute(arguments: argparse.Namespace) -> int:
    host = outside_host()
    if not (os.isatty(0) and os.isatty(1)) or os.environ.get("TERM") == "dumb":
        raise UsageError(
            "`cerco watch` needs a terminal. In a script, use `cerco requests --json`, "
            "`cerco approve` and `cerco log`."
        )
    from cerco.watch.view import WatchView

    view = WatchView(host)
    with _without_stderr(), contextlib.suppress(EOFError):  # the terminal has been closed
        view.run()
    return 0


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """A scan for changes draws its progress there, which would spoil the screen."""
    with Descriptor(os.dup(2)) as saved, Descriptor(os.open(os.devnull, os.O_WRONLY)) as null:
        os.dup2(null, 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
