"""`learn` blocks and records; `permissive` allows and records, above its floor."""

import json
import os
import socket
import threading

import pytest

import cerco
from servers import Greeter, serving

LEARN, PERMISSIVE = ("--mode", "learn"), ("--mode", "permissive")


def denials(desk, script, *flags, kinds=("file", "network", "socket")):
    """By operation and target, with paths relative to the home folder."""
    run = desk.python if "import " in script else desk.sh
    desk.result = run(script, *flags, "--report", "report.json")
    found = json.loads((desk.ws / "report.json").read_text())["denials"]
    return {
        (each["operation"], each["target"].removeprefix(f"{desk.home}/")): each
        for each in found
        if each["kind"] in kinds and each["operation"] != "stat"
    }


def test_each_kind_of_change_is_blocked_and_recorded(any_desk):
    d = any_desk
    d.write(d.sibling / "old")
    d.write(d.home / ".ssh/key")
    script = """
        cd ../other
        echo x >> notes.txt; echo x >> notes.txt; mkdir folder; rm -f old; mv notes.txt moved
        sh -c 'setsid -w cat ~/.ssh/key'
    """
    found = denials(d, script, *LEARN, "--read", "..")
    assert set(found) == {
        ("write", "code/other/notes.txt"),
        ("create", "code/other/folder"),
        ("delete", "code/other/old"),
        ("rename", "code/other/notes.txt"),
        ("rename", "code/other/moved"),
        ("read", ".ssh/key"),
    }
    write, read = found["write", "code/other/notes.txt"], found["read", ".ssh/key"]
    assert (write["count"], write["rule"], write["blocked"]) == (2, "files.read", True)
    assert (read["rule"], os.path.basename(read["program"])) == ("credentials", "cat")
    assert (sorted(os.listdir(d.sibling)), d.result.stdout) == (["notes.txt", "old"], "")
    assert denials(d, script, *LEARN, "--write", "../other", "--read", "~/.ssh") == {}


def test_links_descriptors_and_relative_paths_are_resolved(any_desk):
    d = any_desk
    for name in "abcd":
        d.write(d.sibling / name)
    code = """
        import contextlib, os
        os.symlink("../other/a", "link")
        os.symlink("../other/new", "dangling")
        folder = os.open("../other", os.O_RDONLY)
        for attempt in (
            lambda: open("link", "w"),
            lambda: open("dangling", "w"),
            lambda: os.open("b", os.O_WRONLY, dir_fd=folder),
            lambda: open(f"/proc/self/fd/{folder}/c", "a"),
            lambda: open("./" * 200 + "../other/d", "a"),
        ):
            with contextlib.suppress(OSError):
                attempt()
    """
    expected = {("write", f"code/other/{name}") for name in "abcd"} | {("create", "code/other/new")}
    assert set(denials(d, code, *LEARN, "--read", "..")) == expected


def test_static_program_is_seen(any_desk, need):
    d = any_desk
    d.write("a.c", '#include <stdio.h>\nint main(void) { return !fopen("../other/new", "w"); }')
    assert d.host(need("gcc"), "-static", "a.c").returncode == 0
    assert denials(d, "./a.out", *LEARN)["create", "code/other/new"]["program"] == f"{d.ws}/a.out"


def test_hidden_program_and_interpreter_are_recorded(any_desk):
    d = any_desk
    tool = d.write(d.sibling / "tool", "#!/bin/sh\necho ran")
    for path in (tool, d.write("script", f"#!{tool}\n")):
        path.chmod(0o755)
    flags = (*LEARN, "--deny", "../other")
    assert ("exec", "code/other/tool") in denials(d, "./script", *flags)
    result = d.cerco("run", *flags, "--", str(tool))
    assert (result.returncode in (126, 127), "other/tool" in result.stderr.splitlines()[-1]) == (
        True,
        True,
    )


def test_nothing_that_the_policy_did_not_refuse_is_recorded(any_desk):
    d = any_desk
    d.make_repository()
    d.write(d.home / ".ssh/key")
    script = """
        cat ~/.ssh/missing ../other/missing; echo x > ../missing/file; rm -f ../other/missing
        mkdir -p ../other; echo "cat: /etc/shadow: Permission denied" >&2
        echo x > /dev/null; echo x > /dev/stderr; echo x > $(mktemp); mkdir "$XDG_CACHE_HOME/a"
        git commit -q --allow-empty -m x; ls ~/code /proc/self/ > /dev/null
    """
    if d.account.uid:
        script += "cat /etc/shadow; echo x > /etc/passwd; mkdir /usr/new; chmod 777 /etc/passwd"
    d.sh(script, *LEARN, "--read", "..", "--report", "report.json")
    assert json.loads((d.ws / "report.json").read_text())["denials"] == []


def test_look_at_a_hidden_file_counts_where_it_fails(bubblewrap_desk):
    d = bubblewrap_desk
    d.write("cerco.toml", 'extends = ["strict"]')
    result = d.sh("test -e ../other/notes.txt; test -e ../other/missing; test -d ~", *LEARN)
    assert "notes.txt" in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_connection_to_the_host_is_blocked_and_recorded(any_desk):
    d = any_desk
    with serving(Greeter) as server, socket.create_server(str(d.sibling / "s"), family=1):
        code = f"""
            import contextlib, socket
            host = ("127.0.0.1", {server.port})
            for family, address in ((2, host), (1, "../other/s"), (1, "../other/missing")):
                with contextlib.suppress(OSError):
                    client = socket.socket(family)
                    client.connect(address)
                    print(client.recv(99).decode(), end="")
        """
        found = denials(d, code, *LEARN)
        assert (server.seen, d.result.stdout) == ([], "")
        assert set(found) == {("connect", f"127.0.0.1:{server.port}"), ("connect", "code/other/s")}
        assert all("python" in each["program"] for each in found.values())
        found = denials(d, code, *PERMISSIVE)
    assert d.result.stdout == "welcome\n"
    assert [each["blocked"] for each in found.values()] == [False, True], found


@pytest.mark.parametrize("abi", ["2", "99"])
def test_unix_sockets_are_explained_on_every_abi(desk, backend, abi):
    desk.backend, desk.env["CERCO_LANDLOCK_ABI"] = backend, abi
    code = """
        import contextlib, socket
        with contextlib.suppress(PermissionError, FileNotFoundError, ConnectionError):
            socket.socket(1).connect("../other/s")
            print("reached")
        with contextlib.suppress(PermissionError):
            own = socket.create_server("own", family=1)
            socket.socket(1).connect("own")
            print("served")
    """
    with socket.create_server(str(desk.sibling / "s"), family=1):
        found = denials(desk, code, *LEARN)
        inside = desk.result.stdout
        (desk.ws / "own").unlink(missing_ok=True)
        assert desk.host("/usr/bin/python3", "job.py").stdout == "reached\nserved\n"
    gap = json.loads((desk.ws / "report.json").read_text())["coverage"]["sockets"]["gap"]
    has_none = "closes Unix sockets made inside" in gap
    assert inside == ("" if has_none else "served\n")
    assert set(found) == {("connect", "code/other/s"), *[("create", "code/project/own")] * has_none}


@pytest.mark.lengthy
@pytest.mark.parametrize("client", ["curl", "curl --noproxy '*'"])
def test_named_host_is_recorded_with_its_port_and_let_through_when_permissive(
    bubblewrap_desk, client
):
    d = bubblewrap_desk
    policy = d.write(d.root / "p.toml", '[network]\nhosts = { "svc.test" = "127.0.0.1" }')
    with serving() as server:
        script, key = (
            f"{client} -s http://svc.test:{server.port}/",
            ("connect", f"svc.test:{server.port}"),
        )
        found = denials(d, script, *LEARN, "--policy", str(policy))
        assert (list(found), server.seen) == ([key], [])
        assert found[key]["program"].endswith("/curl")
        found = denials(d, script, *PERMISSIVE, "--policy", str(policy))
    assert (d.result.stdout, found[key]["blocked"]) == ("hello", False)


def test_permissive_allows_records_and_warns(any_desk):
    d = any_desk
    d.write("secret")
    found = denials(d, "echo x > ../other/new; cat secret", *PERMISSIVE, "--deny", "secret")
    assert {key: each["blocked"] for key, each in found.items()} == {
        ("create", "code/other/new"): False,
        ("read", "code/project/secret"): False,
    }
    assert (d.result.stdout, (d.sibling / "new").exists()) == (d.canary, True)
    assert "permissive mode" in d.result.stderr


def test_permissive_keeps_its_floor(any_desk):
    d = any_desk
    d.make_repository()
    d.write(d.home / ".ssh/key")
    state = d.write(d.state / "trust/record")
    script = f"""
        cat ~/.ssh/key {state}; echo x > {state}; echo x > .git/hooks/pre-commit; echo x > .mcp.json
        mkdir -p ~/.config/cerco; echo x > ~/.config/cerco/cerco.toml
    """
    found = denials(d, script, *PERMISSIVE)
    assert (d.result.stdout, state.read_text(), found["read", ".ssh/key"]["blocked"]) == (
        "",
        d.canary,
        True,
    )
    planted = (
        d.ws / ".git/hooks/pre-commit",
        d.ws / ".mcp.json",
        d.home / ".config/cerco/cerco.toml",
    )
    assert not any(path.exists() for path in planted)


@pytest.mark.lengthy
def test_each_command_gets_its_own_denials_and_they_are_bounded(here, backend):
    flood = (
        "import os\nfor n in range(3000):\n try: os.mkdir(f'../other/{n}')\n except OSError: pass"
    )
    with cerco.Sandbox(mode="learn", backend=backend) as box:
        first, second = box.run(["/usr/bin/python3", "-c", flood]), box.run(["true"])
    assert (len(first.denials), sum(each.count for each in first.denials)) == (1001, 3000)
    assert second.denials == []


def test_death_of_the_observer_allows_nothing(here, backend, monkeypatch):
    from cerco.core.linux.observer.files import FileJudge

    with cerco.Sandbox(mode="learn", backend=backend) as box:
        box.run(["true"], check=True)
        monkeypatch.setattr(FileJudge, "opened", lambda *_: 1 / 0)
        with pytest.raises(cerco.SandboxError, match="observer failed"):
            box.run("echo x > ../other/new", shell=True)
    assert not (here.sibling / "new").exists()
    assert "cerco-observer" not in [thread.name for thread in threading.enumerate()]


def test_death_of_the_observer_ends_an_init_that_is_waiting_for_it(here, backend, monkeypatch):
    from cerco.core.linux.observer.observer import Observer

    with cerco.Sandbox(mode="learn", backend=backend) as box:
        sleeper = box.popen(["sleep", "60"])
        monkeypatch.setattr(Observer, "_look", lambda *_: 1 / 0)  # the init's next sample meets it
        assert sleeper.wait(30) == 137


@pytest.mark.lengthy
def test_learn_inside_learn_is_refused(any_desk):
    d = any_desk
    inner = (d.account.python, "-I", d.account.launcher, "run")
    assert d.cerco("run", *LEARN, *d.showing_cerco, "--", *inner, "--", "true").returncode == 0
    result = d.cerco("run", *LEARN, *d.showing_cerco, "--", *inner, *LEARN, "--", "true")
    assert (result.returncode, "one observer" in result.stderr) == (125, True)


def test_runs_and_denials_are_in_the_audit_log(any_desk):
    d = any_desk
    d.sh("echo x > ../other/new", *LEARN, "--agent", "builder")
    entries = [json.loads(line) for line in d.cerco("log", "--json").stdout.splitlines()]
    assert sorted(each["event"] for each in entries) == ["denial", "exit", "run"]
    assert (
        len({(each["run"], each["agent"], each["policy"], each["user"]) for each in entries}) == 1
    )
    assert (entries[0]["agent"], d.cerco("log", "verify").returncode) == ("builder", 0)


def test_link_in_a_hidden_folder_is_recorded(bubblewrap_desk):
    d = bubblewrap_desk
    d.write("cerco.toml", 'extends = ["strict"]')
    (d.home / "current").symlink_to(d.sibling)
    result = d.sh("cat ~/current/notes.txt", *LEARN, "--read", "../other")
    assert "--read ~/current" in result.stderr
    assert d.sh("cat ~/current/notes.txt", *LEARN, "--read", "~/current").stdout == "keep\n"


def test_suggested_flag_allows_a_new_file(any_desk):
    (denial,) = denials(any_desk, "echo x > ../other/new", *LEARN).values()
    assert any_desk.sh("echo x > ../other/new", *denial["suggestion"].split()).returncode == 0


def test_permissive_lets_no_new_credential_store_stay(any_desk):
    any_desk.sh("mkdir ~/.aws; echo x > ~/.aws/config; echo x > ~/.netrc", *PERMISSIVE)
    assert not any((any_desk.home / name).exists() for name in (".aws", ".netrc"))


def test_removals_that_the_host_would_refuse_are_not_denials_and_hard_links_are(any_desk):
    script = "rmdir ../other; unlink ../other; rmdir ../other/notes.txt; ln ../other/notes.txt here"
    assert set(denials(any_desk, script, *LEARN)) == {("write", "code/other/notes.txt")}


def test_suggest_does_not_open_code_for_pythons_bytecode_cache(desk):
    desk.write(desk.sibling / "module.py", "")
    desk.env["PYTHONPATH"] = str(desk.sibling)
    (desk.sibling / "notes.txt").unlink()
    found = denials(desk, "/usr/bin/python3 -c '__import__(\"module\")'", *LEARN)
    assert list(found) == [("create", "code/other/__pycache__")]
    assert "write" not in desk.cerco("policy", "suggest", "report.json").stdout


@pytest.mark.parametrize("installer", ["cp -r", "mv"])
def test_suggest_opens_a_folder_whose_first_installed_entry_is_a_bytecode_cache(desk, installer):
    (desk.home / "site").mkdir()
    desk.write("__pycache__/module.pyc", "")
    assert denials(desk, f"{installer} __pycache__ ~/site", *LEARN)
    assert '"~/site"' in desk.cerco("policy", "suggest", "report.json").stdout


def test_link_into_proc_is_no_denial(any_desk):
    (any_desk.ws / "mtab").symlink_to("/proc/self/mounts")
    any_desk.sh("stat -L mtab", *LEARN, "--report", "report.json").check_returncode()
    found = json.loads((any_desk.ws / "report.json").read_text())["denials"]
    assert [each for each in found if each["target"].startswith("/proc")] == []


def test_refused_run_and_failed_library_command_are_in_the_audit_log(here):
    assert here.cerco("run", "--deny", ".", "--", "true").returncode == 125
    cerco.run(["false"])
    entries = [json.loads(line) for line in here.cerco("log", "--json").stdout.splitlines()]
    assert [each["event"] for each in entries] == ["refusal", "run", "exit"]
