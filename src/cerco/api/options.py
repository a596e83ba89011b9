"""The options with which a sandbox is started."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping

from cerco.core import coverage
from cerco.core.host.light_typing import TYPE_CHECKING, NamedTuple
from cerco.core.host.text import did_you_mean, quoted
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.settings import Source
from cerco.errors import PolicyError, UsageError

if TYPE_CHECKING:
    from os import PathLike

    from cerco.core.policy.disposable import DisposableSpec
    from cerco.requests.request import Callback

MODES = ("enforce", "learn", "permissive")
# A command with this in place of a program's name runs `file_worker`.
FILE_WORKER = "cerco:files"


class Options(NamedTuple):
    """Every way in makes one of these. A keyword of `Sandbox`, or a flag of `cerco run`, reaches
    the field of the same name, so a new option needs only its field and its declaration there."""

    workspace: str = "."
    policy: Source | str | None = None
    flags: Source | None = None
    backend: str | None = None
    mode: str = "enforce"
    accept_weaker: Collection[str] = ()
    ask: bool = False  # a blocked connection waits for an answer
    agent: str | None = None  # a label for the audit log
    on_request: Callback | None = None
    checkpoint: bool | None = None  # None leaves it to the policy, and keeps it within a budget
    review: bool = False
    disposable: bool = False
    # These five are for a disposable sandbox. `starting` checks them, and makes its `spec`.
    empty: bool = False  # it has no workspace, whatever `workspace` says
    mount_at: str | PathLike[str] | None = None
    image: str | PathLike[str] | None = None
    user: str | None = None
    accounts: bool = False

    # The rest is not the user's to choose. It says how the way in will use the sandbox.
    keeps_running: bool = False  # whether a second command may follow
    opens_terminals: bool = False  # whether each command may get a terminal of its own
    is_attached: bool = False  # its one command stands in for this process, which is Cerco's own
    has_terminal: bool = False  # whether that command gets one
    has_person: bool = True  # whether a blocked host becomes a request
    files: Mapping[str, bytes] = {}  # put in the instance's `files_folder`, read-only
    waived: Collection[str] = ()  # accepted whatever the ceiling forbids; only for the probes
    spec: DisposableSpec | None = None
    perimeter: Perimeter | None = None  # for a fork, which keeps the policy of its origin

    @property
    def lacks_disposable(self) -> bool:
        """Whether an option is set that only a disposable sandbox can have."""
        is_named = (self.mount_at, self.image, self.user) != (None, None, None)
        return not self.disposable and (is_named or self.empty or self.accounts)

    def check(self) -> None:
        if self.mode not in MODES:
            hint = did_you_mean(str(self.mode), list(MODES))
            raise UsageError(f"there is no mode {quoted(str(self.mode))}. {hint}")
        if self.checkpoint and self.review:
            raise UsageError(
                "choose a checkpoint or a review, not both. Applying a review can be undone too."
            )
        if self.review and sys.platform != "linux":
            raise UsageError(
                "a review needs Linux's overlay file system. Use a checkpoint instead."
            )
        coverage.check_names(self.accept_weaker)

    def check_against_ceiling(self, perimeter: Perimeter) -> None:
        for name, is_used in (
            ("permissive", self.mode == "permissive"),
            ("accept-weaker", bool(self.accept_weaker)),
        ):
            if is_used and name in perimeter.forbidden:
                raise PolicyError(
                    f"the ceiling that your administrator set forbids {name}. Run without it."
                )
