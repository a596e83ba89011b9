"""Disposable sandboxes that have more users than one."""

import os
import signal
import textwrap

import pytest

import cerco
from desk import wait_until
from harnesses import harness, harness_command, snapshot
from images import busybox_layer, write_layout

WITH_ALICE = """
def with_alice(policy=None, **options):
    box = disposable(policy, accounts=True, mount_at="/w", **options)
    as_root(box, "groupadd crew; useradd --create-home --groups crew alice")
    return box

def by(box, account, script):
    result = box.run(["sh", "-c", "echo started; set -e; " + script], text=True, account=account)
    assert result.stdout.startswith("started"), result.stderr
    return result.stdout.removeprefix("started").strip() if result.returncode == 0 else None

def as_root(box, script):
    result = box.run(f"PATH=/usr/sbin:$PATH; set -e; {script}", shell=True, account=0)
    assert result.returncode == 0, result.stderr
"""


@pytest.fixture
def desk(bubblewrap_desk, need):
    need("newuidmap"), need("useradd")
    bubblewrap_desk.give_subordinate_ids()
    return bubblewrap_desk


def run(desk, code, **values):
    return harness(desk, WITH_ALICE + textwrap.dedent(code), **values)


@pytest.mark.lengthy
@pytest.mark.parametrize("user", [None, "root"])
def test_each_account_has_its_own_rights(desk, user):
    before = snapshot(desk)
    run(
        desk,
        """
        with with_alice(user=user) as box:
            assert by(box, None, "id -u") == ("0" if user else str(os.getuid()))
            assert by(box, "root", "id -u") == "0"
            assert by(box, "alice", "id -Gn; echo $USER $HOME") == "alice crew\\nalice /home/alice"
            assert by(box, "alice", 'mkdir -p "${XDG_CACHE_HOME:-$HOME/.cache}/tool"') == ""
            assert by(box, 4242, "id -u") == "4242"
            as_root(box, "echo key > /answer; chmod 600 /answer")
            assert by(box, "alice", "cat /answer") is None
            assert by(box, "alice", "chown alice /answer") is None
            for attempt in (lambda files: files.read("/answer"), lambda f: f.write("/answer", "")):
                try:
                    attempt(box.files.as_account("alice"))
                except PermissionError:
                    continue
                raise AssertionError("alice was let in")
            as_root(box, "chown alice /answer")
            assert box.files.as_account("alice").read("/answer") == b"key\\n"
            box.files.as_account("alice").write("/tmp/note", iter([b"streamed"]))
            assert by(box, None, "stat -c %U /tmp/note") == "alice"
            assert by(box, "root", "setpriv --reuid alice id -un") == "alice"
            assert box.run(["id", "-un"], tty=True, account="alice").stdout == b"alice\\r\\n"
            given = box.run("echo $HOME", shell=True, env={"HOME": "/x"}, account="alice")
            assert given.stdout == b"/x\\n"
        """,
        user=user,
    )
    assert snapshot(desk).keys() == before.keys()


def test_only_root_has_capabilities_and_they_end_at_the_sandbox(desk):
    secret, shared = desk.write(desk.home / ".ssh/id_ed25519"), desk.write(desk.root / "data/file")
    run(
        desk,
        """
        with with_alice({"files": {"read": [os.path.dirname(shared)]}}) as box:
            held = "grep -E 'CapPrm|CapEff' /proc/self/status | cut -f2 | uniq"
            assert [int(by(box, who, held), 16) for who in (None, "alice", "root")] == [0, 0, 0xFB]
            for who in (None, "alice", "root"):
                status = box.files.as_account(who).read("/proc/self/status").decode()
                assert int(status.partition("CapPrm:")[2].split()[0], 16) == 0xFB * (who == "root")
            assert by(box, "root", f"cat {shared}") is not None
            for script in (
                f"cat {secret}",
                f"echo x > {shared}",
                f"chown alice {shared}",
                "cat /proc/1/environ",
                "mount -t tmpfs none /tmp",
                "mknod /tmp/disk b 8 0",
            ):
                assert by(box, "root", script) is None, script
            assert by(box, "alice", "setpriv --reuid 0 true") is None
            as_root(box, "cp /usr/bin/id /tmp/id; chmod 4755 /tmp/id")
            assert by(box, "alice", "/tmp/id -un") == "alice"
        """,
        secret=str(secret),
        shared=str(shared),
    )


def test_no_way_in_lends_an_account_more_rights(desk):
    run(
        desk,
        """
        with with_alice(user="root") as box:
            as_root(box, "mkdir -p /closed/open; echo key > /closed/open/key; chmod 700 /closed")
            read = lambda who: box.run(["cat", "key"], cwd="/closed/open", account=who)
            assert (read("root").stdout, read("alice").returncode) == (b"key\\n", 125)
            # The worker is a fork of the init, whose memory has the commands so far.
            writing = box.files.as_account("alice").stream("/usr/bin/python3")
            next(writing)
            look = "cat /proc/$(pgrep cerco-script)/maps"
            assert by(box, "alice", "pgrep cerco-script") and by(box, "alice", look) is None
            writing.close()
            try:
                box.files.as_account("alice").read("/proc/self/mem", limit=1)
            except PermissionError:
                pass
            else:
                raise AssertionError("alice read the worker's memory")
        """,
    )


def test_an_account_can_do_everyday_work(desk):
    tool = desk.write(desk.home / "tools/bin/tool", "#!/bin/sh\necho ran\n")
    tool.chmod(0o755)
    desk.env["PATH"] += f":{tool.parent}"
    desk.write("folder/deep/file", "kept\n")
    run(
        desk,
        """
        os.umask(0o077)
        with with_alice(user="root") as box:
            as_root(box, "chown -R alice: /w")
            assert by(box, "alice", "tool > /dev/stdout; echo > /dev/stderr") == "ran"
            on_terminal = box.run("tool > $(tty)", shell=True, tty=True, account="alice")
            assert on_terminal.stdout == b"ran\\r\\n"
            box.files.as_account("alice").rename("folder", "moved")
            box.files.write("moved/deep/file", "by root")
            assert by(box, "alice", "stat -c %U moved moved/deep moved/*/* | uniq") == "alice"
            as_root(box, "touch shared; chmod 666 shared")
            box.files.as_account("alice").write("shared", "by alice")
            assert by(box, "alice", "stat -c %U shared; cat shared") == "root\\nby alice"
        """,
    )


@pytest.mark.lengthy
def test_a_patch_and_a_fork_have_what_other_accounts_made(desk):
    desk.write("old/file", "old\n")
    run(
        desk,
        """
        with with_alice() as box:
            as_root(box, "chmod 777 /w; mv old moved")
            by(box, "alice", '''
                umask 077; mkdir own; echo hers > own/file; ln -s file own/link; mkfifo own/pipe
                echo hers > /dev/shm/note
            ''')
            assert b"+hers" in box.changes().patch()
            paths = {str(each.path) for each in box.changes()}
            assert {"own/file", "own/link", "moved/file"} <= paths, paths
            listing = "find /w/own /home/alice /dev/shm/note -printf '%p %u %g %m\\\\n' | sort"
            with box.fork() as other:
                assert by(other, "root", listing) == by(box, "root", listing)
                assert "/w/own/file alice alice 600" in by(other, "root", listing)
                assert by(other, "alice", "cat own/file") == "hers"
        """,
    )
    assert not list((desk.state / "runs").iterdir())


@pytest.mark.lengthy
def test_limits_and_timeouts_reach_every_account(desk):
    run(
        desk,
        """
        with with_alice({"process": {"memory": "100M"}}) as box:
            as_root(box, "setsid sleep 601 >/dev/null 2>&1 &")
            result = box.run("setsid sleep 600 & sleep 600", shell=True, timeout=1, account="alice")
            assert result.limit_hit == "timeout"
            assert by(box, "root", "pgrep -a sleep | cut -d' ' -f3") == "601"
            greedy = "import time; kept = b'x' * (300 << 20); time.sleep(20)"
            result = box.run(["/usr/bin/python3", "-c", greedy], account="alice")
            assert result.limit_hit == "memory", result
        """,
    )


@pytest.mark.parametrize("policy", [None, {"process": {"tmp_size": "64M"}}])
def test_the_shared_folders_are_roots(desk, policy):
    code = """
        with with_alice(policy) as box:
            print(by(box, "alice", "stat -c '%u %a' /tmp /var/tmp /dev/shm | uniq"))
    """
    assert run(desk, code, policy=policy) == "0 1777\n"


def test_an_images_files_are_the_own_users(desk, need):
    layout = write_layout(desk.root / "layout", [busybox_layer(need("busybox"))])
    code = """
        with disposable(image=image, user="root", accounts=True) as box:
            print(by(box, 7, "id -u; stat -c %u /bin/busybox /tmp; touch /tmp/new"))
            assert by(box, 7, "touch /bin/new") is None and by(box, None, "touch /bin/new") == ""
    """
    assert run(desk, code, image=str(layout)).split() == ["7", "0", "0"]


def test_nothing_is_left_after_a_kill(desk):
    code = """
        box = with_alice()
        by(box, "alice", "umask 077; mkdir -p ~/a/b; touch ~/a/b/c")
        print("ready", flush=True)
        box.run(["sleep", "600"], account="alice")
    """
    process = desk.start(harness_command(desk, WITH_ALICE + textwrap.dedent(code)))
    assert process.stdout.readline() == "ready\n", process.stderr.read()
    assert list((desk.state / "runs").glob("*/written/*/home/alice"))
    process.send_signal(signal.SIGKILL)
    assert wait_until(lambda: not list((desk.state / "runs").iterdir()))


def test_a_missing_or_impossible_account_starts_nothing(desk):
    run(
        desk,
        """
        with with_alice() as box:
            for who, words in (("bob", "no account bob"), (70000, "not from 0 to 65535")):
                result = box.run(["touch", "/tmp/ran"], account=who, text=True)
                assert (result.returncode, words in result.stderr) == (125, True), result
            assert not box.files.exists("/tmp/ran")
            as_root(box, "rm /etc/passwd; mkfifo /etc/passwd")
            assert box.run(["true"], account="alice").returncode == 125
            assert box.run(["true"], account="root").returncode == 0
        """,
    )


def test_a_named_sandbox_has_accounts_too(desk):
    started = desk.cerco("start", "box", "--disposable", "--accounts")
    assert started.returncode == 0, started.stderr
    try:
        code = "print(cerco.connect('box').run(['id', '-u'], account=7, text=True).stdout)"
        assert harness(desk, code).strip() == "7"
    finally:
        desk.cerco("stop", "box")


@pytest.mark.parametrize("line", ["", "{uid}:1900000000:1000", "other:1900000000:65536", "{uid}:x"])
def test_a_user_without_subordinate_ids_is_told_how_to_get_them(desk, line):
    if desk.account.uid in (0, os.getuid()):
        pytest.skip("root needs none, and only root can take a user's away")
    desk.give_subordinate_ids(line)
    told = harness(desk, "print(refusal(lambda: disposable(accounts=True)))")
    assert told.startswith("NoAccountsError") and "usermod --add-subuids" in told
    assert not list((desk.state / "runs").iterdir())


def test_other_sandboxes_refuse_an_account(here):
    with pytest.raises(cerco.UsageError, match="disposable=True"):
        cerco.Sandbox(accounts=True)
    for options in ({}, {"disposable": True, "user": "root"}):
        with cerco.Sandbox(**options) as box:
            with pytest.raises(cerco.UsageError, match="accounts=True"):
                box.run(["touch", "ran"], account="alice")
            with pytest.raises(cerco.UsageError, match="accounts=True"):
                box.files.as_account("root").write("ran", "")
            for bad in ("", "a\nb", -1, True, 1.5):
                with pytest.raises(cerco.UsageError, match="account must be"):
                    box.run(["touch", "ran"], account=bad)
            assert not box.files.exists("ran")
