"""The module proxies and checksum database of go."""

import re
import sys
from urllib.parse import urlsplit

from cerco.core.host.paths import system_path
from cerco.core.policy.addresses import Endpoint, parse_endpoint
from cerco.core.policy.dotfiles.secrets import without_login
from cerco.core.policy.loader.registries.registry import Registry, hosts_of
from cerco.core.policy.loader.registries.user import User

_SETTINGS = ("GOPROXY", "GOSUMDB", "GONOPROXY", "GONOSUMDB", "GOPRIVATE", "GOINSECURE")


def find(user: User) -> Registry:
    settings = _settings(user)
    urls = [_with_scheme(each.strip()) for each in re.split("[,|]", settings["GOPROXY"])]
    name, _, url = settings["GOSUMDB"].partition(" ")  # NAME[+KEY] [URL]
    if settings["GOPROXY"] != "off":
        urls.append(_with_scheme(url or name.partition("+")[0]))
    packages = user.inside("GOPATH", default=f"{user.folders.home}/go") + "/pkg"
    env = {name: without_login(value) for name, value in settings.items() if value}
    relayed: list[Endpoint] = []
    if "GOPROXY" in env:
        env["GOPROXY"] = re.sub("[^,|]+", lambda entry: _relay(entry[0], relayed), env["GOPROXY"])
    return Registry(
        hosts_of(urls),
        env,
        cache_variables={"GOPATH": "go", "GOMODCACHE": "go/pkg/mod"},
        folders=[packages, user.inside("GOMODCACHE", default=f"{packages}/mod")],
        relayed=relayed,
    )


def _relay(entry: str, relayed: list[Endpoint]) -> str:
    """The URL by which go asks Cerco's proxy to add the TLS. Its host is added to `relayed`."""
    url = _with_scheme(entry.strip())
    if not url.startswith("https://") or not (hosts := hosts_of([url])):
        return entry
    endpoint = parse_endpoint(hosts[0], 443)
    host = endpoint.host
    is_local = host == "localhost" if isinstance(host, str) else host.is_loopback
    if is_local:  # go uses no proxy for those
        return entry
    relayed.append(endpoint)
    return f"http://{endpoint}{urlsplit(url).path}"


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
