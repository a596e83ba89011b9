"""The indexes of pip, and of uv."""

import os
import re
import sys

from cerco.core.host import fs, runtime
from cerco.core.host.paths import named_by
from cerco.core.policy.dotfiles.copying import parsed
from cerco.core.policy.dotfiles.python import parse_pip
from cerco.core.policy.dotfiles.secrets import without_login
from cerco.core.policy.loader.registries.registry import Registry, hosts_of, strings_under
from cerco.core.policy.loader.registries.user import User

# No command of pip's prints the host from which its default index serves files.
_PRINT_DEFAULTS = """
try:
    import pip
except ImportError:
    import glob, os, sys
    sys.path += glob.glob(os.path.dirname(os.__file__) + "/ensurepip/_bundled/pip*.whl")
    sys.path += glob.glob("/usr/share/python-wheels/pip*.whl")
from pip._internal.models.index import PyPI
print(PyPI.simple_url, "https://" + PyPI.file_storage_domain)
"""
_PIP_VARIABLES = {
    "index-url": "PIP_INDEX_URL",
    "extra-index-url": "PIP_EXTRA_INDEX_URL",
    "find-links": "PIP_FIND_LINKS",
    "trusted-host": "PIP_TRUSTED_HOST",
}
_UV_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL")


def find(user: User) -> Registry:
    saved = _saved_settings(user)
    env = {name: user.variable(name) or saved.get(key, "") for key, name in _PIP_VARIABLES.items()}
    env |= {name: user.variable(name) for name in _UV_VARIABLES}
    uv = user.toml(user.path("UV_CONFIG_FILE", default=f"{user.folders.config}/uv/uv.toml"))
    uv = uv or user.toml("/etc/uv/uv.toml")
    if not (uv or env["UV_DEFAULT_INDEX"] or env["UV_INDEX_URL"]):
        env["UV_DEFAULT_INDEX"] = env["PIP_INDEX_URL"]  # uv does not read pip's settings
    # uv allows NAME=URL.
    urls = [re.sub(r"^[\w.-]+=", "", word) for value in env.values() for word in value.split()]
    hosts = hosts_of([*urls, *strings_under(uv, ("url", "index-url", "extra-index-url"))])
    defaults = _default_hosts(user)
    if not env["PIP_INDEX_URL"] or set(defaults[:1]).intersection(hosts):
        hosts = list(dict.fromkeys([*defaults, *hosts]))
    return Registry(
        hosts,
        {name: without_login(" ".join(value.split())) for name, value in env.items() if value},
        cache_variables={"UV_TOOL_DIR": "uv-tools"},  # uvx keeps a lock there
    )


def _saved_settings(user: User) -> dict[str, str]:
    """As for `pip install`: a later file beats an earlier one, and [install] beats [global]."""
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in _files(user):
        saved = parsed(parse_pip, user.read(path))
        for name, settings in sections.items():
            settings |= saved.get(name, {})
    return sections["global"] | sections["install"]


def _files(user: User) -> list[str]:
    named = user.path("PIP_CONFIG_FILE", default="")
    if named == os.devnull:
        return []
    shared = (user.variable("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    system = [*(f"{folder}/pip/pip.conf" for folder in shared), "/etc/pip.conf"]
    own = [f"{user.folders.home}/.pip/pip.conf", f"{user.folders.config}/pip/pip.conf"]
    if sys.platform == "win32":
        system = [f"{named_by(user.variable('PROGRAMDATA'))}/pip/pip.ini"]
        own = [f"{user.folders.home}/pip/pip.ini", f"{user.folders.config}/pip/pip.ini"]
    elif sys.platform == "darwin":
        system.append("/Library/Application Support/pip/pip.conf")
        own.append(f"{user.folders.home}/Library/Application Support/pip/pip.conf")
    return [*system, *([named] if fs.path.exists(named) else own)]


def _default_hosts(user: User) -> list[str]:
    """The index, then its file host."""
    for python in (sys.executable, runtime.interpreter(), "python3"):
        if answer := user.ask(python, "-I", "-c", _PRINT_DEFAULTS):
            return hosts_of(answer.split())
    return []
