"""Claude Code's settings.json, as people write it."""

import json

import pytest

from cerco import PolicyError

SETTINGS = {
    "model": "any",
    "env": {"EXAMPLE_TOKEN": "s3cret"},
    "hooks": {},
    "permissions": {
        "defaultMode": "acceptEdits",
        "allow": ["Bash(npm test:*)", "Edit(src/**/*.ts)", "WebFetch(domain:docs.example.com)"],
        "ask": ["Bash(git push:*)"],
        "deny": ["Read(./.env)", "Read(*.pem)", "Edit(/deploy/**)", "Bash(curl:*)", "WebSearch"],
        "additionalDirectories": ["../other"],
    },
    "sandbox": {
        "enabled": True,
        "autoAllowBashIfSandboxed": True,
        "excludedCommands": ["docker"],
        "filesystem": {"denyWrite": [".env.*"]},
        "network": {"allowedDomains": ["*.example.org"], "allowLocalBinding": True},
    },
}


def test_project_settings_import_whole_and_leave_the_project_writable(bench):
    for name in (".env", ".env.example", "a/b/key.pem", "deploy/run", "a/.env"):
        bench.write(name)
    result = bench.convert(SETTINGS)
    assert (result.losses, "s3cret" in result.text) == ("", False)
    levels = {
        "README": "write",
        "a/.env": "write",
        "../other/notes.txt": "write",
        ".env.example": "read",
        "deploy/run": "read",
        ".env": "deny",
        "a/b/key.pem": "deny",
    }
    assert dict(zip(levels, bench.levels(result.policy, *levels), strict=True)) == levels
    hosts = ("docs.example.com:443", "a.example.org:443", "example.net:443")
    assert bench.reachable(result.policy, *hosts) == list(hosts[:2])
    assert "Bash(curl:*)" in result.notes and "excludedCommands" in result.notes


def test_absolute_rule_has_two_slashes_and_a_denied_domain_wins(bench):
    rules = [f"Read(/{bench.ws}/README)", "WebFetch(domain:a.example.com)"]
    network = {"allowedDomains": ["*.example.com"]}
    policy = bench.convert({"permissions": {"deny": rules}, "sandbox": {"network": network}}).policy
    assert bench.levels(policy, "README") == ["deny"]
    assert not bench.reachable(policy, "a.example.com:443")


def test_relative_paths_in_the_users_settings_start_at_their_folder(desk):
    settings = {
        "permissions": {"deny": ["Read(/notes/**)", "Read(./secret)"]},
        "sandbox": {"filesystem": {"denyRead": ["./plans"]}},
    }
    file = desk.write(desk.home / ".claude/settings.json", json.dumps(settings))
    text = desk.cerco("policy", "import", file).stdout
    for path in ('"~/.claude/notes"', '"~/.claude/./plans"', '"./secret"'):
        assert path in text


@pytest.mark.parametrize(
    "settings",
    [{"sandbox": {"network": []}}, {"permissions": {"deny": "Read(a)"}}, {"sandbox": 1}],
)
def test_wrong_shape_is_named(bench, settings):
    with pytest.raises(PolicyError, match=r"(sandbox|permissions)\S* must be"):
        bench.convert(settings, "claude-code")


def test_unknown_sandbox_key_is_a_loss(bench):
    assert "denyAll" in bench.convert({"sandbox": {"denyAll": True}}).losses
