"""The registries of npm, pnpm and Yarn."""

import os
import re

from cerco.core.host import fs
from cerco.core.policy.dotfiles.copying import parse_yaml, parsed
from cerco.core.policy.dotfiles.node import parse_npmrc, parse_yarnrc
from cerco.core.policy.dotfiles.secrets import without_login
from cerco.core.policy.loader.registries.registry import Registry, hosts_of, strings_under
from cerco.core.policy.loader.registries.user import User

_VARIABLE = re.compile(r"\$\{(\w+)\??\}")
_OFFLINE = {"COREPACK_ENABLE_NETWORK": "0"}
_WITHOUT_A_TRACE = {
    "npm_config_userconfig": os.devnull,
    "npm_config_update_notifier": "false",
    "npm_config_logs_max": "0",
}


def find(user: User) -> Registry:
    usual = f"{user.folders.home}/.npmrc"
    file = user.path("npm_config_userconfig", "NPM_CONFIG_USERCONFIG", default=usual)
    written = _registries_in(parse_npmrc(user.read(file)))
    urls = {key: _VARIABLE.sub(lambda m: user.variable(m[1]), url) for key, url in written.items()}
    # The copy in the private home has these as they were written.
    names = _VARIABLE.findall(" ".join(map(without_login, written.values())))
    env = {name: user.variable(name) for name in names}
    env["npm_config_registry"] = user.variable("npm_config_registry", "NPM_CONFIG_REGISTRY")
    urls["registry"] = (
        env["npm_config_registry"]
        or urls.get("registry")
        or user.ask("npm", "config", "get", "registry", **_WITHOUT_A_TRACE).strip()
    )
    npmrc = "".join(f"{key}={without_login(url)}\n" for key, url in urls.items() if url)
    files = user.copy("npm", file, seen_at="${XDG_CACHE_HOME}").make()
    others = files.pop(".npmrc").splitlines(keepends=True)
    files["npmrc"] = npmrc + "".join(line for line in others if line.partition("=")[0] not in urls)
    return Registry(
        hosts_of([*urls.values(), *_of_pnpm(user), *_of_yarn(user)]),
        {name: without_login(value) for name, value in env.items() if value},
        cache_variables={"npm_config_userconfig": "npmrc"},
        cache_files={name: text.encode(errors="replace") for name, text in files.items()},
    )


def _registries_in(settings: dict[str, str]) -> dict[str, str]:
    return {k: url for k, url in settings.items() if re.fullmatch(r"(@[\w.~-]+:)?registry", k)}


def _of_pnpm(user: User) -> list[str]:
    folder = f"{user.folders.config}/pnpm"
    old = parse_npmrc(user.read(f"{folder}/rc") + "\n" + user.read(f"{folder}/auth.ini"))
    return [*_registries_in(old).values(), *_in_yaml(user, f"{folder}/config.yaml", "registry")]


def _of_yarn(user: User) -> list[str]:
    """Yarn has a default of its own. Asking takes time, so only a project that uses it does."""
    old = _registries_in(parse_yarnrc(user.read(f"{user.folders.home}/.yarnrc")))
    urls = [*old.values(), *_in_yaml(user, f"{user.folders.home}/.yarnrc.yml", "npmRegistryServer")]
    if not urls and fs.path.exists(f"{user.workspace}/yarn.lock"):
        for key in ("registry", "npmRegistryServer"):
            urls = urls or re.findall(
                r"http\S+", user.ask("yarn", "config", "get", key, **_OFFLINE)
            )
    return urls


def _in_yaml(user: User, path: str, key: str) -> list[str]:
    if not (text := user.read(path)):
        return []
    allowed = user.copy("npm").allowed(parsed(parse_yaml, text), f"{key} npmScopes.*.{key}")
    return list(strings_under(allowed, (key,)))
