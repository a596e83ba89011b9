"""The kinds of value in the configuration, each with its check."""

import ipaddress
import json
import math
import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from cerco.core.policy.limits import parse_size
from cerco.core.policy.settings import parse_duration
from cerco.tenancy import NAME


def name(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(NAME, value):
        raise ValueError("write a name of up to 64 letters, digits, - and _, in quotes")
    return value


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_json(value: Any) -> None:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError("JSON has no dates, inf or nan; put a date in quotes") from None


def _count(value: Any) -> int:
    if type(value) is not int or not 0 < value < 1 << 31:
        raise ValueError("write a whole number above zero, without quotes")
    return value


def _amount(value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise ValueError("write a number that is not negative, without quotes or a currency")
    return float(value)


def duration(value: Any) -> float:
    return parse_duration(value if type(value) in (str, int, float) else 0, years=100)


def _retention(value: Any) -> float:
    """Nobody keeps records for 90 seconds or 6 minutes, and the mistake would erase them."""
    seconds = duration(value)
    if seconds < 24 * 3600 and re.fullmatch(r"[\d. ]+m?", str(value).strip()):
        raise ValueError(
            "a bare number is seconds and m is minutes, which would erase the records. Write "
            'days or years, such as "90d" or "7y"'
        )
    return seconds


def _size(value: Any) -> int:
    return parse_size(value if type(value) in (str, int) else 0)


def url(value: Any) -> str:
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


def url_with_query(value: Any) -> str:
    """Entra publishes an application's own signing keys at an address with ?appid=."""
    base, _, query = value.partition("?") if isinstance(value, str) else (value, "", "")
    if not re.fullmatch(r"[\w.~%=&-]*", query, re.ASCII):
        raise ValueError("write a query such as ?appid=ID")
    url(base)
    return str(value)


def _proxy_url(value: Any) -> str:
    shape = r"https?://([A-Za-z0-9.-]+|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?/?"
    if not isinstance(value, str) or not re.fullmatch(shape, value) or urlsplit(value).port == 0:
        raise ValueError('write a URL such as "http://proxy.example.com:3128", with no login')
    return value


def _parameters(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("write a table, such as { temperature = 0.2 }")
    require_json(value)
    for key in ("model", "messages", "input", "system", "instructions", "tools", "stream"):
        if key in value:
            raise ValueError(f'the gateway sets "{key}" itself; remove it')
    return value


def _variable(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z_]\w*", value, re.ASCII):
        raise ValueError("write a variable's name, such as API_TOKEN")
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
Amount = Annotated[float, _amount]
Seconds = Annotated[float, duration]
Retention = Annotated[float, _retention]
Size = Annotated[int, _size]
Url = Annotated[str, url]
UrlWithQuery = Annotated[str, url_with_query]
ProxyUrl = Annotated[str, _proxy_url]
Parameters = Annotated[dict[str, Any], _parameters]
Variable = Annotated[str, _variable]
Header = Annotated[str, _header]
Secret = Annotated[SecretName, _secret]
