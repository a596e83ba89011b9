"""Reading one policy file, with a clear error for each way in which that can fail."""

from __future__ import annotations

import errno

from cerco.core.host import fs
from cerco.core.host.files import read_small
from cerco.core.host.text import printable
from cerco.core.policy.loader.workspace import absolute
from cerco.core.policy.settings import Settings, Source
from cerco.errors import PolicyError

LARGEST_POLICY = 1 << 20
_FIXES = {
    errno.ENOENT: "does not exist. Check the path, or run `cerco init` to write a policy.",
    errno.EFBIG: "is larger than 1 MiB, which no policy needs. Use folders or globs, not lists.",
    errno.EINVAL: "is not a regular file. Name a TOML or JSON file.",
    errno.EACCES: "cannot be read (permission denied). Check its owner and mode.",
}


def read_policy_file(named: str, label: str | None = None) -> Source:
    """A file's source, not yet parsed."""
    if not named:
        raise PolicyError("the policy's path is empty. Name a TOML or JSON file.")
    path, label = absolute(named), printable(label or named)
    try:
        return Source(label, Settings(), path, read_small(path, LARGEST_POLICY))
    except OSError as error:
        problem = _FIXES.get(error.errno or 0, f"cannot be read ({error.strerror}).")
        if error.errno in (errno.ENOENT, errno.ELOOP) and fs.path.islink(path):
            problem = "is a link that leads nowhere. Restore its target, or remove the link."
        raise PolicyError(f"the policy {label} {problem}") from None
