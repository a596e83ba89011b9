"""A workspace for Pydantic AI.

Its contract lets an environment outlive the run and the process that made it, and be reached again
by a reference. So each is a named sandbox, and its name is that reference.
"""

import asyncio
import contextlib
import json
import math
import os
import posixpath
import re
import subprocess
import sys
import tempfile
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import cerco
from cerco.extras import require_extra
from cerco.integrations._results import stderr_of, text_of

require_extra("pydantic-ai", __name__)

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

__all__ = ["CercoBackend", "CercoWorkspace"]

_PROVIDER = "cerco"
# A reference comes with a message history, which must not lead into the person's own sandboxes.
_NAME = re.compile(r"pydantic-ai-[0-9a-f]{32}")
_MOST_OUTPUT = 16 << 20


@dataclass
class CercoWorkspace(AbstractCapability[Any]):
    """Gives each conversation a disposable sandbox. The fields are those of `cerco.Sandbox`.

    One ends by `destroy`, or after `idle` without use.
    """

    policy: cerco.Policy | str | os.PathLike[str] | None = None
    _: KW_ONLY
    workspace: str | os.PathLike[str] | None = None
    mount_at: str = "/workspace"
    image: str | os.PathLike[str] | None = None
    user: Literal["root"] | None = None
    idle: str = "1h"

    def backend(self, ref: WorkspaceRef | None = None) -> "CercoBackend":
        return CercoBackend(self, ref)

    def get_workspace(
        self, ctx: RunContext[Any], *, ref: WorkspaceRef | None
    ) -> "CercoBackend | None":
        return self.backend(ref) if ref is None or ref.provider == _PROVIDER else None

    async def destroy(self, ref: WorkspaceRef) -> None:
        """Ending one that has gone is harmless."""
        await asyncio.to_thread(_command, "stop", _name_in(ref))


class CercoBackend:
    """Its first operation starts the sandbox, or reaches the one that `ref` names."""

    def __init__(self, settings: CercoWorkspace, ref: WorkspaceRef | None = None) -> None:
        self._settings, self._ref = settings, ref
        self._connecting: asyncio.Task[cerco.AsyncNamedSandbox] | None = None

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._ref

    async def working_dir(self) -> str:
        async with self._box() as box:
            return await box.files.realpath(".")

    async def run(
        self,
        command: str | Sequence[str],
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        return await self.run_in_directory(command, cwd=".", shell=shell, env=env, timeout=timeout)

    async def run_in_directory(
        self,
        command: str | Sequence[str],
        *,
        cwd: str,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("a command is a string with shell=True, and a list of words without.")
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError("timeout must be a number of seconds above zero, or None.")
        async with self._box() as box:
            result = await box.run(
                command, shell=shell, cwd=cwd, env=env, timeout=timeout, max_output=_MOST_OUTPUT
            )
            if result.returncode > 128:
                await box.files.exists(".")  # raises, if the signal was that of the sandbox's end
        stdout, stderr = text_of(result.stdout), stderr_of(result)
        if result.limit_hit == "timeout":
            raise WorkspaceTimeoutError("the command timed out.", stdout=stdout, stderr=stderr)
        if result.truncated:
            problem = "the command printed more than 16 MiB. Send its output to a file."
            raise WorkspaceOutputLimitError(
                problem, limit=_MOST_OUTPUT, stdout=stdout, stderr=stderr
            )
        return CommandResult(exit_code=result.returncode, stdout=stdout, stderr=stderr)

    async def read_bytes(self, path: str) -> bytes:
        async with self._box() as box:
            return await box.files.read(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        async with self._box() as box:
            await box.files.write(path, data)

    async def stat(self, path: str) -> FileEntry:
        async with self._box() as box:
            return _entry(path, await box.files.stat(path))

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        entries = []
        async with self._box() as box:
            for info in await box.files.list(path):
                inner = posixpath.join(path, info.name)
                with contextlib.suppress(OSError):  # a link may lead nowhere
                    info = await box.files.stat(inner) if info.kind == "link" else info
                entries.append(_entry(inner, info))
        return entries

    async def make_dir(self, path: str) -> None:
        async with self._box() as box:
            await box.files.mkdir(path)

    async def remove(self, path: str) -> None:
        async with self._box() as box:
            is_folder = (await box.files.stat(path, follow_symlinks=False)).is_dir
            real = (await box.files.realpath(path)).rstrip("/") if is_folder else None
            if real is not None and f"{await box.files.realpath('.')}/".startswith(f"{real}/"):
                raise ValueError(f"{path} is the working folder, or holds it. Remove its entries.")
            await box.files.remove(path, recursive=True)

    async def exists(self, path: str) -> bool:
        async with self._box() as box:
            return await box.files.exists(path)

    async def realpath(self, path: str) -> str:
        async with self._box() as box:
            return await box.files.realpath(path)

    async def move(self, src: str, dst: str) -> None:
        async with self._box() as box:
            await box.files.mkdir(posixpath.dirname(dst))
            await box.files.rename(src, dst)

    @contextlib.asynccontextmanager
    async def _box(self) -> AsyncIterator[cerco.AsyncNamedSandbox]:
        task = self._connecting
        if task is None or (task.done() and (task.cancelled() or task.exception())):
            task = self._connecting = asyncio.ensure_future(self._connect())
        try:
            # A caller that is cancelled must not leave a sandbox that has no reference.
            yield task.result() if task.done() else await asyncio.shield(task)
        except cerco.SandboxClosedError as error:
            raise WorkspaceUnavailableError(str(error)) from error

    async def _connect(self) -> cerco.AsyncNamedSandbox:
        if self._ref is None:
            name = await asyncio.to_thread(_start, self._settings)
            self._ref = WorkspaceRef(provider=_PROVIDER, id=name)
        return await cerco.connect_async(_name_in(self._ref))


def _entry(path: str, info: cerco.FileInfo) -> FileEntry:
    size = info.size if info.kind == "file" else None
    return FileEntry(name=posixpath.basename(path), path=path, is_dir=info.is_dir, size=size)


def _name_in(ref: WorkspaceRef) -> str:
    if ref.provider != _PROVIDER or not _NAME.fullmatch(ref.id):
        raise WorkspaceUnavailableError(f"{ref!r} names no sandbox that CercoWorkspace started.")
    return ref.id


def _start(settings: CercoWorkspace) -> str:
    name = f"pydantic-ai-{uuid.uuid4().hex}"
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        policy = settings.policy
        if isinstance(policy, cerco.Policy):
            json.dump(policy.to_dict(), file)
            file.flush()
            policy = file.name
        given = {
            "policy": policy,
            "workspace": settings.workspace,
            "mount-at": settings.mount_at,
            "image": settings.image,
            "user": settings.user,
            "idle": settings.idle,
        }
        flags = [f"--{flag}={os.fspath(each)}" for flag, each in given.items() if each is not None]
        flags += ["--empty"] if settings.workspace is None else []
        done = _command("start", name, "--disposable", *flags)
    if done.returncode:
        raise cerco.SandboxError(done.stderr.strip().removeprefix("cerco: "))
    return name


def _command(*arguments: str) -> subprocess.CompletedProcess[str]:
    argv = [sys.executable, "-P", "-m", "cerco", *arguments]
    return subprocess.run(
        argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
