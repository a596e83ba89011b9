"""An approved file reaches a sandbox that is running, and takes no protection away."""

import shutil
import subprocess

import pytest

import cerco
from desk import wait_until


@pytest.fixture
def answers():
    return ["sandbox"]


@pytest.fixture
def start(here, answers):
    def start(*policy, **options):
        return cerco.Sandbox(
            *policy, backend="bubblewrap", on_request=lambda _: answers[-1], **options
        )

    return start


class Shell:
    """One process that lives through the grants, in the folder where it was told to stand."""

    def __init__(self, box):
        pipe = subprocess.PIPE
        self.process = box.popen(["sh"], stdin=pipe, stdout=pipe, text=True)

    def can(self, script):
        self.process.stdin.write(f"{{ {script}; }} >/dev/null 2>&1; echo $?\n")
        self.process.stdin.flush()
        return self.process.stdout.readline() == "0\n"

    def ask(self, operation, path):
        assert self.can(f"cerco request {operation} {path} --why test --wait 20s")


@pytest.mark.lengthy
def test_running_shell_keeps_its_tmp_and_its_server(start, here):
    serve = "/usr/bin/python3 -m http.server -b 127.0.0.1 -d /tmp 8123"
    fetch = "curl -sf --noproxy '*' --retry 20 --retry-connrefused http://127.0.0.1:8123/kept"
    with start() as box:
        shell = Shell(box)
        assert shell.can(f"echo x > /tmp/kept; {serve} & {fetch}")
        assert not shell.can("touch ../other/new")
        shell.ask("write", here.sibling)
        assert shell.can(f"{fetch} > ../other/new")
    assert (here.sibling / "new").read_text() == "x\n"


@pytest.mark.lengthy
@pytest.mark.parametrize("read", [[], ["/"], ["~"]])
def test_grant_above_the_workspace_keeps_what_is_hidden_and_protected(start, here, read):
    here.make_repository()
    here.write(".env"), here.write(here.sibling / ".env")
    with start(cerco.Policy(files={"deny": [".env", "../other/.env"], "read": read})) as box:
        inside, above = Shell(box), Shell(box)
        assert above.can("cd ..")
        inside.ask("write", here.ws.parent)
        assert inside.can("touch ../new here")
        for shell, project in ((inside, "."), (above, "project"), (above, here.ws)):
            assert not shell.can(f"grep canary {project}/.env")
            assert not shell.can(f"grep canary {project}/../other/.env")
            assert not shell.can(f"touch {project}/.git/hooks/pre-commit")
        assert not inside.can(f"mv {here.ws} {here.ws}.moved")
    assert (here.ws.parent / "new").exists() and (here.ws / "here").exists()


@pytest.mark.lengthy
def test_grant_for_once_is_taken_back_and_uncovers_nothing(start, here, answers):
    here.write(here.sibling / ".env")
    answers.append("once")
    with start(cerco.Policy(extends=["strict"], files={"deny": ["../other/.env"]})) as box:
        shell = Shell(box)
        shell.ask("write", here.sibling)
        assert shell.can("cd ../other && touch first")
        assert box.run(["touch", "../other/second"]).returncode == 0
        assert box.run(["touch", "../other/third"]).returncode != 0
        assert box.run(["cat", "../other/notes.txt"]).returncode != 0
        assert not shell.can("grep canary .env")
        shell.ask("read", here.sibling)
        assert box.run(["cat", "../other/notes.txt"]).stdout == b"keep\n"


@pytest.mark.parametrize("is_there_at_start", [True, False])
def test_protected_path_opens_while_a_process_runs_and_closes_again(
    start, here, answers, is_there_at_start
):
    answers.append("once")
    (here.ws / "docs").mkdir()
    if is_there_at_start:
        here.write("docs/plan", "old")
    with start(cerco.Policy(files={"read": ["docs"]})) as box:
        here.write("docs/plan", "old")
        shell = Shell(box)
        assert not shell.can("echo new > docs/plan")
        shell.ask("write", here.ws / "docs/plan")
        assert box.run("echo new > docs/plan", shell=True).returncode == 0
        assert box.run("echo newer > docs/plan", shell=True).returncode != 0
    assert (here.ws / "docs/plan").read_text() == "new\n"


def test_folder_that_was_granted_for_reading_can_be_granted_for_writing(start, here):
    with start(cerco.Policy(extends=["strict"])) as box:
        shell = Shell(box)
        shell.ask("read", here.sibling)
        assert shell.can("cat ../other/notes.txt && ! touch ../other/new")
        shell.ask("write", here.sibling)
        assert shell.can("touch ../other/new")


def test_granted_hooks_can_be_written_and_are_not_put_back(start, here):
    here.make_repository()
    with start() as box:
        shell = Shell(box)
        shell.ask("write", here.ws / ".git/hooks")
        assert shell.can("echo true > .git/hooks/pre-commit")
    assert (here.ws / ".git/hooks/pre-commit").exists()


def test_learn_mode_stops_reporting_what_was_granted(start, here):
    with start(mode="learn") as box:
        assert box.run(["touch", "../other/notes.txt"]).denials
        Shell(box).ask("write", here.sibling)
        result = box.run(["touch", "../other/notes.txt"])
        assert (result.returncode, result.denials) == (0, [])


@pytest.mark.slow
def test_thousands_of_glob_matches_are_all_hidden(bubblewrap_desk):
    desk = bubblewrap_desk
    for number in range(5000):
        desk.write(f"{number % 50}/{number}/.env")
    result = desk.sh("find . -name .env | wc -l; cat */*/.env 2>/dev/null", "--deny", "**/.env")
    assert result.stdout == "5000\n"


def test_where_the_init_gets_no_capability_the_host_mounts_for_it(bubblewrap_desk, need):
    """Ubuntu's AppArmor profile for bubblewrap has that effect."""
    desk = bubblewrap_desk
    real = desk.env.get("CERCO_BWRAP") or need("bwrap")
    swap = (
        'for word; do shift; [ "$word" = --cap-add ] && word=--cap-drop; set -- "$@" "$word"; done'
    )
    desk.write(wrapper := desk.root / "bwrap", f'#!/bin/sh\n{swap}\nexec {real} "$@"').chmod(0o755)
    desk.env["CERCO_BWRAP"] = str(wrapper)
    result = desk.sh("touch new ~/.state && ! cat ../other/notes.txt && ! touch /sys/usr/new")
    assert (result.returncode, (desk.ws / "new").exists()) == (0, True), result.stderr


def test_inits_own_program_cannot_be_changed_through_proc(bubblewrap_desk):
    desk = bubblewrap_desk
    desk.env["CERCO_LANDLOCK_ABI"] = "0"  # which would not even let it start
    code = "import os; print(os.statvfs('/proc/self/exe').f_flag & os.ST_RDONLY)"
    assert desk.cerco("run", "--", "/proc/self/exe", "-c", code).stdout == "1\n"


@pytest.mark.parametrize("is_back", [True, False])
def test_grant_above_a_granted_file_that_the_host_has_replaced(start, here, is_back):
    file = here.write(here.home / "Documents/w.txt")
    with start(cerco.Policy(files={"write": [str(file)]})) as box:
        shell = Shell(box)
        file.unlink()
        if is_back:
            file.write_text("")
        shell.ask("read", file.parent)
        assert shell.can(f"echo x >> {file}") == is_back
    assert not is_back or file.read_text() == "x\n"


def test_grant_of_a_missing_path_says_that_it_does_not_apply(start, here):
    with start() as box:
        asked = f"cerco request write {here.sibling}/new --why test --wait 20s"
        result = box.run(asked, shell=True, text=True)
        assert result.returncode and "Ask for its folder" in result.stdout + result.stderr
        private = box.run("cerco request write ~/report --why test", shell=True, text=True)
        assert "the person will not see" in private.stdout + private.stderr


def test_write_under_a_grant_of_a_missing_path_is_reported_as_blocked(start, here):
    with start(cerco.Policy(files={"write": [f"{here.sibling}/new"], "read": ["../other"]})) as box:
        result = box.run(["touch", "../other/new"])
    assert (result.returncode, [each.blocked for each in result.denials]) == (1, [True])


@pytest.mark.lengthy
@pytest.mark.parametrize("name", ["Documents/w.txt", "w.txt", "out/w.txt"])
def test_other_grants_can_change_once_the_host_has_removed_a_granted_path(start, here, name):
    file = here.write(here.home / name)
    granted = file.parent if name == "out/w.txt" else file
    with start(cerco.Policy(files={"write": [str(granted)]})) as box:
        shell = Shell(box)
        granted.rename(here.root / "away")
        for other in (here.sibling, here.write(here.home / "Music/a")):
            shell.ask("read", other)
            assert not shell.can(f"echo lost >> {file}")
        assert shell.can("cat ../other/notes.txt")
        here.write(file, "")
        assert wait_until(lambda: shell.can(f"echo back >> {file}") and file.read_text())


def test_store_that_the_host_has_deleted_still_takes_entries_after_a_grant(start, here):
    store = here.write(here.home / ".m2/repository/a.jar").parent
    with start() as box:
        shell = Shell(box)
        shutil.rmtree(store)
        shell.ask("read", here.sibling)
        assert shell.can(f"echo x > {store}/own.jar")
        here.write(store / "b.jar")
        assert wait_until(lambda: shell.can(f"cat {store}/b.jar {store}/own.jar"))


@pytest.mark.lengthy
@pytest.mark.parametrize("name", ["data/file", "data/out/file", "apps/tool/bin/tool"])
def test_what_was_missing_during_a_grant_comes_back(start, here, monkeypatch, name):
    def make():
        here.write(file := here.home / name, "#!/bin/sh\n").chmod(0o755)
        return file

    file = make()
    monkeypatch.setenv("PATH", f"{here.home}/apps/tool/bin:/usr/bin:/bin")
    (here.home / "data/out").mkdir(parents=True, exist_ok=True)
    use = f"echo >> {file}" if "out" in name else f"{file}"
    with start(cerco.Policy(files={"read": ["~/data"], "write": ["~/data/out"]})) as box:
        shell = Shell(box)
        assert shell.can(use)
        shutil.rmtree(file.parent)
        shell.ask("read", here.sibling)
        make()
        assert wait_until(lambda: shell.can(use))


def test_folder_that_was_granted_after_a_file_in_it_can_be_replaced(start, here):
    file = here.write(here.home / "Documents/notes/todo")
    with start() as box:
        shell = Shell(box)
        shell.ask("write", file), shell.ask("write", file.parent)
        file.parent.rename(here.root / "old")
        here.write(file, "")
        assert wait_until(lambda: shell.can(f"echo x > {file}") and file.read_text())
        shell.ask("read", here.home / "Documents")
        assert shell.can(f"echo y > {file}")
    assert file.read_text() == "y\n"


def test_grant_for_once_ends_though_its_folder_went_and_came_back(start, here, answers):
    file = here.write(here.home / "data/file")
    with start() as box:
        shell = Shell(box)
        answers.append("once")
        shell.ask("read", file.parent)
        shutil.rmtree(file.parent)
        answers.append("sandbox")
        shell.ask("read", here.sibling)
        here.write(file)
        assert wait_until(lambda: shell.can(f"cat {file}"))
        assert [box.run(["cat", file]).returncode for _ in range(2)] == [0, 1]


def test_file_that_was_granted_once_stays_refused_when_the_host_saves_it(start, here, answers):
    file = here.write(here.home / "Documents/diary")
    answers.append("once")
    with start() as box:
        Shell(box).ask("write", file)
        assert [box.run(["cat", file]).returncode for _ in range(2)] == [0, 1]
        here.write(file.with_name("draft")).rename(file)
        assert box.run(["cat", file]).returncode == 1


@pytest.mark.lengthy
@pytest.mark.parametrize("name", [".m2", "data"])
def test_grant_applies_after_the_host_has_moved_a_folder_and_left_a_link(start, here, name):
    file = here.write(here.home / name / "repository/file")
    with start(cerco.Policy(files={"read": ["~/data"] if name == "data" else []})) as box:
        shell = Shell(box)
        (here.home / name).rename(here.home / "moved"), (here.home / name).symlink_to("moved")
        shell.ask("read", here.sibling)
        assert shell.can(f"cat ../other/notes.txt {file}")
