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
