"""`cerco policy`."""

import json
import re

import jsonschema
import pytest

from cerco.core.coverage import complete


def test_check_validates_without_trusting(desk):
    desk.write("cerco.toml", 'files.write = ["../other"]')
    assert desk.cerco("policy", "check").returncode == 0
    assert desk.cerco("policy", "show").returncode == 125


def test_check_says_where_a_mistake_is(desk):
    desk.write("p.toml", "[files]\nwrte = []")
    result = desk.cerco("policy", "check", "p.toml")
    message = 'cerco: p.toml, line 2: unknown key "files.wrte". Did you mean "write"?\n'
    assert (result.returncode, result.stderr) == (125, message)


def test_schema_describes_policies(desk):
    validator = jsonschema.Draft202012Validator(json.loads(desk.cerco("policy", "schema").stdout))
    assert validator.is_valid({"files": {"deny": ["a"]}})
    assert not validator.is_valid({"files": {"deny": "a"}})


def test_show_lists_each_rule_with_its_source(desk):
    desk.write("cerco.toml", 'files.deny = ["**/*.pem", "Secrets"]')
    desk.write("secrets/a")
    desk.write(desk.home / ".ssh/key")
    shown = desk.cerco("policy", "show", "--write", "../other", "--timeout", "1m").stdout
    for row in (
        "Timeout +60 s",
        r"write +\. +workspace +built in",
        r"deny +~/\.ssh +credentials",
        r"deny +\*\*/\*\.pem +files.globs +cerco.toml",
        'deny +Secrets .* does not exist, but "secrets" does',
        "write +~/code/other +files.write +the command line",
    ):
        assert re.search(row, shown), shown


@pytest.mark.parametrize("flags", [(), ("--json",), ("--backend", "bubblewrap")])
def test_show_never_prints_a_variables_value(desk, flags):
    desk.env["API_TOKEN"] = desk.canary
    file = desk.write(desk.home / "p.toml", 'env.pass = ["API_TOKEN"]')
    result = desk.cerco("policy", "show", "--policy", file, *flags)
    assert (result.returncode, desk.canary in result.stdout) == (0, False)


def test_show_as_json(desk):
    data = json.loads(desk.cerco("policy", "show", "--json", "--read", "README").stdout)
    rule = {"access": "read", "rule": "files.read", "source": "the command line"}
    assert {"path": str(desk.ws / "README"), **rule} in data["files"]
    assert (data["workspace"], data["env"]) == (str(desk.ws), ["HOME", "LANG", "PATH"])


@pytest.mark.parametrize("name", ["bubblewrap", "landlock"])
def test_show_compiles_a_plan_even_without_the_backend(desk, name):
    desk.env |= {"PATH": "/nonexistent", "CERCO_BWRAP": "/nonexistent"}
    data = json.loads(desk.cerco("policy", "show", "--backend", name, "--json").stdout)
    assert any(str(desk.ws) in step["target"] for step in data["plan"])
    assert data["coverage"].keys() >= complete({}, ()).keys()
    assert all(row["gap"] or row["level"] == "enforced" for row in data["coverage"].values())
    shown = desk.cerco("policy", "show", "--backend", name).stdout
    assert f"Plan for {name}" in shown
    assert re.search("partial +protected.new", shown)
    assert not desk.state.exists()


def test_show_lists_the_network_but_no_secret(desk):
    desk.env |= {"EXAMPLE_TOKEN": desk.canary, "npm_config_registry": "https://mirror.test"}
    text = """
        credentials = [{ env = "EXAMPLE_TOKEN", host = "a.test", allow = ["get /a/**"] }]
        [network]
        registries = ["npm"]
        hosts = { "db.test" = "127.1" }
        publish = [3000]
        sockets = ["~/app.sock"]
    """
    flags = ("--policy", desk.write(desk.home / "p.toml", text), "--allow-host", "b.test:22")
    shown = desk.cerco("policy", "show", *flags).stdout
    for row in (
        "allow host +b.test:22 +network.allow in the command line",
        "allow host +mirror.test:443 +network.registries in .*p.toml",
        r"credential +\$EXAMPLE_TOKEN +sent to a.test for GET /a/\*\*",
        "resolve +db.test +as 127.0.0.1",
        "publish +3000",
        f"socket +{desk.home}/app.sock",
    ):
        assert re.search(row, shown), shown
    assert desk.canary not in shown + desk.cerco("policy", "show", "--json", *flags).stdout


def test_show_lists_a_denied_host_even_while_nothing_is_allowed(desk):
    desk.write("cerco.toml", 'network.deny = ["a.test"]')
    assert json.loads(desk.cerco("policy", "show", "--json").stdout)["network"] == [
        {"key": "deny host", "value": "a.test", "detail": "network.deny in cerco.toml"}
    ]
