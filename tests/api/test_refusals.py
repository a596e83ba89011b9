"""With no flag, a refusal is explained, and ordinary work is left in peace."""

import json
import re
import socket
import sys

import pytest

import cerco
from desk import unobserved, wait_until
from servers import Greeter, serving


def reported(desk, script, *flags, **options):
    """The denials, as operations and targets relative to the home folder."""
    run = desk.python if "import " in script else desk.sh
    desk.result = run(script, *flags, "--report", "report.json", **options)
    found = json.loads((desk.ws / "report.json").read_text())["denials"]
    return {(each["operation"], each["target"].removeprefix(f"{desk.home}/")) for each in found}


def test_every_refused_write_is_explained_even_if_the_command_hides_it(any_desk):
    d = any_desk
    d.write(d.sibling / "old")
    script = """
        exec 2> /dev/null
        ln -s ../other away; ln -s ../other/notes.txt note
        echo x >> note; echo x > away/linked; mkdir ../other/folder; rm -f ../other/old
        cd ../other && echo x > entered
        true
    """
    names = ("linked", "folder", "entered")
    assert reported(d, script, "--read", "../other") == {
        ("write", "code/other/notes.txt"),
        ("delete", "code/other/old"),
        *(("create", f"code/other/{name}") for name in names),
    }
    assert "blocked creating ~/code/other/folder by mkdir" in d.result.stderr
    assert "To allow it: --write ~/code/other" in d.result.stderr
    assert reported(d, script, "--write", "../other") == set()
    assert (d.sibling / "entered").exists()


def test_write_to_a_hidden_folder_is_explained(any_desk):
    script = "echo x > ../other/new; mkdir ../other/folder; echo x > ../absent/new; true"
    expected = {("create", "code/other/new"), ("create", "code/other/folder")}
    assert reported(any_desk, script) == expected


def test_making_a_hidden_folder_that_the_host_has_asks_for_a_write(bubblewrap_desk):
    d, script = bubblewrap_desk, "mkdir -p ../other/a/b"
    assert reported(d, script) == {("write", "code/other")}
    assert "To allow it: --write ~/code/other" in d.result.stderr
    assert (reported(d, script, "--write", "../other"), d.result.returncode) == (set(), 0)


def test_background_job_that_ends_does_not_fail_a_cd(box, need):
    """dash's handler of SIGCHLD does not restart calls, so `cd` must not wait for Cerco."""
    script = "for round in $(seq 100); do /bin/true & cd . || exit; done"
    result = box.run([need("dash"), "-c", script])
    assert (result.returncode, result.stderr) == (0, b"")


def test_refusal_amid_many_writes_is_not_missed(box, here):
    """By then another process screens the calls."""
    code = """if True:
        import contextlib, os
        for round in range(3):
            os.mkdir(f"many{round}")
            for number in range(1500):
                open(f"many{round}/{number}", "w").close()
            os.chdir(f"many{round}")
            with contextlib.suppress(OSError):
                open(f"../../other/new{round}", "w")
            os.chdir("..")
    """
    result = box.run(["/usr/bin/python3", "-c", code], check=True)
    assert [each.target for each in result.denials] == [f"{here.sibling}/new{n}" for n in range(3)]
    assert len(list(here.ws.glob("many*/*"))) == 4500


def test_folder_that_becomes_a_link_is_judged_anew(box, here):
    script = "mkdir d; : > d/a; rm -r d; ln -s ../other d; echo x > d/b"
    result = box.run(script, shell=True)
    assert [each.target for each in result.denials] == [f"{here.sibling}/b"]


def test_hidden_path_that_made_a_command_fail_is_explained(any_desk):
    d = any_desk
    d.write(d.home / ".ssh/key"), d.write(d.sibling / "a b.txt")
    assert reported(d, "cat ~/.ssh/key") == {("read", ".ssh/key")}
    assert "blocked reading ~/.ssh/key (credentials" in d.result.stderr
    assert reported(d, "import os; open('../other/a b.txt')") == {("read", "code/other/a b.txt")}
    writing = "import os; open('../other/notes.txt', 'a')"
    assert reported(d, writing) == {("write", "code/other/notes.txt")}
    assert reported(d, "cat ../other/notes.txt", "--read", "../other") == set()


def test_library_finds_a_hidden_path_from_the_commands_own_folder(box, here):
    (here.ws / "sub").mkdir()
    [denial] = box.run(["cat", "../../other/notes.txt"], cwd="sub").denials
    assert (denial.target, denial.rule) == (f"{here.sibling}/notes.txt", "default")


def test_hidden_path_is_found_after_the_command_has_entered_a_folder(box, here):
    result = box.run("mkdir -p a/b; cd a/b; cat ../../../other/notes.txt", shell=True)
    assert [each.target for each in result.denials] == [f"{here.sibling}/notes.txt"]


def test_named_sandbox_explains_too(desk):
    assert desk.cerco("start", "dev").returncode == 0
    try:
        result = desk.cerco("exec", "dev", "--", "cat", "../other/notes.txt")
    finally:
        desk.cerco("stop", "dev")
    assert "cerco: blocked reading ~/code/other/notes.txt" in result.stderr


@pytest.mark.parametrize(
    "script",
    [
        "echo 'Permission denied' >&2",
        "echo 'cat: README: Permission denied' >&2",
        "echo 'touch: cannot touch /usr/x: Read-only file system' >&2",
        "cat ../other/absent ~/.ssh/absent /no/such/file",
    ],
)
def test_words_alone_are_no_refusal(box, script):
    result = box.run(f"{script}; exit 1", shell=True)
    assert (bool(result.stderr), result.denials) == (True, [])


def test_ordinary_work_draws_no_remark(any_desk, need):
    d = any_desk
    d.make_repository()
    d.write(d.sibling / "library.py", "")
    d.write(d.home / ".cache/tool/deep/old"), d.write(d.home / ".tool/state/old")
    d.write("a.c", "int main(void) { return 0; }")
    script = f"""
        set -e
        PYTHONPATH=../other /usr/bin/python3 -c 'import library, socket; socket.getaddrinfo("localhost", 80)'
        git commit -q --allow-empty -m x; git status --short > /dev/null; {need("gcc")} a.c
        for folder in "$XDG_CACHE_HOME/tool/deep" ~/.tool/state; do
            /usr/bin/python3 -c 'import pathlib, sys; pathlib.Path(sys.argv[1]).mkdir(parents=True)' "$folder"
        done
        echo x > "$(mktemp)"; bash -c 'type -a ls; id' > /dev/null
    """  # noqa: E501
    result = d.sh(script, "--read", "../other")
    assert (result.returncode, result.stderr) == (0, "")


def test_connection_that_no_proxy_sees_is_explained(any_desk):
    d = any_desk
    with serving(Greeter) as server, socket.create_server(str(d.sibling / "s"), family=1):
        code = f"""
            import socket
            for family, address in ((2, ("127.0.0.1", {server.port})), (1, "../other/s")):
                try:
                    socket.socket(family).connect(address)
                except OSError:
                    print("refused")
        """
        found = reported(d, code)
    assert (d.result.stdout, server.seen) == ("refused\n" * 2, [])
    assert found == {("connect", f"127.0.0.1:{server.port}"), ("connect", "code/other/s")}


def test_own_server_may_have_a_port_that_the_host_uses(bubblewrap_desk):
    with serving(Greeter) as server:
        code = f"""
            import socket
            address = ("127.0.0.1", {server.port})
            assert socket.socket().connect_ex(address)
            with socket.create_server(address):
                socket.create_connection(address)
        """
        assert bubblewrap_desk.python(code).returncode == 0


def test_package_manager_fails_at_once_and_is_pointed_to_its_registry(here, backend, need):
    command = [need("npm"), "view", "--registry", "https://registry.example.test", "a-package"]
    result = cerco.run(command, backend=backend, text=True, timeout=60)
    assert "E403" in result.stderr
    [denial] = [each for each in result.denials if each.target == "registry.example.test:443"]
    assert denial.suggestion.startswith("--registry npm")


@pytest.mark.lengthy
def test_pip_gives_up_after_one_retry(desk):
    pytest.importorskip("pip")
    pip = f"{sys.executable} -m pip --disable-pip-version-check"
    script = f"{pip} download --index-url https://index.example.test/simple a-package"
    said = desk.sh(script, "--read", sys.prefix).stderr
    assert re.search(r"index.example.test:443 by \S+, 2 times .* --registry pip", said), said


@pytest.mark.lengthy
def test_refusal_is_in_the_log_while_the_command_runs(desk):
    process = desk.background("echo x > ../other/new; read go")
    assert wait_until(lambda: "other/new" in desk.cerco("log", "--event", "denial").stdout)
    process.communicate("go\n", 30)


def test_sandbox_that_can_get_no_listener_is_as_closed_and_says_what_it_watched(desk, backend):
    desk.backend = backend
    code = """
        import socket
        try:
            socket.socket()
        except PermissionError:
            print("no socket")
        open("made", "w")
    """
    reported(desk, code, **unobserved())
    assert desk.result.stdout == ("no socket\n" if backend == "landlock" else "")
    assert (desk.ws / "made").exists()
    assert "write" not in json.loads((desk.ws / "report.json").read_text())["observed"]
