"""Finding and reading the policies that apply to a workspace."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence

from cerco.core.git.checkouts import tops_above
from cerco.core.host import fs
from cerco.core.host.disk import Disk
from cerco.core.host.folders import PROJECT_FILE, Host
from cerco.core.host.paths import ancestors, is_within, name_of, parent_of
from cerco.core.host.text import printable
from cerco.core.policy.loader import displaced
from cerco.core.policy.loader.policy_file import read_policy_file
from cerco.core.policy.loader.trust import TrustStore, trust_command
from cerco.core.policy.loader.workspace import absolute
from cerco.core.policy.settings import Settings, Source
from cerco.errors import PolicyError, TrustError

_DISPLACED = " (as before a checkout)"
if sys.platform == "win32":
    from cerco.windows_host.account import system_drive

    # Not %ProgramData%, which the user could set to a folder that has none.
    CEILING_FILE = f"{system_drive()}/ProgramData/cerco/ceiling.toml"
else:
    CEILING_FILE = "/etc/cerco/ceiling.toml"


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


def gather_sources(
    workspace: str,
    policy: Source | str | None,
    host: Host,
    disk: Disk,
    trust: TrustStore,
    *,
    as_given: bool = False,
) -> list[Source]:
    """The user's own config, then the project's files or the policy given instead of them.

    With `as_given`, that policy is taken as it is, even if a checkout has displaced the person's.
    """
    user_file = f"{host.config_folder}/{PROJECT_FILE}"
    sources = []
    if not (isinstance(policy, Source) and policy.file == user_file):
        in_home = user_file.removeprefix(host.folders.home + "/")
        label = user_file if in_home == user_file else f"~/{in_home}"
        sources += _optional(user_file, label, workspace, disk, trust)
    if policy is None:
        return sources + _project_files(workspace, host, disk, trust)
    named = policy if isinstance(policy, str) else policy.file
    if named and not as_given and (kept := _displaced(absolute(named), PROJECT_FILE, disk, trust)):
        return sources + kept
    return [*sources, _load(policy, policy, trust) if isinstance(policy, str) else policy]


def _project_files(workspace: str, host: Host, disk: Disk, trust: TrustStore) -> list[Source]:
    sources = []
    # Every file on the way counts, so that a new one in a subfolder cannot hide another's denies.
    # Nor can a new `.git` there: an outer repository grants nothing, but it still denies.
    tops = tops_above(workspace, host, disk) or [workspace]
    for depth, folder in reversed(list(enumerate(ancestors(workspace), 1))):
        if is_within(folder, tops[-1]):
            path, label = f"{folder}/{PROJECT_FILE}", "../" * depth + PROJECT_FILE
            for source in _optional(path, label, folder, disk, TrustStore(folder, host, disk)):
                is_outer = not is_within(folder, tops[0])
                sources.append(_from_above(_denies_of(source) if is_outer else source, workspace))
    return sources + _optional(f"{workspace}/{PROJECT_FILE}", PROJECT_FILE, workspace, disk, trust)


def nearest_project(workspace: str, host: Host, disk: Disk) -> str:
    """The folder of the nearest project file that applies; the workspace if there is none."""
    top = next(iter(tops_above(workspace, host, disk)), workspace)
    folders = (each for each in (workspace, *ancestors(workspace)) if is_within(each, top))
    return next(
        (each for each in folders if disk.entry(f"{each}/{PROJECT_FILE}").exists), workspace
    )


def _load(path: str, label: str, trust: TrustStore) -> Source:
    source = read_policy_file(path, label)
    if (settings := trust.known_settings(source)) is not None:
        return source._replace(settings=settings)
    from cerco.core.policy.model import parse

    return parse(source)


def _optional(path: str, label: str, workspace: str, disk: Disk, trust: TrustStore) -> list[Source]:
    if kept := _displaced(path, label, disk, trust):
        return kept
    folder, _, name = path.rpartition("/")
    folder = disk.resolve(folder).path
    # A folder that cannot be searched may hold denies, so that is an error, not an absence.
    if disk.entry(f"{folder}/{name}").kind != "missing":
        return [_load(path, label, trust)]
    if trust.has_record(path):
        command = trust_command(Source(printable(label), Settings(), path), workspace)
        raise TrustError(
            f"{printable(label)} was trusted, and is gone. Restore it, or run "
            f"`{command} --revoke` to go on without it."
        )
    return []


def _displaced(path: str, label: str, disk: Disk, trust: TrustStore) -> list[Source]:
    """If a sandbox's checkout has replaced the file: the person's version, and the new denies."""
    place = f"{disk.resolve(parent_of(path)).path}/{name_of(path)}"
    if not displaced.is_noted(trust.state_folder, place):
        return []
    from cerco.core.policy.model import parse

    present = read_policy_file(path, label) if disk.entry(place).exists else None
    content = displaced.persons_version(trust.state_folder, place, present and present.content)
    if content is None:
        return []
    found = [parse(Source(f"{printable(label)}{_DISPLACED}", Settings(), path, content))]
    if present:
        with contextlib.suppress(PolicyError):
            found.append(_denies_of(parse(present))._replace(file=None, folder=parent_of(place)))
    return found


def displaced_warnings(sources: Sequence[Source]) -> list[str]:
    return [
        f"a checkout has replaced {source.label.removesuffix(_DISPLACED)}, but your version stays "
        "in force. To use what is there now: cerco trust"
        for source in sources
        if source.label.endswith(_DISPLACED)
    ]


def _denies_of(source: Source) -> Source:
    kept = {name: getattr(source.settings, name) for name in ("deny", "deny_hosts", "deny_exec")}
    return source._replace(settings=Settings(**kept))


def _from_above(source: Source, workspace: str) -> Source:
    """Adapts a project's file that lies above the workspace.

    Its file rules start from `Source.folder`, but these two keys are read from the workspace.
    """
    folder, settings = source.folder or parent_of(source.file or ""), source.settings
    inner = workspace[len(folder) + 1 :] + "/"
    exclude = [
        each.removeprefix(inner) for each in settings.exclude if each.startswith((inner, "**/"))
    ]
    banned = [
        fs.path.join(folder, each) if "/" in each and each[0] != "~" else each
        for each in settings.deny_exec
    ]
    settings = settings._replace(exclude=exclude, deny_exec=banned)
    return source._replace(settings=settings, folder=folder)
