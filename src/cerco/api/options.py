"""What a sandbox is asked to be."""

import sys
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

from cerco.core import coverage
from cerco.core.host.text import did_you_mean, quoted
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.settings import Source
from cerco.errors import PolicyError, UsageError

if TYPE_CHECKING:
    from cerco.core.linux.head_start import HeadStart
    from cerco.core.policy.disposable import Disposable
    from cerco.requests.request import Callback
else:
    # A quoted annotation would start Python's compiler, which takes a millisecond.
    Callback = Disposable = HeadStart = object

MODES = ("enforce", "learn", "permissive")


class Options(NamedTuple):
    workspace: str = "."
    policy: Source | str | None = None
    flags: Source | None = None
    backend: str | None = None
    mode: str = "enforce"
    accept_weaker: Collection[str] = ()
    ask: bool = False  # a blocked connection waits for an answer
    agent: str | None = None  # a label for the audit log
    on_request: Callback | None = None
    keeps_running: bool = False  # whether a second command may follow
    opens_terminals: bool = False  # whether each command may get a terminal of its own
    checkpoint: bool | None = None  # None leaves it to the policy, and keeps it within a budget
    review: bool = False
    meanwhile: Callable[[], None] | None = None  # work for while the sandbox boots
    head_start: HeadStart | None = None
    may_fork: bool = False  # this process is Cerco's own, so it may spread work over two cores
    tells_at_once: bool = False  # say on standard error what is held while a command runs
    has_person: bool = True  # whether a blocked host becomes a request
    files: Mapping[str, bytes] = {}  # put in the instance's `files_folder`, read-only
    waived: Collection[str] = ()  # accepted whatever the ceiling forbids; only for the probes
    disposable: Disposable | None = None
    perimeter: Perimeter | None = None  # for a fork, which keeps the policy of its origin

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
