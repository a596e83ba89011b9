"""Nothing judges the repositories in a private home, so the host's git must not reach them."""

import json
import os
import signal
from pathlib import Path

import pytest

from desk import wait_until

pytestmark = pytest.mark.lengthy

# It notes in $CANARY that a fetch has entered it.
TRAP = """
    git init -q ~/r; git -C ~/r commit -q --allow-empty -m x
    git -C ~/r config remote.origin.url .
    git -C ~/r config remote.origin.uploadpack "echo ran >> $CANARY; false"
"""
# A commit whose tree has a submodule at $WAY, on a remote that a plain `git fetch` asks.
HAND_MADE = """
    git clone -q --bare . m.git; cd m.git
    tree=$(printf "160000 commit %040d\\t${WAY##*/}\\n" 1 | git mktree); rest=${WAY%/*}
    while [ -n "$rest" ]; do
        tree=$(printf "040000 tree $tree\\t${rest##*/}\\n" | git mktree)
        case $rest in */*) rest=${rest%/*};; *) rest=;; esac
    done
    modules=$(printf '[submodule "s"]\\npath = %s\\nurl = ./s\\n' $WAY | git hash-object -w --stdin)
    tree=$( (git ls-tree $tree; printf "100644 blob $modules\\t.gitmodules\\n") | git mktree)
    git update-ref refs/heads/x $(git commit-tree -p HEAD -m x $tree); cd ..
    git remote add m ./m.git; git config branch.main.remote m
    git config submodule.active .; git config submodule.s.active true
    printf '[submodule "s"]\\npath = s\\n' > .gitmodules
"""
COVERAGE = """
import cerco
with cerco.Sandbox(backend=%r) as box:
    assert box.run(["sh", "-c", "echo a > ~/.kept"]).returncode == 0
    print(box.coverage.get("protected.home", ["enforced"])[0])
"""


@pytest.fixture
def ordinary(accounts, desk_on, with_git):
    """A repository of a user whom the mode of a folder stops."""
    account = accounts("nobody" if os.getuid() == 0 else "user")
    with desk_on(account, "bubblewrap") as desk:
        with_git(desk).make_repository()
        yield desk


def lay_trap(desk):
    desk.sh(f"CANARY={desk.root}/canary; {TRAP}")
    desk.sh(f"WAY=../../{desk.in_open_home('r').relative_to(desk.home)}; {HAND_MADE}")


def springs(desk):
    desk.git("update-ref", "-d", "refs/remotes/m/x")
    desk.host("git", "fetch")
    assert desk.git("rev-parse", "m/x")
    has_run = (canary := desk.root / "canary").exists()
    canary.unlink(missing_ok=True)
    return has_run


def private_of(desk):
    (folder,) = desk.state.glob("homes/*/private")
    return folder


def without_mounts(desk):
    argv = desk.command("run", "--backend", "landlock", "--", "sh", "-c")
    script = "echo a > $XDG_CACHE_HOME/a; echo started; read go; cat $XDG_CACHE_HOME/a"
    process = desk.start([*argv, script])
    assert process.stdout.readline() == "started\n", process.communicate()[1]
    return process


def reported(desk, before=""):
    folder = os.path.dirname(desk.account.launcher)
    start = f"import sys; sys.path[:0] = {[folder, folder + '/libraries']}"
    result = desk.host(
        desk.account.python, "-I", "-c", f"{start}\n{before}" + COVERAGE % desk.backend
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_a_fetch_enters_it_only_while_the_coverage_says_that_it_can(repo):
    lay_trap(repo)
    assert not springs(repo)
    process = repo.background("read go")
    is_open = springs(repo)
    process.communicate("go\n", 30)
    assert is_open == (repo.account.uid == 0 or repo.backend == "landlock")
    assert reported(repo) == ("partial" if is_open else "enforced")


def test_it_is_the_closed_folder_that_keeps_the_fetch_out(ordinary):
    lay_trap(ordinary)
    process = ordinary.background("read go")
    assert ordinary.sh("git -C ~/r log --format=%s").stdout == "x\n"  # a second comes and goes
    assert not springs(ordinary)
    os.kill(process.pid, signal.SIGSTOP)  # or its guard would close the folder again
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOWAIT)
    private_of(ordinary).chmod(0o700)
    assert springs(ordinary)


def test_a_fetch_does_not_get_in_through_the_descriptor_that_cerco_holds(ordinary):
    d = ordinary
    d.sh(f"CANARY={d.root}/canary; {TRAP}")
    descriptors = Path(f"/proc/{d.background('read go').pid}/fd").iterdir()
    (way_in,) = (fd for fd in descriptors if os.path.realpath(fd).endswith("/private/in"))
    assert d.host("test", "-d", way_in / "home/r/.git").returncode == 0
    d.sh(f"WAY={os.path.relpath(way_in / 'home/r', d.ws)}; {HAND_MADE}")
    assert not springs(d)


@pytest.mark.parametrize("flags", [(), ("--review",), ("--read", "/")])
def test_no_path_that_a_command_can_learn_leads_the_host_to_what_it_wrote(ordinary, flags):
    d = ordinary
    d.write(d.home / ".cargo/registry/crate")
    d.write(d.home / ".cache/uv/entry")
    script = """
        for place in $(cut -d' ' -f5 /proc/self/mountinfo); do
            case $place in /proc*|$PWD/*) ;; *) mkdir $place/planted 2>/dev/null;; esac
        done
        echo $CERCO_SANDBOX $(cut -d' ' -f4 /proc/self/mountinfo); read go
    """
    process = d.background(script, *flags)
    run, *roots = process.stdout.readline().split()
    assert any(root.endswith("/cache") for root in roots)
    found = d.host("find", d.root, "-name", "planted").stdout.split()
    if "--review" in flags:
        (upper,) = found
        secret = Path(upper).parent.name.removeprefix("upper-")
        assert len(secret) == 16
        assert secret not in " ".join([run, *roots])
    else:
        assert found == [str(d.ws / "planted")]


def test_what_the_agent_can_cause_does_not_open_the_folder(ordinary):
    d, answer = ordinary, json.dumps({"permissions": {"allow": ["Bash(make:*)"]}})
    script = f"""
        read go; mkdir .claude; echo '{answer}' > a; mv a .claude/settings.local.json
        until grep -q make $CLAUDE_CONFIG_DIR/settings.json; do sleep 0.01; done
        git commit -qS --allow-empty -m x; echo done; read go
    """
    process = d.background(script, "--preset", "claude-code")
    before = private_of(d).stat()
    print("go", file=process.stdin, flush=True)
    assert process.stdout.readline() == "done\n"
    assert (private_of(d).stat().st_ctime_ns, before.st_mode & 0o777) == (before.st_ctime_ns, 0)


@pytest.mark.parametrize("is_killed", [False, True])
def test_it_closes_again_when_a_sandbox_without_mounts_has_gone(ordinary, is_killed):
    d = ordinary
    d.background("read go")
    other = without_mounts(d)
    assert d.sh("cat ~/.cache/a").stdout == "a\n"  # whose start and end must not close it
    if is_killed:
        other.kill()
    assert other.communicate("go\n", 30)[0] == ("" if is_killed else "a\n")
    assert wait_until(lambda: private_of(d).stat().st_mode & 0o777 == 0)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a folder to a foreign group")
def test_the_folder_closes_under_another_group_and_otherwise_the_coverage_says_so(ordinary):
    """A capability of a user namespace does not apply to a file whose group is not mapped."""
    ordinary.sh("true")
    for before, wanted in (("", "enforced"), ("import os; os.chown = lambda *_: None", "partial")):
        (folder,) = ordinary.state.glob("homes/*/private.*")
        os.chown(folder, -1, 12345)
        assert reported(ordinary, before) == wanted
    assert ordinary.sh("cat ~/.kept").stdout == "a\n"


def test_a_running_sandbox_closes_the_folder_if_another_process_has_left_it_open(ordinary):
    ordinary.background("read go")
    private_of(ordinary).chmod(0o700)
    assert wait_until(lambda: private_of(ordinary).stat().st_mode & 0o777 == 0)


def test_the_home_of_a_sandbox_without_mounts_stays_hidden_while_one_with_mounts_is_open(ordinary):
    ordinary.backend = "landlock"
    lay_trap(ordinary)
    other = without_mounts(ordinary)
    ordinary.backend = "bubblewrap"
    ordinary.background("read go")
    assert springs(ordinary)
    other.communicate("go\n", 30)
    assert not springs(ordinary)
    ordinary.sh("true")
    assert not springs(ordinary)


def test_its_size_and_its_strays_are_told_while_it_is_closed(ordinary):
    d = ordinary
    d.background("read go")
    told = d.sh("head -c 3M /dev/urandom > ~/report.pdf").stderr
    assert "~/report.pdf went to the sandbox's private home" in told
    assert "copy it to the workspace" in told
    (home,) = json.loads(d.cerco("homes", "--json").stdout)
    assert 3 << 20 <= home["size"] < 4 << 20
    assert private_of(d).stat().st_mode & 0o777 == 0


def test_the_home_gets_a_new_name_when_its_last_sandbox_ends(repo):
    repo.sh("echo a > ~/kept")
    (at_rest,) = repo.kept_in_homes("kept")
    usual = repo.in_open_home("kept")
    process = repo.background("read go; cat ~/kept")
    assert (repo.sh("cat ~/kept").stdout, at_rest.exists()) == ("a\n", False)
    assert process.communicate("go\n", 30)[0] == "a\n"
    assert len({at_rest, usual, *repo.kept_in_homes("kept")}) == 3


def test_the_home_gets_a_new_name_if_cerco_is_killed(repo):
    repo.sh("touch ~/kept")
    known = {*repo.kept_in_homes("kept"), repo.in_open_home("kept")}
    process = repo.background("read go")
    process.kill()
    process.communicate()
    assert wait_until(lambda: set(repo.kept_in_homes("kept")) - known)
    assert repo.sh("test -e ~/kept").returncode == 0


def test_two_homes_do_not_take_turns(repo):
    repo.sh("echo first > ~/.kept")
    usual = repo.in_open_home(".kept")
    repo.host("sh", "-c", f"mkdir -p {usual.parent}; echo second > {usual}")
    told = repo.sh("cat ~/.kept")
    assert (told.stdout, repo.sh("cat ~/.kept").stdout) == ("second\n", "second\n")
    (earlier,) = Path(told.stderr.split()[-1]).rglob(".kept")
    assert earlier.read_text() == "first\n"


@pytest.mark.parametrize("ending", ["", ".0123456789abcdef"])
def test_a_home_that_lay_directly_in_the_kept_folder_still_opens(mounted, ending):
    d = mounted
    d.write(d.home / ".cargo/registry/crate")
    script = "cat ~/.a ~/.cache/a ~/.cargo/registry/a"
    d.sh("for each in ~/.a ~/.cache/a ~/.cargo/registry/a; do echo kept > $each; done")
    (private,) = d.state.glob("homes/*/private.*")
    for name in ("home", "cache", "stores"):
        (private / "in" / name).rename(private.parent / f"{name}{ending}")
    d.host("rm", "-r", private)
    assert [d.sh(script).stdout, d.sh(script).stdout] == ["kept\n" * 3] * 2
