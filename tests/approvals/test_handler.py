import json

import pytest

from cerco.core.policy.settings import Settings
from cerco.errors import SandboxError
from cerco.requests import handler, intake


@pytest.mark.parametrize(
    ("operation", "target"),
    [
        ("read", "~/.local/state/cerco/trust"),
        ("connect", "~/.local/state/cerco/socket"),
        ("write", "~/code/project/cerco.toml"),
        ("write", "~"),
        ("write", "/"),
        ("read", "~/code/project/key.pem"),
        ("read", "~/private"),
        ("read", "/proc/self/cwd/x"),
        ("read", "relative"),
        ("read", "/nul\0"),
        ("read", "/\ud800"),
        ("connect", "*"),
        ("connect", "*.example.com"),
        ("connect", "admin.example.com"),
        ("connect", "example.com:0"),
    ],
)
def test_what_no_approval_could_grant_is_refused_at_once(office, desk, operation, target):
    hosts = {"allow_hosts": ["svc.test"], "deny_hosts": ["admin.example.com"]}
    office.open(Settings(deny=["**/*.pem", "~/private"], **hosts), on_request=lambda _: True)
    assert office.ask(operation, target.replace("~", str(desk.home))).answer == "no"
    assert office.applied == []


def test_risky_targets_carry_a_warning(office, desk):
    office.open()
    office.send("read", desk.write(desk.home / ".aws/credentials"))
    office.send("write", desk.write(".mcp.json"))
    office.send("write", desk.write(desk.home / ".bashrc"))
    office.send("connect", "localhost:5432")
    office.send("connect", "https://example.com/path")
    assert [len(each["warnings"]) for each in office.listed()] == [1, 1, 1, 1, 0]


def test_what_is_allowed_needs_no_request(office, desk):
    office.open()
    assert office.ask("write", desk.ws / "new").answer == "yes"
    assert office.listed("--all") == []


def test_person_sees_and_grants_the_real_path_though_the_link_is_swapped(office, desk):
    office.open()
    (link := desk.ws / "link").symlink_to(desk.sibling)
    token = office.send("write", link)
    link.unlink()
    link.symlink_to(desk.home)
    result = desk.cerco("approve", office.reply(token).id, "--sandbox")
    assert f"write {desk.sibling}\n" in result.stdout
    assert office.applied == [("write", str(desk.sibling), "sandbox")]
    assert office.answer(token).answer == "yes"
    assert office.audited == ["request"]
    assert len(desk.cerco("log", "--json", "--event", "decision").stdout.splitlines()) == 1


def test_repeats_are_merged_and_a_rejection_stands(office, desk):
    office.open()
    tokens = [office.send("write", desk.sibling) for _ in range(2)]
    (request,) = office.listed()
    assert desk.cerco("reject", request["id"], "--why", "use ./out").returncode == 0
    assert all("use ./out" in office.answer(token).words for token in tokens)
    assert office.ask("write", desk.sibling).answer == "no"
    assert "already rejected" in desk.cerco("approve", request["id"]).stderr


def test_agents_words_cannot_control_the_terminal(office, desk):
    office.open()
    office.send("write", f"{desk.root}/\x1b[2J\udcff", "fine\n\x1b[31m\u202e")
    shown = desk.cerco("requests").stdout
    assert r"\x1b[2J\xff" in shown
    assert r"fine\n\x1b[31m\u202e" in shown


def test_garbage_is_dropped(office):
    fields = {"token": "../x", "operation": "read", "target": "/", "why": ""}
    front = office.open()
    for line in (b"", b"\xff", b"{}", b'{"a":' + b"[" * 4000, json.dumps(fields).encode()):
        front.receive(line)
    assert list(office.shared.iterdir()) == []


def test_flood_is_bounded(office, desk):
    office.open()
    tokens = [office.send("write", desk.sibling / str(number)) for number in range(400)]
    assert "too many" in office.reply(tokens[-1]).words
    assert office.reply(tokens[0]).answer == "waiting"
    assert len(office.listed("--all")) == len(office.audited) == intake.MOST_PER_RUN
    assert len(list(office.shared.iterdir())) < 200


@pytest.mark.parametrize("callback", [lambda _: False, lambda _: 1 / 0, lambda _: "yes", id])
def test_callback_that_does_not_clearly_approve_rejects(office, desk, callback):
    office.open(on_request=callback)
    assert office.answer(office.send("write", desk.sibling)).answer == "no"
    assert (office.applied, office.audited) == ([], ["request", "decision"])


def test_grant_that_the_sandbox_cannot_take_is_said_to_wait_for_the_next_run(office):
    def apply(_):
        raise SandboxError("it has no proxy.")

    office.open(on_request=lambda _: True, apply=apply)
    assert "next run" in office.answer(office.send("connect", "svc.test")).words


def test_policy_built_in_code_cannot_be_saved_into(office, desk):
    office.open(policy_file=None)
    result = desk.cerco("approve", office.ask("write", desk.sibling).id, "--save")
    assert "built in code" in result.stderr
    assert len(office.listed()) == 1


def test_no_rule_is_saved_that_the_audit_log_cannot_take(office, desk):
    office.open()
    request, head = office.ask("write", desk.sibling), desk.state / "log/head"
    head.unlink(missing_ok=True)
    head.mkdir(parents=True)
    assert "cannot write the audit log" in desk.cerco("approve", request.id, "--save").stderr
    assert not (desk.ws / "cerco.toml").exists()
    head.rmdir()
    assert desk.cerco("approve", request.id, "--save").returncode == 0
    assert "other" in (desk.ws / "cerco.toml").read_text()


def test_connection_approved_once_changes_no_rule(office):
    assert office.open(on_request=lambda _: True).ask("svc.test:443")
    assert office.applied == []


def test_unanswered_connection_is_refused(office, monkeypatch):
    monkeypatch.setattr(handler, "ASK_SECONDS", 0.01)
    assert not office.open(on_request=lambda _: None).ask("svc.test:443")
    assert len(office.listed()) == 1


def test_request_gives_up_when_nobody_reads_the_pipe(office, desk):
    desk.host("mkfifo", office.shared / "requests")
    argv = ("request", "read", "x", "--why", "to build")
    assert "only inside" in desk.cerco(*argv).stderr
    result = desk.cerco(*argv, env=desk.env | {"CERCO_SHARED": str(office.shared)})
    assert (result.returncode, "not answering" in result.stdout) == (1, True)
