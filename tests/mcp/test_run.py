import os
import signal

import pytest
from mcp import MCPError

from cerco.mcp import box
from desk import PATIENCE, wait_until
from lifelines import await_family, daemon, family, is_alive, is_family_gone


def test_tools_are_described_and_take_nothing_that_widens_the_policy(agent):
    site = agent.desk
    tools = {tool.name: tool for tool in agent.portal.call(agent.client.list_tools).tools}
    assert {name: list(tool.input_schema["properties"]) for name, tool in tools.items()} == {
        "run": ["command", "cwd", "stdin", "timeout"],
        "read_file": ["path", "offset", "limit", "encoding"],
        "write_file": ["path", "content", "encoding"],
        "edit_file": ["path", "old", "new", "replace_all"],
        "explain": ["operation", "target"],
        "request_access": ["operation", "target", "why", "id", "wait"],
    }
    read_only = [name for name, tool in tools.items() if tool.annotations.read_only_hint]
    assert read_only == ["read_file", "explain"]
    assert str(site.ws) in agent.client.instructions
    assert ("$TMPDIR" in agent.client.instructions) is (site.backend == "landlock")
    for extra in ({"sandbox": False}, {"mode": "permissive"}, {"write": [str(site.sibling)]}):
        refused = agent.call("run", command="touch ran", **extra)
        assert refused["is_error"]
        assert "there is no argument" in refused["text"]
    assert not (site.ws / "ran").exists()
    assert agent.sh("touch new", cwd=str(site.ws.parent))["exit_code"] == 1
    assert agent.sh("touch new", cwd=None)["exit_code"] == 0
    with pytest.raises(MCPError, match='Did you mean "run"'):
        agent.raw("runn")


def test_bad_arguments_give_an_error_and_the_server_carries_on(agent):
    for tool, arguments, words in (
        ("run", {}, "command"),
        ("run", {"command": ""}, "empty"),
        ("run", {"command": [""]}, "empty"),
        ("run", {"command": 7}, "schema"),
        ("run", {"command": "a\0b"}, "NUL"),
        ("run", {"command": "true", "cwd": "a\0b"}, "NUL"),
        ("run", {"command": "true", "cwd": "absent"}, "No such file"),
        ("run", {"command": "true", "timeout": -1}, "timeout"),
        ("read_file", {"path": ""}, "empty"),
        ("read_file", {"path": "a\0b"}, "NUL"),
        ("read_file", {"path": "x" * 4000}, "too long"),
        ("read_file", {"path": "README", "limit": 10**9}, "limit"),
        ("write_file", {"path": "x", "content": "é!", "encoding": "base64"}, "not valid base64"),
        ("explain", {"operation": "connect", "target": "a b"}, "not a host name"),
        ("explain", {"operation": "connect", "target": "odd://a.test"}, "HOST:PORT"),
        ("explain", {"operation": "exec", "target": "no-such-program"}, "on PATH"),
        ("explain", {"operation": "read", "target": ""}, "empty"),
        ("request_access", {"operation": "read", "target": "/etc/shadow"}, "why"),
        ("request_access", {"operation": "read", "target": "/a\0", "why": "x"}, "NUL"),
        ("request_access", {"operation": "connect", "target": "a.test:x", "why": "x"}, "a port"),
        ("request_access", {"operation": "connect", "target": "*.test", "why": "x"}, "host name"),
        ("read_file", {"path": "README", "offset": 1.5}, "offset"),
        ("request_access", {"id": "0badf00d"}, "no request"),
        ("request_access", {"id": "0badf00d", "wait": 9999}, "wait"),
    ):
        result = agent.call(tool, **arguments)
        assert result["is_error"], (tool, arguments)
        assert words in result["error"]
    assert agent.sh("true")["notes"] == []
    assert agent.call("read_file", path="README", offset=1.0)["content"] == "ello\n"
    assert "use write_file" in agent.call("run", command=f"echo {'x' * (3 << 20)}")["text"]


def test_a_command_gets_its_input_and_gives_both_streams_and_its_status(agent):
    site = agent.desk
    site.write("sub/file")
    result = agent.sh(r"cat; pwd; printf 'bad \xff' >&2; exit 3", stdin="ñ\n", cwd="sub")
    assert (result["stdout"], result["stderr"]) == (f"ñ\n{site.ws}/sub\n", "bad \ufffd")
    assert (result["exit_code"], result["is_error"]) == (3, True)
    assert "exit code: 3" in result["text"]
    assert agent.call("run", command=["echo", "$HOME;"])["stdout"] == "$HOME;\n"
    assert agent.call("run", command=["no-such-program"])["exit_code"] == 127


def test_long_output_keeps_its_head_and_tail_and_says_what_was_cut(agent):
    result = agent.call("run", command="echo first; yes €€ | head -n 500000; echo last; seq 3 >&2")
    head, tail = result["stdout"].split(f"\n[... {result['stdout_bytes_cut']} bytes cut ...]\n")
    assert head.startswith("first\n€€\n")
    assert tail.endswith("€€\nlast\n")
    assert "\ufffd" not in head + tail
    assert len((head + tail).encode()) + result["stdout_bytes_cut"] == 11 + 7 * 500_000
    assert len(result["text"].encode()) < 21_000
    assert (result["stderr"], result["stderr_bytes_cut"]) == ("1\n2\n3\n", 0)
    whole = agent.call("run", command="yes €€€ | head -n 2000")
    assert (whole["stdout"], whole["notes"]) == ("€€€\n" * 2000, [])


@pytest.mark.slow
def test_a_timeout_ends_the_command_and_cannot_exceed_the_policys(site, connect):
    agent = connect("--timeout", "1s")
    result = agent.call("run", command="sleep 120", timeout=0.05)
    assert (result["exit_code"], result["limit_hit"]) == (124, "timeout")
    assert "after 0.05 s. Pass a longer" in result["text"]
    result = agent.call("run", command=family("slow"), timeout=3600)
    assert "after 1 s. That is the most" in result["text"]
    assert wait_until(lambda: not is_alive(site, "slow") and not is_alive(site, "slow-daemon"))


def test_cancelling_a_call_ends_its_command_and_no_other(agent):
    site = agent.desk
    calls = [agent.begin("run", command=family(name)) for name in ("one", "two")]
    await_family(site, "one")
    await_family(site, "two")
    calls[0].cancel()
    assert wait_until(lambda: is_family_gone(site, "one"))
    assert agent.sh("true")["exit_code"] == 0
    assert is_alive(site, "two")
    calls[1].cancel()
    assert wait_until(lambda: is_family_gone(site, "two"))


def test_a_call_that_is_cancelled_while_it_waits_never_starts(here, launcher, monkeypatch):
    monkeypatch.setattr(box, "MOST_COMMANDS", 1)
    here.backend = "bubblewrap"
    agent = launcher.within_this_process(here, ())
    first = agent.begin("run", command="touch began; until [ -e go ]; do sleep 0.01; done")
    assert wait_until((here.ws / "began").exists)
    waiting = [
        agent.begin("write_file", path="late", content="x"),
        agent.begin("run", command="touch later"),
    ]
    assert wait_until(lambda: launcher.box._slots.statistics().tasks_waiting == 2)
    for call in waiting:
        call.cancel()
    assert wait_until(lambda: launcher.box._slots.statistics().tasks_waiting == 0)
    here.write("go")
    assert not first.result(PATIENCE).is_error
    assert agent.sh("ls")["stdout"] == "README\nbegan\ngo\n"
    launcher.close()


def test_calls_run_at_once_and_each_gets_its_own_output(agent):
    meet = "touch here-{0}; until set -- here-*; [ $# -ge 8 ]; do sleep 0.05; done; echo {0}"
    calls = [agent.begin("run", command=meet.format(number)) for number in range(40)]
    outputs = [call.result(2 * PATIENCE).structured_content["stdout"] for call in calls]
    assert outputs == [f"{number}\n" for number in range(40)]


def test_temporary_files_and_servers_last_and_hold_up_no_call(agent):
    agent.sh('cd "${TMPDIR:-/tmp}"; echo kept > state; mkfifo in out')
    serve = "while read line < in; do echo noise; echo got-$line > out; done &"
    assert agent.sh(serve, cwd=agent.sh('printf "${TMPDIR:-/tmp}"')["stdout"])["exit_code"] == 0
    for word in ("a", "b"):
        result = agent.sh(f'cd "${{TMPDIR:-/tmp}}"; cat state; echo {word} > in; cat out')
        assert result["stdout"] == f"kept\ngot-{word}\n"


def _kill_init(site, name, number=signal.SIGKILL):
    """The init is the parent of a command, which is found by the lock that it holds."""
    inode = (site.ws / f"{name}.lock").stat().st_ino
    with open("/proc/locks") as locks:
        [pid] = [line.split()[4] for line in locks if f":{inode} " in line]
    with open(f"/proc/{pid}/stat") as status:
        os.kill(int(status.read().rpartition(")")[2].split()[1]), number)


@pytest.mark.parametrize("flags", [(), ("--review",)])
def test_a_sandbox_that_died_is_reported_and_replaced(site, connect, flags):
    if flags and site.backend == "landlock":
        flags = ("--checkpoint",)
    agent = connect(*flags, "--read", "../other")
    agent.sh("echo before > work")
    lock = site.write(site.sibling / "held.lock", "")
    (site.ws / "held.lock").symlink_to(lock)
    call = agent.begin("run", command=["flock", str(lock), "sleep", "120"])
    assert wait_until(lambda: is_alive(site, "held"))
    _kill_init(site, "held")
    assert "the sandbox ended during this call" in call.result(PATIENCE).content[0].text
    result = agent.sh(f"cat work; touch {site.sibling}/new")
    assert (result["stdout"], result["exit_code"]) == ("before\n", 1)
    assert "a new one was started" in result["text"]
    assert not is_alive(site, "held")
    assert agent.sh("true")["notes"] == []


@pytest.mark.slow
def test_approvals_outlive_a_restart_and_a_changed_policy_prevents_one(site, connect):
    agent = connect()
    agent.get_approved({"operation": "write", "target": str(site.sibling)}, "--sandbox")

    def kill(name):
        call = agent.begin("run", command=["flock", f"{name}.lock", "sleep", "120"])
        assert wait_until(lambda: is_alive(site, name))
        _kill_init(site, name)
        assert call.result(PATIENCE).is_error

    kill("first")
    assert agent.sh(f"touch {site.sibling}/new")["exit_code"] == 0
    kill("second")
    config = site.write(site.home / ".config/cerco/cerco.toml", "files.wrte = []")
    assert (
        "a new one cannot start, so nothing ran" in agent.call("run", command="touch ran")["text"]
    )
    assert not (site.ws / "ran").exists()
    config.unlink()
    assert "a new one was started" in agent.sh("true")["text"]


def test_a_sandbox_that_hangs_is_ended_and_replaced(sample_site, launcher):
    agent = launcher.connect(sample_site, launcher.server(sample_site))
    call = agent.begin("run", command=["flock", "held.lock", "sleep", "120"], timeout=5)
    assert wait_until(lambda: is_alive(sample_site, "held"))
    _kill_init(sample_site, "held", signal.SIGSTOP)
    assert "the sandbox ended during this call" in call.result(2 * PATIENCE).content[0].text
    assert "a new one was started" in agent.sh("true")["text"]
    assert wait_until(lambda: not is_alive(sample_site, "held"))


def test_a_long_call_reports_progress(sample_site, launcher):
    agent, heard = launcher.connect(sample_site, launcher.server(sample_site)), []

    async def hear(*_):
        heard.append(True)
        sample_site.write("go")

    script = f"{daemon('left')}; until [ -e go ]; do sleep 0.1; done"
    result = agent.portal.call(agent.client.call_tool, "run", {"command": script}, 60, hear)
    assert heard
    assert not result.is_error
    launcher.close()
    assert wait_until(lambda: not is_alive(sample_site, "left"))
