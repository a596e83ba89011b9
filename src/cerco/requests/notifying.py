"""Telling the person that a request waits: on their desktop, or else through their terminal.

A sandbox chooses part of the text, which then passes through markup, an escape sequence or a
script's arguments. So only characters that mean nothing in any of them are kept, and the agent's
reason is left out: a notification that seems to come from Cerco must not carry its words.
"""

import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from cerco import terminal
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.paths import as_written, name_of
from cerco.core.host.runtime import SYSTEM_FOLDERS
from cerco.core.policy.perimeter import Perimeter
from cerco.requests.request import Request

VARIABLE = "CERCO_NOTIFY"
LEAST_SECONDS_APART = 10

_TITLE = "Cerco: a request waits"
_LONGEST_NAME = 100
_PATIENCE_SECONDS = 5
_SERVICE = "org.freedesktop.Notifications"


class Notifier:
    def __init__(self, host: Host, perimeter: Callable[[], Perimeter], *, rings: bool) -> None:
        """`rings` says whether the terminal may stand in for a desktop."""
        self._environ, self._perimeter, self._rings = host.environ, perimeter, rings
        self._next_for = {True: 0.0, False: 0.0}  # by whether the request is automatic

    def notify(self, request: Request) -> None:
        """Returns at once. Of a burst, the person hears of the first."""
        choice, now = self._environ.get(VARIABLE, "").strip().lower(), time.monotonic()
        if choice in ("off", "0", "no", "false") or now < self._next_for[request.is_automatic]:
            return
        self._next_for[request.is_automatic] = now + LEAST_SECONDS_APART
        text = text_of(request)
        command = None if choice == "terminal" else self._desktop_command(text)
        if command is None:
            self._ring(text)
            return
        try:
            # Started here and not on the thread, so that it outlasts a run that is about to end.
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=self._desktop_variables(),
                start_new_session=True,
            )
        except OSError:
            self._ring(text)
            return
        threading.Thread(
            target=self._see_through, args=(process, text), name="cerco-requests", daemon=True
        ).start()

    def _see_through(self, process: "subprocess.Popen[bytes]", text: str) -> None:
        try:
            process.wait(_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
        if process.wait() != 0:
            self._ring(text)

    def _ring(self, text: str) -> None:
        """OSC 9 is a notification in many terminals, and the others at least know the bell."""
        if self._rings and self._environ.get("TERM", "dumb") != "dumb":
            terminal.send_sequence(f"\x1b]9;Cerco: {text}\x07\x07".encode())

    def _desktop_variables(self) -> dict[str, str]:
        """No other is passed, since some name folders from which a program loads code."""
        names = ("DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR")
        return {name: self._environ[name] for name in names if name in self._environ}

    def _desktop_command(self, text: str) -> list[str] | None:
        if sys.platform == "win32" or "SSH_CONNECTION" in self._environ:
            return None  # over ssh, the person is not at this machine's screen
        if sys.platform == "darwin":
            script = f'display notification "{text}" with title "{_TITLE}"'
            return self._first_installed({"osascript": ["-e", script]})
        has_screen = self._environ.get("DISPLAY") or self._environ.get("WAYLAND_DISPLAY")
        if not has_screen or not self._desktop_variables():
            return None
        address = ["--dest", _SERVICE, "--object-path", "/" + _SERVICE.replace(".", "/")]
        fields = ["'Cerco'", "uint32 0", "''", f"'{_TITLE}'", f"'{text}'", "@as []", "@a{sv} {}"]
        call = ["call", "--session", *address, "--method", f"{_SERVICE}.Notify"]
        return self._first_installed(
            {
                "notify-send": ["--app-name=Cerco", "--", _TITLE, text],
                "gdbus": [*call, *fields, "int32 -1"],
            }
        )

    def _first_installed(self, commands: dict[str, list[str]]) -> list[str] | None:
        disk, rules = Disk(), self._perimeter().rules
        for name, arguments in commands.items():
            for folder in SYSTEM_FOLDERS:
                real, links = disk.resolve(f"{folder}/{name}")
                if os.access(real, os.X_OK) and not any(map(rules.is_writable, (real, *links))):
                    return [real, *arguments]
        return None


def text_of(request: Request) -> str:
    place, target = _plain(name_of(request.workspace)), _plain(as_written(request.target))
    verb = "connect to" if request.operation == "connect" else request.operation
    act = "was blocked when it tried to" if request.is_automatic else "asks to"
    return f"The sandbox in {place} {act} {verb} {target}. Answer in: cerco watch"


def _plain(name: str) -> str:
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME // 2]}...{name[-_LONGEST_NAME // 2 :]}"
    return re.sub(r"[^A-Za-z0-9_./:@+\[\]-]", "?", name)
