"""Moves Claude Code's "don't ask again" answers from the project to its private settings.

It saves the answer in the project's `.claude/settings.local.json`, which the person's own copy
obeys too. An answer that was given within a perimeter must not count outside it. So the project's
file stays as it was, and the change is made to the agent's private settings instead.
"""

import json
from typing import Any

from cerco.core.agent_files import change_settings
from cerco.core.host.folders import BEHIND_PRIVATE, kept_folder_in
from cerco.core.judge.verdict import Version
from cerco.core.policy.dotfiles.agents import CLAUDE_SETTINGS
from cerco.core.posix.home_lock import reachable

# What its prompts and menus save there. Any other change, such as a hook, is held as usual.
_ANSWERS = """
    permissions enabledMcpjsonServers disabledMcpjsonServers enableAllProjectMcpServers outputStyle
    spinnerTipsEnabled prefersReducedMotion
"""


def keep_inside(state_folder: str, workspace: str, before: Version | None, after: Version) -> bool:
    """Returns whether the change from one version to the other held only answers, and was kept."""
    if after.kind != "file" or (before and before.kind != "file"):
        return False
    try:
        old, new = json.loads((before and before.content) or b"{}"), json.loads(after.content)
        if not (isinstance(old, dict) and isinstance(new, dict)):
            return False
        changed = {key for key in {*old, *new} if old.get(key) != new.get(key)}
        if not changed.issubset(_ANSWERS.split()):
            return False
        kept_folder = kept_folder_in(state_folder, workspace)
        with reachable(kept_folder, f"{kept_folder}/{BEHIND_PRIVATE}/cache") as cache:
            return change_settings(cache, CLAUDE_SETTINGS, _beyond(old, new), _beyond(new, old))
    except (OSError, ValueError, RecursionError):
        return False


def _beyond(one: Any, other: Any) -> Any:
    """What only `one` has. The project's own rules are not copied, so that it can withdraw them."""
    if isinstance(one, dict) and isinstance(other, dict):
        return {k: _beyond(v, other.get(k)) for k, v in one.items() if v != other.get(k)}
    if isinstance(one, list) and isinstance(other, list):
        known = set(map(repr, other))
        return [each for each in one if repr(each) not in known]
    return one
