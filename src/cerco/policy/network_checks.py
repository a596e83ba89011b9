"""Checks on `[network]` and `[[credentials]]`. Each raises ValueError with the fix."""

import re

from cerco.host.text import did_you_mean
from cerco.policy.addresses import parse_host
from cerco.policy.network import parse_host_rule
from cerco.policy.requests import parse_request_rule
from cerco.policy.settings import REGISTRIES

_NOT_FOR_SECRETS = ("host", "content-length", "transfer-encoding", "connection", "upgrade")


def host_rule(text: str) -> str:
    parse_host_rule(text := text.removesuffix("/"))
    return text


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


def fixed_address(item: tuple[str, str]) -> tuple[str, str]:
    if not isinstance(parse_host(item[0]), str) or isinstance(parse_host(item[1]), str):
        raise ValueError('map a name to an address, as in { "db.test" = "127.0.0.1" }')
    return item


def port(number: int) -> int:
    if not 0 < number < 65536:
        raise ValueError("a port is a number from 1 to 65535")
    return number


def variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("write the name of the variable that holds the secret")
    return name


def request_rule(text: str) -> str:
    parse_request_rule(text)
    return text


def header(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name) or name.lower() in _NOT_FOR_SECRETS:
        raise ValueError('write the name of the header that carries it, such as "X-Api-Key"')
    return name


def username(name: str) -> str:
    if ":" in name or not name.isprintable():
        raise ValueError("a user's name cannot hold a colon or a control character")
    return name
