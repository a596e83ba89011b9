"""Serve MCP on stdin and stdout, with tools to run commands, edit files and ask for access.

The tools share one warm sandbox, under the policy that these options set. An MCP client starts
this command. The exit status is 125 if the sandbox cannot start."""

import argparse
import os
import queue
import signal
import sys
import threading
from typing import TYPE_CHECKING

from cerco.api.options import Options
from cerco.api.status import Outcome
from cerco.cli.outcome import report_path, write_report
from cerco.cli.parser import Parser
from cerco.cli.run import add_run_flags, options_of
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.text import say
from cerco.core.policy.loader.workspace import resolve_workspace
from cerco.errors import UsageError
from cerco.extras import require_extra

if TYPE_CHECKING:
    from cerco.mcp.box import Box


def configure(parser: Parser) -> None:
    add_run_flags(parser, modes="enforce (default), or learn (also watch every read, slowly)")


def execute(arguments: argparse.Namespace) -> int:
    if sys.platform == "win32":
        raise UsageError("`cerco mcp` does not work on Windows. Run it in WSL.")
    require_extra("mcp", "`cerco mcp`")
    if sys.stdin is None or sys.stdout is None:
        raise UsageError("`cerco mcp` speaks over stdin and stdout, and one of them is closed.")
    options, report = _options_of(arguments), report_path(arguments.report)
    from cerco.mcp.box import Box

    box = Box(options)
    try:
        status = _serve(box)
    finally:
        for line in box.close():
            say(line)
    if report:
        write_report(report, Outcome(status, box.denials.take()), box.control.facts())
    return status


def _options_of(arguments: argparse.Namespace) -> Options:
    if arguments.mode == "permissive":
        raise UsageError(
            "`cerco mcp` has no permissive mode, which would let the model past the policy. "
            "By default it blocks, and tells the model what to ask you for."
        )
    if arguments.workspace == ".":
        try:
            resolve_workspace(".", Host.current(), Disk())
        except UsageError as error:
            raise UsageError(
                f"{error}\nAn MCP client chooses the folder that a server starts in. In its "
                'configuration, add "--workspace", "/path/to/project" to this server\'s arguments.'
            ) from None
    return options_of(arguments)


def _serve(box: "Box") -> int:
    """Serves on another thread, since a signal cannot interrupt the SDK's wait for stdin."""
    endings: queue.SimpleQueue[int | BaseException] = queue.SimpleQueue()

    def serve() -> None:
        try:
            import anyio

            from cerco.mcp import server

            try:
                anyio.run(server.serve, box)
            except* ConnectionError:
                pass  # the client has gone
            endings.put(0)
        except BaseException as error:
            endings.put(error)

    if sys.platform != "win32":
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda received, _: endings.put(128 + received))
    if os.isatty(0):
        say("waiting for an MCP client on stdin. Name this command in your client's configuration")
    threading.Thread(target=serve, name="cerco-mcp", daemon=True).start()
    if isinstance(ending := endings.get(), BaseException):
        raise ending
    return ending
