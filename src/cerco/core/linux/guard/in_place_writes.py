"""Lets ordinary tools write certain judged files in place, which a read-only mount would refuse.

- An editor's settings are mostly inert, and husky writes all of its hooks anew at each
  `npm install`. Such a file loses its mount when a command opens it to write, and is then judged
  like a new one. That gives nothing away, as a command could have removed it first.
- A hook in `.git/hooks` cannot be removed, and keeps its mount. But `pre-commit install` and its
  like write the same bytes there again. They get a copy, which is judged when they have closed it.
"""

import contextlib
import os
import sys

from cerco.core.denials import Denial
from cerco.core.host.files import read_small
from cerco.core.host.paths import parent_of
from cerco.core.judge.inputs import DiskTree
from cerco.core.judge.inventory import Item
from cerco.core.judge.verdict import Version
from cerco.core.linux.guard.judged import JudgedFiles, has_writer

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

_OF_HOOK_MANAGERS = (b"pre_commit", b"lefthook", b"SIMPLE_GIT_HOOKS", b"husky", b"git lfs")
_FLAGS_FOR_COPY = os.O_ACCMODE | os.O_TRUNC | os.O_APPEND


def may_lose_its_mount(path: str) -> bool:
    if path.endswith("/.vscode/settings.json"):
        return True
    with contextlib.suppress(OSError):  # a tool marks the folder of its own output so
        return read_small(f"{parent_of(path)}/.gitignore", 16).strip() == b"*"
    return False


class HookCopies:
    """The copies that commands write in place of mounted hooks."""

    def __init__(self, judged: JudgedFiles) -> None:
        self._judged = judged
        self.open_copies: dict[str, tuple[str, Version]] = {}  # by hook: its copy, and how it began

    def open(self, item: Item, hook: Version, flags: int) -> int | None:
        """Returns a descriptor of a new copy, or None unless a tool manages this hook."""
        is_managed = item.role == "hook" and any(word in hook.content for word in _OF_HOOK_MANAGERS)
        if not is_managed or item.path in self.open_copies:
            return None
        copy = self._judged.holder.copy(item, hook._replace(mode=0o600))
        self.open_copies[item.path] = (copy, hook)
        return os.open(copy, flags & _FLAGS_FOR_COPY)

    def judge(self, *, is_final: bool) -> tuple[list[tuple[str, Version]], list[Denial]]:
        """Judge the copies that are closed. Returns the new versions that pass, and the denials."""
        passed, denials = [], []
        for path, (copy, before) in list(self.open_copies.items()):
            if not is_final and has_writer(copy):
                continue
            del self.open_copies[path]
            after = DiskTree(is_contested=False).version(copy)
            with contextlib.suppress(OSError):
                os.unlink(copy)
            if after and after.content != before.content and self._judged.items_at(path):
                after = after._replace(mode=before.mode)
                verdict, refusals = self._judged.offer(path, after)
                denials += refusals
                if not verdict.reason:
                    passed.append((path, after))
        return passed, denials
