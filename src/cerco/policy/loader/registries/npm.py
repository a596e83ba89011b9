"""The registries of npm. Its settings hold tokens, so the sandbox gets a copy without them."""

import os
import re

from cerco.policy.loader.registries.registry import Registry, hosts_of, without_login
from cerco.policy.loader.registries.user import User

_SETTING = re.compile(
    r"""^[ \t]*((?:@[\w.~-]+:)?registry)[ \t]*=[ \t]*["']?([^\s"';#]+)""", re.MULTILINE
)
_CA_FILE = re.compile(r"^[ \t]*cafile[ \t]*=[^\r\n]*", re.MULTILINE)
_WITHOUT_A_TRACE = {
    "npm_config_userconfig": os.devnull,
    "npm_config_update_notifier": "false",
    "npm_config_logs_max": "0",
}


def find(user: User) -> Registry:
    usual = f"{user.folders.home}/.npmrc"
    text = user.read(user.path("npm_config_userconfig", "NPM_CONFIG_USERCONFIG", default=usual))
    text = re.sub(r"\$\{(\w+)\??\}", lambda match: user.variable(match[1]), text)
    urls = dict(_SETTING.findall(text))
    urls["registry"] = (
        user.variable("npm_config_registry", "NPM_CONFIG_REGISTRY")
        or urls.get("registry")
        or user.ask("npm", "config", "get", "registry", **_WITHOUT_A_TRACE).strip()
    )
    npmrc = "".join(f"{key}={without_login(url)}\n" for key, url in urls.items() if url)
    npmrc += "".join(f"{line}\n" for line in _CA_FILE.findall(text))
    return Registry(
        hosts_of(urls.values()),
        cache_variables={"npm_config_userconfig": "npmrc"},
        cache_files={"npmrc": npmrc.encode(errors="replace")},
    )
