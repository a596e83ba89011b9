"""Checking a parsed policy, with errors that name the key and the likely fix."""

from typing import Any

from cerco.core.host.text import quoted
from cerco.core.policy import globs, network_checks, shape
from cerco.core.policy.keys import KEYS, Sections
from cerco.core.policy.settings import FORMAT_VERSION, Settings
from cerco.core.policy.shape import InvalidError, Location
from cerco.core.policy.value_checks import LONGEST_PATH, huge_number, too_large

Table = dict[str, Any]

_MOST_PATTERNS = 1000
_CREDENTIALS = ("credentials",)
# A wrong value here is often the secret itself, so it is not repeated.
_NEVER_QUOTED = {("credentials", name) for name in ("env", "header", "username")}
_HOST_KEYS = {("network", "allow"), ("network", "deny"), ("credentials", "host")}
_GLOB_KEYS = {("files", "deny"), ("files", "read"), ("changes", "exclude")}


class InvalidPolicyError(Exception):
    def __init__(self, key: Location, message: str, credential: int | None = None) -> None:
        super().__init__(message)
        self.key = key
        self.credential = credential  # which entry of [[credentials]], from 0


def validate(data: Any) -> Table:
    """The policy in its normal form, in which no key is empty."""
    if not isinstance(data, dict):
        raise InvalidPolicyError((), 'a policy is a table of keys, such as {"version": 1}.')
    if (key := huge_number(data)) is not None:
        raise InvalidPolicyError(key, too_large(key))
    _check_version(data.get("version", FORMAT_VERSION))
    try:
        typed = shape.build(data, Sections)
    except InvalidError as error:
        raise _explained(error) from None
    return _clean_table(typed | {"version": FORMAT_VERSION}, (), None)


def settings_of(policy: Table) -> Settings:
    """`policy` is in the normal form that `validate` returns."""
    fields: Table = {"limits": {}, "plain": {}}
    for location, key in KEYS.items():
        table = policy.get(location[0], {}) if location[1:] else policy
        if location[:1] != _CREDENTIALS and location[-1] in table:
            value = key.parse(table[location[-1]])
            if key.setting == "limits":
                fields["limits"][location[-1]] = value
            elif key.setting == "plain" and value is not None:
                fields["plain"][".".join(location)] = value
            elif key.setting != "plain":
                fields[key.setting] = value
    unset = {location[1]: None for location in KEYS if location[:1] == _CREDENTIALS}
    return Settings(**fields, credentials=[unset | each for each in policy.get("credentials", ())])


def _check_version(version: object) -> None:
    if type(version) is int and FORMAT_VERSION < version < 1 << 63:
        raise InvalidPolicyError(
            ("version",),
            f"version {version} is newer than this Cerco understands ({FORMAT_VERSION}). "
            "Upgrade Cerco.",
        )
    if type(version) is not int or version != FORMAT_VERSION:
        raise InvalidPolicyError(
            ("version",), f'"version" must be {FORMAT_VERSION}, with no quotes or decimals.'
        )


def _explained(error: InvalidError) -> InvalidPolicyError:
    """Adds what only a policy's keys can tell of the mistake."""
    is_unknown = isinstance(error, shape.UnknownKeyError)
    key = error.key if is_unknown else error.key[:2]
    dotted, is_credential = quoted(".".join(key)), key[:1] == _CREDENTIALS
    if isinstance(error, shape.UnknownKeyError):
        message = f"unknown key {dotted}. {_where_it_belongs(key) or error.hint}"
    elif isinstance(error, shape.MissingKeyError):
        message = f'each entry of {dotted} needs "{error.missing}".'
    elif key == _CREDENTIALS and not error.entries:
        message = f"write each entry of {dotted} under [[credentials]]."
    elif key == ("process", "cpu"):
        message = f"{dotted} must be a number of cores, such as 0.5."
    elif key == ("network", "publish"):
        message = f"{dotted} must list ports without quotes, such as [3000]."
    else:
        is_entry = len(error.entries) > (1 if is_credential and key[1:] else 0)
        message = f"{'each value of ' if is_entry else ''}{dotted} {error}"
        if key == ("network", "hosts"):
            message = message[:-1] + ', and a name needs quotes too: { "db.test" = "127.0.0.1" }.'
    credential = error.entries[0] if is_credential and error.entries else None
    return InvalidPolicyError(key, message, credential)


def _where_it_belongs(key: Location) -> str:
    if key[-1] in ("version", "extends"):
        return "Move it above the first [section]."
    if key[-1] == "mode":
        return "The mode is chosen with --mode, never by a file."
    if key[0] == "credentials" and key[-1] in ("token", "secret", "password", "key", "value"):
        return 'A policy holds no secrets: export it on the host, and name the variable in "env".'
    homes = [f"[{each[0]}]" for each in KEYS if each[1:] == key[-1:] and each[0] != "credentials"]
    return f"It belongs under {' or '.join(homes)}." if homes else ""


def _clean_table(table: Table, above: Location, credential: int | None) -> Table:
    cleaned = {name: _clean(value, (*above, name), credential) for name, value in table.items()}
    return {name: value for name, value in cleaned.items() if value not in (None, (), {})}


def _clean(value: Any, key: Location, credential: int | None) -> Any:
    """The value in its normal form, once each entry has passed its key's check."""
    if key == _CREDENTIALS:
        return tuple(_credential(entry, index) for index, entry in enumerate(value))
    if key not in KEYS:
        return _clean_table(value, key, credential) if isinstance(value, dict) else value

    def checked(entry: Any, shown: object) -> Any:
        try:
            return KEYS[key].check(entry)
        except ValueError as error:
            message = f"{'.'.join(key)} {_complaint(key, str(shown))}: {error}"
            message += "" if message[-1] in ".?" else "."
            raise InvalidPolicyError(key, message, credential) from None

    if isinstance(value, dict):
        return dict(checked(item, item[0]) for item in value.items())
    if key in _GLOB_KEYS:
        _check_pattern_count(value, key)
    if isinstance(value, tuple):
        return tuple(checked(entry, entry) for entry in value)
    return value if value is None else checked(value, value)


def _complaint(key: Location, value: str) -> str:
    if key in _NEVER_QUOTED:
        return "is not valid"
    return f"has {quoted(network_checks.with_login_hidden(value) if key in _HOST_KEYS else value)}"


def _credential(entry: Table, index: int) -> Table:
    if entry.get("header") is not None and entry.get("username") is not None:
        message = 'a credential takes "header" or "username", not both. Remove one.'
        raise InvalidPolicyError(("credentials", "header"), message, index)
    if entry.get("allow") == ():
        message = (
            'a credential with an empty "allow" could never be used. List requests, or remove it.'
        )
        raise InvalidPolicyError(("credentials", "allow"), message, index)
    return _clean_table(entry, _CREDENTIALS, index)


def _check_pattern_count(paths: tuple[str, ...], key: Location) -> None:
    """Braces multiply, so a small file could otherwise take minutes to load."""
    count = 0
    for path in paths:
        if globs.is_pattern(path) or "{" in path:
            try:
                count += len(globs.alternatives(path[:LONGEST_PATH]))
            except ValueError:
                return  # the entry's own check says what is wrong
        if count > _MOST_PATTERNS:
            raise InvalidPolicyError(
                key, f"{'.'.join(key)} has more than {_MOST_PATTERNS} globs. Use fewer, wider ones."
            )
