"""From inside a sandbox, list what it has refused lately, and how to ask a person for it.

About a hidden path it says what the policy does, and never whether the host has such a file."""

import argparse
import os
import sys
from collections.abc import Sequence

from cerco.api.why import MOST_SHOWN, Question, encode
from cerco.cli.parser import Parser
from cerco.cli.request import exchange
from cerco.core.host import fs
from cerco.core.host.disk import real_path
from cerco.core.host.text import quoted
from cerco.core.policy.loader.workspace import absolute, checked_path
from cerco.errors import SandboxError, UsageError
from cerco.learn.complaints import complaints_in
from cerco.requests import wire
from cerco.requests.grant import Operation

_LAST_BYTES = 1 << 16


def configure(parser: Parser) -> None:
    parser.usage = "cerco why [--new] [--output FILE] [PATH...]"
    parser.add_argument(
        "paths", metavar="PATH", nargs="*", help="say what the policy allows there, instead"
    )
    parser.add_argument(
        "--new", action="store_true", help="only what it has not printed before; perhaps nothing"
    )
    parser.add_argument(
        "--output",
        metavar="FILE",
        help="also explain the paths in a failed command's output; - for stdin",
    )


def execute(arguments: argparse.Namespace) -> int:
    _shared_folder()
    if arguments.paths and (arguments.new or arguments.output):
        raise UsageError("pass either paths, or --new and --output.")
    if "" in arguments.paths:
        raise UsageError("a path is empty. Name a file or a folder.")
    output = _end_of(arguments.output) if arguments.output else ""
    if words := explanation(output, arguments.paths, only_new=arguments.new):
        sys.stdout.buffer.write(words.encode("utf-8", "backslashreplace") + b"\n")
    return 0


def explanation(
    output: str,
    paths: Sequence[str] = (),
    *,
    only_new: bool,
    missed: Sequence[tuple[Operation, str]] = (),
) -> str:
    """The host's answer, about a failed command's `output` or else about `paths`.

    `missed` are files that a tool did not find, and did not name in its output.
    """
    named = [_real(path) for path in paths]
    failed = _failed_paths(output[-_LAST_BYTES:])
    failed += [(operation, _real(name)) for operation, name in missed]
    question = Question(os.urandom(16).hex(), only_new, named, failed)
    while len(encode(question)) > wire.LONGEST_LINE or len(named) > MOST_SHOWN:
        if not failed:
            raise UsageError(f"that is too much to ask at once. Name at most {MOST_SHOWN} paths.")
        failed.pop()
    reply = exchange(_shared_folder(), question.token, encode(question), 0)
    if reply.answer != "yes":
        raise SandboxError("Cerco is not answering outside this sandbox. Tell the user.")
    return reply.words


def _shared_folder() -> str:
    folder = os.environ.get(wire.FOLDER_VARIABLE)
    if not folder:
        raise UsageError(
            f"`cerco why` works only inside a sandbox, which sets {wire.FOLDER_VARIABLE}. Out "
            "here, `cerco log` lists what was refused, and `cerco explain` asks the policy."
        )
    return absolute(folder)


def _end_of(name: str) -> str:
    kept = b""
    try:
        with open(0 if name == "-" else name, "rb") as file:
            while chunk := file.read(_LAST_BYTES):
                kept = (kept + chunk)[-_LAST_BYTES:]
    except OSError as error:
        raise UsageError(f"--output {quoted(name)}: {error.strerror}.") from None
    return kept.decode(errors="replace")


def _real(name: str) -> str:
    """Returns the absolute path, with links followed as far as they can be seen from inside."""
    return real_path(absolute(checked_path(os.path.expanduser(name))))


def _failed_paths(output: str) -> list[tuple[Operation, str]]:
    """The policy is asked about each, and those that it allows are left out."""
    found: dict[tuple[Operation, str], None] = {}
    for error, name in complaints_in(output):
        path = _real(name)
        if "/" not in name and not fs.path.lexists(path):
            continue  # an ordinary word
        if error == "unwritable":
            found["write", path] = None
        elif not _can_be_read(path):
            found["read", path] = None
    return list(found)


def _can_be_read(path: str) -> bool:
    """Opens the file, since `access` does not tell what Landlock would refuse."""
    try:
        os.close(fs.open(path, os.O_RDONLY | fs.O_NONBLOCK | fs.O_NOCTTY))
    except OSError:
        return False
    return True
