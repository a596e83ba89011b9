"""What the three backends compile to, and what they all refuse."""

import sys
from collections.abc import Mapping, Sequence

from cerco.backends.windows.entries import AccessEntry
from cerco.backends.windows.layout import Kind, WindowsLayout
from cerco.core import coverage
from cerco.core.backend import Instance, LaunchOptions, Overlay, UnavailableError
from cerco.core.coverage import Coverage
from cerco.core.host import runtime
from cerco.core.host.disk import Disk
from cerco.core.host.text import printable
from cerco.core.policy.perimeter import Perimeter
from cerco.errors import BackendError
from cerco.windows_host import winpaths

_MOST_SIDS = 1000


class WindowsPlan(WindowsLayout):
    def launch(self, run: str, *, terminal: bool, launch_options: LaunchOptions) -> Instance:
        require_windows(self.kind)
        refuse_observing(self.kind, launch_options)
        from cerco.backends.windows.launch import launch

        return launch(self, run, launch_options)


def require_windows(backend: str) -> None:
    if sys.platform != "win32":
        raise UnavailableError(f"the {backend} backend needs Windows", "Leave out --backend.")


def refuse_observing(backend: str, launch_options: LaunchOptions) -> None:
    if launch_options.opens_network or (
        launch_options.observation and launch_options.observation.watches_files
    ):
        raise BackendError(
            f"the {backend} backend cannot watch what a command does, which the learn and "
            "permissive modes need. Use --mode enforce; `cerco explain` judges a single access."
        )


def refuse_review(backend: str, overlay: Overlay | None) -> None:
    if overlay:
        raise BackendError(
            f"the {backend} backend cannot hold changes back, which --review needs. "
            "Use --checkpoint, which lets you undo them afterwards."
        )


def own_programs(disk: Disk) -> list[str]:
    """What `cerco request`, and the account's runner, need to read."""
    paths = [*runtime.interpreter_paths(), runtime.PACKAGE_FOLDER]
    return sorted({disk.resolve(path).path for path in paths})


def assemble(
    kind: Kind,
    perimeter: Perimeter,
    disk: Disk,
    entries: Sequence[AccessEntry],
    gaps: Mapping[str, Coverage],
    warning: str | None = None,
) -> WindowsPlan:
    rules, gaps = perimeter.rules, dict(gaps)
    for rule in rules:
        is_grant = rule.level == "write" or (rule.name == "files.read" and kind != "windows-token")
        if is_grant and winpaths.is_share(rule.path):
            raise BackendError(
                f"the {kind} backend cannot grant {printable(winpaths.native(rule.path))}: a "
                "share's server knows nothing of its token. Use a local drive, or --backend wsl."
            )
        is_missing = rule.level == "write" and not disk.entry(rule.path).exists
        if is_missing and rules.above(rule.path).level != "write":
            warning = f"{perimeter.short(rule.path)} is granted but does not exist; create it first"
            gaps.setdefault("files.grants", coverage.partial(warning))
    plan = WindowsPlan(kind, perimeter, entries, coverage.complete(gaps, perimeter.plain), warning)
    if len(plan.sids) > _MOST_SIDS:
        raise BackendError(
            f"the {kind} backend would need {len(plan.sids)} SIDs for this policy, and gives a "
            f"token at most {_MOST_SIDS}. Deny a folder instead of many files in it."
        )
    return plan
