"""`cerco explain`."""

import json
import os
import shlex

import pytest

from desk import Desk


def explain(desk, *args, **options):
    result = desk.cerco("explain", *args, "--json", **options)
    decision = json.loads(result.stdout)
    assert result.returncode == (0 if decision["allowed"] else 1)
    return decision


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("args", "allowed", "rule"),
    [
        ("write new/file", True, "workspace"),
        ("write ../other/notes.txt", False, "default"),
        ("read ~/.ssh/id_ed25519", False, "credentials"),
        ("write cerco.toml", False, "policy"),
        ("write /dev/stdout", True, "system"),
        ("read a/b.pem --deny **/*.pem", False, "files.globs"),
        ("exec sh", True, "toolchain"),
        ("exec bin/tool --deny bin", False, "files.deny"),
        ("connect example.com:443", False, "network"),
    ],
)
def test_the_status_is_the_verdict_and_the_rule_is_named(desk, args, allowed, rule):
    decision = explain(desk, *args.split())
    assert (decision["allowed"], decision["rule"]) == (allowed, rule)


def test_a_denial_says_where_its_rule_was_written_and_how_to_allow_it(desk):
    desk.write("cerco.toml", 'files.read = ["deploy"]')
    assert desk.cerco("explain", "write", "deploy/a b").stdout.splitlines() == [
        f"denied: write {desk.ws}/deploy/a b",
        '  rule: files.read (read = "deploy" in cerco.toml)',
        "  to allow it: --write 'deploy/a b'",
    ]


def test_a_link_is_judged_by_its_target(desk):
    (desk.ws / "key").symlink_to(desk.home / ".ssh/key")
    assert explain(desk, "read", "key")["rule"] == "credentials"


def test_paths_and_suggestions_are_relative_to_the_current_folder(desk):
    desk.write("cerco.toml", 'files.deny = ["sub"]')
    file = desk.write("sub/-file")
    args = ("read", "./-file", "--workspace", "..")
    decision = explain(desk, *args, cwd=file.parent)
    assert (decision["target"], decision["allowed"]) == (str(file), False)
    assert explain(desk, *args, *shlex.split(decision["suggestion"]), cwd=file.parent)["allowed"]


def test_the_hosts_files_in_tmp_are_hidden_but_new_ones_can_be_made(desk):
    with Desk(desk.account, parent="/tmp") as other:
        assert not explain(desk, "read", other.ws / "README")["allowed"]
    assert explain(desk, "write", f"/tmp/{desk.canary}")["allowed"]


@pytest.fixture
def unprivileged(accounts):
    with Desk(accounts("nobody" if os.getuid() == 0 else "user")) as desk:
        yield desk


@pytest.mark.parametrize("flags", ["--deny **/*.pem", "--read sub/a --deny sub/z.pem"])
def test_a_folder_that_cannot_be_searched_for_what_is_denied_is_hidden_whole(unprivileged, flags):
    unprivileged.write("sub/z.pem").parent.chmod(0)
    assert not explain(unprivileged, "read", "sub/other", *flags.split())["allowed"]


def test_a_user_config_that_cannot_be_read_is_not_skipped(unprivileged):
    unprivileged.write(unprivileged.home / ".config/cerco/cerco.toml", "").parent.chmod(0)
    result = unprivileged.cerco("explain", "read", "README")
    assert (result.returncode, "permission denied" in result.stderr) == (125, True)


@pytest.mark.parametrize("target", ["Example.com.", "example.com:22", "[::1]:5432", "0x7f.1:80"])
def test_the_suggested_flag_allows_the_connection(desk, target):
    flag = shlex.split(explain(desk, "connect", target)["suggestion"])
    assert explain(desk, "connect", target, *flag)["rule"] == "network.allow"


@pytest.mark.parametrize(
    ("url", "target"),
    [
        ("HTTP://example.com?a=b", "example.com:80"),
        ("https://dev:secret@[::1]:8443/a", "[::1]:8443"),
        ("ssh://git@example.com/a.git", "example.com:22"),
    ],
)
def test_a_url_stands_for_its_host_and_port(desk, url, target):
    assert explain(desk, "connect", url)["target"] == target


def test_a_deny_is_named_even_while_nothing_is_allowed(desk):
    desk.write("cerco.toml", 'network.deny = ["*.example.com"]')
    assert desk.cerco("explain", "connect", "a.example.com").stdout.splitlines() == [
        "denied: connect a.example.com",
        '  rule: network.deny (deny = "*.example.com" in cerco.toml)',
        '  to allow it: remove "*.example.com" from deny in cerco.toml',
    ]


def test_a_socket_is_explained_by_its_path(desk):
    file = desk.write(desk.home / "p.toml", 'network.sockets = ["~/app.sock"]')
    assert not explain(desk, "connect", "~/app.sock")["allowed"]
    assert explain(desk, "connect", "~/app.sock", "--policy", file)["allowed"]


@pytest.mark.parametrize(
    ("args", "fix"),
    [
        (["example.com:http"], "a port is one number"),
        (["db://example.com"], "Write HOST:PORT"),
        (["a.test", "--allow-host", ""], "not a host name"),
        (["a.test", "--allow-host", "3000"], "localhost:3000"),
        (["a.test", "--allow-host", "a.test,b.test"], "each host on its own"),
        (["a.test", "--allow-host", "https://dev:secret@a.test"], "not a URL"),
    ],
)
def test_a_bad_host_is_an_error_and_not_a_verdict(desk, args, fix):
    result = desk.cerco("explain", "connect", *args)
    assert (result.returncode, fix in result.stderr) == (125, True), result.stderr
    assert "secret" not in result.stderr


@pytest.mark.lengthy
def test_withheld_variable_is_found_and_its_fix_works(desk):
    desk.env |= {"SERVICE_TOKEN": desk.canary, "SHLVL": "1"}
    decision = explain(desk, "env", "SERVICE_TOKEN")
    assert (decision["allowed"], desk.sh("echo $SERVICE_TOKEN").stdout) == (False, "\n")
    listed = desk.cerco("explain", "env").stdout
    assert "SHLVL" not in listed
    assert ("SERVICE_TOKEN" in listed, "LANG" in listed, desk.canary in listed) == (
        True,
        False,
        False,
    )
    fix = shlex.split(decision["suggestion"])
    assert explain(desk, "env", "SERVICE_TOKEN", *fix)["allowed"]
    assert desk.sh("echo $SERVICE_TOKEN", *fix).stdout == f"{desk.canary}\n"
    assert "not set here" in explain(desk, "env", "LC_ALL")["reason"]
    assert desk.cerco("explain", "read").returncode == 125
