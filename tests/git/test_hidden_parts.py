"""Git does the same inside, although some of what belongs to the repository lies out of sight."""

import os
import time

import pytest

from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.policy.loader.git import discover
from cerco.core.policy.loader.git_outside import judged_by_now
from desk import unobserved

HOOK = '#!/bin/sh\necho "Checked: yes" >> "$1"\n'
SUBMODULE = "git -c protocol.file.allow=always submodule"
COMMIT = "git commit -q --allow-empty -m more; git log -1 --format="


def on_host(desk, script):
    result = desk.host("sh", "-ec", script)
    assert result.returncode == 0, result.stderr
    return result.stdout


def add_worktree(desk, path):
    on_host(desk, f"git worktree add -q {path}; cd {path}; echo staged > n; git add n")


def assert_whole(desk, path):
    assert on_host(desk, f"git -C {path} status --short") == "A  n\n"


@pytest.mark.parametrize("place", ["../side", "~/side", "~/.trees/side"])
def test_a_hidden_worktree_is_not_taken_for_gone(repo, place):
    add_worktree(repo, place)
    on_host(repo, "touch -d '1 year ago' .git/worktrees/side/*")
    result = repo.sh("git worktree prune; git gc -q; git worktree list --porcelain")
    assert (result.stdout, result.stderr) == (on_host(repo, "git worktree list --porcelain"), "")
    assert_whole(repo, place)


def test_nor_is_it_from_another_worktree_or_with_no_listener(mounted):
    add_worktree(mounted, "../side")
    add_worktree(mounted, "../mine")
    mounted.sh("git worktree prune", cwd=mounted.ws.parent / "mine")
    mounted.sh("git worktree prune", **unobserved())
    assert_whole(mounted, "../side")


def test_git_cannot_work_in_a_hidden_worktree(repo):
    add_worktree(repo, "../side")
    for command in ("git -C ../side commit -qam gone", "git worktree remove --force ../side"):
        assert repo.sh(command).returncode == 128
    assert_whole(repo, "../side")
    assert repo.sh("git -C ../side commit -qam n", "--write", "../side").returncode == 0


def test_a_worktree_that_you_add_meanwhile_is_not_pruned(mounted):
    script = "echo ready; read go; git worktree prune"
    running = mounted.start(mounted.command("run", "--", "sh", "-c", script))
    assert running.stdout.readline() == "ready\n"
    add_worktree(mounted, "../side")
    assert "that worktree is still there" in running.communicate("\n")[1]
    assert_whole(mounted, "../side")


def test_a_read_only_worktree_is_not_half_removed(repo):
    on_host(repo, "git worktree add -q ../side")
    assert repo.sh("git worktree remove ../side", "--read", "../side").returncode != 0
    assert on_host(repo, "git -C ../side status --short") == ""


def test_worktrees_that_are_gone_or_within_reach_can_go(repo):
    on_host(repo, "git worktree add -q ../gone; rm -r ../gone; git worktree add -q inner")
    script = """
        git worktree prune; git worktree remove inner
        git worktree add -q "${TMPDIR:-/tmp}/own"; git worktree remove own
    """
    assert repo.sh(script).stderr == ""
    assert not (repo.ws / ".git/worktrees").exists()


@pytest.mark.parametrize(
    "setup",
    [
        "ln -s ~/.githooks/commit-msg .git/hooks/",
        "rm -r .git/hooks; ln -s ~/.githooks .git/hooks",
        "git config core.hooksPath '~/.githooks'",
        "cp -r ~/.githooks ../hooks; git config core.hooksPath ../hooks",
    ],
)
def test_the_repositorys_hooks_run_wherever_they_lie(repo, setup):
    repo.write(repo.home / ".githooks/commit-msg", HOOK).chmod(0o755)
    beside = repo.write(repo.home / ".githooks/notes")
    on_host(repo, setup)
    result = repo.sh(f"{COMMIT}%B; cat {beside}")
    assert "Checked: yes" in result.stdout
    assert repo.canary not in result.stdout


@pytest.mark.parametrize("scope", ["--local", "--global"])
def test_a_filters_script_runs_wherever_it_lies(repo, scope):
    repo.write(repo.home / "scripts/upper", "#!/bin/sh\ntr a-z A-Z\n").chmod(0o755)
    repo.write(".gitattributes", "*.txt filter=upper\n")
    repo.git("config", scope, "filter.upper.clean", str(repo.home / "scripts/upper"))
    assert repo.sh("echo text > a.txt; git add a.txt; git show :a.txt").stdout == "TEXT\n"


@pytest.mark.parametrize("folder", ["~", "$HOME"])
def test_the_repositorys_includes_and_patterns_apply(repo, folder):
    repo.write(repo.home / ".gitconfig-work", "[user]\nemail = work@example.com\n")
    repo.write(repo.home / ".myignore", "*.secret\n")
    on_host(repo, f'git config include.path "{folder}/.gitconfig-work"')
    on_host(repo, f'git config core.excludesFile "{folder}/.myignore"')
    result = repo.sh(f"touch k.secret; git status --short; {COMMIT}%ae")
    assert (result.stdout, result.stderr) == ("work@example.com\n", "")


@pytest.mark.parametrize("scope", ["--local", "--global"])
def test_other_settings_that_change_what_git_says_apply(repo, scope):
    repo.write(repo.home / ".mailmap", "Proper <proper@example.com> <dev@example.com>\n")
    repo.git("config", scope, "mailmap.file", "~/.mailmap")
    repo.git("config", scope, "trailer.sign.key", "Signed-off-by")
    script = "git commit -q --allow-empty -m x --trailer sign=Dev; git log -1 --format=%aE:%b"
    assert repo.sh(script).stdout == "proper@example.com:Signed-off-by: Dev\n\n"


@pytest.mark.parametrize("folder", ["~/code/", "./code/"])
def test_your_identity_for_a_folder_applies(repo, folder):
    repo.write(repo.home / ".gitconfig-work", "[user]\nemail = work@example.com\n")
    repo.git("config", "--global", f"includeIf.gitdir:{folder}.path", "~/.gitconfig-work")
    assert repo.sh(f"{COMMIT}%ae").stdout == "work@example.com\n"


def test_a_new_repository_gets_your_templates(repo):
    repo.write(repo.home / ".templates/hooks/commit-msg", HOOK).chmod(0o755)
    repo.write(repo.home / ".templates/info/exclude", "*.secret\n")
    repo.git("config", "--global", "init.templateDir", "~/.templates")
    result = repo.sh(f"git init -qb main new; cd new; touch k.secret; git status -s; {COMMIT}%B")
    assert (result.stdout, result.stderr) == ("more\nChecked: yes\n\n", "")


def test_gits_tidying_ends_with_its_command_and_leaves_no_lock(repo):
    on_host(repo, f"git repack -q; {COMMIT}; git repack -q; git config gc.autoPackLimit 1")
    repo.git("config", "maintenance.strategy", "gc")
    repo.sh("git commit -q --allow-empty -m last")
    assert len(list(repo.ws.glob(".git/objects/pack/*.pack"))) == 1
    assert on_host(repo, "find .git -name '*.lock' -o -name gc.pid") == ""


@pytest.mark.parametrize(
    ("key", "name", "text"),
    [
        ("include.path", ".gitconfig-work", "[http]\nextraHeader = Authorization: {}\n"),
        ("core.excludesFile", ".diary", "{}\n"),
        ("core.excludesFile", ".myignore", "password={}\n"),
    ],
)
def test_what_may_be_a_secret_stays_hidden_and_is_named(mounted, key, name, text):
    mounted.write(mounted.home / name, text.format(mounted.canary))
    mounted.git("config", key, f"~/{name}")
    result = mounted.sh(f"cat ~/{name}")
    assert result.stdout == ""
    assert f"For git to read it: --read ~/{name}" in result.stderr.replace("'", "")
    granted = mounted.sh(f"cat ~/{name}", "--read", f"~/{name}")
    assert (mounted.canary in granted.stdout, granted.stderr) == (True, "")


@pytest.mark.parametrize(
    ("setup", "flags"),
    [
        ("ln -s ~/.myignore link; git config core.excludesFile link", []),
        ("git config core.excludesFile '~/.myignore'", ["--write", ".git/config"]),
        ("git config core.excludesFile '~/.myignore'", ["--preset", "strict"]),
    ],
)
def test_nothing_is_shown_that_an_agent_could_have_named(mounted, setup, flags):
    mounted.write(mounted.home / ".myignore", "patterns\n")
    on_host(mounted, setup)
    assert mounted.sh("cat ~/.myignore", *flags).stdout == ""


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "planting",
    [
        "d=.git/modules/refs/x; mkdir -p $d; touch $d/HEAD; cp plan $d/config",
        "mkdir -p objects modules/x; touch HEAD modules/x/HEAD; cp plan modules/x/config",
        "mkdir -p x/.husky; touch x/f; ln -s $REAL/tools x/.husky/_; echo $PWD/x/f > .git/gitdir",
        "mkdir .husky; ln -s $REAL/tools .husky/_",
        "ln -s $REAL/.myignore .git-blame-ignore-revs",
        "git init -q new; cp plan new/.git/config; ln -s $REAL/tools/pre-commit new/.git/hooks/",
    ],
)
def test_one_run_cannot_choose_what_the_next_is_shown(repo, planting):
    secrets = [
        repo.write(repo.home / "db.ini", f"[db]\nhost = {repo.canary}\n"),
        repo.write(repo.home / ".myignore"),
        repo.write(repo.home / "tools/pre-commit"),
    ]
    secrets[-1].chmod(0o755)
    repo.write("plan", "[include]\npath = ~/db.ini\n[core]\nhooksPath = ~/tools\n")
    repo.git("config", "core.hooksPath", ".husky/_")
    repo.git("config", "blame.ignoreRevsFile", ".git-blame-ignore-revs")
    repo.sh(f"REAL={repo.home}; {planting}")
    for folder in filter(os.path.isdir, (repo.ws, repo.ws / "new")):
        result = repo.sh(f"cat {' '.join(map(str, secrets))} 2> /dev/null; true", cwd=folder)
        assert (result.stdout, "--read" in result.stderr) == ("", False)


def test_a_project_that_cannot_be_listed_is_not_believed(any_desk, with_git):
    d = with_git(any_desk)
    if d.account.uid == 0:
        pytest.skip("root can list any folder")
    d.make_repository()
    secret = d.write(d.home / ".myignore")
    d.git("config", "core.excludesFile", str(secret))
    assert d.sh(f"cat {secret}", cwd=d.ws.parent).stdout == d.canary
    d.ws.chmod(0o300)
    assert d.sh(f"cat {secret}", cwd=d.ws.parent).stdout == ""


@pytest.mark.lengthy
@pytest.mark.parametrize("is_put_back", [False, True])
def test_a_fresh_setting_is_believed_only_if_a_running_guard_leaves_it(mounted, is_put_back):
    d = mounted
    d.background("read go")
    d.git("config", "core.excludesFile", str(d.write(d.home / ".myignore")))
    time.sleep(0.02)  # a tick of the file system's clock
    with d.as_this_process():
        layout = discover(str(d.ws), Host.current(), disk := Disk())
    if is_put_back:
        d.git("config", "--unset", "core.excludesFile")
    named = [each for each in layout.used if each.kind == "text"]
    assert len(judged_by_now(named, layout, str(d.state), disk)) == (0 if is_put_back else 1)


def test_settings_that_name_nothing_of_interest_get_no_warning(repo):
    repo.git("config", "core.excludesFile", "/dev/null")
    repo.git("config", "include.path", str(repo.write(repo.home / ".work", "# nothing yet\n")))
    result = repo.sh("git status --short")
    assert (result.returncode, result.stderr) == (0, "")


def test_borrowed_objects_are_named_and_shown_only_when_granted(repo):
    on_host(repo, "git clone -q --shared . ../near; git clone -q --shared ../near ../far")
    far = repo.ws.parent / "far"
    stores = [repo.ws.parent / "near/.git/objects", repo.ws / ".git/objects"]
    result = repo.sh("git log", cwd=far)
    assert result.returncode == 128
    assert result.stderr.count("the repository borrows objects from") == len(stores)
    assert "near/.git/objects, which is hidden. If you cloned it so: --read " in result.stderr
    granted = repo.sh("git log --format=%s", *(f"--read={each}" for each in stores), cwd=far)
    assert (granted.stdout, granted.stderr) == ("first\n", "")


def test_projects_in_a_folder_of_them_keep_their_hooks_and_patterns(any_desk, with_git):
    d = with_git(any_desk)
    d.make_repository()
    d.write(d.home / ".githooks/commit-msg", HOOK).chmod(0o755)
    d.write(d.home / ".myignore", "notes\n")
    d.write("notes")
    on_host(d, "ln -s ~/.githooks/commit-msg .git/hooks; git config core.excludesFile ~/.myignore")
    result = d.sh(f"cd project; git clean -fdq; {COMMIT}%B", cwd=d.ws.parent)
    assert ("Checked: yes" in result.stdout, (d.ws / "notes").exists()) == (True, True)


@pytest.mark.parametrize("scope", ["--local", "--global"])
def test_scripts_and_parts_of_hooks_run_too(repo, scope):
    parts = '#!/bin/sh\nfor each in "$0".d/*; do "$each" "$1"; done\n'
    repo.write(repo.home / ".githooks/commit-msg", parts).chmod(0o755)
    repo.write(repo.home / ".githooks/commit-msg.d/one", HOOK).chmod(0o755)
    script = repo.write(repo.home / "scripts/upper.sh", "tr a-z A-Z # even a password\n")
    repo.write(".gitattributes", "*.txt filter=upper\n")
    repo.git("config", scope, "core.hooksPath", "~/.githooks")
    repo.git("config", scope, "filter.upper.clean", f"sh {script}")
    result = repo.sh(f"echo text > a.txt; git add a.txt; git show :a.txt; {COMMIT}%B")
    assert (result.stdout, result.stderr) == ("TEXT\nmore\nChecked: yes\n\n", "")


def test_a_filter_that_is_left_out_fails_instead_of_passing_all(repo):
    repo.git("config", "--global", "filter.scrub.clean", "sed s/password=.*/password=X/")
    repo.write(".gitattributes", "*.ini filter=scrub\n")
    result = repo.sh("echo password=real > db.ini; git add db.ini")
    assert (result.returncode, "Move the command into a script" in result.stderr) == (128, True)
    assert repo.git("ls-files", "db.ini") == ""


@pytest.mark.parametrize(
    "condition", ["gitdir:~/linked/", "hasconfig:remote.*.url:https://org@example.com/**"]
)
def test_less_plain_conditions_for_your_identity_hold(repo, condition):
    (repo.home / "linked").symlink_to("code")
    repo.write(repo.home / ".gitconfig-work", "[user]\nemail = work@example.com\n")
    repo.git("remote", "add", "origin", "https://org@example.com/a/b")
    repo.git("config", "--global", f"includeIf.{condition}.path", "~/.gitconfig-work")
    assert repo.sh(f"{COMMIT}%ae").stdout == "work@example.com\n"


def test_variables_choose_your_config_and_address(repo):
    repo.git("config", "--global", "author.email", "private@example.com")
    other = repo.write(repo.home / "work.cfg", "[user]\nname = Work\n")
    repo.env |= {"GIT_CONFIG_GLOBAL": str(other), "EMAIL": "work@example.com"}
    assert repo.sh(f"{COMMIT}%an:%ae").stdout == "Work:work@example.com\n"


def test_an_optional_list_of_patterns_comes_inside(mounted):
    mounted.write(mounted.home / ".myignore", "notes\n")
    mounted.git("config", "--global", "core.excludesFile", ":(optional)~/.myignore")
    assert mounted.sh('cat "$(git config --path core.excludesFile)"').stdout == "notes\n"


@pytest.mark.parametrize(
    ("setup", "fix"),
    [
        ("git init -q --separate-git-dir ~/data.git", "--write ~/data.git"),
        ("mv .git ~/data.git; ln -s ~/data.git .git", "--write ~/data.git"),
        ("mkdir ~/tree; cp README ~/tree; git config core.worktree ~/tree", "--write ~/tree"),
        ("echo x > ~/exclude; ln -sf ~/exclude .git/info/exclude", "--read ~/exclude"),
    ],
)
def test_what_cannot_be_shown_unasked_is_named_with_a_fix_that_works(repo, setup, fix):
    on_host(repo, setup)
    assert fix in repo.sh("true").stderr.replace("'", "")
    granted = repo.sh("git status --short", *fix.split())
    assert (granted.returncode, granted.stdout, granted.stderr) == (0, "", "")


def test_a_submodule_works_as_the_workspace_when_it_is_sparse(mounted):
    on_host(mounted, f"git clone -q . ../lib; {SUBMODULE} add -q $PWD/../lib lib")
    on_host(mounted, "git -C lib sparse-checkout set a")
    assert mounted.sh(f"{COMMIT}%s", cwd=mounted.ws / "lib").stdout == "more\n"


def test_a_submodule_that_you_set_up_in_another_worktree_is_left_alone(repo):
    on_host(repo, f"git clone -q . ../lib; {SUBMODULE} add -q $PWD/../lib lib; git commit -qm lib")
    on_host(repo, "git worktree add -q ../side")
    process = repo.background("read go")
    on_host(repo, f"cd ../side; {SUBMODULE} -q update --init")
    assert process.communicate("go\n", 30)[1] == ""
    assert on_host(repo, "git -C ../side/lib config core.worktree").endswith("side/lib\n")


def test_a_denied_file_in_a_sparse_checkout_is_left_out_of_a_commit(mounted):
    repo = mounted
    repo.write(".env")
    on_host(repo, "git add .env; git commit -qm env; git sparse-checkout set a")
    result = repo.sh("echo more >> README; git commit -qam more; git status -s", "--deny", ".env")
    assert (result.stdout, repo.git("log", "-1", "--format=%s")) == ("", "more")


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("git commit -qam x", ["--timeout", "1s"]),
        ("git commit -qam x & until [ -e in-hook ]; do sleep 0.01; done", []),
    ],
)
def test_git_leaves_no_lock_when_it_is_ended(repo, script, flags):
    repo.write(".git/hooks/pre-commit", "#!/bin/sh\ntouch in-hook; sleep 30\n").chmod(0o755)
    repo.write("README", "changed\n")

    def leaves_none():  # git has only a moment, which a busy machine may not give it
        on_host(repo, "rm -f in-hook .git/index.lock")
        repo.sh(script, *flags)
        return (repo.ws / "in-hook").exists() and not (repo.ws / ".git/index.lock").exists()

    assert any(leaves_none() for _ in range(4))


def test_init_in_a_repository_leaves_its_config_as_it_is(repo):
    before = (repo.ws / ".git/config").read_text()
    result = repo.sh("git init -q")
    assert (result.returncode, result.stderr) == (0, "")
    assert (repo.ws / ".git/config").read_text() == before
    assert repo.sh("git config core.filemode false; git config core.filemode").stdout == "false\n"


@pytest.mark.lengthy
@pytest.mark.parametrize("setting", ["git config {} {}", "git -C sub config {} {}"])
def test_every_refused_setting_is_held(repo, setting):
    repo.sh("git init -q sub; " + setting.format("core.pager", "old"))
    pairs = [("core.editor", "vim"), ("user.name", "Agent"), ("core.pager", "less")]
    result = repo.sh("\n".join(setting.format(*pair) for pair in pairs))
    assert "core.editor, core.pager could make git run a program" in result.stderr
    assert repo.cerco("apply", "--held").returncode == 0
    for key, value in pairs:
        assert on_host(repo, setting.format("--local --get-all", key)) == f"{value}\n"
