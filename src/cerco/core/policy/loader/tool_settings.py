"""Finding the files in which tools keep their settings, and where their copies go."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator

from cerco.core.host import fs
from cerco.core.host.disk import Disk
from cerco.core.host.files import read_small
from cerco.core.host.paths import ancestors, child_of, name_of, parent_of
from cerco.core.policy.dotfiles import KINDS, Dotfile
from cerco.core.policy.loader.view import as_seen, may_copy
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import RuleTable

Expand = Callable[[str], Iterable[str]]  # from templates, as `presets` describes them, to paths

# These get no copy, but people put passwords in them, and they lie in folders that are shown.
_OTHER_SYSTEM_FILES = """
    /etc/environment ~/.nvm/.npmrc ~/.nvm/versions/node/*/etc/npmrc
    $NVM_DIR/versions/node/*/etc/npmrc $data/fnm/node-versions/*/installation/etc/npmrc
    $data/mise/installs/node/*/etc/npmrc ~/.pyenv/versions/*/pip.conf
    ~/.sdkman/candidates/maven/*/conf/settings.xml $data/pipx/venvs/*/pipx_metadata.json
    $data/uv/tools/*/uv-receipt.toml $VIRTUAL_ENV/bin/postactivate $CONDA_PREFIX/conda-meta/state
    $CONDA_PREFIX/etc/conda/activate.d/*
"""
_SIGNS_OF_SECRETS = (b"@", b"token", b"passw", b"passphrase", b"secret", b"auth", b"key", b"/t/")
_LARGEST_FILE = 1 << 20


def system_files_with_secrets(expand: Expand, disk: Disk) -> Iterator[str]:
    templates = " ".join([_OTHER_SYSTEM_FILES, *(kind.system for kind in KINDS.values())])
    return filter(_holds_secret, existing_files(expand(templates), disk))


def _holds_secret(path: str) -> bool:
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
    """Cargo and version managers search the folders above the workspace. Without mounts they come
    upon the person's own files there, and give up if those cannot be read."""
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


def find_dotfiles(
    table: RuleTable,
    disk: Disk,
    *,
    on_host: Expand,
    inside: Expand,  # knows only the variables that the sandbox gets
    registries: Collection[str],
    takes_all: bool,
    is_in_use: Callable[[str], bool],
) -> Iterator[Dotfile]:
    """A file that is shown as it is needs no copy."""

    def first(templates: str, *rules: str) -> str:
        paths = (as_seen(path, table, disk) for path in inside(templates))
        return next((path for path in paths if table.governing(path).name in rules), "")

    for name, kind in KINDS.items():
        is_for_registry = kind.registry in registries
        if not (takes_all or is_for_registry):
            continue
        own = kind.instead if any(on_host(kind.instead)) else kind.sources
        found = existing_files(on_host(f"{kind.system} {own}"), disk)
        sources = tuple(path for path in found if not _is_shown(path, table, disk))
        store = first(kind.stores, "home", "store") if kind.stores and is_in_use(name) else ""
        if not (sources or store):
            continue
        if sys.platform == "win32":  # only HOME leads to the private home there
            folder = first("~", "default", "strict") if kind.folders == "~" else ""
        else:
            folder = first(kind.folders, "home")
        if folder:
            yield Dotfile(name, sources, folder, store, is_for_registry)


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
