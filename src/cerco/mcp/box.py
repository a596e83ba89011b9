"""The server's one sandbox: starting it, running commands in it, and replacing it if it dies."""

import threading
from collections.abc import Sequence

import anyio
import anyio.to_thread

from cerco import AsyncSandbox, CercoError, Denial, Result, SandboxError
from cerco.api import hosting
from cerco.api.call import RunOptions
from cerco.api.hosting import Control, Options
from cerco.core.denials import DenialCounts
from cerco.core.host.text import say
from cerco.core.policy.perimeter import Perimeter

MOST_COMMANDS = 32  # at once; the rest wait
_LOST = "Background processes and temporary files are gone."


class Box:
    def __init__(self, options: Options) -> None:
        # The callback leaves each request to a person. Having one gives the sandbox a proxy, which
        # can take an approved host.
        self._options = options._replace(keeps_running=True, on_request=lambda _: None)
        self.denials = DenialCounts()  # of the server's whole life
        self._notices: list[str] = []
        self._lock, self._is_closed = threading.Lock(), False
        self._slots = anyio.Semaphore(MOST_COMMANDS)
        self.editing = anyio.Lock()
        self._start()
        # A replacement must not fall back to a weaker backend.
        self._options = self._options._replace(backend=self._sandbox.backend)

    def _start(self) -> None:
        self._sandbox, self.control = hosting.start(self._options)
        self._for_loop = hosting.as_async(self._sandbox)

    def enforces(self, rule: str) -> bool:
        return self._sandbox.coverage[rule].level == "enforced"

    async def perimeter(self) -> Perimeter:
        """Gives the perimeter that the next command will have."""
        return await anyio.to_thread.run_sync(self.control.upcoming_perimeter)

    async def run(
        self,
        argv: Sequence[str],
        options: RunOptions,
        *,
        must_finish: bool = False,
    ) -> Result[bytes]:
        """Cancelling it ends the command and all that it started, unless it `must_finish`.

        One that still waits for its turn never starts.
        """
        words = [word.encode(errors="surrogateescape") for word in argv]
        async with self._slots:
            sandbox, control = await anyio.to_thread.run_sync(self._living_sandbox)
            try:
                await anyio.to_thread.run_sync(control.get_ready)
                with anyio.CancelScope(shield=must_finish):
                    result: Result[bytes] = await sandbox.run(words, **options)
            except SandboxError:
                if reason := await anyio.to_thread.run_sync(control.why_ended):
                    raise _death(reason) from None
                raise
        self.denials.add(result.denials)
        return result

    def record(self, denial: Denial) -> None:
        """Counts and logs a denial that neither the observer nor the guard saw."""
        self.denials.add([denial])
        self.control.audit("denial", **denial._asdict())

    def take_notices(self) -> list[str]:
        notices, self._notices = self._notices, []
        return notices

    def close(self) -> list[str]:
        """Ends the sandbox, and returns the lines to tell the person."""
        with self._lock:
            self._is_closed = True
            return self._end_sandbox()

    def _end_sandbox(self) -> list[str]:
        self.denials.add(self.control.close())
        return self.control.record_changes()

    def _living_sandbox(self) -> tuple[AsyncSandbox, Control]:
        with self._lock:
            if self._is_closed:
                raise SandboxError("the server is closing.")
            if (reason := self.control.why_ended()) is None:
                return self._for_loop, self.control
            ended = f"The sandbox had ended ({reason.rstrip('.')})"
            try:
                also_lost = self._restart()
            except CercoError as error:
                raise SandboxError(
                    f"{ended}, and a new one cannot start, so nothing ran. Tell the user: {error}"
                ) from None
            notice = f"{ended}, so a new one was started. {_LOST}{also_lost}"
            self._notices.append(notice)
            say(notice)
            return self._for_loop, self.control

    def _restart(self) -> str:
        if not self.control.is_closed:
            self.control.restart()
            return ""
        # A sandbox closes itself when its init stops answering.
        for line in self._end_sandbox():
            say(line)
        self._start()
        also_lost = " So is access that was approved."
        if self._options.review:
            also_lost += " Earlier changes wait for the user's review, unseen here."
        return also_lost


def _death(reason: str) -> SandboxError:
    return SandboxError(
        f"the sandbox ended during this call ({reason.rstrip('.')}), so the call may have had "
        f"some of its effect. {_LOST} The next call gets a new sandbox."
    )
