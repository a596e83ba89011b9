"""A saved log-in in the proxy: added, masked, renewed once, and saved where its agent finds it."""

import fcntl
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from agents.vendors import ANY_HOST, SERVICES, Subscription, Vendor, answer_as_any_host
from cerco.core.policy.agents import AGENTS
from cerco.proxy import logins
from desk import PATIENCE, wait_until
from proxy.rig import ask, credential

PROGRAM = 'var OAUTH_CLIENT_ID = "1-a.example.com";\nvar OAUTH_CLIENT_SECRET = "of-every-copy";\n'


class Account:
    def __init__(self, preset, lifetime, rig, serve, folder):
        answer_as_any_host()
        self.vendor, self.server = Vendor(preset), serve(Subscription, tls=ANY_HOST)
        self.server.vendor = self.vendor
        self.file = folder / self.vendor.file
        self.file.parent.mkdir()
        self.file.write_text(self.vendor.log_in(lifetime))
        self.host = self.vendor.api_hosts[0]
        for name in ("gemini", "chunk.js"):
            (folder / name).write_text(PROGRAM)
            (folder / name).chmod(0o755)
        login = AGENTS[preset].subscription[0].login
        kept = credential(host=self.host)._replace(
            preset=preset, login=login, login_file=str(self.file)
        )
        self.new_sandbox = lambda **rules: rig(
            self.server, env={"PATH": str(folder)}, allow=(), credentials=[kept], **rules
        )
        self.sandbox = self.new_sandbox()

    def ask(self, sandbox=None, **options):
        client = (sandbox or self.sandbox).tls(f"{self.host}:443", self.host, terminated=True)
        return ask(client, "/?echo", host=self.host, **options)

    @property
    def is_saved(self):
        return bool(self.vendor.refresh) and self.vendor.refresh in self.file.read_text()


@pytest.fixture
def account(rig, serve, tmp_path):
    return lambda preset, lifetime: Account(preset, lifetime, rig, serve, tmp_path)


@pytest.mark.lengthy
@pytest.mark.parametrize("preset", SERVICES)
@pytest.mark.parametrize(("lifetime", "renewals"), [(3600, 0), (30, 1), (-100, 1)])
def test_the_token_is_added_renewed_at_need_and_never_shown(account, preset, lifetime, renewals):
    person = account(preset, lifetime)
    answer = person.ask(headers={"Connection": "Upgrade", "Upgrade": "websocket"})
    assert (answer.status, set(answer.body), set(answer.headers["Echo"])) == (
        200,
        set(b"* "),
        {"*"},
    )
    assert (len(person.vendor.renewals), person.is_saved) == (renewals, True)
    assert {name for name in os.listdir(person.file.parent) if not name.endswith("lock")} == {
        person.file.name
    }
    assert not renewals or person.file.stat().st_mode & 0o777 == 0o600


@pytest.mark.lengthy
@pytest.mark.parametrize("preset", SERVICES)
def test_sandboxes_that_ask_at_once_renew_once(account, preset):
    person = account(preset, -100)
    sandboxes = [person.new_sandbox() for _ in range(3)] * 2
    with ThreadPoolExecutor(6) as pool:
        assert {answer.status for answer in pool.map(person.ask, sandboxes)} == {200}
    assert (len(person.vendor.renewals), person.is_saved) == (1, True)


def test_the_sandbox_cannot_reach_the_host_that_renews(account):
    person = account("codex", -100)
    assert person.ask().status == 200
    assert ask(person.sandbox.client(), "auth.openai.com:443", "CONNECT").status == 403


def test_a_deny_holds_for_the_host_that_renews(account):
    person = account("codex", -100)
    assert person.ask(person.new_sandbox(deny=["auth.openai.com"])).status == 403
    assert not person.vendor.renewals
    assert person.ask().status == 200


@pytest.mark.parametrize(
    ("preset", "lock"),
    [
        ("claude-code", ".claude/.oauth_refresh.lock"),
        ("claude-code", ".claude.lock"),
        ("codex", ".codex/auth.lock"),
    ],
)
def test_a_renewal_by_the_persons_own_agent_is_waited_for(
    account, tmp_path, monkeypatch, preset, lock
):
    person, tried = account(preset, -100), threading.Event()
    for name in ("_file_lock", "_folder_lock"):
        real = getattr(logins, name)
        monkeypatch.setattr(logins, name, lambda path, real=real: tried.set() or real(path))
    with ThreadPoolExecutor(1) as pool, open(tmp_path / ".codex-lock", "w") as held:
        if preset == "codex":
            os.link(held.name, tmp_path / lock)
            fcntl.flock(held, fcntl.LOCK_EX)
        else:
            (tmp_path / lock).mkdir()
        answer = pool.submit(person.ask)
        assert tried.wait(PATIENCE)
        person.file.write_text(person.vendor.log_in(3600))
        held.close() if preset == "codex" else (tmp_path / lock).rmdir()
        assert (answer.result().status, person.vendor.renewals) == (200, [])


def test_the_lock_of_an_agent_that_died_is_taken_over(account):
    person = account("claude-code", -100)
    (lock := person.file.parent / ".oauth_refresh.lock").mkdir()
    os.utime(lock, (time.time() - 100,) * 2)
    assert (person.ask().status, lock.exists()) == (200, False)


def test_what_else_was_saved_meanwhile_is_kept_and_a_link_stays_one(account, tmp_path):
    person = account("claude-code", -100)
    person.file.symlink_to(person.file.rename(tmp_path / "elsewhere"))
    other = json.loads(person.file.read_text()) | {"mcpOAuth": {"server": "its-token"}}
    person.vendor.before_answering = lambda: person.file.write_text(json.dumps(other))
    assert (person.ask().status, person.is_saved, person.file.is_symlink()) == (200, True, True)
    saved = json.loads(person.file.read_text())
    assert (saved["mcpOAuth"], saved["claudeAiOauth"]["subscriptionType"]) == (
        {"server": "its-token"},
        "max",
    )


def test_a_log_out_during_a_renewal_is_not_undone(account):
    person = account("codex", -100)
    person.vendor.before_answering = person.file.unlink
    answer = person.ask()
    assert (answer.status, b"Run `codex login`" in answer.body) == (401, True)
    assert not person.file.exists()


def test_closing_waits_until_the_new_token_is_saved(account):
    person, may_answer = account("claude-code", -100), threading.Event()
    person.vendor.before_answering = lambda: may_answer.wait(PATIENCE)
    with ThreadPoolExecutor(2) as pool:
        pool.submit(person.ask)
        wait_until(lambda: person.vendor.renewals)
        closed = pool.submit(lambda: person.sandbox.services.vault.close() or person.is_saved)
        wait_until(lambda: closed.running() or closed.done())
        may_answer.set()
        assert closed.result()


def test_a_token_that_could_not_be_saved_is_used_and_saved_later(account, tmp_path):
    person = account("codex", -100)
    in_the_way = tmp_path / ".codex/auth.json.lock"
    person.vendor.before_answering = in_the_way.mkdir
    assert (person.ask().status, person.is_saved) == (200, False)
    in_the_way.rmdir()
    assert (person.ask().status, person.is_saved, len(person.vendor.renewals)) == (200, True, 1)


@pytest.mark.parametrize("preset", SERVICES)
def test_a_refused_renewal_is_explained_tried_once_and_changes_nothing(account, preset):
    person = account(preset, -100)
    person.vendor.refresh, before = "another", person.file.read_text()
    for answer in (person.ask(), person.ask()):
        assert (answer.status, b"outside the sandbox" in answer.body) == (401, True)
        assert not [token for token in person.vendor.issued if token.encode() in answer.body]
    assert (len(person.vendor.renewals), person.file.read_text()) == (1, before)


def test_a_rejected_token_is_renewed_but_not_again_and_again(account):
    person = account("claude-code", 3600)
    person.vendor.access = "withdrawn"
    assert [person.ask().status, person.ask().status] == [503, 200]
    person.vendor.access = "withdrawn"
    assert (person.ask().status, len(person.vendor.renewals)) == (401, 1)


def test_google_gets_a_form_with_the_installed_programs_client(account, tmp_path):
    person = account("gemini-cli", -100)
    (tmp_path / "chunk.js").rename(tmp_path / "chunk.txt")
    assert b"needs npm's Gemini CLI" in person.ask().body
    (tmp_path / "chunk.txt").rename(tmp_path / "chunk.js")
    assert person.ask().status == 200
    (fields,) = person.vendor.renewals
    assert (fields["is_json"], fields["client_secret"]) == (False, "of-every-copy")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write another's file")
def test_under_sudo_the_log_in_stays_the_persons(account):
    person = account("codex", -100)
    for path in (person.file, person.file.parent):
        os.chown(path, 65534, 65534)
    assert person.ask().status == 200
    assert {path.stat().st_uid for path in person.file.parent.iterdir()} == {65534}
