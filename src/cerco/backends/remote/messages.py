"""The messages about a command that another of Cerco's processes runs.

That process is the keeper of a named sandbox, the supervisor on macOS, or Cerco inside WSL. It gets
a `SpawnRequest`, and then orders. It answers with events until the command has exited, or with an
error. The order "leave" says that the client is done, and ends a command that is still running.

Both ends are outside the sandbox and trust each other, so a message is plain JSON. The Linux init
is inside, and has the few checked words of `core/linux/command.py` instead, in the microvm too.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

from cerco.core.backend import Event, SpawnRequest
from cerco.core.denials import Denial
from cerco.core.host.light_typing import Any
from cerco.errors import CercoError, PolicyError, SandboxClosedError, SandboxError, UsageError

Message = dict[str, Any]

_ERRORS = {each.__name__: each for each in (PolicyError, SandboxClosedError, UsageError)}


def spawn_message(request: SpawnRequest) -> Message:
    """The request's descriptors travel beside it, in whatever way the line allows."""
    message = request._asdict()
    del message["stdio"], message["terminal"]
    return message | {
        "argv": [*map(as_text, request.argv)],
        "env": {as_text(k): None if v is None else as_text(v) for k, v in request.env.items()},
        "cwd": os.fsdecode(request.cwd),
        "on_terminal": [fd is None for fd in request.stdio],
    }


def spawn_in(message: Message, fds: Iterable[int]) -> SpawnRequest:
    """`fds` are the streams that are not the terminal, in order."""
    given = iter(fds)
    fields: Message = {name: message[name] for name in SpawnRequest._fields if name in message}
    fields |= {
        "argv": [*map(as_bytes, message["argv"])],
        "env": {as_bytes(k): None if v is None else as_bytes(v) for k, v in message["env"].items()},
        "cwd": os.fsencode(message["cwd"] or ""),
        "stdio": [None if is_terminal else next(given) for is_terminal in message["on_terminal"]],
    }
    return SpawnRequest(**fields)


def as_text(data: bytes) -> str:
    """JSON carries no bytes, and the two ends may have different locales."""
    return data.decode("latin-1")


def as_bytes(text: str) -> bytes:
    return text.encode("latin-1")


def event_message(event: Event, pid: int | None = None) -> Message:
    return {"event": event, "pid": pid}


def event_in(message: Message) -> Event:
    """Any other message counts as news that the command is still running."""
    event = Event(*message.get("event", ["started"]))
    return event._replace(denials=tuple(Denial(*each) for each in event.denials))


def error_message(error: CercoError) -> Message:
    return {"error": str(error), "kind": type(error).__name__}


def checked(message: Message, gone: Callable[[], SandboxError]) -> Message:
    """Raises the error that it tells of. An empty message means that the other end has gone."""
    if not message:
        raise gone()
    if "error" in message:
        raise _ERRORS.get(message.get("kind", ""), SandboxError)(message["error"])
    return message
