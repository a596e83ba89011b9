"""The person's own ignore patterns, which git applies in every repository."""

import contextlib

from cerco.core.git.gitconfig import LARGEST_CONFIG, file_named_by
from cerco.core.host.disk import Disk
from cerco.core.host.files import open_folder, read_small
from cerco.core.host.folders import Host
from cerco.core.host.paths import name_of, parent_of
from cerco.core.judge.inventory import expand
from cerco.core.policy.loader.git_keys import GitSettings
from cerco.core.policy.loader.view import may_copy
from cerco.core.policy.perimeter import Perimeter


def own_ignore_patterns(top: str, perimeter: Perimeter, host: Host, disk: Disk) -> bytes:
    """The content of `core.excludesFile` for this work tree, if a sandbox may know it."""
    named = file_named_by(GitSettings(top, host, disk).value_here("core.excludesfile"))
    usual = f"{host.folders.config}/git/ignore"
    written = expand(named, top, host.folders.home) if named else usual
    path = disk.resolve(written).path
    if perimeter.rules.governing(path).is_readable or may_copy(perimeter, written, is_source=False):
        with contextlib.suppress(OSError), open_folder(parent_of(path)) as folder:
            return read_small(name_of(path), LARGEST_CONFIG, dir_fd=folder)
    return b""
