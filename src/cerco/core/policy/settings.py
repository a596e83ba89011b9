"""A validated policy in plain values, so that a run need not import the parser to use one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from cerco.core.host.light_typing import Any, NamedTuple

FORMAT_VERSION = 1
REGISTRIES = ("pip", "npm", "cargo", "go", "maven")
SERVICES = ("trustd",)
DISPLAYS = ("none", "private", "host")  # each grants more than the one before
# What a command's output may do through the person's terminal, besides drawing on it.
TERMINAL_GRANTS = {
    "clipboard-write": "set your clipboard",
    "clipboard-read": "read your clipboard",
    "notifications": "raise a desktop notification",
    "all": "use all that your terminal can do, which may include reading files and typing",
}

_YEAR = 365 * 86400
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": _YEAR}


class Settings(NamedTuple):
    extends: Sequence[str] = ()
    write: Sequence[str] = ()
    read: Sequence[str] = ()
    deny: Sequence[str] = ()
    timeout: float | None = None
    env_pass: Sequence[str] = ()
    env_set: Mapping[str, str] = {}
    allow_hosts: Sequence[str] = ()
    deny_hosts: Sequence[str] = ()
    registries: Sequence[str] = ()
    hosts: Mapping[str, str] = {}
    publish: Sequence[int] = ()
    sockets: Sequence[str] = ()
    credentials: Sequence[Mapping[str, Any]] = ()
    limits: Mapping[str, float] = {}
    deny_exec: Sequence[str] = ()
    devices: Sequence[str] = ()
    display: str | None = None
    screen: str | None = None
    exclude: Sequence[str] = ()
    keep: int | None = None
    max_size: int | None = None
    services: Sequence[str] = ()
    checkpoint: bool | None = None
    terminal: Sequence[str] = ()
    plain: Mapping[str, Any] = {}  # each key that has no field above, by its dotted name

    @property
    def opens_network(self) -> bool:
        return bool(self.allow_hosts or self.registries or self.publish or self.credentials)

    @property
    def has_process_or_changes_keys(self) -> bool:
        """Whether `loader/process.py` has anything to resolve. It is loaded only then."""
        changes = self.exclude or self.keep or self.max_size or self.checkpoint is not None
        return bool(self.limits or self.deny_exec or self.devices or changes)


class Source(NamedTuple):
    """Settings, and where they came from."""

    label: str
    settings: Settings
    file: str | None = None  # absolute, as it was named
    content: bytes = b""
    has_its_keys: bool = False  # a proxy further out holds those of the agents that it names
    folder: str = ""  # for a project's file above the workspace: where its relative paths start


def last_value(settings: Sequence[Settings], field: str) -> Any:
    """The field's value in the last policy that sets it, or None."""
    values = (getattr(each, field) for each in reversed(settings))
    return next((value for value in values if value is not None), None)


def parse_duration(value: str | float, *, years: int = 1) -> float:
    """Seconds in a number, or in text such as "30s" or "1h30m". Raises ValueError."""
    seconds = _add_up(value) if isinstance(value, str) else value
    if not 0 < seconds <= years * _YEAR:
        longest = "a year" if years == 1 else f"{years} years"
        raise ValueError(
            f'write a duration above zero and within {longest}, such as "30s", "10m" or "7d"'
        )
    return float(seconds)


def _add_up(text: str) -> float:
    import re

    if re.search(r"[0-9] ?(M(?![a-zA-Z])|[mM][oO])", text):
        raise ValueError(
            'write a duration with "m" for minutes, or in days for months, such as "30d": "M" '
            "could mean either, and months differ in length"
        )
    text = text.strip().lower()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return float(text)
    part = r"([0-9]+(?:\.[0-9]+)?) ?(ms|[smhdwy]) ?"
    if not re.fullmatch(f"(?:{part})+", text):
        return 0
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text))
