"""Starting, using, listing and ending named sandboxes."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

from desk import matches, wait_until
from kept import Kept
from lifelines import await_family, family, is_alive, is_family_gone
from screen import Screen
from servers import serving

CHATTER = "(while echo out && echo err >&2; do echo >> beats; sleep 0.01; done) &"


def left_behind(desk):
    return [*(desk.state / "sandboxes").iterdir(), *(desk.state / "runs").iterdir()]


def stop_reasons(desk):
    lines = desk.cerco("log", "--event", "stop", "--json").stdout.splitlines()
    return [json.loads(line)["reason"] for line in lines]


def goes_on_beating(desk):
    assert wait_until((desk.ws / "beats").exists)
    size = (desk.ws / "beats").stat().st_size
    return wait_until(lambda: (desk.ws / "beats").stat().st_size > size + 5)


@pytest.mark.lengthy
def test_processes_and_tmp_last_between_commands_and_end_with_the_sandbox(any_desk):
    d = any_desk
    with Kept(d) as box:
        box.sh(f'echo kept > "${{TMPDIR:-/tmp}}/note"; flock server.lock sleep 120 & {CHATTER}')
        assert goes_on_beating(d)
        result = box.sh('cat "${TMPDIR:-/tmp}/note"; echo x > ../other/new; exit 3')
        assert (result.stdout, result.returncode) == ("kept\n", 3)
        assert is_alive(d, "server") and not (d.sibling / "new").exists()
    assert not is_alive(d, "server")
    assert (left_behind(d), stop_reasons(d)) == ([], ["stopped"])


@pytest.mark.lengthy
def test_loopback_lasts_and_is_each_sandboxs_own(bubblewrap_desk):
    d, fetch = bubblewrap_desk, "curl -sS localhost:8000/README"
    with Kept(d) as box, Kept(d, name="other") as other:
        box.sh(f"/usr/bin/python3 -m http.server -b 127.0.0.1 & until {fetch}; do sleep .02; done")
        assert [box.sh(fetch).stdout for _ in range(2)] == ["hello\n"] * 2
        assert other.sh(fetch).returncode == 7


def test_what_a_command_on_a_terminal_leaves_running_survives_it(desk, backend):
    desk.backend = backend
    with Kept(desk) as box:
        screen = Screen(desk, box.command(f"echo by-name > /dev/stderr; echo $TERM; {CHATTER}"))
        screen.expect("by-name\r\nxterm")
        assert screen.status() == 0
        screen.close()
        assert goes_on_beating(desk)


def test_commands_on_two_terminals_do_not_share_keys(desk, backend):
    desk.backend = backend
    with Kept(desk) as box:
        screens = [Screen(desk, box.command("read line; echo got-$line")) for _ in range(2)]
        for screen in screens:
            screen.expect("started-42")
        screens[0].type("\x03")
        assert screens[0].status() == 130
        screens[1].type("two\r")
        screens[1].expect("got-two")
        for screen in screens:
            screen.close()


@pytest.mark.lengthy
@pytest.mark.parametrize("ending", ["timeout", "signal", "kill"])
def test_ending_one_command_spares_the_others(desk, ending):
    with Kept(desk, "--timeout", "1s" if ending == "timeout" else "1m") as box:
        box.sh("flock server.lock sleep 120 &", "--timeout", "1m")
        visitor = box.background(family("a"))
        await_family(desk, "a")
        if ending != "timeout":
            visitor.send_signal(signal.SIGTERM if ending == "signal" else signal.SIGKILL)
        assert visitor.wait(30) == {"timeout": 124, "signal": 143, "kill": -9}[ending]
        if ending != "signal":
            assert wait_until(lambda: is_family_gone(desk, "a"))
        assert is_alive(desk, "server") and not is_alive(desk, "a")


def test_stop_lets_processes_tidy_up_and_writes_the_report(desk):
    with Kept(desk, "--report", "../report.json") as box:
        assert "undid a change to .mcp.json" in box.sh("echo x > .mcp.json").stderr
        visitor = box.background("trap 'touch tidied; exit 5' TERM; touch up; sleep 60 & wait")
        assert wait_until((desk.ws / "up").exists)
    assert (visitor.wait(30), (desk.ws / "tidied").exists()) == (5, True)
    [denial] = json.loads((desk.ws.parent / "report.json").read_text())["denials"]
    assert denial["target"] == str(desk.ws / ".mcp.json")


@pytest.mark.lengthy
def test_ps_shows_uptime_memory_processes_and_policy(desk):
    assert json.loads(desk.cerco("ps", "--json").stdout) == []
    desk.write("cerco.toml", '[process]\nmemory = "1GiB"')
    with Kept(desk) as box:
        hold = "b = bytearray(b'x') * (40 << 20); open('up', 'w'); __import__('time').sleep(60)"
        box.sh(f'/usr/bin/python3 -c "{hold}" & sleep 60 & until [ -e up ]; do sleep 0.01; done')
        status, table = box.status(), desk.cerco("ps").stdout.splitlines()
    assert (status["processes"], status["policy"]) == (2, ["cerco.toml"])
    assert 40 << 20 < status["memory"] < 80 << 20 and status["uptime"] >= status["idle"]
    assert table[0].split()[:6] == ["NAME", "UPTIME", "IDLE", "MEMORY", "PROCESSES", "POLICY"]
    assert all(word in table[1] for word in ("box", "of 1 GiB", "cerco.toml", "~/code/project"))


@pytest.mark.lengthy
def test_idle_sandbox_expires_but_not_while_a_command_runs(desk):
    with Kept(desk, "--idle", "2s") as box:
        assert box.sh("flock server.lock sleep 120 & sleep 2.7").returncode == 0
        assert wait_until(lambda: box.status() is None)  # looking is not using
    assert not is_alive(desk, "server")
    assert stop_reasons(desk) == ["idle for 2 s"]


@pytest.mark.lengthy
def test_crashed_keeper_is_noticed_and_cleaned_up(any_desk):
    d = any_desk
    d.write("cerco.toml", '[process]\nmemory = "1GiB"')
    with Kept(d) as box:
        visitor, status = box.background(family("a")), box.status()
        await_family(d, "a")
        os.kill(status["pid"], signal.SIGKILL)
        assert visitor.wait(30) == 125
        assert wait_until(lambda: is_family_gone(d, "a"))
        result = d.cerco("exec", "box", "--", "true")
        assert (result.returncode, "box had crashed" in result.stderr) == (125, True)
        assert left_behind(d) == []
        assert not matches("/sys/fs/cgroup", f"**/cerco-{status['run']}")
    with Kept(d) as again:
        assert again.sh("true").returncode == 0


@pytest.mark.lengthy
def test_keeper_goes_when_its_sandbox_is_killed(desk):
    with Kept(desk) as box:
        init = box.status()["pid"]
        while children := Path(f"/proc/{init}/task/{init}/children").read_text().split():
            init = int(children[0])
        os.kill(init, signal.SIGKILL)
        assert wait_until(lambda: left_behind(desk) == [])
    assert stop_reasons(desk) == ["the sandbox was killed"]


def test_refused_start_leaves_nothing_and_a_name_is_taken_once(desk):
    result = desk.cerco("start", "box", "--deny", ".")
    assert (result.returncode, "hides the whole workspace" in result.stderr) == (125, True)
    starts = [desk.start(desk.command("start", "box")) for _ in range(3)]
    statuses = sorted(each.wait(30) for each in starts)
    assert desk.cerco("stop", "box").returncode == 0
    assert (statuses, left_behind(desk)) == ([0, 125, 125], [])


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (("exec", "gone", "--", "touch", "ran"), "no sandbox named gone is running"),
        (("stop", "gone"), "no sandbox named gone is running"),
        (("screenshot", "gone", "a.png"), "no sandbox named gone is running"),
        (("exec", "gone"), "there is no command to run"),
        (("exec", "gone", "--tmeout", "1", "--", "true"), 'Did you mean "--timeout"'),
        (("start", "../up"), "cannot name a sandbox"),
        (("exec", "\x1b[2J", "--", "true"), "\\x1b[2J"),
        (("start", "box", "--idle", "soon"), "write a duration"),
    ],
)
def test_mistake_gives_125_and_the_fix(desk, args, expected):
    result = desk.cerco(*args)
    assert (result.returncode, expected in result.stderr) == (125, True), result.stderr
    assert not (desk.ws / "ran").exists()


def test_state_folder_may_be_longer_than_a_sockets_path(desk):
    desk.env["XDG_STATE_HOME"] = str(desk.home / ("long" * 40))
    with Kept(desk) as box:
        (desk.ws / "deep").mkdir()
        assert box.sh("pwd", cwd=desk.ws / "deep").stdout == f"{desk.ws}/deep\n"


@pytest.mark.lengthy
def test_what_the_keeper_says_reaches_the_command_that_it_concerns(desk):
    with serving() as server, Kept(desk, "--ask", "--backend", "bubblewrap") as box:
        fetch = box.background(f"curl -sf --noproxy '' localhost:{server.port}")
        [request] = re.findall(r"cerco approve (\w+)", fetch.stderr.readline())
        assert desk.cerco("approve", request).returncode == 0
        assert fetch.wait(30) == 0


def approve_a_file(desk, box, scope):
    asking = box.background("cerco request write ../other --why testing")
    assert wait_until(lambda: "code/other" in desk.cerco("requests").stdout)
    [request] = json.loads(desk.cerco("requests", "--json").stdout)
    assert box.sh("touch ../other/new").returncode != 0
    assert desk.cerco("approve", request["id"], scope).returncode == 0
    return asking.communicate(timeout=30)


@pytest.mark.lengthy
def test_file_grant_keeps_the_sandboxs_state_and_limits(desk):
    policy = desk.write(desk.root / "p.toml", 'process.memory = "64MiB"')
    with Kept(desk, "--policy", policy) as box:
        policy.write_text('process.memory = "1GiB"')
        box.sh("touch /tmp/state")
        approve_a_file(desk, box, "--sandbox")
        assert box.sh("mv /tmp/state ../other/new").returncode == 0
        hog = "/usr/bin/python3 -c \"b = b'x' * (200 << 20); input()\""
        assert "limit of 64 MiB" in box.sh(f"sleep 1 | {hog}").stderr


@pytest.mark.lengthy
def test_command_with_a_grant_of_its_own_has_a_whole_terminal(desk):
    with Kept(desk) as box:
        approve_a_file(desk, box, "--once")
        screen = Screen(desk, box.command("tty > /dev/stderr && touch ../other/new"))
        assert screen.status() == 0
        screen.close()
        assert box.sh("touch ../other/again").returncode != 0


@pytest.mark.lengthy
def test_sandbox_under_review_takes_a_grant_outside_its_workspace(desk):
    with Kept(desk, "--review", "--backend", "bubblewrap") as box:
        box.sh("touch staged")
        approve_a_file(desk, box, "--sandbox")
        assert box.sh("test -e staged && touch ../other/new").returncode == 0
    assert not (desk.ws / "staged").exists()


@pytest.mark.lengthy
def test_exec_says_that_the_workspace_was_replaced(any_desk):
    d = any_desk
    with Kept(d):
        d.ws.rename(d.ws.with_name("old"))
        d.ws.mkdir()
        assert wait_until(lambda: not left_behind(d))
        result = d.cerco("exec", "box", "--", "touch", "new")
    assert (result.returncode, f"{d.ws}, was replaced" in result.stderr) == (125, True)
