"""The registries of cargo."""

import contextlib
import json
import re
from collections.abc import Iterator

from cerco.core.host import fs
from cerco.core.host.paths import as_written
from cerco.core.policy.dotfiles.copying import Table, table_of
from cerco.core.policy.dotfiles.secrets import without_login
from cerco.core.policy.loader.registries.registry import (
    Registry,
    hosts_of,
    paths_matching,
    strings_under,
)
from cerco.core.policy.loader.registries.user import User

_URL_KEYS = ("index", "registry")
_FOLDER_KEYS = ("directory", "local-registry")
_KEPT_KEYS = (*_URL_KEYS, *_FOLDER_KEYS, "replace-with")
_VARIABLE = re.compile(r"CARGO_REGISTRIES_(\w+)_INDEX$")

Tables = dict[tuple[str, str], dict[str, str]]  # by section and name


def find(user: User) -> Registry:
    home = fs.path.normpath(user.path("CARGO_HOME", default=f"{user.folders.home}/.cargo"))
    config = user.toml(f"{home}/config") or user.toml(f"{home}/config.toml")
    tables = _tables(user, home, config)
    listed = hosts_of(strings_under(tables, _URL_KEYS))
    uses_default = "replace-with" not in tables.get(("source", "crates-io"), {})
    hosts = list(listed)
    for index, downloads in _indexes_used_before(user, home):
        if any(each.rpartition(":")[0] == index for each in listed):
            hosts += hosts_of(downloads)
        elif uses_default and re.search(r"\.[a-z]+$", index):
            # Cargo does not tell its default index, so the cache has to.
            hosts += hosts_of([f"https://{index}", *downloads])
    inside = user.inside("CARGO_HOME", default=f"{user.folders.home}/.cargo")
    return Registry(
        list(dict.fromkeys(hosts)),
        {name: without_login(url) for name, url in user.environ.items() if _VARIABLE.match(name)},
        cache_variables={"CARGO_HOME": "cargo"},
        cache_files=_cache_files(user, home, config, tables),
        folders=[inside, f"{inside}/registry"],
    )


def _cache_files(user: User, home: str, config: Table, tables: Tables) -> dict[str, bytes]:
    copy, text = user.copy("cargo", seen_at="cargo"), _as_toml(tables)
    if isinstance(path := table_of(config.get("http")).get("cainfo"), str):
        path = copy.certificates(path, fs.path.dirname(home))
        text += f"[http]\ncainfo = {json.dumps(path, ensure_ascii=False)}\n"
    files = {"config.toml": text, **copy.files}
    return {f"cargo/{name}": text.encode(errors="replace") for name, text in files.items()}


def _tables(user: User, home: str, config: Table) -> Tables:
    """Where each source and registry is, without tokens."""
    tables: Tables = {}
    for section in ("source", "registries"):
        for name, table in table_of(config.get(section)).items():
            kept = {key: str(text) for key, text in table_of(table).items() if key in _KEPT_KEYS}
            for key in kept.keys() & _FOLDER_KEYS:
                kept[key] = as_written(fs.path.join(fs.path.dirname(home), kept[key]))
            tables[section, name] = kept
    for variable, url in user.environ.items():
        if found := _VARIABLE.match(variable):
            # The variable spells "-" as "_".
            name = found[1].lower()
            dashed = ("registries", name.replace("_", "-"))
            tables[dashed if dashed in tables else ("registries", name)] = {"index": url}
    return tables


def _indexes_used_before(user: User, home: str) -> Iterator[tuple[str, list[str]]]:
    """An index names its download URL, and cargo keeps that in a folder called HOST-HASH."""
    for path in paths_matching(home, "registry/index/*/config.json"):
        with contextlib.suppress(ValueError):
            downloads = list(strings_under(json.loads(user.read(path)), ("dl",)))
            yield path.split("/")[-2].rpartition("-")[0], downloads


def _as_toml(tables: Tables) -> str:
    def string(text: str) -> str:
        return json.dumps(without_login(text), ensure_ascii=False)

    lines = []
    for (section, name), table in tables.items():
        lines.append(f"[{section}.{string(name)}]\n")
        lines += [f"{key} = {string(value)}\n" for key, value in table.items()]
    return "".join(lines)
