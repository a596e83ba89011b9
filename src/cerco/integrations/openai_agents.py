"""A sandbox client for the OpenAI Agents SDK: a disposable sandbox for each session."""

import asyncio
import io
import os
import shlex
import subprocess
import uuid
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import cerco
from cerco.extras import require_extra
from cerco.integrations._results import refusals, stderr_of

require_extra("openai-agents", __name__)

from agents.sandbox import errors
from agents.sandbox.manifest import Manifest
from agents.sandbox.session import SandboxSession, SandboxSessionState, pty_types, tar_workspace
from agents.sandbox.session.base_sandbox_session import BaseSandboxSession
from agents.sandbox.session.pty_output import collect_pty_output
from agents.sandbox.session.sandbox_client import BaseSandboxClient, BaseSandboxClientOptions
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User

__all__ = ["CercoSandboxClient", "CercoSandboxClientOptions"]

_CHUNK = 1 << 16
_MOST_CHUNKS = 1024  # that wait for the model to read them; older ones are dropped
_LARGEST_SNAPSHOT = 2 << 30
_LINGER_SECONDS = 0.1  # for output, once the command itself has ended
_FIRST_YIELD_SECONDS, _LATER_YIELD_SECONDS = 10, 0.25


class CercoSandboxClientOptions(BaseSandboxClientOptions):
    type: Literal["cerco"] = "cerco"
    exposed_ports: tuple[int, ...] = ()


class CercoSessionState(SandboxSessionState):
    """It holds no policy and no path of the host's, so whoever stores it cannot widen those."""

    type: Literal["cerco"] = "cerco"


class _Running:
    """A command that may outlast the tool call that started it."""

    def __init__(self, process: cerco.AsyncProcess) -> None:
        self.process = process
        self._chunks: deque[bytes] = deque(maxlen=_MOST_CHUNKS)
        self._lock, self._news = asyncio.Lock(), asyncio.Event()
        self.ended = asyncio.create_task(self._follow())
        self.ended.add_done_callback(lambda _: self._news.set())

    async def _follow(self) -> int:
        reading = asyncio.create_task(self._read())
        status = await self.process.wait()
        await asyncio.wait([reading], timeout=_LINGER_SECONDS)
        self._reading = reading  # what the command left running must still be read
        self._chunks.append(refusals(status, self.process.denials).encode())
        if self.process.stdin:
            self.process.stdin.close()
        return status

    async def _read(self) -> None:
        while self.process.stdout and (chunk := await self.process.stdout.read(_CHUNK)):
            self._chunks.append(chunk)
            self._news.set()

    async def output(self, milliseconds: int, tokens: int | None) -> tuple[bytes, int | None, bool]:
        return await collect_pty_output(
            output_chunks=self._chunks,
            output_lock=self._lock,
            output_notify=self._news,
            is_done=self.ended.done,
            yield_time_ms=milliseconds,
            max_output_tokens=tokens,
        )


class CercoSession(BaseSandboxSession):
    def __init__(self, state: SandboxSessionState, make: Callable[[], cerco.AsyncSandbox]) -> None:
        manifest = state.manifest
        if manifest.users or manifest.groups or manifest.mount_targets():
            raise cerco.UsageError(
                "this sandbox has one user and no mounts. Remove them from the manifest."
            )
        if any(each.host_path or each.read_only for each in manifest.extra_path_grants):
            raise cerco.UsageError(
                "Cerco takes read-only paths and the host's from its policy. Move them from the "
                "manifest's extra_path_grants to files.read."
            )
        self.state, self._make, self._box = state, make, make()
        self._is_running = False
        self._commands: dict[int, _Running] = {}

    async def _ensure_backend_started(self) -> None:
        await self._box.files.mkdir(self.state.manifest.root)
        self._is_running = True

    async def _shutdown_backend(self) -> None:
        self._is_running = False
        ended, self._box = self._box, self._make()
        await ended.close()

    async def running(self) -> bool:
        return self._is_running

    def _prepare_exec_command(
        self, *command: str | Path, shell: bool | list[str], user: str | User | None
    ) -> list[str]:
        _check_user(user)
        # A login shell would set PATH anew, and lose the image's or the host's toolchains.
        shell = ["sh", "-c"] if shell is True else shell
        return super()._prepare_exec_command(*command, shell=shell, user=None)

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None
    ) -> ExecResult:
        manifest = self.state.manifest
        env = await manifest.environment.resolve()
        try:
            result = await self._box.run(command, cwd=manifest.root, env=env, timeout=timeout)
        except cerco.SandboxError as error:
            raise errors.ExecTransportError(command=command, cause=error) from error
        if result.limit_hit == "timeout":
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout)
        stderr = stderr_of(result).encode()
        return ExecResult(stdout=result.stdout, stderr=stderr, exit_code=result.returncode)

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> pty_types.PtyExecUpdate:
        argv = self._prepare_exec_command(*command, shell=shell, user=user)
        if len(self._commands) >= pty_types.PTY_PROCESSES_MAX:
            self._commands.pop(next(iter(self._commands))).process.kill()
        process = await self._box.popen(
            argv,
            cwd=self.state.manifest.root,
            env=await self.state.manifest.environment.resolve(),
            tty=tty,
            stdin=subprocess.PIPE if tty else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        number = pty_types.allocate_pty_process_id(set(self._commands))
        self._commands[number] = command_run = _Running(process)
        seconds = _FIRST_YIELD_SECONDS if yield_time_s is None else yield_time_s
        milliseconds = pty_types.clamp_pty_yield_time_ms(int(seconds * 1000))
        return await self._update(number, command_run, milliseconds, max_output_tokens)

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> pty_types.PtyExecUpdate:
        command = self._resolve_pty_session_entry(
            pty_processes=self._commands, session_id=session_id
        )
        if chars:
            if command.process.stdin is None:
                # The SDK knows this case by these words.
                raise RuntimeError("stdin is not available for this process")
            command.process.stdin.write(chars.encode())
        seconds = _LATER_YIELD_SECONDS if yield_time_s is None else yield_time_s
        milliseconds = pty_types.resolve_pty_write_yield_time_ms(
            yield_time_ms=int(seconds * 1000), input_empty=not chars
        )
        return await self._update(session_id, command, milliseconds, max_output_tokens)

    async def _update(
        self, number: int, command: _Running, milliseconds: int, tokens: int | None
    ) -> pty_types.PtyExecUpdate:
        output, count, has_ended = await command.output(milliseconds, tokens)
        if not has_ended:
            return pty_types.PtyExecUpdate(number, output, None, count)
        self._commands.pop(number, None)
        return pty_types.PtyExecUpdate(None, output, command.ended.result(), count)

    async def pty_terminate_all(self) -> None:
        while self._commands:
            command = self._commands.popitem()[1]
            command.process.kill()
            await command.ended

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        return ExposedPortEndpoint(host="127.0.0.1", port=await self._box.publish(port), tls=False)

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        _check_user(user)
        try:
            return io.BytesIO(await self._box.files.read(await self._validate_path_access(path)))
        except FileNotFoundError as error:
            raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except OSError as error:
            raise errors.WorkspaceArchiveReadError(path=path, cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        _check_user(user)
        stream = coerce_write_payload(path=path, data=data).stream
        place = await self._validate_path_access(path, for_write=True)
        try:
            await self._box.files.write(place, iter(lambda: stream.read(_CHUNK), b""))
        except OSError as error:
            raise errors.WorkspaceArchiveWriteError(path=path, cause=error) from error

    async def persist_workspace(self) -> io.IOBase:
        root = self.state.manifest.root
        left_out = " ".join(tar_workspace.workspace_tar_exclude_args(self))
        line = f"tar -cf - --hard-dereference {left_out} -C {shlex.quote(root)} ."
        result = await self._box.run(line, shell=True, max_output=_LARGEST_SNAPSHOT)
        if result.returncode > 1 or result.truncated:  # 1 says that a file was being written
            reason = "it holds more than 2 GiB" if result.truncated else stderr_of(result)
            raise errors.WorkspaceArchiveReadError(path=Path(root), context={"reason": reason})
        return io.BytesIO(result.stdout)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        """It is unpacked inside, so whatever it holds can reach nothing of the host's."""
        root = self.state.manifest.root
        result = await self._box.run(["tar", "-xof", "-", "-C", root], input=data.read())
        if result.returncode:
            context = {"reason": stderr_of(result)}
            raise errors.WorkspaceArchiveWriteError(path=Path(root), context=context)


class CercoSandboxClient(BaseSandboxClient[CercoSandboxClientOptions | None]):
    """Its arguments are those of `cerco.Sandbox`. The workspace is at the manifest's root."""

    backend_id = "cerco"
    supports_default_options = True

    def __init__(
        self,
        policy: cerco.Policy | str | os.PathLike[str] | None = None,
        *,
        workspace: str | os.PathLike[str] | None = None,
        image: str | os.PathLike[str] | None = None,
        user: Literal["root"] | None = None,
    ) -> None:
        self._sandbox_at: Callable[[str], cerco.AsyncSandbox] = lambda root: cerco.AsyncSandbox(
            policy, workspace=workspace, disposable=True, mount_at=root, image=image, user=user
        )

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: CercoSandboxClientOptions | None = None,
    ) -> SandboxSession:
        identifier = uuid.uuid4()
        state = CercoSessionState(
            session_id=identifier,
            manifest=self._validate_manifest_for_create(manifest or Manifest()),
            snapshot=resolve_snapshot(snapshot, str(identifier)),
            exposed_ports=options.exposed_ports if options else (),
        )
        return await self.resume(state)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """Resumes in a new sandbox, whose workspace the SDK fills from the snapshot."""
        state.assert_path_grants_rebound()
        session = CercoSession(state, lambda: self._sandbox_at(state.manifest.root))
        return self._wrap_session(session)

    async def delete(self, session: SandboxSession) -> SandboxSession:
        await session.shutdown()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, CercoSessionState)


def _check_user(user: str | User | None) -> None:
    if user is not None:
        raise cerco.UsageError("this sandbox has one user. Leave the agent's run_as out.")
