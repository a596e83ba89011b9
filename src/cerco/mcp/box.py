"""The server's one sandbox: starting it, running commands in it, and replacing it if it dies."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import anyio
import anyio.to_thread

from cerco.api.aio import until_done
from cerco.api.call import RunOptions
from cerco.api.execution import Execution
from cerco.api.result import Result
from cerco.api.session import Options, Session
from cerco.core.denials import Denial, Tally
from cerco.core.host.text import say
from cerco.core.policy.perimeter import Perimeter
from cerco.errors import CercoError, SandboxError

MOST_COMMANDS = 32  # at once; the rest wait
_LOST = "Background processes and temporary files are gone."


class Box:
    def __init__(self, options: Options) -> None:
        # The callback leaves each request to a person. Having one gives the sandbox a proxy, which
        # can take an approved host.
        self._options = options._replace(keeps_running=True, on_request=lambda _: None)
        self.denials = Tally()  # of the server's whole life
        self._notices: list[str] = []
        self._lock, self._is_closed = threading.Lock(), False
        self._slots = anyio.Semaphore(MOST_COMMANDS)
        self.editing = anyio.Lock()
        self.session = Session(self._options)
        # A replacement must not fall back to a weaker backend.
        self._options = self._options._replace(backend=self.session.backend)
        for warning in self.session.warnings:
            say(warning)

    async def perimeter(self) -> Perimeter:
        """The one that the next command will have."""
        return await anyio.to_thread.run_sync(self.session.upcoming_perimeter)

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

        def start() -> tuple[Session, Execution]:
            session = self._living_session()
            words = [word.encode(errors="surrogateescape") for word in argv]
            with _telling_of_death(session):
                return session, Execution(session, words, False, options)

        def finish() -> Result[bytes]:
            with _telling_of_death(session):
                result = execution.finish()
            self.denials.add(result.denials)
            return result

        async with self._slots:
            session, execution = await anyio.to_thread.run_sync(start)
            with anyio.CancelScope(shield=must_finish):
                result = await until_done(finish, execution.cancel)
        return result

    def record(self, denial: Denial) -> None:
        """One that neither the observer nor the guard saw."""
        self.denials.add([denial])
        self.session.audit("denial", **denial._asdict())

    def take_notices(self) -> list[str]:
        notices, self._notices = self._notices, []
        return notices

    def close(self) -> list[str]:
        """Returns what to tell the person."""
        with self._lock:
            self._is_closed = True
            return self._end_session()

    def _end_session(self) -> list[str]:
        self.denials.add(self.session.close())
        return self.session.record_changes()

    def _living_session(self) -> Session:
        with self._lock:
            if self._is_closed:
                raise SandboxError("the server is closing.")
            if (reason := self.session.instance.why_ended()) is None:
                return self.session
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
            return self.session

    def _restart(self) -> str:
        if not self.session.is_closed:
            self.session.restart()
            return ""
        # A session closes itself when its init stops answering.
        for line in self._end_session():
            say(line)
        self.session = Session(self._options)
        held = " Earlier changes wait for the user's review, unseen here." * self._options.review
        return f" So is access that was approved.{held}"


@contextlib.contextmanager
def _telling_of_death(session: Session) -> Iterator[None]:
    try:
        yield
    except SandboxError:
        # A command hears of the end before the sandbox has cleared up. A question waits for that.
        with contextlib.suppress(SandboxError):
            session.instance.is_empty()
        if (reason := session.instance.why_ended()) is None:
            raise
        raise SandboxError(
            f"the sandbox ended during this call ({reason.rstrip('.')}), so the call may have had "
            f"some of its effect. {_LOST} The next call gets a new sandbox."
        ) from None
