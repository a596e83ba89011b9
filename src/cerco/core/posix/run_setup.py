"""What the host prepares for any sandbox: a folder for its files, a `cerco`, and a cache."""

from __future__ import annotations

import contextlib
import os

from cerco.core.host import runtime
from cerco.core.host.files import open_folder, replace_file
from cerco.core.host.homes import clear_way
from cerco.core.host.paths import name_of, parent_of
from cerco.core.policy.perimeter import Perimeter
from cerco.core.posix.home_lock import reachable

PIPE_NAME = "requests"
LAUNCHER_NAME = "cerco"


def host_folder(perimeter: Perimeter, run: str) -> str:
    """Where the host has the files that it shares with a sandbox, beside the run's journal."""
    return f"{perimeter.state_folder}/runs/{run}/shared"


def launcher() -> bytes:
    program = runtime.loading_cerco("from cerco.cli import main\nmain()")
    words = (runtime.interpreter(), "-I", "-S", "-c", program)
    quoted = " ".join("'" + word.replace("'", "'\\''") + "'" for word in words)
    return os.fsencode(f'#!/bin/sh\nexec {quoted} "$@"\n')


def lacks_cerco(perimeter: Perimeter) -> bool:
    """Whether the sandbox's PATH leads to no `cerco` that can start there."""
    if "strict" in perimeter.presets:
        return True
    paths = (f"{folder}/{LAUNCHER_NAME}" for folder in perimeter.env["PATH"].split(":"))
    found = next((path for path in paths if os.access(path, os.X_OK)), None)
    return found is None or not perimeter.rules.governing(found).is_readable


def prepare_cache(perimeter: Perimeter) -> None:
    with reachable(perimeter.kept_folder, perimeter.private_cache) as cache:
        with contextlib.suppress(FileNotFoundError), open_folder(parent_of(cache)) as above:
            os.chmod(name_of(cache), 0o700, dir_fd=above)  # an agent may have locked itself out
        for relative, content in perimeter.cache_files.items():
            clear_way(cache, f"/{relative}", is_folder=False)
            with open_folder(parent_of(f"{cache}/{relative}"), create=True) as folder:
                replace_file(name_of(relative), content, dir_fd=folder)
