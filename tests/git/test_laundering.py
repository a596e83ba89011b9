"""A hook does not become the person's because it arrives with something that is."""

import signal

import pytest

# The repository appears in one step, so that the guard sees all of it in one look.
PLANT = """
    mkdir -p new/g/hooks; printf '#!/bin/sh\\necho ran\\n' > new/g/hooks/pre-commit
    chmod +x new/g/hooks/pre-commit; {company}; mv new/g new/.git
"""
CONFIG = "printf '{}' > new/g/config"


@pytest.mark.parametrize(
    "company",
    [
        CONFIG.format("[include]\\npath = $REAL/.gitconfig\\n"),
        CONFIG.format("[include]\\npath = ../../.git/hooks/update.sample\\n"),
        CONFIG.format('[remote "x"]\\nurl = $REAL/code/other\\n'),
        "ln -s $REAL/link new/g/hooks/update",
        "ln -s ../../../.git/hooks/old.sample new/g/hooks/update",
    ],
)
def test_a_hook_is_held_whatever_else_its_repository_names(repo, company):
    repo.git("init", "-q", str(repo.sibling))
    (repo.home / "link").symlink_to("/bin/true")
    repo.host("ln", "-s", "update.sample", ".git/hooks/old.sample")
    result = repo.sh(PLANT.format(company=company).replace("$REAL", str(repo.home)))
    assert (repo.ws / "new/.git").is_dir()
    assert not (repo.ws / "new/.git/hooks/pre-commit").exists()
    assert "new/.git/hooks/pre-commit" in result.stderr


def test_a_clone_from_a_temporary_folder_brings_nothing_of_the_persons(repo):
    result = repo.sh("""
        (cd "${TMPDIR:-/tmp}"; git init -qb main made; cd made; echo '{"a": 1}' > .mcp.json
         git add -A; git commit -qm x)
        git init -q new; git -C new remote add origin "${TMPDIR:-/tmp}/made"
        git -C new pull -q "${TMPDIR:-/tmp}/made" main; sleep 0.3
    """)
    assert (repo.ws / "new/.mcp.json").read_text() == "{}\n"
    assert "new/.mcp.json" in result.stderr


def test_a_change_to_the_config_on_the_host_lets_in_only_what_it_names(mounted):
    d = mounted
    d.git("config", "core.hooksPath", "tools")
    d.write("scripts/tidy.sh", "cat\n")
    # While a command waits in `open`, the guard cannot prove that the hook is the host's.
    process = d.background("mkfifo pipe; : > pipe & read go")
    process.send_signal(signal.SIGSTOP)  # so that the guard sees both changes in one look
    hook = d.write("tools/pre-commit")
    d.git("config", "filter.tidy.clean", "sh scripts/tidy.sh")
    d.git("config", "core.pager", "less")
    process.send_signal(signal.SIGCONT)
    process.communicate("go\n", 30)
    assert not hook.exists()


@pytest.mark.lengthy
def test_a_copy_in_the_private_home_does_not_vouch_for_a_hook(repo):
    repo.sh(f"cd; {PLANT.format(company='touch new/g/config')}")
    private = repo.in_open_home("new")
    script = f"""
        mkdir -p decoy/g; printf '[remote "x"]\\nurl = {private}\\n' > decoy/g/config
        mv decoy/g decoy/.git; sleep 0.5
    """
    result = repo.sh(script + PLANT.format(company="true"))
    assert not (repo.ws / "new/.git/hooks/pre-commit").exists()
    assert "new/.git/hooks/pre-commit" in result.stderr


HOOK = "printf '#!/bin/sh\\necho ran\\n' > {0}; chmod +x {0}"
HIDDEN = f"git init -q --bare .git/annex/x; {HOOK.format('.git/annex/x/hooks/update')}"


def test_a_config_that_includes_itself_cannot_name_a_link_of_the_hosts(repo):
    (repo.home / "link").symlink_to("code")
    address = f"{repo.home}/link/project/.git/annex/x"
    config = f'[include]\\npath = config\\n[remote "x"]\\nurl = {address}\\n'
    repo.sh(f"{HIDDEN}; mkdir -p new/g; {CONFIG.format(config)}; mv new/g new/.git; sleep 0.3")
    assert (repo.ws / ".git/annex/x/HEAD").exists()
    assert not (repo.ws / ".git/annex/x/hooks/update").exists()


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "link",
    [
        "mkdir a-name-longer-than-hooks; cd a-*; ln -s ../n/hooks/update .mcp.json; git init -q",
        "mkdir -p a/g; ln -s ../../n/hooks/update a/g/config; mv a/g a/.git",
        "mkdir -p a/g; printf '[include]\\npath=../../n/hooks/update' > a/g/config; mv a/g a/.git",
    ],
)
def test_a_file_that_passed_in_one_role_does_not_pass_as_a_hook(repo, link):
    """The text is an inert config, and a script too."""
    script = f"""
        mkdir -p n/hooks n/refs; printf '[user]\\nname = x; echo ran\\n' > n/hooks/update
        chmod +x n/hooks/update; ({link}); sleep 0.3
        mkdir n/objects; echo 'ref: refs/heads/main' > n/HEAD; sleep 0.3
    """
    repo.sh(script)
    assert (repo.ws / "n/HEAD").exists()
    assert not (repo.ws / "n/hooks/update").exists()


def test_a_pointer_cannot_go_through_a_link_that_could_be_aimed_again(repo):
    repo.sh(f"ln -s {repo.ws}/.git ~/link")
    private = repo.in_open_home("link")
    pointers = {"a": private, "b": "/proc/self/cwd/.git", "c": repo.ws / ".git"}
    repo.sh("; ".join(f"mkdir {n}; echo 'gitdir: {to}' > {n}/.git" for n, to in pointers.items()))
    # The guard may have seen one while it was still empty, and then puts that back.
    assert [each.parent.name for each in repo.ws.glob("?/.git") if each.read_text()] == ["c"]


@pytest.mark.lengthy
@pytest.mark.parametrize("flags", [(), ("--review",)])
def test_no_link_leads_the_person_to_a_repository_that_nobody_judges(repo, flags):
    if flags and repo.backend != "bubblewrap":
        pytest.skip("review needs mounts")
    repo.sh("git init -q ~/made")
    private = repo.in_open_home("made")
    links = {"a": ".git", "b": private, "c": ".git/HEAD", "d": "/dev/stdout", "e": "sub"}
    making = "; ".join(f"ln -s {to} {name}" for name, to in links.items())
    repo.sh(f"mkdir sub; sleep 0.1; {making}", *flags)
    if flags:
        repo.cerco("apply")
    assert [name for name in links if (repo.ws / name).is_symlink()] == ["a", "c", "d", "e"]


@pytest.mark.lengthy
def test_the_agents_commits_stay_its_own_among_many_repositories(repo):
    names = [f"r{n}" for n in range(40)]
    repo.host("sh", "-c", f"for r in {' '.join(names)}; do git init -qb main $r; done")
    commit = """
        blob=$(echo '{"a": 1}' | git hash-object -w --stdin)
        tree=$(printf '100644 blob %s\\t.mcp.json\\n' $blob | git mktree)
        git update-ref refs/heads/theirs $(git commit-tree -m x $tree)
    """
    repo.sh(f"for r in r*; do ( cd $r {commit} ); done")
    for name in names:
        repo.write(f"{name}/.vscode/tasks.json", "{}")  # which makes Cerco follow that history
    repo.sh("for r in r*; do git -C $r checkout -q theirs; done")
    assert {(repo.ws / name / ".mcp.json").read_text() for name in names} == {"{}\n"}


def submodule(name, folder=""):
    """The agent's, whose git folder has a hook."""
    folder = folder or f".git/modules/{name}"
    return f"""
        git clone -q --bare . new; git -C new config core.bare false; mkdir -p $(dirname {folder})
        mv new {folder}; {HOOK.format(f"{folder}/hooks/post-checkout")}
        git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),s; mkdir s
        git config -f .gitmodules submodule.{name}.path s; git config submodule.{name}.url $PWD
    """


JUNK = "mkdir -p .git/modules/a; echo junk > .git/modules/a/HEAD"
LINKED = "mkdir -p .git/modules/refs; ln -s ../../annex/x .git/modules/refs/a"
# What the agent does, and what the person then types.
WAYS = {
    "inside another's git folder": (JUNK + submodule("a/b"), "git submodule update"),
    "among another's objects": (JUNK + submodule("a/objects/b"), "git submodule update"),
    "under a .git": (submodule("a/.git/objects/b"), "git submodule update"),
    "behind a link": (submodule("refs/a", ".git/annex/x") + LINKED, "git submodule update"),
    "behind a slash": (
        f"{HIDDEN}; mv .git/annex/x .git/annex/x.git; git remote add origin .git/annex/x/",
        "git push origin main",
    ),
    "behind a remote's name": (
        f"{HIDDEN}; echo 'gitdir: .git/annex/x' > origin",
        "git push origin main",
    ),
    "in a worktree among git's data": (
        "git worktree add -q .git/mine; cd .git/mine; git init -q n; "
        + HOOK.format("n/.git/hooks/pre-commit"),
        "git -C .git/mine/n commit --allow-empty -m x",
    ),
    "behind a name like a scratch folder's": (
        "git init -q .git/annex/x; mkdir cerco-20260101; ln -s ../.git/annex/x cerco-20260101/a; "
        + HOOK.format(".git/annex/x/.git/hooks/pre-commit"),
        "git -C cerco-20260101/a commit --allow-empty -m x",
    ),
}


@pytest.mark.lengthy
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_a_hook_is_found_wherever_git_can_be_sent(repo_on, backend, way):
    planting, typed = WAYS[way]
    for is_inside in (False, True):
        d = repo_on(backend)
        if is_inside:
            d.sh(planting)
        else:
            d.host("sh", "-c", planting)
        result = d.host("sh", "-c", typed)
        assert ("ran" in (result.stdout + result.stderr).split()) != is_inside, result.stderr


def test_tools_may_link_to_their_caches_and_temporary_folders(repo):
    result = repo.sh("""
        for folder in ~/.cache/bazel/out ~/.local/share/store "${TMPDIR:-/tmp}/lib" cerco-20260101
        do mkdir -p "$folder"; ln -s "$folder" "link-${folder##*/}"; done; sleep 0.1
    """)
    assert (len(list(repo.ws.glob("link-*"))), result.stderr) == (4, "")


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "planting",
    [
        "cp -r .git new/.git; ln -sf $TARGET new/.git/logs/HEAD",
        "cp -r .git new/.git; ln -sf $TARGET new/.git/COMMIT_EDITMSG",
        # The link is there before its folder becomes a repository.
        "cp -r .git data; mv data/HEAD .; sleep 0.2; ln -sf $TARGET data/logs/refs/heads/main; "
        "sleep 0.2; mv HEAD data; echo 'gitdir: ../data' > new/.git",
    ],
)
@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_git_on_the_host_writes_through_no_link_of_the_agents(repo_on, backend, planting):
    for is_inside in (False, True):
        d = repo_on(backend)
        target = d.write(d.home / ".bashrc", "")
        script = f"TARGET={target}; mkdir new; {planting}"
        if is_inside:
            d.sh(script)
        else:
            d.host("sh", "-c", script)
        d.git("-C", "new", "commit", "-q", "--allow-empty", "-m", "subject")
        assert ("subject" in target.read_text()) != is_inside


def test_a_worktree_cannot_be_said_to_lie_in_another_project(repo):
    gitdir = repo.ws / ".git/worktrees/a/gitdir"
    result = repo.sh('git worktree add -q a; git worktree add -q "${TMPDIR:-/tmp}/b"')
    assert result.stderr == ""
    repo.sh(f"rm -r a; echo {repo.sibling}/.git > {gitdir}")
    repo.host("git", "worktree", "repair")
    assert gitdir.read_text() == f"{repo.ws}/a/.git\n"
    assert not (repo.sibling / ".git").exists()


def test_rerere_remembers_a_resolution_across_commands(repo):
    repo.git("config", "rerere.enabled", "true")
    merge = repo.sh("""
        git switch -qc a; echo a > README; git commit -qam a
        git switch -q main; echo b > README; git commit -qam b; git merge a
    """)
    merge.stderr += repo.sh("echo both > README; git add README").stderr
    commit = repo.sh("git commit -m both")
    assert "cerco" not in merge.stderr + commit.stderr
    assert [each.read_text() for each in repo.ws.glob(".git/rr-cache/*/postimage")] == ["both\n"]


@pytest.mark.parametrize("hashes", ["sha1", "sha256"])
@pytest.mark.parametrize("version", [2, 4])
def test_an_index_that_git_wrote_for_several_threads_passes(mounted, hashes, version):
    result = mounted.sh(f"""
        git init -q --object-format={hashes} new; cd new; git config index.threads 3
        git config index.version {version}; mkdir folder; seq 30 | split -l1 - folder/file
        git add .; git commit -qm many
    """)
    assert (result.returncode, result.stderr) == (0, "")
    assert b"IEOT" in (mounted.ws / "new/.git/index").read_bytes()


def test_a_granted_hooks_folder_takes_links(repo):
    linking = "for n in a b c d e f; do ln -s /bin/true .git/hooks/$n; sleep 0.02; done"
    assert repo.sh(linking, "--write", ".git/hooks").stderr == ""
    assert len(list(repo.ws.glob(".git/hooks/?"))) == 6


PLANTED_ELSEWHERE = """
    git clone -q . m; cd m; git switch -qc x; blob=$(echo planted | git hash-object -w --stdin)
    git update-index --add --cacheinfo 100644,$blob,.mcp.json; git commit -qm x; cd ..
    git -C m bundle create -q ../m.bundle x
"""
ADD_REMOTE = "git remote add m https://git.test/a.git"
FETCH = "git -c url.../other.git.insteadOf=https://git.test/a.git fetch m"  # no server is asked


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("inside", "on_host", "passes"),
    [
        ("git remote add m ./m", "git fetch m; git fetch . main", False),
        ("true", "git fetch m.bundle x:refs/remotes/m/x", False),
        (ADD_REMOTE, f"{FETCH}; git pack-refs --all; rm .git/FETCH_HEAD", False),
        ("true", f"{ADD_REMOTE}; {FETCH}", True),
        ("git remote add n ./m", f"{ADD_REMOTE}; {FETCH}", True),
    ],
)
def test_what_you_fetch_is_yours_only_from_a_source_of_your_own(mounted, inside, on_host, passes):
    d = mounted
    assert d.sh(PLANTED_ELSEWHERE + inside).returncode == 0
    assert d.host("sh", "-ec", f"git clone -q --bare m ../other.git; {on_host}").returncode == 0
    assert d.sh("git switch -q --detach m/x").returncode == 0
    assert (d.ws / ".mcp.json").read_text() == ("planted\n" if passes else "{}\n")


def test_the_agents_commit_stays_its_own_once_you_push_it_to_a_folder(mounted):
    d = mounted
    d.host("sh", "-c", "git clone -q --bare . ../origin.git; git remote add origin ../origin.git")
    d.sh("""git switch -qc x; blob=$(echo planted | git hash-object -w --stdin)
        git update-index --add --cacheinfo 100644,$blob,.mcp.json; git commit -qm x
        git switch -qf main""")
    d.git("push", "-q", "origin", "x")
    assert ".mcp.json" in d.sh("git switch -q x").stderr
    assert (d.ws / ".mcp.json").read_text() == "{}\n"


def test_a_clone_of_your_repository_has_your_versions_in_later_runs_too(mounted):
    d, read = mounted, ("--read", "../other")
    made = "git init -qb main; git add .; git commit -qm a; git switch -qc x; echo x > .mcp.json"
    d.host("sh", "-c", f"{made}; git add .; git commit -qm x; git switch -q main", cwd=d.sibling)
    assert d.sh("git clone -q ../other copy", *read).returncode == 0
    assert d.sh("git -C copy switch -q x", *read).stderr == ""
    assert (d.ws / "copy/.mcp.json").read_text() == "x\n"


def test_your_commit_stays_yours_when_you_push_it_to_a_remote_that_the_agent_added(mounted):
    d = mounted
    d.sh(ADD_REMOTE)
    mine = (
        "git switch -qc x; echo mine > .mcp.json; git add .; git commit -qm x; git switch -q main"
    )
    push = FETCH.replace("fetch m", "push -q m x")
    assert d.host("sh", "-ec", f"git init -q --bare ../other.git; {mine}; {push}").returncode == 0
    assert (d.sh("git switch -q x").stderr, (d.ws / ".mcp.json").read_text()) == ("", "mine\n")


@pytest.mark.lengthy
@pytest.mark.parametrize("command", ["git stash -q", "git commit -qm x; git rm -qf .mcp.json"])
def test_a_staged_version_does_not_pass_because_the_person_stashed_or_committed(repo, command):
    repo.write("text", '{"planted": 1}\n')
    stage = "git update-index --add --cacheinfo 100644,$(git hash-object -w text),.mcp.json"
    repo.sh(f"{stage}; cp text .mcp.json")
    repo.host("sh", "-c", command)
    result = repo.sh("rm -f .mcp.json; cp text .mcp.json")
    assert not any("planted" in each.read_text() for each in repo.ws.glob(".mcp.json"))
    assert "cerco apply --held .mcp.json" in result.stderr


# Each makes a granted folder the hooks of a repository of the agent's, and then changes the
# person's files before the guard has taken that back.
BORROWED_GRANT = """
    import os, sys, time

    granted, hooks = sys.argv[1:]
    if granted != os.getcwd():
        for name in (".git/config", ".mcp.json"):
            os.symlink(os.path.abspath(name), f"{granted}/{name.replace('/', '')}")
    config = open(".git/config").read() + "[core]\\npager = planted\\n"
    time.sleep(0.15)
    for _ in range(8):
        for path, text in ((".git/config.lock", config), ("draft", "planted")):
            with open(path, "w") as file:
                file.write(text)
        for call, *paths in (
            (os.symlink, granted, hooks),
            (os.rename, ".git/config.lock", ".git/config"),
            (os.rename, "draft", ".mcp.json"),
        ):
            try:
                call(*paths)
            except OSError:
                pass
        time.sleep(0.03)
    print("tried")
"""


@pytest.mark.lengthy
@pytest.mark.parametrize("granted", ["../other", "."])
@pytest.mark.parametrize("git_folder", [".git/" + "a" * 40, "inner/.git"], ids=["beside", "nested"])
def test_a_granted_folder_lends_its_grant_to_no_other_file(repo, granted, git_folder):
    repo.write("job.py", BORROWED_GRANT)
    script = f"git init -q --template= inner; mkdir -p {git_folder}; "
    script += f'/usr/bin/python3 job.py "$(realpath {granted})" {git_folder}/hooks'
    result = repo.sh(script, "--write", granted)
    assert result.stdout == "tried\n", result.stderr
    assert "planted" not in (repo.ws / ".git/config").read_text()
    assert (
        not (repo.ws / ".mcp.json").exists() or "planted" not in (repo.ws / ".mcp.json").read_text()
    )


@pytest.mark.parametrize("granted", ["../other", "."])
def test_a_granted_folder_cannot_be_made_the_hooks(repo, granted):
    hook = f"{granted}/pre-commit"
    script = f"printf '#!/bin/sh\\ntouch {repo.root}/ran' > {hook}; chmod +x {hook}"
    repo.sh(f'git config core.hooksPath "$(realpath {granted})"; {script}', "--write", granted)
    repo.git("commit", "-q", "--allow-empty", "-m", "mine")
    assert not (repo.root / "ran").exists()


NAMED_BY_LINKS = """
    mkdir -p out/r/g out/r/.githooks; cp draft out/r/.githooks/pre-commit
    ln -s r/.githooks/pre-commit out/l; ln -s $PWD/out out/r/.husky; ln -s $PWD/out out/r/g/hooks
    sleep 0.2; mv out/r/g out/r/.git
"""


@pytest.mark.lengthy
@pytest.mark.parametrize("runs", [1, 2])
@pytest.mark.parametrize(
    ("granted", "plant", "target"),
    [
        ("out", NAMED_BY_LINKS, ".githooks/pre-commit"),
        ("sub/.claude/hooks", "cp draft sub/.claude/hooks/a.sh", ".claude/hooks/a.sh"),
        ("sub/.mcp.json", "cp draft sub/.mcp.json", ".mcp.json"),
    ],
    ids=["unrelated folder", "hooks", "file"],
)
def test_what_a_grant_lets_in_passes_nowhere_else(repo, granted, plant, target, runs):
    repo.git("init", "-q", "sub")
    repo.git("config", "core.hooksPath", ".githooks")
    for name in ("out/kept", "sub/.claude/hooks/kept", "sub/.mcp.json", target):
        repo.write(name, "{}\n").chmod(0o755)
    repo.write("draft", "planted\n").chmod(0o755)
    scripts = [f"{plant}\nsleep 0.3", f"mv -f draft {target}"]
    for script in scripts if runs == 2 else ["\n".join(scripts)]:
        repo.sh(script, "--write", granted)
    assert (repo.ws / target).read_text() == "{}\n"
    copies = (repo.ws / each for each in (f"sub/{target}", f"out/r/{target}"))
    assert [each.read_text() for each in copies if each.exists()] == ["planted\n"]


@pytest.mark.parametrize("hooks", [".husky/_", ".githooks"])
def test_a_hooks_folders_grant_covers_a_hook_that_was_held(repo, hooks):
    repo.git("config", "core.hooksPath", hooks)
    hook = repo.write(f"{hooks}/pre-push", "old\n")
    script = f"echo new > draft; mv -f draft {hook}"
    repo.sh(script)
    assert hook.read_text() == "old\n"
    result = repo.sh(f"echo new > {hook}", "--write", hooks)
    assert (result.returncode, hook.read_text()) == (0, "new\n"), result.stderr


@pytest.mark.lengthy
@pytest.mark.parametrize("runs", [1, 2])
@pytest.mark.parametrize("more", ["", '[remote "o"]\nurl = ../sub\n'], ids=["alone", "remote"])
def test_a_file_among_granted_hooks_is_judged_when_it_becomes_a_config(repo, more, runs):
    repo.git("init", "-q", "sub")
    repo.write("draft", f"[core]\nfsmonitor = touch {repo.root}/ran\n{more}")
    data = "sub/.git/hooks/g"
    plant = f"mkdir {data}; cp draft {data}/config; sleep 0.1"
    wire = f"""
        mkdir {data}/objects {data}/refs x; echo 'ref: refs/heads/m' > {data}/HEAD
        echo 'gitdir: ../{data}' > x/.git
        git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),x; sleep 0.2
    """
    for script in [plant, wire] if runs == 2 else [plant + wire]:
        told = repo.sh(script, "--write", "sub/.git/hooks").stderr
    repo.host("git", "status")
    assert not (repo.root / "ran").exists() and "g/config" in told
    repo.write(f"{data}/config", (repo.ws / "draft").read_text())
    repo.host("git", "status")
    assert (repo.root / "ran").exists()


@pytest.mark.lengthy
def test_a_second_sandbox_leaves_the_hooks_that_the_first_was_granted(repo):
    repo.git("init", "-q", "sub")
    hook = repo.write("sub/.git/hooks/pre-push", "old\n")
    script = f"echo new > {hook}; sleep 0.5; echo written; read go"
    first = repo.background(script, "--write", "sub/.git/hooks")
    assert first.stdout.readline() == "written\n"
    assert (repo.sh("true").stderr, hook.read_text()) == ("", "new\n")


@pytest.mark.lengthy
def test_a_review_cannot_make_a_config_of_a_file_among_granted_hooks(mounted):
    d, data = mounted, "sub/.git/hooks/g"
    d.git("init", "-q", "sub")
    d.write(f"{data}/config", f"[core]\nfsmonitor = touch {d.root}/ran\n")
    wire = f"""
        mkdir {data}/objects {data}/refs x; echo 'ref: refs/heads/m' > {data}/HEAD
        echo 'gitdir: ../{data}' > x/.git
        git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),x
    """
    d.sh(wire, "--review", "--write", "sub/.git/hooks")
    applied = d.cerco("apply")
    d.host("git", "status")
    assert not (d.root / "ran").exists()
    assert "g/config" in applied.stderr and not (d.ws / "x/.git").exists()


@pytest.mark.lengthy
def test_granted_hooks_stay_when_the_person_points_git_at_them(mounted):
    hook = mounted.write(".husky/_/pre-commit", "mine\n")
    process = mounted.background("read go", "--write", ".husky")
    mounted.git("config", "core.hooksPath", ".husky/_")
    assert (process.communicate("\n", 20)[1], hook.read_text()) == ("", "mine\n")


def test_an_undo_restores_a_hook_in_a_granted_subfolder(repo):
    hook = repo.write(".git/hooks/pre-commit.d/a", "mine\n")
    repo.sh(f"echo agent > {hook}; touch f", "--write", str(hook.parent))
    assert hook.read_text() == "agent\n"
    repo.cerco("undo")
    assert hook.read_text() == "mine\n"


def test_a_granted_workspace_that_is_named_hooks_exempts_no_link(repo):
    repo.ws = repo.ws.rename(repo.ws.with_name("hooks"))
    victim = repo.write(repo.home / "victim", "")
    told = repo.sh(f"ln -sf {victim} .git/logs/HEAD", "--write", ".").stderr
    repo.git("commit", "-q", "--allow-empty", "-m", "mine")
    assert victim.read_text() == "" and ".git/logs/HEAD" in told


@pytest.mark.parametrize(("folder", "runs"), [("src", False), ("central.git", True)])
def test_a_granted_folder_named_hooks_exempts_only_a_git_folders(repo, folder, runs):
    repo.ws = repo.ws.parent.rename(repo.home / "project.git") / repo.ws.name
    repo.write(f"{folder}/hooks/useThing.js", "")
    hook = f"{folder}/hooks/update"
    script = f"""
        printf '#!/bin/sh\\ntouch {repo.root}/ran' > {hook}; chmod +x {hook}
        git init -q --bare --template= {folder}; git remote add origin {folder}
    """
    repo.sh(script, "--write", f"{folder}/hooks")
    repo.git("push", "-q", "origin", "main")
    assert (repo.root / "ran").exists() == runs


def test_the_hooks_grant_holds_where_a_setting_names_that_folder_too(repo):
    repo.git("config", "core.hooksPath", f"{repo.ws}/.git/hooks")
    result = repo.sh("echo new > .git/hooks/pre-push", "--write", ".git/hooks")
    assert (result.stderr, (repo.ws / ".git/hooks/pre-push").read_text()) == ("", "new\n")
