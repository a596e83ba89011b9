"""`box.python()` for asyncio."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Self

from cerco.api.interpreter import MAX_TEXT, Interpreter, PythonResult
from cerco.api.threads import in_thread


class AsyncInterpreter:
    """See `Interpreter`. Awaiting it starts the kernel, and cancelling a `run` interrupts it."""

    def __init__(self, interpreter: Callable[[], Awaitable[Interpreter]]) -> None:
        self._interpreter = interpreter

    async def run(
        self, code: str, *, timeout: float | str | None = None, max_output: int = MAX_TEXT
    ) -> PythonResult:
        interpreter, unwanted = await self._interpreter(), threading.Event()
        running = in_thread(lambda: interpreter._run(code, timeout, max_output, unwanted))
        try:
            return await asyncio.wrap_future(running)
        except asyncio.CancelledError:
            in_thread(lambda: interpreter._withdraw(unwanted))
            raise

    async def interrupt(self) -> None:
        await asyncio.wrap_future(in_thread((await self._interpreter()).interrupt))

    async def close(self) -> None:
        await asyncio.wrap_future(in_thread((await self._interpreter()).close))

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await asyncio.wrap_future(in_thread((await self._interpreter()).start))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
