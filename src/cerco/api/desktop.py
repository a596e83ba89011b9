"""A desktop of the sandbox's own: an X server inside, with no more rights than a command."""

import contextlib
import os
import socket
import sys

from cerco.core.backend import Command, Instance, SpawnRequest
from cerco.core.host.files import Descriptor
from cerco.core.host.text import printable
from cerco.core.host.waiting import is_ready
from cerco.core.policy.perimeter import Perimeter
from cerco.errors import BackendError, SandboxError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_SERVERS = ("/usr/bin/Xvfb", "/usr/local/bin/Xvfb", "/run/current-system/sw/bin/Xvfb")
_NUMBER = 77
_START_SECONDS = 30


class Desktop:
    def __init__(self, instance: Instance, perimeter: Perimeter) -> None:
        program = next((path for path in _SERVERS if os.access(path, os.X_OK)), None)
        if program is None:
            raise BackendError(
                'display = "private" needs Xvfb. Install it: `sudo apt install xvfb` (or '
                "xorg-x11-server-Xvfb, xorg-server-xvfb)."
            )
        screen = f"{perimeter.screen}x24"
        argv = [program, f":{_NUMBER}", "-displayfd", "1", "-screen", "0", screen, "-noreset"]
        # Its abstract socket is the sandbox's own in any case; a path in a shared /tmp is not.
        is_tmp_private = perimeter.rules.governing("/tmp/.X11-unix").level == "private"
        argv += ["-nolisten", "tcp", *(() if is_tmp_private else ("-nolisten", "unix"))]
        self._instance, self._argv = instance, [os.fsencode(word) for word in argv]
        self.env = {b"DISPLAY": b":%d" % _NUMBER, b"XDG_SESSION_TYPE": b"x11"}
        self._server: Command | None = None
        self.keep_running()

    def keep_running(self) -> None:
        """A command may have killed the server, or a limit may have."""
        if self._server is None or is_ready(self._server.fileno(), 0):
            self.close()
            self._server = self._start()

    def screenshot(self) -> bytes:
        from cerco.api.screenshot import capture

        with socket.socket(
            fileno=self._instance.make_socket(socket.AF_UNIX, socket.SOCK_STREAM)
        ) as x:
            return capture(x, f"\0/tmp/.X11-unix/X{_NUMBER}")

    def close(self) -> None:
        server, self._server = self._server, None
        if server:
            server.close()

    def _start(self) -> Command:
        with contextlib.ExitStack() as stack:
            ready, announce = os.pipe()
            complaints, complain = os.pipe()
            for fd in (ready, complaints):
                stack.enter_context(Descriptor(fd))
            with Descriptor(announce), Descriptor(complain), open(os.devnull, "rb") as nothing:
                stdio = (nothing.fileno(), announce, complain)
                server = self._instance.spawn(
                    SpawnRequest(self._argv, {b"PATH": b"/usr/bin:/bin"}, b"/", stdio)
                )
            said = b""
            while is_ready(ready, _START_SECONDS) and (part := os.read(ready, 16)):
                if (said := said + part).endswith(b"\n") or len(said) > 16:
                    return server
            words = os.read(complaints, 4096) if is_ready(complaints, 1) else b""
        limit = server.next_event().limit_hit if is_ready(server.fileno(), 1) else None
        server.close()
        told = " ".join(words.decode(errors="replace").replace("(EE)", "").split())[-300:]
        cause = f"it does not fit in process.{limit}" if limit else printable(told)
        raise SandboxError(f"the private desktop could not start: {cause or 'Xvfb gave no reason'}")
