"""Standing in for the proxy until a sandbox with no network rule first reaches for a host.

Starting the proxy takes as long as the rest of a run, and most such sandboxes never need it. But
without one nobody learns which host was wanted, and clients take the failure for a passing one:
npm retries for minutes, and says nothing, unless it gets an HTTP status. So only the proxy's port
and the resolver's are opened at the start. The first client waits there for the proxy to answer.
"""

from __future__ import annotations

import _socket
import _thread
import contextlib
import os
import select
import sys
from collections.abc import Callable

from cerco.core.backend import DNS_ADDRESS
from cerco.core.host.text import say
from cerco.errors import CercoError, SandboxError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

# Whatever names the sandbox itself, so that its own servers are reached as with no proxy at all.
_OWN_NAMES = "localhost,127.0.0.1,::1,0.0.0.0,.localhost,127.0.0.0/8"
_BACKLOG = 4096
# These take a proxy's 403 for a passing fault, and would pause and retry for up to 12 seconds.
_ONE_RETRY = dict.fromkeys(("PIP_RETRIES", "UV_HTTP_RETRIES", "CARGO_NET_RETRY"), "1")


def variables(port: int) -> dict[str, str]:
    """Returns the variables that lead programs to a proxy at this port, which refuses all."""
    env = dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{port}")
    env["no_proxy"] = f"{_OWN_NAMES},{os.uname().nodename}"
    return env | {name.upper(): value for name, value in env.items()} | _ONE_RETRY


class LazyProxy:
    def __init__(self, make_socket: Callable[[int, int], int], wake: Callable[[], None]) -> None:
        self._sockets: list[_socket.socket] = []
        try:
            for kind, port in ((_socket.SOCK_STREAM, 0), (_socket.SOCK_DGRAM, DNS_ADDRESS[1])):
                self._sockets.append(_socket.socket(fileno=make_socket(_socket.AF_INET, kind)))
                self._sockets[-1].bind(("127.0.0.1", port))
            self._sockets[0].listen(_BACKLOG)
            self._stop = os.eventfd(0, os.EFD_CLOEXEC)
        except OSError as error:
            raise SandboxError(f"cannot set up the sandbox's network: {error.strerror}.") from None
        self.port: int = self._sockets[0].getsockname()[1]
        self._first_close, self._waiting = _thread.allocate_lock(), _thread.allocate_lock()
        self._waiting.acquire()
        _thread.start_new_thread(self._wait, (wake,))

    def hand_over(self) -> list[int]:
        """The proxy's socket and the resolver's, which the caller must close."""
        return [os.dup(each.fileno()) for each in self._sockets]

    def close(self) -> None:
        if self._first_close.acquire(blocking=False):
            os.eventfd_write(self._stop, 1)
            with self._waiting:
                os.close(self._stop)
                for each in self._sockets:
                    each.close()

    def _wait(self, wake: Callable[[], None]) -> None:
        poll = select.poll()
        for fd in (self._stop, *(each.fileno() for each in self._sockets)):
            poll.register(fd, select.POLLIN)
        try:
            if self._stop not in dict(poll.poll()):
                wake()
        except CercoError as error:
            say(f"a connection was blocked, and no host can be approved: {error}")
            # With no proxy to answer them, clients must fail rather than wait.
            with contextlib.suppress(OSError):
                self._sockets[0].shutdown(_socket.SHUT_RDWR)
        finally:
            self._waiting.release()
