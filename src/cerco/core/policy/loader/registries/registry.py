"""What is found for one tool, and reading the URLs in its settings."""

import contextlib
import glob
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from cerco.core.host.paths import system_path, typed
from cerco.core.policy.addresses import Endpoint, parse_host


class Registry(NamedTuple):
    hosts: list[str]  # as HOST:PORT
    # These tell the tool inside of the same hosts, where its own settings are hidden.
    env: Mapping[str, str] = {}
    # Unless its `folders` are mounted and take writes inside, it gets these in the private cache.
    cache_variables: Mapping[str, str] = {}
    cache_files: Mapping[str, bytes] = {}
    folders: Sequence[str] = ()
    java_roots: tuple[bytes, ...] | None = None
    relayed: Sequence[Endpoint] = ()  # for `Network.relayed`


def hosts_of(urls: Iterable[str]) -> list[str]:
    """HOST:PORT for each HTTP URL. Folders, and words such as "direct", have none."""
    hosts = []
    for url in urls:
        with contextlib.suppress(ValueError, KeyError):
            parts = urlsplit(url.removeprefix("sparse+"))
            usual_port = {"http": 80, "https": 443}[parts.scheme]
            hosts.append(str(Endpoint(parse_host(parts.hostname or ""), parts.port or usual_port)))
    return list(dict.fromkeys(hosts))


def paths_matching(folder: str, pattern: str) -> list[str]:
    return sorted(map(typed, glob.glob(f"{glob.escape(system_path(folder))}/{pattern}")))


def strings_under(data: object, keys: tuple[str, ...], *, is_wanted: bool = False) -> Iterator[str]:
    """The text under any of these keys, at any depth."""
    if isinstance(data, dict):
        for key, value in data.items():
            yield from strings_under(value, keys, is_wanted=key in keys)
    elif isinstance(data, list):
        for value in data:
            yield from strings_under(value, keys, is_wanted=is_wanted)
    elif is_wanted and isinstance(data, str):
        yield data
