"""The caller's end of the line to its dispatcher."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection

import msgspec

from cerco.cluster.dispatcher import PATIENCE
from cerco.cluster.errors import ClusterError
from cerco.cluster.wire import DispatcherSettings, Done, Order, Ready, Reply, StartFailed
from cerco.core.host.text import printable

_LAST_WORDS = 400


class DispatcherClient:
    """Starts a dispatcher, sends it orders and receives its replies."""

    def __init__(self, start: DispatcherSettings) -> None:
        self._decoder = msgspec.msgpack.Decoder(Reply)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.workers, self._is_ready = 0, False
        environ = dict(os.environ)
        if token := environ.get("RAY_AUTH_TOKEN_PATH"):
            environ["RAY_AUTH_TOKEN_PATH"] = os.path.abspath(token)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # Ray would put the current folder on each worker's import path. In a session of its
            # own, Ctrl-C reaches only the caller.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "cerco.cluster.dispatcher", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                cwd="/",
                env=environ,
                start_new_session=True,
            )
            self._line = Connection(ours.detach())
        try:
            self.send(start)
            while not self._is_ready:
                self.receive(None)
        except BaseException:
            if self.is_open:  # so it has not been reaped, and the group is still its own
                os.killpg(self._process.pid, signal.SIGKILL)  # type: ignore[attr-defined, unused-ignore]
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        return not self._line.closed

    def send(self, message: Order | DispatcherSettings) -> None:
        try:
            self._line.send_bytes(msgspec.msgpack.encode(message))
        except OSError:
            raise self._lost() from None
        except BaseException:
            self.close()  # half a message may have gone
            raise

    def receive(self, seconds: float | None) -> Done | None:
        if not self._line.poll(seconds):
            return None
        try:
            reply: Reply = self._decoder.decode(self._line.recv_bytes())
        except (EOFError, OSError):
            raise self._lost() from None
        except BaseException:
            self.close()
            raise
        if isinstance(reply, StartFailed):
            raise ClusterError(printable(reply.message))
        if isinstance(reply, Ready):
            self.workers, self._is_ready = reply.workers, True
            return None
        return reply

    def close(self) -> None:
        self._line.close()
        self._log.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2 * PATIENCE)
        self._process.kill()
        self._process.wait()

    def _lost(self) -> ClusterError:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LAST_WORDS))
        words = " ".join(self._log.read().decode(errors="replace").split())
        self.close()
        return ClusterError(
            "the connection to Ray was lost. Check the head and this machine's node, and run "
            "again." + (f" Ray's last words: {printable(words)}" if words else "")
        )
