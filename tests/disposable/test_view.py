"""What a disposable sandbox sees, and what it leaves."""

import os
import signal

import pytest

import cerco
from desk import wait_until
from harnesses import harness, harness_command, snapshot
from servers import serving


def test_root_can_add_the_group_that_a_package_asks_for(bubblewrap_desk, need):
    code = """
        with disposable(user="root") as box:
            script = f"mkdir /new /new/etc; touch /new/etc/group; {groupadd} -P /new crew"
            print(sh(box, f"{script}; cut -d: -f1 /new/etc/group"))
    """
    assert harness(bubblewrap_desk, code, groupadd=need("groupadd")) == "crew\n"


@pytest.mark.lengthy
def test_every_write_is_private_and_none_reaches_the_host(bubblewrap_desk):
    desk = bubblewrap_desk
    desk.make_repository()
    desk.write(desk.home / ".cache/pip/old", "old\n")
    before, name = snapshot(desk), desk.canary
    harness(
        desk,
        """
        places = ". .git/hooks / /etc /usr/bin /usr/local/bin /opt /var /tmp /var/tmp ~ ~/.cache"
        files = " ".join(f"{place}/{name}" for place in [*places.split(), "~/.cache/pip", granted])
        policy = {"files": {"write": [granted]}}
        with disposable(policy) as one, disposable(policy) as other:
            sh(one, f"touch {files}; mkdir /workspace /solution .vscode; echo x > README")
            sh(one, "echo {} > .vscode/tasks.json; git config core.fsmonitor x")
            sh(one, "rm ~/.cache/pip/old")
            assert sh(one, f"ls -d {files} .vscode/tasks.json | wc -l") == "15"
            assert sh(other, f"ls -d {files} 2>/dev/null | wc -l") == "0"
            assert sh(other, "cat README ~/.cache/pip/old").split() == ["hello", "old"]
            assert sh(other, "git config user.name") == "Dev"
        """,
        name=name,
        granted=str(desk.sibling),
    )
    assert snapshot(desk) == before
    assert not any(os.path.exists(f"{place}/{name}") for place in ("", "/etc", "/usr/bin", "/tmp"))


@pytest.mark.lengthy
def test_secrets_stay_hidden_even_if_the_host_makes_them_later(bubblewrap_desk):
    desk = bubblewrap_desk
    for path in (desk.home / ".ssh/id_rsa", desk.home / "diary", "keys/a.pem", "keys/plain"):
        desk.write(path)
    harness(
        desk,
        """
        home, deny = os.environ["HOME"], ["**/*.pem", "late/answers"]
        hidden = ["~/.ssh/id_rsa", "keys/a.pem", "late/answers", state]
        for read, also in (([], ["~/diary", home + "/code/other"]), (["/"], [])):
            with disposable({"files": {"deny": deny, "read": read}}, mount_at="/w") as box:
                os.makedirs("late", exist_ok=True)
                open("late/answers", "w").write(canary)
                assert sh(box, "cat keys/plain") == canary and fails(box, "cat /etc/shadow")
                for path in [*hidden, *also, os.getcwd() + "/keys/a.pem"]:
                    assert fails(box, f"ls -d {path}"), path
                assert sh(box, "mv keys moved; ls moved") == "plain"
                sh(box, "rm -r moved; mkdir keys; echo mine > keys/a.pem")
                assert [each.path for each in box.changes()] == ["keys/plain"]
        with disposable({"files": {"read": ["~/diary"]}}) as box:
            assert sh(box, "cat ~/diary keys/a.pem late/answers") == canary * 3
        """,
        canary=desk.canary,
        state=str(desk.state),
    )


def test_the_workspace_is_only_at_mount_at_and_its_policy_is_not_read(bubblewrap_desk):
    desk = bubblewrap_desk
    desk.write("cerco.toml", "not a policy")
    desk.write("docs/guide", "guide\n")
    harness(
        desk,
        """
        with disposable({"files": {"read": ["docs"]}}, mount_at="/srv/task/") as box:
            assert sh(box, "pwd; cat /srv/task/README docs/guide") == "/srv/task\\nhello\\nguide"
            assert box.run(["pwd"], cwd="docs").stdout == b"/srv/task/docs\\n"
            assert fails(box, f"ls {os.getcwd()}") and fails(box, "touch docs/new")
            sh(box, "rm cerco.toml")
        for place in ("/", "/proc/x", "/dev/shm/../x", "/sys/x"):
            assert "Give another folder" in refusal(lambda: disposable(mount_at=place))
        """,
    )


def test_a_folder_of_the_harnesss_repository_does_not_show_the_rest(here):
    here.make_repository()
    here.write("answers.txt")
    here.write("task/code.py", "")
    here.git("add", ".")
    with cerco.Sandbox(workspace="task") as box:
        assert box.run(["cat", "../answers.txt"], text=True).stdout == here.canary
    with cerco.Sandbox(workspace="task", disposable=True) as box:
        assert box.run(["ls", "-A", ".."]).stdout == b"task\n"


def test_a_folder_that_the_host_has_can_be_renamed(bubblewrap_desk):
    desk = bubblewrap_desk
    desk.make_repository()
    for path in ("src/a/b/deep", "src/gone", "src/kept/file", "one/x", "two/y", "pkg/module"):
        desk.write(path, path)
    (desk.ws / "src/link").symlink_to("a")
    (desk.ws / "src/kept").chmod(0o555)
    desk.git("add", ".")
    harness(
        desk,
        """
        def python(code):
            return f"python3 -c 'import ctypes, os; {code}'"

        listing = "find . -printf '%p %m %l %T@\\n' | sort"
        with disposable() as box:
            before = sh(box, f"cd src; rm gone; echo new > a/new; {listing}")
            sh(box, python('os.rename("src", "lib")'))
            assert sh(box, f"cd lib; {listing}") == before
            assert sh(box, "cat lib/link/b/deep; test ! -e src") == "src/a/b/deep"
            assert fails(box, python('os.rename("one", "two")'))
            exchange = 'ctypes.CDLL(None).renameat2(-100, b"one", -100, b"two", 2)'
            sh(box, python(f"assert {exchange} == 0"))
            assert sh(box, "git mv pkg /tmp/../$PWD/package; ls one two/ package | xargs") == (
                "one: y package: module two/: x"
            )
            assert sh(box, "ls -A | xargs") == ".git README lib one package two"
        """,
    )


def test_nothing_is_left_after_a_kill(bubblewrap_desk):
    desk = bubblewrap_desk
    before = snapshot(desk)
    code = """
        box = disposable()
        sh(box, "mkdir -p /a/b; touch /a/b/c new; chmod 0 /a/b; sleep 600 >/dev/null 2>&1 &")
        other = box.fork()
        print("ready", flush=True)
        input()
    """
    process = desk.start(harness_command(desk, code))
    assert process.stdout.readline() == "ready\n", process.communicate()[1]
    assert len(os.listdir(desk.state / "runs")) == 2
    process.send_signal(signal.SIGKILL)
    assert wait_until(lambda: not os.listdir(desk.state / "runs"))
    assert snapshot(desk) == before


def test_root_may_change_any_of_its_files_and_nothing_else(bubblewrap_desk):
    bubblewrap_desk.write("docs/guide", "guide\n")
    harness(
        bubblewrap_desk,
        """
        script = "touch f; chmod 0 f; echo x > f; chown 7:7 f"
        with disposable({"files": {"read": ["docs"]}}, user="root") as box:
            assert sh(box, f"{script}; id -u") == "0"
            for each in ("touch docs/new", "umount docs", "cat /proc/1/environ", "unshare -U true"):
                assert fails(box, each), each
        with disposable() as box:
            assert sh(box, "id -u") == str(os.getuid()) and fails(box, f"set -e; {script}")
        """,
    )


def test_the_network_and_the_limits_are_the_policys(here):
    with serving() as server:
        port = server.port
        fetch = ["curl", "-fsS", f"http://localhost:{port}/"]
        assert cerco.run(fetch, disposable=True).returncode != 0
        policy = cerco.Policy(network={"allow": [f"localhost:{port}"]})
        assert cerco.run(fetch, policy=policy, disposable=True).returncode == 0
    policy = cerco.Policy(process={"tmp_size": "1M", "deny_exec": ["curl"]})
    with cerco.Sandbox(policy, disposable=True) as box:
        assert box.run("head -c 2M /dev/zero > /big", shell=True).returncode == 0
        assert b"No space" in box.run(["cp", "/big", "/tmp"]).stderr
        assert box.run(["curl", "--version"]).returncode == 126


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"backend": "landlock"}, cerco.BackendError, "the bubblewrap backend"),
        ({"backend": "microvm"}, cerco.BackendError, "the bubblewrap backend"),
        ({"review": True}, cerco.UsageError, "no checkpoint or review"),
        ({"mode": "learn"}, cerco.UsageError, "only the mode"),
        ({"mount_at": "workspace"}, cerco.UsageError, "absolute path"),
        ({"mount_at": 7}, cerco.UsageError, "absolute path"),
        ({"user": "alice"}, cerco.UsageError, "user must be"),
        ({"disposable": "yes"}, cerco.UsageError, "True or False"),
        ({"disposable": False, "user": "root"}, cerco.UsageError, "need disposable=True"),
        ({"policy": cerco.Policy(extends=["git-sign"])}, cerco.PolicyError, "git-sign"),
    ],
)
def test_what_it_cannot_be_is_refused(here, options, error, words):
    with pytest.raises(error, match=words):
        cerco.Sandbox(**{"disposable": True, **options})
