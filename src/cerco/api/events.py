"""Passes each event in a sandbox, such as a denial or a request, to the parts that act on it.

A denial goes to the results of the running commands and to the audit log. A blocked host also
becomes a request. A line from inside is a request, or a question from `cerco why`.
"""

from __future__ import annotations

from _thread import allocate_lock

from cerco.api.approved import ApprovedAccess
from cerco.api.options import Options
from cerco.api.recording import Recorder
from cerco.core.denials import Denial
from cerco.core.host.folders import PROJECT_FILE, Host
from cerco.core.host.light_typing import TYPE_CHECKING
from cerco.core.policy.loader.workspace import absolute
from cerco.terminal import say_meanwhile

if TYPE_CHECKING:
    from cerco.api.why import Explainer
    from cerco.requests.handler import RequestHandler


class SandboxEvents:
    """Handles the events of one sandbox. Any thread may call its methods."""

    def __init__(
        self, options: Options, host: Host, recorder: Recorder, access: ApprovedAccess
    ) -> None:
        self._options, self._host, self._recorder, self._access = options, host, recorder, access
        self._request_handler: RequestHandler | None = None
        self._explainer: Explainer | None = None
        self._opening = allocate_lock()

    def record(self, denial: Denial) -> None:
        self._recorder.record(denial)
        is_host = denial.kind == "network" and denial.operation in ("connect", "resolve")
        if is_host and denial.blocked and self._asks_for_blocked_hosts():
            self.request_handler().note_blocked(denial.target, denial.program)

    def note_held(self, denial: Denial) -> None:
        """The guard has held a change, and its command is still running."""
        self._recorder.log([denial])
        if self._options.is_attached:
            shown = self._access.launch.policy.short(denial.target)
            self._say(f"held a change to {shown} for you; see `cerco diff`")

    def note_hidden_write(self, path: str) -> None:
        """A write to a hidden path has failed, whether or not the host has anything there."""
        self._recorder.note_hidden_write(path)

    def receive(self, line: bytes) -> None:
        """Take one untrusted line from inside."""
        if not line.startswith(b"why "):
            self.request_handler().receive(line)
            return
        from cerco.api.why import Explainer

        launch = self._access.launch
        self._explainer = self._explainer or Explainer(self._shared_folder)
        recent = self._recorder.recent()
        self._explainer.receive(line, *recent, launch.policy, has_proxy=launch.has_proxy)

    def ask(self, target: str) -> bool:
        """Whether a blocked connection to HOST:PORT may go ahead. It waits for the answer."""
        return self.request_handler().ask(target)

    def request_handler(self) -> RequestHandler:
        """Creates the handler on first use, since most runs make no request."""
        from cerco.requests.handler import RequestContext, RequestHandler

        options, recorder = self._options, self._recorder
        with self._opening:
            if self._request_handler is None:
                context = RequestContext(
                    host=self._host,
                    run=recorder.run,
                    workspace=recorder.workspace,
                    agent=options.agent or "",
                    policy=recorder.policy,
                    policy_file=self._policy_file(),
                    shared_folder=self._shared_folder,
                    perimeter=lambda: self._access.launch.policy,
                    apply=self._access.apply,
                    audit=recorder.audit,
                    on_request=options.on_request,
                    keeps_running=options.keeps_running,
                    say=self._say,
                    has_terminal=options.is_attached,
                )
                self._request_handler = RequestHandler(context)
            return self._request_handler

    def close(self) -> None:
        with self._opening:
            if self._request_handler:
                self._request_handler.close()

    def _asks_for_blocked_hosts(self) -> bool:
        """With `ask` the connection has made a request already. A callback hears only of what was
        asked for, and within another sandbox no person could answer."""
        options, access = self._options, self._access
        is_left_to_others = options.ask or options.on_request or self._host.is_sandboxed
        if is_left_to_others or not options.has_person:
            return False
        return access.has_run and not access.is_closed and access.launch.has_proxy

    def _shared_folder(self) -> str:
        return self._access.launch.instance.files_on_host

    def _say(self, message: str) -> None:
        say_meanwhile(message, self._access.launch.instance.terminal)

    def _policy_file(self) -> str | None:
        policy = self._options.policy
        if policy is None:
            return f"{self._recorder.workspace}/{PROJECT_FILE}"
        return absolute(policy) if isinstance(policy, str) else policy.file
