"""The folders, files and variables that an image needs in order to work in a sandbox."""

import os
import sys

from cerco.core.host.folders import INSIDE_VARIABLE, user_name
from cerco.core.linux import run_files
from cerco.core.policy.disposable import Image
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.presets import BASE, PRESETS

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# apt checks that it has become another user before it downloads, and the sandbox has only one.
_APT_FOLDER, _APT_SETTING = "/etc/apt/apt.conf.d", 'APT::Sandbox::User "root";\n'
_LARGEST_ACCOUNTS = 1 << 20
_MOST_LINKS = 40  # the kernel's MAXSYMLINKS


def for_image(image: Image, perimeter: Perimeter) -> tuple[dict[str, int], dict[str, str]]:
    """What an image's layer in memory adds: folders with their modes, and files with texts."""

    def real(path: str) -> str:
        return resolve_in(image.root, path)[1:]

    wanted = {"/tmp": 0o1777, "/var/tmp": 0o1777, _home(image, perimeter): 0o700}
    wanted.setdefault(image.folder or "/", 0o755)
    # Among several accounts, the shared folders must be root's, which those of a tmpfs are.
    has_accounts = perimeter.disposable is not None and perimeter.disposable.has_accounts
    folders = {
        real(path): mode
        for path, mode in wanted.items()
        if not os.path.lexists(f"{image.root}/{real(path)}") or (has_accounts and mode == 0o1777)
    }
    hosts = f"127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {os.uname().nodename}\n"
    texts = {"/etc/resolv.conf": "nameserver 127.0.0.1\n", "/etc/hosts": hosts}
    if os.path.isdir(f"{image.root}/{real(_APT_FOLDER)}"):
        texts[f"{_APT_FOLDER}/00cerco"] = _APT_SETTING
    if not _is_root(perimeter):
        name, uid, gid = user_name(), os.geteuid(), os.getegid()
        account = f"{name}:x:{uid}:{gid}::{_home(image, perimeter)}:/bin/sh\n"
        for path, line in (("/etc/passwd", account), ("/etc/group", f"{name}:x:{gid}:\n")):
            text = run_files.text_of(f"{image.root}/{real(path)}", _LARGEST_ACCOUNTS)
            if all(row.split(":")[2:3] != line.split(":")[2:3] for row in text.splitlines()):
                texts[path] = f"{text.rstrip()}\n{line}".lstrip()
    placed = ((*os.path.split(path), text) for path, text in texts.items())
    return folders, {f"{real(folder)}/{name}".lstrip("/"): text for folder, name, text in placed}


def variables(image: Image, perimeter: Perimeter, run: str) -> dict[str, str]:
    """The image's variables, and of the host's only those that the policy asks for by name."""
    unasked = " ".join([BASE.passes, *(PRESETS[name].passes for name in perimeter.presets)]).split()
    asked = (*perimeter.set_variables, *perimeter.passed_variables, "TERM")
    env = {"PATH": _PATH, **image.env, "HOME": _home(image, perimeter)}
    if perimeter.cache_files:
        cache = perimeter.cache_path
        env |= {name: f"{cache}/{to}".rstrip("/") for name, to in perimeter.cache_variables.items()}
    for name, value in perimeter.env.items():
        if _is_among(name, asked) or not _is_among(name, tuple(unasked)):
            env[name] = value
    return env | {INSIDE_VARIABLE: run, "CERCO_SHARED": run_files.INSIDE}


def _is_among(name: str, patterns: tuple[str, ...]) -> bool:
    prefixes = tuple(each[:-1] for each in patterns if each.endswith("*"))
    return name in patterns or name.startswith(prefixes)


def _is_root(perimeter: Perimeter) -> bool:
    return os.geteuid() == 0 or bool(perimeter.disposable and perimeter.disposable.as_root)


def _home(image: Image, perimeter: Perimeter) -> str:
    return image.env.get("HOME") or ("/root" if _is_root(perimeter) else f"/home/{user_name()}")


def resolve_in(root: str, path: str) -> str:
    """The path, with each link followed as if `root` were the root."""
    done, pending, links = "", path.split("/")[::-1], 0
    while pending:
        name = pending.pop()
        if name == "..":
            done = done.rpartition("/")[0]
        elif name not in ("", "."):
            if links < _MOST_LINKS and os.path.islink(f"{root}{done}/{name}"):
                target, links = os.readlink(f"{root}{done}/{name}"), links + 1
                done = "" if target.startswith("/") else done
                pending += target.split("/")[::-1]
            else:
                done += f"/{name}"
    return done or "/"
