"""The kinds of value in the configuration, each with its check."""

import ipaddress
import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from cerco.policy.limits import parse_size
from cerco.policy.settings import parse_duration

NAME = r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}"


def name(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(NAME, value):
        raise ValueError("write a name of up to 64 letters, digits, - and _, in quotes")
    return value


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _count(value: Any) -> int:
    if type(value) is not int or not 0 < value < 1 << 31:
        raise ValueError("write a whole number above zero, without quotes")
    return value


def _duration(value: Any) -> float:
    return parse_duration(value if type(value) in (str, int, float) else 0)


def _size(value: Any) -> int:
    return parse_size(value if type(value) in (str, int) else 0)


def _url(value: Any) -> str:
    """The value is never repeated, because a login may have been pasted into it."""
    shape = r"https?://([A-Za-z0-9.-]+|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?(/[\w./~%-]*)?"
    if not isinstance(value, str) or not re.fullmatch(shape, value, re.ASCII):
        raise ValueError('write a URL such as "https://api.example.com/v1", with no login or query')
    parts = urlsplit(value)
    if parts.port == 0:
        raise ValueError("the port cannot be 0")
    if parts.scheme == "http" and not is_loopback(parts.hostname or ""):
        raise ValueError("plain http would expose credentials; use https, except on loopback")
    return value


def _header(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", value):
        raise ValueError('write a header\'s name, such as "X-Api-Key"')
    return value


class SecretName(str):
    """Where a secret is kept: "env:VARIABLE", or "file:NAME" in the folder `secrets`."""


def _secret(value: Any) -> SecretName:
    shape = r"env:[A-Za-z_]\w*|file:\w[\w.-]*"
    if not isinstance(value, str) or not re.fullmatch(shape, value, re.ASCII):
        raise ValueError(
            'the configuration holds no secrets; write "env:VARIABLE", or "file:NAME" for a file '
            "in the folder secrets"
        )
    return SecretName(value)


Name = Annotated[str, name]
Count = Annotated[int, _count]
Seconds = Annotated[float, _duration]
Size = Annotated[int, _size]
Url = Annotated[str, _url]
Header = Annotated[str, _header]
Secret = Annotated[SecretName, _secret]
