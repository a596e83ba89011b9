"""A new key fails here until somebody has decided whether an untrusted file may set it."""

import pytest

from cerco.core.policy.loader.trust import first_grant
from cerco.core.policy.settings import Settings, Source

# These become rules, which are judged by where their paths lead; test_trust.py covers them.
PATHS = {"write", "read", "sockets"}
GRANTS = {
    "extends": ["node"],
    "env_pass": ["CI"],
    "env_set": {"CI": "1"},
    "allow_hosts": ["example.com"],
    "registries": ["pip"],
    "hosts": {"db.test": "127.0.0.1"},
    "publish": [3000],
    "credentials": [{"env": "TOKEN"}],
    "limits": {"processes": 1 << 40},
    "devices": ["gpu"],
    "display": "private",
    "exclude": ["src"],
    "keep": 1,
    "max_size": 1,
    "services": ["trustd"],
    "checkpoint": False,
    "terminal": ["all"],
    "plain": {"process.example": 0},
}
HARMLESS = {
    "deny": [".env"],
    "deny_hosts": ["example.com"],
    "deny_exec": ["curl"],
    "timeout": 5,
    "screen": "800x600",
}


@pytest.mark.parametrize("key", sorted(set(Settings._fields) - PATHS))
def test_an_untrusted_file_can_set_only_what_grants_nothing(key):
    source = Source("cerco.toml", Settings(**{key: (GRANTS | HARMLESS)[key]}))
    assert (first_grant(source, [], None, "/project", []) is not None) == (key in GRANTS)
