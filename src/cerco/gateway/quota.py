"""Finds the sessions whose files take more disk than `limits.session_size`.

`du` does the walking, because it follows no link, copes with any depth, and leaves the interpreter
free for calls. It runs now and then, so a session can overshoot.

A session can close a folder to its owner with `chmod`. So `du` runs in a user namespace, where it
has the capability to read all of this account's files. Some machines give it none. There a closed
folder goes uncounted and the log says so, since ending its session could cost honest work. If `du`
fails on a session's files in any other way, and goes on failing, that session is ended.
"""

import asyncio
import contextlib
import glob
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cerco.core.host import fs
from cerco.core.host.files import BY_DESCRIPTOR, split_descriptor
from cerco.core.host.folders import PRIVATE
from cerco.core.host.runtime import SYSTEM_FOLDERS
from cerco.core.posix.home_lock import closed_part

_MAY_READ_ALL = (
    *("--unshare-user", "--cap-add", "CAP_DAC_READ_SEARCH"),
    *("--die-with-parent", "--ro-bind", "/", "/", "--chdir", "/", "--"),
)
_PATIENCE = 60  # seconds for one run of `du`
_MOST_FAILURES = 3  # in a row, so that a passing fault ends no session
_LARGEST_OUTPUT = 16 << 20  # which is more than the arguments of any program
_SIZE = re.compile(rb"([0-9]+)\t")

log = logging.getLogger(__name__)


class _Measure(NamedTuple):
    sizes: dict[str, int]  # in bytes, by path
    problem: str  # why the sizes may be too low, or else empty
    has_closed_folder: bool = False


class DiskMeter:
    """Measures sessions, and remembers which of them could not be measured."""

    def __init__(self) -> None:
        self._failures: dict[str, int] = {}
        self._has_warned = False

    async def sessions_to_end(
        self, folders: Mapping[str, Sequence[str]], limit: int
    ) -> dict[str, str]:
        """Takes each session's folders, and gives the reason for each session that must end."""
        failures, reasons = {}, {}
        for session, measure in (await _measure_each(folders)).items():
            if measure.has_closed_folder and not self._has_warned:
                self._has_warned = True
                log.warning("limits.session_size is weaker here: closed folders cannot be measured")
            if sum(measure.sizes.get(path, 0) for path in folders[session]) > limit:
                reasons[session] = f"its files took more than {limit} bytes (limits.session_size)."
            elif measure.problem:
                failures[session] = self._failures.get(session, 0) + 1
                if failures[session] >= _MOST_FAILURES:
                    log.warning("the session %s cannot be measured: %s", session, measure.problem)
                    reasons[session] = "its files could not be measured (limits.session_size)."
        self._failures = failures
        return reasons


def writable_parts(kept_folder: str, stack: contextlib.ExitStack) -> list[str]:
    """What commands can write in the folder that Cerco keeps for a running sandbox.

    This leaves out `private` and the overlays' work folders, which have mode 0 through no fault of
    the session's. Some of the paths work only until `stack` is closed.
    """
    parts = [path for path in _glob(kept_folder, "*") if path != f"{kept_folder}/{PRIVATE}"]
    for behind in closed_part(kept_folder, stack):
        parts += [path for path in _glob(behind, "*") if path != f"{behind}/stores"]
        parts += _glob(behind, "stores/*/*/upper")
    return parts


def _glob(folder: str, pattern: str) -> list[str]:
    return glob.glob(f"{glob.escape(folder)}/{pattern}")


async def _measure_each(folders: Mapping[str, Sequence[str]]) -> dict[str, _Measure]:
    if not folders:
        return {}
    du = await _du_command()
    together = await _measure(du, [path for paths in folders.values() for path in paths])
    if not together.problem:
        return dict.fromkeys(folders, together)
    # One session's problem must neither hide the others' sizes nor be blamed on them.
    measures = {session: await _measure(du, paths) for session, paths in folders.items()}
    # Nor is it a session's problem if the gateway cannot run `du` at all, as under a heavy load.
    if problem := (await _measure(du, [])).problem:
        raise OSError(f"no session's size can be measured: {problem}")
    return measures


async def _du_command() -> list[str]:
    """Puts bubblewrap before `du` if that works here. Root needs no namespace."""
    du = _program("du")
    in_namespace = [os.environ.get("CERCO_BWRAP") or _program("bwrap"), *_MAY_READ_ALL, du]
    if fs.geteuid() == 0 or (await _measure(in_namespace, [])).problem:
        return [du]
    return in_namespace


def _program(name: str) -> str:
    return shutil.which(name, path=":".join(SYSTEM_FOLDERS)) or f"/usr/bin/{name}"


async def _measure(du: Sequence[str], paths: Sequence[str]) -> _Measure:
    # `du` can give up halfway, so the size of a last path is the proof that it did not.
    paths = [*paths, os.devnull]
    descriptors = {split_descriptor(path)[0] for path in paths if path.startswith(BY_DESCRIPTOR)}
    try:
        output, complaint, has_closed_folder = await _run([*du, "-sk", "--", *paths], descriptors)
    except (OSError, ValueError) as error:  # a timeout and an endless line are among these
        return _Measure({}, repr(error))
    sizes = _sizes_in(output, paths)
    problem = complaint or ("" if os.devnull in sizes else "du did not finish")
    return _Measure(sizes, problem, has_closed_folder)


async def _run(argv: Sequence[str], descriptors: set[int]) -> tuple[bytes, str, bool]:
    """Gives the output, the last complaint that matters, and whether a folder was closed."""
    process = await asyncio.create_subprocess_exec(
        *argv,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={},  # so that complaints are in English
        pass_fds=descriptors,
        limit=_LARGEST_OUTPUT,
    )
    assert process.stdout and process.stderr
    complaint, has_closed_folder = b"", False
    try:
        async with asyncio.timeout(_PATIENCE):
            async for line in process.stderr:
                if line.endswith(b": Permission denied\n"):
                    has_closed_folder = True
                elif not line.endswith(b": No such file or directory\n"):
                    complaint = line
            output, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.communicate()
    return output, complaint[-300:].decode(errors="replace"), has_closed_folder


def _sizes_in(output: bytes, paths: Sequence[str]) -> dict[str, int]:
    """The lines follow the order of the paths, but a path that is missing has none.

    A path may hold a newline or a tab, so the output cannot simply be split.
    """
    sizes, position = {}, 0
    for path in paths:
        name = os.fsencode(path) + b"\n"
        size = _SIZE.match(output, position)
        if size and output.startswith(name, size.end()):
            sizes[path] = int(size[1]) << 10
            position = size.end() + len(name)
    return sizes
