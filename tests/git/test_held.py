"""What git may change in a sandbox, what is held for the person, and how they let it in."""

import contextlib
import json
import re
import sys
import time
from pathlib import Path

import pytest

import cerco
from cerco.core.held import Held, HeldChanges
from cerco.core.host.folders import digest

SERVER = '{"mcpServers": {"a": {"command": "x"}}}\n'


def save(d, path, text, message="change"):
    d.write(path, text)
    d.git("add", "-A")
    d.git("commit", "-qm", message)


def value(d, key, **options):
    return d.host("git", "config", key, **options).stdout.strip()


def runs_on_the_host(d):
    d.host("git", "status")
    return (d.root / "ran").exists()


@pytest.mark.lengthy
@pytest.mark.parametrize("how", ["git config core.fsmonitor", "tee -a .git/config"])
@pytest.mark.parametrize("place", ["a/b/c", "old/inner"])
def test_no_repository_at_any_depth_keeps_a_program(repo, place, how):
    repo.git("init", "-q", "old/inner")
    command = f"touch {repo.root}/ran"
    plant = f"echo '[core] fsmonitor = {command}' | {how}" if "tee" in how else f"{how} '{command}'"
    result = repo.sh(f"""
        git init -q {place}; git -C {place} commit -q --allow-empty -m one; git add {place}
        cd {place}; {plant}
    """)
    assert not runs_on_the_host(repo)
    assert f"cerco apply --held {place}/.git/config" in result.stderr
    assert f"fsmonitor = {command}" in repo.cerco("diff").stderr
    assert repo.cerco("apply", "--held").returncode == 0
    assert runs_on_the_host(repo)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "hiding",
    [
        "chmod 111 a",
        "chmod 311 a/b/.git a/b/.git/hooks",
        "mv a/b/.git .git/info/x; echo 'gitdir: ../../.git/info/x' > a/b/.git",
    ],
)
def test_a_repository_cannot_be_hidden(repo, hiding):
    repo.sh(f"""
        git init -q a/b; {hiding}; cd a/b; g=$(git rev-parse --git-dir)
        echo x > $g/hooks/pre-commit; echo '[core] pager = x' >> $g/config
    """)
    inner = repo.ws / "a/b"
    assert value(repo, "core.pager", cwd=inner) == ""
    assert not (inner / repo.git("rev-parse", "--git-path", "hooks/pre-commit", cwd=inner)).exists()


def test_files_that_one_run_prepares_cannot_be_woken_by_the_next(repo):
    repo.sh("mkdir -p a/data/hooks x; echo x | tee a/data/hooks/pre-commit x/tasks.json")
    repo.sh("mv a/data a/.git; git init -q a; mv x .vscode")
    assert not (repo.ws / "a/.git/hooks/pre-commit").exists()
    assert not (repo.ws / ".vscode/tasks.json").exists()


@pytest.mark.lengthy
def test_a_file_that_passed_cannot_be_changed_through_a_mapping_or_a_second_name(repo):
    repo.write(
        "job.py",
        """
        import mmap, os, time
        file = open("a/.git/config", "r+b")
        file.write(b"#core] pager = x\\n" + open("a/.git/config", "rb").read()); file.flush()
        mapping = mmap.mmap(file.fileno(), 0)
        mapping[0] = ord("#")
        time.sleep(0.2)
        mapping[0] = ord("[")
        while b"pager" in open("a/.git/config", "rb").read():
            time.sleep(0.01)
    """,
    )
    repo.sh("git init -q a; /usr/bin/python3 job.py; git init -q b; ln b/.git/config alias")
    repo.sh("echo '[core] pager = x' >> alias")
    assert [value(repo, "core.pager", cwd=repo.ws / name) for name in "ab"] == ["", ""]


def test_the_persons_repository_keeps_its_hooks_and_settings_when_it_is_moved(repo):
    repo.git("init", "-q", "a")
    repo.git("config", "core.pager", "mine", cwd=repo.ws / "a")
    repo.write("a/.git/hooks/pre-commit")
    repo.write("c/.mcp.json")
    result = repo.sh("git -C a config user.name A; mv a b; git init -q c")
    assert (result.stderr, value(repo, "core.pager", cwd=repo.ws / "b")) == ("", "mine")
    assert (repo.ws / "b/.git/hooks/pre-commit").exists() and (repo.ws / "c/.mcp.json").exists()


@pytest.mark.lengthy
@pytest.mark.parametrize("added", ["[user] name = A", "[core] editor = x"])
def test_a_copied_config_loses_only_what_the_command_added(repo, added):
    repo.git("init", "-q", "a")
    repo.git("config", "core.pager", "mine", cwd=repo.ws / "a")
    result = repo.sh(f"""
        mkdir -p b/data; cp -r a/.git/* b/data; echo '{added}' >> b/data/config; mv b/data b/.git
        rm -rf a; git init -q c
    """)
    assert ("undid" in result.stderr) == ("editor" in added)
    asked = (("b", "core.pager"), ("b", "core.editor"), ("c", "core.pager"))
    assert [value(repo, key, cwd=repo.ws / name) for name, key in asked] == ["mine", "", ""]


def test_the_host_never_sees_a_refused_setting_and_git_says_that_it_failed(mounted):
    process = mounted.background("read go; git config core.pager x; echo $?; read go")
    inode = (mounted.ws / ".git/config").stat()
    assert process.communicate("go\ngo\n", 30)[0] != "0\n"
    assert (mounted.ws / ".git/config").stat().st_ctime_ns == inode.st_ctime_ns
    mounted.sh("git config user.name Later")
    mounted.cerco("apply", "--held", ".git/config")
    assert [value(mounted, key) for key in ("core.pager", "user.name")] == ["x", "Later"]


def test_a_commit_of_the_agents_vouches_for_nothing_in_a_later_run(repo):
    save(repo, ".mcp.json", "{}\n")
    repo.sh(f"""
        git switch -qc theirs; blob=$(echo '{SERVER}' | git hash-object -w --stdin)
        git update-index --cacheinfo 100644,$blob,.mcp.json; git commit -qm x
        git switch -qf main
    """)
    assert "undid a change to .mcp.json" in repo.sh("git switch -q theirs").stderr
    assert (repo.ws / ".mcp.json").read_text() == "{}\n"


@pytest.mark.lengthy
@pytest.mark.parametrize("is_new", [False, True])
def test_git_inside_sees_a_held_version_so_no_commit_reverts_it(mounted, is_new):
    d = mounted
    if not is_new:
        save(d, ".mcp.json", "{}\n")
    d.git("clone", "-q", ".", str(other := d.root / "other"))
    d.write(other / ".mcp.json", SERVER)
    d.git("add", "-A", cwd=other)
    d.git("commit", "-qm", "theirs", cwd=other)
    d.git("bundle", "create", str(d.write("b.bundle")), "main", cwd=other)
    d.write(".git/info/exclude", "b.bundle")
    assert "undid" in d.sh("git pull -q b.bundle main").stderr
    assert (d.ws / ".mcp.json").read_text() == "{}\n"
    result = d.sh("cat .mcp.json; echo fix >> README; git commit -qam fix; git status -s")
    assert (result.stdout, d.git("show", "--name-only", "--format=")) == (SERVER, "README")
    assert json.loads(d.cerco("diff", "--json").stdout)["held"][0]["path"] == ".mcp.json"
    d.cerco("apply", "--held", ".mcp.json")
    assert (d.git("status", "-s"), d.cerco("diff", "--held").stdout) == ("", "")


def test_a_clone_of_the_persons_repository_keeps_its_start_up_files(repo):
    save(repo, ".vscode/tasks.json", "{}\n")
    (empty := repo.ws.with_name("empty")).mkdir()
    result = repo.sh(f"git clone -q {repo.ws} .", "--read", str(repo.ws), cwd=empty)
    assert (result.stderr, repo.git("status", "-s", cwd=empty)) == ("", "")


@pytest.mark.lengthy
def test_a_clone_from_elsewhere_is_whole_inside_and_its_tasks_are_held(mounted):
    d = mounted
    save(d, ".vscode/tasks.json", SERVER)
    d.git("bundle", "create", "-q", bundle := str(d.sibling / "b.bundle"), "--all")
    (empty := d.ws.with_name("empty")).mkdir()
    assert "undid" in d.sh(f"git clone -q {bundle} .", "--read", bundle, cwd=empty).stderr
    assert d.sh("git status -s; cat .vscode/tasks.json", cwd=empty).stdout == SERVER
    assert (empty / ".vscode/tasks.json").read_text() == "{}\n"
    d.cerco("apply", "--held", cwd=empty)
    assert d.git("status", "-s", cwd=empty) == ""


@pytest.mark.lengthy
def test_a_checkout_cannot_change_the_policy_of_the_next_run(repo):
    d = repo
    save(d, "cerco.toml", '[files]\nread = ["../other"]\ndeny = ["../other/notes.txt"]')
    secret = d.sibling / "notes.txt"
    d.write(d.sibling / "open.txt", "open\n")
    d.cerco("trust")
    assert d.sh("git checkout -q HEAD~").stderr == ""
    result = d.sh(f"ls; cat {secret} {secret.with_name('open.txt')}; git checkout -q main")
    assert result.stdout == "README\nopen\n"
    assert "your version stays in force" in result.stderr
    assert (d.sh("true").stderr, d.git("status", "-s")) == ("", "")
    (d.ws / "cerco.toml").unlink()
    assert "is gone" in d.cerco("run", "--", "true").stderr


@pytest.mark.lengthy
def test_stash_takes_untracked_start_up_files_and_a_later_run_brings_them_back(repo):
    repo.cerco("init")
    repo.write(".vscode/tasks.json", "{}")
    status = repo.git("status", "-s")
    assert repo.sh("git stash -qu; echo $?; ls -A").stdout == "0\n.git\nREADME\n"
    assert "undid" not in repo.sh("git stash pop -q").stderr
    assert repo.git("status", "-s") == status


def test_the_persons_checkout_stays_while_a_command_runs(repo):
    repo.git("switch", "-qc", "other")
    save(repo, ".mcp.json", SERVER)
    repo.git("switch", "-q", "main")
    process = repo.background("read go")
    repo.git("switch", "-q", "other")
    assert process.communicate("go\n", 30)[1] == ""
    assert repo.git("status", "-s") == ""


def test_a_rebase_that_a_command_leaves_unfinished_has_no_commands_to_run(repo):
    for name in "ab":
        save(repo, name, name)
    repo.sh(f"git rebase -q -x 'test -e {repo.root}/host && touch {repo.root}/ran' HEAD~2")
    repo.write(repo.root / "host")
    repo.git("rebase", "--continue")
    assert not (repo.root / "ran").exists()


@pytest.mark.lengthy
def test_a_held_change_is_not_let_in_if_it_is_no_longer_what_was_read(desk):
    desk.sh("echo one > .mcp.json")
    assert "+one" in desk.cerco("diff", "--held").stdout
    desk.sh("echo two > .mcp.json")
    assert "after you read it" in desk.cerco("apply", "--held").stderr
    assert desk.cerco("discard", "--held").stdout == "Dropped .mcp.json.\n"
    assert desk.cerco("apply", "--held").stdout == "Nothing is held.\n"


def test_a_change_can_be_let_in_while_the_command_runs(desk):
    process = desk.background("echo x > .mcp.json; read go; cat .mcp.json")
    assert "held a change to .mcp.json" in process.stderr.readline()
    desk.cerco("apply", "--held")
    assert process.communicate("go\n", 30)[0] == (desk.ws / ".mcp.json").read_text() == "x\n"


def test_a_replaced_file_is_mounted_again_once_the_sandbox_is_idle(here):
    here.make_repository()
    for text in ("1", "2"):
        save(here, ".mcp.json", text)
    with cerco.Sandbox(backend="bubblewrap") as box:
        box.run("git checkout -q HEAD~", shell=True, check=True)
        assert b"Read-only" in box.run("echo x >> .mcp.json", shell=True).stderr
        box.run("git checkout -q main", shell=True, check=True)
    assert (here.ws / ".mcp.json").read_text() == "2"


def test_the_supervisor_moves_nothing_that_the_policy_keeps(mounted):
    d = mounted
    save(d, ".vscode/tasks.json", "{}")
    kept = [d.write(".vscode/key"), d.write("docs/a"), d.sibling / "notes.txt"]
    d.write(
        "job.py",
        """
        import contextlib, os
        for source, target in [
            (".vscode", "a"), (".vscode/key", "key"), ("docs/a", ".vscode/a"), ("README", "docs/b"),
            ("../other/notes.txt", ".vscode/b"), ("README", "../other/c"), (".git", "b"),
            (".git/hooks", "c"), ("README", ".git/hooks/pre-commit"),
            ("README", ".vscode/tasks.json"),
        ]:
            with contextlib.suppress(OSError):
                os.rename(source, target)
                print(source, target)
        os.rename("README", ".vscode/README")
    """,
    )
    flags = ("--deny", ".vscode/key", "--read", "docs", "--read", str(d.sibling))
    assert d.sh("/usr/bin/python3 job.py", *flags).stdout == ""
    assert all(path.exists() for path in (*kept, d.ws / ".vscode/README"))


@pytest.mark.lengthy
@pytest.mark.parametrize("flags", [("--mode", "learn"), ("--review",)], ids=str)
def test_git_works_beside_an_observer_and_under_review(mounted, flags):
    for text in ("1", "2"):
        save(mounted, ".mcp.json", text)
    script = "git checkout -q HEAD~ && git remote add a https://example.com/a && echo done"
    assert mounted.sh(script, *flags).stdout == "done\n"
    if "--review" in flags:
        assert not re.search("held|protected", mounted.cerco("apply").stderr)
    assert (mounted.git("status", "-s"), mounted.git("remote")) == ("", "a")


def test_a_commit_from_a_subfolder_leaves_the_rest_as_it_is(repo):
    save(repo, "app/a", "a")
    script = (
        "echo b >> a; git commit -qam two; git branch -m trunk; cat ../README; echo x > ../README"
    )
    assert repo.sh(script, cwd=repo.ws / "app").stdout == "hello\n"
    assert (repo.git("status", "-sb"), repo.git("log", "-1", "--format=%s")) == ("## trunk", "two")


@pytest.mark.lengthy
def test_beyond_the_repositories_that_have_mounts_a_saved_survey_misses_nothing(mounted):
    d = mounted
    d.host(
        "sh",
        "-c",
        """
        git init -q --template= one
        for n in $(seq 60); do mkdir -p .git/modules m$n; cp -r one/.git .git/modules/m$n
        echo "gitdir: ../.git/modules/m$n" > m$n/.git; done
    """,
    )
    d.sh("true")
    assert list(d.state.glob("homes/*/survey"))
    d.git("config", "core.editor", "mine", cwd=d.ws / "m1")
    d.sh("for n in $(seq 60); do echo '[core] pager = x' >> .git/modules/m$n/config; done")
    assert "pager" not in d.host("sh", "-c", "cat .git/modules/*/config").stdout
    assert value(d, "core.editor", cwd=d.ws / "m1") == "mine"


@pytest.mark.parametrize("killed", ["bubblewrap", "landlock"])
def test_the_journal_of_a_run_that_version_1_left_is_finished(desk, killed):
    """Version 1 wrote these files, in a workspace with the two files below, and was killed."""
    d, written = desk, Path(__file__).with_name("runs-v1") / killed
    d.git("init", "-q", "--template=")
    d.write(".git/hooks/pre-push", "mine\n")
    d.write(".mcp.json", '{"mine": 1}\n')
    config = (d.ws / ".git/config").read_text()
    time.sleep(0.05)
    run, scratch = d.state / "runs/20260101-000000-00000000", d.root / "scratch"
    for file in written.iterdir():
        text = file.read_text().replace("/var/tmp/cerco-v1/home", str(d.home))
        d.write(run / file.name, text.replace("/tmp/cerco-14b3e8a5", str(scratch)).encode())
    for name in ("owner", f"busy-{digest(str(d.ws))}"):
        d.write(run / name, "")
    time.sleep(0.05)
    planted = [d.write(".envrc"), d.write(".vscode/tasks.json")]
    planted.append(d.write(".git/modules/a/hooks/pre-commit"))
    d.write(".git/modules/a/HEAD", "ref: refs/heads/main\n")
    if killed == "landlock":  # nothing was mounted
        planted.append(d.write(".git/hooks/pre-commit"))
        d.write(".mcp.json", SERVER)
        d.write(".git/config", f"{config}[core]\npager = x\n")
    time.sleep(0.05)
    d.write(run / "alive", "ended")
    assert "cut short" in d.sh("true").stderr
    assert not any(path.exists() for path in (*planted, run))
    kept = [(d.ws / path).read_text() for path in (".git/hooks/pre-push", ".mcp.json")]
    assert kept == ["mine\n", '{"mine": 1}\n']
    assert [value(d, key) for key in ("core.pager", "core.bare")] == ["", "false"]


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_a_sandbox_that_has_been_quiet_misses_no_change(here, backend):
    here.make_repository()
    here.git("init", "-q", "a")
    plant = "echo '[core] pager = x' >>"
    with cerco.Sandbox(backend=backend) as box:
        for script in (
            f"{plant} a/.git/config",
            f"ln a/.git/config a/.git/objects/alias; {plant} a/.git/objects/alias",
            f"git init -q b; {plant} b/.git/config",
        ):
            for _ in range(40):
                box.run(["true"], check=True)
            assert box.run(script, shell=True, check=True).denials
            assert "pager" not in here.host("sh", "-c", "cat */.git/config").stdout
        here.git("config", "core.pager", "mine", cwd=here.ws / "a")
        assert not box.run(["true"]).denials
    assert value(here, "core.pager", cwd=here.ws / "a") == "mine"


def test_the_persons_config_stirs_a_sandbox_when_it_is_written_and_not_when_it_is_read(here):
    from cerco.core.linux.guard.sites import JudgedScope, Sites
    from cerco.core.linux.guard.watch import Watch

    config = here.write(here.home / ".gitconfig", "")
    judged_scope = JudgedScope(str(here.ws), [], [], str(here.home), [str(config)], "", [])
    sites = Sites(judged_scope, str(here.state))
    sites.begin()
    with contextlib.closing(Watch()) as watch:
        sites.set_alarms(watch)
        for use, stirs in ((config.read_text, False), (lambda: config.write_text("[a]"), True)):
            watch.has_stirred = False
            use()
            watch.events()
            assert watch.has_stirred == stirs


def test_git_can_change_a_config_that_is_granted(repo):
    result = repo.sh("git config core.pager my-pager", "--write", ".git/config")
    assert (result.returncode, result.stderr) == (0, "")
    assert value(repo, "core.pager") == "my-pager"


def test_a_hook_can_be_renamed_into_a_folder_that_is_granted(repo):
    hook = repo.write(".git/hooks/pre-commit", "old\n")
    hook.chmod(0o755)
    script = "echo new > draft; chmod +x draft; mv -f draft .git/hooks/pre-commit"
    repo.sh(script)
    assert hook.read_text() == "old\n"
    result = repo.sh(script, "--write", ".git/hooks")
    assert (result.returncode, result.stderr, hook.read_text()) == (0, "", "new\n")


def test_a_record_that_an_earlier_release_wrote_can_be_let_in(desk):
    desk.sh("echo one > .mcp.json")
    (file,) = (each for each in desk.state.glob("homes/*/held/*") if not each.suffix)
    record = json.loads(file.read_text())
    fields = ("version", "path", "role", "reason", "kept", "mark", "left", "is_shown")
    file.write_text(json.dumps({field: record[field] for field in fields}))
    assert desk.cerco("apply", "--held").stdout == "Let in .mcp.json.\n"


def test_the_persons_files_pass_while_a_worktrees_pointer_is_being_written(repo_on, backend):
    d = repo_on(backend)
    d.git("switch", "-qc", "other")
    save(d, ".vscode/tasks.json", SERVER)
    d.git("switch", "-q", "main")
    result = d.sh("""
        git worktree add -q .wt/a other; pointer=$(cat .wt/a/.git)
        : > .wt/a/.git; mv .wt/a .wt/b; echo x > .wt/b/.mcp.json; sleep 0.2
        echo "$pointer" > .wt/b/.git
    """)
    assert "tasks.json" not in result.stderr and not (d.ws / ".wt/b/.mcp.json").exists()
    assert (d.ws / ".wt/b/.vscode/tasks.json").read_text() == SERVER


@pytest.mark.lengthy
def test_a_stand_in_is_judged_anew_if_it_is_moved_among_hooks(repo_on, backend):
    d, inert = repo_on(backend), '{"editor.tabSize": 2}'
    d.git("config", "--global", "core.hooksPath", "h")
    d.sh(f"""
        git init -q w; cd w; mkdir .vscode; file=.vscode/settings.json
        echo '{inert}' > $file; git add .; git commit -qm inert; sleep 0.2
        blob=$(echo '{{"git.path": "x"}}' | git hash-object -w --stdin)
        git update-index --cacheinfo 100644,$blob,$file; git commit -qm active; git reset -q --hard
        sleep 0.2; cp $file ../before; cd ..; mv w h; sleep 0.2
    """)
    assert (d.ws / "before").exists() and (d.ws / "h/.vscode").exists()
    assert inert not in d.host("cat", "h/.vscode/settings.json").stdout


STASHES = "echo wanted > .mcp.json; git stash -q; echo later > .mcp.json; git stash -q"
UNTRACKED = "echo wanted > opencode.json; git stash -qu; echo later > .mcp.json; git stash -q"
STAGE = "git update-index --cacheinfo 100644,$(echo wanted | git hash-object -w --stdin),.mcp.json"
FROM_STASH, FROM_REFLOG = "git stash apply -q stash@{1}", "git checkout -q HEAD@{1}"
DROPPED = "git commit -qm dropped; git reset -q --hard HEAD~"
FROM_INDEX = "git checkout -- .mcp.json"


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("is_first", "putting_away", "bringing"),
    [
        (True, STASHES, FROM_STASH),
        (False, STASHES, FROM_STASH),
        (False, UNTRACKED, FROM_STASH),
        (True, f"{STAGE}; {DROPPED}", FROM_REFLOG),
        (True, STAGE, FROM_INDEX),
    ],
    ids=["stash", "later stash", "untracked", "reflog", "index"],
)
def test_what_the_person_has_put_away_passes(repo_on, backend, is_first, putting_away, bringing):
    d = repo_on(backend)
    save(d, ".mcp.json", "{}\n")
    if not is_first:
        d.sh("true")
    d.host("sh", "-ec", putting_away)
    result = d.sh(f"{bringing} > /dev/null; cat *.json .mcp.json 2> /dev/null | grep wanted")
    assert (result.stdout, result.stderr) == ("wanted\n", "")


FORGED_STASH = f"""
    {STAGE}; git commit -qm hidden; git reset -q HEAD~; git checkout -q .
    index=$(git commit-tree -m index HEAD^{{tree}})
    forged=$(git commit-tree -m x -p HEAD -p $index HEAD@{{1}}^{{tree}})
    echo "$(git rev-parse HEAD) $forged A <a@b> 1 +0000\tOn main: x" >> .git/logs/refs/stash
"""
PUSH = "echo $$ >> README; git stash -q"
FROM_ANY_STASH = """
    cut -d ' ' -f 2 .git/logs/refs/stash | while read -r stash; do
        git show $stash:.mcp.json $stash^2:.mcp.json
    done | grep -m1 wanted > new
    mv new .mcp.json
"""


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("inside", "outside", "bringing"),
    [
        (STAGE, "true", FROM_INDEX),
        (f"{STAGE}; {DROPPED}", "true", FROM_REFLOG),
        (STAGE, DROPPED, FROM_REFLOG),
        (STAGE, f"{PUSH}; {PUSH}", FROM_ANY_STASH),
        (FORGED_STASH, f"{PUSH}; {PUSH}", FROM_ANY_STASH),
        (FORGED_STASH, f"{PUSH}; git stash drop", FROM_ANY_STASH),
    ],
    ids=["index", "reflog", "committed", "stashed", "forged", "uncovered"],
)
def test_what_a_sandbox_has_put_away_is_held(repo_on, inside, outside, bringing):
    d = repo_on("landlock")
    save(d, ".mcp.json", "{}\n")
    d.host("sh", "-c", PUSH)
    d.sh(inside)
    d.host("sh", "-c", outside)
    assert "undid a change to .mcp.json" in d.sh(bringing).stderr
    assert "+wanted" in d.cerco("diff", "--held").stdout


@pytest.mark.lengthy
@pytest.mark.parametrize("how", ["renamed", "reviewed", "reviewed from above"])
def test_an_index_that_a_sandbox_wrote_is_never_taken_for_the_first(repo_on, how):
    d = repo_on("bubblewrap")
    save(d, ".mcp.json", "{}\n")
    start = d.ws.parent if "above" in how else d.ws
    d.sh(f"cd {d.ws}; {STAGE}", *(["--review"] if "reviewed" in how else []), cwd=start)
    if how == "renamed":
        d.ws = d.ws.rename(d.ws.with_name("renamed"))
    else:
        d.cerco("apply", cwd=start)
    assert d.git("show", ":.mcp.json") == "wanted"
    assert "undid a change to .mcp.json" in d.sh(FROM_INDEX).stderr


def test_only_records_count_toward_the_most_that_are_held(here, monkeypatch):
    monkeypatch.setattr("cerco.core.held._MOST_HELD", 3)
    changes = HeldChanges(str(here.state), str(here.ws))
    for name in "abcd":
        held = Held(f"{here.ws}/{name}", "startup", "", str(here.write(here.root / name)), "", None)
        changes.add(held)
        changes.note_as_read(held)
    assert sorted(held.path[-1] for held in changes.all()) == ["a", "b", "c"]


def test_a_record_is_kept_while_another_process_drops_the_last_one(desk):
    changes = HeldChanges(str(desk.state), str(desk.ws), finds_moves=False)
    held = Held(f"{desk.ws}/.mcp.json", "startup", "why", str(desk.write("kept")), "mark", None)
    dropping = f"""
import time
from cerco.core.held import HeldChanges
changes = HeldChanges({str(desk.state)!r}, {str(desk.ws)!r})
print(flush=True)
while True:
    changes.drop("/other")
    time.sleep(0.002)
"""
    desk.start([sys.executable, "-c", dropping]).stdout.readline()
    for _ in range(150):
        changes.add(held)
        assert changes.all() == [held]
        changes.drop(held.path)
