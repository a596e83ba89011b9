"""A sandbox that lasts for one attached command."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from cerco.api.session import Session
from cerco.core.backend import Command
from cerco.core.denials import Denial
from cerco.core.host.light_typing import TYPE_CHECKING

if sys.platform == "win32":
    from cerco.api.windows.attached import run_attached as run_attached
else:
    from cerco.api.attached import run_attached as run_attached

if TYPE_CHECKING:
    from cerco.api.relay import Stdio


class SingleCommandSandbox:
    def __init__(self, session: Session, argv: Sequence[bytes], cwd: str) -> None:
        self._session, self._argv, self._cwd = session, argv, cwd
        self.timeout, self.terminal = session.perimeter.timeout, session.instance.terminal
        self.terminal_grants: Sequence[str] = session.perimeter.terminal

    def spawn(self, stdio: Sequence[int | None], *, foreground: bool) -> Command:
        return self._session.spawn(self._argv, stdio, cwd=self._cwd, foreground=foreground)

    def pause(self) -> None:
        """Nothing runs inside while Cerco, and with it the guard, is stopped."""
        self._session.instance.pause()
        self._session.pause_points()

    def resume(self) -> None:
        self._session.resume_points()
        self._session.instance.resume()

    def leave(self, stdio: Stdio) -> Sequence[Denial]:
        return self._session.close()

    def explain(self, outputs: Sequence[bytes]) -> Sequence[Denial]:
        return self._session.explain_failure(outputs, self._cwd)

    def note_exit(self, status: int, limit_hit: str | None) -> None:
        self._session.note_exit(status, limit_hit)
