"""Telling the person that a run has changed where their next `git push` goes.

`git remote set-url` is ordinary work, so it is not held. But it is easy to miss, and the push would
send the whole repository to an address that the agent chose.
"""

from cerco.core.host.text import printable
from cerco.core.policy.gitconfig import Setting
from cerco.core.policy.judge.settings import REMOTE_NAMES, folder_named_by
from cerco.core.policy.loader.checkouts import read_config
from cerco.core.policy.perimeter import Perimeter


def repository_settings(perimeter: Perimeter) -> list[Setting]:
    names = ("config", "config.worktree")
    return [s for root in perimeter.git_roots for n in names for s in read_config(f"{root}/{n}")]


def about_redirections(before: list[Setting], after: list[Setting]) -> list[str]:
    """One line for each new address of a remote that was there, or that git uses unasked."""
    known = {each.value for each in _addresses(before)}
    defaults = {each.value or "" for each in after if each.pattern in REMOTE_NAMES}
    in_use = defaults | {each.subsection or "" for each in _addresses(before)} | {"origin"}
    new = [each.value or "" for each in _addresses(after) if each.subsection in in_use]
    new += [name for name in defaults if ":" in name]  # an address can stand for a remote's name
    known |= {each.value for each in before if each.pattern in REMOTE_NAMES}
    return [
        f"this run has pointed git at {printable(address)}, where your next push may go. Check it "
        "with `git remote -v`."
        for address in dict.fromkeys(new)
        if known and address not in known and folder_named_by(address) is None
    ]


def _addresses(settings: list[Setting]) -> list[Setting]:
    return [each for each in settings if each.pattern in ("remote.*.url", "remote.*.pushurl")]
