"""From inside a sandbox, ask a person for more access, and wait for the answer.

The exit status is 0 if it is approved or already allowed, and 1 if not. Silence means no."""

import argparse
import errno
import os
import select
import sys
import time

from cerco.cli.parser import Parser, duration_of
from cerco.core.host import fs, waiting
from cerco.core.host.files import Descriptor, read_small
from cerco.core.host.paths import parent_of
from cerco.core.host.text import printable, say
from cerco.core.policy.loader.workspace import absolute
from cerco.errors import UsageError
from cerco.requests import wire
from cerco.requests.grant import OPERATIONS
from cerco.requests.wire import Reply, RequestMessage

_RECEIPT_SECONDS = 15
_POLL_MILLISECONDS = 25
_UNHEARD = Reply(
    "no",
    "Cerco is not answering outside this sandbox, so nothing was granted. "
    "Tell the user what you need.",
)


def configure(parser: Parser) -> None:
    parser.usage = "cerco request read|write|connect TARGET --why TEXT [--wait DURATION]"
    parser.add_argument("operation", choices=OPERATIONS, help="the kind of access")
    parser.add_argument("target", help="a path, HOST[:PORT], a URL or a socket's path")
    parser.add_argument("--why", metavar="TEXT", required=True, help="what you need it for")
    parser.add_argument(
        "--wait", metavar="2m", default="2m", help="how long to wait for the answer; may be 0"
    )


def execute(arguments: argparse.Namespace) -> int:
    folder = os.environ.get(wire.FOLDER_VARIABLE)
    if not folder:
        raise UsageError(
            f"`cerco request` works only inside a sandbox, which sets {wire.FOLDER_VARIABLE}. "
            "Out here, change the policy or pass a flag to `cerco run`."
        )
    message = _message(arguments)
    seconds = 0 if arguments.wait in ("0", "0s") else duration_of("--wait", arguments.wait)
    reply = exchange(absolute(folder), message.token, wire.encode(message), seconds or 0)
    words = reply.words
    if reply.answer == "waiting":
        words = (
            f"no answer yet to request {reply.id}, so the access is still denied. The request "
            f"stays open: tell the user, who can answer in `cerco watch`, or run "
            f"`cerco approve {reply.id}`, outside the sandbox. Meanwhile carry on without it."
        )
    os.write(1, printable(words).encode("utf-8", "backslashreplace") + b"\n")
    return 0 if reply.answer == "yes" else 1


def _message(arguments: argparse.Namespace) -> RequestMessage:
    target, why = arguments.target, arguments.why.strip()[: wire.LONGEST_WHY]
    if not target:
        raise UsageError("the target is empty. Name a path or a host.")
    if not why:
        raise UsageError("--why is empty. Say what you need the access for: a person reads it.")
    if arguments.operation != "connect" or target.startswith(("/", ".", "~")):
        is_home = target == "~" or target.startswith(("~/", "~" + os.sep))
        target = absolute(os.path.expanduser(target) if is_home else target)
    message = RequestMessage(os.urandom(16).hex(), arguments.operation, target, why)
    while len(wire.encode(message)) > wire.LONGEST_LINE:
        if len(message.why) < 20:
            raise UsageError("the target is too long for a request. Name a folder above it.")
        message = message._replace(why=message.why[:-10])
    return message


def exchange(folder: str, token: str, line: bytes, seconds: float) -> Reply:
    """Send a line to the host, and wait this long for an answer that is more than a receipt."""
    try:
        fifo = fs.open(f"{folder}/{wire.FIFO}", os.O_WRONLY | os.O_APPEND | fs.O_NONBLOCK)
    except OSError as error:
        if error.errno in (errno.ENXIO, errno.ENOENT):
            return _UNHEARD
        raise
    with Descriptor(fifo):
        path = f"{folder}/{wire.reply_name(token)}"
        deadline = time.monotonic() + _RECEIPT_SECONDS
        if not _send(fifo, line, deadline):
            return _UNHEARD
        receipt = _await(fifo, path, None, deadline) or _UNHEARD
        if receipt.answer != "waiting" or not seconds:
            return receipt
        say(receipt.words)
        return _await(fifo, path, receipt, time.monotonic() + seconds) or receipt


def _send(fifo: int, line: bytes, deadline: float) -> bool:
    while time.monotonic() < deadline:
        try:
            return os.write(fifo, line) == len(line)
        except BlockingIOError:
            select.select([], [fifo], [], 1)
        except BrokenPipeError:
            break
    return False


def _has_host_gone(fifo: int, folder: str) -> bool:
    """Unless the host has gone, this waits for a moment, which paces the caller's loop."""
    if sys.platform == "win32":
        from cerco.core.host.locks import is_held

        time.sleep(_POLL_MILLISECONDS / 1000)
        return not is_held(f"{folder}/{wire.FIFO}")
    # On Linux, a FIFO reports an error to its writers once it has no reader.
    poll = waiting.poll()
    poll.register(fifo, 0)
    return bool(poll.poll(_POLL_MILLISECONDS))


def _await(fifo: int, path: str, known: Reply | None, deadline: float) -> Reply | None:
    """The next reply, or None if the time runs out."""
    while True:
        has_gone = _has_host_gone(fifo, parent_of(path))
        try:
            if (reply := wire.decode_reply(read_small(path, 1 << 16))) != known:
                return reply
        except FileNotFoundError:
            pass
        if has_gone:
            return _UNHEARD
        if time.monotonic() >= deadline:
            return None
