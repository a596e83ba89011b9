"""Starting and ending commands, with real processes on Linux. Nothing here is confined."""

import os
import select
import signal
import sys

import pytest

import cerco
from cerco.api.options import Options
from cerco.api.session import Session
from cerco.backends.macos import seatbelt, watching
from cerco.backends.macos.supervisor.process_set import list_processes
from cerco.core.backend import SpawnRequest
from desk import PATIENCE, wait_until
from lifelines import await_family, daemon, family, is_alive, is_family_gone
from macos import unconfined


@pytest.fixture
def d(here, monkeypatch, need):
    need("ps")
    unconfined.install(monkeypatch.setattr)
    return here


def sandbox(**policy):
    return cerco.Sandbox(cerco.Policy(**policy), backend="seatbelt")


def parent_of(pid):
    return next(each.parent for each in list_processes() if each.pid == pid)


def test_streams_statuses_and_variables_reach_their_places(d):
    d.write("a=b/tool", "#!/bin/sh\necho $1").chmod(0o755)
    with sandbox() as box:
        script = 'cat; echo "$0 $LD_CANARY" >&2; echo $TMPDIR; exit 3'
        result = box.run(["sh", "-c", script, "a 'b"], input=b"\xff\n", env={"LD_CANARY": "1"})
        given, scratch = result.stdout.splitlines()
        assert (result.returncode, given, result.stderr) == (3, b"\xff", b"a 'b 1\n")
        assert os.stat(scratch).st_mode & 0o777 == 0o700
        assert box.run(["a=b/tool", "ran"]).stdout == b"ran\n"
        assert box.run(["ls", "/proc/self/fd"]).stdout.split() == [b"0", b"1", b"2", b"3"]
        assert box.run(["echo", "x" * 100_000]).stdout == b"x" * 100_000 + b"\n"
        statuses = [box.run([name]).returncode for name in ("missing", "./README", "-i")]
        assert statuses == [127, 126, 127]
        assert box.run("kill -TERM $$", shell=True).returncode == 128 + signal.SIGTERM
        with pytest.raises(cerco.SandboxError, match="cannot start a command in"):
            box.run(["true"], cwd="missing")
    assert not os.path.exists(scratch)
    assert os.listdir(d.state / "runs") == []


def test_home_is_private_and_kept_with_settings_and_links_to_toolchains(d):
    d.write(d.home / ".gitconfig", f"[user]\nname = Dev\n[github]\ntoken = {d.canary}\n")
    d.write(d.home / ".cargo/registry/crate", "crate\n")
    with sandbox() as box:
        box.run('test "$CFFIXED_USER_HOME" = ~ && echo kept > ~/.state', shell=True, check=True)
    with sandbox() as box:
        shown = box.run("cat ~/.state ~/.cargo/registry/crate ~/.gitconfig", shell=True, text=True)
    assert shown.stdout.split() == ["kept", "crate", "[user]", "name", "=", '"Dev"']
    assert not (d.home / ".state").exists()


def test_ending_a_command_ends_its_daemons_and_spares_the_others(d):
    with sandbox() as box:
        box.run(daemon("earlier"), shell=True, check=True)
        process = box.popen(family("job"), shell=True)
        await_family(d, "job")
        assert box.run(["sleep", "60"], timeout=0.05).returncode == 124
        assert is_alive(d, "job")
        process.kill()
        assert process.wait() == 137
        assert is_family_gone(d, "job")
        assert is_alive(d, "earlier")
    assert not is_alive(d, "earlier")


@pytest.mark.slow
def test_nothing_outlives_a_killed_cerco(desk):
    process = unconfined.launcher(desk).background(f"echo $TMPDIR; {family('job')}")
    scratch = process.stdout.readline().strip()
    await_family(desk, "job")
    os.killpg(process.pid, signal.SIGKILL)
    assert wait_until(lambda: is_family_gone(desk, "job") and not os.path.exists(scratch))


@pytest.mark.slow
def test_nothing_outlives_a_killed_supervisor(d):
    with sandbox() as box:
        box.run(daemon("earlier"), shell=True, check=True)
        process = box.popen(family("job"), shell=True)
        await_family(d, "job")
        supervisor = parent_of(parent_of(process.pid))
        assert parent_of(supervisor) == os.getpid()
        os.kill(supervisor, signal.SIGKILL)
        assert process.wait() == 137
        assert is_family_gone(d, "job")
        with pytest.raises(cerco.SandboxError, match="killed"):
            box.run(["true"])
    assert not is_alive(d, "earlier")


def test_command_is_a_job_on_its_terminal_and_a_pause_is_not_its_stop(d):
    session = Session(Options(backend="seatbelt", has_terminal=True))
    try:
        instance = session.instance
        argv = [b"sh", b"-c", b"echo ready >/dev/tty; read word; exit $word"]
        command = instance.spawn(SpawnRequest(argv, {}, b"/", [None] * 3, foreground=True))
        assert select.select([instance.terminal], [], [], PATIENCE)[0]
        assert os.read(instance.terminal, 64).startswith(b"ready")
        instance.pause()
        assert [each.is_stopped for each in list_processes() if each.pid == command.pid] == [True]
        assert command.next_event().kind != "stopped"
        instance.resume()
        os.write(instance.terminal, b"\x1a")
        assert command.next_event()[:2] == ("stopped", signal.SIGTSTP)
        assert instance.usage().processes == 1
        command.send_signal(signal.SIGCONT, group=True)
        os.write(instance.terminal, b"7\n")
        assert command.next_event()[:2] == ("exited", 7)
        command.close()
        assert instance.is_empty()
    finally:
        session.close()


@pytest.mark.parametrize(
    ("limit", "value", "script"),
    [
        (
            "memory",
            "32MiB",
            f'{sys.executable} -Sc \'import os; x = b"x" * 2**26; os.system("sleep 20")\'',
        ),
        ("processes", 4, "for n in 1 2 3 4 5 6; do sleep 20 & done; wait $!"),
        ("file_size", "64KiB", "head -c 200000 /dev/zero >big"),
        ("tmp_size", "64KiB", "head -c 200000 /dev/urandom >$TMPDIR/big; sleep 20"),
    ],
)
@pytest.mark.slow
def test_limit_ends_what_passes_it(d, limit, value, script):
    with sandbox(process={limit: value}) as box:
        assert box.run("echo small >$TMPDIR/x", shell=True, check=True).limit_hit is None
        result = box.run(f"{script} </dev/null 2>/dev/null", shell=True)
    assert (result.limit_hit, result.returncode > 128) == (limit, True)


def test_request_from_inside_is_heard(d, monkeypatch):
    heard, mkfifo = [], os.mkfifo
    monkeypatch.setattr(os, "mkfifo", lambda path, mode: mkfifo(path, mode))  # without dir_fd
    with cerco.Sandbox(
        backend="seatbelt", on_request=lambda each: heard.append(each) or True
    ) as box:
        script = '"$CERCO_SHARED/cerco" request write ../other --why "to test"'
        assert box.run(script, shell=True).returncode == 0
    assert [(each.operation, each.target) for each in heard] == [("write", str(d.sibling))]


def test_profile_that_the_system_rejects_stops_the_run(d, monkeypatch):
    rejecting = ["/bin/sh", "-c", "echo 'sandbox-exec: unbound variable' >&2; exit 65"]
    monkeypatch.setattr(seatbelt.SeatbeltPlan, "command_prefix", lambda *_: rejecting)
    with pytest.raises(cerco.BackendError, match="refused the profile: sandbox-exec: unbound"):
        cerco.run(["true"], backend="seatbelt")


@pytest.mark.parametrize(
    ("mode", "why"), [("permissive", "no permissive"), ("learn", "/usr/bin/log")]
)
def test_mode_that_cannot_be_had_is_refused(d, mode, why):
    with pytest.raises(cerco.CercoError, match=why):
        cerco.run(["touch", "ran"], backend="seatbelt", mode=mode)
    assert not (d.ws / "ran").exists()


def test_result_waits_for_the_denials_that_the_log_has_yet_to_deliver(d, monkeypatch):
    """A script stands in for the log, so this shows the waiting and nothing about macOS."""
    log = f"""\
        import glob, json, os, sys, time
        tag, told = sys.argv[1], set()
        while True:
            paths = glob.glob({f"{d.state}/runs/*/shared/sentinel-*"!r})
            for path in glob.glob({f"{d.sibling}/new"!r}) + paths:
                if path not in told:
                    told.add(path)
                    message = f"Sandbox: mkdir(1) deny(1) file-write-create {{path}}\\n{{tag}}"
                    print(json.dumps({{"eventMessage": message}}), flush=True)
            time.sleep(0.01)
    """
    script = d.write(d.root / "log.py", log)
    monkeypatch.setattr(watching, "stream_of", lambda tag: [sys.executable, str(script), tag])
    monkeypatch.setattr(watching, "_CATCH_UP_SECONDS", PATIENCE)
    result = cerco.run(["mkdir", "../other/new"], backend="seatbelt", mode="learn")
    assert [(each.operation, each.suggestion) for each in result.denials] == [
        ("create", "--write ~/code/other")
    ]
