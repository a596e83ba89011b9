"""`cerco mcp` as a process: how it starts, what it keeps apart, and how it ends."""

import json
import signal

import pytest

from desk import PATIENCE, wait_until
from lifelines import await_family, family, is_family_gone


@pytest.mark.lengthy
def test_the_sdks_client_runs_a_command_over_stdio(desk, launcher):
    agent = launcher.connect(desk, launcher.server(desk))
    assert agent.client.server_info.name == "cerco"
    assert agent.sh("cat README; touch ../other/new")["denials"][0]["rule"] == "default"
    launcher.close()
    assert "Traceback" not in (desk.root / "stderr").read_text()


def test_a_client_of_the_older_protocol_works_too(sample_site, launcher):
    agent = launcher.connect(sample_site, launcher.server(sample_site), mode="legacy")
    assert str(sample_site.ws) in agent.client.instructions
    call = agent.begin("run", command=family("job"))
    await_family(sample_site, "job")
    call.cancel()
    assert wait_until(lambda: is_family_gone(sample_site, "job"))
    assert agent.call("read_file", path="README")["content"] == "hello\n"


def test_what_cannot_start_exits_125_before_serving(desk):
    def refusal(*flags, **options):
        result = desk.cerco("mcp", *flags, **options)
        assert (result.returncode, result.stdout) == (125, "")
        return result.stderr

    for folder in ("/", desk.home):
        assert '"--workspace", "/path/to/project"' in refusal(cwd=folder)
    assert "no permissive mode" in refusal("--mode", "permissive")
    desk.write("cerco.toml", "files.wrte = []")
    assert 'Did you mean "write"' in refusal()
    desk.write("cerco.toml", 'files.write = ["../other"]')
    assert "cerco trust" in refusal()


def test_a_closed_stream_is_refused_in_words(desk, launcher):
    for closing in ("<&-", ">&-"):
        result = desk.host("sh", "-c", f'exec "$@" {closing}', "sh", *launcher.server(desk))
        assert (result.returncode, "is closed" in result.stderr) == (125, True), result.stderr


@pytest.mark.parametrize("sdk", ["absent", "a bare folder", "1.26.0"])
def test_without_the_sdk_the_install_command_is_given(desk, sdk):
    libraries = desk.home / "libraries"
    if sdk != "absent":
        desk.write(libraries / "mcp/__init__.py", "")
    if sdk[0].isdigit():
        desk.write(libraries / f"mcp-{sdk}.dist-info/METADATA", f"Name: mcp\nVersion: {sdk}\n")
    python = [desk.account.python, "-S", desk.account.launcher]
    result = desk.host(*python, "mcp", env=desk.env | {"PYTHONPATH": str(libraries)})
    assert (result.returncode, result.stdout) == (125, "")
    assert 'pip install ".[mcp]"' in result.stderr


def test_commands_never_touch_the_protocols_streams(remote_site, speak):
    server = speak(remote_site)
    forged = json.dumps({"jsonrpc": "2.0", "id": 2, "result": {"forged": True}})
    script = f"cat; echo '{forged}'; for out in /dev/tty /proc/{server.pid}/fd/*; do"
    server.call(2, "run", command=f"{script} echo '{forged}' > $out; done 2>/dev/null; ls /dev/fd/")
    server.stdin.write("this is not JSON\n")
    server.call(3, "read_file", path="README")
    answers = {}
    while not {2, 3} <= answers.keys():
        message = json.loads(server.stdout.readline())
        answers[message.get("id")] = message
    assert answers[2]["result"]["structuredContent"]["stdout"] == f"{forged}\n0\n1\n2\n3\n"
    assert answers[3]["result"]["structuredContent"]["content"] == "hello\n"
    assert server.communicate(timeout=PATIENCE)[0] == ""


def _end_a_busy_server(site, speak, ending):
    server = speak(site)
    server.call(2, "run", command=family("job"))
    await_family(site, "job")
    if ending:
        server.send_signal(ending)
        server.wait(PATIENCE)
    assert "Traceback" not in server.communicate(timeout=PATIENCE)[1]
    assert wait_until(lambda: is_family_gone(site, "job"))
    return server.returncode


@pytest.mark.parametrize(("ending", "status"), [(None, 0), (signal.SIGTERM, 143)], ids=str)
def test_the_server_ends_its_commands_with_itself(sample_site, speak, ending, status):
    assert _end_a_busy_server(sample_site, speak, ending) == status


def test_no_process_outlives_a_killed_server(remote_site, speak):
    assert _end_a_busy_server(remote_site, speak, signal.SIGKILL) == -9


def test_a_client_that_stops_reading_ends_the_server_quietly(sample_site, speak):
    server = speak(sample_site)
    server.stdout.close()
    server.call(2, "run", command="touch ran")
    assert wait_until((sample_site.ws / "ran").exists)
    server.call(3, "explain", operation="read", target=".")
    assert "Traceback" not in server.communicate(timeout=PATIENCE)[1]
    assert server.returncode == 0


def test_a_checkpoint_and_a_report_cover_the_servers_whole_life(sample_site, launcher):
    site, report = sample_site, sample_site.home / "report.json"
    agent = launcher.connect(site, launcher.server(site, "--checkpoint", "--report", report))
    agent.call("write_file", path="README", content="ruined")
    agent.sh("touch ../other/new")
    launcher.close()
    assert [each["target"] for each in json.loads(report.read_text())["denials"]] == [
        f"{site.sibling}/new"
    ]
    assert site.cerco("undo").returncode == 0
    assert (site.ws / "README").read_text() == "hello\n"


@pytest.mark.slow
def test_where_files_cannot_be_watched_denials_are_inferred(desk, launcher):
    """The kernel allows one observer, and the outer sandbox has it."""
    desk.env["XDG_STATE_HOME"] = str(desk.home / "outer")
    (inner_state := desk.home / "inner").mkdir()
    inner = ["env", f"XDG_STATE_HOME={inner_state}", *launcher.server(desk)]
    outer = desk.command("run", "--mode", "learn", "--read", "/", "--write", str(inner_state), "--")
    agent = launcher.connect(desk, [*outer, *inner])
    assert agent.sh("touch ../other/new")["denials"][0]["inferred"]
    launcher.close()
    assert desk.host(*outer, *inner, "--mode", "learn").returncode == 125
