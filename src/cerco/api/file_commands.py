"""Commands that work on files from inside, so that one policy rules files and programs."""

import os
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from cerco.api import file_worker
from cerco.api.options import FILE_WORKER
from cerco.api.result import Result
from cerco.core.host import bytecode, runtime
from cerco.core.host.paths import system_path
from cerco.core.host.text import printable

HEADER_BYTES = 24  # the most that a read prints before the content
_WORKER = f"{runtime.PACKAGE_FOLDER}/api/file_worker.py"


class Failure(NamedTuple):
    number: int  # an errno, or 0 if it is not known
    words: str


def command(verb: str, path: str, *details: int | str) -> list[str]:
    """Returns the command that runs one of `file_worker`'s verbs."""
    return [FILE_WORKER, verb, path, *map(str, details)]


def reading(path: str, offset: int, count: int) -> list[str]:
    """A negative offset counts from the end."""
    return command("read", path, offset, count)


def writing(path: str, content: bytes) -> list[str]:
    """The content goes to the command's stdin."""
    return command("write", path, len(content))


def failure_of(result: Result[bytes]) -> Failure | None:
    return failure_from(result.returncode, result.stderr, result.limit_hit)


def failure_from(status: int, stderr: bytes, limit_hit: str | None) -> Failure | None:
    if status == 0:
        return None
    said = printable(stderr.decode(errors="replace").strip().rpartition("\n")[2][-200:])
    number, _, words = said.partition(" ")
    if status == file_worker.FAILED and number.isdecimal():
        return Failure(int(number), words)
    limit = limit_hit and f"the {limit_hit} limit was reached"
    return Failure(0, limit or said.rpartition(": ")[2] or f"it ended with status {status}")


def read_from(result: Result[bytes]) -> tuple[int, bytes]:
    """The file's size, and the bytes that were read."""
    size, _, data = result.stdout.partition(b"\n")
    return int(size) if size.isdigit() and len(size) < HEADER_BYTES else 0, data


def for_backend(argv: Sequence[bytes], backend: str) -> Sequence[bytes]:
    """What that backend must start in order to run one of these commands."""
    if backend == "wsl":
        return argv  # the guest has a session of its own, which does this
    if backend in ("bubblewrap", "landlock"):
        from cerco.core.linux.init.spawn import SCRIPT

        return [SCRIPT, _compiled_worker(), *argv[1:]]
    python = [system_path(runtime.interpreter()), "-I", "-S", "-Xutf8", system_path(_WORKER)]
    if library := runtime.interpreter_env().get("LD_LIBRARY_PATH"):
        python = ["/usr/bin/env", f"LD_LIBRARY_PATH={library}", *python]
    return [*map(os.fsencode, python), *argv[1:]]


@cache
def _compiled_worker() -> bytes:
    return bytecode.marshalled(_WORKER)
