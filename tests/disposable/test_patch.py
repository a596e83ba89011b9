"""A disposable sandbox's patch, compared with git's own."""

import random
import subprocess

import pytest

import cerco
from cerco.undo import gitignore
from harnesses import harness

_WORK = r"""
    echo more >> README; echo more >> built/tracked.log; chmod +x tool; rm -r old built/stale.log
    mv moved there; rm -r again; mkdir again; echo new > again/new; rm file; mkdir file
    echo x > file/inner; rm -r folder; ln -s /etc/passwd folder; printf '\0\1' > 'a b.bin'
    touch same empty; mkfifo pipe; mkdir -p __pycache__ sub/deep; echo x > __pycache__/a.pyc
    echo x > built/new; echo x > private; printf '*.tmp\n!keep.tmp\n' > sub/.gitignore
    echo x > sub/deep/a.tmp; echo x > sub/keep.tmp; echo x > forced.log; git add -f forced.log
    git commit -qm work
"""


def test_the_patch_gives_the_tree_that_git_would_record(bubblewrap_desk):
    desk = bubblewrap_desk
    desk.make_repository()
    desk.write(".gitignore", "__pycache__/\n/built\n*.log\n")
    desk.write(".git/info/exclude", "private\n")
    for path in [
        "built/tracked.log",
        "tool",
        "old/a/b",
        "moved/m",
        "again/a",
        "file",
        "folder/f",
        "same",
    ]:
        desk.write(path, f"{path}\n")
    desk.git("add", "-f", ".")
    desk.git("commit", "-qm", "second")
    desk.write("built/stale.log", "stale\n")
    tree = harness(
        desk,
        """
        with disposable(mount_at="/workspace") as box:
            assert box.changes().patch() == b""
            sh(box, work)
            changes = box.changes()
            print(sh(box, "git add -A; git write-tree"))
        assert b"rename from moved/m" in changes.patch() and b"stale" not in changes.patch()
        assert ("old/a/b", "deleted") in [(each.path, each.status) for each in changes]
        subprocess.run(["git", "apply", "--index"], input=changes.patch(), check=True)
        """,
        work=_WORK,
    )
    assert desk.git("write-tree") == tree.strip()


def test_a_result_carries_its_changes_which_cannot_be_applied(here):
    changes = cerco.run("echo more >> README", shell=True, disposable=True).changes
    assert changes.patch().endswith(b"@@ -1 +1,2 @@\n hello\n+more\n")
    for act in (changes.apply, changes.undo, changes.discard):
        with pytest.raises(cerco.ChangesError, match="disposable"):
            act()
    assert (here.ws / "README").read_text() == "hello\n"


def test_a_huge_file_is_an_error_until_it_is_ignored(here):
    with cerco.Sandbox(disposable=True) as box:
        box.run(["truncate", "-s", "1T", "huge"], check=True)
        with pytest.raises(cerco.ChangesError, match=r"huge.*1 GiB"):
            box.changes()
        box.run("echo huge > .gitignore", shell=True, check=True)
        assert [each.path for each in box.changes()] == [".gitignore"]


def test_patterns_match_as_in_git(desk):
    desk.make_repository()
    rng = random.Random(20)
    names = ["a", "b", "ab", "a.c", "[a", "a b", "a ", "!a", "#a", "*"]
    pieces = [*names, "*", "**", "?", "[a-b]", "[!a]", "[[:alpha:]]", "[]a]", "\\*", "\\ ", "\\!"]
    expected_paths, found = [], set()
    for number in range(150):
        lines = []
        for _ in range(3):
            parts = (rng.choices(pieces, k=rng.randint(1, 2)) for _ in range(rng.randint(1, 3)))
            # Git's shortcut for a literal start takes "a**" for "a" and "**", against its manual.
            parts = [each[:1] if "**" in "".join(each) else each for each in parts]
            body = "/".join("".join(each) for each in parts)
            lines.append(rng.choice(["", "", "/", "!"]) + body + rng.choice(["", "", "/", " "]))
        patterns = gitignore.parse(
            desk.write(f"{number}/.gitignore", "\n".join(lines).encode()).read_bytes(), 1
        )
        for _ in range(30):
            steps = [str(number), *rng.choices(names[:4] * 3 + names, k=rng.randint(1, 4))]
            expected_paths.append(path := "/".join(steps))
            for end in range(2, len(steps) + 1):
                above = "/".join(steps[:end]).encode()
                if gitignore.is_ignored(patterns, above, is_folder=end < len(steps)):
                    found.add(path)
    asked = ["git", "check-ignore", "--no-index", "-z", "--stdin"]
    said = subprocess.run(
        asked,
        input="\0".join(expected_paths),
        cwd=desk.ws,
        env=desk.env,
        capture_output=True,
        text=True,
    )
    assert len(found) > 200
    assert found == set(said.stdout.split("\0")) - {""}


def _host(desk, script):
    result = desk.host("sh", "-ec", script)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def _changed(desk, work, workspace="."):
    """Returns the changed paths, and leaves the patch in the home folder."""
    code = """
        with disposable(workspace=workspace, mount_at="/workspace") as box:
            sh(box, work)
            changes = box.changes()
        open(os.environ["HOME"] + "/patch", "wb").write(changes.patch())
        print(*(each.path for each in changes))
        """
    return harness(desk, code, work=work, workspace=workspace).split()


_SUBMODULE = """
    git init -q ../lib; cd ../lib; echo '*.gen' > .gitignore; echo 1 > t.gen; git add -f .
    git commit -qm lib; cd ../project; git -c protocol.file.allow=always submodule -q add ../lib sub
"""
_LOGS = "echo '*.log' > .gitignore; echo 1 | tee keep.log old.log; git add -f .; git commit -qm log"
_SPLIT = "git -c splitIndex.maxPercentChange=100"
# For each case: the host's set-up, the workspace, the work, and the paths that it changes.
_CASES = {
    "split index": (
        f"{_LOGS}; git update-index --split-index; {_SPLIT} rm -q --cached old.log",
        ".",
        "echo 2 | tee -a keep.log old.log new.log",
        "keep.log",
    ),
    "index split inside": (
        _LOGS,
        ".",
        "echo 1 > f.log; git add -f f.log; git update-index --split-index",
        "f.log",
    ),
    "linked worktree": (
        f"{_LOGS}; git worktree add -q ../linked",
        "../linked",
        "echo 1 | tee f.log g.log own; git add -f f.log; git commit -m x\n"
        "echo own >> $(git rev-parse --git-path info/exclude)",
        "f.log",
    ),
    "SHA-256": (
        "rm -rf .git; git init -q --object-format=sha256; printf '\\0' | tee a b > /dev/null\n"
        f"{_LOGS}; git update-index --split-index",
        ".",
        r"printf '\0\1' >> a; rm b; printf '\0\2' > c; echo 2 >> keep.log",
        "a b c keep.log",
    ),
    "folders in the place of what has moved": (
        "mkdir d e; echo 1 > d/x; echo 2 > e/x; echo 3 > f; ln -s d dl",
        ".",
        "mv dl dl2; mv f f2; mkdir dl f; echo 4 | tee dl/y f/y; mv e/x x; rmdir e; mv x e",
        "dl dl/y dl2 e e/x f f/y f2",
    ),
    "the usual global ignore file": (
        "mkdir -p ~/.config/git; echo '*.swp' > ~/.config/git/ignore; echo '!b.swp' > .gitignore",
        ".",
        "touch a.swp b.swp",
        "b.swp",
    ),
    "core.excludesFile": (
        "echo '*.swp' > ~/mine; git config --global core.excludesFile '~/mine'",
        ".",
        "touch a.swp b",
        "b",
    ),
    "info/exclude edited inside": (
        "echo a > .git/info/exclude",
        ".",
        "echo b > .git/info/exclude; touch a b",
        "a",
    ),
    "a folder that ignored itself": (
        "mkdir -p .venv/lib; echo '*' > .venv/.gitignore; touch .venv/old .venv/lib/old",
        ".",
        "rm -r .venv; mkdir -p .venv/lib; echo 1 > .venv/new",
        ".venv/new",
    ),
    "core.fileMode": (
        "echo 1 > tool; git config core.fileMode false",
        ".",
        "echo 2 | tee -a tool new; chmod +x README tool new",
        "new tool",
    ),
}


@pytest.mark.parametrize("case", _CASES)
def test_the_patch_applies_and_agrees_with_git_inside(bubblewrap_desk, case):
    desk, (setup, workspace, work, paths) = bubblewrap_desk, _CASES[case]
    desk.make_repository()
    _host(desk, f"{setup}\n{_SPLIT} add -A; {_SPLIT} commit -q --allow-empty -m more")
    code = """
        with disposable(workspace=workspace, mount_at="/workspace") as box:
            sh(box, work)
            changes = box.changes()
            print(sh(box, "git add -A; git write-tree"), *(each.path for each in changes))
        os.chdir(workspace)
        subprocess.run(["git", "apply", "--index"], input=changes.patch(), check=True)
        """
    tree, *changed = harness(desk, code, work=work, workspace=workspace).split()
    assert changed == paths.split()
    assert desk.git("-C", workspace, "write-tree") == tree


def test_a_submodule_goes_by_its_own_index_and_patterns(bubblewrap_desk):
    desk = bubblewrap_desk
    desk.make_repository()
    _host(desk, f"{_LOGS}; {_SUBMODULE}")
    work = "cd sub; echo 2 | tee -a t.gen new.gen added.gen new.log; git add -f added.gen"
    assert _changed(desk, work) == ["sub/added.gen", "sub/new.log", "sub/t.gen"]
    assert _changed(desk, "echo 2 | tee -a t.gen new.gen", "sub") == ["t.gen"]
    _host(desk, "cd sub; git apply ~/patch")
    assert desk.git("-C", "sub", "diff", "--name-only") == "t.gen"
    assert _changed(desk, "rm -r sub") == ["sub/.gitignore", "sub/t.gen"]


def test_a_subfolder_goes_by_the_repository_around_it(bubblewrap_desk):
    desk = bubblewrap_desk
    desk.make_repository()
    desk.write(".gitignore", "__pycache__/\n*.log\n/a/src/built\n/top\n/scratch/*\n")
    desk.write("a/.gitignore", "src/*.tmp\n")
    desk.write(".git/info/exclude", "private\n")
    _host(desk, "mkdir a/src scratch; echo 1 | tee a/src/keep.log a/src/old; git add -f a")
    work = """
        mkdir __pycache__; echo 2 | tee -a __pycache__/a keep.log new.log built top x.tmp private
        mv old new
    """
    assert _changed(desk, work, "a/src") == ["keep.log", "new", "old", "top"]
    _host(desk, "git apply --cached --directory=a/src ~/patch")
    tree = desk.git("write-tree")
    _host(desk, f"cd a/src; {work}\ngit add -A .")
    assert desk.git("write-tree") == tree
    assert _changed(desk, "touch result", "scratch") == ["result"]


def test_git_files_made_inside_lead_to_nothing_of_the_hosts(bubblewrap_desk):
    desk = bubblewrap_desk
    desk.make_repository()
    _host(desk, f"cd {desk.sibling}; git init -q; echo '*' > .git/info/exclude")
    work = f"""
        mkdir a b c d e; touch a/x b/x c/x d/x e/x; echo 'gitdir: {desk.sibling}/.git' > a/.git
        echo 'gitdir: {"../" * 20}{desk.sibling}/.git' > b/.git; ln -s {desk.sibling}/.git c/.git
        mkfifo d/.git; printf 'gitdir: \\0' > e/.git
    """
    assert _changed(desk, work) == ["a/x", "b/x", "c/x", "d/x", "e/x"]


@pytest.mark.parametrize("name", ["index", "sharedindex.*"])
def test_a_huge_index_is_an_error(here, name):
    here.make_repository()
    with cerco.Sandbox(disposable=True) as box:
        work = f"{_LOGS}; git update-index --split-index; truncate -s 1T .git/{name}"
        box.run(work, shell=True, check=True)
        with pytest.raises(cerco.ChangesError, match="indexes"):
            box.changes()


def test_a_checkpoints_patch_names_blobs_as_the_repository_does(here):
    here.git("init", "-q", "--object-format=sha256")
    changes = cerco.run(r"printf '\0' > a", shell=True, checkpoint=True).changes
    here.git("apply", "--cached", input=changes.patch().decode())
    assert here.git("rev-parse", ":a") == here.git("hash-object", "a")


def test_a_result_outlives_changes_that_cannot_be_read(here):
    result = cerco.run("truncate -s 2G disk.img; echo done; exit 3", shell=True, disposable=True)
    assert (result.returncode, result.stdout) == (3, b"done\n")
    assert "unreadable" in repr(result)
    for use in (len, list, bool, lambda changes: changes.patch()):
        with pytest.raises(cerco.ChangesError, match=r"disk\.img.*1 GiB"):
            use(result.changes)


def test_a_closed_sandbox_has_no_changes_and_no_forks(here):
    box = cerco.Sandbox(disposable=True)
    box.close()
    for act in (box.changes, box.fork):
        with pytest.raises(cerco.SandboxClosedError, match="was closed"):
            act()


def test_an_index_that_another_account_wrote_is_read(bubblewrap_desk, need):
    need("newuidmap")
    bubblewrap_desk.give_subordinate_ids()
    code = """
        with disposable(accounts=True, user="root", mount_at="/workspace") as box:
            sh(box, "umask 077; git init -q; echo '*' > .gitignore; touch a b; git add -f a")
            sh(box, "chown -R 1234 .git")
            print(*(each.path for each in box.changes()))
        """
    assert harness(bubblewrap_desk, code) == "a\n"
