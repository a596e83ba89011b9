"""Parses one tool's settings files, and copies only the settings that an allowlist names."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any

from cerco.core.host.folders import digest
from cerco.core.host.text import decoded
from cerco.core.policy.dotfiles import KINDS, Dotfile, secrets

Table = dict[str, Any]
Parser = Callable[[str], Any]
# A host file's content, or None if it is missing or the policy denies it.
Reader = Callable[[str], bytes | None]

CERTIFICATE = r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----"
_SHOWN_ANYWAY = ("/etc/ssl/certs/", "/etc/pki/", "/usr/share/", "/usr/local/share/")
_MOST_VALUES = 1000  # in one list or table; YAML's aliases can make a small file hold billions


def parsed(parse: Parser, text: str) -> Table:
    """A broken file gives an empty table, since its tool would refuse it too."""
    try:
        return table_of(parse(text))
    except (ValueError, RecursionError):
        return {}


def table_of(value: object) -> Table:
    """Any other value, where a table belongs, counts as an empty one."""
    return value if isinstance(value, dict) else {}


def parse_toml(text: str) -> Any:
    import tomllib

    return tomllib.loads(text)


def parse_yaml(text: str) -> Any:
    import yaml  # type: ignore[import-untyped]

    # No tool here needs "<<", with which a few lines take hours to load.
    text = re.sub(r"<<(?=\s*:)|!!merge\b|[\udc80-\udcff]", "_", text)
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, LookupError, AttributeError) as error:  # the last two, for a bad tag
        raise ValueError(error) from None


def as_toml(table: Table) -> str:
    import tomlkit

    return tomlkit.dumps(table)


def as_yaml(table: Table) -> str:
    """JSON is YAML too."""
    return json.dumps(table, indent=2) + "\n" if table else ""


def is_listed(path: Sequence[str], allowlist: str, *, or_above: bool = False) -> bool:
    """`allowlist` has patterns such as `source.*.registry`, with a part for each level."""
    for pattern in allowlist.split():
        parts = pattern.split(".")
        has_depth = len(parts) > len(path) if or_above else len(parts) == len(path)
        if has_depth and all(map(fnmatchcase, path, parts)):
            return True
    return False


class DotfileCopy:
    """Builds the sandbox's copy of one tool's settings."""

    def __init__(self, dotfile: Dotfile, home: str, seen_at: str, read: Reader) -> None:
        """`seen_at` is the path by which programs inside reach the kind's folder."""
        self.dotfile, self.home, self.seen_at, self._read = dotfile, home, seen_at, read
        self.files: dict[str, str] = {}  # by their paths in that folder

    def make(self) -> dict[str, str]:
        kind = self.dotfile.kind
        getattr(import_module(f"cerco.core.policy.dotfiles.{KINDS[kind].module}"), kind)(self)
        return self.files

    def text(self, path: str) -> str:
        return decoded(self._read(path) or b"", "replace")

    def sources(self, *endings: str) -> Iterator[str]:
        return (path for path in self.dotfile.sources if path.endswith(endings or ""))

    def table(self, parse: Parser, allowlist: str, *endings: str) -> Table:
        """The allowed settings of the sources with these endings, of which a later one wins."""
        whole: Table = {}
        for path in self.sources(*endings):
            _merge(self.allowed(parsed(parse, self.text(path)), allowlist), whole)
        return whole

    def allowed(self, table: Table, allowlist: str, path: tuple[str, ...] = ()) -> Table:
        kept = {}
        for key, value in list(table.items())[:_MOST_VALUES]:
            if name := isinstance(key, str) and self.harmless(key):
                value = self._allowed_value(value, allowlist, (*path, name))
                if value is not None:
                    kept[name] = value
        return kept

    def _allowed_value(self, value: object, allowlist: str, path: tuple[str, ...]) -> Any:
        if isinstance(value, dict):
            if not is_listed(path, allowlist, or_above=True):
                return None
            return self.allowed(value, allowlist, path) or None
        if isinstance(value, list):
            flat = (each for each in value[:_MOST_VALUES] if not isinstance(each, list))
            values = [self._allowed_value(each, allowlist, path) for each in flat]
            # A command line or a list of flags means something else without one of its words.
            return values if values and None not in values else None
        if not is_listed(path, allowlist):
            return None
        if isinstance(value, str):
            return self.harmless(value)
        return value if isinstance(value, float | int) and abs(value) < 1e18 else None

    def harmless(self, text: str) -> str | None:
        """`text` with no login or token in its URLs. None if it may hold a secret even so."""
        if len(text) > 4096 or re.search("[\0\ud800-\udfff]", text):
            return None
        text = secrets.without_login(text)
        if secrets.has_stray_login(text):
            return None
        plain = secrets.without_tokens(text)
        if secrets.holds_secret(plain):
            return None
        return text if self.dotfile.is_for_registry else plain

    def bring_certificates(self, table: Table, key: str, base: str = "") -> None:
        if isinstance(table.get(key), str):
            table[key] = self.certificates(table[key], base)

    def certificates(self, written: str, base: str = "") -> str:
        """The path inside of a file of certificates. A key that shares the file stays outside."""
        path = re.sub(r"^(~|\$\{HOME\}|\$HOME)(?=/)", lambda _: self.home, written)
        path = os.path.join(base, path)
        if not path.startswith("/") or path.startswith(_SHOWN_ANYWAY):
            return written
        found = re.findall(CERTIFICATE, self.text(path))
        if not found:
            return written
        name = f".certificates/{digest(path)[:12]}-{self.dotfile.kind}.pem"
        self.files[name] = "".join(f"{each}\n" for each in found)
        return f"{self.seen_at}/{name}"


def _merge(later: Table, into: Table) -> None:
    for key, value in later.items():
        if isinstance(value, dict) and isinstance(into.get(key), dict):
            _merge(value, into[key])
        else:
            into[key] = value
