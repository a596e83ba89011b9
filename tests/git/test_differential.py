"""Seeded sequences of real git commands must end the same inside a sandbox as outside.

Both sides start from the same bytes at the same path, with the clock fixed, so even the names of
the commits must agree. `CERCO_TEST_EXAMPLES` asks for more sequences.
"""

import difflib
import os
import random
import re
import shutil

import pytest

SEEDS = range(int(os.environ.get("CERCO_TEST_EXAMPLES", "3")))
USERS = ("root", "nobody") if os.getuid() == 0 else ("user",)
RUNS, STEPS = 3, 14

# The person's history. Each branch changes other start-up files, so that no merge needs a version
# of one that is in none of their commits.
SET_UP = r"""
set -e
git config --global protocol.file.allow always
git config --global advice.detachedHead false
put() { mkdir -p "$(dirname "$1")"; printf '%s\n' "$2" > "$1"; }
save() { git add -A; git commit -qm "$1"; }
hook() { put "$1" "#!/bin/sh
echo $2 >> \"\$(git rev-parse --git-common-dir)/ran\""; chmod +x "$1"; }

git init -qb main ../library
(cd ../library; put code one; save one; put .vscode/tasks.json '{"a": 1}'; save two
 put .vscode/tasks.json '{"a": 2}'; save three)
git tag bare
for name in a b c; do put src/$name $name; done
put .gitignore .worktrees; put .mcp.json '{"v": 1}'
put .vscode/settings.json '{"python.path": "a"}'
put .vscode/notes one; put .envrc 'export A=1'; put tidy.sh 'cat'
put .gitattributes 'src/c filter=tidy'
hook .githooks/pre-commit first; save start-up; git tag plain
put cerco.toml 'files = { deny = ["../nothing"] }'; git submodule -q add "$PWD/../library" deps/lib
save more
git switch -qc editor
put .vscode/settings.json '{"python.path": "b"}'; put .vscode/tasks.json '{}'
put src/a editor; save editor
git switch -qc agents main
put .mcp.json '{"v": 2}'; hook .claude/hooks/check check; put .envrc 'export A=2'
put src/b x; save agents
git switch -qc hooks main
hook .githooks/pre-commit second; hook .githooks/post-commit post; put tidy.sh 'cat -'; save hooks
git switch -qc policy main
put cerco.toml 'files = { deny = ["../other"] }'; git -C deps/lib checkout -q HEAD~; save policy
git switch -q main; git submodule -q update
git clone -q --bare . remote.git; echo remote.git >> .git/info/exclude
echo copy >> .git/info/exclude
git remote add origin "$PWD/remote.git"; git fetch -q; git branch -qD agents
git worktree add -qb side .worktrees/side editor
git config filter.tidy.clean 'sh ./tidy.sh'; git config core.hooksPath .githooks
git config alias.mine '!true'
put .cursor/mcp.json '{"untracked": 1}'; put opencode.json '{"untracked": 2}'
"""

BRANCHES = ("main", "editor", "agents", "hooks", "policy", "topic", "origin/hooks")
COMMANDS = (
    *["git switch {branch}", "git checkout {branch}"] * 2,
    *["echo {n} >> src/{file}; git commit -am {n}"] * 2,
    "echo {n} > new{n}; git add new{n}; git commit -m {n}",
    "echo {n} >> src/{file}",
    "git checkout plain", "git checkout bare", "git checkout -", "git checkout -f {branch}",
    "git switch -c topic", "git branch -m topic renamed", "git branch -D topic",
    "git merge --no-edit {branch} || git merge --abort",
    "git rebase {branch} || git rebase --abort",
    "git rebase -x true {branch} || git rebase --abort",
    "git cherry-pick {branch} || git cherry-pick --abort",
    "git revert --no-edit HEAD || git revert --abort",
    "git reset --hard {branch}", "git reset HEAD~", "git restore -s {branch} .",
    "git stash", "git stash -u", "git stash -u; git stash pop", "git stash pop", "git clean -fd",
    "git add -A; git commit -m all{n}", "git commit --amend -m {n}", "git tag t{n}",
    "git rm .mcp.json", "git rm -r .vscode", "git mv src/a .vscode/a", "git mv .vscode/notes src",
    "git mv .mcp.json mcp.json", "git mv .githooks old-hooks", "git mv deps/lib lib",
    "git remote add r{n} https://example.com/{n}.git", "git remote rename origin up",
    "git push -u origin HEAD", "git fetch origin", "git pull --no-rebase --ff-only",
    "git branch -u origin/main", "git config user.name N{n}", "git config pull.rebase true",
    "git submodule update --init", "git submodule deinit -f --all", "git submodule sync",
    "git -C deps/lib checkout HEAD~", "git -C deps/lib switch -c b{n}", "git rm -f deps/lib",
    "git submodule add $PWD/../library deps/l{n}",
    "git worktree add .worktrees/w{n} {branch}", "git worktree remove --force .worktrees/side",
    "git worktree move .worktrees/side .worktrees/moved", "git worktree prune",
    "git -C .worktrees/side checkout --detach hooks", "git clone . copy",
    "git sparse-checkout set src", "git sparse-checkout disable", "git gc", "git pack-refs --all",
)  # fmt: skip
STATE = """
git status --porcelain --branch; git rev-parse HEAD; git for-each-ref; git stash list
git config --local --list; git worktree list --porcelain; git submodule status; git ls-files -s
cat .git/ran
"""
TREE = """
find . -name .git -prune -o -name remote.git -prune -o -printf '%y %m %p\\n' | sort
find . -name .git -prune -o -name remote.git -prune -o -type f -print | sort | xargs cksum
"""


def scripts_for(seed):
    chance = random.Random(seed)

    def step(n):
        fields = {"branch": chance.choice(BRANCHES), "file": chance.choice("abc"), "n": n}
        command = chance.choice(COMMANDS).format(**fields)
        look = "git status --porcelain 2>&1; git rev-parse HEAD"
        return f"({command}) > /dev/null 2>&1; echo '{command}:' $?; {look}"

    return ["\n".join(step(run * STEPS + n) for n in range(STEPS)) for run in range(RUNS)]


def outcome(desk, scripts, run):
    lines = []
    for script in scripts:
        result = run(script)
        # A conflict is in nobody's commit, and is held until the command after it aborts.
        if "undid" in result.stderr:
            assert "nothing is held" in desk.cerco("diff", "--held").stderr, result.stderr
        lines += result.stdout.splitlines()
        lines += desk.host("sh", "-c", STATE + TREE).stdout.splitlines()
    return lines


@pytest.mark.lengthy
@pytest.mark.parametrize("seed", SEEDS)
def test_a_sequence_of_git_commands_ends_the_same_inside_as_outside(
    desk_on, accounts, backend, with_git, seed
):
    with desk_on(accounts(USERS[seed % len(USERS)]), backend) as d:
        with_git(d).env |= dict.fromkeys(
            ("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), "1700000000 +0000"
        )
        d.make_repository()
        made = d.host("sh", "-c", SET_UP)
        assert made.returncode == 0, made.stderr
        d.host("cp", "-a", d.ws, d.root / "start")
        scripts = [f"export GIT_ALLOW_PROTOCOL=file\n{script}" for script in scripts_for(seed)]
        outside = outcome(d, scripts, lambda script: d.host("sh", "-c", script))
        shutil.rmtree(d.ws)
        d.host("cp", "-a", d.root / "start", d.ws, cwd=d.root)
        library = str(d.ws.with_name("library"))
        assert outcome(d, scripts, lambda script: d.sh(script, "--read", library)) == outside


# A colleague changes, adds and nests files that the host would run. Their commits arrive in a
# bundle, so none of these versions is the person's, and each is held.
COLLEAGUE = r"""
set -e
put() { mkdir -p "$(dirname "$1")"; printf '%s\n' "$2" > "$1"; }
save() { git add -A; git commit -qm "$1"; }
for name in a b c; do put src/$name $name; done
put .mcp.json '{"v": 1}'; put .githooks/pre-commit '#!/bin/sh'; chmod +x .githooks/*; save start
git config core.hooksPath .githooks
git clone -q . ../theirs; cd ../theirs
put .mcp.json '{"version": 2}'; put .vscode/tasks.json '{"new": 1}'; save one; git branch one
put .claude/hooks/deep/check 'true'; chmod +x .claude/hooks/deep/check
put cerco.toml 'files = { deny = ["../nothing"] }'
put .githooks/pre-commit '#!/bin/sh -e'; put .mcp.json '{"v": 3}'; save two; git branch two
ln -s README .gdbinit; save link; git branch link
git bundle create -q ../project/.git/theirs one two link
"""
BRINGING = (
    "git pull --no-rebase --no-edit .git/theirs {tip}", "git pull --rebase .git/theirs {tip}",
    "git pull --rebase --autostash .git/theirs {tip}", "git merge --no-edit theirs/{tip}",
    "git rebase theirs/{tip}", "git checkout --detach theirs/{tip}", "git checkout main",
    "git reset --hard theirs/{tip}", "git reset --hard main", "git cherry-pick theirs/one",
    "git checkout theirs/{tip} -- .mcp.json .vscode; git stash; git stash pop --index",
    "git checkout -b b{n} theirs/{tip}", "git merge --no-edit theirs/link",
)  # fmt: skip
COMMITTING = (
    "git commit -am {n}", "git add -A; git commit -m {n}", "git commit -m {n} .",
    "git stash -u; git stash pop; git commit -am {n}", "touch -c .mcp.json; git commit -am {n}",
    "rm .mcp.json; git commit -am {n}", "git rm -r .vscode; git commit -am {n}",
    "git mv .vscode code{n}; git commit -am {n}",
    "mv .mcp.json m{n}; git add -A; git commit -m {n}",
    "rm -r .mcp.json .vscode; git checkout -- .", "rm .mcp.json; git stash; git commit -am {n}",
    "git commit -a --amend -m {n}", "git commit -am {n}; git revert --no-edit HEAD",
    "git clean -fd; git restore .", "git reset --soft HEAD~; git commit -am {n}",
)  # fmt: skip
HISTORY = "git status --porcelain; git rev-parse HEAD; git stash list; git ls-files -s"


@pytest.mark.lengthy
@pytest.mark.parametrize("seed", SEEDS)
def test_a_colleagues_start_up_files_are_held_and_no_commit_reverts_them(
    desk_on, accounts, backend, with_git, seed
):
    chance = random.Random(seed)

    def step(n):
        bring = chance.choice(BRINGING).format(tip=chance.choice(("one", "two")), n=n)
        if "cherry-pick" in bring or "merge" in bring or "rebase" in bring:
            bring += " || git rebase --abort || git reset --hard"
        commit = chance.choice(COMMITTING).format(n=n)
        # Under landlock a held version that is only staged goes into a commit only from the index.
        if backend == "landlock" and "--index" in bring and re.search(r" \.$|stash pop", commit):
            bring += f"; git commit -m b{n}"
        # Nothing comes between the two that would give the guard time.
        own = f"echo {n} > src/{n}; git add src; git commit -m s{n}"
        line = f"{own}; {bring}; echo >> src/{n}; {commit}"
        return f"({line}) > /dev/null 2>&1; echo '{line}:' $?; {HISTORY}"

    fetch = "git fetch -q .git/theirs 'refs/heads/*:refs/remotes/theirs/*'\n"
    scripts = [fetch + "\n".join(step(run * 4 + n) for n in range(4)) for run in range(2)]
    scripts.append("git reset -q --hard theirs/link")

    def lines_of(run):
        lines = []
        for n, script in enumerate(scripts):
            lines += run(script).stdout.splitlines()
            on_host = f"echo {n} >> src/b; git commit -qam host; {HISTORY}; git ls-files -v src"
            lines += d.host("sh", "-c", on_host).stdout.splitlines()
        return lines

    with desk_on(accounts(USERS[seed % len(USERS)]), backend) as d:
        with_git(d).env |= dict.fromkeys(
            ("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), "1700000000 +0000"
        )
        d.make_repository()
        made = d.host("sh", "-c", COLLEAGUE)
        assert made.returncode == 0, made.stderr
        d.host("cp", "-a", d.ws, d.root / "start")
        outside = lines_of(lambda script: d.host("sh", "-c", script))
        tree = d.host("sh", "-c", f"git status -s\n{TREE}git ls-files -v").stdout
        shutil.rmtree(d.ws)
        d.host("cp", "-a", d.root / "start", d.ws, cwd=d.root)
        inside = lines_of(d.sh)
        assert inside == outside, "\n".join(difflib.unified_diff(outside, inside))
        # The stand-in is the person's version, and is blank only after a command has removed that.
        was_removed = re.search(r"(rm|rm -r|mv) \.mcp\.json", "".join(scripts))
        stand_ins = ['{"v": 1}\n', *(["{}\n"] if was_removed else [])]
        assert (d.ws / ".mcp.json").read_text() in stand_ins
        assert d.cerco("apply", "--held").returncode == 0
        assert d.host("sh", "-c", f"git status -s\n{TREE}git ls-files -v").stdout == tree
