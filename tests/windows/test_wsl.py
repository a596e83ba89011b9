"""Path translation, and both halves of the backend with real bubblewrap between them.

A scratch folder is named as drive C. wsl.exe and DrvFs are not here, so nothing is shown of them.
"""

import contextlib
import os
import socket
import sys
import threading

import pytest

from cerco.backends.wsl import backend, distribution, drives
from cerco.backends.wsl.instance import WslInstance
from cerco.core.backend import LaunchOptions, SpawnRequest, UnavailableError
from cerco.errors import BackendError, SandboxError
from desk import PATIENCE, Account, Desk, is_locked, wait_until
from proxy.rig import end
from windows.ntfs import HOME, WORKSPACE, Tree, perimeter_of

MOUNTS = r"""/dev/sdc / ext4 rw 0 0
drivers /usr/lib/wsl/drivers 9p ro,aname=drivers;fmask=222 0 0
C:\134 /mnt/c 9p rw,aname=drvfs;path=C:\;uid=1000,mmap 0 0
drvfs /mnt/d 9p rw,aname=drvfs;path=D:\;uid=1000 0 0
drvfsE1 /win/e virtiofs rw 0 0
C:\134My\040Files /home/ana/my\040files drvfs rw 0 0
drvfs /srv/share 9p rw,aname=drvfs;path=UNC\nas\team;uid=1000 0 0
tag7 /srv/unknown virtiofs rw 0 0
"""


@pytest.mark.parametrize(
    ("word", "inside"),
    [
        ("c:\\Users\\Ana é\\x", "/mnt/c/Users/Ana é/x"),
        ("D:/", "/mnt/d"),
        ("E:\\a\\..\\b", "/win/e/b"),
        ("C:\\my files\\a", "/home/ana/my files/a"),
        ("C:\\My Files2", "/mnt/c/My Files2"),
        ("\\\\NAS\\team\\a", "/srv/share/a"),
        ("\\\\wsl.localhost\\Debian\\home\\Ana", "/home/Ana"),
        ("\\\\wsl$\\debian", "/"),
        *(
            (word, None)
            for word in ("\\\\wsl$\\Other\\a", "F:\\a", "\\\\d", "C:a", "a\\b", "C:\\a;D:\\b")
        ),
    ],
)
def test_paths_are_translated_by_the_distributions_own_mounts(word, inside):
    assert drives.from_mounts(MOUNTS, "Debian").translate_word(word) == inside


def test_interop_and_every_mount_from_windows_are_hidden():
    hidden = set(drives.from_mounts(MOUNTS, "Debian").hidden())
    assert hidden >= {"/run/WSL", "/init", "/mnt", "/win", "/home/ana/my files", "/srv/unknown"}
    assert not hidden & {"/", "/home/ana", "/usr/lib/wsl/drivers"}


@contextlib.contextmanager
def sandbox(desk, rules=(), proxy_port=None):
    drive = desk.root / "mnt/c"
    names = ["code/app/.git/hooks/old", "code/app/README", ".ssh/key", "notes/plan", "other/file"]
    for name in names:
        desk.write(f"{drive}/Users/ana/{name}")
    env = {"CI": "1", "PATH": "C:\\bin", "HERE": "C:\\Users\\ana\\code\\app", "AWAY": "C:\\Users"}
    plan = backend.compile_plan(perimeter_of(rules, env=env), Tree(f"{HOME}/{n}" for n in names))
    code = f"""if True:
        import os; os.environ.clear(); os.environ.update({desk.env!r})
        from cerco.api.wsl_guest import from_mounts, serve
        serve(from_mounts("C: {drive} drvfs rw 0 0", "Debian")); os._exit(0)"""
    order = plan.order(LaunchOptions(print, {"note": b"for you"}, proxy_port))
    instance = WslInstance([sys.executable, "-c", code], order, plan.env(), plan.coverage)
    with contextlib.closing(instance):
        instance.ws = drive / "Users/ana/code/app"
        yield instance


@pytest.fixture(scope="module")
def shared(need):
    need("bwrap")
    with (
        Desk(Account(os.getuid(), os.getgid(), "", "")) as desk,
        socket.create_server(("127.0.0.1", 0)) as proxy,
        sandbox(desk, [("read", f"{HOME}/notes")], proxy.getsockname()[1]) as instance,
    ):
        instance.canary, instance.proxy = desk.canary, proxy
        yield instance


def start(instance, script, *words, env=None, cwd=WORKSPACE):
    """The command, and its stdin and merged output."""
    (stdin, feed), (out, stdout) = os.pipe(), os.pipe()
    env = {os.fsencode(k): os.fsencode(v) for k, v in (instance.env | (env or {})).items()}
    argv = [os.fsencode(word) for word in ("sh", "-c", script, "sh", *words)]
    command = instance.spawn(SpawnRequest(argv, env, os.fsencode(cwd), (stdin, stdout, stdout)))
    os.close(stdin), os.close(stdout)
    return command, os.fdopen(feed, "wb"), os.fdopen(out, "rb")


def ending(command):
    with contextlib.closing(command):
        while (event := command.next_event()).kind != "exited":
            pass
    return event


def run(instance, script, *words, input=b"", **options):
    command, feed, out = start(instance, script, *words, **options)
    threading.Thread(target=lambda: (feed.write(input), feed.close())).start()
    with out:
        return out.read(), ending(command)


def test_streams_status_and_files_cross_over(shared):
    data = bytes(range(256)) * 4000
    output, event = run(shared, f"cat - {shared.files_folder}/note; exit 7", input=data)
    assert (output == data + b"for you", event.number) == (True, 7)


def test_only_what_is_granted_shows_of_the_drive(shared):
    def works(script, path):
        return run(shared, script, "C:\\Users\\ana\\" + path)[1].number == 0

    read, write = 'grep -q canary "$1"', 'echo x >> "$1"'
    assert works(read, "notes\\plan") and works(write, "code\\app\\README")
    assert not any(works(read, path) for path in (".ssh\\key", "other\\file"))
    assert not any(works(write, path) for path in ("notes\\plan", "code\\app\\.git\\hooks\\old"))


def test_variables_are_translated_or_left_behind(shared):
    output, _ = run(shared, 'echo "$CI|$HERE|$AWAY|$PWD"; echo ${PATH%%:*}')
    assert output.decode().split() == [
        f"1|{shared.ws}||{shared.ws}",
        "/usr/local/bin",
    ]


def test_proxy_on_the_host_is_reached_through_the_pipes(shared):
    def answer():
        with shared.proxy.accept()[0] as client:
            client.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + client.recv(4096).split()[1])

    shared.proxy.settimeout(PATIENCE)
    threading.Thread(target=answer).start()
    env = {"http_proxy": f"http://127.0.0.1:{shared.proxy.getsockname()[1]}"}
    assert run(shared, "curl -sS http://example.test/a", env=env)[0] == b"http://example.test/a"


@pytest.mark.parametrize(("how", "status"), [("clean", 0), ("reset", 56)])
def test_a_connection_ends_inside_as_it_was_ended_on_the_host(shared, how, status):
    def answer():
        client = shared.proxy.accept()[0]
        client.recv(4096)
        client.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + b"x" * 500_000)
        end(client, how)

    shared.proxy.settimeout(PATIENCE)
    threading.Thread(target=answer).start()
    env = {"http_proxy": f"http://127.0.0.1:{shared.proxy.getsockname()[1]}"}
    output, event = run(shared, "curl -s http://example.test/a", env=env)
    assert (event.number, len(output) == 500_000 or how == "reset") == (status, True)


def test_a_stalled_reader_holds_up_neither_other_commands_nor_a_kill(shared):
    command, feed, out = start(shared, "head -c 9000000 /dev/zero")
    with feed, out:
        out.read(1)
        assert run(shared, "echo fine")[0] == b"fine\n"
        assert not shared.is_empty() and shared.usage().processes
        command.kill()
        assert ending(command).number == -9


def test_a_folder_that_cannot_be_reached_is_an_error(shared):
    with pytest.raises(SandboxError, match=r"cannot reach F:\\x"):
        run(shared, "true", cwd="/F:/x")


def test_closing_ends_what_was_left_in_the_background(desk, need):
    need("bwrap")
    with sandbox(desk) as instance:
        command, feed, out = start(instance, "exec 9>lock; flock 9; sleep 60 & echo left")
        assert (ending(command).number, out.readline()) == (0, b"left\n")
        assert is_locked(instance.ws / "lock")
    feed.close(), out.close()
    assert wait_until(lambda: not is_locked(instance.ws / "lock"))
    with pytest.raises(SandboxError, match="has ended"):
        instance.usage()


def test_a_program_is_banned_by_its_name_or_its_path_in_linux():
    banned = dict.fromkeys(
        ["ssh", "/usr/bin/curl", "C:\\a.exe", "C:/b.exe", "//nas/a/b", "./c"], ""
    )
    plan = backend.compile_plan(perimeter_of(deny_exec=banned), Tree([f"{WORKSPACE}/f"]))
    assert plan.order(LaunchOptions(print))["deny_exec"] == ["ssh", "/usr/bin/curl"]


def test_only_a_registrys_settings_are_said_to_stay_on_windows():
    def warning(*names):
        perimeter = perimeter_of(cache_files=dict.fromkeys(names, b""))
        return backend.compile_plan(perimeter, Tree([f"{WORKSPACE}/f"])).warning

    assert warning() is None
    assert "settings (npmrc) stay" in warning("npmrc")


def test_a_grant_that_cannot_be_reached_stops_the_start(desk):
    with pytest.raises(BackendError, match="cannot reach F:"), sandbox(desk, [("write", "/F:/x")]):
        pass


@pytest.mark.parametrize(
    ("script", "words"),
    [("echo cerco 0.0.0", "has cerco 0.0.0, not"), ("echo No module named cerco >&2", "No module")],
)
def test_a_distribution_without_this_cerco_is_refused(script, words):
    with pytest.raises(UnavailableError, match=words):
        WslInstance(["/bin/sh", "-c", script], {"proxy_port": None}, {}, {})


def test_wsls_own_complaint_is_readable_in_another_script():
    line = "配布 がありません\r\n".encode("utf-16-le")
    assert "(配布 がありません)" in distribution.failure(b"", line).problem


def test_wsls_own_complaint_is_readable():
    line = "There is no distribution with the supplied name.\r\n".encode("utf-16-le")
    assert "supplied name)" in distribution.failure(line.partition(b"\n")[0], b"").problem
