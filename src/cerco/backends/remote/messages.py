"""The messages about a command that another of Cerco's processes runs.

That process is the keeper of a named sandbox, the supervisor on macOS, or Cerco inside WSL. It gets
a `Spawn`, and then orders. It answers with events until the command has exited, or with an error.
The order "leave" says that the client is done, and ends a command that is still running.

Both ends are outside the sandbox and trust each other, so a message is plain JSON. The Linux init
is inside, and has the few checked words of `core/linux/command.py` instead, in the microvm too.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from cerco.core.backend import Event
from cerco.core.denials import Denial
from cerco.core.host.light_typing import Any, NamedTuple
from cerco.errors import CercoError, PolicyError, SandboxClosedError, SandboxError, UsageError

Message = dict[str, Any]

_ERRORS = {each.__name__: each for each in (PolicyError, SandboxClosedError, UsageError)}


class Spawn(NamedTuple):
    """The descriptors of its streams travel beside it, in whatever way the line allows."""

    argv: Sequence[bytes]
    env: Mapping[bytes, bytes | None]  # None takes a variable away
    cwd: str | None
    on_terminal: Sequence[bool] = (False, False, False)
    foreground: bool = False
    wants_pid: bool = False
    account: str = ""

    def as_message(self) -> Message:
        env = {as_text(k): None if v is None else as_text(v) for k, v in self.env.items()}
        return self._asdict() | {"argv": [*map(as_text, self.argv)], "env": env}

    @classmethod
    def from_message(cls, message: Message) -> Spawn:
        spawn = cls(**{name: message[name] for name in cls._fields if name in message})
        env = {as_bytes(k): None if v is None else as_bytes(v) for k, v in message["env"].items()}
        return spawn._replace(argv=[*map(as_bytes, message["argv"])], env=env)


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
