"""Telling the person that a run has changed where their next `git push` goes.

`git remote set-url` is ordinary work, so it is not held. But it is easy to miss, and the push would
send the whole repository to an address that the agent chose.
"""

from __future__ import annotations

import contextlib

from cerco.core.git.gitconfig import Setting, parse_leniently
from cerco.core.host.files import read_small
from cerco.core.host.text import printable
from cerco.core.judge.inventory import CONFIG_NAMES
from cerco.core.judge.settings import REMOTE_NAMES, folder_named_by
from cerco.core.judge.verdict import LARGEST_JUDGED
from cerco.core.policy.perimeter import Perimeter


class Remotes:
    """Describes how a run has changed git's remotes. Create it before the first command runs."""

    def __init__(self, perimeter: Perimeter) -> None:
        self._paths = [f"{root}/{name}" for root in perimeter.git_roots for name in CONFIG_NAMES]
        self._before = self._read()

    def describe_changes(self) -> list[str]:
        if (after := self._read()) == self._before:
            return []
        return _about_redirections(_settings_in(self._before), _settings_in(after))

    def _read(self) -> list[bytes]:
        configs = []
        for path in self._paths:
            with contextlib.suppress(OSError):
                configs.append(read_small(path, LARGEST_JUDGED))
        return configs


def _settings_in(configs: list[bytes]) -> list[Setting]:
    return [setting for config in configs for setting in parse_leniently(config)]


def _about_redirections(before: list[Setting], after: list[Setting]) -> list[str]:
    """One line for each new address of a remote that was there, or that git uses unasked."""
    earlier = {(each.subsection, each.value) for each in _addresses(before)}
    remotes = {name for name, _ in earlier}
    changed = [
        each.value or ""
        for each in _addresses(after)
        if each.subsection in remotes and (each.subsection, each.value) not in earlier
    ]
    usual = _destinations(before)
    new = [each for each in (*changed, *_destinations(after)) if each not in usual]
    return [
        f"this run has pointed git at {printable(address)}, where your next push may go. Check it "
        "with `git remote -v`."
        for address in dict.fromkeys(new)
        if earlier and folder_named_by(address) is None
    ]


def _destinations(settings: list[Setting]) -> list[str]:
    """The addresses that git uses when no remote is named."""
    names = ["origin", *(each.value or "" for each in settings if each.pattern in REMOTE_NAMES)]
    found = [each.value or "" for each in _addresses(settings) if each.subsection in names]
    return [*found, *(name for name in names if ":" in name)]  # an address can stand for a name


def _addresses(settings: list[Setting]) -> list[Setting]:
    return [each for each in settings if each.pattern in ("remote.*.url", "remote.*.pushurl")]
