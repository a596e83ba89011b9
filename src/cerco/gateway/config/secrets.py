"""The secrets that the configuration names, and keeping them out of everything else."""

import base64
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from cerco.core.host.text import printable
from cerco.core.policy.shape import Location
from cerco.gateway.config.folder import Config
from cerco.gateway.config.reading import ConfigError, read_text
from cerco.gateway.config.settings import SETTINGS_FILE
from cerco.gateway.config.values import SecretName
from cerco.gateway.identity.tokens import TOKEN

Value = TypeVar("Value")


class Secrets:
    def __init__(self, config: Config, earlier: "Secrets | None" = None) -> None:
        """The `earlier` ones stay hidden too, since a replaced secret may still be valid."""
        self.files: list[str] = []  # where they really are
        self._values: dict[str, str] = {}
        documents: dict[Path, object] = {config.folder / SETTINGS_FILE: config.settings}
        documents |= {x.folder / "agent.toml": x.settings for x in config.agents.values()}
        for path, document in documents.items():
            for key, name in _named_in(document, ()):
                try:
                    self._values[name] = self._read(config.folder, name)
                except ConfigError as error:
                    place = printable(str(path))
                    raise ConfigError(f'{place}: "{".".join(key)}": {error}') from None
        spellings = {each for value in self._values.values() for each in _spellings(value)}
        self._spellings: set[str] = spellings | (earlier._spellings if earlier else set())
        longest_first = sorted(self._spellings, key=len, reverse=True)
        self._pattern = re.compile("|".join([*map(re.escape, longest_first), TOKEN.pattern]))

    def __getitem__(self, name: SecretName) -> str:
        return self._values[name]

    def values_of(self, names: Mapping[str, SecretName]) -> dict[str, str]:
        return {variable: self._values[name] for variable, name in names.items()}

    def redact(self, value: Value) -> Value:
        """Replaces every secret and gateway token in text or in JSON data."""
        clean: Any = value
        if isinstance(value, str):
            clean = self._pattern.sub("[secret]", value)
        elif isinstance(value, dict):
            clean = {self.redact(key): self.redact(each) for key, each in value.items()}
        elif isinstance(value, list):
            clean = [self.redact(each) for each in value]
        return clean  # type: ignore[no-any-return]

    def redact_unfinished(self, text: str) -> str:
        """Redacts text that is still growing, and drops an end that may begin a secret."""
        clean = self.redact(text)
        longest = max(map(len, self._spellings), default=0)
        for start in range(max(0, len(clean) - longest), len(clean)):
            if any(spelling.startswith(clean[start:]) for spelling in self._spellings):
                return clean[:start]
        return clean

    def _read(self, folder: Path, name: SecretName) -> str:
        source, _, where = name.partition(":")
        if source == "env":
            if where not in os.environ:
                raise ConfigError("its variable is not set. Export it before starting.")
            value = os.environ[where].strip()
        else:
            self.files.append(os.path.realpath(folder / "secrets" / where))
            if not os.path.isfile(self.files[-1]):
                # The name is not repeated, because it may be the secret itself.
                raise ConfigError("its file is not in the folder secrets. Put the secret there.")
            value = read_text(folder / "secrets" / where).strip()
        # A shorter one could not be taken out of text without garbling it.
        if not re.fullmatch(r"[ -~]{8,}", value):
            raise ConfigError("the secret must be one line of at least 8 ASCII characters.")
        return value


def _named_in(value: Any, key: Location) -> Iterator[tuple[Location, SecretName]]:
    if isinstance(value, SecretName):
        yield key, value
    elif isinstance(value, dict) or dataclasses.is_dataclass(value):
        for name, inner in (value if isinstance(value, dict) else vars(value)).items():
            yield from _named_in(inner, (*key, name))


def _spellings(secret: str) -> set[str]:
    """How a service that echoes a request may write it. "Basic xyz" is secret without "Basic"."""
    last_word = secret.rpartition(" ")[2]
    return {
        spelling
        for text in (secret, last_word if len(last_word) >= 8 else secret)
        for spelling in (
            text,
            quote(text, safe=""),
            text.replace("/", "\\/"),
            base64.b64encode(text.encode()).decode().rstrip("="),
        )
    }
