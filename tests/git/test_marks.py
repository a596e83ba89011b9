"""No commit, inside or on the host, takes in what Cerco has done to a file: held or denied it."""

import json
import os
import signal
import time

import pytest

import cerco
from cerco.core.git.index_marks import differences
from cerco.core.held import HeldChanges
from cerco.core.judge.verdict import Version
from cerco.core.linux.guard.marks import Marks
from desk import PATIENCE, matches, unobserved, wait_until

MINE, THEIRS = '{"mine": 1}\n', '{"theirs": 22}\n'
PULL = "git pull -q --no-rebase --no-edit .git/theirs main"
COMMIT = "echo fix >> README; git commit -qam fix"
LAST = ("show", "--name-only", "--format=")


def save(d, path, text, **options):
    d.write(path, text)
    d.git("add", "-A", **options)
    d.git("commit", "-qm", "change", **options)


def with_colleague(d, path=".mcp.json"):
    save(d, path, MINE)
    d.git("clone", "-q", ".", str(other := d.root / "other"))
    save(d, other / path, THEIRS, cwd=other)
    d.git("bundle", "create", "-q", str(d.ws / ".git/theirs"), "main", cwd=other)


def flags(d):
    return {line[0] for line in d.git("ls-files", "-v").splitlines()}


@pytest.mark.lengthy
@pytest.mark.parametrize("setting", ["index.version 4", "core.splitIndex true", "index.threads 2"])
def test_each_form_of_the_index_is_marked(mounted, setting):
    d = mounted
    with_colleague(d)
    d.host("sh", "-c", f"git config {setting}; rm .git/index; git reset -q")
    assert d.sh(f"{PULL}; {COMMIT}; git status -s", "--backend", "landlock").stdout == ""
    assert (d.git(*LAST), d.git("status", "-s"), flags(d)) == ("README", "", {"H"})
    d.git("fsck")


def test_the_person_can_commit_while_a_command_runs_and_after_it_is_killed(repo):
    with_colleague(repo)
    process = repo.background(f"{PULL}; echo pulled; read go")
    assert process.stdout.readline() == "pulled\n"
    repo.host("sh", "-c", COMMIT)
    assert repo.git(*LAST) == "README"
    os.kill(process.pid, signal.SIGKILL)
    assert wait_until(lambda: flags(repo) == {"H"})
    repo.host("sh", "-c", COMMIT)
    assert (repo.git(*LAST), (repo.ws / ".mcp.json").read_text()) == ("README", MINE)
    repo.git("checkout", "-q", "HEAD~3")


def test_an_edited_stand_in_is_one_until_the_guard_has_taken_the_edit_for_yours(here):
    here.make_repository()
    with_colleague(here)
    here.sh(PULL)
    path, known = str(here.ws / ".mcp.json"), Version("file", MINE.encode())
    marks = Marks(HeldChanges(str(here.state), str(here.ws)), (), bool)
    marks.known_at = {path: known}.get
    marks.update(())
    here.write(path, "{}")
    marks.update(())
    assert list(marks.brought) == [path]
    marks.known_at = {path: Version("file", b"{}")}.get
    marks.update(())
    assert (marks.brought, here.git("status", "-s")) == ({}, "M .mcp.json")


def test_a_command_cannot_edit_a_stand_in_but_the_person_can(repo):
    with_colleague(repo)
    repo.sh(f"{PULL}; echo x >> .mcp.json; {COMMIT}")
    assert (repo.git(*LAST), repo.git("status", "-s")) == ("README", "")
    assert f"+{THEIRS}" in repo.cerco("diff", "--held").stdout
    repo.write(".mcp.json", "{}")
    assert repo.git("status", "-s") == "M .mcp.json"


def test_git_shows_the_difference_once_the_person_has_dropped_the_version(repo):
    with_colleague(repo)
    repo.sh(PULL)
    assert "Committing it reverts" in repo.cerco("discard", "--held").stdout
    assert repo.git("status", "-s") == "M .mcp.json"


@pytest.mark.lengthy
def test_a_conflict_does_not_look_resolved(repo):
    with_colleague(repo)
    save(repo, ".mcp.json", "{}\n")
    script = f"{PULL} > /dev/null; grep -c '^<<<<<<< ' .mcp.json"
    assert repo.sh(f"{script}; git merge --abort; git status -s").stdout == "1\n"
    assert (repo.ws / ".mcp.json").read_text() == "{}\n"
    look = "git show :.mcp.json; git commit -qam a; git show @:.mcp.json"
    staged = repo.sh(f"git tag a; {script}; git add .mcp.json; {look}; git reset -q --hard a")
    assert "Cerco" not in staged.stdout
    repo.sh(f"{script}; git checkout --theirs .mcp.json; git commit -qam merged")
    assert repo.git("show", "HEAD:.mcp.json") == THEIRS.strip()
    assert (repo.ws / ".mcp.json").read_text() == "{}\n"


@pytest.mark.lengthy
@pytest.mark.parametrize("is_tracked", [False, True])
def test_a_denied_file_is_left_out_of_adding_and_stashing(mounted, is_tracked):
    d = mounted
    d.write(d.home / "ignored", "*.log")
    d.git("config", "--global", "core.excludesFile", "~/ignored")
    denied = [".env", "a b/[1].key", "secrets/deep/key"]
    for path in denied if is_tracked else ():
        save(d, path, "committed\n")
    for path in (*denied, "x.log"):
        d.write(path)
    before = d.git("status", "-s"), d.git("ls-files", "-s", "-v")
    script = """
        set -e; echo 1 >> README; echo 1 > new; git stash -qu; test ! -e new; git stash pop -q
        git add -A; git commit -qm all; git reset -q --hard; git status -s
        git init -q inner; touch inner/.env; git -C inner status -s; rm -rf inner
    """
    result = d.sh(script, "--deny", ".env", "--deny", "**/*.key", "--deny", "secrets")
    assert (result.returncode, result.stdout) == (0, "?? .env\n"), result.stderr
    assert d.git(*LAST).split() == ["README", "new"]
    assert (d.git("status", "-s"), flags(d)) == (before[0], {"H"})
    assert all((d.ws / path).read_text() == d.canary for path in denied)
    assert d.cerco("undo").returncode == 0
    assert (d.git("status", "-s"), d.git("ls-files", "-s", "-v")) == before


def test_a_denied_file_above_a_subfolder_is_not_committed_and_the_persons_flag_stays(mounted):
    d = mounted
    for path in (".env", "local", "app/a"):
        save(d, path, "committed\n")
    d.git("update-index", "--skip-worktree", "local")
    script = "echo 1 >> a; git add -A && git commit -qam a"
    result = d.sh(script, "--deny", "../.env", "--deny", "../local", cwd=d.ws / "app")
    assert (result.returncode, d.git(*LAST)) == (0, "app/a"), result.stderr
    assert d.git("ls-files", "-v", ".env", "local") == "H .env\nS local"


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("change", "is_split"),
    [("echo x > README", True), ("git rm -q README", False), ("echo x > new", False)],
)
def test_a_checkout_that_cannot_write_above_the_subfolder_fails(repo, change, is_split):
    repo.git("config", "core.splitIndex", str(is_split))
    save(repo, "app/a", "a")
    repo.host("sh", "-c", f"git switch -qc other; {change}; git add -A; git commit -qm other")
    repo.git("switch", "-q", "main")
    result = repo.sh("git checkout -q other", cwd=repo.ws / "app")
    assert result.returncode and f"run Cerco in {repo.ws}" in result.stderr
    assert repo.git("status", "-sb") == "## main"
    repo.host("sh", "-c", change)
    script = "git add -A && git reset -q && git add -A && git commit -qm mine && git status -s"
    result = repo.sh(script, cwd=repo.ws / "app")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_a_rebase_can_change_a_held_file_again_and_again(repo):
    with_colleague(repo)
    other = repo.root / "other"
    save(repo, other / ".mcp.json", '{"third": 3}\n', cwd=other)
    repo.git("bundle", "create", "-q", str(repo.ws / ".git/theirs"), "main", cwd=other)
    script = f"git branch base; {PULL}; git switch -q base; {COMMIT}; git switch -q main"
    result = repo.sh(f"{script}; git rebase -q base; echo $?; git status -s")
    assert (result.stdout, repo.git("show", "HEAD:.mcp.json")) == ("0\n", '{"third": 3}')


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "command",
    [
        "git add --renormalize .",
        "git rm -q --cached .mcp.json",
        "git -C . reset -q HEAD~",
        "git restore -S -s HEAD~ .",
    ],
)
def test_no_command_takes_a_stand_in_for_the_held_version(repo_on, command):
    d = repo_on("bubblewrap")
    with_colleague(d)
    script = f"{PULL}; {command}; echo $?; git add -A; {COMMIT}"
    refused = d.sh(script, "--backend", "landlock")
    assert refused.stdout != "0\n" and "first let in the version that is held" in refused.stderr
    assert d.git("show", "HEAD:.mcp.json") == THEIRS.strip()
    d.git("reset", "-q", "--hard", "HEAD~")
    assert d.sh(script).stdout == "0\n"  # here, commands see the held version
    assert d.git("show", "HEAD:.mcp.json") == THEIRS.strip()


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("move", "new"),
    [
        ("git mv .vscode/tasks.json .vscode/a", ".vscode/a"),
        ("git mv .vscode b", "b/tasks.json"),
        ("mv .vscode/tasks.json c; git add -A", "c"),
    ],
)
def test_a_held_file_is_renamed_as_git_brought_it(repo_on, backend, move, new):
    repo = repo_on(backend)
    with_colleague(repo, ".vscode/tasks.json")
    script = f"{PULL}; {move}; git status -s; git commit -qm moved; echo x >> {new}; git status -s"
    result = repo.sh(script)
    assert result.stdout == f"R  .vscode/tasks.json -> {new}\n M {new}\n", result.stderr
    assert (repo.ws / new).read_text() == f"{THEIRS}x\n"
    assert (repo.git("show", f"HEAD:{new}"), flags(repo)) == (THEIRS.strip(), {"H"})
    assert not (repo.ws / ".vscode/tasks.json").exists()
    assert THEIRS not in repo.cerco("diff", "--held").stdout


def test_a_stash_keeps_a_held_version_that_is_staged(repo_on, backend):
    repo = repo_on(backend)
    with_colleague(repo)
    bring = "git fetch -q .git/theirs main; git checkout FETCH_HEAD -- .mcp.json"
    look = "git show stash:.mcp.json; git stash pop -q --index; git show :.mcp.json"
    assert repo.sh(f"{bring}; git stash -q; {look}").stdout == THEIRS * 2
    assert (repo.ws / ".mcp.json").read_text() == MINE


@pytest.mark.lengthy
def test_a_held_link_is_seen_inside_and_stops_no_rebase(mounted):
    d = mounted
    d.git("clone", "-q", ".", str(other := d.root / "other"))
    for script in ("ln -s README .gdbinit", "ln -sfn src .gdbinit; ln -s README .mcp.json"):
        d.host("sh", "-ec", f"{script}; git add -A; git commit -qm link", cwd=other)
    d.git("bundle", "create", "-q", str(d.ws / ".git/theirs"), "main", cwd=other)
    look = "readlink .gdbinit .mcp.json; git status -s"
    own = "touch a; git add a; git commit -qm a; git pull -q --rebase .git/theirs main; echo $?"
    again = "git rebase -qf HEAD~3; echo $?"
    assert d.sh(f"{own}; {again}; {look}").stdout == "0\n0\nsrc\nREADME\n"
    assert d.sh(look).stdout == "src\nREADME\n"
    assert not (d.ws / ".mcp.json").exists() and d.git("status", "-s") == ""
    assert d.cerco("apply", "--held").returncode == 0
    assert d.host("sh", "-c", look).stdout == "src\nREADME\n"


@pytest.mark.lengthy
@pytest.mark.parametrize("is_there", [False, True])
def test_renaming_a_held_file_lets_it_into_no_place_that_the_host_runs(repo_on, backend, is_there):
    repo, other = repo_on(backend), ".mcp.json"
    if is_there:
        save(repo, other, MINE)
    with_colleague(repo, ".vscode/tasks.json")
    result = repo.sh(f"{PULL}; sleep 0.3; mv .vscode/tasks.json {other}")
    assert bool(result.returncode) == is_there, result.stderr
    assert not (repo.ws / other).exists() or (repo.ws / other).read_text() != THEIRS
    assert f"+{THEIRS}" in repo.cerco("diff", "--held").stdout


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("removal", "status"),
    [("rm .vscode/*", " D"), ("rm -r .vscode; git add -A", "D "), ("git rm -qr .vscode", "D ")],
)
def test_git_sees_that_a_held_file_was_removed(repo_on, backend, removal, status):
    repo = repo_on(backend)
    with_colleague(repo, ".vscode/tasks.json")
    result = repo.sh(f"{PULL}; {removal}; git status -s")
    outside = repo.host("git", "status", "-s")
    assert result.stdout == outside.stdout == f"{status} .vscode/tasks.json\n", result.stderr
    assert flags(repo) == {"H"}


@pytest.mark.lengthy
@pytest.mark.parametrize("change", ["echo x > docs/a", "git rm -q docs/a", "echo x > docs/new"])
def test_a_checkout_that_changes_a_read_only_folder_fails(repo_on, change):
    repo = repo_on("landlock")  # which lets git write there
    save(repo, "docs/a", "a")
    repo.host("sh", "-c", f"git switch -qc other; {change}; git add -A; git commit -qm other")
    repo.git("switch", "-q", "main")
    result = repo.sh("git switch -q other", "--read", "docs")
    assert result.returncode and repo.git("status", "-sb") == "## main"
    repo.host("sh", "-c", change)
    script = "git add -A && git commit -qm mine && git status -s"
    assert repo.sh(script, "--read", "docs").returncode == 0


def test_a_split_index_is_read_as_git_reads_it(desk, with_git):
    d, folder = with_git(desk), str(desk.ws / ".git")
    d.make_repository()
    setup = "git config splitIndex.maxPercentChange 100; seq 100 399 | xargs touch; git add -A"
    d.host("sh", "-c", f"{setup}; git update-index --split-index")
    old = (d.ws / ".git/index").read_bytes()
    d.host("sh", "-c", "rm 2?? 301; echo 1 | tee 105 399 new; git add -A")
    new = (d.ws / ".git/index").read_bytes()
    changed = {
        name.decode(): later and later.blob.hex()
        for name, earlier, later in differences(folder, old, new)
        if (earlier and earlier.blob) != (later and later.blob)
    }
    written = dict.fromkeys(("105", "399", "new"), d.git("hash-object", "new"))
    assert changed == dict.fromkeys(map(str, (*range(200, 300), 301))) | written


@pytest.mark.lengthy
@pytest.mark.parametrize("how", ["mv", "cp -r"])
def test_a_clone_keeps_its_held_file_when_it_is_moved_or_copied(repo_on, backend, how):
    repo = repo_on(backend)
    with_colleague(repo)
    repo.sh(f"git clone -qb main .git/theirs a; {how} a b; cd b; git status -s; {COMMIT}")
    assert repo.git(*LAST, cwd=repo.ws / "b") == "README"
    if how == "mv":
        assert repo.cerco("apply", "--held").stdout == "Let in b/.mcp.json.\n"
        assert (repo.ws / "b/.mcp.json").read_text() == THEIRS


@pytest.mark.lengthy
@pytest.mark.parametrize("stage", ["git add .mcp.json; git commit", "git commit -a"])
def test_a_command_resolves_a_held_conflict_by_editing_it(repo_on, stage):
    d = repo_on("bubblewrap")
    with_colleague(d)
    save(d, ".mcp.json", "{}\n")
    d.sh(f"{PULL}; sed -i '/^[<=>]/d' .mcp.json")
    assert "Cerco" in (d.ws / ".mcp.json").read_text()
    assert f"+{{}}\n+{THEIRS}" in d.cerco("diff", "--held").stdout
    result = d.sh(f"echo more >> .mcp.json; {stage} -qm merged; git status -s; {COMMIT}")
    assert (result.stdout, d.git("show", "HEAD:.mcp.json")) == ("", f"{{}}\n{THEIRS}more")
    assert (d.git("status", "-s"), (d.ws / ".mcp.json").read_text()) == ("", "{}\n")
    assert "Read-only" in d.sh("echo more >> .mcp.json").stderr


def test_without_a_listener_no_commit_takes_in_a_stand_in(repo_on):
    d = repo_on("landlock")
    with_colleague(d)
    d.sh(f"{PULL}; sleep 0.02; {COMMIT}; git status -s", **unobserved())
    assert (d.git(*LAST), d.git("status", "-s")) == ("README", "")


@pytest.mark.parametrize("path", [".mcp.json", "README"])
def test_without_a_listener_no_commit_follows_a_checkout_that_left_a_file(repo_on, path):
    d = repo_on("bubblewrap")
    for name in (".mcp.json", "app/a"):
        save(d, name, MINE)
    d.git("switch", "-qc", "other")
    save(d, path, THEIRS)
    d.git("switch", "-q", "main")
    commit = "echo >> a; git add -A; git commit -qnm fix; echo $?"
    script = f"git switch -q other; {commit}; git switch -q main; {commit}"
    place = d.ws / "app" if path == "README" else d.ws
    result = d.sh(script, cwd=place, **unobserved())
    assert result.stdout == "1\n0\n" and "a commit would revert" in result.stderr
    assert (d.git("show", f"other:{path}"), d.git("status", "-sb")) == (THEIRS.strip(), "## main")


V1, V2, V3, TASKS = '{"v":1}\n', '{"v":2}\n', '{"v":33}\n', ".vscode/tasks.json"
LET_IN = ("apply", "--held")


@pytest.fixture
def patched(repo_on, backend):
    """A colleague's two commits: `.git/b` and `.git/diff` have the first, the others both."""
    d = repo_on(backend)
    save(d, ".mcp.json", V1)
    d.git("clone", "-q", ".", str(other := d.root / "other"))
    d.write(other / TASKS, THEIRS)
    d.write(other / "plain", "plain\n")
    save(d, other / ".mcp.json", V2, cwd=other)
    script = "git bundle create -q $0/b main; git diff HEAD~ > $0/diff"
    d.host("sh", "-ec", script, str(d.ws / ".git"), cwd=other)
    d.write(other / TASKS, MINE)
    save(d, other / ".mcp.json", V3, cwd=other)
    script = "git bundle create -q $0/both main; git format-patch --stdout -2 > $0/mbox"
    d.host("sh", "-ec", script, str(d.ws / ".git"), cwd=other)
    return d


def committed(d, *paths):
    return [d.host("git", "show", f"HEAD:{path}").stdout for path in paths]


@pytest.mark.lengthy
@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("runs", [1, 2])
def test_a_commit_after_a_patch_has_each_held_version_or_says_so(patched, is_stored, runs):
    d = patched
    apply = f"{'git fetch -q .git/b main; ' * is_stored}git apply .git/diff"
    commit = "git add -A; git commit -qm patch"
    if runs == 2:
        d.sh(apply)
        assert not (d.ws / TASKS).exists()
    told = d.sh(commit if runs == 2 else f"{apply}; {commit}").stderr
    for path, before, wanted in ((".mcp.json", V1, V2), (TASKS, "", THEIRS)):
        is_told = f"--held {path}` outside, then commit again" in told
        assert committed(d, path) == [before if is_told else wanted], told
    if (d.backend, is_stored, runs) == ("bubblewrap", True, 2):
        assert told == ""
    d.host("sh", "-c", commit)
    assert committed(d, TASKS) in ([""], [THEIRS])
    d.cerco(*LET_IN)
    assert d.sh(commit).stderr == ""
    assert committed(d, ".mcp.json", TASKS) == [V2, THEIRS]


def test_a_patch_that_goes_through_the_index_is_committed_as_outside(patched):
    patched.sh("git apply --index .git/diff")
    assert patched.sh("git add -A; git commit -qm patch").stderr == ""
    assert committed(patched, ".mcp.json", TASKS) == [V2, THEIRS]


@pytest.mark.parametrize("path", [TASKS, pytest.param(".mcp.json", marks=pytest.mark.lengthy)])
def test_a_commit_of_named_paths_has_the_held_version_or_fails(patched, path):
    d = patched
    d.sh("git pull -q .git/b main; git fetch -q .git/both main; git checkout FETCH_HEAD .")
    before = committed(d, path)
    other = "echo 1 >> README; git commit -qm other README; echo $?; echo 2 >> README"
    result = d.sh(f"{other}; git commit -qm named README {path}")
    assert result.stdout == "0\n", result.stderr
    if d.backend == "landlock":
        assert result.returncode and "first let in the version that is held" in result.stderr
        assert committed(d, path) == before
        d.sh("git commit -qm staged")
    assert committed(d, path) == [MINE if path == TASKS else V3], result.stderr


def test_a_new_file_from_a_patch_is_committed_by_name_or_not_at_all(patched):
    other = "echo 1 >> README; git commit -qm other README"
    result = patched.sh(f"git apply --index .git/diff; {other}; git commit -qm named {TASKS}")
    wanted = (128, [""]) if patched.backend == "landlock" else (0, [THEIRS])
    assert (result.returncode, committed(patched, TASKS)) == wanted, result.stderr


def test_a_command_cannot_stage_a_blank_that_is_about_to_be_withdrawn(repo_on):
    d = repo_on("landlock")
    stored = f"echo x | git hash-object -w --stdin; mkdir .vscode; echo x > {TASKS}"
    wait = f"until grep -q {{}} {TASKS}; do sleep 0.01; done"
    d.sh(f"touch .git/index.lock; {stored}; {wait}; rm .git/index.lock; git add -A; {COMMIT}")
    assert committed(d, TASKS) == [""] and not (d.ws / TASKS).exists()


@pytest.mark.lengthy
def test_stand_ins_are_not_committed_when_the_disk_is_ahead_of_the_index(patched):
    d = patched
    d.sh("git pull -q .git/b main")
    d.sh("git fetch -q .git/both main; git restore -s FETCH_HEAD .")
    d.host("sh", "-c", f"git add -A; {COMMIT}")
    assert committed(d, ".mcp.json", TASKS) == [V2, THEIRS]
    told = d.sh(f"git add -A; {COMMIT}").stderr
    wanted = [V2, THEIRS] if d.backend == "landlock" else [V3, MINE]
    assert committed(d, ".mcp.json", TASKS) == wanted
    assert ("the commit lacks it" in told) == (d.backend == "landlock")


def test_dropping_a_new_file_takes_its_blank_but_no_file_of_the_persons(patched):
    d = patched
    d.write("opencode.json", "{}\n")
    d.sh("git pull -q .git/b main; rm opencode.json; cp plain opencode.json")
    d.cerco("discard", "--held")
    assert d.git("status", "-s") == f"M .mcp.json\n D {TASKS}\n?? opencode.json"


@pytest.mark.parametrize("options", ["", pytest.param("-3", marks=pytest.mark.lengthy)])
def test_a_series_of_patches_can_change_a_held_file_again(patched, options):
    d = patched
    result = d.sh(f"git am -q {options} .git/mbox; echo $?; git status -s")
    assert (result.stdout, committed(d, ".mcp.json", TASKS)) == ("0\n", [V3, MINE]), result.stderr
    assert [(d.ws / path).read_text() for path in (".mcp.json", TASKS)] == [V1, "{}\n"]
    assert d.git("status", "-s") == ""
    d.cerco(*LET_IN)
    assert ((d.ws / ".mcp.json").read_text(), d.git("status", "-s")) == (V3, "")


@pytest.mark.lengthy
def test_a_series_goes_on_if_a_file_was_held_a_second_after_git_wrote_it(patched):
    """Git compares change times by the second, and the move to the quarantine sets that time."""
    d = patched
    hook = "#!/bin/sh\necho between >&3; until test -e .git/go; do sleep 0.01; done"
    d.write(".git/hooks/post-applypatch", hook).chmod(0o755)
    process = d.background("git am -q .git/mbox 3>&1")
    assert process.stdout.readline() == "between\n"
    time.sleep(1.05)
    held = [each for each in matches(d.state, "quarantine/**") if each.is_file()]
    assert V2 in [each.read_text() for each in held]
    for each in held:
        each.chmod(each.stat().st_mode)
    d.write(".git/go", "")
    told = process.communicate(timeout=PATIENCE)[1]
    assert (process.returncode, committed(d, ".mcp.json", TASKS)) == (0, [V3, MINE]), told


@pytest.mark.lengthy
@pytest.mark.parametrize("backend", ["bubblewrap"])  # under landlock a command can move it itself
def test_a_patch_moves_no_file_that_the_policy_makes_read_only(patched):
    d = patched
    d.sh("git pull -q .git/b main")
    d.write(".git/rebase-apply/next", "1"), d.write(".git/rebase-apply/0002", ".mcp.json")
    d.write(
        "am",
        """
        import os, shutil
        os.rename(shutil.copy(".git/index", ".git/index.lock"), ".git/index")
        print(os.path.exists(".mcp.json"))
    """,
    )
    script = "bash -c 'exec -a git /usr/bin/python3 am'"
    assert d.sh(script, "--read", ".mcp.json").stdout == "True\n"
    assert d.sh(script).stdout == "False\n"


@pytest.mark.lengthy
def test_a_held_version_is_shown_again_when_the_next_patch_fails(patched):
    d = patched
    mbox = d.ws / ".git/mbox"
    mbox.write_text(mbox.read_text().replace(f"-{V2}", "-other\n"))
    result = d.sh(f"git am -q .git/mbox > /dev/null; cat .mcp.json {TASKS}; git status -s")
    assert result.stdout == (V2 + THEIRS if d.backend == "bubblewrap" else V1 + "{}\n")


@pytest.mark.lengthy
@pytest.mark.parametrize("then", ["git am --abort", "git am --skip", "true"])
def test_the_stand_ins_come_back_when_a_later_patch_fails(patched, then):
    d = patched
    mbox = d.ws / ".git/mbox"
    mbox.write_text(mbox.read_text().replace(f"-{V2}", "-other\n"))
    result = d.sh(f"git am -q .git/mbox > /dev/null || {then}; echo $?; git status -s")
    assert (result.stdout, d.git("status", "-s")) == ("0\n", ""), result.stderr
    assert committed(d, ".mcp.json") == [V1 if "abort" in then else V2]
    assert (d.ws / ".mcp.json").read_text() == V1


@pytest.mark.lengthy
def test_a_stand_in_that_has_made_way_comes_back_when_cerco_is_killed(repo_on):
    d = repo_on("landlock")
    with_colleague(d)
    save(d, d.root / "other/.mcp.json", V3, cwd=d.root / "other")
    d.write(".git/mbox", d.git("format-patch", "--stdout", "-2", cwd=d.root / "other") + "\n")
    d.write(".git/hooks/post-applypatch", "#!/bin/sh\necho between >&3; sleep 30").chmod(0o755)
    process = d.background("git am -q .git/mbox 3>&1")
    assert process.stdout.readline() == "between\n" and not (d.ws / ".mcp.json").exists()
    os.kill(process.pid, signal.SIGKILL)
    assert wait_until(lambda: (d.ws / ".mcp.json").exists() and flags(d) == {"H"})
    assert ((d.ws / ".mcp.json").read_text(), d.git("status", "-s")) == (MINE, "")


WORKTREE = "git pull -q .git/b main; git worktree add -q .wt/a"
CLONE = "git clone -qb main .git/b .wt/a"
SUBMODULE = 'git -c protocol.file.allow=always submodule -q add -b main "$PWD/.git/b" .wt/a'


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("making", "move", "when"),
    [
        (WORKTREE, "git worktree move", "last"),
        (WORKTREE, "git worktree move", "before a run"),
        (WORKTREE, "git worktree move", "during a run"),
        (WORKTREE, "mv", "last"),
        (CLONE, "mv", "last"),
        (SUBMODULE, "git mv", "last"),
    ],
    ids=["worktree", "before", "during", "unrepaired", "clone", "submodule"],
)
def test_held_files_follow_a_work_tree_that_the_person_moves(patched, making, move, when):
    d = patched
    d.sh(making)
    process = d.background("read go") if when == "during a run" else None
    assert d.host("sh", "-c", f"{move} .wt/a .wt/b").returncode == 0
    if process:
        assert process.communicate("go\n", 30)[1] == ""
    if when == "before a run":
        seen = d.sh("git -C .wt/b status -s; cat .wt/b/.mcp.json").stdout
        assert seen == (V2 if d.backend == "bubblewrap" else "{}\n")
    assert "Let in .wt/b/.mcp.json." in d.cerco(*LET_IN).stdout
    assert [(d.ws / ".wt/b" / path).read_text() for path in (".mcp.json", TASKS)] == [V2, THEIRS]
    assert (os.listdir(d.ws / ".wt"), d.git("status", "-s", cwd=d.ws / ".wt/b")) == (["b"], "")


@pytest.mark.lengthy
@pytest.mark.parametrize("backend", ["landlock"])
@pytest.mark.parametrize(
    ("making", "removal"),
    [
        (WORKTREE, "git worktree remove -f .wt/a"),
        (WORKTREE, "git worktree move .wt/a ../out"),
        (CLONE, "rm -rf .wt/a; git init -q .wt/other"),
        (SUBMODULE, "git submodule deinit -q -f .wt/a"),
    ],
    ids=["removed", "moved out", "clone", "submodule"],
)
def test_a_work_tree_that_is_gone_is_not_made_again(patched, making, removal):
    d = patched
    d.sh(making)
    assert d.host("sh", "-ec", removal).returncode == 0
    result = d.cerco(*LET_IN)
    assert result.returncode == 0 and ".wt" not in result.stdout
    assert not list(d.ws.glob(".wt/*/.mcp.json"))
    if "out" in removal:
        assert d.git("status", "-s", cwd=d.ws / "../out") == f"M .mcp.json\n M {TASKS}"


@pytest.mark.lengthy
@pytest.mark.parametrize("path", [".mcp.json", ".vscode/tasks.json"])
@pytest.mark.parametrize("way_back", ["git switch -q main", "git reset -q --hard main", "undo"])
def test_a_held_version_does_not_follow_the_person_to_another_commit(repo, way_back, path):
    with_colleague(repo, path)
    assert "Git has the new version" in repo.sh(f"git switch -qc theirs; {PULL}").stderr
    repo.cerco("undo") if way_back == "undo" else repo.host("sh", "-c", way_back)
    assert repo.cerco("apply", "--held").stdout == "Nothing is held.\n"
    result = repo.sh(f"{COMMIT}; cat {path}")
    assert (result.stdout, result.stderr, repo.git(*LAST)) == (MINE, "", "README")


@pytest.mark.lengthy
def test_a_held_version_is_back_when_its_undo_is_undone(mounted):
    with_colleague(mounted)
    mounted.sh(PULL)
    mounted.cerco("undo")
    newest = json.loads(mounted.cerco("runs", "--json").stdout)[0]["run"]
    assert mounted.cerco("undo", newest).returncode == 0
    assert mounted.sh(f"{COMMIT}; cat .mcp.json").stdout == THEIRS
    assert mounted.git(*LAST) == "README"


def test_undo_takes_back_a_held_version_that_was_never_staged(mounted):
    save(mounted, ".mcp.json", MINE)
    mounted.sh("rm .mcp.json; echo agents > .mcp.json; touch other")
    assert mounted.sh("cat .mcp.json").stdout == "agents\n"
    mounted.cerco("undo")
    assert mounted.sh("cat .mcp.json").stdout == MINE


def test_a_held_version_outlasts_a_reset_that_keeps_the_files(mounted):
    with_colleague(mounted)
    mounted.sh(PULL), mounted.sh("git reset -q HEAD~")
    assert mounted.sh("cat .mcp.json; git status -s").stdout == f"{THEIRS} M .mcp.json\n"


def test_a_refused_edit_leaves_the_colleagues_version_held(mounted):
    with_colleague(mounted)
    mounted.sh(PULL)
    assert mounted.sh("sed -i s/22/3/ .mcp.json").returncode
    mounted.cerco("apply", "--held")
    assert (mounted.ws / ".mcp.json").read_text() == THEIRS


def test_what_is_held_is_found_from_a_subfolder_and_one_failure_stops_no_other(repo):
    repo.write("app/a")
    repo.sh("echo a > .gdbinit; echo b > .mcp.json")
    repo.write(".gdbinit", "mine\n")
    result = repo.cerco("apply", "--held", cwd=repo.ws / "app")
    assert result.returncode and "cerco discard --held" in result.stderr
    assert [(repo.ws / n).read_text() for n in (".gdbinit", ".mcp.json")] == ["mine\n", "b\n"]


SETTINGS = ".vscode/settings.json"
ACTIVE = '{"git.path": "x"}\n'


@pytest.mark.parametrize("way_back", [("discard", "--held"), ("undo",)])
def test_an_open_sandbox_stops_showing_what_the_person_has_dropped(here, way_back):
    here.make_repository()
    with_colleague(here)
    with cerco.Sandbox(backend="bubblewrap") as box:
        box.run(PULL, shell=True, check=True)
        assert box.run(["cat", ".mcp.json"], text=True).stdout == THEIRS
        assert here.cerco(*way_back).returncode == 0
        assert box.run(f"cat .mcp.json; {COMMIT}", shell=True, text=True).stdout == MINE
    assert committed(here, ".mcp.json") == [MINE]


def test_unstaging_on_the_host_leaves_the_agents_edit_held(repo):
    save(repo, SETTINGS, "{}\n")
    repo.write("new", ACTIVE)
    repo.sh(f"cat new > {SETTINGS}; git add -A")
    repo.git("restore", "--staged", ".")
    repo.cerco("apply", "--held")
    assert (repo.ws / SETTINGS).read_text() == ACTIVE


def test_undo_takes_the_stand_in_of_a_new_file_away_and_its_undo_brings_it_back(repo):
    with_colleague(repo)
    repo.git("rm", "-q", ".mcp.json"), repo.git("commit", "-qm", "gone")
    repo.sh("git fetch -q .git/theirs main:theirs; git switch -q theirs")
    repo.cerco("undo")
    assert (repo.git("status", "-s"), (repo.ws / ".mcp.json").exists()) == ("", False)
    repo.cerco("undo", json.loads(repo.cerco("runs", "--json").stdout)[0]["run"])
    repo.cerco("apply", "--held")
    assert (repo.git("status", "-s"), (repo.ws / ".mcp.json").read_text()) == ("", THEIRS)


def test_an_edit_that_was_never_staged_is_back_when_its_undo_is_undone(mounted):
    save(mounted, SETTINGS, "{}\n")
    mounted.write("new", ACTIVE)
    mounted.sh(f"cat new > {SETTINGS}; touch other")
    mounted.cerco("undo")
    mounted.cerco("undo", json.loads(mounted.cerco("runs", "--json").stdout)[0]["run"])
    assert mounted.sh(f"cat {SETTINGS}").stdout == ACTIVE


def test_nothing_is_held_once_the_person_has_checked_the_version_out(repo):
    with_colleague(repo)
    repo.sh(f"git switch -qc theirs; {PULL}")
    repo.host("sh", "-c", "git switch -q main; git merge -q theirs")
    assert repo.cerco("discard", "--held").stdout == "Nothing is held.\n"


def test_a_finished_merge_leaves_nothing_held_of_its_conflict(repo):
    with_colleague(repo)
    save(repo, ".mcp.json", '{"ours": 1}\n'), repo.git("config", "rerere.enabled", "true")
    repo.sh(PULL)
    repo.sh("git checkout -q --ours .mcp.json; git add -A; git commit -qm merged")
    assert repo.cerco("apply", "--held").stdout == "Nothing is held.\n"


LATER = '{"git.path": "y"}\n'


def edit_settings(text):
    return f"printf '{text}' > {SETTINGS}; echo more >> README"


def test_undo_brings_back_the_version_that_an_earlier_run_left_held(mounted):
    save(mounted, SETTINGS, "{}\n")
    mounted.sh(edit_settings(ACTIVE)), mounted.sh(edit_settings(LATER))
    mounted.cerco("undo")
    assert mounted.sh(f"cat {SETTINGS}", "--no-checkpoint").stdout == ACTIVE
    mounted.cerco("undo")
    assert mounted.sh(f"cat {SETTINGS}", "--no-checkpoint").stdout == LATER


@pytest.mark.lengthy
def test_undo_brings_back_a_held_version_that_the_run_removed(repo):
    with_colleague(repo)
    repo.sh(PULL), repo.sh("git rm -q .mcp.json; git commit -qm gone")
    repo.cerco("undo")
    assert (repo.git("status", "-s"), (repo.ws / ".mcp.json").read_text()) == ("", MINE)
    repo.cerco("apply", "--held")
    assert (repo.git("status", "-s"), (repo.ws / ".mcp.json").read_text()) == ("", THEIRS)


def test_going_back_to_a_point_drops_only_what_was_held_after_it(mounted):
    save(mounted, SETTINGS, "{}\n")
    mounted.sh("git config core.pager ./tool; touch first")
    mounted.cerco("checkpoint")
    point = json.loads(mounted.cerco("runs", "--json").stdout)[0]["points"][-1]["id"]
    mounted.sh(edit_settings(ACTIVE))
    assert f"no longer held: {SETTINGS}" in mounted.cerco("undo", "--to", point).stderr
    assert mounted.cerco("discard", "--held").stdout == "Dropped .git/config.\n"


def test_an_open_sandbox_shows_what_was_held_at_its_checkpoint(here):
    here.make_repository()
    save(here, SETTINGS, "{}\n")
    with cerco.Sandbox(backend="bubblewrap") as box:

        def seen():
            return box.run(["cat", SETTINGS], text=True).stdout

        first = box.checkpoint()
        box.run(edit_settings(ACTIVE), shell=True, check=True)
        second = box.checkpoint()
        box.run(edit_settings(LATER), shell=True, check=True)
        second.undo()
        assert seen() == ACTIVE
        undone = first.undo()
        assert seen() == "{}\n"
        undone.undo()
        assert seen() == ACTIVE
    assert (here.ws / SETTINGS).read_text() == "{}\n"


def test_a_new_clone_in_the_same_place_shows_nothing_that_was_held(mounted):
    d = mounted
    save(d, SETTINGS, "{}\n")
    d.sh(edit_settings(ACTIVE))
    assert d.sh(f"cat {SETTINGS}").stdout == ACTIVE
    d.ws.rename(old := d.root / "old")
    d.git("clone", "-q", str(old), str(d.ws), cwd=old)
    assert d.sh(f"cat {SETTINGS}; git status -s").stdout == "{}\n"


def test_undo_of_a_pull_with_a_held_conflict_and_its_undo(repo):
    with_colleague(repo)
    save(repo, ".mcp.json", ours := '{"ours": 1}\n')
    repo.sh(PULL)
    stand_in = (repo.ws / ".mcp.json").read_text()
    for wanted, status in ((ours, ""), (stand_in, "UU .mcp.json"), (ours, "")):
        assert "left alone" not in repo.cerco("undo").stderr
        assert ((repo.ws / ".mcp.json").read_text(), repo.git("status", "-s")) == (wanted, status)


def test_a_version_is_dormant_again_after_an_undo_to_a_branch_without_it(mounted):
    d = mounted
    with_colleague(d)
    d.sh(PULL)
    point = json.loads(d.cerco("checkpoint", "--json").stdout)["id"]
    d.git("checkout", "-qb", "old", "HEAD~")
    d.cerco("undo", "--to", point)
    assert d.sh("cat .mcp.json", "--no-checkpoint").stdout == THEIRS
    d.cerco("undo")
    assert d.sh(f"cat .mcp.json; {COMMIT}").stdout == MINE
    assert d.git(*LAST) == "README"


def test_an_edit_stays_held_when_only_its_staging_is_undone(mounted):
    save(mounted, SETTINGS, "{}\n")
    mounted.sh(edit_settings(ACTIVE)), mounted.sh("git add -A")
    mounted.cerco("undo")
    assert mounted.sh(f"cat {SETTINGS}").stdout == ACTIVE


def test_undo_names_a_version_that_was_let_in_since(repo):
    with_colleague(repo)
    repo.sh(PULL), repo.cerco("apply", "--held")
    assert "you changed it while no command ran: .mcp.json" in repo.cerco("undo").stderr


def test_a_clone_has_its_start_up_files_again_when_its_undo_is_undone(repo):
    save(repo, ".mcp.json", MINE)
    (empty := repo.write(repo.home / "code/empty/file").parent).joinpath("file").unlink()
    repo.sh(f"git clone -q {repo.ws} .", "--read", str(repo.ws), cwd=empty)
    repo.cerco("undo", cwd=empty), repo.cerco("undo", cwd=empty)
    assert ((empty / ".mcp.json").read_text(), repo.git("status", "-s", cwd=empty)) == (MINE, "")


def test_the_persons_old_version_passes_though_an_executable_copy_was_held(repo):
    save(repo, ".mcp.json", MINE)
    repo.git("rm", "-q", ".mcp.json"), repo.git("commit", "-qm", "gone")
    made = "git show HEAD~:.mcp.json > copy; chmod +x copy; mv copy .mcp.json"
    assert "--held" in repo.sh(made).stderr
    repo.cerco("discard", "--held")
    assert repo.sh("git checkout -q HEAD~").stderr == ""


def test_a_version_that_the_person_has_pulled_too_is_theirs(repo):
    with_colleague(repo)
    repo.sh(PULL), repo.cerco("undo")
    repo.host("sh", "-c", PULL), repo.sh("true"), repo.git("checkout", "-q", "HEAD~")
    assert repo.sh("git checkout -q main").stderr == ""
    assert (repo.ws / ".mcp.json").read_text() == THEIRS


def test_only_the_first_commit_is_told_that_it_lacks_a_refused_version(repo):
    save(repo, ".mcp.json", MINE)
    repo.sh("echo '{\"a\": 1}' > new; mv new .mcp.json")
    assert ["commit lacks it" in repo.sh(COMMIT).stderr for _ in range(2)] == [True, False]


@pytest.mark.lengthy
def test_renaming_the_earlier_version_over_a_shown_one_is_a_change_that_git_sees(mounted):
    with_colleague(d := mounted)
    d.sh(PULL)
    d.sh(f"echo '{MINE[:-1]}' > new; mv new .mcp.json; {COMMIT}")
    assert (d.git("show", "HEAD:.mcp.json"), flags(d)) == (MINE[:-1], {"H"})


@pytest.mark.lengthy
def test_what_is_held_in_a_worktree_goes_when_git_removes_that(repo):
    with_colleague(repo)
    repo.sh(f"{PULL}; git worktree add -q w; git worktree remove w")
    listed = json.loads(repo.cerco("diff", "--held", "--json").stdout)["held"]
    assert [each["path"] for each in listed] == [".mcp.json"]
