"""Finding and reading the policies that apply to a workspace."""

import errno
import sys

from cerco.errors import PolicyError, TrustError
from cerco.host import fs
from cerco.host.disk import Disk
from cerco.host.files import read_small
from cerco.host.folders import Host
from cerco.host.text import printable
from cerco.policy.loader.trust import TrustStore, trust_command
from cerco.policy.loader.workspace import absolute
from cerco.policy.settings import PROJECT_FILE, Settings, Source

LARGEST_POLICY = 1 << 20
if sys.platform == "win32":
    from cerco.host.windows.account import system_drive

    # Not %ProgramData%, which the user could set to a folder that has none.
    CEILING_FILE = f"{system_drive()}/ProgramData/cerco/ceiling.toml"
else:
    CEILING_FILE = "/etc/cerco/ceiling.toml"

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


def find_ceiling(disk: Disk) -> str | None:
    """The ceiling's path, unless it is certain that there is none."""
    try:
        fs.lstat(CEILING_FILE)
    except (FileNotFoundError, NotADirectoryError):
        # A link to a folder that is gone, such as an unmounted share, may have led to one.
        folder = CEILING_FILE.rpartition("/")[0]
        if not disk.entry(folder).target or fs.path.isdir(folder):
            return None
    except OSError:
        pass
    return CEILING_FILE


def gather(
    workspace: str, policy: Source | str | None, host: Host, disk: Disk, trust: TrustStore
) -> list[Source]:
    """The user's own config, then the project's file or the policy given instead of it."""

    def load(path: str, label: str) -> Source:
        source = read_policy_file(path, label)
        if (settings := trust.known_settings(source)) is not None:
            return source._replace(settings=settings)
        from cerco.policy.model import parse

        return parse(source)

    def optional(path: str, label: str) -> list[Source]:
        folder, _, name = path.rpartition("/")
        folder = disk.resolve(folder).path
        # A folder that cannot be searched may hold denies, so that is an error, not an absence.
        if disk.entry(f"{folder}/{name}").kind != "missing":
            return [load(path, label)]
        if trust.has_record(path):
            command = trust_command(Source(printable(label), Settings(), path), workspace)
            raise TrustError(
                f"{printable(label)} was trusted, and is gone. Restore it, or run "
                f"`{command} --revoke` to go on without it."
            )
        return []

    user_file = f"{host.config_folder}/{PROJECT_FILE}"
    is_given = isinstance(policy, Source) and policy.file == user_file
    in_home = user_file.removeprefix(host.folders.home + "/")
    label = user_file if in_home == user_file else f"~/{in_home}"
    sources = [] if is_given else optional(user_file, label)
    if policy is None:
        return sources + optional(f"{workspace}/{PROJECT_FILE}", PROJECT_FILE)
    return [*sources, load(policy, policy) if isinstance(policy, str) else policy]
