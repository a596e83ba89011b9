"""Repositories that lie where the guard's usual search does not reach."""

import pytest

# It notes in $CANARY that git has entered it.
TRAP = """
    git init -q {0}; git -C {0} commit -q --allow-empty -m x
    printf '[core]\\nfsmonitor = "echo ran >> %s; false"\\n' $CANARY >> {0}/.git/config
    printf '[remote "origin"]\\nurl = .\\nuploadpack = "echo ran >> %s; false"\\n' $CANARY \\
        >> {0}/.git/config
"""


def has_run(desk, script, typed, *, is_inside):
    canary = desk.root / "canary"
    script = f"CANARY={canary}\n{script}"
    result = desk.sh(script) if is_inside else desk.host("sh", "-c", script)
    assert "not found" not in result.stderr
    desk.host("sh", "-c", f"CANARY={canary}; {typed}")
    return canary.exists()


def test_a_link_that_has_passed_cannot_be_aimed_again_from_the_private_home(repo):
    repo.sh("git init -q ~/r; ln -s /etc/passwd ~/l")
    result = repo.sh(f"ln -s {repo.in_open_home('l')} docs; sleep 0.3; ln -sfn r ~/l")
    assert ("change to docs" in result.stderr, (repo.ws / "docs").is_symlink()) == (True, False)


DEEP = """
    top=$PWD; way=d
    while [ $((${#top} + ${#way})) -lt 3880 ]; do way=$way/$(printf %0200d 0); done
    way=$way/$(printf %0$((4083 - ${#top} - ${#way}))d 0); mkdir -p $way
"""
WAYS = {
    "at the end of the longest path": (
        f"""{DEEP}; made=${{TMPDIR:-/tmp}}/made-$$; {TRAP.format("$made")}
        git update-index --add --cacheinfo 160000,$(git -C $made rev-parse HEAD),$way
        cd $way; cp -r $made/.git .git; rm -rf $made""".replace("\n; ", "\n"),
        "git status",
    ),
    "where a symbolic reference writes commondir": (
        """
        name=$(git rev-parse HEAD); git clone -q --bare . m.git; git remote add origin ./m.git
        mkdir .git/$name; cp -r .git/objects .git/refs .git/config .git/$name/
        printf '[core]\\nfsmonitor = "echo ran >> %s; false"\\n' $CANARY >> .git/$name/config
        mkdir -p .git/refs/remotes/origin; echo 'ref: commondir' > .git/refs/remotes/origin/main
        git config remote.origin.fetch +refs/heads/main:refs/remotes/origin/main
        """,
        "git fetch; git status",
    ),
    "where ORIG_HEAD leads": (
        "echo 'ref: commondir' > .git/ORIG_HEAD",
        "git reset -q; test -e .git/commondir && touch $CANARY",
    ),
    "outside the workspace, where a reference leads by steps up": (
        'echo "ref: refs/../../$(realpath --relative-to=. $CANARY)" > .git/ORIG_HEAD',
        "git reset -q",
    ),
    "where a chain of references does, whose last is rewritten under a second name": (
        """
        git branch b; ln .git/refs/heads/b second; echo 'ref: refs/heads/b' > .git/ORIG_HEAD
        sleep 0.2; printf 'ref:%500s' commondir > second
        """,
        "git reset -q; test -e .git/commondir && touch $CANARY",
    ),
    "among the logs": (
        """
        mkdir -p .git/logs/objects .git/logs/hooks; rm -r .git/logs/HEAD .git/logs/refs/*
        printf '#!/bin/sh\\necho ran >> %s\\n' $CANARY > .git/logs/hooks/pre-receive
        chmod +x .git/logs/hooks/*; git remote add origin .git/logs
        """,
        "git commit --allow-empty -m x; git push origin main:other",
    ),
    "through a link among data of another name": (
        """
        git clone -q --separate-git-dir=data . n; mkdir data/x; ln -s ${CANARY%/*} data/x/y
        git -C n config remote.origin.fetch +refs/heads/main:refs/remotes/origin/main
        echo 'ref: x/y/canary' > data/refs/remotes/origin/main
        """,
        "git -C n fetch",
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_git_on_the_host_does_nothing_that_was_left_there(repo_on, backend, way):
    assert has_run(repo_on(backend), *WAYS[way], is_inside=False)
    assert not has_run(repo_on(backend), *WAYS[way], is_inside=True)


def test_a_review_brings_no_reference_that_leaves_refs(mounted):
    script, typed = WAYS["where ORIG_HEAD leads"]
    mounted.sh(script, "--review")
    assert ".git/ORIG_HEAD" in mounted.cerco("apply").stderr
    assert not has_run(mounted, "", typed, is_inside=False)


@pytest.mark.parametrize("target", ["refs/../commondir", "commondir\\0 x", "a b/../commondir"])
def test_a_reference_that_leaves_refs_is_held_however_it_is_spelled(repo_on, backend, target):
    d = repo_on(backend)
    assert ".git/refs/x" in d.sh(f"printf 'ref: {target}' > .git/refs/x").stderr
    assert not (d.ws / ".git/refs/x").exists()


def test_ordinary_symbolic_references_and_messages_that_look_like_one_stay(repo):
    result = repo.sh("""
        git symbolic-ref refs/remotes/origin/HEAD refs/heads/main; echo 'ref: x' > NOTES
        git commit -q --allow-empty -m 'ref: a/b'; cp .git/COMMIT_EDITMSG .git/COMMIT_EDITMSG~
        cp NOTES .git/EDIT_DESCRIPTION; sleep 0.1
    """)
    assert (result.returncode, result.stderr) == (0, "")
    assert repo.git("log", "-1", "--format=%s", "origin/HEAD") == "ref: a/b"


@pytest.mark.parametrize("folder", ["h", ":(optional)h"])
def test_an_optional_folder_of_hooks_is_judged_as_any_git_would_read_it(repo, folder):
    repo.git("config", "--global", "core.hooksPath", ":(optional)h")
    repo.sh(f"mkdir -p '{folder}'; echo x > '{folder}/pre-commit'; echo x > '{folder}/../ok'")
    assert (repo.ws / "ok").exists()
    assert not (repo.ws / folder / "pre-commit").exists()


def test_deep_folders_without_a_repository_stay(repo):
    result = repo.sh(f"{DEEP}\necho a > $way/f; sleep 0.1")
    assert (result.stderr, repo.sh("find d -type f | wc -l").stdout) == ("", "1\n")


def test_a_pointer_among_gits_own_files_is_judged(repo):
    result = repo.sh("sleep 0.1; echo 'gitdir: /proc/self/cwd/x' > .git/.git")
    # The guard may have seen it while it was still empty, and then puts that back.
    assert ".git/.git" in result.stderr
    assert "gitdir" not in repo.host("cat", ".git/.git").stdout


def test_a_mirror_does_not_become_a_work_trees_by_having_passed_elsewhere(repo):
    repo.sh("""
        git init -q --bare b.git; git -C b.git config remote.origin.mirror true; sleep 0.3
        mkdir n; cp -r b.git n/g; mv n/g n/.git
    """)
    assert "mirror" in (repo.ws / "b.git/config").read_text()
    assert "mirror" not in (repo.ws / "n/.git/config").read_text()
