"""`connect`: the library's way into a sandbox that `cerco start` made."""

import asyncio
import sys
from typing import Self

from cerco.api.aio import AsyncCommands
from cerco.api.commands import Commands
from cerco.api.threads import in_thread
from cerco.errors import BackendError, UsageError


class NamedSandbox(Commands):
    """What `connect` returns. The sandbox outlives it."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise UsageError(f"a sandbox's name must be text, not {name!r}.")
        if sys.platform == "linux":
            from cerco.api.named.registry import outside_host
            from cerco.api.named.remote import RemoteSession

            self._session = RemoteSession(outside_host(), name)
        else:
            raise BackendError("named sandboxes need Linux. Use cerco.Sandbox.")

    def close(self) -> None:
        """End this connection and its interpreters, and nothing else. See `cerco stop`."""
        for interpreter in self._interpreters.values():
            interpreter.close()
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncNamedSandbox(AsyncCommands):
    """What `connect_async` returns."""

    def __init__(self, sandbox: NamedSandbox) -> None:
        self._sandbox = sandbox

    @property
    def _started(self) -> NamedSandbox:
        return self._sandbox

    async def _start(self) -> NamedSandbox:
        return self._sandbox

    async def close(self) -> None:
        await asyncio.wrap_future(in_thread(self._sandbox.close))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def connect(name: str) -> NamedSandbox:
    """Reach a sandbox that `cerco start NAME` made."""
    return NamedSandbox(name)


async def connect_async(name: str) -> AsyncNamedSandbox:
    """As `connect`, for asyncio."""
    return AsyncNamedSandbox(await asyncio.wrap_future(in_thread(lambda: NamedSandbox(name))))
