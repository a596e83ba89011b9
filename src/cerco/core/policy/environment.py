"""The variables that a command starts with."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence

from cerco.core.host.paths import system_path
from cerco.core.host.text import native
from cerco.core.policy.presets import BASE, PRESETS, TOOLCHAINS, combined
from cerco.core.policy.settings import Settings, Source


def cache_variables(presets: Sequence[str]) -> dict[str, str]:
    """Each variable that points a tool at the private cache, with its folder there."""
    return {"XDG_CACHE_HOME": "", **dict(pair for name in presets for pair in PRESETS[name].caches)}


def toolchain_caches(presets: Sequence[str]) -> list[str]:
    """Those of `cache_variables` that a toolchain needs only if it has no home to write to."""
    return [name for each in presets if each in TOOLCHAINS for name, _ in PRESETS[each].caches]


def in_upper_case(source: Source) -> Source:
    """For Windows, where a variable's name has no case, and Python gives each in upper case."""
    settings = source.settings
    return source._replace(
        settings=settings._replace(
            env_pass=[name.upper() for name in settings.env_pass],
            env_set={name.upper(): value for name, value in settings.env_set.items()},
            credentials=[{**each, "env": each["env"].upper()} for each in settings.credentials],
        )
    )


def environment(
    presets: Sequence[str], written: Sequence[Settings], environ: Mapping[str, str], home: str
) -> dict[str, str]:
    names = f"{BASE.passes} {combined(presets, 'passes')}".split()
    names += [name for settings in written for name in settings.env_pass]
    exact = set(names)
    prefixes = tuple(name[:-1] for name in names if name.endswith("*"))
    # These name host folders that the sandbox cannot write, so a wildcard does not bring them.
    replaced = {"TMPDIR", *cache_variables(presets)}
    env = {"PATH": "/usr/local/bin:" + os.defpath, "HOME": home}
    if sys.platform == "win32":
        replaced = {"TEMP", "TMP", *map(str.upper, replaced)}
        env = {"PATH": "", "USERPROFILE": system_path(home)}
    env |= {name: value for preset in presets for name, value in PRESETS[preset].sets.items()}
    for name, value in environ.items():
        if name in exact or (name.startswith(prefixes) and name not in replaced):
            env[name] = value
    for settings in written:
        env |= {native(name): native(value) for name, value in settings.env_set.items()}
    return env
