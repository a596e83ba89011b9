"""`cerco trust`."""

import os
import re
import subprocess

import pytest

GRANT = 'files.write = ["../other"]'


def follow_advice(desk, result, **options):
    """Run the command that a refusal suggests, as a person would paste it."""
    assert result.returncode == 125
    words = re.search(r"`cerco (trust.*?)`", result.stderr)[1]
    advised = desk.host("sh", "-c", f'"$@" {words}', "sh", *desk.command(), **options)
    assert advised.returncode == 0, advised.stderr
    return advised


def test_a_grant_runs_only_between_trust_and_its_revocation(desk):
    desk.write("cerco.toml", GRANT)
    command, marker = ("run", "--", "touch", "../other/ran"), desk.sibling / "ran"
    refused = desk.cerco(*command)
    assert not marker.exists()
    follow_advice(desk, refused)
    assert (desk.cerco(*command).returncode, marker.exists()) == (0, True)
    assert "no longer trusted" in desk.cerco("trust", "--revoke").stdout
    assert desk.cerco(*command).returncode == 125


def test_trust_shows_what_is_granted_and_marks_the_risks(desk):
    desk.write(
        "cerco.toml",
        """
        extends = ["git-config"]
        files = { write = ["out", ".mcp.json"], read = ["~/.ssh"], deny = ["**/*.pem", "readme"] }
        env = { pass = ["CI"], set = { A = "b" } }
        """,
    )
    (desk.ws / "out").symlink_to(desk.sibling)
    shown = desk.cerco("trust").stdout
    for row in (
        "extends +git-config",
        f'write +{desk.sibling} +written as "out"; outside the workspace',
        r"write .*\.mcp\.json +LIFTS A PROTECTION",
        r"read .*\.ssh +OPENS CREDENTIALS",
        r"deny +\*\*/\*\.pem",
        'readme +does not exist, but "README" does',
        "pass +CI",
        "set +A=b",
    ):
        assert re.search(row, shown), shown


@pytest.mark.parametrize(("answer", "status", "later"), [("y", 0, 0), ("", 1, 125)])
def test_on_a_terminal_trust_asks_first(desk, answer, status, later):
    desk.write("cerco.toml", GRANT)
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb"):
        keys.write(f"{answer}\n".encode())
        assert desk.cerco("trust", stdin=terminal, stdout=terminal).returncode == status
    assert desk.cerco("policy", "show").returncode == later


def test_the_advised_command_works_from_another_folder(desk):
    desk.write("my agent.toml", GRANT)
    show = ("policy", "show", "--workspace", "project", "--policy", "project/my agent.toml")
    follow_advice(desk, desk.cerco(*show, cwd=desk.ws.parent), cwd=desk.ws.parent)
    assert desk.cerco(*show, cwd=desk.ws.parent).returncode == 0


def test_the_users_config_in_a_workspace_can_be_trusted_and_forgotten(desk):
    file = desk.write("cerco/cerco.toml", 'files.read = ["~/.ssh"]')
    (desk.home / ".config").symlink_to(desk.ws)
    assert "OPENS CREDENTIALS" in follow_advice(desk, desk.cerco("policy", "show")).stdout
    assert desk.cerco("policy", "show").returncode == 0
    file.unlink()
    follow_advice(desk, desk.cerco("policy", "show"))
    assert desk.cerco("policy", "show").returncode == 0


def test_a_damaged_record_is_replaced(desk):
    desk.write("cerco.toml", GRANT)
    desk.cerco("trust")
    next((desk.state / "trust").iterdir()).write_text("{")
    follow_advice(desk, desk.cerco("policy", "show"))
    assert desk.cerco("policy", "show").returncode == 0


def test_a_file_outside_the_workspace_needs_no_trust(desk):
    file = desk.write(desk.home / "policy.toml", GRANT)
    assert "needs no trust" in desk.cerco("trust", file).stdout


def test_a_bad_policy_is_not_trusted(desk):
    desk.write("cerco.toml", 'files.write = ["~/.local/state/cerco"]')
    assert desk.cerco("trust").returncode == 125
    assert not (desk.state / "trust").exists()


def test_trust_cannot_be_given_from_inside(desk):
    desk.write("agent.toml", GRANT)
    result = desk.cerco(
        "run",
        *desk.showing_cerco,
        "--",
        *desk.command("trust", "agent.toml"),
        stdin=subprocess.DEVNULL,
    )
    assert (result.returncode, "inside a sandbox" in result.stderr) == (125, True), result.stderr
    assert desk.cerco("policy", "show", "--policy", "agent.toml").returncode == 125


def test_trust_shows_every_network_grant_of_this_file_and_marks_the_risks(desk):
    desk.env["npm_config_registry"] = "https://mirror.test"
    desk.write(desk.home / ".config/cerco/cerco.toml", "network.publish = [4999]")
    desk.write(
        "cerco.toml",
        """
        credentials = [{ env = "EXAMPLE_TOKEN", host = "a.test", header = "X-Key" }]
        [network]
        allow = ["*", "0x7f.1:22", "ex\u0430mple.test"]
        deny = ["admin.test"]
        registries = ["npm"]
        publish = [3000]
        sockets = ["app.sock"]
        """,
    )
    (desk.ws / "app.sock").symlink_to(desk.home / "daemon.sock")
    shown = desk.cerco("trust").stdout
    for row in (
        r"allow host +\* +ANY PUBLIC ADDRESS",
        "allow host +0x7f.1:22 +REACHES THIS MACHINE",
        "mple.test +that is xn--",
        "deny host +admin.test",
        "registries +npm",
        "allow host +mirror.test:443",
        "publish +3000",
        f'sockets +{desk.home}/daemon.sock +written as "app.sock"',
        r"credential +\$EXAMPLE_TOKEN +sent to a.test in X-Key for any request",
    ):
        assert re.search(row, shown), shown
    assert not re.search("publish +4999", shown)


def test_trust_shows_fixed_names_and_denies_even_while_nothing_is_allowed(desk):
    desk.write("cerco.toml", 'network = { deny = ["a.test"], hosts = { "b.test" = "127.0.0.1" } }')
    assert re.search(
        "deny host +a.test\n +resolve +b.test +as 127.0.0.1", desk.cerco("trust").stdout
    )
