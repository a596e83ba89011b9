"""`cerco gateway`, as a person runs it."""

import signal
import sys
from pathlib import Path

import pytest

from desk import PATIENCE, is_locked
from gateway.office import Office, Visitor, cerco_argv, denial
from gateway.standins import Slack


@pytest.mark.lengthy
def test_the_example_works_as_written_for_any_account(bubblewrap_desk, world):
    desk, office = bubblewrap_desk, Office(bubblewrap_desk, world)
    office.folder = desk.home / "new folder"
    made = desk.host(*cerco_argv(desk, "gateway", "init", office.folder, "--tenant", "Acme_2"))
    assert made.returncode == 0, made.stderr
    issue = cerco_argv(desk, "gateway", "token", office.folder, "--account", "billing-user")
    (token,) = desk.host(*issue).stdout.splitlines()
    user = Visitor(office.start_process(), token)
    assert user.call("write_file", path="a.txt", content="hi").status_code == 200
    assert user.call("run", argv=["cat", "a.txt"]).json()["stdout"] == "hi"
    assert user.sh(f"cat '{office.folder}/gateway.toml'")["stdout"] == ""
    user.sh("touch held; flock held sleep 60 >/dev/null 2>&1 &")
    office.process.send_signal(signal.SIGTERM)
    assert office.process.wait(PATIENCE) == 0 and office.process.stderr.read() == ""
    assert not is_locked(office.folder / "state/sessions" / user.session / "held")
    office.stop()


def test_tokens_are_issued_listed_and_revoked(gateway, office):
    _, token = gateway("token", office.folder, "--account", "support-user", "--expires", "1h")
    user = Visitor(office.start(), token.strip())
    assert user.post("/v1/sessions").status_code == 200
    _, listed = gateway("token", office.folder, "--list")
    row = listed.splitlines()[1].split()
    assert row[1] == "support-user" and "never" not in row and user.token not in listed
    assert gateway("token", office.folder, "--revoke", row[0])[0] == 0
    assert denial(user.post("/v1/sessions"))[2] == "token_revoked"


def test_check_explains_a_route_with_the_real_router(gateway, office):
    Slack(office, accounts={"U7": "billing-user"})
    boss = {"account": "support-user", "channel": "slack", "agent": "billing", "senders": ["U1"]}
    office.configure(routes={"boss": boss})
    office.connect_shop(scopes=["read"])
    status, said = gateway("check", office.folder)
    assert status == 0 and "is valid" in said and "lacks the scope write" in said
    for flags, expected, words in (
        (("--account", "support-user"), 0, "reaches the agent support"),
        (("--channel", "slack", "--sender", "U1"), 0, 'route "boss" decides'),
        (("--channel", "slack", "--sender", "U2"), 0, 'route "slack" decides'),
        (("--channel", "slack", "--sender", "U7"), 1, "no_route"),
        (("--account", "approver"), 1, "no_route"),
    ):
        status, said = gateway("check", office.folder, *flags)
        assert status == expected and words in said, said
    assert not (office.desk.state / "tenant").exists()


def test_mistakes_get_their_cause_and_fix(gateway, office):
    folder = office.folder
    for words, complaint in (
        (("init", folder, "--tenant", "acme"), "is not an empty folder"),
        (("init", "new", "--tenant", 'a"\nb'), "letters, digits"),
        (("init", "new[1]", "--tenant", "acme"), "take for a pattern"),
        (("token", folder, "--account", "suport-user"), 'Did you mean "support-user"?'),
        (("token", folder, "--account", "approver", "--expires", "0"), "write a duration"),
        (("token", folder, "--revoke", "nothing"), "no such token"),
        (("token", "absent", "--list"), "gateway init"),
        (("serve", folder, "--port", "70000"), "--port must be"),
        (("check", folder, "--channel", "apo"), 'Did you mean "api"?'),
        (("deploy", folder, "--domain", "a.test {\n"), "write a name such as"),
        (("deploy", folder, "--wheel", "https://files.test/x.whl"), "#sha256="),
    ):
        status, said = gateway(*words)
        assert status == 125 and complaint in said, said


def test_a_missing_extra_gives_the_install_command(desk):
    """The desk's launcher, without site-packages."""
    python, *rest = desk.command("gateway", "check", ".")
    result = desk.host(python, "-S", *rest)
    assert result.returncode == 125 and 'pip install ".[gateway]"' in result.stderr


@pytest.mark.slow
def test_serve_refuses_a_taken_port_and_a_bad_file_without_a_traceback(office):
    serve = cerco_argv(office.desk, "gateway", "serve", office.folder, "--port", office.world.port)
    taken = office.desk.host("prlimit", "--nofile=1024", *serve)
    few_files, refusal = taken.stderr.splitlines()
    assert "allow only 32 sandboxes" in few_files
    assert taken.returncode == 125 and refusal.startswith("cerco: cannot listen on 127.0.0.1")
    office.configure(rutes={})
    bad = office.desk.host(*serve)
    assert bad.returncode == 125 and bad.stderr.count("\n") == 1 and '"rutes"' in bad.stderr


@pytest.mark.slow
def test_the_walk_through_runs(desk):
    script = Path(__file__).parents[2] / "examples/gateway/walkthrough.py"
    result = desk.host(sys.executable, script)
    assert result.returncode == 0, result.stdout + result.stderr
    for layer in ("tenant", "route", "session", "workspace", "execution", "tool", "external"):
        assert f"refused by {layer}" in result.stdout
    assert "received 1 refund" in result.stdout
