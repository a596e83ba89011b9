"""Serving a data folder with uvicorn."""

import asyncio
import contextlib
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import uvicorn

from cerco.core.host.text import say
from cerco.gateway import startup
from cerco.gateway.assembly import PATIENCE, Gateway
from cerco.gateway.config.values import is_loopback
from cerco.gateway.logs import start_logging
from cerco.gateway.web.app import build_app
from cerco.gateway.web.connection import BoundedConnection

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_MOST_CONNECTIONS = 4096
_UNREAD_MILLISECONDS = 60_000


class GatewayServer(uvicorn.Server):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.should_reload = False
        self._reload: asyncio.Task[None] | None = None
        config = uvicorn.Config(
            build_app(gateway),
            http=BoundedConnection,
            ws="none",
            log_config=None,
            access_log=False,  # WhatsApp puts a secret in the query
            server_header=False,
            limit_concurrency=_MOST_CONNECTIONS,
            timeout_keep_alive=75,  # longer than a client's pool keeps a connection
            timeout_graceful_shutdown=PATIENCE,
        )
        super().__init__(config)

    async def serve_on(self, listen: Callable[[], socket.socket]) -> None:
        """A refused start opens no port, and a taken port lets no turn begin."""
        async with contextlib.AsyncExitStack() as stack:
            await self._gateway.prepare(stack)
            listener = listen()
            async with self._gateway.running():
                await self.serve([listener])

    async def on_tick(self, counter: int) -> bool:
        if self.should_reload and (self._reload is None or self._reload.done()):
            self.should_reload = False
            self._reload = asyncio.create_task(self._gateway.reload())
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._gateway.is_stopping = True  # which ends the streams that uvicorn would wait for
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again, before the sandboxes are closed


def serve(folder: Path, host: str, port: int, backend: str | None, *, logs_requests: bool) -> None:
    current = startup.load(folder)
    start_logging(current, has_requests=logs_requests)
    server = GatewayServer(Gateway(current, backend))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    signal.signal(signal.SIGHUP, lambda *_: setattr(server, "should_reload", True))
    asyncio.run(server.serve_on(lambda: _listen(host, port, current.settings.tenant)))


def _listen(host: str, port: int, tenant: str) -> socket.socket:
    listener = startup.listen(host, port)
    # Connections inherit it. asyncio sets it only where the socket names its protocol.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Closing waits until the answer is sent, which a peer that never reads would prevent.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MILLISECONDS)
    address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    say(f"serving {tenant} on {address} (console: {address}/console)")
    if not is_loopback(host):
        say("this is plain HTTP on a network address; put a TLS proxy in front of it")
    return listener
