"""What the judge refuses in a review is held when that is applied, as it is in a direct run."""

import contextlib
import json
import os
import shutil

import pytest

import cerco
from cerco.undo import holding
from undo.sites import review
from undo.trees import picture

MINE, THEIRS, TASKS = '{"v":1}\n', '{"v":22}\n', ".vscode/tasks.json"
PULL = "git pull -q --no-rebase --no-edit .git/b main"
COMMIT = "echo fix >> README; git commit -qam fix"
LAST = ("show", "--name-only", "--format=")


@pytest.fixture
def repo(bubblewrap_desk):
    return with_own_file(bubblewrap_desk)


@pytest.fixture
def own_repo(here):
    """For what does not depend on who runs it."""
    return with_own_file(here)


def with_own_file(d):
    d.make_repository()
    d.write(".mcp.json", MINE)
    host(d, "git add -A; git commit -qm mine")
    return d


def host(d, script):
    result = d.host("sh", "-ec", script)
    assert result.returncode == 0, result.stderr


def colleague(d, script=f"echo '{THEIRS[:-1]}' > .mcp.json; mkdir .vscode; echo [] > {TASKS}"):
    other = d.root / "other"
    host(
        d,
        f"""test -d {other} || git clone -q . {other}; cd {other}; {script}
        git add -A; git commit -qm theirs; git bundle create -q {d.ws}/.git/b main""",
    )


def ok(d, *args):
    result = d.cerco(*args)
    assert result.returncode == 0, result.stderr
    return result


def reviewed(d, script):
    result = d.sh(f"set -e; {script}", "--review")
    assert result.returncode == 0, result.stderr
    return result


def apply(d, script):
    reviewed(d, script)
    return ok(d, "apply")


def status(d):
    return d.git("--no-optional-locks", "status", "-s")


def held(d):
    return [each["path"] for each in json.loads(ok(d, "diff", "--held", "--json").stdout)["held"]]


def read(d, path=".mcp.json"):
    return (d.ws / path).read_text()


@pytest.mark.lengthy
def test_a_pulled_version_is_held_and_no_commit_reverts_it(repo):
    colleague(repo)
    said = apply(repo, PULL).stderr
    assert "cerco apply --held" in said and "left alone" not in said
    assert (read(repo), read(repo, TASKS), status(repo)) == (MINE, "{}\n", "")
    assert f"+{THEIRS}" in ok(repo, "diff", "--held").stdout
    host(repo, COMMIT)
    assert repo.git(*LAST) == "README"
    assert repo.sh(f"{COMMIT}; cat .mcp.json; git status -s").stdout == THEIRS
    assert repo.git(*LAST) == "README"
    apply(repo, COMMIT)
    assert (repo.git(*LAST), status(repo)) == ("README", "")
    ok(repo, "apply", "--held")
    assert (read(repo), read(repo, TASKS), status(repo), held(repo)) == (THEIRS, "[]\n", "", [])


@pytest.mark.lengthy
@pytest.mark.parametrize("command", ["merge -q --no-edit", "rebase -q"])
def test_a_version_that_git_merged_from_the_persons_own_is_held(own_repo, command):
    d = own_repo
    host(
        d,
        """seq 9 > .mcp.json; git commit -qam base; git branch side
        sed -i s/1/a/ .mcp.json; git commit -qam a; git switch -q side
        sed -i s/9/z/ .mcp.json; git commit -qam z""",
    )
    apply(d, f"git {command} main")
    assert (held(d), status(d)) == ([".mcp.json"], "")
    ok(d, "apply", "--held")
    assert (read(d).split()[::8], status(d)) == (["a", "z"], "")


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("script", "path"),
    [
        ("mkdir -p .husky/_; echo run > .husky/_/h; chmod +x .husky/_/h", ".husky/_/h"),
        ("ln -s README .gdbinit", ".gdbinit"),
        ("rm .mcp.json; ln -s README .mcp.json", ".mcp.json"),
        ("echo 'version = 1' > cerco.toml", "cerco.toml"),
    ],
)
def test_each_kind_of_file_gets_its_stand_in(own_repo, script, path):
    d = own_repo
    colleague(d, script)
    before = picture(d.ws)
    apply(d, PULL)
    assert (held(d), status(d), os.path.lexists(d.ws / path)) == ([path], "", True)
    ok(d, "undo")
    assert (picture(d.ws), held(d)) == (before, [])
    ok(d, "apply")
    ok(d, "apply", "--held")
    assert (status(d), d.git("ls-files", "-v", path)) == ("", f"H {path}")


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "setting", ["index.version 4", "core.splitIndex true", "fetch.unpackLimit 1"]
)
def test_each_form_of_the_index_and_the_objects_is_understood(own_repo, setting):
    d = own_repo
    colleague(d)
    host(d, f"git config {setting}; rm .git/index; git reset -q")
    apply(d, PULL)
    assert (read(d, TASKS), status(d)) == ("{}\n", "")
    ok(d, "undo")
    assert (held(d), status(d), (d.ws / TASKS).exists()) == ([], "", False)


def test_a_conflict_does_not_look_resolved(own_repo):
    d = own_repo
    colleague(d)
    host(d, "echo other > .mcp.json; git commit -qam other")
    apply(d, f"{PULL} || true")
    assert "Cerco holds" in read(d) and "UU .mcp.json" in status(d)
    ok(d, "undo")
    assert (read(d), status(d), held(d)) == ("other\n", "", [])


@pytest.mark.lengthy
@pytest.mark.parametrize("again", ["undo", "apply"])
def test_an_undo_leaves_nothing_held_and_can_be_taken_back(own_repo, again):
    d = own_repo
    colleague(d)
    before = picture(d.ws)
    run = apply(d, PULL).stdout.split()[1].rstrip(":")
    ok(d, "undo")
    assert (picture(d.ws), held(d), status(d)) == (before, [], "")
    ok(d, again)
    assert (held(d), read(d), read(d, TASKS), status(d)) == ([".mcp.json", TASKS], MINE, "{}\n", "")
    ok(d, "undo", run)
    assert (picture(d.ws), held(d)) == (before, [])


@pytest.mark.lengthy
def test_an_undo_brings_back_what_was_held_before(own_repo):
    d = own_repo
    colleague(d)
    apply(d, PULL)
    colleague(d, "echo third > .mcp.json")
    apply(d, PULL)
    assert "+third" in ok(d, "diff", "--held").stdout and status(d) == ""
    ok(d, "undo")
    assert f"+{THEIRS}" in ok(d, "diff", "--held").stdout and status(d) == ""


def test_the_persons_later_edit_is_a_conflict_and_never_a_stand_in(own_repo):
    d = own_repo
    colleague(d)
    reviewed(d, PULL)
    d.write(".mcp.json", "edited\n")
    assert (d.cerco("apply").returncode, held(d)) == (1, [])
    ok(d, "apply", "--force")
    assert (read(d), status(d)) == ("{}\n", "")
    ok(d, "undo")
    assert (read(d), status(d), held(d)) == ("edited\n", "M .mcp.json", [])


def test_a_review_cannot_edit_a_stand_in(own_repo):
    d, path = own_repo, ".vscode/settings.json"
    colleague(d, f"""mkdir .vscode; echo '{{"git.path": "x"}}' > {path}""")
    apply(d, PULL)
    said = apply(d, f"""echo '{{"editor.tabSize": 2}}' > {path}""").stderr
    assert "left alone" in said and (read(d, path), status(d)) == ("{}\n", "")
    assert "git.path" in ok(d, "diff", "--held").stdout


def test_the_agents_own_versions_are_held_and_its_settings_add_up(own_repo):
    d = own_repo
    apply(d, "git config core.pager a; mkdir .husky; echo run > .husky/pre-commit")
    apply(d, "git config core.editor b; echo new > .mcp.json")
    assert held(d) == [".git/config", ".husky/pre-commit", ".mcp.json"]
    assert (read(d), status(d), "pager" in read(d, ".git/config")) == (MINE, "", False)
    ok(d, "apply", "--held")
    assert (d.git("config", "core.pager"), d.git("config", "core.editor")) == ("a", "b")
    assert (read(d), read(d, ".husky/pre-commit")) == ("new\n", "run\n")


def test_an_apply_that_only_held_something_can_be_undone(own_repo):
    apply(own_repo, "echo new > .mcp.json")
    assert "no longer held: .mcp.json" in ok(own_repo, "undo").stderr
    assert held(own_repo) == []
    ok(own_repo, "apply")
    assert held(own_repo) == [".mcp.json"]


def test_a_live_review_can_be_applied_more_than_once(own_repo):
    d = own_repo
    colleague(d)
    with cerco.Sandbox(review=True) as box:
        for script in (PULL, COMMIT):
            box.run(["sh", "-ec", script], check=True)
            box.changes().apply()
    assert (d.git(*LAST), status(d), held(d)) == ("README", "", [".mcp.json", TASKS])


def test_the_next_command_holds_what_a_killed_apply_did_not(own_site, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    changes = review(own_site, "echo new > .mcp.json; touch ordinary")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(holding, "take_steps", killed)
        changes.apply()
    changes.apply()
    assert list(holding._present(own_site.store)) == [f"{own_site.ws}/.mcp.json"]


def test_an_undo_works_once_the_quarantine_is_emptied(own_repo):
    colleague(own_repo)
    before = picture(own_repo.ws)
    apply(own_repo, PULL)
    shutil.rmtree(own_repo.state / "quarantine")
    ok(own_repo, "undo")
    assert picture(own_repo.ws) == before


@pytest.mark.lengthy
@pytest.mark.parametrize(("path", "flag"), [(".mcp.json", ""), (".cursor/mcp.json", "-u")])
def test_the_persons_uncommitted_version_comes_back_from_a_stash(repo, path, flag):
    repo.write(path, "uncommitted\n")
    before = status(repo)
    apply(repo, f"git stash -q {flag}")
    assert status(repo) == ""
    ok(repo, "undo")
    assert read(repo, path) == "uncommitted\n"
    ok(repo, "undo")
    apply(repo, "git stash pop -q")
    assert (read(repo, path), status(repo), held(repo)) == ("uncommitted\n", before, [])


@pytest.mark.lengthy
def test_a_policy_that_a_review_stashed_stays_in_force(own_repo):
    d = own_repo
    d.write("cerco.toml", 'version = 1\n[files]\ndeny = ["../other"]\n')
    ok(d, "trust", "--yes")
    apply(d, "git stash -qu")
    assert not (d.ws / "cerco.toml").exists()
    assert "cerco.toml" in d.sh("true").stderr
    apply(d, "git stash pop -q")
    assert "deny" in read(d, "cerco.toml") and d.sh("true").stderr == ""


def test_git_takes_the_applied_files_for_up_to_date(repo):
    host(
        repo,
        """mkdir src doc; echo 1 | tee src/a doc/a doc/same; git add -A; git commit -qm one
        git switch -qc side; echo 2 > doc/a; touch doc/empty; ln -s a doc/link
        git add -A; git commit -qm two; git switch -q main""",
    )
    apply(repo, "git switch -q side; rm doc/same; git restore doc/same; echo 3 > src/a")
    assert repo.git("diff-files", "--name-only") == "src/a"
    assert reviewed(repo, "git sparse-checkout set src; ls").stdout.split() == ["README", "src"]


PLANT = """
    blob=$(echo planted | git hash-object -w --stdin)
    tree=$(printf "100644 blob $blob\\topencode.json\\n" | git mktree)
    commit=$(git commit-tree -p HEAD -m x $tree)
"""


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "named",
    [
        "mkdir -p .git/worktrees/w; echo $commit > .git/worktrees/w/HEAD",
        "mkdir -p .git/refs/x.git; echo $commit > .git/refs/x.git/HEAD",
        "printf '%-5000000s' $commit > .git/refs/heads/x",
        "echo $commit | tr a-f A-F > .git/refs/heads/x",
        "echo $commit and more > .git/refs/heads/x",
    ],
)
@pytest.mark.parametrize("made", ["by you", "in a run", "in a review"])
def test_a_commit_stays_its_makers_whatever_names_it(own_repo, named, made):
    d = own_repo
    if made == "in a review":
        reviewed(d, PLANT + named)
        ok(d, "apply")
    elif made == "in a run":
        assert d.sh(PLANT + named).returncode == 0
    else:
        host(d, PLANT + named)
    d.host("git", "pack-refs", "--all")
    d.sh("echo planted > opencode.json")
    assert (d.ws / "opencode.json").exists() == (made == "by you")


@pytest.mark.parametrize("is_yours", [True, False])
def test_an_applied_repository_wakes_only_your_own_startup_files(own_repo, is_yours):
    script = "mkdir sub; echo x > sub/.mcp.json; sleep 0.05"
    assert (own_repo.host("sh", "-c", script) if is_yours else own_repo.sh(script)).stderr == ""
    reviewed(own_repo, "git init -q sub")
    told = own_repo.cerco("apply").stderr
    assert ("sub/.mcp.json" not in told, (own_repo.ws / "sub/.git").exists()) == (is_yours,) * 2
    if not is_yours:
        ok(own_repo, "apply", "--force")
        assert (own_repo.ws / "sub/.git/HEAD").exists()


def test_an_apply_that_would_wake_a_hook_keeps_the_review_until_it_is_removed(own_repo):
    planted = own_repo.ws / "data/hooks/pre-receive"
    own_repo.sh("mkdir -p data/hooks; echo x > data/hooks/pre-receive; chmod +x data/hooks/*")
    reviewed(own_repo, "git init -q --bare data")
    told = own_repo.cerco("apply").stderr
    assert "data/hooks/pre-receive" in told and not (own_repo.ws / "data/HEAD").exists()
    planted.unlink()
    ok(own_repo, "apply")
    assert own_repo.host("git", "-C", "data", "rev-parse", "--git-dir").stdout == ".\n"


def test_large_files_and_text_that_only_look_like_references_are_applied(own_repo):
    made = "head -c 5000000 /dev/zero | tee .git/FETCH_HEAD > d/refs/a; echo 'ref: a b' > d/refs/b"
    reviewed(own_repo, f"mkdir -p d/objects d/refs; {made}")
    ok(own_repo, "apply")
    sizes = [(own_repo.ws / p).stat().st_size for p in (".git/FETCH_HEAD", "d/refs/a", "d/refs/b")]
    assert sizes == [5_000_000, 5_000_000, 9]


def pulled(d):
    colleague(d, f"echo '{THEIRS[:-1]}' > .mcp.json")
    assert d.sh(PULL).returncode == 0
    assert held(d) == [".mcp.json"]


@pytest.mark.lengthy
def test_a_review_reads_the_held_versions_and_changes_nothing_by_that(repo):
    colleague(repo)
    repo.sh(PULL)
    (repo.ws / ".vscode").chmod(0o750)
    seen = reviewed(repo, f"cat .mcp.json {TASKS}; git --no-optional-locks status -s")
    assert (seen.stdout, seen.stderr) == (f"{THEIRS}[]\n", "cerco: no change is waiting\n")
    assert "1 added." in apply(repo, "echo a > .vscode/notes").stdout
    assert ((repo.ws / ".vscode").stat().st_mode & 0o777, read(repo)) == (0o750, MINE)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "script",
    [
        "git reset -q --hard HEAD~",
        "git switch -qc other HEAD~",
        "git revert --no-edit HEAD",
        "git reset -q HEAD~",
        "git reset -q HEAD~; git add -A; git commit -qm again",
        "git restore -s HEAD~ .mcp.json; echo a > a",
        "git mv .mcp.json example; git commit -qm moved",
        "git rm -q .mcp.json; git commit -qm removed",
    ],
)
def test_a_review_that_moves_on_from_a_held_version_ends_as_a_direct_run_does(
    desk, desk_on, script
):
    def state(d):
        files = "git ls-files -s; git status -s; grep -rs . .mcp.json example"
        return held(d), status(d), d.sh(files).stdout

    with desk_on(desk.account, "bubblewrap") as direct, desk_on(desk.account, "bubblewrap") as d:
        pulled(with_own_file(direct))
        pulled(with_own_file(d))
        assert direct.sh(script).returncode == 0
        apply(d, script)
        ok(d, "undo")
        assert (held(d), status(d), read(d)) == ([".mcp.json"], "", MINE)
        ok(d, "undo")
        assert state(d) == state(direct)
        for each in (d, direct):
            each.sh(COMMIT)
        assert state(d) == state(direct)


@pytest.mark.lengthy
@pytest.mark.parametrize("setting", ["index.version 4", "core.splitIndex true"])
def test_a_review_finds_the_tree_clean_with_each_form_of_the_index(own_repo, setting):
    host(d := own_repo, f"git config {setting}; rm .git/index; git reset -q")
    pulled(d)
    if "split" in setting:
        d.git("update-index", "--split-index")  # which moves the marked entry to the shared part
    assert reviewed(d, f"git status -s; {COMMIT}").stdout == ""
    ok(d, "apply")
    assert (d.git(*LAST), status(d), held(d)) == ("README", "", [".mcp.json"])
    d.git("fsck")


@pytest.mark.lengthy
def test_a_live_review_that_goes_back_from_a_held_version_releases_it(own_repo):
    pulled(d := own_repo)
    with cerco.Sandbox(review=True) as box:
        box.run(["git", "reset", "-q", "--hard", "HEAD~"], check=True)
        box.changes().apply()
    assert (held(d), status(d)) == ([], "")


@pytest.mark.lengthy
@pytest.mark.parametrize(("path", "text"), [(".mcp.json", THEIRS), (TASKS, "[]\n")])
def test_a_pulled_version_gets_its_stand_in_though_its_path_is_applied_first(own_repo, path, text):
    colleague(d := own_repo)
    reviewed(d, PULL)
    ok(d, "apply", path)
    ok(d, "apply")
    assert (read(d), read(d, TASKS), status(d)) == (MINE, "{}\n", "")
    assert {line[0] for line in d.git("ls-files", "-v").splitlines()} == {"H"}
    assert d.sh(f"cat {path}; git status -s").stdout == text


def conflicted(d):
    colleague(d, f"echo '{THEIRS[:-1]}' > .mcp.json")
    host(d, "echo 9 > .mcp.json; git commit -qam nine")
    conflict = d.sh(f"{PULL} > /dev/null; cat .mcp.json").stdout
    assert "<<<<<<< HEAD" in conflict
    return conflict


@pytest.mark.lengthy
@pytest.mark.parametrize("stays_open", [False, True])
def test_undoing_a_resolution_brings_the_conflict_back_and_a_redo_the_resolution(
    own_repo, stays_open
):
    conflict = conflicted(d := own_repo)
    with cerco.Sandbox() if stays_open else contextlib.nullcontext() as box:

        def run(script):
            return box.run(script, shell=True, text=True).stdout if box else d.sh(script).stdout

        run("echo 29 > .mcp.json; git commit -qam resolved")
        ok(d, "undo")
        assert (held(d), run("cat .mcp.json")) == ([".mcp.json"], conflict)
        ok(d, "undo")
        run(COMMIT)
    assert (d.git("show", "HEAD:.mcp.json"), d.git(*LAST), status(d)) == ("29", "README", "")


@pytest.mark.lengthy
def test_a_conflict_that_was_only_edited_goes_and_comes_with_its_merge(own_repo):
    conflicted(d := own_repo)
    d.sh("echo 29 > .mcp.json")
    ok(d, "undo")
    assert (held(d), read(d)) == ([], "9\n")
    ok(d, "undo")
    d.sh("git commit -qam resolved")
    assert d.git("show", "HEAD:.mcp.json") == "29"


@pytest.mark.lengthy
@pytest.mark.parametrize("commit", [apply, lambda d, script: d.sh(script)])
def test_a_conflict_that_one_review_resolves_is_committed_by_the_next_run(own_repo, commit):
    conflicted(d := own_repo)
    apply(d, "echo 29 > .mcp.json")
    commit(d, "git commit -qam resolved")
    d.sh(COMMIT)
    assert (d.git("show", "HEAD:.mcp.json"), d.git(*LAST), status(d)) == ("29", "README", "")


@pytest.mark.lengthy
def test_a_new_held_file_that_a_review_unstages_can_be_committed_again(own_repo):
    colleague(d := own_repo, f"mkdir .vscode; echo [] > {TASKS}")
    d.sh(PULL)
    apply(d, "git reset -q HEAD~")
    d.sh("git add -A; git commit -qm again")
    assert (held(d), d.git("show", f"HEAD:{TASKS}")) == ([TASKS], "[]")


@pytest.mark.lengthy
def test_a_version_that_is_let_in_while_a_review_that_leaves_it_waits_is_a_conflict(own_repo):
    pulled(d := own_repo)
    reviewed(d, "git reset -q --hard HEAD~")
    ok(d, "apply", "--held")
    assert ".mcp.json" in d.cerco("apply").stderr
    assert (read(d), status(d)) == (THEIRS, "")


@pytest.mark.lengthy
def test_undoing_a_review_that_moved_a_folder_brings_back_what_was_held_in_it(own_repo):
    colleague(d := own_repo, f"mkdir .vscode; echo [] > {TASKS}")
    d.sh(PULL)
    apply(d, "git mv .vscode moved; git commit -qm moved")
    assert (held(d), read(d, "moved/tasks.json"), status(d)) == ([], "[]\n", "")
    ok(d, "undo")
    assert (held(d), status(d)) == ([TASKS], "")
