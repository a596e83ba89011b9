"""Sends requests to a named sandbox's keeper, and reads its answers."""

import _socket
import contextlib
import os
import select
import signal
import sys

from cerco.api.named import registry
from cerco.api.named.keeper_socket import PROTOCOL, KeeperSocket
from cerco.backends.remote.messages import Message, checked
from cerco.core.host.files import Descriptor
from cerco.core.host.folders import Host
from cerco.core.host.text import printable
from cerco.errors import SandboxClosedError, SandboxError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


ANSWER_SECONDS = 60
_STOP_SECONDS = 10


class NotRunningError(SandboxClosedError):
    pass


def call(host: Host, name: str, verb: str, **details: object) -> KeeperSocket:
    """Connects to the keeper, and sends it a request with the proof that `admission` needs."""
    raw = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        with (
            Descriptor(os.open(registry.folder_of(host, name), os.O_PATH)) as folder,
            Descriptor(os.open(registry.LOCK, os.O_RDWR, dir_fd=folder)) as proof,
        ):
            raw.connect(registry.socket_path(folder))
            keeper = KeeperSocket(raw)
            keeper.send({"protocol": PROTOCOL, "verb": verb, **details}, [proof])
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
        raw.close()
        raise _not_running(host, name) from None
    except OSError as error:
        raw.close()
        raise SandboxError(
            f"cannot reach the sandbox {name} ({error.strerror}). Only its owner can, from outside "
            "any sandbox."
        ) from None
    return keeper


def answer(
    keeper: KeeperSocket, name: str, seconds: float | None = None
) -> tuple[Message, list[int]]:
    """Returns the keeper's next message. The text of a "said" message also goes to stderr."""
    if not keeper.is_ready(select.POLLIN, seconds):
        raise SandboxError(f"the sandbox {name} does not answer. `cerco stop {name}` ends it.")
    message, fds = keeper.receive()
    checked(message, lambda: NotRunningError(f"the sandbox {name} has ended. Start a new one."))
    if "said" in message:
        _show(message["said"])
    return message, fds


def stop(host: Host, name: str) -> None:
    """Returns once its keeper has gone. One that does not answer is killed."""
    keeper = call(host, name, "stop")
    if not keeper.is_ready(select.POLLIN, _STOP_SECONDS):
        os.kill(keeper.peer()[0], signal.SIGKILL)  # it is connected, so the PID is still its own
    try:
        while True:
            answer(keeper, name)
    except NotRunningError:
        registry.running(host)
    finally:
        keeper.close()


def _show(text: str) -> None:
    try:
        print(text, end="", file=sys.stderr, flush=True)
    except (OSError, ValueError):
        return


def _not_running(host: Host, name: str) -> NotRunningError:
    names = registry.running(host)
    if name in names:
        return NotRunningError(
            f"the sandbox {name} is starting or stopping. Try again in a moment."
        )
    others = f" Running: {', '.join(names[:10])}{', ...' * (len(names) > 10)}." if names else ""
    reason = _why_last_ended(host, name)
    ending = f" The last one ended: {printable(reason)}." if reason not in ("", "stopped") else ""
    return NotRunningError(
        f"no sandbox named {name} is running.{ending}{others} `cerco start {name}` starts it."
    )


def _why_last_ended(host: Host, name: str) -> str:
    """The reason is empty if the audit log has none, as after a crash."""
    from cerco.audit.reader import take_snapshot

    reason = ""
    with contextlib.suppress(SandboxError):
        for line in take_snapshot(host.state_folder).lines():
            entry = line.entry() if f'"name":"{name}"'.encode() in line.raw else None
            if entry and entry.get("event") in ("start", "stop"):
                reason = str(entry.get("reason", ""))
    return reason
