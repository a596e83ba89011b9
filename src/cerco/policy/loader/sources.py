"""Finding and reading the policies that apply to a workspace."""

import errno
import os

from cerco.errors import PolicyError, TrustError
from cerco.host.disk import Disk
from cerco.host.files import read_small
from cerco.host.folders import Host
from cerco.host.text import printable
from cerco.policy.loader.trust import TrustStore
from cerco.policy.loader.workspace import absolute
from cerco.policy.settings import PROJECT_FILE, Settings, Source

LARGEST_POLICY = 1 << 20
CEILING_FILE = "/etc/cerco/ceiling.toml"

_FIXES = {
    errno.ENOENT: "does not exist. Check the path, or run `cerco init` to write a policy.",
    errno.EFBIG: "is larger than 1 MiB, which no policy needs. Use folders or globs, not lists.",
    errno.EINVAL: "is not a regular file. Name a TOML or JSON file.",
    errno.EACCES: "cannot be read (permission denied). Check its owner and mode.",
}


def read_policy_file(named: str, label: str | None = None) -> Source:
    """A file's source, not yet parsed."""
    path, label = absolute(named), printable(label or named)
    try:
        return Source(label, Settings(), path, read_small(path, LARGEST_POLICY))
    except OSError as error:
        problem = _FIXES.get(error.errno or 0, f"cannot be read ({error.strerror}).")
        raise PolicyError(f"the policy {label} {problem}") from None


def gather(
    workspace: str, policy: Source | str | None, host: Host, disk: Disk, trust: TrustStore
) -> list[Source]:
    """The user's own config, then the project's file or the policy given instead of it."""
    if os.path.lexists(CEILING_FILE):
        raise PolicyError(
            f"{CEILING_FILE} exists, but this version of Cerco cannot enforce a ceiling. "
            "Ask your administrator to upgrade Cerco or remove the file."
        )

    def load(path: str, label: str) -> Source:
        source = read_policy_file(path, label)
        if (settings := trust.known_settings(source)) is not None:
            return source._replace(settings=settings)
        from cerco.policy.model import parse

        return parse(source)

    def optional(path: str, label: str) -> list[Source]:
        folder, _, name = path.rpartition("/")
        if disk.entry(f"{disk.resolve(folder).path}/{name}").exists:
            return [load(path, label)]
        if trust.has_record(path):
            raise TrustError(
                f"{printable(label)} was trusted, and is gone. Restore it, or run "
                "`cerco trust --revoke` to go on without it."
            )
        return []

    user_file = f"{host.config_folder}/{PROJECT_FILE}"
    sources = optional(user_file, user_file.replace(host.folders.home + "/", "~/", 1))
    if policy is None:
        return sources + optional(f"{workspace}/{PROJECT_FILE}", PROJECT_FILE)
    return [*sources, load(policy, policy) if isinstance(policy, str) else policy]
