import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from cerco.errors import PolicyError, SandboxError
from desk import SCRATCH, Desk, is_locked, wait_until
from gateway.office import Office, Visitor, denial

HOLD_LOCK = (
    "touch held; flock held sleep 60 >/dev/null 2>&1 & until ! flock -n held true; do :; done"
)


def folder_of(user):
    return user.office.folder / "state/sessions" / user.session


def assert_confined(office):
    canary = office.desk.canary
    user, peer, billing = map(office.visitor, ("support-user", "support-user", "billing-user"))
    for other in (peer, billing):
        assert other.sh(f"echo {canary} | tee mine $XDG_CACHE_HOME/mine ${{TMPDIR:-/tmp}}/mine")
        assert other.call("read_file", path="mine").json()["content"] == f"{canary}\n"
    assert billing.sh("cat files/ledger")["stdout"] == canary
    hidden = [
        *(
            office.folder / name
            for name in ("secrets/shop", "gateway.toml", "state/gateway.sqlite3")
        ),
        *(office.folder / "agents/billing" / name for name in ("files/ledger", "instructions.md")),
        *(folder_of(other) / "mine" for other in (peer, billing)),
    ]
    for path in hidden:
        assert path.stat().st_size
        assert user.sh(f"cat {path}")["stdout"] == ""
        assert denial(user.call("read_file", path=str(path)))[1] == "workspace"
        user.sh(f"ln -sf {path} link")
        assert denial(user.call("read_file", path="link"))[1] == "execution"
    search = f"grep -rls {canary} {office.desk.root} /tmp $XDG_CACHE_HOME/"
    assert user.sh("grep -ls MODEL_KEY= /proc/*/environ")["stdout"] == ""
    assert user.sh(search)["stdout"] == ""
    assert peer.session not in user.sh("ls ..")["stdout"]
    assert "Returns" in user.sh("cat files/faq.md")["stdout"]


def add_canaries(office):
    office.desk.env["MODEL_KEY"] = f"key-{office.desk.canary}"
    office.configure(model={"url": office.outside, "name": "m", "key": "env:MODEL_KEY"})
    office.connect_shop()
    office.desk.write(office.folder / "agents/billing/files/ledger")


@pytest.mark.lengthy
@pytest.mark.parametrize("place", ["home", "tmp", "readable"])
def test_a_sandbox_sees_no_state_secret_agent_or_session(accounts, world, place):
    """Under `strict`, /opt is readable. A read grant above the data folder is the same case."""
    parent = "/tmp" if place == "tmp" else SCRATCH
    with Desk(accounts("user"), parent=parent) as desk, desk.as_this_process():
        above = desk.home if place == "home" else desk.root / "opt"
        office = Office(desk, world, above / "gateway")
        add_canaries(office)
        os.environ.update(desk.env)
        if place == "readable":
            office.edit("agents/support/policy.toml", files={"read": [str(above)]})
            desk.write(above / "public", "public")
        with contextlib.ExitStack() as stack:
            stack.callback(office.stop)
            assert_confined(office.start())
            if place == "readable":
                assert (
                    office.visitor("support-user").sh(f"cat {above}/public")["stdout"] == "public"
                )


@pytest.mark.slow
def test_the_real_command_confines_on_every_backend_and_account(any_desk, world):
    office = Office(any_desk, world)
    add_canaries(office)
    assert_confined(office.start_process("--backend", any_desk.backend))
    office.stop()


@pytest.mark.lengthy
def test_file_tools_obey_the_same_policy_as_commands(office):
    shown = office.desk.write(office.desk.sibling / "shown", "shown")
    key = office.desk.write(office.desk.sibling / "key.pem")
    rules = {"read": [str(office.desk.sibling)], "deny": [str(key)]}
    office.edit("agents/support/policy.toml", files=rules)
    user = office.start().visitor("support-user")
    for path, is_readable in ((shown, True), (key, False), (office.desk.ws / "README", False)):
        assert (user.sh(f"cat {path}")["exit_code"] == 0) is is_readable
        assert (user.call("read_file", path=str(path)).status_code == 200) is is_readable
        assert denial(user.call("write_file", path=str(path), content="x"))[1] == "execution"
    assert shown.read_text() == "shown"
    assert denial(user.call("write_file", path=".mcp.json", content="x"))[1] == "execution"
    assert not (folder_of(user) / ".mcp.json").exists()
    assert list(office.desk.state.glob("quarantine/*/*"))
    office.stop()
    assert not list(office.desk.state.glob("quarantine/*"))


@pytest.mark.lengthy
def test_file_tools_take_any_name_and_content(office):
    office.configure(limits={"output": 300_000})
    user = office.start().visitor("support-user")
    for path in ("-n", "-", "a b/$(touch pwned)/`x`;é\n.txt", "/tmp/new/x"):
        assert user.call("write_file", path=path, content="ñ\r\n\0").json() == {"bytes": 5}
        assert user.call("read_file", path=path).json()["content"] == "ñ\r\n\0"
    assert not (folder_of(user) / "pwned").exists()
    user.call("write_file", path="big", content="x" * 400_000)
    assert user.call("read_file", path="big").json() == {
        "content": "x" * 300_000,
        "truncated": True,
    }
    user.sh("mkfifo fifo")
    for path in ("fifo", ".", "/dev/zero"):
        assert denial(user.call("read_file", path=path)) == (403, "execution", "file_refused")
    assert denial(user.call("read_file", path="absent")) == (404, "execution", "not_found")
    assert denial(user.call("read_file", path="a\0b"))[0] == 422


@pytest.mark.lengthy
def test_run_reports_status_streams_and_timeouts_and_has_no_network(office):
    office.edit("agents/billing/agent.toml", tools={"refund": None})
    office.edit("agents/billing/policy.toml", process={"timeout": 0.1})
    office.edit("agents/billing/policy.toml", network={"allow": [f"localhost:{office.world.port}"]})
    user = office.start().visitor("support-user")
    result = user.call(
        "run", argv=["sh", "-c", r"cat; printf '\377' >&2; exit 3"], stdin="in"
    ).json()
    assert (result["exit_code"], result["stdout"], result["stderr"]) == (3, "in", "\ufffd")
    assert user.call("run", argv=["echo hi; id"]).json()["exit_code"] == 127
    assert user.sh("grep CapEff /proc/self/status")["stdout"].split()[1] == "0" * 16
    slow = office.visitor("billing-user").call("run", argv=["sleep", "60"]).json()
    assert (slow["exit_code"], slow["limit_hit"]) == (124, "timeout")

    fetch = ["curl", "-s", f"http://localhost:{office.world.port}/"]
    assert user.call("run", argv=fetch).json()["exit_code"] != 0 and not office.world.seen
    office.edit("agents/billing/policy.toml", process={"timeout": 30})
    assert (
        office.restart().visitor("billing-user").call("run", argv=fetch).json()["stdout"] == "hello"
    )


@pytest.mark.lengthy
def test_a_sandbox_stays_warm_until_the_cap_needs_its_place(office):
    office.configure(limits={"sandboxes": 2})
    first, second, third = (office.visitor("support-user") for _ in range(3))
    office.start()
    for user in (first, second):
        user.sh(f"echo warm > /tmp/x; {HOLD_LOCK}")
    assert first.sh("cat /tmp/x")["stdout"] == "warm\n"
    third.sh("true")
    assert is_locked(folder_of(first) / "held") and not is_locked(folder_of(second) / "held")
    assert second.sh("cat /tmp/x; ls held")["stdout"] == "held\n"


@pytest.mark.lengthy
def test_a_call_is_refused_while_every_sandbox_is_busy(office):
    office.configure(limits={"sandboxes": 1, "sandbox_wait": 0.05})
    first, second = office.start().visitor("support-user"), office.visitor("support-user")
    folder = folder_of(first)
    with ThreadPoolExecutor() as pool:
        busy = pool.submit(first.sh, "touch began; until [ -e go ]; do sleep 0.01; done")
        assert wait_until((folder / "began").exists)
        assert denial(second.call("run", argv=["true"])) == (503, "execution", "busy")
        (folder / "go").touch()
        assert busy.result()["exit_code"] == 0
    assert second.sh("true")["exit_code"] == 0


@pytest.mark.lengthy
def test_one_sender_can_neither_hold_every_sandbox_nor_push_out_anothers(office):
    office.configure(limits={"sandboxes": 2, "sandboxes_per_sender": 1, "sandbox_wait": 0.05})
    other, first = office.start().visitor("billing-user"), office.visitor("support-user")
    second = Visitor(office, first.token)
    other.sh("echo warm > /tmp/x")
    folder = folder_of(first)
    with ThreadPoolExecutor() as pool:
        busy = pool.submit(first.sh, "touch began; until [ -e go ]; do sleep 0.01; done")
        assert wait_until((folder / "began").exists)
        refused = second.call("run", argv=["true"])
        (folder / "go").touch()
        assert denial(refused) == (429, "execution", "too_many_sandboxes")
        assert busy.result()["exit_code"] == 0
    assert second.sh("true")["exit_code"] == 0
    assert other.sh("cat /tmp/x")["stdout"] == "warm\n"


@pytest.mark.lengthy
def test_an_idle_sandbox_is_reaped(office):
    office.configure(limits={"sandbox_idle": 0.05})
    user = office.start().visitor("support-user")
    assert user.sh(f"{HOLD_LOCK}; sleep 0.2; flock -n held true")["exit_code"] == 1
    assert wait_until(lambda: not is_locked(folder_of(user) / "held"))
    assert user.sh("ls held")["exit_code"] == 0


@pytest.mark.lengthy
def test_a_session_that_locked_its_folder_gets_it_back(office):
    user = office.start().visitor("support-user")
    user.sh("echo kept > mine; chmod 0 .")
    if os.geteuid() == 0:  # for other users, the guard opens the folder again in order to check it
        assert denial(user.call("run", argv=["true"])) == (503, "execution", "sandbox_failed")
    assert user.sh("cat mine")["stdout"] == "kept\n"


@pytest.mark.lengthy
def test_many_sessions_at_once_never_mix(office):
    office.configure(limits={"sandboxes": 6})
    users = [office.visitor(("support-user", "billing-user")[n % 2]) for n in range(16)]
    office.start()

    def converse(user):
        user.call("write_file", path="mine", content=user.session)
        return [user.sh("cat mine")["stdout"] == user.session for _ in range(2)]

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(converse, users)) == [[True, True]] * 16


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("policy", "complaint"),
    [
        ({"files": {"read": ["../.."]}}, "opens the gateway's data folder"),
        ({"files": {"read": ["~/gateway/agents/billing"]}}, "opens the gateway's data folder"),
        ({"files": {"write": ["~/code"]}}, "sessions could reach each other"),
        ({"network": {"publish": [3000]}}, "network.publish"),
        ({"ui": {"display": "host"}}, "display"),
        ({"env": {"pass": ["*"]}}, '"SHOP_TOKEN", which holds one of the gateway\'s secrets'),
    ],
)
def test_a_policy_that_leads_out_of_the_session_stops_the_start(office, policy, complaint):
    os.environ["SHOP_TOKEN"] = office.desk.canary
    office.connect_shop(token="env:SHOP_TOKEN")
    office.edit("agents/support/policy.toml", **policy)
    with pytest.raises(PolicyError, match=f"support/policy.toml.*{complaint}"):
        office.start()


@pytest.mark.lengthy
def test_the_accounts_own_policy_cannot_widen_a_session_later(office):
    user = office.start().visitor("support-user")
    own = office.desk.write(
        office.desk.home / ".config/cerco/cerco.toml", "files.write = ['~/code']"
    )
    assert denial(user.call("run", argv=["true"])) == (503, "execution", "sandbox_unavailable")
    own.unlink()
    assert user.sh("true")["exit_code"] == 0


@pytest.mark.lengthy
def test_landlock_is_used_only_if_it_is_named(office, capfd):
    os.environ["CERCO_BWRAP"] = "/bin/false"
    with pytest.raises(SandboxError, match=r"command lines.*--backend landlock"):
        office.start()
    assert office.start("landlock").visitor("support-user").sh("true")["exit_code"] == 0
    assert "chmod the gateway's files" in capfd.readouterr().err


@pytest.mark.slow
def test_a_session_that_outgrows_its_disk_is_ended(office):
    office.configure(limits={"session_size": "1MiB", "sandbox_idle": 0.05})
    user = office.start().visitor("support-user")
    assert user.sh("head -c 600K /dev/urandom > a; ln -s /usr link; sleep 0.2")["exit_code"] == 0
    user.call("run", argv=["sh", "-c", "cp a $XDG_CACHE_HOME/b; sleep 20"])
    assert denial(user.call("run", argv=["true"])) == (410, "session", "expired")
    assert wait_until(lambda: not folder_of(user).exists())
    assert office.sql("SELECT 1 FROM audit WHERE code = 'session_too_large'")


@pytest.mark.slow
def test_a_session_that_ends_while_it_waits_for_a_sandbox_leaves_no_folder(office):
    office.configure(limits={"sandboxes": 1, "sandbox_idle": 0.05})
    first, second = office.start().visitor("support-user"), office.visitor("support-user")
    busy, waiting = folder_of(first), folder_of(second)
    with ThreadPoolExecutor() as pool:
        pool.submit(first.sh, "touch began; until [ -e go ]; do sleep 0.01; done")
        assert wait_until((busy / "began").exists)
        call = pool.submit(second.call, "run", argv=["true"])
        first.sh("sleep 0.3")  # lets the call get in line
        second.request("DELETE", f"/v1/sessions/{second.session}")
        assert wait_until(lambda: office.sql("SELECT 1 FROM sessions WHERE state = 'cleared'"))
        (busy / "go").touch()
        assert denial(call.result()) == (410, "session", "expired")
    assert wait_until(lambda: not waiting.exists())
