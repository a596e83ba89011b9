"""Serving a data folder with uvicorn."""

import asyncio
import contextlib
import logging
import resource
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import uvicorn

from cerco.errors import UsageError
from cerco.gateway.assembly import PATIENCE, Gateway
from cerco.gateway.config.folder import Config, load_config
from cerco.gateway.config.secrets import Secrets
from cerco.gateway.config.values import is_loopback
from cerco.gateway.layers.tenant import Tenant
from cerco.gateway.web.app import build_app
from cerco.gateway.web.connection import TimedConnection
from cerco.host.text import printable, say

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_MOST_CONNECTIONS = 4096
_UNREAD_MILLISECONDS = 60_000
_FILES_PER_SANDBOX = 32  # 15 when idle, and the rest for its calls and their connections


class Server(uvicorn.Server):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        config = uvicorn.Config(
            build_app(gateway),
            http=TimedConnection,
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
        """`listen` is called once the gateway is ready, so a refused start opens no port."""
        async with self._gateway.running():
            await self.serve([listen()])

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again, before the sandboxes are closed


class _Log(logging.Handler):
    def __init__(self, secrets: Secrets) -> None:
        super().__init__(logging.WARNING)
        self._secrets = secrets

    def emit(self, record: logging.LogRecord) -> None:
        say(self._secrets.redact(self.format(record)))


def serve(folder: Path, host: str, port: int, backend: str | None) -> None:
    config = load_config(folder)
    secrets = Secrets(folder, config.settings)
    Tenant(config.settings.tenant).check_host()
    logging.getLogger().addHandler(_Log(secrets))
    server = Server(Gateway(_within_open_files(config), secrets, backend))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    asyncio.run(server.serve_on(lambda: _listen(host, port, config.settings.tenant)))


def _within_open_files(config: Config) -> Config:
    """Raises the limit on open files, and lowers the cap on sandboxes to what that can hold."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files := max(soft, min(hard, 1 << 16)), hard))
    settings, room = config.settings, max(1, files // _FILES_PER_SANDBOX)
    if settings.limits.sandboxes <= room:
        return config
    say(f"{files} open files allow only {room} sandboxes at once; raise `ulimit -Hn` for more")
    limits = replace(settings.limits, sandboxes=room)
    return replace(config, settings=replace(settings, limits=limits))


def _listen(host: str, port: int, tenant: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise UsageError(
            f"cannot listen on {printable(host)} port {port} ({cause}). Choose another --port "
            "or --host."
        ) from None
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
