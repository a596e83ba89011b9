"""`AsyncSandbox`: the same sandbox, for asyncio."""

import asyncio
import contextlib
import inspect
import io
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, Unpack, overload

from cerco.api import call
from cerco.api.aio_files import AsyncFiles
from cerco.api.call import Arguments, CallOptions, RunOptions
from cerco.api.commands import Commands, checked
from cerco.api.exchange import MAX_OUTPUT
from cerco.api.execution import Execution
from cerco.api.files import Files
from cerco.api.process import BackgroundCommand
from cerco.api.result import Result
from cerco.api.sync import Path, Sandbox, SandboxOptions
from cerco.api.threads import in_thread
from cerco.core.coverage import Coverage
from cerco.errors import SandboxClosedError, SandboxError, UsageError

if TYPE_CHECKING:
    from cerco.api.aio_interpreter import AsyncInterpreter
    from cerco.api.interpreter import Interpreter
    from cerco.core.policy.model import Policy
    from cerco.requests.request import Callback, Request, Verdict
    from cerco.undo.handles import Changes, Checkpoint

    AsyncCallback = Callable[[Request], Verdict | Awaitable[Verdict]]

Value = TypeVar("Value")


class AsyncProcess(BackgroundCommand):
    """A running command, used like `asyncio.subprocess.Process`."""

    stdin: asyncio.StreamWriter | None = None
    stdout: asyncio.StreamReader | None = None
    stderr: asyncio.StreamReader | None = None
    #: Whether `communicate` cut a stream at its cap.
    truncated = False

    async def wait(self) -> int:
        return await asyncio.wrap_future(self._status)

    async def communicate(self, input: bytes | None = None) -> tuple[bytes | None, bytes | None]:
        if input is not None and self.stdin is None:
            raise UsageError("input needs stdin=PIPE.")
        if not isinstance(input, bytes | bytearray | memoryview | None):
            raise UsageError(f"input must be bytes, not {type(input).__name__}.")
        _, stdout, stderr, _ = await asyncio.gather(
            self._feed(input or b""),
            self._collect(self.stdout),
            self._collect(self.stderr),
            self.wait(),
        )
        return stdout, stderr

    async def _feed(self, data: bytes) -> None:
        if self.stdin:
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                self.stdin.write(data)
                await self.stdin.drain()
            self.stdin.close()

    async def _collect(self, stream: asyncio.StreamReader | None) -> bytes | None:
        if stream is None:
            return None
        kept = bytearray()
        while chunk := await stream.read(1 << 16):
            self.truncated |= len(kept) + len(chunk) > MAX_OUTPUT
            kept += chunk[: MAX_OUTPUT - len(kept)]
        return bytes(kept)


class AsyncCommands(ABC):
    """See `Commands`."""

    @property
    @abstractmethod
    def _started(self) -> Commands: ...

    @abstractmethod
    async def _start(self) -> Commands: ...

    @property
    def workspace(self) -> str:
        return self._started.workspace

    @property
    def run_id(self) -> str:
        return self._started.run_id

    @property
    def backend(self) -> str:
        return self._started.backend

    @property
    def coverage(self) -> Mapping[str, Coverage]:
        return self._started.coverage

    @property
    def files(self) -> AsyncFiles:
        async def files() -> Files:
            return (await self._start()).files

        return AsyncFiles(files)

    @overload
    async def run(
        self, args: Arguments, *, text: Literal[True], **options: Unpack[RunOptions]
    ) -> Result[str]: ...
    @overload
    async def run(
        self, args: Arguments, *, text: bool = False, **options: Unpack[RunOptions]
    ) -> Result[Any]: ...
    async def run(
        self, args: Arguments, *, text: bool = False, **options: Unpack[RunOptions]
    ) -> Result[Any]:
        """See `Sandbox.run`."""
        execution = Execution((await self._start())._session, args, text, options)
        return checked(await until_done(execution.finish, execution.cancel), options)

    async def popen(self, args: Arguments, **options: Unpack[CallOptions]) -> AsyncProcess:
        """See `Sandbox.popen`. The streams carry bytes."""
        call.check_known(options, CallOptions.__optional_keys__)
        streams = call.popen_streams(options)
        sandbox = await self._start()
        started = call.start(sandbox._session, args, options, streams, wants_pid=True)
        process = AsyncProcess(sandbox, sandbox._session, args, started)
        stdin, stdout, stderr = (
            None if fd is None else io.FileIO(fd, mode)
            for fd, mode in zip(started.pipes, "wrr", strict=True)
        )
        try:
            process.stdin = None if stdin is None else await _writer(stdin)
            process.stdout = None if stdout is None else await _reader(stdout)
            process.stderr = None if stderr is None else await _reader(stderr)
        except asyncio.CancelledError:
            process.kill()
            connected = (process.stdin, process.stdout, process.stderr)
            for file, stream in zip((stdin, stdout, stderr), connected, strict=True):
                if file and not stream:
                    file.close()
            raise
        return process

    def python(self, name: str = "", *, executable: Path | None = None) -> "AsyncInterpreter":
        """See `Sandbox.python`."""
        from cerco.api.aio_interpreter import AsyncInterpreter

        async def interpreter() -> "Interpreter":
            return (await self._start()).python(name, executable=executable)

        return AsyncInterpreter(interpreter)

    async def publish(self, port: int) -> int:
        """See `Sandbox.publish`."""
        sandbox = await self._start()
        return await asyncio.wrap_future(in_thread(lambda: sandbox.publish(port)))

    async def set_network(
        self, allow: Sequence[str] | None = None, *, deny: Sequence[str] = ()
    ) -> None:
        """See `Sandbox.set_network`."""
        sandbox = await self._start()
        await asyncio.wrap_future(in_thread(lambda: sandbox.set_network(allow, deny=deny)))


class AsyncSandbox(AsyncCommands):
    """Takes the arguments of `Sandbox`. It starts on `async with`, or with its first command.

    Cancelling a `run` ends that command and everything it started. What `on_request` returns is
    awaited on the loop that started the sandbox.
    """

    def __init__(
        self,
        policy: "Policy | Path | None" = None,
        *,
        on_request: "AsyncCallback | None" = None,
        **options: Unpack[SandboxOptions],
    ) -> None:
        call.check_known(options, SandboxOptions.__optional_keys__)
        self._policy, self._on_request, self._options = policy, on_request, options
        self._answering: set[Future[Verdict]] = set()
        self._starting: Future[Sandbox] | None = None
        self._is_closed = False

    @property
    def _started(self) -> Sandbox:
        if self._starting is None or not self._starting.done():
            raise SandboxError("the sandbox has not started yet. Enter it with `async with`.")
        return self._starting.result()

    async def _start(self) -> Sandbox:
        if self._is_closed:
            raise SandboxClosedError("the sandbox was closed. Start a new one.")
        if self._starting is None:
            callback = self._callback_for(asyncio.get_running_loop())
            self._starting = in_thread(
                lambda: Sandbox(self._policy, on_request=callback, **self._options)
            )
        if self._starting.done():
            return self._starting.result()
        return await asyncio.wrap_future(self._starting)

    def _callback_for(self, loop: asyncio.AbstractEventLoop) -> "Callback | None":
        on_request, answering = self._on_request, self._answering
        if not callable(on_request):
            return on_request  # `Sandbox` refuses anything but None

        async def settled(answer: "Awaitable[Verdict]") -> "Verdict":
            return await answer

        def callback(request: "Request") -> "Verdict":
            answer = on_request(request)
            if not inspect.isawaitable(answer):
                return answer
            answering.add(future := asyncio.run_coroutine_threadsafe(settled(answer), loop))
            future.add_done_callback(answering.discard)
            return future.result()

        return callback

    async def checkpoint(self) -> "Checkpoint":
        """See `Sandbox.checkpoint`. The methods of what it returns block."""
        return await asyncio.wrap_future(in_thread((await self._start()).checkpoint))

    async def changes(self) -> "Changes":
        """See `Sandbox.changes`."""
        sandbox = self._started if self._is_closed else await self._start()
        return await asyncio.wrap_future(in_thread(sandbox.changes))

    def fork(self) -> "_Forking":
        """See `Sandbox.fork`. Await it, or enter it with `async with`."""
        return _Forking(self)

    async def screenshot(self) -> bytes:
        """See `Sandbox.screenshot`."""
        return await asyncio.wrap_future(in_thread((await self._start()).screenshot))

    async def close(self) -> None:
        self._is_closed = True
        if starting := self._starting:

            def close_once_started() -> None:
                if not starting.exception():
                    starting.result().close()

            await asyncio.wrap_future(in_thread(close_once_started))
            for unanswered in list(self._answering):
                unanswered.cancel()

    async def __aenter__(self) -> Self:
        try:
            await self._start()
        except asyncio.CancelledError:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def async_around(start: Callable[[], Sandbox]) -> AsyncSandbox:
    sandbox = AsyncSandbox()
    sandbox._starting = in_thread(start)
    return sandbox


class _Forking:
    def __init__(self, origin: AsyncSandbox) -> None:
        self._origin = origin

    def __await__(self) -> Generator[Any, None, AsyncSandbox]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncSandbox:
        self._fork = async_around((await self._origin._start()).fork)
        return await self._fork.__aenter__()

    async def __aexit__(self, *_: object) -> None:
        await self._fork.close()


async def until_done(finish: Callable[[], Value], cancel: Callable[[], None]) -> Value:
    """Waits for a command that has started, and ends it if the task is cancelled."""
    finishing = in_thread(finish)
    try:
        return await asyncio.wrap_future(finishing)
    except asyncio.CancelledError:
        cancel()
        with contextlib.suppress(SandboxError):
            await asyncio.wrap_future(finishing)
        raise


if sys.platform == "win32":
    from cerco.api.windows.streams import reader_of as _reader
    from cerco.api.windows.streams import writer_of as _writer
else:

    async def _reader(file: io.FileIO) -> asyncio.StreamReader:
        reader = asyncio.StreamReader()
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), file
        )
        return reader

    async def _writer(file: io.FileIO) -> asyncio.StreamWriter:
        loop = asyncio.get_running_loop()
        transport, protocol = await loop.connect_write_pipe(
            lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), file
        )
        return asyncio.StreamWriter(transport, protocol, None, loop)
