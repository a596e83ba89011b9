"""Checks on `[network]` and `[[credentials]]`. Each raises ValueError with the fix."""

import contextlib
import re

from cerco.core.host.text import did_you_mean
from cerco.core.policy.addresses import parse_host
from cerco.core.policy.network import parse_host_rule
from cerco.core.policy.requests import parse_request_rule
from cerco.core.policy.settings import REGISTRIES, SERVICES

_NOT_FOR_SECRETS = ("host", "content-length", "transfer-encoding", "connection", "upgrade")


def host_rule(text: str) -> str:
    parse_host_rule(text)
    return text.removesuffix("/")


def single_host(text: str) -> str:
    if "*" in text or "/" in host_rule(text):
        raise ValueError("a credential is for one host; write an entry for each")
    return host_rule(text)


def registry(name: str) -> str:
    if name not in REGISTRIES:
        hint = did_you_mean(name, list(REGISTRIES))
        raise ValueError(
            f"Cerco cannot read that tool's settings; list its hosts under allow. {hint}"
        )
    return name


def service(name: str) -> str:
    if name not in SERVICES:
        raise ValueError(f"Cerco can open no such service. {did_you_mean(name, list(SERVICES))}")
    return name


def fixed_address(item: tuple[str, str]) -> tuple[str, str]:
    with contextlib.suppress(ValueError):
        if isinstance(parse_host(item[0]), str) and not isinstance(parse_host(item[1]), str):
            return item
    raise ValueError('map one name to an address, with no ports, as in { "db.test" = "127.0.0.1" }')


def port(number: int) -> int:
    if not 0 < number < 65536:
        raise ValueError("a port is a number from 1 to 65535")
    return number


def variable(name: str) -> str:
    # Many tokens are valid names, and a name is shown in messages and listings.
    is_token = any(
        len(word) >= (16 if re.search("[0-9]", word) else 28) for word in name.split("_")
    )
    if is_token or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(
            'write the name of the variable that holds the secret, such as "EXAMPLE_TOKEN", '
            "with no $, and never the secret itself"
        )
    if name in ("PATH", "HOME"):
        raise ValueError("commands need that variable; keep the secret in one of its own")
    return name


def request_rule(text: str) -> str:
    if re.search(r"[,;]\s*(/|(\*|[A-Za-z]+) +/)", text):
        raise ValueError('that is several entries in one. Write ["GET /a", "POST /b"]')
    parse_request_rule(text)
    return text


def header(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name) or name.lower() in _NOT_FOR_SECRETS:
        raise ValueError('write the name of the header that carries it, such as "X-Api-Key"')
    return name


def username(name: str) -> str:
    if ":" in name or not name.isprintable():
        raise ValueError("write the user's name alone, without a colon or a password")
    return name


def with_login_hidden(text: str) -> str:
    """Hides the login in a host that was written as a URL, so that a message can quote it."""
    return re.sub(r"^(\w+://)?.*@", r"\1...@", text, flags=re.DOTALL)
