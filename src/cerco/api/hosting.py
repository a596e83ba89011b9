"""What Cerco's own servers need of a sandbox, beyond the names that `cerco` exports.

The MCP server and the cluster run every command through `Sandbox` and `AsyncSandbox`, as any
harness does. But they start one from `Options`, which can hold the command line's flags, and they
explain its policy. This module is all that they may know of a running sandbox.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from cerco.api.aio import AsyncSandbox, async_around
from cerco.api.facts import SandboxFacts
from cerco.api.options import Options as Options
from cerco.api.session import finish_crashed_runs as finish_crashed_runs
from cerco.api.starting import start_session
from cerco.api.sync import Sandbox, sandbox_around
from cerco.core.denials import Denial
from cerco.core.host.folders import Host
from cerco.core.policy.perimeter import Perimeter

if TYPE_CHECKING:
    from cerco.requests.handler import RequestHandler


class Control(Protocol):
    """A sandbox's policy, requests and log. `Session` explains each member."""

    warnings: list[str]
    observed: list[str]

    @property
    def perimeter(self) -> Perimeter: ...
    @property
    def has_proxy(self) -> bool: ...
    @property
    def is_closed(self) -> bool: ...
    @property
    def temporary_folder(self) -> str: ...
    def upcoming_perimeter(self) -> Perimeter: ...
    def facts(self) -> SandboxFacts: ...
    def request_handler(self) -> "RequestHandler": ...
    def audit(self, event: str, **fields: object) -> None: ...
    def explain_failure(self, outputs: Sequence[bytes], cwd: str | None) -> list[Denial]: ...
    def why_ended(self) -> str | None: ...
    def get_ready(self) -> None: ...
    def restart(self) -> None: ...
    def close(self) -> Sequence[Denial]: ...
    def record_changes(self) -> list[str]: ...


def start(options: Options, host: Host | None = None) -> tuple[Sandbox, Control]:
    sandbox = sandbox_around(lambda: start_session(options, host))
    return sandbox, sandbox._session


def as_async(sandbox: Sandbox) -> AsyncSandbox:
    """The same sandbox, for an event loop."""
    return async_around(lambda: sandbox)
