"""Finding the files in which tools keep their settings, and where their copies go."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence

from cerco.core.host import fs
from cerco.core.host.disk import Disk
from cerco.core.host.files import read_small
from cerco.core.host.folders import Host
from cerco.core.host.paths import ancestors, child_of, name_of, parent_of, search_path
from cerco.core.policy.dotfiles import KINDS, Dotfile
from cerco.core.policy.loader.view import as_seen, may_copy
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.presets import WITH_SETTINGS, combined, expand_paths
from cerco.core.policy.rules import RuleTable

# These get no copy, but people put passwords in them, and they lie in folders that are shown.
_OTHER_SYSTEM_FILES = """
    /etc/environment ~/.nvm/.npmrc ~/.nvm/versions/node/*/etc/npmrc
    $NVM_DIR/versions/node/*/etc/npmrc $data/fnm/node-versions/*/installation/etc/npmrc
    $data/mise/installs/node/*/etc/npmrc ~/.pyenv/versions/*/pip.conf
    ~/.sdkman/candidates/maven/*/conf/settings.xml $data/pipx/venvs/*/pipx_metadata.json
    $data/uv/tools/*/uv-receipt.toml $VIRTUAL_ENV/bin/postactivate $CONDA_PREFIX/conda-meta/state
    $CONDA_PREFIX/etc/conda/activate.d/*
"""
SYSTEM_FILES = " ".join([_OTHER_SYSTEM_FILES, *(kind.system for kind in KINDS.values())])
_SIGNS_OF_SECRETS = (b"@", b"token", b"passw", b"passphrase", b"secret", b"auth", b"key", b"/t/")
_LARGEST_FILE = 1 << 20


def file_holds_secret(path: str) -> bool:
    """This runs at every start, so the patterns are compiled only for a file that may match."""
    try:
        content = read_small(path, _LARGEST_FILE).replace(b"\0", b"")
    except OSError:
        return False
    # The comments that Maven's file comes with are full of example passwords.
    first, *rest = content.split(b"<!--")
    content = b"".join([first, *(each.partition(b"-->")[2] for each in rest)]).lower()
    if not any(sign in content for sign in _SIGNS_OF_SECRETS):
        return False
    from cerco.core.policy.dotfiles.secrets import holds_secret

    return any(map(holds_secret, os.fsdecode(content).splitlines()))


def remembers_login(store: str) -> bool:
    """pre-commit keeps the whole URL of each hook's repository, in its index and in each clone."""
    try:
        index = read_small(f"{store}/db.db", 16 * _LARGEST_FILE)
    except OSError:
        return False
    urls = index.replace(b"https://", b"http://").split(b"http://")[1:]
    return any(b"@" in url.partition(b"/")[0] for url in urls)


def harmless_above_workspace(perimeter: Perimeter) -> list[str]:
    """The settings above the workspace that hold no sign of a secret, and so may be granted.

    Cargo and version managers search those folders. Without mounts they come upon the person's own
    files there, and give up if those cannot be read.
    """
    above = set(ancestors(perimeter.workspace))
    return [
        path
        for dotfile in perimeter.dotfiles
        if dotfile.kind in ("cargo", "versions")
        for path in dotfile.sources
        if parent_of(path).removesuffix("/.cargo") in above
        and may_copy(perimeter, path, is_source=False)
        and _is_plainly_harmless(path)
    ]


def _is_plainly_harmless(path: str) -> bool:
    try:
        content = read_small(path, _LARGEST_FILE).lower()
    except OSError:
        return False
    return not any(sign in content for sign in (*_SIGNS_OF_SECRETS, b"env", b"proxy", b"\0"))


def moved_variables(
    table: RuleTable, presets: Sequence[str], host: Host, disk: Disk
) -> dict[str, str]:
    """The variables that move a tool's folder to a place that takes its writes inside."""
    found = {}
    for template in combined(presets, "moves").split():
        name = template.partition("/")[0].removeprefix("$")
        for path in expand_paths(template, host.folders, host.environ):
            if table.governing(disk.resolve(path).path).takes_writes:
                found[name] = host.environ[name]
    return found


def find_dotfiles(
    table: RuleTable,
    workspace: str,
    presets: Sequence[str],
    registries: Collection[str],
    host: Host,
    disk: Disk,
) -> Iterator[Dotfile]:
    """The settings that need a copy in the private home, because the sandbox cannot see them."""
    if table.governing(disk.resolve(host.folders.home).path).is_readable:
        return
    takes_all = not set(WITH_SETTINGS).isdisjoint(presets)
    passed = {*combined(presets, "passes").split(), *moved_variables(table, presets, host, disk)}
    environ_inside = {name: value for name, value in host.environ.items() if name in passed}

    def on_host(templates: str) -> list[str]:
        return expand_paths(templates, host.folders, host.environ)

    def first_inside(templates: str, *rules: str) -> str:
        """The first of these places that one of the named rules governs."""
        named = expand_paths(templates, host.folders, environ_inside)
        paths = (as_seen(path, table, disk) for path in named)
        return next((path for path in paths if table.governing(path).name in rules), "")

    for name, kind in KINDS.items():
        is_for_registry = kind.registry in registries
        if not (takes_all or is_for_registry):
            continue
        own = on_host(kind.instead) or on_host(kind.sources)
        found = existing_files([*on_host(kind.system), *own], disk)
        sources = tuple(path for path in found if not _is_shown(path, table, disk))
        has_store = kind.stores and _is_in_use(name, workspace, host, disk)
        store = first_inside(kind.stores, "home", "store") if has_store else ""
        if not (sources or store):
            continue
        if sys.platform == "win32":  # only HOME leads to the private home there
            folder = first_inside("~", "default", "strict") if kind.folders == "~" else ""
        else:
            folder = first_inside(kind.folders, "home")
        if folder:
            yield Dotfile(name, sources, folder, store, is_for_registry)


def _is_in_use(program: str, workspace: str, host: Host, disk: Disk) -> bool:
    """Whether a package manager for Node.js is on PATH, or the project may call for one."""
    programs = (f"{folder}/{program}" for folder in search_path(host.environ))
    return any(disk.entry(path).exists for path in (f"{workspace}/package.json", *programs))


def _is_shown(path: str, table: RuleTable, disk: Disk) -> bool:
    real, links = disk.resolve(path)
    return all(table.governing(step).is_readable for step in (real, *links))


def existing_files(paths: Iterable[str], disk: Disk) -> list[str]:
    """A `*` stands for any ending of one name."""
    found = []
    for path in paths:
        start, star, rest = path.rpartition("*")
        if star and rest[:1] in ("", "/") and not disk.entry(start + star).exists:
            found += [each + rest for each in _starting_with(start, disk)]
        else:
            found.append(path)
    return list(filter(fs.path.isfile, dict.fromkeys(found)))


def _starting_with(start: str, disk: Disk) -> list[str]:
    folder, beginning = parent_of(start + "*"), name_of(start + "*")[:-1]
    return [child_of(folder, name) for name in disk.names(folder) if name.startswith(beginning)]
