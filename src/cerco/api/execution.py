"""One command run to its end, with its output captured."""

import subprocess
import time
from typing import Any

from cerco.api import call
from cerco.api.call import Arguments, RunOptions, Spawner, TextEncoding
from cerco.api.exchange import MAX_OUTPUT, PipeExchange
from cerco.api.relay import seconds_until
from cerco.api.result import Result
from cerco.api.status import KILL_SECONDS, TIMEOUT_STATUS, exit_status
from cerco.core.backend import Event
from cerco.core.denials import without_duplicates
from cerco.errors import SandboxClosedError, SandboxError, UsageError

_KNOWN = RunOptions.__optional_keys__ | {"text"}


class Execution:
    """Starts the command. `finish` must follow; `cancel` may come from any thread."""

    def __init__(self, session: Spawner, args: Arguments, text: bool, options: RunOptions) -> None:
        call.check_known(options, _KNOWN)
        self._session, self._args = session, args
        self._coding = TextEncoding.of(text, options.get("encoding"), options.get("errors"))
        limit = options.get("max_output", MAX_OUTPUT)
        if not isinstance(limit, int) or limit < 0:
            raise UsageError("max_output must be a number of bytes, zero or more.")
        tail = options.get("keep_tail", 0)
        if not isinstance(tail, int) or not 0 <= tail <= limit:
            raise UsageError("keep_tail must be a number of bytes, from zero to max_output.")
        given = options.get("input")
        if given is not None and options.get("stdin") is not None:
            raise UsageError("pass either input or stdin, not both.")
        data = b"" if given is None else self._coding.encode(given)
        output = subprocess.PIPE if options.get("capture_output", True) else None
        streams = (
            options.get("stdin") if given is None else subprocess.PIPE,
            options.get("stdout", output),
            options.get("stderr", output),
        )
        self._started = call.start(session, args, options, streams, wants_pid=False)
        self._exchange = PipeExchange(self._started.pipes, data, limit, tail)
        self._is_cancelled = False
        self._cwd = options.get("cwd")

    def cancel(self) -> None:
        self._is_cancelled = True
        self._started.command.kill()

    def finish(self) -> Result[Any]:
        command, stdio, _, timeout, terminal = self._started
        deadline = None if timeout is None else time.monotonic() + timeout
        timed_out = True
        try:
            try:
                event = self._wait(deadline)
            except SandboxError as error:
                call.require_running(self._session, error)
                raise
            except BaseException:
                self._end()  # Ctrl-C in the caller must leave nothing running
                raise
            timed_out = event is None
            event = event or self._end()
            if terminal:
                terminal.end()
            adopt = self._session.adopt_output
            stdout, stderr = self._exchange.drain(adopt, to_the_end=bool(terminal))
        finally:
            self._exchange.close()
            command.close()
            patience = 1 if timed_out or self._is_cancelled else seconds_until(deadline)
            lost = self._started.finish_streams(patience)
        status = TIMEOUT_STATUS if timed_out else exit_status(event.number)
        limit_hit = "timeout" if timed_out else event.limit_hit
        denials = list(event.denials)
        if self._is_cancelled and not timed_out:
            self._session.keep_denials(denials)
        if status and not limit_hit:
            folder = None if self._cwd is None else call.path_of(self._cwd, "cwd")
            outputs = [stdout, *stdio.last_words(), stderr]
            denials += without_duplicates(self._session.explain_failure(outputs, folder), denials)
        if status or limit_hit:
            self._session.note_exit(status, limit_hit)
        if lost:
            raise SandboxError(f"the command's output was lost: {lost.strerror}.")
        is_limited = limit_hit and not timed_out
        cut = self._exchange.cut
        return Result(
            args=self._args,
            returncode=status,
            stdout=self._coding.decode(stdout),
            stderr=self._coding.decode(stderr),
            truncated=any(cut),
            stdout_cut=cut[0],
            stderr_cut=cut[1],
            limit_hit=limit_hit,
            limit_advice=self._session.facts().about_limit(limit_hit) if is_limited else None,
            denials=denials,
            backend=self._session.backend,
            coverage=self._session.coverage,
            cpu_time=event.cpu_time,
            peak_memory=event.peak_memory,
        )

    def _wait(self, deadline: float | None) -> Event | None:
        command = self._started.command
        while self._exchange.pump_until(command.fileno(), deadline):
            if (event := command.next_event()).kind == "exited":
                return event
        return None

    def _end(self) -> Event:
        self.cancel()
        if event := self._wait(time.monotonic() + KILL_SECONDS):
            return event
        self._session.close()
        raise SandboxClosedError("the sandbox stopped answering, and was ended. Start a new one.")
