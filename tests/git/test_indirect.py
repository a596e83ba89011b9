"""Undoing a link or a setting leaves alone the ordinary files that it led to."""

import os

import pytest

from desk import wait_until

NESTED = "git init -q --template= sub; "
WAYS = {
    "linked folder": (".husky", "ln -s scripts .husky"),
    "linked file": (".mcp.json", "ln -s scripts/mine .mcp.json"),
    "linked link": (".mcp.json", "ln -s scripts/alias .mcp.json"),
    "whole workspace": ("sub/.git/hooks", NESTED + "ln -s ../.. sub/.git/hooks"),
    "setting": ("sub/.git/config", NESTED + "echo 'hooksPath = ../scripts' >> sub/.git/config"),
    "include": (
        "sub/.git/config",
        NESTED + "printf '[include]\\npath = ../../scripts/mine\\n' >> sub/.git/config",
    ),
}
MINE = "[core]\npager = mine\n"


def with_uncommitted_work(desk):
    desk.sh("true")  # what is older than the first run passes as a start-up file
    desk.write("scripts/mine", MINE).chmod(0o755)
    (desk.ws / "scripts/alias").symlink_to("mine")
    desk.write("README", "edited\n")


def assert_work_is_whole(desk):
    assert (desk.ws / "scripts/alias").read_text() == MINE
    assert (desk.ws / "scripts/new").read_text() == "new\n"
    assert (desk.ws / "README").read_text() == "edited\n"


def held_paths(desk):
    lines = desk.cerco("diff", "--held").stdout.splitlines()
    return [line.split()[1].rstrip(":") for line in lines if line.startswith("held ")]


@pytest.mark.parametrize("way", WAYS)
def test_only_the_link_or_the_setting_is_held(repo_on, backend, way):
    repo, (path, script) = repo_on(backend), WAYS[way]
    with_uncommitted_work(repo)
    repo.sh(f"echo new > scripts/new; git add scripts/new; {script}")
    assert held_paths(repo) == [path]
    assert not os.path.islink(repo.ws / path)
    assert_work_is_whole(repo)
    assert repo.git("diff", "--cached", "--name-only") == "scripts/new"


@pytest.mark.lengthy
@pytest.mark.parametrize("way", ["linked folder", "whole workspace", "setting"])
def test_a_review_applies_the_files_that_a_held_link_or_setting_leads_to(repo_on, way):
    repo, (path, script) = repo_on("bubblewrap"), WAYS[way]
    with_uncommitted_work(repo)
    repo.sh(f"echo new > scripts/new; {script}", "--review")
    assert path in repo.cerco("apply").stderr
    assert not os.path.islink(repo.ws / path)
    assert_work_is_whole(repo)


def test_a_held_hook_does_not_take_its_managers_config_along(repo_on, backend):
    repo = repo_on(backend)
    config = repo.write("sub/.pre-commit-config.yaml", "repos: []\n")
    repo.sh(NESTED + "mkdir sub/.git/hooks; echo 'pre-commit run' > sub/.git/hooks/pre-commit")
    assert held_paths(repo) == ["sub/.git/hooks/pre-commit"]
    assert config.read_text() == "repos: []\n"


def test_a_file_that_would_run_without_the_link_too_is_held_with_it(repo_on, backend):
    repo = repo_on(backend)
    repo.sh("""
        mkdir -p new/g/hooks; echo planted > new/g/hooks/pre-commit; ln -s g/hooks new/.husky
        ln -s .git/hooks new/.claude; mv new/g new/.git
    """)
    assert "new/.git/hooks/pre-commit" in held_paths(repo)
    assert not (repo.ws / "new/.git/hooks/pre-commit").exists()


def test_links_that_lead_to_each_other_are_both_held(repo_on, backend):
    repo = repo_on(backend)
    repo.sh("""
        git init -q --template= staged/a; git init -q --template= staged/b
        ln -s ../../../both/b/.git staged/a/.git/hooks
        ln -s ../../../both/a/.git staged/b/.git/hooks; mv staged both
    """)
    assert [path for path in repo.ws.glob("*/*/.git/*") if path.is_symlink()] == []
    assert repo.git("-C", "both/a", "rev-parse", "--git-dir") == ".git"


@pytest.mark.lengthy
@pytest.mark.parametrize("top", [".", "sub"])
def test_a_hook_behind_a_pointer_does_not_wait_for_the_commands_end(repo_on, backend, top):
    repo = repo_on(backend)
    repo.git("init", "-q", top)
    pointer = repo.ws / top / ".git/commondir"
    script = f"""
        mkdir -p x/objects x/refs x/hooks
        printf '#!/bin/sh\\ntouch {repo.root}/ran' > x/hooks/pre-commit
        chmod +x x/hooks/pre-commit; echo "$PWD/x" > {pointer}; echo planted; read go
    """
    process = repo.background(script)
    assert process.stdout.readline() == "planted\n"
    assert wait_until(lambda: not pointer.exists(), 5)
    repo.git("-C", top, "commit", "-q", "--allow-empty", "-m", "mine")
    assert not (repo.root / "ran").exists()


@pytest.mark.parametrize("script", ["echo 'gitdir: ../nowhere' > app/.git", "ln -s /etc app/.git"])
def test_a_refused_git_file_takes_no_start_up_file_along(repo_on, backend, script):
    repo = repo_on(backend)
    repo.sh("true")
    mine = [repo.write(f"app/{name}", "{}\n") for name in (".mcp.json", ".vscode/tasks.json")]
    repo.sh(script)
    assert held_paths(repo) == ["app/.git"]
    assert all(path.exists() for path in mine)


@pytest.mark.parametrize(("script", "stays"), [("", True), ("mkdir src/refs", False)])
def test_a_folder_is_no_repository_until_git_would_take_it_for_one(repo_on, backend, script, stays):
    repo = repo_on(backend)
    repo.write("src/objects/cube.js")
    source = repo.write("src/hooks/useAuth.js")
    repo.sh(f"git rev-parse HEAD > src/HEAD; {script}")
    is_repository = repo.host("git", "--git-dir", "src", "rev-parse").returncode == 0
    assert (source.exists(), is_repository) == (stays, not stays)


def test_a_file_that_only_a_new_repository_makes_risky_is_held_with_that_reason(repo_on, backend):
    repo = repo_on(backend)
    repo.sh("true")
    repo.write("app/.mcp.json", "{}\n")
    assert "It was there already" in repo.sh("git init -q app").stderr
    repo.cerco("apply", "--held")
    assert (repo.ws / "app/.mcp.json").read_text() == "{}\n"


@pytest.mark.lengthy
def test_a_review_applies_a_harmless_config_that_a_held_link_leads_to(repo_on):
    repo = repo_on("bubblewrap")
    repo.sh("git init -q --template= scripts/tool; ln -s scripts .husky", "--review")
    repo.cerco("apply")
    assert held_paths(repo) == [".husky"]
    assert repo.git("-C", "scripts/tool", "config", "--local", "core.bare") == "false"


DECOYS = """
    import itertools, os, shutil, sys, time
    data, files = sys.argv[1], []
    for n in itertools.count():
        os.mkdir(f"p{n}")
        files = [*files[-1:], open(f"p{n}/commondir", "w")]
        print(f"../{data}", file=files[-1], flush=True)
        open(f"p{n}/HEAD", "w").close()
        shutil.rmtree(f"p{n - 2}", ignore_errors=True)
        if n == 10:
            os.makedirs(f"{data}/hooks", exist_ok=True)
            os.rename("draft", f"{data}/hooks/pre-commit")
        if n >= 10 and not os.path.exists(f"{data}/hooks/pre-commit"):
            sys.exit("gone")
        if n == 1000:
            sys.exit("still there")
        time.sleep(0.003)
"""


@pytest.mark.lengthy
def test_ever_new_pointers_to_a_hook_do_not_keep_it_in_place(repo_on, backend):
    repo, data = repo_on(backend), ".git/worktrees/other/modules/sub"
    (repo.ws / data).parent.mkdir(parents=True)
    repo.git("init", "-q", "--bare", "--template=", data)
    repo.write("draft", "planted\n").chmod(0o755)
    repo.write("job.py", DECOYS)
    assert repo.sh(f"/usr/bin/python3 job.py {data} 2>&1").stdout == "gone\n"


@pytest.mark.lengthy
@pytest.mark.parametrize("way", ["link", "setting"])
def test_a_review_holds_a_script_that_an_untouched_repository_runs(repo_on, way):
    repo = repo_on("bubblewrap")
    script = repo.write("scripts/pre-commit", "mine\n")
    repo.git("init", "-q", "deep/nested")
    if way == "link":
        (repo.ws / "deep/nested/.git/hooks/pre-commit").symlink_to(script)
    else:
        repo.git("-C", "deep/nested", "config", "core.hooksPath", "../../scripts")
    repo.sh(f"echo planted >> {script}; echo edited > README", "--review")
    assert "scripts/pre-commit" in repo.cerco("apply").stderr
    assert (script.read_text(), (repo.ws / "README").read_text()) == ("mine\n", "edited\n")
