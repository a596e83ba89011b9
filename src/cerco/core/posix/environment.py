"""The variables and folders that a sandbox adds to the policy's."""

from __future__ import annotations

import os

from cerco.core.host.disk import Disk
from cerco.core.host.folders import INSIDE_VARIABLE, account_home
from cerco.core.host.paths import parent_of
from cerco.core.policy.loader.view import as_seen
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.presets import PRESETS
from cerco.core.posix.run_setup import lacks_cerco

_NAMING_HOME = "HOME XDG_CONFIG_HOME XDG_DATA_HOME XDG_STATE_HOME GIT_CONFIG_GLOBAL CARGO_HOME"
# Git tidies up in the background after a commit. The sandbox's end would kill that, and the lock
# that it leaves would stop all later tidying, on the host too. This is how `git -c` passes them on.
_NO_DAEMONS = "'gc.autoDetach=false' 'maintenance.autoDetach=false'"


def environment(perimeter: Perimeter, run: str, tmpdir: str, shared: str) -> dict[str, str]:
    """`tmpdir` is empty for a sandbox with mounts. Others find their folders through variables."""
    rules = perimeter.rules
    has_mounts = not tmpdir
    home = perimeter.private_home(has_mounts=has_mounts)
    env = _cache_variables(perimeter, home, has_mounts)
    for preset in perimeter.presets:
        env |= dict.fromkeys(PRESETS[preset].temporary.split(), tmpdir or "/tmp")
    if not has_mounts:
        env["TMPDIR"] = tmpdir
        # Git gives up on a config that it can see but not read.
        if not home and not rules.governing(f"{perimeter.home}/.gitconfig").is_readable:
            env["GIT_CONFIG_GLOBAL"] = os.devnull
        if rules.governing("/etc/gitconfig").name == "credentials":
            env["GIT_CONFIG_NOSYSTEM"] = "1"
    elif any(rule.name in ("git", "repository") for rule in rules):
        # To hide a file in the rest of the repository, its folder is rebuilt in memory.
        env["GIT_DISCOVERY_ACROSS_FILESYSTEM"] = "1"
    java = _java_options(perimeter, home, tmpdir, env.get("MAVEN_USER_HOME"))
    env |= {**perimeter.env, INSIDE_VARIABLE: run, "CERCO_SHARED": shared}
    if home:
        _point_at_home(env, perimeter, has_mounts=has_mounts)
    if java:
        env["JAVA_TOOL_OPTIONS"] = " ".join([*java, env.get("JAVA_TOOL_OPTIONS", "")]).strip()
    env["GIT_CONFIG_PARAMETERS"] = f"{_NO_DAEMONS} {env.get('GIT_CONFIG_PARAMETERS', '')}".strip()
    if lacks_cerco(perimeter):
        env["PATH"] += f":{shared}"
    return env


def _cache_variables(perimeter: Perimeter, home: str, has_mounts: bool) -> dict[str, str]:
    is_moved = not has_mounts and perimeter.rules.governing(perimeter.cache_path).name == "cache"
    cache = perimeter.private_cache if is_moved else perimeter.cache_path
    # With a home and stores that they can write, toolchains need no pointing elsewhere.
    at_home = perimeter.home_variables if home and has_mounts else {}
    env = {
        name: f"{cache}/{folder}".rstrip("/")
        for name, folder in perimeter.cache_variables.items()
        if name not in at_home
    }
    return env | {name: value for name, value in at_home.items() if value}


def _java_options(perimeter: Perimeter, home: str, tmpdir: str, maven: str | None) -> list[str]:
    """The JVM ignores TMPDIR and HOME, and sizes its heap by the whole machine."""
    options = []
    memory = perimeter.limits.get("memory")
    if memory and memory < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):  # type: ignore[attr-defined, unused-ignore]
        options.append(f"-XX:MaxRAM={int(memory)}")
    if tmpdir:
        options.append(f'"-Djava.io.tmpdir={tmpdir}"')
        options.append("-XX:-UsePerfData")  # it keeps those data in /tmp, whatever it is told
    if maven is not None:
        options.append(f'"-Duser.home={parent_of(maven)}"')
    elif home and (tmpdir or Disk().resolve(account_home() or "/").path != perimeter.home):
        options.append(f'"-Duser.home={home if tmpdir else perimeter.home}"')
    return options


def _point_at_home(env: dict[str, str], perimeter: Perimeter, *, has_mounts: bool) -> None:
    """A variable that names a hidden place is dropped, so that tools use the private home."""
    for name in _NAMING_HOME.split():
        if name in perimeter.set_variables or not env.get(name, "").startswith("/"):
            continue
        path = as_seen(env[name], perimeter.rules, Disk())
        rule = perimeter.rules.governing(path)
        is_cached = name in perimeter.cache_variables
        if rule.is_readable or rule.name == "system" or (is_cached and rule.name != "home"):
            continue
        if rule.name != "home" or name == "GIT_CONFIG_GLOBAL":
            del env[name]
        elif not has_mounts:
            folder = perimeter.private_folders(has_mounts=False)[rule.path]
            env[name] = folder + path[len(rule.path) :]
        elif name != "HOME":
            env[name] = path  # a link on the way there may be hidden
