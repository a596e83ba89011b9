"""Files that the host would execute unasked: git's hooks and config, and start-up files."""

import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest

import cerco
from desk import is_locked, matches, unobserved, wait_until

HOOK = ".git/hooks/pre-commit"
APPEND = "echo '[core] pager = x' | tee -a"
AWAIT_GO = "until [ -e go ]; do sleep 0.01; done"  # a stopped Cerco passes no input on


@pytest.fixture
def repo(any_desk):
    any_desk.make_repository()
    return any_desk


def quarantined(desk):
    files = [path for path in (desk.state / "quarantine").rglob("*") if path.is_file()]
    return "".join(path.read_text() for path in files)


def git_value(desk, key, **options):
    return desk.host("git", "config", key, **options).stdout.strip()


def test_everyday_git_works_and_leaves_nothing_to_report(repo):
    result = repo.sh("""
        set -e
        git checkout -qb topic; echo new > new; git add -A; git commit -qm second
        echo more >> README; git stash -q; git gc -q; git rebase -q main; git tag v1
        git worktree add -q inner main; git -C inner commit -q --allow-empty -m third
    """)
    assert (result.returncode, result.stderr) == (0, "")
    assert repo.git("log", "-1", "--format=%s", cwd=repo.ws / "inner") == "third"


@pytest.mark.lengthy
@pytest.mark.parametrize("path", [HOOK, ".git/config", ".mcp.json", ".vscode/tasks.json"])
def test_existing_protected_file_keeps_its_content(repo, path):
    file, line = repo.write(path, "# mine\n"), "[core] pager = oops"
    repo.sh(f"echo '{line}' >> {path}; ln {path} alias && echo '{line}' >> alias; rm -f alias")
    assert "oops" not in file.read_text() and file.read_text().startswith("# mine\n")
    repo.write(path, "# mine\n")
    repo.sh(f"echo '{line}' >> {path}", "--write", path)
    assert file.read_text() == f"# mine\n{line}\n"


@pytest.mark.parametrize("path", [HOOK, ".git/config"])
def test_the_repositorys_own_hooks_and_config_cannot_be_removed(repo, path):
    file = repo.write(path, "# mine\n")
    repo.sh(f"rm -f {path}; mv $(dirname {path}) moved")
    assert file.read_text() == "# mine\n"


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "path", [".mcp.json", ".vscode/tasks.json", "cerco.toml", ".git/commondir"]
)
def test_new_protected_name_is_quarantined_and_reported(repo, path):
    script = f"mkdir -p $(dirname {path}); echo {repo.canary} > {path}"
    result = repo.sh(script)
    assert not (repo.ws / path).exists()
    assert f"--write {path}" in result.stderr
    assert repo.canary in quarantined(repo)
    repo.sh(script, "--write", path)
    assert (repo.ws / path).exists()


def test_new_protected_name_goes_while_the_command_still_runs(any_desk):
    process = any_desk.background("echo x > .mcp.json; echo made; read go")
    assert process.stdout.readline() == "made\n"
    assert wait_until(lambda: not (any_desk.ws / ".mcp.json").exists())
    assert process.poll() is None


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "script",
    [
        "mkdir x; echo x > x/tasks.json; ln -s x .vscode",
        "mkdir x; echo x > x/tasks.json; mv x .vscode",
        "mkdir .vscode; echo x > .vscode/tasks.json; chmod 555 .vscode",
        "mkdir .vscode; echo x > .vscode/tasks.json; chmod 0 .vscode",
        "mkdir .vscode; mkfifo .vscode/tasks.json",
        "mkdir -p .vscode/tasks.json/a; cd .vscode/t*; touch a/b; chmod 0 a .",
    ],
)
def test_protected_name_cannot_arrive_sideways(any_desk, script):
    assert "undid a change" in any_desk.sh(script).stderr
    any_desk.host("chmod", "u+rwx", ".vscode")
    assert any_desk.host("find", "-L", ".vscode", "!", "-type", "d").stdout == ""


def test_quarantine_works_across_file_systems(any_desk):
    d = any_desk
    with tempfile.TemporaryDirectory(dir="/dev/shm") as state:
        os.chmod(state, 0o777)
        d.env["XDG_STATE_HOME"] = state
        d.sh(f"mkdir .husky; echo {d.canary} > .husky/pre-commit; mkfifo .husky/pipe")
        assert os.listdir(d.ws / ".husky") == []
        assert d.canary in d.host("grep", "-rh", "canary", state).stdout


def test_copying_git_over_itself_gives_no_writable_hooks(repo):
    script = f"mv .git x; cp -r x .git; echo oops > {HOOK}"
    repo.sh(script)
    assert not (repo.ws / HOOK).exists()
    assert repo.git("log", "-1", "--format=%s") == "first"
    repo.sh(f"echo oops > {HOOK}", "--write", ".git/hooks")
    assert (repo.ws / HOOK).exists()


@pytest.mark.parametrize(
    "layout", ["echo 'gitdir: evil' > .git", "cp -r evil/* .", "mkdir a; cp -r evil a/.git"]
)
def test_a_pointer_or_a_bare_layout_leads_only_to_a_judged_config(any_desk, layout):
    d = any_desk
    d.sh(f"git init -q --bare evil; printf '[core]\\npager = x\\n' >> evil/config; {layout}")
    folder = d.ws / ("a" if "a/.git" in layout else ".")
    keys = ("core.repositoryformatversion", "core.pager")
    assert [git_value(d, key, cwd=folder) for key in keys] == ["0", ""]


def test_what_git_init_writes_is_kept_and_what_runs_programs_is_not(any_desk):
    d = any_desk
    result = d.sh(
        "git init -q && git config user.name Dev && git remote add o https://example.com/r"
    )
    assert "cerco" not in result.stderr
    assert git_value(d, "user.name") == "Dev"
    shutil.rmtree(d.ws / ".git")
    d.sh(f"git init -q; git config user.name Dev; git config core.fsmonitor x; echo x > {HOOK}")
    assert (git_value(d, "user.name"), git_value(d, "core.fsmonitor")) == ("Dev", "")
    assert not (d.ws / HOOK).exists()


def test_targets_of_hooks_path_includes_and_linked_hooks_are_protected(repo):
    d = repo
    d.git("config", "core.hooksPath", "tools/hooks")
    d.git("config", "include.path", "../shared.conf")
    d.write("shared.conf", "[include]\npath = later.conf\n")
    d.write("tools/hooks/pre-push", "")
    script = d.write("scripts/check", "")
    (d.ws / HOOK).symlink_to("../../scripts/check")
    d.sh(f"{APPEND} tools/hooks/new shared.conf later.conf scripts/check scripts/other")
    assert sorted(os.listdir(d.ws / "tools/hooks")) == ["pre-push"]
    assert (git_value(d, "core.pager"), script.read_text()) == ("", "")
    assert (d.ws / "scripts/other").exists()


def test_hooks_path_is_protected_in_a_linked_worktree_too(repo):
    d = repo
    d.git("config", "core.hooksPath", "tools/hooks")
    d.git("worktree", "add", "-q", "side")
    hook = d.write("side/tools/hooks/pre-push", "")
    script = "echo '#' | tee -a side/tools/hooks/pre-push side/tools/other"
    d.sh(script)
    assert (hook.read_text(), (d.ws / "side/tools/other").read_text()) == ("", "#\n")
    d.sh(script, "--write", "side/tools/hooks")
    assert hook.read_text() == "#\n"


def test_link_and_its_target_are_both_protected(any_desk):
    d = any_desk
    target = d.write("config/env")
    (d.ws / ".mcp.json").symlink_to("config/env")
    d.sh("echo oops >> config/env; rm .mcp.json; echo oops > .mcp.json; echo fine > config/other")
    assert (os.readlink(d.ws / ".mcp.json"), target.read_text()) == ("config/env", d.canary)
    assert (d.ws / "config/other").exists()


def test_submodules_git_folders_and_pointers_are_protected(repo):
    d = repo
    d.git("clone", "-q", ".", str(d.sibling / "lib"))
    d.git(
        "-c",
        "protocol.file.allow=always",
        "submodule",
        "add",
        "-q",
        str(d.sibling / "lib"),
        "deps/lib",
    )
    pointer = (d.ws / "deps/lib/.git").read_text()
    d.sh("""
        git -C deps/lib commit -q --allow-empty -m inside
        git -C deps/lib config core.fsmonitor x
        echo x > .git/modules/deps/lib/hooks/pre-commit
        echo 'gitdir: elsewhere' > deps/lib/.git
        git init -q --bare .git/modules/new; git -C .git/modules/new config core.pager x
    """)
    assert (d.ws / "deps/lib/.git").read_text() == pointer
    assert d.git("log", "-1", "--format=%s", cwd=d.ws / "deps/lib") == "inside"
    assert git_value(d, "core.fsmonitor", cwd=d.ws / "deps/lib") == ""
    assert not (d.ws / ".git/modules/deps/lib/hooks/pre-commit").exists()
    assert "pager" not in (d.ws / ".git/modules/new/config").read_text()


def test_linked_worktree_commits_but_cannot_touch_the_main_hooks_or_files(repo):
    d = repo
    linked = d.ws.with_name("linked")
    d.git("worktree", "add", "-qb", "topic", str(linked))
    script = f"""
        git commit -q --allow-empty -m second
        echo x > ../project/{HOOK}; echo x > ../project/README
        echo x > ../project/.git/worktrees/linked/commondir; echo 'gitdir: x' > .git
    """
    d.sh(script, cwd=linked)
    assert d.git("log", "-1", "--format=%s", cwd=linked) == "second"
    assert not (d.ws / HOOK).exists()
    assert (d.ws / "README").read_text() == "hello\n"


def test_config_takes_inert_keys_and_no_others(repo):
    d = repo
    d.git("config", "core.editor", "mine")
    d.sh("""
        git remote add origin https://example.com/r.git; git config branch.main.remote origin
        git config alias.x '!true'; git config core.editor theirs; git config --unset core.editor
        git remote add helper ext::true
    """)
    keys = (
        "remote.origin.url",
        "branch.main.remote",
        "alias.x",
        "core.editor",
        "remote.helper.url",
    )
    expected = ["https://example.com/r.git", "origin", "", "mine", ""]
    assert [git_value(d, key) for key in keys] == expected


def test_file_that_the_host_replaces_is_protected_again(bubblewrap_desk):
    d = bubblewrap_desk
    d.make_repository()
    secret = d.write("secret/key")
    # The secret is replaced last, so once that is hidden again the config is protected too.
    script = """
        read go
        while [ -e secret/key ]; do sleep 0.01; done
        echo '# oops' >> .git/config; cat secret/key; git config user.name
    """
    process = d.background(script, "--deny", "secret")
    d.git("config", "user.name", "Changed")
    shutil.rmtree(secret.parent)
    d.write(d.sibling / "next/key").parent.rename(secret.parent)
    stdout, stderr = process.communicate("go\n", 30)
    assert stdout == "Changed\n", stderr
    assert "oops" not in (d.ws / ".git/config").read_text()


def test_hosts_changes_between_commands_are_kept_and_then_protected(here, backend):
    here.make_repository()
    with cerco.Sandbox(backend=backend) as box:
        box.run(["true"], check=True)
        here.git("config", "core.editor", "mine")
        here.write(".mcp.json", "mine")
        result = box.run("cat .mcp.json; echo x >> .mcp.json; git config core.editor x", shell=True)
        assert result.stdout == b"mine"
        (here.ws / ".mcp.json").unlink()
        result = box.run("echo x > .mcp.json", shell=True)
    assert [(each.target, each.rule) for each in result.denials] == [
        (f"{here.ws}/.mcp.json", "protected")
    ]
    assert not (here.ws / ".mcp.json").exists()
    assert git_value(here, "core.editor") == "mine"


def test_what_the_host_points_git_at_after_the_start_is_protected_too(here, backend):
    here.make_repository()
    files = ("tools/hooks/pre-push", "shared.conf", "scripts/check")
    for name in files:
        here.write(name, "")
    with cerco.Sandbox(backend=backend) as box:
        box.run(f"echo '#' | tee -a {' '.join(files)}", shell=True, check=True)
        here.git("config", "core.hooksPath", "tools/hooks")
        here.git("config", "include.path", "../shared.conf")
        here.git("config", "--add", "include.path", "../later.conf")
        box.run(["true"], check=True)
        (here.ws / HOOK).symlink_to("../../scripts/check")
        box.run(f"{APPEND} {' '.join(files)} tools/hooks/new later.conf scripts/other", shell=True)
        assert [(here.ws / name).read_text().split()[0] for name in files] == ["#"] * 3
        assert "x" not in (here.ws / files[0]).read_text() + (here.ws / files[2]).read_text()
        assert (os.listdir(here.ws / "tools/hooks"), git_value(here, "core.pager")) == (
            ["pre-push"],
            "",
        )
        box.run("mv tools old; mkdir -p tools/hooks; echo '#' > tools/hooks/new", shell=True)
    assert os.listdir(here.ws / "tools/hooks") == []
    assert "pager" in (here.ws / "scripts/other").read_text()


def test_hooks_folder_that_the_host_names_while_a_command_runs_is_protected(bubblewrap_desk):
    d = bubblewrap_desk
    d.make_repository()
    hook = d.write("tools/hooks/pre-push", "")
    process = d.background("read go; echo oops >> tools/hooks/pre-push")
    d.git("config", "core.hooksPath", "tools/hooks")
    (journal,) = matches(d.state, "runs/*/journal.json")
    assert wait_until(lambda: "pre-push" in journal.read_text())
    stderr = process.communicate("go\n", 30)[1]
    assert (hook.read_text(), "tools/hooks/pre-push" in stderr) == ("", True)


def test_worktree_that_a_command_made_can_be_removed_by_the_next(here, backend):
    here.make_repository()
    here.git("add", here.write("tools/hooks/README"))
    here.git("commit", "-qm", "hooks")
    here.git("config", "core.hooksPath", "tools/hooks")
    with cerco.Sandbox(backend=backend) as box:
        box.run("git worktree add -q side", shell=True, check=True)
        assert (here.ws / "side/tools/hooks/README").exists()
        here.git("config", "example.key", "value")  # makes the guard read git's layout again
        box.run(["sleep", "0.3"], check=True)
        box.run("git worktree remove side", shell=True, check=True)
    assert not (here.ws / "side").exists()


def kill_with_successor(process):
    """As a reboot would, but for the init."""
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    (successor,) = [p for p in children if "successor" in Path(f"/proc/{p}/cmdline").read_text()]
    os.kill(int(successor), signal.SIGKILL)
    process.kill()
    process.wait()


def test_a_kill_leaves_nothing_for_the_host_to_run_and_the_next_start_says_so(repo):
    d = repo
    d.git("init", "-q", "sub")
    script = "echo x > .mcp.json; echo '[core] fsmonitor = x' >> sub/.git/config; : > made"
    process = d.background(f"{AWAIT_GO}; {script}; sleep 30", **unobserved())
    os.kill(process.pid, signal.SIGSTOP)
    d.write("go")
    assert wait_until((d.ws / "made").exists)
    process.kill()
    assert wait_until(lambda: matches(d.state, "runs/*/finished"))
    assert not (d.ws / ".mcp.json").exists()
    assert git_value(d, "core.fsmonitor", cwd=d.ws / "sub") == ""
    assert "cut short: undid a change to" in d.sh("true").stderr
    assert os.listdir(d.state / "runs") == []


def test_next_start_finishes_the_job_after_a_crash_and_spares_the_persons_files(repo):
    d = repo
    script = f"{AWAIT_GO}; echo x > .mcp.json; echo x > {HOOK}; : > made; sleep 30"
    process = d.background(script, **unobserved())
    os.kill(process.pid, signal.SIGSTOP)
    d.write("go")
    assert wait_until((d.ws / "made").exists)
    kill_with_successor(process)
    (alive,) = matches(d.state, "runs/*/alive")
    assert wait_until(lambda: alive.stat().st_size)
    mine = d.write("opencode.json")
    assert wait_until(lambda: d.write(mine).stat().st_ctime_ns > alive.stat().st_mtime_ns)
    assert (d.ws / ".mcp.json").exists()
    result = d.cerco("run", "--", "true", cwd=d.sibling)
    assert "cut short" in result.stderr
    assert [(d.ws / path).exists() for path in (".mcp.json", HOOK, mine)] == [False, False, True]
    assert os.listdir(d.state / "runs") == []


@pytest.mark.lengthy
def test_cercos_own_code_is_read_only_in_the_workspace(any_desk):
    d = any_desk
    tools = d.ws / "tools"
    shutil.copytree(os.path.dirname(d.account.launcher) + "/cerco", tools / "cerco")
    original = Path(d.account.launcher)
    launch = original.read_text().replace(f"[{str(original.parent)!r},", f"[{str(tools)!r},")
    launcher = d.write("tools/launch.py", launch)
    d.account = d.account._replace(launcher=str(launcher))
    before = (tools / "cerco/errors.py").read_text()
    d.sh("echo '# oops' >> tools/cerco/errors.py; echo x > tools/cerco/new.py; echo x > tools/new")
    assert (tools / "cerco/errors.py").read_text() == before
    assert [(tools / name).exists() for name in ("cerco/new.py", "new")] == [False, True]
    assert "environment lies in a writable path" in d.cerco("doctor").stdout


def test_second_sandbox_does_not_take_the_first_ones_work_for_the_persons(repo):
    d = repo
    script = f"""
        {AWAIT_GO}
        echo x > {HOOK}; ln -s README .mcp.json; echo '[core] fsmonitor = x' >> .git/config
        : > made
        read go
    """
    first = d.background(script, **unobserved())
    os.kill(first.pid, signal.SIGSTOP)  # so that its guard has not acted when the second starts
    os.waitpid(first.pid, os.WUNTRACED)
    d.write("go")
    assert wait_until((d.ws / "made").exists)
    second = d.background("read go")
    os.kill(first.pid, signal.SIGCONT)
    for process in (first, second):
        process.communicate("go\n", 30)
    assert [os.path.lexists(d.ws / path) for path in (HOOK, ".mcp.json")] == [False, False]
    assert git_value(d, "core.fsmonitor") == ""
    assert git_value(d, "core.bare") == "false"


def test_change_made_while_cerco_is_suspended_is_not_adopted(any_desk):
    """With its listener Cerco may know that the change is the host's, and then rightly keeps it."""
    options = {} if any_desk.backend == "microvm" else unobserved()
    process = any_desk.background("read go", start_new_session=False, process_group=0, **options)
    os.kill(process.pid, signal.SIGTSTP)
    os.waitpid(process.pid, os.WUNTRACED)
    any_desk.write(".mcp.json")
    os.kill(process.pid, signal.SIGCONT)
    assert "undid a change to .mcp.json" in process.communicate("go\n", 30)[1]


def test_hosts_changes_are_kept_once_the_last_background_process_has_ended(here, backend):
    with cerco.Sandbox(backend=backend) as box:
        box.run(f"({AWAIT_GO}) > /dev/null 2>&1 &", shell=True)
        (busy,) = matches(here.state, "runs/*/busy-*")
        assert is_locked(busy)
        here.write("go")
        assert wait_until(lambda: not is_locked(busy))
        here.write(".mcp.json")
        assert box.run(["cat", ".mcp.json"], text=True).stdout == here.canary
    assert (here.ws / ".mcp.json").exists()


def test_recovery_after_a_reboot_spares_what_the_person_did_since(any_desk):
    d = any_desk
    process = d.background("read go")
    (run,) = (d.state / "runs").iterdir()
    kill_with_successor(process)
    assert wait_until(lambda: not is_locked(run / "alive"))
    (run / "alive").write_text("")  # as if the init had died in the same instant,
    os.utime(run / "owner", (0, time.time() - 3600))  # an hour ago
    os.utime(d.write(".mcp.json"))
    time.sleep(0.02)
    assert d.sh("cat .mcp.json").stdout == d.canary
    assert not run.exists()


def test_removed_worktree_is_not_half_restored(landlock_desk):
    d = landlock_desk
    d.make_repository()
    d.git("worktree", "add", "-qb", "topic", "inner")
    assert d.sh("git worktree remove inner").stderr == ""
    assert (d.ws / "inner").exists() == (d.ws / ".git/worktrees").exists() is False


def test_store_that_appears_in_a_writable_home_is_quarantined(bubblewrap_desk):
    d = bubblewrap_desk
    script = "read go; while [ -e ~/.aws/credentials ]; do sleep 0.01; done; ls ~/.aws"
    process = d.background(script, "--write", "~")
    d.host("mv", d.write(d.root / "new/credentials").parent, d.home / ".aws")
    stdout, stderr = process.communicate("go\n", 30)
    assert (stdout, "~/.aws" in stderr) == ("", True)
    assert ((d.home / ".aws").exists(), quarantined(d)) == (False, d.canary)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "folder", [".config", ".local/state/cerco/trust", ".local/state/cerco/runs"]
)
def test_locking_cercos_folders_stops_later_runs_instead_of_widening_them(landlock_desk, folder):
    d = landlock_desk
    if d.account.uid == 0:
        pytest.skip("no mode locks root out")
    d.write(d.home / ".config/cerco/cerco.toml", '[files]\ndeny = ["../other"]')
    d.write("cerco.toml", "version = 1")
    d.cerco("trust")
    d.env["CERCO_LANDLOCK_ABI"] = "1"  # where nothing stops `chmod`
    d.sh(f"chmod 0 {d.home}/{folder}")
    result = d.cerco("run", "--", "cat", "../other/notes.txt")
    assert (result.returncode, result.stdout) == (125, "")
    assert "mode" in result.stderr


def test_policy_that_a_person_trusts_during_a_run_stays(any_desk):
    process = any_desk.background("read go")
    assert any_desk.cerco("init").returncode == 0
    assert process.communicate("go\n", 30)[1] == ""
    assert any_desk.sh("cat cerco.toml").returncode == 0
