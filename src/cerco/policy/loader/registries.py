"""The hosts that the user's own package managers are set to use.

They come from user-level settings and, for the defaults, from the tools themselves. Nothing that
the policy makes writable is read or run. Passwords in those settings stay on the host.
"""

import configparser
import contextlib
import glob
import json
import os
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from cerco.errors import PolicyError
from cerco.host import runtime
from cerco.host.disk import Disk
from cerco.host.files import read_small
from cerco.host.folders import Host
from cerco.policy.perimeter import Perimeter

_ASK_PIP = """
try:
    import pip
except ImportError:
    import ensurepip, glob, sys
    sys.path += glob.glob(ensurepip.__path__[0] + "/_bundled/pip*.whl")
    sys.path += glob.glob("/usr/share/python-wheels/pip*.whl")
from pip._internal.models.index import PyPI
print(PyPI.simple_url, "https://" + PyPI.file_storage_domain)
"""


class Registry(NamedTuple):
    hosts: list[str]  # as HOST:PORT
    # What tells the tool inside of the same hosts, where its own settings are hidden.
    env: Mapping[str, str] = {}
    cache_variables: Mapping[str, str] = {}
    cache_files: Mapping[str, bytes] = {}


def find_registry(name: str, perimeter: Perimeter, host: Host, disk: Disk) -> Registry:
    find = {"pip": _pip, "npm": _npm, "cargo": _cargo, "go": _go}[name]
    registry = find(_User(perimeter, host, disk))
    if not registry.hosts:
        first_use = " and fetch with it once" if name == "cargo" else ""
        raise PolicyError(
            f'network.registries has "{name}", but no registry of {name} was found. Install '
            f"{name} outside the workspace{first_use}, or list the hosts under network.allow."
        )
    return registry


class _User:
    """The user's settings and tools, as far as no agent could have written them."""

    def __init__(self, perimeter: Perimeter, host: Host, disk: Disk) -> None:
        self.environ, self.folders = host.environ, host.folders
        self._rules, self._disk = perimeter.rules, disk

    def is_safe(self, path: str) -> bool:
        if not path.startswith("/"):
            return False
        real, links = self._disk.resolve(path)
        return not any(map(self._rules.is_writable, (real, *links)))

    def variable(self, *names: str) -> str:
        return next(filter(None, map(self.environ.get, names)), "")

    def read(self, path: str) -> str:
        with contextlib.suppress(OSError):
            if self.is_safe(path):
                return read_small(path, 1 << 20).decode("utf-8-sig", "replace")
        return ""

    def toml(self, path: str) -> dict[str, Any]:
        try:
            return tomllib.loads(self.read(path))
        except ValueError:
            return {}

    def ask(self, program: str, *arguments: str, **variables: str) -> str:
        """A tool's answer; empty if there is no such tool, or it fails."""
        folders = list(filter(self.is_safe, self.environ.get("PATH", os.defpath).split(":")))
        paths = (os.path.join(folder, program) for folder in folders)
        path = next(
            (each for each in paths if os.access(each, os.X_OK) and self.is_safe(each)), None
        )
        env = {"PATH": ":".join(folders), "HOME": self.folders.home, **runtime.interpreter_env()}
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            if path:
                return subprocess.run(
                    [path, *arguments],
                    cwd="/",
                    env=env | variables,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=30,
                    check=True,
                ).stdout.decode(errors="replace")
        return ""


def _pip(user: _User) -> Registry:
    settings = configparser.RawConfigParser(strict=False)
    home, config, named = user.folders.home, user.folders.config, user.variable("PIP_CONFIG_FILE")
    files = [
        "/etc/xdg/pip/pip.conf",
        "/etc/pip.conf",
        f"{home}/.pip/pip.conf",
        f"{config}/pip/pip.conf",
    ]
    for path in () if named == os.devnull else (*files, named):
        with contextlib.suppress(configparser.Error):
            settings.read_string(user.read(path))

    def setting(key: str) -> list[str]:
        spellings = (key, key.replace("-", "_"))
        found = (
            settings.get(part, each, fallback="")
            for part in ("install", "global")
            for each in spellings
        )
        return (
            user.variable(f"PIP_{spellings[1].upper()}") or next(filter(None, found), "")
        ).split()

    index, extra = setting("index-url"), setting("extra-index-url")
    pythons = (sys.executable, runtime.interpreter(), "python3")
    default = next(
        filter(None, (user.ask(each, "-I", "-c", _ASK_PIP) for each in pythons)), ""
    ).split()
    uv = user.toml(f"{config}/uv/uv.toml")
    uv_indexes = user.variable("UV_DEFAULT_INDEX", "UV_INDEX_URL").split()
    others = [
        *uv_indexes,
        *_strings(uv, ("url", "index-url", "extra-index-url")),
        *setting("find-links"),
    ]
    uses_default = not index or not set(_hosts(default[:1])).isdisjoint(
        _hosts([*index, *extra, *others])
    )
    env = {
        "PIP_INDEX_URL": index,
        "PIP_EXTRA_INDEX_URL": extra,
        "PIP_TRUSTED_HOST": setting("trusted-host"),
        "UV_DEFAULT_INDEX": uv_indexes or (() if uv else index),
    }
    urls = [*index, *extra, *others, *(default if uses_default else ())]
    return Registry(
        _hosts(urls),
        {name: " ".join(map(_without_login, value)) for name, value in env.items() if value},
    )


def _npm(user: _User) -> Registry:
    named = user.variable("npm_config_userconfig", "NPM_CONFIG_USERCONFIG")
    text = user.read(named if user.is_safe(named) else f"{user.folders.home}/.npmrc")
    text = re.sub(r"\$\{(\w+)\}", lambda match: user.variable(match[1]), text)
    pattern = r"""^[ \t]*((?:@[\w.~-]+:)?registry)[ \t]*=[ \t]*["']?([^\s"';#]+)"""
    urls = dict(re.findall(pattern, text, re.MULTILINE))
    main = user.variable("npm_config_registry", "NPM_CONFIG_REGISTRY") or urls.get("registry")
    quiet = {
        "npm_config_userconfig": os.devnull,
        "npm_config_update_notifier": "false",
        "npm_config_logs_max": "0",
    }
    urls["registry"] = main or user.ask("npm", "config", "get", "registry", **quiet).strip()
    npmrc = "".join(f"{key}={_without_login(url)}\n" for key, url in urls.items() if url)
    return Registry(
        _hosts(urls.values()),
        {},
        {"npm_config_userconfig": "npmrc"},
        {"npmrc": npmrc.encode(errors="replace")},
    )


def _cargo(user: _User) -> Registry:
    home = user.variable("CARGO_HOME") or f"{user.folders.home}/.cargo"
    config = user.toml(f"{home}/config.toml") or user.toml(f"{home}/config")
    tables = {
        f"{section}.{json.dumps(name)}": {
            key: table[key] for key in ("index", "registry", "replace-with") if key in table
        }
        for section in ("source", "registries")
        for name, table in config.get(section, {}).items()
        if isinstance(table, dict)
    }
    urls = list(_strings(tables, ("index", "registry")))
    # An index names its download host, and cargo keeps each in a folder named after its own.
    for path in glob.glob(f"{glob.escape(home)}/registry/index/*/config.json"):
        with contextlib.suppress(ValueError):
            downloads = list(_strings(json.loads(user.read(path)), ("dl",)))
            index = path.split("/")[-2].rpartition("-")[0]
            is_listed = any(each.startswith(f"{index}:") for each in _hosts(urls))
            urls += downloads if is_listed else [*downloads, f"https://{index}"]
    lines = [
        line
        for name, table in tables.items()
        for line in (
            f"[{name}]",
            *(f"{key} = {json.dumps(_without_login(str(value)))}" for key, value in table.items()),
        )
    ]
    return Registry(
        _hosts(urls), {}, {"CARGO_HOME": "cargo"}, {"cargo/config.toml": "\n".join(lines).encode()}
    )


def _go(user: _User) -> Registry:
    given = {name: user.variable(name) for name in ("GOPROXY", "GOSUMDB", "XDG_CONFIG_HOME")}
    if not user.is_safe(f"{user.folders.config}/go/env"):
        given["GOENV"] = "off"
    answer = user.ask("go", "env", "GOPROXY", "GOSUMDB", GOTOOLCHAIN="local", **given).splitlines()
    proxies, checksums = answer if len(answer) == 2 else (given["GOPROXY"], given["GOSUMDB"])
    urls = re.split("[,|]", proxies)
    if checksums and checksums != "off":
        name, _, url = checksums.partition(" ")
        urls.append(url or f"https://{name.partition('+')[0]}")
    env = {"GOPROXY": _without_login(proxies), "GOSUMDB": _without_login(checksums)}
    return Registry(_hosts(urls), env, {"GOPATH": "go", "GOMODCACHE": "go/pkg/mod"})


def _strings(data: object, keys: tuple[str, ...], *, is_wanted: bool = False) -> Iterator[str]:
    """The text under any of these keys, at any depth."""
    if isinstance(data, dict):
        for key, value in data.items():
            yield from _strings(value, keys, is_wanted=key in keys)
    elif isinstance(data, list):
        for value in data:
            yield from _strings(value, keys, is_wanted=is_wanted)
    elif is_wanted and isinstance(data, str):
        yield data


def _hosts(urls: Iterable[str]) -> list[str]:
    hosts = []
    for url in urls:
        with contextlib.suppress(ValueError, KeyError):
            parts = urlsplit(url.removeprefix("sparse+"))
            port, name = {"http": 80, "https": 443}[parts.scheme], parts.hostname or ""
            if name and "*" not in name:
                hosts.append(f"{f'[{name}]' if ':' in name else name}:{parts.port or port}")
    return list(dict.fromkeys(hosts))


def _without_login(urls: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", urls)
