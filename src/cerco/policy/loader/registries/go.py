"""The module proxies and checksum database of go."""

import re
import sys

from cerco.host.paths import system_path
from cerco.policy.dotfiles.secrets import without_login
from cerco.policy.loader.registries.registry import Registry, hosts_of
from cerco.policy.loader.registries.user import User

_SETTINGS = ("GOPROXY", "GOSUMDB", "GONOPROXY", "GONOSUMDB", "GOPRIVATE", "GOINSECURE")


def find(user: User) -> Registry:
    settings = _settings(user)
    urls = [_with_scheme(each.strip()) for each in re.split("[,|]", settings["GOPROXY"])]
    name, _, url = settings["GOSUMDB"].partition(" ")  # NAME[+KEY] [URL]
    if settings["GOPROXY"] != "off":
        urls.append(_with_scheme(url or name.partition("+")[0]))
    packages = user.inside("GOPATH", default=f"{user.folders.home}/go") + "/pkg"
    return Registry(
        hosts_of(urls),
        {name: without_login(value) for name, value in settings.items() if value},
        cache_variables={"GOPATH": "go", "GOMODCACHE": "go/pkg/mod"},
        folders=[packages, user.inside("GOMODCACHE", default=f"{packages}/mod")],
    )


def _settings(user: User) -> dict[str, str]:
    given = {name: user.variable(name) for name in _SETTINGS}
    config = user.folders.config
    if sys.platform == "darwin":
        config = f"{user.folders.home}/Library/Application Support"
    file = user.path("GOENV", default=f"{config}/go/env")
    is_used = user.is_safe(file) and user.variable("GOENV") != "off"
    # Left to choose its toolchain, go may download one and run it.
    variables = {**given, "GOENV": system_path(file) if is_used else "off", "GOTOOLCHAIN": "local"}
    # Go also keeps its telemetry setting there.
    variables["XDG_CONFIG_HOME"] = user.path("XDG_CONFIG_HOME", default="")
    answer = user.ask("go", "env", *_SETTINGS, **variables).splitlines()
    return dict(zip(_SETTINGS, answer, strict=True)) if len(answer) == len(_SETTINGS) else given


def _with_scheme(entry: str) -> str:
    """A bare host means HTTPS; "direct" and "off" have no dot."""
    return f"https://{entry}" if "." in entry and "://" not in entry else entry
