"""The answers that the host leaves in a sandbox's shared folder, and the words in them."""

import contextlib
import threading
from collections.abc import Callable

from cerco.core.host import fs
from cerco.core.host.files import open_folder, replace_file
from cerco.core.host.paths import as_written
from cerco.requests import wire
from cerco.requests.request import Request
from cerco.requests.wire import Reply

_MOST_FILES = 128
CARRY_ON = "Carry on without it, or tell the user what you need. Do not try to work around it."


class Replies:
    """Keeps only the newest files, so that asking cannot fill the host's disk."""

    def __init__(self, folder: Callable[[], str]) -> None:
        self._folder = folder
        self._names: dict[str, None] = {}
        self._lock = threading.Lock()

    def send(self, token: str, reply: Reply) -> None:
        name = wire.reply_name(token)
        with self._lock:
            self._names.pop(name, None)
            self._names[name] = None
            oldest = None
            if len(self._names) > _MOST_FILES:
                oldest = next(iter(self._names))
                del self._names[oldest]
            # If this fails the asker hears nothing, and silence means no.
            with contextlib.suppress(OSError), open_folder(self._folder()) as folder:
                replace_file(name, wire.encode_reply(reply), dir_fd=folder, mode=0o444)
                if oldest:
                    fs.unlink(oldest, dir_fd=folder)


def reply_for(request: Request) -> Reply:
    """Only a yes names the real path: a no must not tell where a hidden link leads."""
    asked = f"{request.operation} {as_written(request.asked_as)}"
    note = f" ({request.note})" if request.note else ""
    match request.status:
        case "pending":
            words = f"request {request.id} to {asked} waits for a person's answer."
            return Reply("waiting", words, request.id)
        case "approved" if request.effect != "never":
            words = (
                f"approved: {request.operation} {as_written(request.target)}. {effect_of(request)}"
            )
            return Reply("yes", words, request.id)
        case "approved":
            words = f"approved, but not granted: {asked}{note}."
        case "rejected":
            words = f"rejected: {asked}{note}. Asking again will not change the answer."
        case "refused":
            words = f"refused: {asked}{note}. No approval can grant this."
        case "expired":
            words = f"nobody answered the request to {asked}, which means no."
    return Reply("no", f"{words} {CARRY_ON}", request.id)


def effect_of(request: Request) -> str:
    """When an approval applies, and for how long."""
    is_saved = request.scope == "policy"
    span = "until the sandbox closes" if request.scope == "sandbox" else "once"
    span = "and goes into the policy" if is_saved else span
    match request.effect:
        case "connection":
            return "It applies to the connection that was waiting, and no other."
        case "now" if request.scope == "once" and not request.grant.is_network:
            end = "the sandbox's next command" if request.keeps_running else "this run"
            return f"It applies now, until the end of {end}."
        case "now":
            return f"It applies now, {span}."
        case "next command":
            return (
                f"It applies from the sandbox's next command, {span}; not to one that is running."
            )
        case "never":
            return f"It does not apply: {request.note}."
    note = f" ({request.note})" if request.note else ""
    if is_saved:
        return f"It goes into the policy, and applies from the next run, not to this one{note}."
    return f"It applies to the next run in this workspace, once, and not to this one{note}."
