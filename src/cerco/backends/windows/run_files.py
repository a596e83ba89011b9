"""A run's own folders, and the variables that lead programs to them."""

import functools
import os
from collections.abc import Mapping

from cerco.backends.windows import cmdline
from cerco.backends.windows.grants import hides_profile
from cerco.backends.windows.layout import WindowsLayout
from cerco.core.host import runtime
from cerco.core.host.disk import Disk
from cerco.core.host.files import open_folder, read_small, remove_tree, replace_file
from cerco.core.host.folders import INSIDE_VARIABLE
from cerco.core.host.paths import ancestors, child_of, name_of, named_by, parent_of
from cerco.core.policy.dotfiles import Dotfile
from cerco.core.policy.dotfiles.copying import DotfileCopy
from cerco.core.policy.loader.view import may_copy
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.presets import PRESETS
from cerco.windows_host import winpaths

RUNNER = "serve.py"
_HOME = "tmp/home"
_LARGEST_SETTINGS = 1 << 20

# A batch file is read in the console's code page, so the paths come from elsewhere.
_LAUNCHER = b'@"%CERCO_PYTHON%" -I -S "%~dp0main.py" %*\r\n'


def _script(module: str, function: str) -> bytes:
    return runtime.loading_cerco(f"from {module} import {function}\n{function}()").encode()


def write(folder: str, perimeter: Perimeter, files: Mapping[str, bytes]) -> None:
    own = {"cerco.cmd": _LAUNCHER, "main.py": _script("cerco.cli", "main")}
    own[RUNNER] = _script("cerco.backends.windows.runner", "serve")
    for name in ("shared", "tmp", _HOME):
        os.mkdir(winpaths.literal(f"{folder}/{name}"))
    for name, content in {**files, **own}.items():
        with open(winpaths.literal(f"{folder}/shared/{name}"), "xb") as file:
            file.write(content)
    for dotfile in perimeter.dotfiles if hides_profile(perimeter) else ():
        read = functools.partial(_read_settings, perimeter, dotfile)
        home = f"{folder}/{_HOME}"
        copy = DotfileCopy(dotfile, perimeter.home, winpaths.written(home), read)
        for relative, text in copy.make().items():
            _put(f"{home}/{relative}", text.encode(errors="surrogateescape"))
    os.makedirs(winpaths.literal(perimeter.private_cache), exist_ok=True)
    for relative, content in perimeter.cache_files.items():
        try:
            _put(f"{perimeter.private_cache}/{relative}", content)
        except OSError:  # an earlier run left something in the way, perhaps a link
            with open_folder(perimeter.private_cache) as cache:
                remove_tree(relative.partition("/")[0], dir_fd=cache)
            _put(f"{perimeter.private_cache}/{relative}", content)
    if perimeter.agents:
        from cerco.core import agent_files

        agent_files.prepare(perimeter, home="", has_mounts=False)


def _read_settings(perimeter: Perimeter, dotfile: Dotfile, written: str) -> bytes | None:
    path = named_by(written.replace("\\", "/"))
    if not path or winpaths.is_another_share(path, perimeter.home):
        return None
    if not may_copy(perimeter, path, is_source=path in dotfile.sources):
        return None
    try:
        return read_small(path, _LARGEST_SETTINGS)
    except OSError:
        return None


def _put(path: str, content: bytes) -> None:
    with open_folder(parent_of(path), create=True) as folder:
        replace_file(name_of(path), content, dir_fd=folder)


def environment(
    plan: WindowsLayout, run: str, folder: str, system: Mapping[str, str]
) -> dict[str, str]:
    perimeter, native = plan.perimeter, winpaths.native
    temporary, shared = native(f"{folder}/tmp"), native(f"{folder}/shared")
    caches = {"PIP_CACHE_DIR": "pip", "UV_CACHE_DIR": "uv", **perimeter.cache_variables}
    moved = {
        name: native(f"{perimeter.private_cache}/{inner}".rstrip("/"))
        for name, inner in caches.items()
    }
    own = {
        INSIDE_VARIABLE: run,
        "CERCO_SHARED": shared,
        "CERCO_PYTHON": native(runtime.interpreter()),
    }
    moved |= dict.fromkeys(("TEMP", "TMP", "TMPDIR"), temporary)
    for preset in perimeter.presets:
        moved |= dict.fromkeys(PRESETS[preset].temporary.split(), temporary)
    env = cmdline.merged(system, moved, perimeter.env, own)
    env["PATH"] = ";".join(filter(None, [env.get("PATH"), shared]))
    if hides_profile(perimeter):
        # Git and npm obey HOME. USERPROFILE stays, as toolchains find their stores by it.
        if "HOME" not in perimeter.set_variables:
            env["HOME"] = native(f"{folder}/{_HOME}")
        if "GIT_CONFIG_GLOBAL" not in perimeter.set_variables:
            env.pop("GIT_CONFIG_GLOBAL", None)
    for key, value in git_settings(plan, Disk()):
        count = env.get("GIT_CONFIG_COUNT", "0")
        at = int(count) if count.isdecimal() else 0
        env[f"GIT_CONFIG_KEY_{at}"], env[f"GIT_CONFIG_VALUE_{at}"] = key, value
        env["GIT_CONFIG_COUNT"] = str(at + 1)
    return env


def git_settings(plan: WindowsLayout, disk: Disk) -> list[tuple[str, str]]:
    if plan.kind == "appcontainer":
        return []
    # Git for Windows has both libraries, and Schannel gives a restricted token no credentials.
    settings = [("http.sslBackend", "openssl")]
    if plan.kind == "windows-account":
        # Git distrusts a repository that another account owns, unless its root is named. The
        # second form is for submodules, in git 2.46 and later.
        root = winpaths.written(_work_tree_of(plan.perimeter, disk))
        settings += [("safe.directory", root), ("safe.directory", f"{root}/*")]
    return settings


def _work_tree_of(perimeter: Perimeter, disk: Disk) -> str:
    """A repository that the policy hides is not vouched for: anyone could have made C:\\.git."""
    for folder in (perimeter.workspace, *ancestors(perimeter.workspace)):
        dot_git = child_of(folder, ".git")
        if disk.entry(dot_git).exists:
            is_shown = perimeter.rules.governing(dot_git).is_readable
            return folder if is_shown else perimeter.workspace
    return perimeter.workspace
