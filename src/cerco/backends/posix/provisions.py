"""What the host prepares for any sandbox: a folder for its files, a `cerco`, and a cache."""

import contextlib
import os

from cerco.host import runtime
from cerco.host.disk import look_at
from cerco.host.files import open_folder, remove_tree, replace_file
from cerco.host.paths import ancestors, name_of, parent_of
from cerco.policy.perimeter import Perimeter

PIPE_NAME = "requests"
LAUNCHER_NAME = "cerco"

# The folder above the package may be hidden, so the package is loaded by its own path.
_LAUNCH = """
import sys
from importlib import util
spec = util.spec_from_file_location("cerco", sys.argv.pop(1) + "/__init__.py")
spec.loader.exec_module(sys.modules.setdefault("cerco", util.module_from_spec(spec)))
from cerco.cli import main
main()
"""


def host_folder(perimeter: Perimeter, run: str) -> str:
    """It goes with the run's journal."""
    return f"{perimeter.state_folder}/runs/{run}/shared"


def launcher() -> bytes:
    words = (runtime.interpreter(), "-I", "-S", "-c", _LAUNCH, runtime.PACKAGE_FOLDER)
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
    with contextlib.suppress(FileNotFoundError):
        os.chmod(perimeter.private_cache, 0o700)  # an agent may have locked itself out
    for relative, content in perimeter.cache_files.items():
        clear_way(perimeter.private_cache, f"/{relative}", is_folder=False)
        with open_folder(parent_of(f"{perimeter.private_cache}/{relative}"), create=True) as folder:
            replace_file(os.path.basename(relative), content, dir_fd=folder)


def clear_way(cache: str, relative: str, *, is_folder: bool) -> None:
    """Remove whatever an earlier run left where a file or folder is to go: a link, above all."""
    for step in [*reversed(list(ancestors(relative))[:-1]), relative]:
        kind = look_at(cache + step).kind
        if kind != "missing" and kind != ("folder" if is_folder or step != relative else "file"):
            with open_folder(parent_of(cache + step)) as folder:
                remove_tree(name_of(step), dir_fd=folder)
